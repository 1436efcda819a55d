"""The winners of an election, found inside a traced program without ranking every candidate.

The first pass over the voters counts first-place votes, and bounds each Borda score with a histogram of each ballot.
Each later pass scores a few reference candidates exactly, and bounds the other Copeland scores by their losses to the
references. The passes end when no unscored candidate can win.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Int

from jaxsel._core.errors import InputError, validate_choice
from jaxsel._runtime.array_ops import compute_if_needed, count_true, prevent_fusion, sum_earlier_rows, sum_signs
from jaxsel._runtime.arrays import Array, use_numpy
from jaxsel._runtime.control_flow import any_in_batch
from jaxsel._runtime.devices import is_on_cpu
from jaxsel.voting.ballots import Ballots, sum_over_blocks
from jaxsel.voting.counts import compute_vote_tolerance, count_first_votes, find_most_votes
from jaxsel.voting.rules import DEFAULT_RULES, RULES, Rule, borda, condorcet, copeland, plurality, stv
from jaxsel.voting.transferable_vote import find_stv_winner

NO_WINNER = -1

_SCORE_RULES = frozenset({borda, condorcet, copeland})
_BORDA_REFERENCE_COUNT = 4
_COPELAND_REFERENCE_COUNT = 16
_BIN_COUNT_RANGE = 64, 2**14
_HISTOGRAM_RANGE = 6
"""The range of a histogram, in units of a leading candidate's mean distance from the lowest risk on a ballot."""
_PILOT_VOTER_COUNT = 16


class _ScoreBounds(NamedTuple):
    """By candidate, upper bounds on the Borda and Copeland scores, which are exact where `is_scored`.

    A Borda score is the sum over the ballots of the candidates behind minus the candidates ahead. A Copeland score is
    the number of pairwise wins minus losses. A score that no rule needs is None.
    """

    borda: Array | None
    copeland: Array | None
    is_scored: Array

    def find_pending(self) -> Array:
        """Mask the unscored candidates that could reach the best exact score under either rule."""
        bounds = [bound for bound in (self.borda, self.copeland) if bound is not None]
        can_win = [bound >= jnp.where(self.is_scored, bound, bound.min()).max() for bound in bounds]
        return reduce(jnp.logical_or, can_win) & ~self.is_scored


def _count_block_votes(risks: Array, min_risks: Array, is_voter: Array, dtype: Any) -> Array:
    """Count first-place votes. The transposition that splits tied ballots runs only if there are any."""
    counts = count_true((risks == min_risks) & is_voter)
    has_ties = any_in_batch(counts.sum() != is_voter.sum())
    return compute_if_needed(
        has_ties, lambda: count_first_votes((risks == min_risks).T, is_voter, dtype), counts.astype(dtype)
    )


def _estimate_histogram_range(ballots: Ballots, dtype: Any) -> Array:
    """Choose the range of risks to bin. It affects only the tightness of the bounds."""
    risks = ballots[:_PILOT_VOTER_COUNT].astype(dtype)
    mean_gap = (risks - risks.min(1, keepdims=True)).mean(0).min()
    return jnp.where(jnp.isfinite(mean_gap) & (mean_gap > 0), _HISTOGRAM_RANGE * mean_gap, 1)


def _bound_candidates_ahead(risks: Array, min_risks: Array, is_voter: Array, histogram_range: Array) -> Array:
    """By candidate, bound from below the number of candidates ahead of it, summed over a block of ballots."""
    candidate_count, block_size = risks.shape
    bin_count = int(np.clip(candidate_count, *_BIN_COUNT_RANGE))
    dtype = histogram_range.dtype
    positions = (risks.astype(dtype) - min_risks.astype(dtype)) * (bin_count / histogram_range)
    # If a ballot's minimum is infinite, every position is NaN or infinite, and all candidates share the last bin.
    bins = jnp.where(positions < bin_count - 1, positions, bin_count - 1).astype(np.int32)
    cells = prevent_fusion(bins * block_size + np.arange(block_size, dtype=np.int32))
    # The last bin's count is never read. An accelerator omits it, to avoid contention between atomic additions.
    size = bin_count * block_size
    counted_cells = cells if is_on_cpu() else jnp.where(bins < bin_count - 1, cells, size)
    histogram = jnp.zeros(size, np.int32).at[counted_cells.ravel()].add(1, mode="drop", wrap_negative_indices=False)
    counts_below = sum_earlier_rows(histogram.reshape(bin_count, block_size) * is_voter).ravel()
    ahead = counts_below.at[cells].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return prevent_fusion(ahead).sum(1, dtype=np.int32).astype(int)


