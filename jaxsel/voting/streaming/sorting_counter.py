"""Count ballots by sorting each one once. A stored rank takes two bytes, so millions of them fit in memory."""

from functools import cached_property
from operator import lt
from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial

from jaxsel._runtime.array_ops import count_rows_where, count_true
from jaxsel._runtime.arrays import Array, is_using_numpy
from jaxsel._runtime.control_flow import vmap
from jaxsel._runtime.padding import pad_axis
from jaxsel._runtime.parallel import get_thread_count, map_parallel
from jaxsel._runtime.sharding import SUM_OVER_DEVICES, copy_to_device, fetch_to_host, sharded_kernel
from jaxsel.voting import counts
from jaxsel.voting.streaming.candidate_set import CandidateSet
from jaxsel.voting.streaming.counter import (
    MAX_REFERENCE_COUNT,
    SEED_COUNT,
    BallotCounter,
    FirstChoices,
    PairwiseAccumulator,
)


class _BallotChunk(NamedTuple):
    """The ballots of a chunk of voters. The last three fields are None unless the ballots were sorted."""

    first_choices: Array
    is_split: Array
    split_votes: Array
    ahead: Array
    summed_ahead: Array
    tie_count: Array


@sharded_kernel((None, 0, 0), _BallotChunk(0, 0, SUM_OVER_DEVICES, 0, SUM_OVER_DEVICES, SUM_OVER_DEVICES))
def _read_ballots(
    risk_function: Partial, voter_features: Array, is_voter: Array, *, tolerance: float, should_sort: bool
) -> _BallotChunk:
    risks = risk_function(voter_features)
    if should_sort:
        ahead, has_ties = counts.count_ahead(risks, tolerance)
        is_best = ahead == 0
    else:
        is_best = risks <= risks.min(1, keepdims=True) * (1 + tolerance)
    chunk = _BallotChunk(is_best.argmax(1), *counts.split_ballots(is_best, is_voter, risks.dtype), None, None, None)
    if not should_sort:
        return chunk
    # A padding voter ties all candidates, so it adds no preference.
    ahead *= is_voter[:, None].astype(ahead.dtype)
    return chunk._replace(ahead=ahead, summed_ahead=ahead.sum(0, dtype=np.int32), tie_count=has_ties.astype(np.int32))


@sharded_kernel((0, None), (0, SUM_OVER_DEVICES))
def _count_pairwise(ahead: Array, reference_indices: Array, *, count_behind: bool) -> tuple[Array, Array]:
    """Count the candidates ahead of each reference, or behind it if `count_behind`: by voter, and by candidate."""
    places = -ahead if count_behind else ahead

    def count_reference(reference_index: Array) -> tuple[Array, Array]:
        reference_places = places[:, reference_index, None]
        by_voter = count_true(places < reference_places) if count_behind else ahead[:, reference_index]
        return by_voter, count_rows_where(lt, places, reference_places)

    by_voter, by_candidate = vmap(count_reference)(reference_indices)
    return by_voter.T, by_candidate


