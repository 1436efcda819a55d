"""Counts computed from a voters x candidates matrix of risks, in which lower is better.

Every rule is a function of one of three counts: first-place votes, each candidate's rank on each ballot, or the number
of voters who prefer one candidate to another.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Real

from jaxsel._runtime.array_ops import compute_if_needed, count_true, prevent_fusion, sort_rows, unsort_rows
from jaxsel._runtime.arrays import Array, get_namespace, is_using_numpy, matmul, xp
from jaxsel._runtime.control_flow import any_in_batch, cond, map_in_batches, vmap, vmap_in_batches
from jaxsel._runtime.devices import ByDevice
from jaxsel._runtime.kernels import kernel

Risks = Real[Array, "voters candidates"]

Z_THRESHOLD = 3.0
"""A lead of fewer Monte Carlo standard errors than this is not significant, and is reported as a close call."""

_BATCH_ELEMENTS = ByDevice(2**18, 2**28)
_ROW_BATCH_SIZE = ByDevice(32, 1024)
_SORT_BATCH_ELEMENTS = 2**17
_SORT_THRESHOLD = 1000
"""Up to this number of candidates, XLA compares all pairs faster than it sorts."""


def mask_inactive(risks: Risks, is_active: Bool[Array, " candidates"]) -> Risks:
    """Replace the risks of inactive candidates with the maximum value of their dtype."""
    is_float = xp.issubdtype(risks.dtype, np.floating)
    extremes = np.array((-np.inf, np.inf) if is_float else (np.iinfo(risks.dtype).min, np.iinfo(risks.dtype).max))
    lowest, highest = extremes.astype(risks.dtype)
    return xp.maximum(risks, xp.where(is_active, lowest, highest))


def split_ballots(
    is_best: Bool[Array, "voters candidates"], is_voter: Array | bool, dtype: Any
) -> tuple[Bool[Array, " voters"], Float[Array, " candidates"]]:
    """Return which ballots are tied for first place, and their votes when each is split equally.

    Rows where `is_voter` is false are padding, and are ignored.
    """
    tie_counts = count_true(is_best)
    is_split = (tie_counts > 1) & is_voter

    def count_split_votes() -> Array:
        return matmul(is_split / xp.maximum(tie_counts, 1).astype(dtype), is_best.astype(dtype))

    return is_split, compute_if_needed(
        any_in_batch(is_split.any()), count_split_votes, xp.zeros(is_best.shape[1], dtype)
    )


def count_first_votes(
    is_best: Bool[Array, "voters candidates"], is_voter: Array | bool, dtype: Any
) -> Float[Array, " candidates"]:
    """Count the first-place votes of the rows where `is_voter` is true."""
    is_split, votes = split_ballots(is_best, is_voter, dtype)
    return votes + (is_best & (~is_split & is_voter)[:, None]).sum(0, dtype=votes.dtype)


@kernel()
def first_votes(risks: Risks) -> Float[Array, " candidates"]:
    """Count first-place votes. A ballot tied for first place is split equally.

    Args:
        risks: A row for each voter and a column for each candidate.

    Returns:
        Each candidate's votes, which sum to the number of voters.
    """
    return count_first_votes(risks == risks.min(1, keepdims=True), True, xp.result_type(risks, np.float32))


def compute_vote_tolerance(votes: Float[Array, " candidates"]) -> Float[Array, ""]:
    """Bound the rounding difference between two sums of split ballots that are mathematically equal."""
    return get_namespace(votes).minimum(0.25, 64 * np.finfo(votes.dtype).eps * votes.sum())


def find_most_votes(votes: Float[Array, "*batch candidates"], tolerance: Array | None = None) -> Bool[Array, "..."]:
    """Mask the candidates with the most `votes`, within `tolerance`. By default it is that of `votes`."""
    tolerance = compute_vote_tolerance(votes) if tolerance is None else tolerance
    return votes >= votes.max(-1, keepdims=True) - tolerance


class Places(NamedTuple):
    """The position of each candidate on each ballot.

    Attributes:
        ahead: By voter and candidate, the number of candidates with a lower risk.
        behind: By voter and candidate, the number of candidates with a higher risk.
    """

    ahead: Int[Array, "voters candidates"]
    behind: Int[Array, "voters candidates"]

    def ranks(self, field_size: int) -> Float[Array, "..."]:
        """Rank the candidates from 1. Tied candidates share the mean of their ranks.

        Args:
            field_size: The number of candidates that `ahead` and `behind` were counted among.

        Returns:
            A voters x candidates matrix.
        """
        return (self.ahead - self.behind + (field_size + 1)) * 0.5

    def mean_ranks(self, field_size: int) -> Float[Array, " candidates"]:
        """Average each candidate's ranks over the voters.

        Args:
            field_size: The number of candidates that `ahead` and `behind` were counted among.

        Returns:
            The mean ranks, from 1.
        """
        return (self.ahead.mean(0) - self.behind.mean(0) + field_size + 1) / 2


def count_ahead(risks: Risks, tolerance: float = 0.0) -> tuple[Int[Array, "voters candidates"], Bool[Array, ""]]:
    """Sort each ballot to count the candidates ahead of each one. Also return whether any ballot has a tie.

    Consecutive sorted risks tie if they are within the relative `tolerance`. It must be 0 if risks can be negative.
    """

    candidate_count = risks.shape[1]
    ranks = np.arange(candidate_count, dtype=np.int16 if candidate_count < 2**15 else np.int32)

    def rank_ballot(ballot: Array) -> tuple[Array, Array]:
        sorted_risks, order = sort_rows(ballot)
        is_new = sorted_risks[..., 1:] > (
            sorted_risks[..., :-1] * (1 + tolerance) if tolerance else sorted_risks[..., :-1]
        )
        has_ties = ~is_new.all(-1)
        sorted_ranks = xp.broadcast_to(ranks, ballot.shape)

        def merge_tied_ranks() -> Array:
            is_first = xp.concatenate([xp.ones((*is_new.shape[:-1], 1), bool), is_new], axis=-1)
            return xp.maximum.accumulate(xp.where(is_first, sorted_ranks, 0), axis=-1)

        return unsort_rows(
            compute_if_needed(any_in_batch(has_ties.any()), merge_tied_ranks, sorted_ranks), order
        ), has_ties

    # NumPy makes many passes over a batch, so each batch must fit in the CPU cache.
    batch_size = _SORT_BATCH_ELEMENTS // candidate_count if is_using_numpy() else len(risks)
    ahead, has_ties = vmap_in_batches(rank_ballot, risks, batch_size)
    return ahead, has_ties.any()


def _compute_places_by_sorting(risks: Risks) -> Places:
    ahead, has_ties = count_ahead(risks)
    return Places(ahead, cond(has_ties, lambda: count_ahead(-ahead)[0], lambda: risks.shape[1] - 1 - ahead))


@kernel()
def places(risks: Risks, field: Real[Array, "voters field"] | None = None) -> Places:
    """Count the candidates ahead of and behind each candidate on each ballot.

    Args:
        risks: A row for each voter and a column for each candidate.
        field: The same voters' risks for the candidates to compare with. By default, `risks`.

    Returns:
        The two counts.
    """
    if field is None and (is_using_numpy() or risks.shape[1] > _SORT_THRESHOLD):
        result = map_in_batches(_compute_places_by_sorting, risks, _BATCH_ELEMENTS.element_limit // risks.shape[1])
        return Places(result.ahead.astype(np.int32), result.behind.astype(np.int32))

    def compare_on_ballot(ballot: Array, other_risks: Array) -> Places:
        return Places(count_true(other_risks[None] < ballot[:, None]), count_true(other_risks[None] > ballot[:, None]))

    return vmap(compare_on_ballot)(risks, risks if field is None else field)


def mean_ranks(risks: Risks) -> Float[Array, " candidates"]:
    """Compute the Borda count, as mean ranks.

    Args:
        risks: A row for each voter and a column for each candidate.

    Returns:
        Each candidate's mean rank, from 1.
    """
    return places(risks).mean_ranks(risks.shape[1])


def rank_distribution(placed: Places, field_size: int, last_ranks: Array | list[int]) -> Float[Array, "listed bands"]:
    """Compute the share of ballots in each band of ranks. A tie is split equally over the ranks that it covers.

    Args:
        placed: The result of `places`.
        field_size: The number of candidates that `placed` was counted among.
        last_ranks: The last rank of each band, in ascending order.

    Returns:
        A candidates x bands matrix.
    """
    namespace = get_namespace(*placed)
    tie_counts = field_size - placed.ahead - placed.behind
    cumulative_shares = [namespace.clip((last - placed.ahead) / tie_counts, 0, 1).mean(0) for last in (0, *last_ranks)]
    return namespace.diff(namespace.stack(cumulative_shares, axis=1), axis=1)


@kernel()
def pairwise_support(risks: Risks) -> Int[Array, "candidates candidates"]:
    """Compare every pair of candidates.

    Args:
        risks: A row for each voter and a column for each candidate. Only the order within each row matters.

    Returns:
        The number of voters who strictly prefer each row's candidate to each column's.
    """
    by_candidate = prevent_fusion(risks.T)

    def count_support(column_risks: Array) -> Array:
        return vmap_in_batches(
            lambda row_risks: count_true(row_risks[..., None, :] < column_risks), by_candidate, _ROW_BATCH_SIZE.value
        ).T

    # A batch of columns stays in the CPU cache while all rows are compared with it.
    return map_in_batches(count_support, by_candidate, min(_BATCH_ELEMENTS.element_limit // (8 * len(risks)), 4096)).T


def is_not_significant(support: Array | int, against: Array | int, z_threshold: Array | float = Z_THRESHOLD) -> Any:
    """Return whether the sign test's z statistic for `support` versus `against` is below `z_threshold` in magnitude."""
    return ((support - against) / z_threshold) ** 2 < support + against


class PairwiseRecord(NamedTuple):
    """Each candidate's pairwise wins and losses, and its wins, ties and losses that are not significant."""

    wins: Int[Array, " candidates"]
    losses: Int[Array, " candidates"]
    close_wins: Int[Array, " candidates"]
    close_ties: Int[Array, " candidates"]
    close_losses: Int[Array, " candidates"]


def compute_record(
    support: Int[Array, "candidates rivals"],
    against: Int[Array, "candidates rivals"],
    z_threshold: Array | float = Z_THRESHOLD,
) -> PairwiseRecord:
    """Count the outcomes of the pairwise comparisons in each row."""
    is_win = support > against
    is_loss = support < against
    is_close = is_not_significant(support, against, z_threshold)
    outcomes = is_win, is_loss, is_win & is_close, is_close & (support == against), is_loss & is_close
    return PairwiseRecord(*(outcome.sum(1) for outcome in outcomes))
