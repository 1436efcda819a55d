"""The steps of a batch of chains over models: weighted tempered Gibbs sampling (Zanella and Roberts, 2019).

At each step a chain scores every model that differs from the current one by one term, which gives each term's
conditional inclusion probability q. A term is flipped at the rate

    a (q + c) / (conditional probability of the term's current state)

for a small constant c. A chain moves at every step, so it mixes well between correlated terms. Weighting each visit by
its holding time in this continuous-time process gives a sample from the posterior.

Additions occur after exponential times. A removal is deterministic: an added term has a lifetime of 1, which elapses at
the term's rate. The stationary distribution of a reversible birth-death process does not depend on the distribution of
the lifetimes (Kelly, 1979, Reversibility and Stochastic Networks), and each term of a model is then replaced
at regular intervals.

The chains accumulate two Rao-Blackwellised estimates of each inclusion probability:

- The time average of q, which is exact for a term that is independent of the others.
- The time average of the odds `q / (1 - q)` while the term is excluded, with each holding time replaced by its mean.
  It divides a group of interchangeable terms in their exact proportions, whichever of them a chain adds.
"""

import math
from abc import abstractmethod
from typing import Any, NamedTuple, Self

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel._runtime.array_ops import prevent_fusion
from jaxsel._runtime.arrays import Array, matmul, reduce_at, set_at_index, xp
from jaxsel._runtime.control_flow import scan, vmap
from jaxsel._runtime.sharding import sharded_kernel
from jaxsel.regression.averaging.model_priors import LogPrior
from jaxsel.regression.space import ModelSpace

Model = Bool[Array, " terms"]

UNIFORMS_PER_STEP = 4
MIN_RATE_SCALE = 0.1

_EXPLORATION = 2
"""The constant c multiplied by the number of terms."""


class NeighbourScorer(eqx.Module):
    """Scores the neighbours of one chain's model from an incrementally updated state. It runs under `vmap`."""

    @abstractmethod
    def initialise_state(self, model: Model) -> Any:
        """Return the state of a chain at `model`."""

    @abstractmethod
    def compute_log_weights(self, state: Any, model: Model) -> tuple[Float[Array, ""], Float[Array, " terms"]]:
        """Return the log weight of `model`, and that of the neighbour obtained by flipping each term."""

    @abstractmethod
    def flip_term(self, state: Any, model: Model, term: Int[Array, ""], is_moving: Bool[Array, ""]) -> Any:
        """Return the state after adding or dropping `term`; unchanged unless `is_moving`."""

    def get_capacity(self, space: ModelSpace) -> int:
        """Return the number of columns of the largest model that the state can represent."""
        return len(space.column_terms)

    def increase_capacity(self) -> Self:
        """Return a scorer for larger models. It is called if a chain exceeds `get_capacity`."""
        raise NotImplementedError

    def estimate_step_cost(self, space: ModelSpace) -> int:
        """Return the approximate time of one step of one chain, in CPU nanoseconds."""
        return len(space.column_terms) ** 2


class Constraints(NamedTuple):
    """A `ModelSpace` as arrays whose size is linear in the number of terms.

    Attributes:
        widths: The number of columns of each term.
        forced_in: A mask of the terms of every model.
        prerequisites: The terms that each term requires, padded with the term count.
        max_size: The maximum number of columns in a model.
    """

    widths: Int[Array, " terms"]
    forced_in: Bool[Array, " terms"]
    prerequisites: Int[Array, "terms prerequisites"]
    max_size: Int[Array, ""]

    @classmethod
    def from_space(cls, space: ModelSpace) -> "Constraints":
        term_count = len(space.term_widths)
        dependents, required = space.needs.nonzero() if space.has_hierarchy else np.zeros((2, 0), int)
        ranks = np.arange(len(dependents)) - np.searchsorted(dependents, dependents)
        prerequisites = np.full((term_count, ranks.max(initial=-1) + 1), term_count, np.int32)
        prerequisites[dependents, ranks] = required
        return cls(space.widths.astype(np.int32), space.forced_in, prerequisites, space.max_size)


class ChainState(NamedTuple):
    """The free terms of a model, padded with the term count, and the remaining lifetime of each."""

    members: Int[Array, "... capacity"]
    lifetimes: Float[Array, "... capacity"]


