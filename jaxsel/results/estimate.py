"""The result of `estimate`."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import pandas as pd

from jaxsel._analysis.samples.covariance import (
    compute_association_tests,
    compute_covariance,
    group_categorical_variables,
    is_covariance_small,
)
from jaxsel._analysis.samples.estimate_table import EstimateOutcome
from jaxsel._core.errors import InputError
from jaxsel._runtime.entry_points import entry_point
from jaxsel.results.base import Result
from jaxsel.results.charts.figures import Chart
from jaxsel.results.charts.kinds import draw_intervals
from jaxsel.results.document import Block, Document, Figure
from jaxsel.results.phrases import estimates as phrases
from jaxsel.results.phrases import weights as weight_phrases
from jaxsel.results.phrases.common import capitalize_first, format_label, format_level, format_list, include_if
from jaxsel.results.phrases.publication import build_publication_sheet
from jaxsel.results.phrases.survey_methods import describe_variance_method, summarize_variance_method


def _get_estimator_name(weighting_name: str, statistic: str) -> str:
    """Name the estimator. With design weights, only a total is Horvitz-Thompson, and a mean is Hajek's."""
    if weighting_name != "Horvitz-Thompson" or statistic == "total":
        return weighting_name
    return "Hajek" if statistic == "mean" else "Design-weighted"


