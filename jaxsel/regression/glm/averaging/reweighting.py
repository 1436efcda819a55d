"""An importance-sampled posterior, for more generalised linear models than can be fitted.

A chain that fitted every neighbour at each step would take minutes. The proposal distribution is therefore the
posterior of the quadratic approximation at a probable model. It is sampled independently if its lattice is small enough
to sum, and otherwise by Markov chains. The sampled models are then fitted, and each visit has the weight

    w = true posterior / proposal.

The proposal affects only which models are sampled. A poor proposal gives variable weights and a larger Monte Carlo
error, so it is first corrected by regressing the log weights of a pilot sample on its terms. If `max_size` is binding,
the sample can miss the most probable models. The models near the mode are then summed exactly (swap_search.py), and the
sample estimates only the remainder.

Source: Owen (2013), Monte Carlo Theory, Methods and Examples.
"""

from functools import cached_property

import numpy as np

from jaxsel._core.monte_carlo import compute_monte_carlo_error
from jaxsel._runtime.arrays import use_numpy
from jaxsel.regression.averaging.chain_runner import CHAIN_COUNT, compute_r_hat
from jaxsel.regression.averaging.chains import MIN_STEP_COUNT, TARGET_ERROR, SampledPosterior
from jaxsel.regression.averaging.exact import Branches, LatticePosterior
from jaxsel.regression.averaging.linear_fits import LinearFits
from jaxsel.regression.averaging.model_priors import LogPrior
from jaxsel.regression.averaging.model_weights import create_weight_function
from jaxsel.regression.averaging.posteriors import (
    ByModel,
    CoefficientMoments,
    ModelFits,
    Models,
    check_finite_weight,
    compute_logsumexp,
    find_unique_models,
)
from jaxsel.regression.criteria import QuadraticCriterion
from jaxsel.regression.glm.averaging.glm_fits import GlmFits
from jaxsel.regression.glm.averaging.swap_search import Neighbourhood, is_size_binding, search_neighbourhood
from jaxsel.regression.space import ModelSpace

_MAX_BRANCHES = 2**13
_MAX_LATTICE_SECONDS = 2
"""Chains are used if summing the lattice is estimated to take longer than this on one core."""
_SAMPLE_SIZES = (2**13, 2**16)
"""The numbers of visits to fit. The second is used if the first leaves an error above `TARGET_ERROR`."""
_PILOT_SIZE = 2**9
_RIDGE = 2.0
_MAX_PILOT_COUNT = 4
_TARGET_EFFICIENCY = 0.6


def _find_summable_branches(space: ModelSpace) -> Branches | None:
    branches = Branches.from_space(space, max_count=_MAX_BRANCHES)
    return (
        branches
        if branches is not None and len(branches.outer_masks) * branches.seconds < _MAX_LATTICE_SECONDS
        else None
    )


@use_numpy()
def _compute_log_posterior(fits: ModelFits, prior: LogPrior, models: Models) -> ByModel:
    return fits.compute_log_weights(models) + prior.compute_log_prob(models)


@use_numpy()
def _tilt_prior(prior: LogPrior, fits: GlmFits, approximate: LinearFits, centre: np.ndarray) -> LogPrior:
    """Tilt `prior` so that the proposal has the true odds for each single move from the model `centre`.

    The odds of dropping a term of `centre` are never reduced, since the chains could then miss its substitutes.
    """
    neighbours = centre ^ np.eye(len(centre), dtype=bool)
    terms = np.flatnonzero(fits.space.allows(neighbours))
    models = np.vstack([centre, neighbours[terms]])
    errors = fits.compute_log_weights(models) - approximate.compute_log_weights(models)
    errors = np.nan_to_num(errors[1:] - errors[0], posinf=0, neginf=0)
    tilt = np.zeros(len(centre))
    tilt[terms] = np.where(centre[terms], -np.maximum(errors, 0), errors)
    return prior._replace(by_term=prior.by_term + tilt)


def _compute_r_hat(
    visited: Models, weights: ByModel, known_inclusion: np.ndarray | float = 0.0, known_probability: float = 0.0
) -> np.ndarray:
    """Compare the chains' weighted inclusion frequencies. Each includes the sums over the models known exactly."""
    by_chain = weights.reshape(CHAIN_COUNT, -1, 1)
    sums = known_inclusion + (by_chain * visited.reshape(CHAIN_COUNT, -1, visited.shape[1])).mean(1)
    return compute_r_hat(sums / (known_probability + by_chain.mean(1)).clip(min=np.finfo(float).tiny))