class Trace(NamedTuple):
    """For each step, the model's holding time and unnormalised log posterior, and the term that was then flipped.

    A step without a move records the term count.
    """

    holding_times: Float[Array, "... steps"]
    log_posterior: Float[Array, "... steps"]
    flipped_terms: Int[Array, "... steps"]


class InclusionSums(NamedTuple):
    """The time integrals of the two estimates of inclusion."""

    by_probability: Float[Array, "... terms"]
    by_odds: Float[Array, "... terms"]


class RoundResult(NamedTuple):
    """The outcome of one round. It is invalid if `max_size`, the largest model's column count, exceeds the capacity."""

    state: ChainState
    trace: Trace
    sums: InclusionSums
    max_size: Int[Array, "..."]


def _sample_index(rates: Float[Array, " terms"], uniforms: Array) -> tuple[Int[Array, ""], Float[Array, ""]]:
    """Sample an index in proportion to `rates`, first by block and then within it. Also return the total rate."""

    def invert_cumulative_sum(weights: Array, uniform: Array) -> tuple[Array, Array]:
        cumulative = matmul(weights, np.triu(np.ones((len(weights),) * 2, weights.dtype)))
        return ((weights > 0) & (cumulative >= uniform * cumulative[-1])).argmax(), cumulative[-1]

    block_size = 1 << (math.isqrt(len(rates)).bit_length() - 1)
    blocks = prevent_fusion(xp.pad(rates, (0, -len(rates) % block_size)).reshape(-1, block_size))
    block, total = invert_cumulative_sum(blocks.sum(1), uniforms[0])
    index = block * block_size + invert_cumulative_sum(blocks[block], uniforms[1])[0]
    return index.astype(np.int32), total


def _find_allowed_moves(constraints: Constraints, model: Model, members: Array, size: Array) -> tuple[Model, Array]:
    """Return which terms satisfy the constraints if they are added, and which `members` do if they are dropped."""
    can_add = ~model & (size + constraints.widths <= constraints.max_size)
    can_drop = members < len(model)
    if constraints.prerequisites.size:
        can_add &= xp.append(model, True)[constraints.prerequisites].all(1)
        required = constraints.prerequisites[xp.minimum(members, len(model) - 1)]
        can_drop &= ~((required == members[:, None, None]) & can_drop[:, None]).any((1, 2))
    return can_add, can_drop


