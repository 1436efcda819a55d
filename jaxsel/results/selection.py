"""The result of `select`: one fitted model, and the other models that the search listed."""

from typing import Any, Self

import numpy as np
import pandas as pd

from jaxsel._analysis.model_sets import find_tested_set, has_full_model_test
from jaxsel._analysis.selection import (
    resample_selection,
    score_model,
)
from jaxsel._core.errors import InputError, quote_names, validate_integer
from jaxsel._inputs.options import validate_boolean
from jaxsel._inputs.problem import Problem
from jaxsel._runtime.entry_points import entry_point
from jaxsel.regression.inference.model_sets import ModelSet
from jaxsel.regression.search.greedy import DIRECTIONS
from jaxsel.results.charts import kinds, model_grid
from jaxsel.results.charts.figures import Chart
from jaxsel.results.confidence_set import ConfidenceSetResult
from jaxsel.results.document import Document, Figure
from jaxsel.results.listed_models import ListedModels, SelectionLabels
from jaxsel.results.phrases import regressions
from jaxsel.results.phrases.common import format_count, format_list, include_if, lowercase_first
from jaxsel.results.phrases.intervals import describe_interval_method
from jaxsel.results.phrases.problems import describe_problem
from jaxsel.results.render.rounding import format_percent
from jaxsel.results.stability import Stability

__all__ = ["Selection", "SelectionLabels"]

MAX_SAMPLE_COUNT = 100_000
_MAX_REPORTED_SET_TERM_COUNT = 30
"""With more free terms, the confidence set may take minutes, so the report and the charts omit it."""

_SUBSTANTIAL_SUPPORT_DELTA = 2
"""A model whose score is within this distance of the best has substantial support (Burnham and Anderson, 2002)."""
_LIKELIHOOD_CRITERIA = ("aic", "aicc", "bic", "ebic")


