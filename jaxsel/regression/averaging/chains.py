"""The posterior over models that Markov chains estimate, for any score. transitions.py describes the chains."""

from functools import cached_property
from itertools import count as count_from

import numpy as np
from jaxtyping import Float

from jaxsel._core.monte_carlo import compute_monte_carlo_error
from jaxsel._core.progress import track_progress
from jaxsel._runtime.devices import get_device_count
from jaxsel._runtime.dispatch import Stage, dispatch
from jaxsel.regression.averaging.chain_runner import MAX_R_HAT, ROUND_STEPS, ChainRunner
from jaxsel.regression.averaging.model_priors import LogPrior
from jaxsel.regression.averaging.posteriors import (
    ByModel,
    CoefficientMoments,
    ModelFits,
    ModelPosterior,
    Models,
    compute_logsumexp,
    select_top_indices,
)
from jaxsel.regression.averaging.transitions import NeighbourScorer
from jaxsel.regression.averaging.visited_models import VisitedModels
from jaxsel.regression.space import ModelSpace

TARGET_ERROR = 0.005
"""Adaptive sampling stops once the chains converge and every inclusion probability has at most this standard error."""

_MIN_ROUND_COUNT = 4
MIN_STEP_COUNT = _MIN_ROUND_COUNT * ROUND_STEPS
_MAX_ADAPTIVE_STEPS = 2**14
_MAX_ADAPTIVE_COST = 15 * 10**9
"""Adaptive sampling also stops at this `ChainRunner.cost`. It is an estimate, so that a seed determines the result."""
_MAX_EXTENSION_FACTOR = 4
_MAX_RESAMPLE_SIZE = 2**14
_MIN_RESAMPLE_SIZE = 2**10
_FITTING_OPERATIONS = 2**33
"""The approximate operation budget for fitting resampled visits to estimate the coefficients."""