class Estimate(Result):
    """A table of estimates from one set of weights.

    Attributes:
        table: A row for each variable, domain and quantile: `estimate`, `se`, the interval from `lower` to `upper`, its
            degrees of freedom `df`, the row count `n`, the coefficient of variation `cv` and the design effect `deff`.
        covariance: The covariance matrix of the rows of `table`. Its diagonal is the square of `se`.
        association: For each factor or boolean response, the Rao-Scott test of its independence of the domains:
            Pearson's `chi2`, the corrected `F`, its degrees of freedom `df1` and `df2`, and `p`. It has no rows
            unless the table has totals or means by domain.
        title: The heading of the report and of the workbook.
        calibration: The result of `calibrate`, from which more tables can be estimated.
        weights: The calibrated weights, with the sample's index.
        g_weights: The ratio of each calibrated weight to its design weight.
        terms: The terms that were calibrated on.
        penalties: The ridge and lasso penalties.
        n_negative: The number of negative weights.
        far_rows: The population's rows that lie outside the sample's range by more than the width of that range.
        estimator: The name of the calibration method or, without calibration, of the design-weighted estimator.
        statistic: The name of the statistic.
        variance: The name of the variance method.
        adjusts_for_skewness: Whether the t intervals were extended in the direction of the skew.
        level: The confidence level of the intervals.
        notes: The assumptions that were made, and any warnings.
    """

    # `calibration` is a `Calibrated`. That class imports this one, so naming it here would create an import cycle.
    def __init__(self, outcome: EstimateOutcome, calibration: Any, title: str | None = None) -> None:
        if not isinstance(title, str | None):
            raise InputError(f"title must be a string, not {title!r}.")
        self._outcome = outcome
        self._title = title
        self.table = outcome.table
        self.calibration = calibration
        self.terms: list[str] = calibration.terms
        self.penalties: dict[str, Any] = calibration.penalties
        self.n_negative: int = calibration.n_negative
        self.estimator = _get_estimator_name(calibration.estimator, outcome.request.statistic)
        self.statistic = outcome.request.statistic
        self.variance = outcome.variance.name
        self.adjusts_for_skewness = outcome.variance.adjusts_for_skewness
        self.level = outcome.request.level

    @property
    def weights(self) -> pd.Series:
        return self.calibration.weights

    @property
    def g_weights(self) -> pd.Series:
        return self.calibration.g_weights

    @property
    def far_rows(self) -> pd.DataFrame:
        return self.calibration.far_rows

    @cached_property
    def notes(self) -> list[str]:
        return [
            *self.calibration._list_sample_notes(),
            *self._outcome.variance.notes,
            *weight_phrases.describe_normalised_weights(self.calibration._outcome, self.statistic),
            *phrases.list_missing_value_notes(self._outcome),
        ]

    @property
    def title(self) -> str:
        request = self._outcome.request
        responses = format_list(list(dict.fromkeys(variable.response for variable in request.variables)), 4)
        domains = include_if(request.domain_names, f", by {format_list(request.domain_names)}")
        return self._title or f"Survey estimates of {responses}{domains}"

    @cached_property
    @entry_point("Computing the covariance")
    def covariance(self) -> pd.DataFrame:
        return compute_covariance(self._outcome)

    @cached_property
    @entry_point("Testing association")
    def association(self) -> pd.DataFrame:
        return compute_association_tests(self._outcome)

    @property
    def _shows_association(self) -> bool:
        """Whether there are tests, and they are small enough to compute for every output."""
        has_tests = bool(group_categorical_variables(self._outcome.request))
        return has_tests and is_covariance_small(self._outcome.variance, len(self.table))

    def weight_columns(self) -> pd.DataFrame:
        """Build the columns that `--weights-out` writes.

        Returns:
            For each row of the sample: its calibrated weight, its g-weight, and any calibrated replicate weights.
        """
        return self.calibration.weight_columns()

    def _describe_sample(self) -> str:
        request, weighting = self._outcome.request, self.calibration._outcome
        reference = include_if(request.reference is not None, f"{phrases.describe_reference(request)},")
        condition = include_if(request.where, f", where {phrases.describe_condition(request)}")
        rows = f"{len(weighting.weights):,} respondents" if weighting.response else f"{len(self.weights):,} rows"
        subject = f"{capitalize_first(self.estimator)} {self.statistic}{reference}"
        return f"{subject} from {rows}, with {format_level(self.level)} intervals: {request.formula}{condition}."

    def build_document(self) -> Document:
        outcome, weighting = self._outcome, self.calibration._outcome
        figures = phrases.build_interval_figures(outcome)
        domain_names = outcome.request.domain_names
        tests = phrases.build_association_table(self.association, domain_names) if self._shows_association else None
        return Document(
            title=self.title,
            finding=[self._describe_sample(), *phrases.describe_estimates(outcome)],
            warnings=[
                *self.notes,
                phrases.describe_imprecision(outcome),
                *weight_phrases.list_weight_warnings(self.n_negative, self.calibration.table),
            ],
            figures=figures[:1],
            sections={
                "Estimates": [*phrases.build_estimate_blocks(outcome), *figures[1:]],
                "Rao-Scott tests of association": [tests],
                "Nonresponse": weight_phrases.build_response_blocks(weighting, self.calibration.response_table),
                "Totals and weights": self._build_calibration_blocks(),
            },
            methods=self._describe_methods,
        )

    def _build_calibration_blocks(self) -> list[Block]:
        margins = self.calibration.table
        if margins.empty:
            return []
        variance_note = summarize_variance_method(self.variance)
        return [
            f"{weight_phrases.describe_calibration(self.calibration._outcome, margins)} {variance_note}",
            weight_phrases.build_margin_table(margins),
            lambda: weight_phrases.build_spread_table(self.calibration.spread),
            lambda: weight_phrases.build_far_row_table(self.far_rows),
            Figure("g_weights", weight_phrases.G_WEIGHT_CAPTION),
        ]

    def _describe_methods(self) -> list[str]:
        where = phrases.describe_condition(self._outcome.request)
        return [
            *self.calibration._describe_methods(),
            include_if(where, f"Estimates are for units where {where}, and their standard errors use the full design."),
            describe_variance_method(self.variance),
            phrases.describe_interval_method(self._outcome),
            include_if(
                self._shows_association,
                "Association was tested with a second-order correction to Pearson's statistic (Rao and Scott, 1984).",
            ),
        ]

    def tables(self) -> dict[str, pd.DataFrame]:
        calibration_tables = {name: table for name, table in self.calibration.tables().items() if not table.empty}
        tests = {"association": self.association} if self._shows_association else {}
        return {"estimates": self.table, **calibration_tables, **tests}

    @entry_point("Estimating total rows")
    def build_sheets(self) -> Mapping[str, Any]:
        notes = [*self.notes, weight_phrases.describe_response(self.calibration._outcome)]
        sheet = build_publication_sheet(self._outcome, self.title, self._describe_sample(), list(filter(None, notes)))
        sheets: dict[str, Any] = {"estimates": self.table, "publication": sheet, **self.tables()}
        if len(self.table) > 1 and is_covariance_small(self._outcome.variance, len(self.table)):
            sheets["covariance"] = self.covariance.set_axis(list(map(format_label, self.table.index)), axis=1)
        return sheets

    def charts(self) -> dict[str, Chart]:
        table = self.table.set_axis(list(map(format_label, self.table.index)))
        title = f"Estimates with {format_level(self.level)} intervals"
        return self.calibration.charts() | {"estimates": Chart(lambda ax: draw_intervals(ax, table, title), len(table))}

    def _get_summary_fields(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("estimator", "statistic", "variance", "level", "notes")}
        if self._shows_association:
            fields["association"] = self.association
        return self.calibration._get_summary_fields() | fields | {"margins": self.calibration.table}
