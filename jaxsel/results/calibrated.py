"""The result of `calibrate`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._analysis.samples import estimation
from jaxsel._analysis.samples.margins import FAR_ROW_COLUMNS
from jaxsel._analysis.samples.regression_sample import RegressionSample
from jaxsel._inputs.option_groups import expand_option_groups
from jaxsel._inputs.samples.export_format import DF_COLUMN, SCALE_COLUMN, build_scale_column
from jaxsel._inputs.samples.options import TableOptions
from jaxsel._inputs.samples.table_request import parse_responses
from jaxsel._runtime.entry_points import entry_point, runtime_context
from jaxsel.results.base import Result
from jaxsel.results.calls import record_call
from jaxsel.results.charts.figures import Chart
from jaxsel.results.charts.kinds import draw_histogram
from jaxsel.results.document import Document, Figure
from jaxsel.results.estimate import Estimate
from jaxsel.results.phrases import weights as phrases
from jaxsel.results.phrases.common import capitalize_first, format_count
from jaxsel.results.phrases.survey_methods import describe_calibration_methods
from jaxsel.survey.variance.method import VarianceMethod


class Calibrated(Result):
    """One set of weights, from which any number of tables can be estimated.

    Attributes:
        table: Each margin's population total, its estimate before and after calibration, and the remaining gap.
        weights: The calibrated weights, with the sample's index.
        g_weights: The ratio of each calibrated weight to its design weight, after any nonresponse adjustment.
        terms: The terms that were calibrated on.
        response_table: With `respondent`, the row counts, weighted response rate and adjustment factor of each class,
            or of each fifth of the fitted probabilities. Otherwise None.
        response_probabilities: With `respondent`, each sampled row's estimated probability. Otherwise None.
        response_terms: The columns of the weighting classes, or the terms of the response model.
        penalties: The ridge and lasso penalties. One that "cv" selected for several key variables is a list.
        n_negative: The number of negative weights.
        spread: The range and quartiles of the weights before and after calibration, and Kish's design effect.
        replicate_weights: The calibrated weights of each replicate, or None if there are none.
        replicate_scale: The multiplier of each replicate's squared error, or None.
        far_rows: The population's rows that lie outside the sample's range by more than the width of that range.
        estimator: The name of the calibration method.
        variance: The name of the variance method.
        notes: The assumptions that were made, and any warnings.
    """

    def __init__(self, outcome: estimation.CalibrationOutcome) -> None:
        self._outcome = outcome
        self.terms = outcome.terms
        self.penalties = outcome.penalties
        self.n_negative = int((outcome.weights < 0).sum())
        self.estimator = outcome.estimator
        self.variance = outcome.variance.name

    @cached_property
    def weights(self) -> pd.Series:
        return self._outcome.sample.expand_to_series(self._outcome.weights, 0).rename("weight")

    @cached_property
    def g_weights(self) -> pd.Series:
        return self._outcome.sample.expand_to_series(self._outcome.g_weights, 1).rename("g_weight")

    @cached_property
    def far_rows(self) -> pd.DataFrame:
        far_rows = self._outcome.sample.far_rows
        return pd.DataFrame(columns=FAR_ROW_COLUMNS, dtype=float) if far_rows is None else far_rows

    @cached_property
    def table(self) -> pd.DataFrame:
        return estimation.compute_margin_table(self._outcome)

    @cached_property
    def response_table(self) -> pd.DataFrame | None:
        return None if self._outcome.response is None else self._outcome.response.build_table()

    @cached_property
    def response_probabilities(self) -> pd.Series | None:
        if (response := self._outcome.response) is None:
            return None
        probabilities = np.full(len(self.weights), np.nan)
        probabilities[response.is_sampled] = response.model.fit.probabilities
        return pd.Series(probabilities, self.weights.index, name="response_probability")

    @property
    def response_terms(self) -> list[str]:
        return [] if self._outcome.response is None else self._outcome.response.model.terms

    @cached_property
    def spread(self) -> pd.DataFrame:
        return estimation.summarize_weights(self._outcome)

    @cached_property
    @entry_point("Calibrating replicates")
    def replicate_weights(self) -> pd.DataFrame | None:
        return estimation.calibrate_replicates(self._outcome)

    @cached_property
    def replicate_scale(self) -> pd.Series | None:
        return estimation.compute_replicate_scales(self._outcome)

    @property
    def notes(self) -> list[str]:
        return [*self._list_sample_notes(), *self._outcome.variance.notes]

    def _list_sample_notes(self) -> list[str]:
        """List the notes that do not depend on the variance method."""
        return [*self._outcome.sample.design.notes, *phrases.describe_far_rows(self.far_rows)]

    @record_call
    @expand_option_groups
    def estimate(
        self,
        responses: str | Sequence[str],
        *,
        options: TableOptions,
        variance: str | VarianceMethod | None = None,
        title: str | None = None,
        engine: str | None = None,
    ) -> Estimate:
        """Estimate a table from these weights, with standard errors that account for the calibration.

        Args:
            responses: The variables, as in "y1 + log(y2) + a_factor", or a list of them.
            options: The statistic and the domains.
            variance: The variance method. By default, the one passed to `calibrate`.
            title: The heading of the report and of the workbook.
            engine: The engine. By default, the one passed to `calibrate`.

        Returns:
            The estimates.
        """
        with runtime_context("Estimating", engine or self._execution.requested_engine):
            formula = parse_responses(responses, self._outcome.sample.table)
            return Estimate(estimation.run_estimation(self._outcome, options, formula, variance), self, title)

    def build_survey_sample(self, variance: str = "auto") -> RegressionSample:
        """Build the input of a design-based regression. `select`, `average` and `vote` call this on their `data`.

        Args:
            variance: The regression's variance method.

        Returns:
            The table, with the calibrated weights and the design.
        """
        return RegressionSample(self._outcome, variance, self._call_options)

    def weight_columns(self) -> pd.DataFrame:
        """Build the columns that `--weights-out` writes.

        Returns:
            For each row of the sample: its calibrated weight, its g-weight, and any calibrated replicate weights.
            A jackknife adds `variance_scale`, the scale of the replicate that deletes the row. Replicates made from
            the design add a constant `variance_scale` and `variance_df`, and `respondent` adds `response_probability`.
        """
        columns = {"calibrated_weight": self.weights, "g_weight": self.g_weights}
        if self.response_probabilities is not None:
            columns["response_probability"] = self.response_probabilities
        if self.replicate_weights is not None:
            columns |= {f"calibrated_{name}": weights for name, weights in self.replicate_weights.items()}
        arrays = {name: column.to_numpy() for name, column in columns.items()}
        if self.variance == "jackknife" and self.replicate_weights is not None:
            scales = np.asarray(self.replicate_scale)
            arrays[SCALE_COLUMN] = build_scale_column(self.replicate_weights, self.weights.to_numpy(), scales)
        elif self._outcome.sample.replicate_note and (replicates := self._outcome.sample.replicates) is not None:
            arrays[SCALE_COLUMN] = np.full(len(self.weights), replicates.scale)
            arrays[DF_COLUMN] = np.full(len(self.weights), int(np.asarray(replicates.df)))
        return pd.DataFrame(arrays, self.weights.index)

    def build_document(self) -> Document:
        outcome = self._outcome
        rows = format_count(len(outcome.weights), "row" if outcome.response is None else "respondent")
        return Document(
            title=f"Survey weights for {rows}",
            finding=[
                f"{capitalize_first(self.estimator)} weights for {rows}: {outcome.sample.formula.text}.",
                phrases.describe_calibration(outcome, self.table),
            ],
            warnings=[*self.notes, *phrases.list_weight_warnings(self.n_negative, self.table)],
            figures=[] if self.table.empty else [Figure("g_weights", phrases.G_WEIGHT_CAPTION)],
            sections={
                "Nonresponse": phrases.build_response_blocks(outcome, self.response_table),
                "Totals and weights": [
                    phrases.build_margin_table(self.table),
                    phrases.build_spread_table(self.spread),
                    lambda: phrases.build_far_row_table(self.far_rows),
                ],
            },
            methods=self._describe_methods,
        )

    def _describe_methods(self) -> list[str]:
        terms = None if self.table.empty else self.terms
        row_count = int((self.weights != 0).sum())
        response = phrases.describe_response(self._outcome)
        return describe_calibration_methods(self._call_options, row_count, terms, response)

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {"margins": self.table, "weights": self.spread}
        if self.response_table is not None:
            tables["nonresponse"] = self.response_table
        if self.replicate_scale is not None:
            tables["replicates"] = self.replicate_scale.to_frame()
        return tables | ({} if self.far_rows.empty else {"far rows": self.far_rows.rename_axis("row")})

    def charts(self) -> dict[str, Chart]:
        title = "Distribution of the g-weights"
        return {"g_weights": Chart(lambda ax: draw_histogram(ax, self._outcome.g_weights, title, "g-weight", 1))}

    def _get_summary_fields(self) -> dict[str, Any]:
        names = ("estimator", "terms", "penalties", "n_negative", "notes", "spread", "replicate_scale")
        response_names = () if self._outcome.response is None else ("response_terms", "response_table")
        return {name: getattr(self, name) for name in (*names, *response_names)} | {
            "weight_range": [self._outcome.weights.min(), self._outcome.weights.max()],
            "far_rows": self.far_rows.rename_axis("row"),
        }