def _score_references(ballots: Ballots, priorities: Array, state: _ScoreBounds) -> _ScoreBounds:
    """Score the pending candidates of lowest `priorities` in one pass, and tighten the bounds of the others."""
    pending_priorities = jnp.where(state.find_pending(), priorities.astype(np.float32), np.inf)
    reference_count = _BORDA_REFERENCE_COUNT if state.copeland is None else _COPELAND_REFERENCE_COUNT
    references = lax.top_k(-pending_priorities, min(reference_count, len(priorities)))[1]

    def count_margins(risks: Array, is_voter: Array) -> Array:
        # A padding voter compares each risk with itself.
        reference_risks = prevent_fusion(risks[references])[:, None]
        return sum_signs(risks, jnp.where(is_voter, reference_risks, risks))

    margins = sum_over_blocks(ballots, count_margins)
    borda_bounds, copeland_bounds = state.borda, state.copeland
    if borda_bounds is not None:
        borda_bounds = borda_bounds.at[references].set(margins.sum(1, dtype=int))
    if copeland_bounds is not None:
        outcomes = jnp.sign(margins)
        # A bound assumes a win against each unscored candidate. A tie lowers it by 1, and a loss by 2.
        decrements = ((1 + outcomes) * ~state.is_scored[references, None]).sum(0) * ~state.is_scored
        copeland_bounds = (copeland_bounds - decrements).at[references].set(outcomes.sum(1))
    return _ScoreBounds(borda_bounds, copeland_bounds, state.is_scored.at[references].set(True))


def _find_score_winners(ballots: Ballots, min_ahead: Array, rules: Sequence[Rule]) -> dict[Rule, Array]:
    """Mask the winners of those `_SCORE_RULES` that are in `rules`. `min_ahead` sums `_bound_candidates_ahead`."""
    voter_count, candidate_count = ballots.shape
    if voter_count * candidate_count > np.iinfo(jnp.result_type(int)).max:
        raise InputError(
            f"The rank sums of {voter_count:,} voters and {candidate_count:,} candidates overflow 32-bit integers. "
            "Enable jax_enable_x64, or use fewer voters."
        )
    max_scores = jnp.full(candidate_count, candidate_count - 1, int)
    start = _ScoreBounds(
        max_scores * voter_count - min_ahead - min_ahead if borda in rules else None,
        max_scores if condorcet in rules or copeland in rules else None,
        jnp.zeros(candidate_count, bool),
    )
    state = lax.while_loop(
        lambda state: state.find_pending().any(), partial(_score_references, ballots, min_ahead), start
    )
    masks = {} if state.borda is None else {borda: state.borda == state.borda.max()}
    if state.copeland is not None:
        masks |= {copeland: state.copeland == state.copeland.max(), condorcet: state.copeland == max_scores}
    return masks


@eqx.filter_jit
@use_numpy(False)
def elect_winners(risks: Array | Ballots, rules: Sequence[str | Rule] = DEFAULT_RULES) -> Int[Array, " rules"]:
    """Find one winner under each rule. It works under `jit` and `vmap`, and is faster than calling the rules.

    With the five default rules, memory grows with the sum of the numbers of voters and candidates. Any other rule
    stores all risks.

    Args:
        risks: A row for each voter and a column for each candidate, or `Ballots` that compute them. Lower is better.
        rules: Rules, or their names.

    Returns:
        The index of each rule's winner. Ties go to the most first-place votes, the lowest mean risk and the lowest
        index, in that order. It is `NO_WINNER`, which is -1, if the rule elects nobody or any mean risk is NaN.
    """
    ballots = risks if isinstance(risks, Ballots) else Ballots.from_matrix(risks)
    resolved = [rule if isinstance(rule, Rule) else RULES[validate_choice("rule", rule, RULES)] for rule in rules]
    dtype = jnp.result_type(ballots.dtype, np.float32)

    histogram_range = _estimate_histogram_range(ballots, dtype) if _SCORE_RULES & set(resolved) else None

    def count_block(block: Array, is_voter: Array) -> tuple[Array, Array, Array | None]:
        min_risks = prevent_fusion(block.min(0))
        risk_sums = jnp.where(is_voter, block, 0).sum(1, dtype=dtype)
        votes = _count_block_votes(block, min_risks, is_voter, dtype)
        if histogram_range is None:
            return votes, risk_sums, None
        return votes, risk_sums, _bound_candidates_ahead(block, min_risks, is_voter, histogram_range)

    votes, risk_sums, min_ahead = sum_over_blocks(ballots, count_block)
    mean_risks = risk_sums / len(ballots)
    masks = {} if min_ahead is None else _find_score_winners(ballots, min_ahead, resolved)
    masks[plurality] = find_most_votes(votes)
    if stv in resolved:
        masks[stv] = find_stv_winner(risks, votes, mean_risks)
    if other_rules := [rule for rule in resolved if rule not in masks]:
        stored_risks = ballots[:]
        masks |= {rule: rule(stored_risks) for rule in other_rules}
    is_winner = jnp.stack([masks[rule] for rule in resolved])
    is_winner &= find_most_votes(jnp.where(is_winner, votes, -np.inf), compute_vote_tolerance(votes))
    indices = jnp.where(is_winner, jnp.nan_to_num(mean_risks), np.inf).argmin(1)
    return jnp.where(is_winner.any(1) & ~jnp.isnan(risk_sums).any(), indices, NO_WINNER)