class ReweightedPosterior(SampledPosterior):
    """A sample from the quadratic approximation, reweighted by the exact deviances of its models.

    Args:
        fits: The exact fits.
        prior: The log prior over models.
        centre: The term mask of the reference model of `fits`.
        seed: The random seed.
        steps: The number of steps in each chain, or None to stop at convergence.

    Attributes:
        is_independent: Whether the sample consists of independent draws, and not of chains.
        efficiency: The effective sample size divided by the number of fitted visits, from 0 to 1.
        exact_probability: The total probability of the models that were summed exactly.
    """

    fits: GlmFits
    exact_probability = 0.0
    _is_search_complete = True

    def __init__(self, fits: GlmFits, prior: LogPrior, centre: np.ndarray, seed: int, steps: int | None) -> None:
        space = fits.space
        factor = fits.fitter.solver.build_quadratic_approximation(fits.centre)
        approximate = LinearFits(factor, space, create_weight_function(QuadraticCriterion(fits.criterion)))
        tilted = _tilt_prior(prior, fits, approximate, centre)
        self.fits, branches = (
            fits,
            _find_summable_branches(space) if steps is None and approximate.has_full_model else None,
        )
        self.is_independent = branches is not None
        pilots: list[tuple[float, LogPrior]] = []
        for index in range(0 if is_size_binding(space, centre) else _MAX_PILOT_COUNT):
            self._sample_proposal(approximate, tilted, branches, seed + index + 1, MIN_STEP_COUNT)
            correction, efficiency = self._regress_log_weights(prior)
            pilots.append((efficiency, tilted))
            if efficiency > _TARGET_EFFICIENCY:
                break
            tilted = tilted._replace(by_term=tilted.by_term + correction)
        best_tilted = max(pilots, key=lambda pilot: pilot[0], default=(0, tilted))[1]
        # A pilot of independent draws is a complete sample.
        if branches is None or not pilots or best_tilted is not tilted:
            self._sample_proposal(approximate, best_tilted, branches, seed, steps)
        self._reweight_sample(prior, centre)

    def _sample_proposal(
        self, approximate: LinearFits, prior: LogPrior, branches: Branches | None, seed: int, steps: int | None
    ) -> None:
        """Set the sampler's state from chains or, with `branches`, from independent draws and exact inclusion."""
        if branches is None:
            super().__init__(self.fits, approximate.create_neighbour_scorer(), approximate.space, prior, seed, steps)
            self._models = super()._take_models(np.arange(self.count))
            return
        exact, draw_count = LatticePosterior(approximate, prior, branches), max(_SAMPLE_SIZES)
        self._models, self._visits = find_unique_models(exact.draw_models(np.random.default_rng([seed, 1]), draw_count))
        self._weights, self._max_fit_count = np.full(draw_count, 1 / draw_count), draw_count
        self._log_posterior = _compute_log_posterior(approximate, prior, self._models)
        self.inclusion = exact.inclusion
        self.inclusion_error, self.r_hat = np.zeros_like(exact.inclusion), np.ones_like(exact.inclusion)
        self.count, self.steps, self.log_evidence = len(self._models), draw_count // CHAIN_COUNT, None

    def _regress_log_weights(self, prior: LogPrior) -> tuple[np.ndarray, float]:
        """Return the ridge regression of a pilot sample's log weights on its term masks, and its efficiency."""
        indices, counts = np.unique(self._resample_visits(_PILOT_SIZE, 0.5), return_counts=True)
        log_weights = _compute_log_posterior(self.fits, prior, self._models[indices]) - self._log_posterior[indices]
        check_finite_weight(log_weights.max())
        is_finite = np.isfinite(log_weights)
        table = np.column_stack([self._models[indices], log_weights])[is_finite]
        # Truncated importance weights fit the probable models, and ignore those that only the proposal favours.
        weights = counts[is_finite] * np.exp((table[:, -1] - np.quantile(table[:, -1], 0.75)).clip(max=0))
        table = (table - np.average(table, 0, weights)) * np.sqrt(weights)[:, None]
        masks, deviations = table[:, :-1], table[:, -1]
        gram = masks @ masks.T + _RIDGE * np.eye(len(masks))
        ratios = np.exp(log_weights - log_weights.max())
        return np.linalg.solve(gram, deviations) @ masks, float(
            (counts @ ratios) ** 2 / (counts @ ratios**2) / _PILOT_SIZE
        )

    def _take_models(self, indices: np.ndarray) -> Models:
        return self._models[indices]

    def _reweight_sample(self, prior: LogPrior, centre: np.ndarray) -> None:
        """Replace the proposal's sample and statistics with importance-weighted ones."""
        fits = self.fits
        true_log_posterior = np.full(len(self._models), np.nan)
        proposal_statistics = self.inclusion, self.inclusion_error, self.r_hat
        proposal_normaliser = self._estimate_normaliser()
        neighbourhood = None
        for sample_size in _SAMPLE_SIZES:
            visits = self._resample_visits(sample_size, 0.5)
            if len(unfitted := np.unique(visits[np.isnan(true_log_posterior[visits])])):
                true_log_posterior[unfitted] = _compute_log_posterior(fits, prior, self._models[unfitted])
            log_ratios = true_log_posterior[visits] - self._log_posterior[visits]
            check_finite_weight(log_ratios.max())
            weights = sample_size * np.exp(log_ratios - compute_logsumexp(log_ratios))
            self.efficiency = float(1 / (weights**2).mean())
            self._correct_inclusion(self._models[visits], weights, *proposal_statistics)
            best = self._models[np.nanargmax(true_log_posterior)]
            if neighbourhood is None and (is_size_binding(fits.space, centre) or is_size_binding(fits.space, best)):
                neighbourhood = search_neighbourhood(fits, prior, np.stack([best, centre]))
            # The normaliser is NaN if no model was visited twice. The neighbourhood's probability is then unknown.
            if neighbourhood is not None and np.isfinite(proposal_normaliser[0]):
                weights = self._stratify_sample(
                    neighbourhood, self._models[visits], log_ratios, proposal_statistics[2], proposal_normaliser
                )
            # More fits cannot reduce the error of the proposal's own statistics.
            if self.inclusion_error.max() <= max(TARGET_ERROR, proposal_statistics[1].max() + TARGET_ERROR / 2):
                break
        self._visits = visits
        self._weights = weights / sample_size
        self._log_posterior = np.nan_to_num(true_log_posterior, nan=-np.inf, neginf=-np.inf)
        self._sample_size = sample_size
        if neighbourhood is not None and np.isfinite(proposal_normaliser[0]):
            self._append_neighbourhood(neighbourhood)

    def _stratify_sample(
        self,
        neighbourhood: Neighbourhood,
        visited: Models,
        log_ratios: ByModel,
        proposal_r_hat: np.ndarray,
        proposal_normaliser: tuple[float, float],
    ) -> ByModel:
        """Combine the exact sum over `neighbourhood` with the sample of the others. Return the visits' weights."""
        known_count = len(neighbourhood.models)
        indices = find_unique_models(np.concatenate([neighbourhood.models, visited]))[1]
        is_known = np.isin(indices[known_count:], indices[:known_count])
        log_weights = np.where(is_known, -np.inf, log_ratios + proposal_normaliser[0])
        log_total = compute_logsumexp(np.append(neighbourhood.log_posterior, log_weights - np.log(len(visited))))
        weights = np.exp(log_weights - log_total)
        known_inclusion = np.exp(neighbourhood.log_posterior - log_total) @ neighbourhood.models
        remainder = weights.mean()
        self.inclusion = known_inclusion + weights @ visited / len(visited)
        # The remainder is relative to the proposal's normaliser, which has its own Monte Carlo error.
        deviations = weights[:, None] * (visited - self.inclusion)
        normaliser_error = proposal_normaliser[1] * np.abs(deviations.mean(0))
        self.inclusion_error = compute_monte_carlo_error(deviations) + normaliser_error
        self.r_hat = np.maximum(proposal_r_hat, _compute_r_hat(visited, weights, known_inclusion, 1 - remainder))
        relative_error = float(compute_monte_carlo_error(weights)) + proposal_normaliser[1] * remainder
        self._normaliser = float(log_total), relative_error
        self.exact_probability = float(1 - remainder)
        return weights

    def _append_neighbourhood(self, neighbourhood: Neighbourhood) -> None:
        """Add one visit for each model of `neighbourhood`, weighted by its probability."""
        sampled_count = len(self._models)
        self._models, indices = find_unique_models(np.concatenate([self._models, neighbourhood.models]))
        log_posterior = np.empty(len(self._models))
        log_posterior[indices[:sampled_count]] = self._log_posterior
        log_posterior[indices[sampled_count:]] = neighbourhood.log_posterior
        self._log_posterior = log_posterior
        self._visits = np.append(indices[self._visits], indices[sampled_count:])
        self._weights = np.append(self._weights, np.exp(neighbourhood.log_posterior - self._normaliser[0]))
        self.count = len(self._models)
        self._is_search_complete = neighbourhood.is_complete

    @property
    def chains_agree(self) -> bool:
        return super().chains_agree and self._is_search_complete

    def _correct_inclusion(
        self, visited: Models, weights: ByModel, inclusion: np.ndarray, error: np.ndarray, proposal_r_hat: np.ndarray
    ) -> None:
        """Estimate inclusion with the proposal's more precise `inclusion` as a control variate."""
        weighted = weights @ visited / len(visited)
        unweighted = visited.mean(0)
        self.inclusion = (inclusion + weighted - unweighted).clip(0, 1)
        # Both terms come from the same chains, so their standard errors are added, and not their variances.
        corrections = weights[:, None] * (visited - weighted) - (visited - unweighted)
        self.inclusion_error = error + compute_monte_carlo_error(corrections)
        self.r_hat = np.maximum(proposal_r_hat, _compute_r_hat(visited, weights))

    @cached_property
    def probabilities(self) -> tuple[Models, ByModel]:
        """The fitted models, and the total importance weight of each."""
        frequencies = np.bincount(self._visits, self._weights, len(self._models))
        return self._models[frequencies > 0], frequencies[frequencies > 0]

    @cached_property
    def _coefficients(self) -> tuple[CoefficientMoments, np.ndarray]:
        moments = self.fits.compute_mixture_moments(*self.probabilities)
        sampled = slice(self._sample_size)
        means = self.fits.coefficients(self._models[self._visits[sampled]])
        return moments, compute_monte_carlo_error(
            (means - moments.mean) * (self._weights[sampled] * len(means))[:, None]
        )
