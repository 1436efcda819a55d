"""Exact elections over a large candidate set: score a few candidates against all, and prove that no other can win.

Only a first choice can win by plurality or by the transferable vote. Under the other default rules, `WinnerBounds`
excludes candidates, and those that it cannot exclude are scored in the next pass.
"""

__lazy_modules__ = ["jaxsel.voting.streaming.pruning_counter"]

from collections.abc import Callable, Collection
from functools import cached_property

import numpy as np

from jaxsel._runtime.devices import ByDevice
from jaxsel._runtime.parallel import get_thread_count, submit_task
from jaxsel._runtime.sharding import fetch_to_host
from jaxsel.voting import counts
from jaxsel.voting.streaming.candidate_set import CandidateSet
from jaxsel.voting.streaming.counter import (
    MAX_REFERENCE_COUNT,
    SEED_COUNT,
    BallotCounter,
    FirstChoices,
    PairwiseAccumulator,
)
from jaxsel.voting.streaming.pruning_counter import PruningCounter
from jaxsel.voting.streaming.sorting_counter import SortingCounter
from jaxsel.voting.streaming.stv import StvTally
from jaxsel.voting.streaming.winner_bounds import WinnerBounds
from jaxsel.voting.tally import Tally
from jaxsel.voting.transferable_vote import Runoff

_MAX_TIED_WINNERS = 32
_MAX_BACKGROUND_STV_ELEMENTS = 2**27
"""The limit on voters x first choices. A larger count needs all cores for its ballots, and must be interruptible."""

_MIN_CANDIDATES_PER_FIRST_CHOICE = 32
"""From this ratio, waiting for the STV winner takes less time than a second pass to score it."""

_MAX_SORTED_RISKS = ByDevice(2**28, 2**30)
_MAX_SORTED_BRANCH_RISKS = ByDevice(2**26, 2**26)
"""The maximum number of risks to sort. It is lower with large branches, which amortise the compilation of pruning."""


_MIN_EFFECTIVE_VOTERS = 256
"""Building a candidate's risk function costs as much as ranking the candidate on this many ballots."""


def create_ballot_counter(candidates: CandidateSet, needs_places: bool) -> BallotCounter:
    """Choose between sorting and pruning by the number of risks."""
    max_risks = _MAX_SORTED_BRANCH_RISKS if candidates.is_candidate.shape[1] >= 16 else _MAX_SORTED_RISKS
    if candidates.size * max(len(candidates.voter_features), _MIN_EFFECTIVE_VOTERS) <= max_risks.element_limit:
        return SortingCounter(candidates, needs_places)
    return PruningCounter(candidates, needs_places)