@sharded_kernel((None, None, None, None, None, 0, 0), 0, one_thread=True)
def advance_chains(
    scorer: NeighbourScorer,
    constraints: Constraints,
    prior: LogPrior,
    rate_scales: Array,
    is_dispersing: Array,
    states: ChainState,
    uniforms: Array,
) -> RoundResult:
    """Run a batch of chains for one round.

    Args:
        scorer: Scores the models.
        constraints: The valid models.
        prior: The prior over models.
        rate_scales: The scale a of each term's rate.
        is_dispersing: For each step, whether it ignores the scores and whether it assigns a random lifetime.
        states: The state of each chain.
        uniforms: `UNIFORMS_PER_STEP` uniform variates for each chain and step.
    """
    term_count = len(constraints.widths)
    exploration = _EXPLORATION / term_count
    forced_size = (constraints.forced_in * constraints.widths).sum(dtype=np.int32)
    tiny = float(np.finfo(uniforms.dtype).tiny) ** 0.75

    def get_member_values(values: Array, members: Array) -> Array:
        return xp.where(members < term_count, values[xp.minimum(members, term_count - 1)], 0)

    def take_step(carry: tuple[Any, Model, ChainState, InclusionSums], inputs: tuple[Array, Array]) -> tuple[Any, Any]:
        scorer_state, model, (members, lifetimes), sums = carry
        uniform, (ignores_scores, has_random_lifetime) = inputs
        is_member = members < term_count
        count = is_member.sum()
        size = forced_size + get_member_values(constraints.widths, members).sum(dtype=np.int32)
        can_add, can_drop = _find_allowed_moves(constraints, model, members, size)
        log_weight, flipped_log_weights = scorer.compute_log_weights(scorer_state, model)
        flipped_log_weights = prevent_fusion(flipped_log_weights)
        fewer, current, more = prior.by_count[xp.clip(count + np.arange(-1, 2), 0, term_count)]

        log_odds = xp.where(ignores_scores, 0, flipped_log_weights + prior.by_term + (more - current - log_weight))
        can_add &= prior.free & (flipped_log_weights > -np.inf)
        log_odds = prevent_fusion(xp.where(can_add, log_odds, -np.inf))
        # The odds and the rates of addition are multiplied by `unit` to prevent overflow.
        max_log_odds = log_odds.max(initial=0)
        unit = xp.maximum(xp.exp(-max_log_odds), tiny)
        odds = prevent_fusion(xp.exp(log_odds - max_log_odds))
        add_rates = xp.where(log_odds > -np.inf, rate_scales * ((1 + exploration) * odds + exploration * unit), 0)
        added_term, total_rate = _sample_index(add_rates, uniform[:2])

        dropped_log_weights = get_member_values(flipped_log_weights, members)
        member_log_priors = get_member_values(prior.by_term, members)
        can_drop &= dropped_log_weights > -np.inf
        drop_log_odds = dropped_log_weights - member_log_priors + (fewer - current - log_weight)
        drop_odds = xp.minimum(xp.exp(xp.where(ignores_scores | ~can_drop, 0, drop_log_odds)), 1 / tiny)
        drop_rates = can_drop * get_member_values(rate_scales, members) * (1 + exploration * (1 + drop_odds))
        expiry_times = xp.where(can_drop, lifetimes / drop_rates, np.inf)

        # Without an event before this time limit, the step makes no move.
        time_limit = xp.minimum(expiry_times.min(), 1 / MIN_RATE_SCALE)
        add_probability = -xp.expm1(-time_limit * total_rate / unit)
        is_adding = uniform[2] < add_probability
        is_dropping = ~is_adding & (expiry_times.min() <= time_limit)
        divisor = xp.maximum(total_rate, tiny)
        holding_time = xp.where(is_adding, -xp.log1p(-uniform[2]) * unit / divisor, time_limit)

        member_indices = xp.minimum(members, term_count - 1)
        member_probabilities = xp.where(can_drop, 1 / (1 + drop_odds), is_member)
        by_probability = sums.by_probability + holding_time * odds / (unit + odds)
        # The odds cannot account for the time during which a term may not be dropped.
        blocked_times = holding_time * (is_member & ~can_drop)
        sums = InclusionSums(
            reduce_at("add", by_probability, member_indices, holding_time * member_probabilities),
            reduce_at("add", sums.by_odds + add_probability / divisor * odds, member_indices, blocked_times),
        )

        slot = xp.where(is_adding, is_member.argmin(), expiry_times.argmin())
        is_moving = is_adding | is_dropping
        term = xp.where(is_adding, added_term, member_indices[slot])
        is_slot = (np.arange(len(members)) == slot) & is_moving
        remaining = xp.maximum(lifetimes - holding_time * drop_rates, 0)
        state = ChainState(
            xp.where(is_slot, xp.where(is_adding, term, term_count), members),
            xp.where(is_slot, xp.where(has_random_lifetime, uniform[3], 1), remaining),
        )
        scorer_state = scorer.flip_term(scorer_state, model, term, is_moving)
        model = model ^ ((np.arange(term_count, dtype=np.int32) == term) & is_moving)
        log_posterior = log_weight + current + member_log_priors.sum()
        trace = Trace(holding_time, log_posterior, xp.where(is_moving, term, term_count))
        return (scorer_state, model, state, sums), (trace, size + is_adding * constraints.widths[term])

    def run_chain(state: ChainState, uniforms: Array) -> RoundResult:
        is_member = state.members < term_count
        model = set_at_index(constraints.forced_in, state.members, is_member, where=is_member)
        sums = InclusionSums(*(xp.zeros(term_count, uniforms.dtype) for _ in range(2)))
        start = scorer.initialise_state(model), model, state, sums
        (_, _, state, sums), (trace, sizes) = scan(take_step, start, (uniforms, is_dispersing))
        forced_times = constraints.forced_in * trace.holding_times.sum()
        return RoundResult(state, trace, InclusionSums(*(part + forced_times for part in sums)), sizes.max())

    return vmap(run_chain)(states, uniforms)