class Selection(ListedModels, ConfidenceSetResult):
    """A selected model, and the other models that its search listed.

    Intervals and p-values allow for the selection. Coefficients and standard errors are those of a fixed model.

    Attributes:
        formula: The formula passed to `select`.
        candidates: The labels of all terms of the formula.
        terms: The labels of the selected terms.
        rss: The residual sum of squares.
        deviance: The same value as `rss`, under the name that all families share.
        criterion: The name of the criterion, with "auto" resolved to "bic" or "ebic".
        score: The value of the criterion for this model.
        n_rows: The number of rows in use.
        n_dropped: The number of rows dropped for a missing value or a weight of 0.
    """

    _member_value_name = "p"

    @classmethod
    def of_model(cls, problem: Problem, model: np.ndarray, how: str) -> Self:
        """Fit a model that a vote or an average selected, and score it by BIC.

        Args:
            problem: The regression. For a generalised linear model, call this method on `GlmSelection`.
            model: The model, as a mask of terms.
            how: The selection method, as in "Elected by borda".

        Returns:
            The fit, in the form that `select` returns.
        """
        return cls(score_model(problem, model), SelectionLabels(how, "bic"))

    @property
    def r2(self) -> float:
        """The proportion of the variance of the response that the model explains."""
        fits = self._listed.fits
        return float(1 - self.rss / (fits.null_variance * (fits.n - self._problem.formula.intercept)))

    @property
    def adjr2(self) -> float:
        """`r2`, adjusted for the number of coefficients."""
        return float(self._standard_criteria["adjr2"][self._listed.chosen])

    @entry_point("Resampling")
    def stability(self, samples: int = 200, *, seed: int = 0, replace: bool = True) -> Stability:
        """Repeat the search on bootstrap samples, and count how often each term and each model is selected.

        Args:
            samples: The number of samples.
            seed: The random seed for the samples.
            replace: If False, each sample is half of the rows, drawn without replacement. Use that for a wide table
                and for cross-validation.

        Returns:
            The selection frequencies, with their Monte Carlo errors.
        """
        if self._procedure is None:
            raise InputError("stability repeats a search, but this model did not come from select. Use select.")
        samples = validate_integer("samples", samples, 2, MAX_SAMPLE_COUNT)
        replace = validate_boolean("replace", replace)
        seed = validate_integer("seed", seed, 0)
        problem = self._problem.parent or self._problem
        models = resample_selection(problem, self._procedure, samples, seed, replace)
        return Stability(problem, np.isin(problem.formula.labels, self.terms), models, samples, replace)

    def to_statsmodels(self) -> Any:
        """Refit the model in statsmodels, for its diagnostics and robust errors. Requires the `statsmodels` extra.

        Returns:
            The results of OLS or WLS on the same rows and design columns. An offset is subtracted from the response,
            and each row is repeated by its frequency weight.
        """
        from jaxsel._analysis.statsmodels_export import fit_in_statsmodels

        return fit_in_statsmodels(self._fit)

    def _find_model_set(self, level: float) -> ModelSet:
        return find_tested_set(self._problem, level)

    @property
    def _reports_confidence_set(self) -> bool:
        free_count = int(self._problem.space.free.sum())
        return 0 < free_count <= _MAX_REPORTED_SET_TERM_COUNT and has_full_model_test(self._problem)

    def build_document(self) -> Document:
        coef_table = self.coef_table
        selected_terms = set(self.terms)
        excluded_terms = [term for term in self.candidates if term not in selected_terms]
        caption = "Each dot is an estimate, and each bar its 95% interval. The dashed line marks no effect."
        models_heading = "Search path" if self._is_path else "Models compared" if len(self.table) > 1 else "Score"
        return Document(
            title=f"Choosing a model for {regressions.describe_response(self)}",
            finding=[
                describe_problem(self._problem),
                self._describe_selection(),
                self._describe_fit(),
                self._describe_alternatives(),
            ],
            warnings=[
                include_if(
                    self.aliased, f"Omitted as linear combinations of other columns: {quote_names(self.aliased)}."
                )
            ],
            figures=[Figure(self._effect_chart_kind, caption)],
            sections={
                "Coefficients": [
                    regressions.build_coefficient_table(coef_table, "95%", ""),
                    coef_table.attrs["note"],
                    lambda: include_if(excluded_terms, f"Not in the model: {format_list(excluded_terms, 30)}."),
                ],
                models_heading: self._build_model_blocks(),
                "Confidence set": [lambda: self._build_confidence_blocks() if self._reports_confidence_set else None],
            },
            methods=self._describe_methods,
        )

    @property
    def _effect_chart_kind(self) -> str:
        return "coefficients"

    def _describe_selection(self) -> str:
        search = self._labels.search
        response = regressions.describe_response(self)
        criterion = regressions.describe_criterion(self.criterion)
        if search is None:
            subject = f"{self._labels.description}, the model for {response}"
        elif search == "exhaustive":
            subject = f"In an exhaustive search, the model for {response} that is best by {criterion}"
        else:
            subject = f"The model for {response} that the {search} search selected by {criterion}"
        terms = include_if(self.terms, f": {format_list(self.terms)}")
        candidates = format_count(len(self.candidates), "candidate term")
        caveat = include_if(search == "splicing", " Splicing is a local search, so a better model may exist.")
        return f"{subject} keeps {len(self.terms):,} of {candidates}{terms}.{caveat}"

    def _describe_fit(self) -> str:
        return (
            f"It explains {format_percent(self.r2, 2)} of the variance (R^2), or {format_percent(self.adjr2, 2)} "
            f"adjusted. Sigma, the standard deviation of the errors, is {self.sigma:.4g} on {self.df:,} degrees of "
            "freedom."
        )

    def _describe_alternatives(self) -> str:
        if self._labels.search is None or len(self.table) == 1 or self.criterion not in _LIKELIHOOD_CRITERIA:
            return ""
        margin = f"within {_SUBSTANTIAL_SUPPORT_DELTA} points of it"
        if count := int((self.table["delta"] < _SUBSTANTIAL_SUPPORT_DELTA).sum()) - 1:
            return f"The selection is uncertain: {format_count(count, 'other listed model')} scored {margin}."
        return f"No other listed model scored {margin}."

    def _describe_methods(self) -> list[str]:
        search = self._labels.search
        if search is None:
            method = f"We report one model, {lowercase_first(self._labels.description)}, fitted separately."
        else:
            criterion = regressions.describe_criterion(self.criterion, in_full=True)
            method = f"We selected terms by {regressions.describe_search(search)}, with models scored by {criterion}."
        penalty = self._call_options.get("coef_penalty", 0)
        return [
            *regressions.describe_data(self, len(self.candidates)),
            method,
            include_if(penalty, f"The criterion also added {penalty} for each unit of absolute standardised slope."),
            include_if(search in (*DIRECTIONS, "splicing"), "Such a search need not find the best subset."),
            include_if(
                len(self.table) > 1 and "weight" in self.table,
                "Model weights are Akaike weights, or their analogue for the criterion (Burnham and Anderson, 2002).",
            ),
            self._describe_interval_method(),
        ]

    def _describe_interval_method(self) -> str:
        own_method = self._outcome.interval_method
        if not self._fit.has_refit or (own_method is not None and own_method.name == self.interval_method):
            return self.coef_table.attrs["note"]
        return describe_interval_method(self._intervals.compute_for_coefficients(0.95, "auto"))

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"table": self.table, "coefficients": self.coef_table}

    def _draw_coefficients(self, ax: Any) -> None:
        title = f"Coefficients with 95% {self.interval_method} intervals"
        model_grid.draw_coefficients(ax, self.coef_table, title)

    def charts(self) -> dict[str, Chart]:
        charts = {
            "criterion": Chart(self._draw_criterion),
            "models": Chart(self._draw_models, min(len(self._sizes), kinds.MAX_ROW_COUNT) + 5),
            "coefficients": Chart(self._draw_coefficients, len(self._coefficient_index)),
        }
        return charts | {"confidence_set": self._confidence_chart} if self._reports_confidence_set else charts

    def _get_summary_fields(self) -> dict[str, Any]:
        names = ("terms", "coef", "se", "coef_table", "rss", "score", "r2", "adjr2", "sigma", "df", "aliased")
        return {name: getattr(self, name) for name in (*names, "criterion", "is_exact", "n_rows", "n_dropped")} | {
            "score_se": self._score_se,
            "chosen": self._labels.description,
            "interval_method": self.interval_method,
            "inference": self.coef_table.attrs["note"],
        }
