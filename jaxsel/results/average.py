"""The result of `average`: the probabilities of terms and models, and the summary."""

from functools import cached_property
from itertools import compress
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from jaxsel._analysis.averaging import find_median_model
from jaxsel._analysis.model_sets import find_probable_set
from jaxsel._core.errors import validate_choice
from jaxsel._inputs.averaging_options import AveragingOptions
from jaxsel._inputs.problem import Problem
from jaxsel._runtime.entry_points import entry_point
from jaxsel.regression.averaging.chain_runner import CHAIN_COUNT, MAX_R_HAT
from jaxsel.regression.averaging.chains import SampledPosterior
from jaxsel.regression.averaging.posteriors import ModelPosterior
from jaxsel.regression.inference.model_sets import ModelSet
from jaxsel.results.averaged_coefficients import INTERVAL_DRAW_COUNT, AveragedCoefficients
from jaxsel.results.charts.figures import Chart
from jaxsel.results.charts.kinds import draw_shares
from jaxsel.results.charts.model_grid import draw_coefficients, draw_term_grid
from jaxsel.results.confidence_set import ConfidenceSetResult
from jaxsel.results.document import Document, Figure
from jaxsel.results.phrases import averages, regressions
from jaxsel.results.phrases.common import format_count, format_level, include_if
from jaxsel.results.phrases.problems import describe_problem
from jaxsel.results.selection import Selection


