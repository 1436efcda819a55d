"""Runs rounds of Markov chains over models, and estimates the inclusion probabilities from them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel._runtime.devices import ByDevice, get_device_count
from jaxsel._runtime.padding import pad_axis, round_up_to_power_of_two
from jaxsel._runtime.parallel import get_thread_count, map_parallel
from jaxsel._runtime.sharding import copy_to_device
from jaxsel._runtime.trees import tree_concatenate, tree_take
from jaxsel.regression.averaging.model_priors import LogPrior
from jaxsel.regression.averaging.posteriors import check_finite_weight
from jaxsel.regression.averaging.transitions import (
    MIN_RATE_SCALE,
    UNIFORMS_PER_STEP,
    ChainState,
    Constraints,
    InclusionSums,
    NeighbourScorer,
    RoundResult,
    Trace,
    advance_chains,
)
from jaxsel.regression.space import ModelSpace

CHAIN_COUNT = 64
ROUND_STEPS = 128
"""The steps per compiled call. The state is recomputed for each call, so that rounding errors do not accumulate."""

MAX_R_HAT = 1.05
"""The chains have converged if no term's R-hat exceeds this."""

_MAX_DISPERSAL_STEPS = 32
_MIN_ADDITION_COUNT = 20
_ELEMENTS_PER_CALL = ByDevice(2**16, 2**28)
"""The approximate number of array elements in the chain states of one call, unless `_MIN_BATCH_SIZE` is greater."""
_MIN_BATCH_SIZE = 32
"""With fewer chains, a product with the design matrix is limited by memory bandwidth."""


class InclusionEstimate(NamedTuple):
    """The inclusion probability of each term, its Monte Carlo error and its R-hat."""

    inclusion: Float[np.ndarray, " terms"]
    error: Float[np.ndarray, " terms"]
    r_hat: Float[np.ndarray, " terms"]


def compute_r_hat(chain_means: Float[np.ndarray, "chains terms"]) -> Float[np.ndarray, " terms"]:
    """Compute each term's R-hat (Gelman and Rubin, 1992) from its inclusion frequency in each chain.

    The within-chain variance is increased by 0.01, so that a nearly constant term counts as converged.
    """
    within_variance = (chain_means * (1 - chain_means)).mean(0) + 0.01
    return np.sqrt(1 + chain_means.var(0, ddof=1) / within_variance)


def _estimate_inclusion(sums: InclusionSums, times: Float[np.ndarray, " chains"]) -> InclusionEstimate:
    """Combine the two estimates of each term with the weights that minimise the variance between the chains."""
    total_time = max(times.sum(), np.finfo(float).tiny)
    by_probability, by_odds = (part.sum(0) / total_time for part in sums)
    # Linearise the ratio estimators: their standard errors are those of the means of these residuals.
    residuals = sums.by_odds - times[:, None] * by_odds
    differences = sums.by_probability - times[:, None] * by_probability - residuals
    squared_differences = np.vecdot(differences, differences, axis=0) + (1e-9 * total_time) ** 2 + 1e-300
    weights = (-np.vecdot(residuals, differences, axis=0) / squared_differences).clip(0, 1)
    # If the chains rarely added a term, its first estimate can be too low in all of them, with no variance.
    weights[np.maximum(by_probability, by_odds) < min(_MIN_ADDITION_COUNT / total_time, 0.5)] = 0
    residuals += weights * differences
    inclusion = by_odds + weights * (by_probability - by_odds)
    # The weight uses one degree of freedom.
    error = np.linalg.norm(residuals, axis=0) / total_time * np.sqrt(len(times) / (len(times) - 2))
    chain_means = (inclusion + residuals / np.maximum(times, np.finfo(float).tiny)[:, None]).clip(0, 1)
    r_hat = compute_r_hat(chain_means)
    # The times of chains in different modes do not measure the probabilities of those modes, so each counts equally.
    unweighted_error = chain_means.std(0, ddof=1) / np.sqrt(len(times)) * (r_hat > MAX_R_HAT)
    return InclusionEstimate(inclusion.clip(0, 1), np.maximum(error, unweighted_error), r_hat)


