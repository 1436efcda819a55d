"""The result of `average` for logistic, Poisson or other generalised linear models."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._analysis.glm_diagnostics import describe_separation
from jaxsel._analysis.prediction import EncodedRows, predict_mixture_means
from jaxsel._inputs.glm_problem import GlmProblem
from jaxsel.regression.averaging.chains import SampledPosterior
from jaxsel.regression.glm.averaging.glm_fits import MIN_PROBABILITY
from jaxsel.regression.glm.averaging.glm_posterior import GlmPosterior
from jaxsel.regression.glm.averaging.reweighting import ReweightedPosterior
from jaxsel.regression.glm.averaging.screening import NEGLIGIBLE_PROBABILITY
from jaxsel.results.average import Average
from jaxsel.results.glm_result import GlmResult, add_ratio_columns
from jaxsel.results.glm_selection import GlmSelection
from jaxsel.results.phrases.common import include_if

_MIN_EFFICIENCY = 0.05


class GlmAverage(GlmResult, Average):
    """An average of generalised linear models. It has the members of `Average`.

    `predict` averages the probabilities or mean counts of the models, which differs from a prediction with the
    averaged coefficients. `dispersion` describes the most probable model.
    """

    _problem: GlmProblem
    _posterior: GlmPosterior
    _selection_class = GlmSelection
    _diagnostic_model_name = "the most probable model"

    @property
    def _diagnostic_columns(self) -> np.ndarray:
        return self._find_model("best")[self._problem.space.column_terms]

    @cached_property
    def _separated_models(self) -> tuple[np.ndarray, np.ndarray]:
        """The term masks and the probabilities of the separated models."""
        models, probabilities = self._posterior.probabilities
        is_separated = self._posterior.fits.is_separated(models)
        # The engine determines whether models of negligible probability are fitted, so they are not reported.
        is_separated &= probabilities[is_separated].sum() > NEGLIGIBLE_PROBABILITY
        return models[is_separated], probabilities[is_separated]

    @cached_property
    def separation(self) -> str | None:
        """A sentence that names the separating columns of the most probable separated model.

        None unless the separated models have a total probability over 1e-9.
        """
        models, probabilities = self._separated_models
        if not len(models):
            return None
        return describe_separation(self._problem, models[probabilities.argmax()][self._problem.space.column_terms])

    @property
    def separated_probability(self) -> float:
        """The total probability of the separated models. Their coefficients are Firth's estimates."""
        return float(self._separated_models[1].sum())

    @cached_property
    def coef_table(self) -> pd.DataFrame:
        """`Average.coef_table` on the link scale, with the exponentials of `coef`, `lower` and `upper`.

        Those are `odds_ratio` or `rate_ratio`, `ratio_lower` and `ratio_upper`.
        """
        return add_ratio_columns(self._problem.family, super().coef_table)

    @cached_property
    def _mixture(self) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients and the probabilities of the models whose probability exceeds `MIN_PROBABILITY`."""
        models, probabilities = self._posterior.probabilities
        is_included = probabilities > MIN_PROBABILITY
        return self._posterior.fits.coefficients(models[is_included]), probabilities[is_included]

    def _predict_means(self, rows: EncodedRows) -> np.ndarray:
        return predict_mixture_means(self._problem.fitter, rows, *self._mixture)

    def _describe_separation_handling(self) -> str:
        return (
            f"Separated models have a total probability of {self.separated_probability:.2g}. Each is weighted by the "
            "infimum of its deviance, and its coefficients are Firth's estimates, which are finite but very uncertain."
        )

    def _describe_sample(self, sample: SampledPosterior) -> str:
        assert isinstance(sample, ReweightedPosterior)
        independent_draws = f"Independent draws found {self.n_models:,} models."
        exact_sum = include_if(
            sample.exact_probability > 0,
            f" The models near the best, with {sample.exact_probability:.1%} of the probability, were summed exactly.",
        )
        return (
            f"{independent_draws if sample.is_independent else super()._describe_sample(sample)} The sample came from "
            "a quadratic approximation, and was reweighted by true deviances, with an efficiency of "
            f"{sample.efficiency:.0%}.{exact_sum}"
        )

    def _describe_sampler(self) -> str:
        assert isinstance(self._sample, ReweightedPosterior)
        sampler = "independent draws" if self._sample.is_independent else super()._describe_sampler()
        return f"{sampler} from a quadratic approximation to the deviance, and reweighted by true deviances"

    def _build_sampling_warnings(self) -> list[str]:
        warnings = super()._build_sampling_warnings()
        sample = self._sample
        if isinstance(sample, ReweightedPosterior) and sample.efficiency < _MIN_EFFICIENCY * (
            1 - sample.exact_probability
        ):
            warnings.append(
                f"The reweighting efficiency, {sample.efficiency:.1%}, is too low for reliable Monte Carlo errors. "
                "Use fewer terms."
            )
        return warnings

    def _get_summary_fields(self) -> dict[str, Any]:
        return super()._get_summary_fields() | {"separated_probability": self.separated_probability}