class Average(AveragedCoefficients, ConfidenceSetResult):
    """A regression averaged over its models.

    Attributes:
        inclusion: The posterior probability that each term is in the model.
        is_exact: False if the models were sampled. `table` and `coef_table` then include Monte Carlo errors.
        chains_agree: Whether every R-hat is at most 1.05. None if `is_exact`.
        n_models: The number of models that were averaged or, if they were sampled, visited.
        log_evidence: The log Bayes factor of the mixture against the model without terms. With a criterion, the log
            of the mean weight. None if the models were sampled.
        formula: The formula passed to `average`.
        n_rows: The number of rows in use.
        n_dropped: The number of rows dropped for a missing value or a weight of 0.
    """

    _member_value_name = "probability"
    _selection_class: ClassVar[type[Selection]] = Selection

    def __init__(self, problem: Problem, posterior: ModelPosterior, options: AveragingOptions) -> None:
        super().__init__(problem, posterior, options)
        terms = pd.Index(problem.formula.labels, name="term")
        self.inclusion = pd.Series(posterior.inclusion.clip(0, 1), terms, name="inclusion")
        self.is_exact = self._sample is None
        self.chains_agree = self._sample and self._sample.chains_agree
        self.n_models = posterior.count
        self.log_evidence = posterior.log_evidence
        self.formula = problem.formula.text
        self.n_rows = problem.rows
        self.n_dropped = problem.n_dropped
        self.devices = posterior.devices

    @property
    def term_table(self) -> pd.DataFrame:
        """`inclusion` and, if the models were sampled, its Monte Carlo error and R-hat."""
        table = self.inclusion.to_frame()
        return table.assign(mc_error=self._sample.inclusion_error, r_hat=self._sample.r_hat) if self._sample else table

    @cached_property
    @entry_point("Finding the most probable models")
    def _top_models(self) -> tuple[np.ndarray, np.ndarray]:
        return self._posterior.find_top_models(self._options.top)

    @cached_property
    def table(self) -> pd.DataFrame:
        """The `top` most probable models, with their sizes and probabilities."""
        models, probabilities = self._top_models
        columns = {"size": models @ self._problem.space.widths, "probability": probabilities}
        if self._sample:
            columns["mc_error"] = probabilities * self._sample.relative_error
        return pd.DataFrame(columns, pd.Index(list(map(self._problem.formula.format_model, models)), name="model"))

    def _find_model(self, which: str) -> np.ndarray:
        if validate_choice("model", which, ("median", "best")) == "best":
            return self._top_models[0][0]
        return find_median_model(self._options.space, self.inclusion.to_numpy())

    def fit(self, which: str = "median") -> Selection:
        """Refit a single model.

        Args:
            which: "median" for the terms whose inclusion probability exceeds 0.5, or "best" for the most probable
                model.

        Returns:
            The fit in the form that `select` returns, scored by BIC.
        """
        model = self._find_model(which)
        name = "median-probability" if which == "median" else "most probable"
        problem = self._problem
        if problem.is_wide:
            problem, model = problem.take_terms(np.flatnonzero(model)), model[model]
        return self._selection_class.of_model(problem, model, f"Chosen as the {name} model")

    def _find_model_set(self, level: float) -> ModelSet:
        options = self._options
        return find_probable_set(self._posterior, options.space, options.model_prior, level, options.seed)

    @cached_property
    def _displayed_coef_table(self) -> pd.DataFrame:
        terms = averages.select_displayed_terms(self.inclusion.to_numpy())
        first = int(self._problem.formula.intercept)
        return self.coef_table.iloc[[*range(first), *(first + self._problem.space.columns_of(terms))]]

    def build_document(self) -> Document:
        options = self._options
        response = regressions.describe_response(self)
        level = format_level(options.level)
        size_limit = include_if(
            options.space.max_size < self._problem.space.max_size,
            f", up to {int(options.space.max_size):,} columns because there are few rows",
        )
        caveat = "A model without a term contributes 0 to its coefficient, which shrinks uncertain terms towards 0."
        finding = averages.describe_inclusion(self.inclusion, self.table["probability"].iloc[0], response)
        median_model = self._problem.formula.format_model(self._find_model("median"))
        return Document(
            title=f"Model averaging for {response}",
            finding=[describe_problem(self._problem), *finding],
            warnings=self._build_sampling_warnings(),
            figures=[Figure("inclusion", "The longer a bar, the stronger the evidence for the term.")],
            sections={
                "Model weights": [
                    f"{self._describe_computation()} Weights: {options.weighting_name}. "
                    f"Prior over models: {options.model_prior_name}{size_limit}."
                ],
                "Coefficients": [
                    f"The estimates and their {level} intervals, from {INTERVAL_DRAW_COUNT:,} draws, include model "
                    "uncertainty. Inclusion is the probability that a term is in the model.",
                    averages.describe_omitted_terms(self.inclusion.to_numpy()) or None,
                    regressions.build_coefficient_table(self._displayed_coef_table, level, caveat),
                    Figure("coefficients", f"Each dot is an estimate, and each bar its {level} interval."),
                ],
                "Terms": [lambda: averages.build_term_table(self.term_table)],
                "The most probable models": [
                    f"The median-probability model is {median_model}.",
                    *averages.build_model_blocks(self.table, self.inclusion.index),
                ],
                "Confidence set": [self._build_confidence_blocks],
            },
            methods=self._describe_methods,
        )

    def _describe_computation(self) -> str:
        if self._sample is None:
            return f"Averaged exactly over all {format_count(self.n_models, 'model')}."
        return (
            f"The models were sampled, so these values are estimates. {self._describe_sample(self._sample)} The "
            f"largest Monte Carlo error of an inclusion probability is {self._sample.inclusion_error.max():.2g}."
        )

    def _describe_sample(self, sample: SampledPosterior) -> str:
        agreement = include_if(self.chains_agree, f" The chains agree (R-hat at most {self._r_hat.max():.3f}).")
        return f"{CHAIN_COUNT} chains of {sample.steps:,} steps visited {self.n_models:,} models.{agreement}"

    @property
    def _r_hat(self) -> pd.Series:
        return self.term_table["r_hat"]

    def _build_sampling_warnings(self) -> list[str]:
        if self.is_exact or self.chains_agree:
            return []
        if not self._r_hat.max() > MAX_R_HAT:
            return ["The sample of models has not converged, so these values are not reliable. Use fewer terms."]
        return [
            f"The chains DO NOT AGREE on '{self._r_hat.idxmax()}' (R-hat {self._r_hat.max():.2f}, over {MAX_R_HAT}), "
            'so these values are not reliable. Use method="sample" with more steps, or fewer terms.'
        ]

    def _describe_sampler(self) -> str:
        return "weighted tempered Gibbs sampling (Zanella and Roberts, 2019)"

    def _describe_methods(self) -> list[str]:
        return [
            *regressions.describe_data(self, len(self.inclusion)),
            *averages.describe_priors(self._options.weighting_name, self._options.model_prior_name),
            f"The average over all {self.n_models:,} models was exact."
            if self.is_exact
            else f"{self.n_models:,} models were sampled by {self._describe_sampler()}.",
            "A coefficient is 0 in models without its term, and intervals are central intervals of draws from the "
            "averaged posterior.",
        ]

    def charts(self) -> dict[str, Chart]:
        models, probabilities = self._top_models
        grid = pd.DataFrame(models, [f"{probability:.3g}" for probability in probabilities], self.inclusion.index)
        inclusion_title = "The probability that each term is in the model"
        coefficient_title = f"Averaged coefficients, with {format_level(self._options.level)} intervals"
        terms = averages.select_displayed_terms(self.inclusion.to_numpy())
        inclusion = self.inclusion.iloc[terms]
        note = include_if(len(terms) < len(self.inclusion), f" ({len(terms):,} of {len(self.inclusion):,} terms)")
        row_count = len(self._problem.space.columns_of(terms)) + self._problem.formula.intercept
        return {
            "inclusion": Chart(lambda ax: draw_shares(ax, inclusion, inclusion_title + note), len(terms)),
            "models": Chart(
                lambda ax: draw_term_grid(ax, grid, "The most probable models", "probability"), len(grid) + 4
            ),
            "coefficients": Chart(
                lambda ax: draw_coefficients(ax, self._displayed_coef_table, coefficient_title + note), row_count
            ),
            "confidence_set": self._confidence_chart,
        }

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"coefficients": self.coef_table, "terms": self.term_table, "models": self.table}

    def _get_summary_fields(self) -> dict[str, Any]:
        names = "inclusion", "coef", "se", "coef_table", "term_table", "is_exact", "chains_agree", "n_models"
        labels = self._problem.formula.labels
        return {
            **{name: getattr(self, name) for name in (*names, "log_evidence", "n_rows", "n_dropped")},
            **{f"{which}_model": list(compress(labels, self._find_model(which))) for which in ("median", "best")},
            "prior": self._options.weighting_name,
            "model_prior": self._options.model_prior_name,
            "level": self._options.level,
        }