class TopCandidateTally(Tally):
    """A tally that lists the `top` leading candidates and all possible winners, with counts against all candidates.

    Construct it inside `candidates.use_engine()`.

    Args:
        candidates: The candidates and voters.
        reads: The `Tally` attributes that the rules read, which determine the winners that must be listed.
        top: The number of candidates to list by first-place votes.
        first_choices: Each voter's unique best candidate index, if it is already known.
        z_threshold: The `clear_lead` of `Tally`.

    Attributes:
        candidate_indices: The listed candidates, in ascending order.
        stv_tally: The transferable vote, or None if no rule reads it. It lists its finalists separately, since they
            need no places.
        first_choice_indices: Each voter's best candidate.
        current_choice_indices: `first_choice_indices`, with `SPLIT` where the ballot is tied for first place.
        voted_indices: The candidates that have first-place votes.
        votes: The votes of `voted_indices`.
        plurality_winners: All tied plurality winners. There can be one for each voter, so some may not be listed.
    """

    def __init__(
        self,
        candidates: CandidateSet,
        reads: Collection[str],
        top: int,
        first_choices: np.ndarray | None = None,
        z_threshold: float = counts.Z_THRESHOLD,
    ) -> None:
        needs_places = bool({"places", "record", "support"} & set(reads))
        self.voters = len(candidates.voter_features)
        self.field_size = candidates.size
        self.clear_lead = z_threshold
        self._is_traced = False
        self._candidates = candidates
        self._counter = create_ballot_counter(candidates, needs_places)
        self.stv_tally: StvTally | None = None
        self._scored: dict[int, list[np.ndarray]] = {}

        if first_choices is None:
            first = self._counter.find_first_choices()
        else:
            votes = np.bincount(first_choices, minlength=candidates.is_candidate.size).astype(float)
            first = FirstChoices(first_choices, np.zeros(self.voters, bool), votes)
        self.first_choice_indices = first.candidate_indices
        self.current_choice_indices = first.current_choice_indices
        self.voted_indices = np.flatnonzero(first.votes)
        self.votes = first.votes[self.voted_indices].astype(candidates.voter_features.dtype)
        mean_risks = candidates.compute_mean_risks(self.voted_indices)

        by_votes = self.voted_indices[np.lexsort((mean_risks, -self.votes))]
        self.plurality_winners = by_votes[: counts.find_most_votes(self.votes).sum()]
        leaders = self._select_leaders(by_votes, top)

        def count_stv() -> StvTally | None:
            return StvTally(self._counter, first, mean_risks, leaders, z_threshold) if "runoff" in reads else None

        if needs_places:
            self._score_possible_winners(leaders, reads, count_stv)
            self.candidate_indices = np.array(sorted(self._scored))
        else:
            self.stv_tally = count_stv()
            self.candidate_indices = self._add_stv_winner(leaders)
        self.first_votes = first.votes[self.candidate_indices].astype(candidates.voter_features.dtype)

    def _select_leaders(self, by_votes: np.ndarray, top: int) -> np.ndarray:
        """Select the leading candidates by votes, and then by mean risk. Return their indices in ascending order."""
        count = min(max(top, 2, min(len(self.plurality_winners), _MAX_TIED_WINNERS)), self.field_size)
        if len(by_votes) < count:
            by_mean_risk = self._candidates.select_min_mean_risk(count + len(by_votes))
            has_no_votes = ~np.isin(by_mean_risk, by_votes)
            by_votes = np.append(by_votes, by_mean_risk[has_no_votes])
        return np.sort(by_votes[:count])

    def _add_stv_winner(self, indices: np.ndarray) -> np.ndarray:
        if self.stv_tally is None:
            return indices
        return np.union1d(indices, self.stv_tally.candidate_indices[self.stv_tally.runoff.standing])

    def _score_possible_winners(
        self, leaders: np.ndarray, reads: Collection[str], count_stv: Callable[[], StvTally | None]
    ) -> None:
        """Set `stv_tally`, and score `leaders`, the STV winner and every candidate that the bounds do not exclude."""
        is_stv_small = self.voters * len(self.voted_indices) <= _MAX_BACKGROUND_STV_ELEMENTS
        if "runoff" in reads and is_stv_small and get_thread_count() > 1:
            # A small transferable vote uses only one core, so it runs concurrently with the passes.
            count_stv = submit_task(count_stv).result
        seeds = self._counter.select_seed_candidates()
        if len(self.voted_indices) * _MIN_CANDIDATES_PER_FIRST_CHOICE <= self.field_size:
            self.stv_tally = count_stv()
        # The first pass includes the likely winners, so that its bounds exclude nearly all other candidates.
        by_priority = np.concatenate([seeds[:SEED_COUNT], self._add_stv_winner(leaders), seeds[SEED_COUNT:]])
        references = np.array(list(dict.fromkeys(by_priority.tolist())))[:MAX_REFERENCE_COUNT]
        bounds = WinnerBounds(self._counter, reads)
        bounds.add_pass(references, *self._score_references(references))

        self.stv_tally = self.stv_tally or count_stv()
        required_indices = self._add_stv_winner(leaders)
        while len(references := bounds.select_references(required_indices)):
            bounds.add_pass(references, *self._score_references(references))

    def _score_references(self, reference_indices: np.ndarray) -> tuple[counts.Places, PairwiseAccumulator]:
        accumulator = PairwiseAccumulator(self._candidates, len(reference_indices), self.clear_lead)
        with self._candidates.use_engine():
            places = self._counter.compare_with_all(reference_indices, accumulator)
        dtype = np.int16 if self.field_size < 2**14 else np.int32
        statistics = zip(
            np.array(places.ahead.T, dtype, order="C"),
            np.array(places.behind.T, dtype, order="C"),
            np.transpose(accumulator.record),
            strict=True,
        )
        self._scored |= dict(zip(reference_indices.tolist(), map(list, statistics), strict=True))
        return places, accumulator

    def _gather_statistic(self, statistic_index: int) -> np.ndarray:
        """Stack one statistic of each listed candidate along the last axis, scoring any candidate that lacks it."""
        unscored = np.setdiff1d(self.candidate_indices, list(self._scored))
        for start in range(0, len(unscored), MAX_REFERENCE_COUNT):
            self._score_references(unscored[start : start + MAX_REFERENCE_COUNT])
        statistics = np.array([self._scored[index][statistic_index] for index in self.candidate_indices.tolist()])
        # With a million voters these arrays are large, so `_scored` keeps views of them instead of copies.
        for index, row in zip(self.candidate_indices.tolist(), statistics, strict=True):
            self._scored[index][statistic_index] = row
        return statistics.T

    @cached_property
    def risks(self) -> np.ndarray:  # type: ignore[override]
        return self._candidates.fetch_risks(self.candidate_indices)

    @cached_property
    def _ballots(self) -> np.ndarray:
        if self._scored:
            return self.places.ahead
        with self._candidates.use_engine():
            return np.asfortranarray(fetch_to_host(self._counter.compute_ballots(self.candidate_indices)))

    def risks_of(self, candidates: slice) -> np.ndarray:
        return self._candidates.fetch_risks(self.candidate_indices[candidates])

    @cached_property
    def _device_places(self) -> counts.Places:
        return counts.Places(self._gather_statistic(0), self._gather_statistic(1))

    @cached_property
    def record(self) -> counts.PairwiseRecord:
        return counts.PairwiseRecord(*self._gather_statistic(2))

    @cached_property
    def runoff(self) -> Runoff:
        """The transferable vote, for a custom rule. All candidates are then listed, both here and in `stv_tally`."""
        if self.stv_tally is None:
            raise AttributeError('The transferable vote is counted only for a rule that reads "runoff".')
        return self.stv_tally.runoff
