"""The interface of the algorithms that count the ballots of a `CandidateSet`.

A pass compares a few reference candidates with all candidates.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from jaxsel._runtime.array_ops import get_superset_index
from jaxsel._runtime.arrays import Array, set_at_index, xp
from jaxsel._runtime.kernels import kernel
from jaxsel._runtime.sharding import fetch_to_host
from jaxsel.voting import counts
from jaxsel.voting.streaming.candidate_set import CandidateSet
from jaxsel.voting.transferable_vote import SPLIT

MAX_REFERENCE_COUNT = 31
"""The number of reference candidates in one pass. It is 2^k - 1, for a binary search among their risks."""

SEED_COUNT = 8
"""The number of references in the first pass that are reserved for likely winners, whatever else must be listed."""


@kernel()
def rank_ballots(risks: Array, *, tolerance: float) -> Array:
    """Count the candidates ahead of each on every ballot. Risks within the relative `tolerance` tie."""
    return counts.count_ahead(risks, tolerance)[0]


class FirstChoices(NamedTuple):
    """Each voter's best candidate index, whether another candidate ties with it, and the votes by candidate index."""

    candidate_indices: np.ndarray
    is_split: np.ndarray
    votes: np.ndarray

    @property
    def current_choice_indices(self) -> np.ndarray:
        return np.where(self.is_split, SPLIT, self.candidate_indices)


@kernel()
def _reduce_pairwise_counts(
    ahead: Array, not_behind: Array, voter_count: Array, z_threshold: Array
) -> tuple[Array, ...]:
    """Reduce candidates x references counts of voters to the updates of a `PairwiseAccumulator`.

    Returns:
        By candidate, its not-behind count, and its gain in Copeland score relative to losing to every reference. Then
        the change in each reference's record, relative to significant wins over all of these candidates.
    """
    is_uncertain = voter_count - 2 * not_behind.max(1) <= z_threshold * voter_count**0.5
    uncertain_indices = get_superset_index(is_uncertain)
    support, against = (voter_count - not_behind[uncertain_indices]).T, ahead[uncertain_indices].T
    record = counts.compute_record(support, against, z_threshold)
    gains = set_at_index(
        xp.zeros(len(ahead), np.int8), uncertain_indices, (1 - xp.sign(support - against)).sum(0).astype(np.int8)
    )
    return not_behind.sum(1, dtype=np.int32), gains, xp.stack(record._replace(wins=record.wins - support.shape[1]))


class PairwiseAccumulator:
    """The pairwise results of one pass. A candidate that is never added counts as a significant loss to each reference.

    Attributes:
        record: Each reference's results against all candidates.
        copeland_score_gaps: By candidate index, 2 for each loss to a reference and 1 for each tie. This is a lower
            bound on the difference between the maximum Copeland score and the candidate's.
        not_behind_counts: By candidate index, the number of (voter, reference) pairs in which the candidate is not
            behind the reference.
    """

    def __init__(self, candidates: CandidateSet, reference_count: int, z_threshold: float) -> None:
        self._voter_count = len(candidates.voter_features)
        self._z_threshold = z_threshold
        self._records = np.zeros((len(counts.PairwiseRecord._fields), reference_count), int)
        self._records[0] = candidates.size
        self.copeland_score_gaps = np.full(candidates.is_candidate.size, 2 * reference_count, np.int8)
        self.not_behind_counts = np.zeros(candidates.is_candidate.size, np.int32)

    def add(self, candidate_indices: np.ndarray, ahead: Array, not_behind: Array) -> None:
        """Add the results of `candidate_indices`.

        `ahead` and `not_behind` are candidates x references counts of the voters who rank the candidate ahead of the
        reference, and no lower than it. Any additional rows and columns are padding, and must be 0.
        """
        scalars = np.int32(self._voter_count), np.float64(self._z_threshold)
        not_behind_counts, gains, record = fetch_to_host(_reduce_pairwise_counts(ahead, not_behind, *scalars))
        self.not_behind_counts[candidate_indices] += not_behind_counts[: len(candidate_indices)]
        self.copeland_score_gaps[candidate_indices] -= gains[: len(candidate_indices)]
        self._records += record[:, : self._records.shape[1]]

    @property
    def record(self) -> counts.PairwiseRecord:
        return counts.PairwiseRecord(*self._records)


class BallotCounter(ABC):
    """Counts the ballots of a `CandidateSet`."""

    def __init__(self, candidates: CandidateSet) -> None:
        self.candidates = candidates

    @abstractmethod
    def find_first_choices(self) -> FirstChoices:
        """Find each voter's best candidate."""

    @abstractmethod
    def select_seed_candidates(self) -> np.ndarray:
        """Return the indices of likely winners under Borda's and Copeland's rules, best first."""

    def compute_min_score_gaps(self) -> np.ndarray | int:
        """By candidate index, bound from below the gap to the maximum Copeland score, without running a pass."""
        return 0

    @abstractmethod
    def compare_with_all(self, reference_indices: np.ndarray, accumulator: PairwiseAccumulator) -> counts.Places:
        """Return the places of up to `MAX_REFERENCE_COUNT` references, and add their results to `accumulator`."""

    @abstractmethod
    def compute_mean_rank_bounds(
        self, reference_indices: np.ndarray, places: counts.Places, accumulator: PairwiseAccumulator
    ) -> np.ndarray:
        """Bound each other candidate's mean rank from below, using the results of one `compare_with_all`."""

    def compute_ballots(self, candidate_indices: np.ndarray, voter_indices: np.ndarray | None = None) -> Array:
        """Compute a voters x candidates matrix whose rows are ordered like the risks, with equal values for ties.

        `voter_indices` must be ascending. The result is on the current engine. On the JAX engine it may have padding
        columns, which rank last on every ballot.
        """
        risks = self.candidates.compute_risks(candidate_indices, voter_indices)
        return rank_ballots(risks, tolerance=self.candidates.tolerance) if self.candidates.tolerance else risks
