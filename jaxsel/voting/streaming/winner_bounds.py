"""Bounds that exclude candidates from winning under Borda's, Copeland's and Condorcet's rules."""

from collections.abc import Collection

import numpy as np

from jaxsel.voting.counts import Places
from jaxsel.voting.streaming.counter import MAX_REFERENCE_COUNT, SEED_COUNT, BallotCounter, PairwiseAccumulator


class WinnerBounds:
    """Tracks the unscored candidates that could still win.

    A lower bound on its mean rank excludes a candidate under Borda's rule. Its losses to the scored candidates exclude
    it under Copeland's and Condorcet's.

    Args:
        counter: Computes the bounds.
        reads: The `Tally` attributes that the rules read.
    """

    def __init__(self, counter: BallotCounter, reads: Collection[str]) -> None:
        self._counter = counter
        self._reads = reads
        is_candidate = counter.candidates.is_candidate
        self._pending_indices = np.flatnonzero(is_candidate)
        self._score_gaps = np.zeros(is_candidate.size, np.int32)
        self._not_behind_counts = np.zeros(is_candidate.size, np.int32)
        self._min_score_gaps = counter.compute_min_score_gaps()
        self._mean_rank_bounds: np.ndarray | None = None
        self._best_mean_rank = np.inf
        self._best_score = -np.inf

    def add_pass(self, reference_indices: np.ndarray, places: Places, accumulator: PairwiseAccumulator) -> None:
        """Tighten the bounds with the results of one `BallotCounter.compare_with_all`."""
        record = accumulator.record
        self._pending_indices = self._pending_indices[~np.isin(self._pending_indices, reference_indices)]
        self._score_gaps += accumulator.copeland_score_gaps
        self._not_behind_counts = accumulator.not_behind_counts
        self._best_mean_rank = min(self._best_mean_rank, places.mean_ranks(self._counter.candidates.size).min())
        self._best_score = max(self._best_score, (record.wins - record.losses).max())
        if "places" in self._reads and self._mean_rank_bounds is None:
            self._mean_rank_bounds = self._counter.compute_mean_rank_bounds(reference_indices, places, accumulator)

    def select_references(self, required_indices: np.ndarray) -> np.ndarray:
        """After `add_pass`, select the next candidates to score: the strongest that could win or are required."""
        pending = self._pending_indices
        needs_score = np.isin(pending, required_indices)
        if self._mean_rank_bounds is not None:
            needs_score |= self._mean_rank_bounds[pending] <= self._best_mean_rank * (1 + 1e-12)
        if "record" in self._reads:
            score_gaps = np.maximum(self._score_gaps, self._min_score_gaps)[pending]
            needs_score |= self._counter.candidates.size - 1 - score_gaps >= self._best_score
        self._pending_indices = pending = pending[needs_score]
        is_likely_borda_winner = np.zeros(len(pending), bool)
        if self._mean_rank_bounds is not None:
            is_likely_borda_winner[np.argsort(self._mean_rank_bounds[pending])[:SEED_COUNT]] = True
        order = np.lexsort((-self._not_behind_counts[pending], self._score_gaps[pending], ~is_likely_borda_winner))
        return pending[order[:MAX_REFERENCE_COUNT]]