class SortingCounter(BallotCounter):
    """A counter that stores every candidate's rank on every ballot. It sorts lazily unless `needs_places`."""

    def __init__(self, candidates: CandidateSet, needs_places: bool) -> None:
        super().__init__(candidates)
        self._candidate_indices = np.flatnonzero(candidates.is_candidate)
        self._needs_places = needs_places
        if needs_places:
            # Concurrent counts read the sorted ballots, and each would otherwise sort them.
            self._sorted_chunks = self._read_chunks(should_sort=True)

    def _read_chunks(self, should_sort: bool) -> list[tuple[int, _BallotChunk]]:
        """Return the voter count and the ballots of each chunk."""
        with self.candidates.use_engine():
            risk_function = copy_to_device(self.candidates.build_risk_function(None))

            def read_chunk(voter_chunk: tuple[int, np.ndarray]) -> tuple[int, _BallotChunk]:
                voter_count, features = voter_chunk
                is_voter = np.arange(len(features)) < voter_count
                return voter_count, _read_ballots(
                    risk_function, features, is_voter, tolerance=self.candidates.tolerance, should_sort=should_sort
                )

            chunks = self.candidates.split_voters(len(self._candidate_indices))
            return list(map_parallel(read_chunk, chunks, "Ranking", to_host=False))

    @cached_property
    def _sorted_chunks(self) -> list[tuple[int, _BallotChunk]]:
        return self._read_chunks(should_sort=True)

    def _sum_by_candidate(self, chunk_counts: list[Array], fill: float) -> np.ndarray:
        """Sum `chunk_counts` into an array by candidate index, with `fill` at the indices that are not candidates."""
        by_candidate = np.full(self.candidates.is_candidate.size, fill)
        totals = np.sum(fetch_to_host(chunk_counts), axis=0, dtype=float)
        by_candidate[self._candidate_indices] = totals[: self.candidates.size]
        return by_candidate

    def find_first_choices(self) -> FirstChoices:
        chunks = self._sorted_chunks if self._needs_places else self._read_chunks(should_sort=False)
        columns = np.concatenate([fetch_to_host(chunk.first_choices)[:voter_count] for voter_count, chunk in chunks])
        first_choices = self._candidate_indices[columns]
        is_split = np.concatenate([fetch_to_host(chunk.is_split)[:voter_count] for voter_count, chunk in chunks])
        votes = self._sum_by_candidate([chunk.split_votes for _, chunk in chunks], 0.0)
        unsplit_votes = np.bincount(first_choices[~is_split], minlength=len(votes))
        return FirstChoices(first_choices, is_split, votes + unsplit_votes)

    @cached_property
    def _mean_rank_bounds(self) -> np.ndarray:
        """Lower bounds on the mean ranks, which are exact if no ballot has a tie."""
        summed_ahead = self._sum_by_candidate([chunk.summed_ahead for _, chunk in self._sorted_chunks], np.inf)
        return 1 + summed_ahead / len(self.candidates.voter_features)

    def select_seed_candidates(self) -> np.ndarray:
        return np.argsort(self._mean_rank_bounds, kind="stable")[: min(SEED_COUNT, len(self._candidate_indices))]

    def compute_mean_rank_bounds(
        self, reference_indices: np.ndarray, places: counts.Places, accumulator: PairwiseAccumulator
    ) -> np.ndarray:
        return self._mean_rank_bounds

    def compare_with_all(self, reference_indices: np.ndarray, accumulator: PairwiseAccumulator) -> counts.Places:
        size = len(self._candidate_indices)
        columns = np.searchsorted(self._candidate_indices, reference_indices)
        padded_columns = columns if is_using_numpy() else pad_axis(columns, MAX_REFERENCE_COUNT)

        def count_chunk(sized_chunk: tuple[int, _BallotChunk]) -> tuple[np.ndarray, ...]:
            voter_count, chunk = sized_chunk
            by_voter, by_candidate = fetch_to_host(_count_pairwise(chunk.ahead, padded_columns, count_behind=False))
            ahead = by_voter[:voter_count, : len(reference_indices)]
            against = by_candidate[: len(reference_indices), :size]
            if not fetch_to_host(chunk.tie_count):
                return ahead, size - 1 - ahead, against, against + voter_count * (columns[:, None] == np.arange(size))
            by_voter, by_candidate = fetch_to_host(_count_pairwise(chunk.ahead, padded_columns, count_behind=True))
            behind = by_voter[:voter_count, : len(reference_indices)] - (by_candidate.shape[1] - size)
            not_behind = voter_count - by_candidate[: len(reference_indices), :size]
            return ahead, behind.astype(ahead.dtype), against, not_behind

        places = []
        totals = np.zeros((2, len(reference_indices), size), np.int32)
        chunks = self._sorted_chunks
        for ahead, behind, *by_candidate in map_parallel(count_chunk, chunks, "Head to head"):
            places.append((ahead, behind))
            totals += by_candidate
        accumulator.add(self._candidate_indices, *totals.swapaxes(1, 2))
        return counts.Places(*np.concatenate(places, axis=1, dtype=np.int32))

    def compute_ballots(self, candidate_indices: np.ndarray, voter_indices: np.ndarray | None = None) -> Array:
        if not self._needs_places or not is_using_numpy():
            return super().compute_ballots(candidate_indices, voter_indices)
        voter_indices = np.arange(len(self.candidates.voter_features)) if voter_indices is None else voter_indices
        columns = np.searchsorted(self._candidate_indices, candidate_indices)
        ballots = np.empty((len(voter_indices), len(candidate_indices)), self._sorted_chunks[0][1].ahead.dtype)
        chunk_indices, row_indices = np.divmod(voter_indices, self._sorted_chunks[0][0])
        starts = np.searchsorted(chunk_indices, np.arange(len(self._sorted_chunks) + 1))

        def write_chunks(indices: np.ndarray) -> None:
            for index in indices:
                rows = slice(*starts[index : index + 2])
                ahead = fetch_to_host(self._sorted_chunks[index][1].ahead)
                ahead[row_indices[rows]].take(columns, 1, ballots[rows], "clip")

        tasks = np.array_split(np.unique(chunk_indices), get_thread_count())
        list(map_parallel(write_chunks, tasks, None, to_host=False))
        return ballots