class SampledPosterior(ModelPosterior):
    """The posterior estimated from `CHAIN_COUNT` chains. Up to a quarter of each chain is discarded as burn-in.

    Args:
        fits: Fits the visited models to estimate the coefficients.
        scorer: Computes the same log weights as `fits`, inside a chain.
        space: The candidate models.
        prior: The prior over models.
        seed: The random seed. The chains do not depend on the number of threads or devices.
        steps: The number of steps per chain. With None, sampling stops once the chains converge with errors below
            `TARGET_ERROR`, or at `_MAX_ADAPTIVE_STEPS` or `_MAX_ADAPTIVE_COST`. Those limits are multiplied by
            `_MAX_EXTENSION_FACTOR` while the chains have not converged.

    Attributes:
        steps: The number of steps that each chain took.
        inclusion_error: The Monte Carlo error of each inclusion probability.
        r_hat: The R-hat of each term; 1 at convergence.
    """

    def __init__(
        self,
        fits: ModelFits,
        scorer: NeighbourScorer,
        space: ModelSpace,
        prior: LogPrior,
        seed: int,
        steps: int | None,
    ) -> None:
        self.fits = fits
        self.log_evidence = None
        self.devices = get_device_count()
        with dispatch(Stage.CHAINS):
            runner = ChainRunner(scorer, space, prior, seed)
            self._run_rounds(
                runner, max(_MIN_ROUND_COUNT, -(-(steps or _MAX_ADAPTIVE_STEPS) // ROUND_STEPS)), steps is None
            )
        self.steps = len(runner.traces) * ROUND_STEPS
        times, log_posterior, flipped_terms = map(np.hstack, zip(*runner.traces, strict=True))
        burn_in = runner.burn_in * ROUND_STEPS
        self._visited = VisitedModels(space.forced_in, flipped_terms, burn_in)
        self._visits = self._visited.visit_to_model
        self._weights = times[:, burn_in:].ravel() / times[:, burn_in:].sum()
        self._log_posterior = log_posterior[:, burn_in:].ravel()[self._visited.first_visits]
        self.count = len(self._visited)
        size = float(self.inclusion @ space.widths) + 1
        operations_per_fit = self._get_fitted_row_count(space) * size**2
        self._max_fit_count = max(_MIN_RESAMPLE_SIZE, int(_FITTING_OPERATIONS / operations_per_fit))

    def _get_fitted_row_count(self, space: ModelSpace) -> int:
        """Return the number of rows of the matrix from which each model is fitted."""
        return len(space.column_terms)

    def _run_rounds(self, runner: ChainRunner, planned_rounds: int, is_adaptive: bool) -> None:
        with track_progress("Sampling models", None) as report:
            for round_count in count_from(1):
                runner.run_round()
                report(round_count * ROUND_STEPS)
                if round_count not in (2, planned_rounds) and round_count % _MIN_ROUND_COUNT:
                    continue
                self.inclusion, self.inclusion_error, self.r_hat = runner.estimate_inclusion()
                runner.adapt_rates(self.inclusion)
                fraction = round_count / planned_rounds
                if is_adaptive:
                    fraction = self._get_adaptive_fraction(max(fraction, runner.cost / _MAX_ADAPTIVE_COST))
                if fraction >= 1 and round_count >= _MIN_ROUND_COUNT:
                    return

    def _get_adaptive_fraction(self, budget_fraction: float) -> float:
        """Return the completed fraction of an adaptive run that has used `budget_fraction` of its steps or cost."""
        if not self.chains_agree:
            return budget_fraction / _MAX_EXTENSION_FACTOR
        return 1 if self.inclusion_error.max() <= TARGET_ERROR else budget_fraction

    def _take_models(self, indices: np.ndarray) -> Models:
        models: Models = self._visited.take_sparse(indices).toarray()
        return models

    @property
    def chains_agree(self) -> bool:
        return bool(self.r_hat.max() <= MAX_R_HAT)

    def _resample_visits(self, count: int, offset: float) -> np.ndarray:
        """Draw `count` equally weighted visits by systematic resampling, in chain order."""
        cumulative_rates = np.cumsum(self._weights)
        positions = (np.arange(count) + offset) / count * cumulative_rates[-1]
        indices = np.searchsorted(cumulative_rates, positions)
        return self._visits[indices]

    def _resample_for_moments(self) -> tuple[np.ndarray, np.ndarray, ByModel]:
        """Return the indices of the models to fit, each resampled visit's index into them, and their frequencies."""
        visits = self._resample_visits(min(_MAX_RESAMPLE_SIZE, self._max_fit_count), 0.5)
        unique_indices, inverse_indices, counts = np.unique(visits, return_inverse=True, return_counts=True)
        return unique_indices, inverse_indices, counts / len(visits)

    @cached_property
    def _coefficients(self) -> tuple[CoefficientMoments, np.ndarray]:
        unique_indices, inverse_indices, frequencies = self._resample_for_moments()
        means, within_variance = self.fits.compute_within_moments(self._take_models(unique_indices), frequencies)
        means = means[inverse_indices]
        between = np.cov(means, rowvar=False, ddof=0)
        return CoefficientMoments(means.mean(0), within_variance + between), compute_monte_carlo_error(means)

    def compute_moments(self) -> CoefficientMoments:
        return self._coefficients[0]

    @property
    def coef_error(self) -> Float[np.ndarray, " coefficients"]:
        """The Monte Carlo error of each averaged coefficient."""
        return self._coefficients[1]

    @cached_property
    def _normaliser(self) -> tuple[float, float]:
        return self._estimate_normaliser()

    def _estimate_normaliser(self) -> tuple[float, float]:
        """Estimate the log normalising constant of the posterior, and the constant's relative error.

        The unnormalised mass of the models visited by the first half of the chains is known exactly. The second half
        estimates their posterior probability (George and McCulloch, 1997).
        """
        half = len(self._visits) // 2
        is_known = np.zeros(len(self._log_posterior), bool)
        is_known[self._visits[:half]] = True
        weights = self._weights[half:] / self._weights[half:].mean()
        is_inside = is_known[self._visits[half:]]
        known_fraction = (weights * is_inside).mean()
        if not known_fraction > 0:
            return np.nan, np.nan
        log_total = max(
            compute_logsumexp(self._log_posterior[is_known]) - np.log(known_fraction),
            compute_logsumexp(self._log_posterior),
        )
        relative_error = compute_monte_carlo_error(weights * (is_inside - known_fraction)) / known_fraction
        return float(log_total), float(relative_error)

    @property
    def relative_error(self) -> float:
        """The relative Monte Carlo error of each model's probability."""
        return self._normaliser[1]

    def find_top_models(self, count: int) -> tuple[Models, ByModel]:
        top_indices = select_top_indices(self._log_posterior, count)
        return self._take_models(top_indices), np.exp(self._log_posterior[top_indices] - self._normaliser[0])

    def _draw_model_indices(self, rng: np.random.Generator, count: int) -> np.ndarray:
        fitted = min(count, self._max_fit_count)
        return self._resample_visits(fitted, rng.random())[np.arange(count) * fitted // count]

    def draw_models(self, rng: np.random.Generator, count: int) -> Models:
        return self._take_models(self._draw_model_indices(rng, count))