class ChainRunner:
    """`CHAIN_COUNT` chains, which do not depend on the number of threads or devices. Use it inside `dispatch`.

    Attributes:
        traces: The trace of each round.
        burn_in: The number of discarded rounds: the greatest power of two up to a quarter of the rounds, or 1.
        cost: The approximate time of the steps so far, in CPU nanoseconds.
    """

    def __init__(self, scorer: NeighbourScorer, space: ModelSpace, prior: LogPrior, seed: int) -> None:
        self._scorer = copy_to_device(scorer)
        self._space = space
        self._constraints = Constraints.from_space(space)
        self._prior = prior
        self._rng = np.random.default_rng([seed, 1])
        self._term_count = len(space.term_widths)
        self._rate_scales = np.ones(self._term_count)
        self._states = ChainState(np.zeros((CHAIN_COUNT, 0), np.int32), np.zeros((CHAIN_COUNT, 0)))
        capacity = scorer.get_capacity(space)
        # Among many terms, every random move is an addition. They must leave free slots.
        spare_count = (capacity - space.widths[space.forced_in].sum()) // (2 * space.widths.max())
        self._dispersal_steps = _MAX_DISPERSAL_STEPS if capacity >= len(space.column_terms) else spare_count
        # The sums since each round that is, or can become, the end of the burn-in.
        self._sums: dict[int, InclusionSums] = {}
        self.traces: list[Trace] = []
        self.burn_in = 1
        self.cost = 0

    def _advance_batches(self, is_dispersing: np.ndarray, uniforms: np.ndarray) -> RoundResult:
        scorer, term_count = self._scorer, self._term_count
        capacity = scorer.get_capacity(self._space)
        slot_count = min(capacity, term_count)
        members, lifetimes = self._states
        states = ChainState(pad_axis(members, slot_count, term_count, 1), pad_axis(lifetimes, slot_count, 0, 1))
        max_batch_size = max(_ELEMENTS_PER_CALL.compiled_value // (capacity * term_count), _MIN_BATCH_SIZE)
        batch_size = max(min(max_batch_size, CHAIN_COUNT // get_thread_count()), get_device_count())
        batch_size = min(round_up_to_power_of_two(batch_size), CHAIN_COUNT)

        def advance_batch(start: int) -> RoundResult:
            batch = tree_take((states, uniforms), slice(start, start + batch_size))
            return advance_chains(scorer, self._constraints, self._prior, self._rate_scales, is_dispersing, *batch)

        batches = list(map_parallel(advance_batch, range(0, CHAIN_COUNT, batch_size), None))
        result: RoundResult = tree_concatenate(batches)
        return result

    def run_round(self) -> None:
        """Advance every chain by `ROUND_STEPS` steps."""
        # Random moves disperse the chains, and random lifetimes the times at which they first drop each term.
        is_dispersing = (np.arange(ROUND_STEPS)[:, None] < [self._dispersal_steps, ROUND_STEPS]) & (not self.traces)
        uniforms = self._rng.random((CHAIN_COUNT, ROUND_STEPS, UNIFORMS_PER_STEP))
        result = self._advance_batches(is_dispersing, uniforms)
        while result.max_size.max() > self._scorer.get_capacity(self._space):
            self._scorer = self._scorer.increase_capacity()
            result = self._advance_batches(is_dispersing, uniforms)
        check_finite_weight(float(result.trace.log_posterior.max()))
        self._states = result.state
        self.traces.append(result.trace)
        self.cost += CHAIN_COUNT * ROUND_STEPS * self._scorer.estimate_step_cost(self._space)
        round_count = len(self.traces)
        self.burn_in = 1 << max(round_count.bit_length() - 3, 0)
        self._sums = {
            start: InclusionSums(*map(np.add, sums, result.sums))
            for start, sums in self._sums.items()
            if start >= self.burn_in
        }
        if round_count.bit_count() == 1:
            self._sums[round_count] = InclusionSums(np.zeros(()), np.zeros(()))

    def estimate_inclusion(self) -> InclusionEstimate:
        """Estimate the inclusion probabilities from the rounds after the burn-in."""
        times = np.sum([trace.holding_times.sum(1) for trace in self.traces[self.burn_in :]], axis=0)
        return _estimate_inclusion(self._sums[self.burn_in], times)

    def adapt_rates(self, inclusion: Float[np.ndarray, " terms"]) -> None:
        """Lower the rate of each term whose `inclusion` is near 1, because its removal is reversed immediately.

        The scales are rounded, so that rounding errors in `inclusion` do not change the chains.
        """
        self._rate_scales = np.sqrt(4 * (1 - inclusion).clip(0, 0.25)).round(1).clip(min=MIN_RATE_SCALE)
