"""Count the ballots of a candidate set that is too large to sort, computing only the risks that can affect a count.

Each pass gives each voter a risk threshold: the minimum risk found so far, or the maximum risk of the reference
candidates. `PassRunner` skips the branches whose lower bound exceeds it.
"""

from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from jaxsel._runtime.arrays import Array
from jaxsel._runtime.kernels import kernel
from jaxsel._runtime.parallel import precompile_in_background
from jaxsel._runtime.sharding import fetch_to_host
from jaxsel.voting import counts
from jaxsel.voting.streaming.candidate_set import CandidateSet
from jaxsel.voting.streaming.counter import MAX_REFERENCE_COUNT, BallotCounter, FirstChoices, PairwiseAccumulator
from jaxsel.voting.streaming.pass_runner import PassRunner
from jaxsel.voting.streaming.rank_histogram import RankHistogram, choose_bin_count, sum_bin_weights
from jaxsel.voting.streaming.tiles import BinWeightSum, CountBelow, Histogram, MinRisk

_POOL_SIZE = 128
"""Up to this many candidates of lowest mean risk are compared first. They usually include the winners."""
_CANDIDATES_PER_POOL_ENTRY = 32
_POOL_SEED_COUNT = 3
_MAX_UNRESOLVED_COUNT = 2 * MAX_REFERENCE_COUNT
"""Scoring more candidates than this takes longer than a second histogram."""


@kernel()
def _compare_columns(risks: Array, *, tolerance: float) -> tuple[counts.Places, Array]:
    """Compute the places of the columns of `risks` relative to each other, and their pairwise support."""
    ballots = counts.count_ahead(risks, tolerance)[0]
    return counts.places(ballots), counts.pairwise_support(ballots.astype(np.min_scalar_type(risks.shape[1])))


class _Pool(NamedTuple):
    """The candidates of lowest mean risk, their voters x candidates risks, and their Copeland score gaps."""

    indices: np.ndarray
    risks: np.ndarray
    score_gaps: np.ndarray


class PruningCounter(BallotCounter):
    """A counter whose memory is linear in the number of voters plus the number of candidates."""

    def __init__(self, candidates: CandidateSet, needs_places: bool) -> None:
        super().__init__(candidates)
        self._runner = PassRunner(candidates)
        if needs_places:
            self._precompile_reductions()

    def _precompile_reductions(self) -> None:
        features = self.candidates.voter_features
        bin_count = choose_bin_count(len(features))
        zeros = np.zeros(1, features.dtype)
        for reduction, arguments in (
            (Histogram(bin_count), (zeros, zeros)),
            (CountBelow(), (zeros[None],)),
            (BinWeightSum(), (zeros, zeros, np.zeros((1, bin_count + 1), np.int32))),
        ):
            key = reduction, self.candidates.is_candidate.shape[1], features.shape[1]
            precompile_in_background(key, partial(self._runner.precompile_reduction, reduction, *arguments))

    def _find_min_risks(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each voter's minimum risk, and the index of a candidate that attains it."""
        features = self.candidates.voter_features
        min_risks = np.full(len(features), np.inf, features.dtype)
        best_indices = np.zeros(len(min_risks), int)
        all_candidates = self.candidates.is_candidate.ravel()
        # A first pass over each voter's best leading branches gives a threshold that prunes nearly all the others.
        leading_candidates = all_candidates & (np.arange(len(all_candidates)) < len(all_candidates) / 8)
        for mask, best_branch_only in ((leading_candidates, True), (all_candidates, False)):
            results = self._runner.run_pass("First choices", MinRisk(), [()], min_risks.copy(), mask, best_branch_only)
            for start_index, partition, (by_device,) in results:
                length = partition.stop - partition.start
                for risks, offsets in zip(*fetch_to_host(by_device), strict=True):
                    is_better = risks[:length] < min_risks[partition]
                    min_risks[partition][is_better] = risks[:length][is_better]
                    best_indices[partition][is_better] = start_index + offsets[:length][is_better]
        return min_risks, best_indices

    def _add_tie_margin(self, risks: np.ndarray) -> np.ndarray:
        """Return thresholds that are strictly above every value that ties with `risks`."""
        return risks * (1 + self.candidates.tolerance) + np.finfo(risks.dtype).tiny

    def _count_below(
        self,
        description: str,
        thresholds: list[np.ndarray],
        candidate_mask: np.ndarray,
        accumulator: PairwiseAccumulator | None = None,
    ) -> np.ndarray:
        """For each voters x references array in the ascending `thresholds`, count the candidates below each element.

        The counts by candidate, below the first array and below the last, are added to `accumulator`.
        """
        voter_count, reference_count = thresholds[0].shape
        by_voter = np.zeros((len(thresholds), voter_count, reference_count), np.int32)
        arguments: list[tuple[np.ndarray, ...]] = [(array,) for array in thresholds]
        results = self._runner.run_pass(description, CountBelow(), arguments, thresholds[-1].max(1), candidate_mask)
        for start_index, group_results in groupby(results, lambda result: result.start_index):
            by_candidate: list[Any] = [0] * len(thresholds)
            for _, partition, totals in group_results:
                length = partition.stop - partition.start
                for index, (voter_counts, candidate_counts) in enumerate(totals):
                    voter_counts = fetch_to_host(voter_counts)[:, :length, :reference_count]
                    by_voter[index, partition] += voter_counts.sum(0, dtype=np.int32)
                    by_candidate[index] += candidate_counts.sum(0, dtype=np.int32).reshape(-1, MAX_REFERENCE_COUNT)
            if accumulator is not None:
                stop_index = min(start_index + len(by_candidate[0]), len(candidate_mask))
                accumulator.add(np.arange(start_index, stop_index), by_candidate[0], by_candidate[-1])
        return by_voter

    def find_first_choices(self) -> FirstChoices:
        min_risks, best_indices = self._find_min_risks()
        all_candidates = self.candidates.is_candidate.ravel()
        is_split = np.zeros(len(best_indices), bool)
        votes = np.zeros(len(all_candidates))
        if self.candidates.tolerance:
            thresholds = self._add_tie_margin(min_risks)[:, None]
            tie_counts = self._count_below("Tied ballots", [thresholds], all_candidates)[0]
            is_split = tie_counts[:, 0] > 1
            if is_split.any():
                weights = np.pad((tie_counts > 1) / np.maximum(tie_counts, 1), ((0, 0), (0, 1))).astype(min_risks.dtype)
                votes = sum_bin_weights(
                    self._runner, "Tied ballots", min_risks, thresholds[:, 0], weights, all_candidates
                )
        return FirstChoices(best_indices, is_split, votes + np.bincount(best_indices[~is_split], minlength=len(votes)))

    def _compare_subset(self, candidate_indices: np.ndarray) -> tuple[np.ndarray, counts.Places, np.ndarray]:
        """Return the risks, the relative places and the pairwise support of `candidate_indices`, on the host."""
        risks = self.candidates.compute_risks(candidate_indices)
        risks, (places, support) = fetch_to_host((risks, _compare_columns(risks, tolerance=self.candidates.tolerance)))
        count = len(candidate_indices)
        padding_count = risks.shape[1] - count
        places = counts.Places(places.ahead[:, :count], places.behind[:, :count] - padding_count)
        return risks[:, :count], places, support[:count, :count]

    @cached_property
    def _pool(self) -> _Pool:
        # With few candidates, ranking a full pool on every ballot would take longer than the passes.
        pool_size = min(_POOL_SIZE, max(self.candidates.size // _CANDIDATES_PER_POOL_ENTRY, MAX_REFERENCE_COUNT))
        indices = self.candidates.select_min_mean_risk(pool_size)
        risks, _, support = self._compare_subset(indices)
        score_gaps = (1 - np.sign(support - support.T)).sum(1) - 1
        return _Pool(indices, risks, score_gaps)

    @cached_property
    def _histogram(self) -> RankHistogram:
        return RankHistogram(self._runner, self.candidates, self._pool.risks)

    def select_seed_candidates(self) -> np.ndarray:
        """Return enough candidates to fill a pass, since a pass with fewer references costs the same."""
        indices, risks, score_gaps = self._pool
        by_score = np.argsort(score_gaps, kind="stable")[:_POOL_SEED_COUNT]
        by_mean_rank = np.argsort(self._histogram.bound_ranks(risks).sum(0), kind="stable")[:MAX_REFERENCE_COUNT]
        return indices[np.append(by_score, by_mean_rank)]

    def compute_min_score_gaps(self) -> np.ndarray:
        min_score_gaps = np.zeros(self.candidates.is_candidate.size, np.int32)
        min_score_gaps[self._pool.indices] = self._pool.score_gaps
        return min_score_gaps

    def compare_with_all(self, reference_indices: np.ndarray, accumulator: PairwiseAccumulator) -> counts.Places:
        tolerance = self.candidates.tolerance
        # The references are compared with each other separately, so that no result depends on two programs rounding
        # the same risk identically.
        risks, subset_places, support = self._compare_subset(reference_indices)
        other_candidates = self.candidates.is_candidate.ravel().copy()
        other_candidates[reference_indices] = False

        thresholds = [risks * (1 - tolerance), self._add_tie_margin(risks)] if tolerance else [risks]
        below_counts = self._count_below("Head to head", thresholds, other_candidates, accumulator)
        accumulator.add(reference_indices, support, len(risks) - support.T)
        behind = int(other_candidates.sum()) - below_counts[-1] + subset_places.behind
        return counts.Places(below_counts[0] + subset_places.ahead, behind)

    def compute_mean_rank_bounds(
        self, reference_indices: np.ndarray, places: counts.Places, accumulator: PairwiseAccumulator
    ) -> np.ndarray:
        """On each ballot, a candidate that is behind a reference is also behind every candidate ahead of it.

        `steps` are the rank differences between consecutive references on each ballot. A candidate's rank sum is at
        least the total of the steps, minus the steps of the references that it is not behind.
        """
        voter_count = len(self.candidates.voter_features)
        steps = np.diff(np.sort(places.ahead + 1, axis=1), axis=1, prepend=np.int32(0))
        # The first bound assumes that the references which a candidate is not behind have the largest steps.
        step_sizes, step_counts = (values[::-1] for values in np.unique(steps, return_counts=True))
        total = step_sizes @ step_counts
        cumulative_counts = np.append(0, step_counts.cumsum())
        cumulative_sizes = np.append(0, (step_sizes * step_counts).cumsum())
        max_savings = np.interp(accumulator.not_behind_counts, cumulative_counts, cumulative_sizes)
        lower_bounds = np.where(self.candidates.is_candidate.ravel(), 1 + (total - max_savings) / voter_count, np.inf)
        max_bound = places.mean_ranks(self.candidates.size).min() * (1 + 1e-12)
        lower_bounds[reference_indices] = np.inf
        if (is_unresolved := lower_bounds <= max_bound).any():
            lower_bounds[is_unresolved] = self._histogram.bound_mean_ranks(is_unresolved)
        if (is_unresolved := lower_bounds <= max_bound).sum() > _MAX_UNRESOLVED_COUNT:
            # These candidates often lie outside the pool's range, so a second histogram covers a sample of them.
            indices = np.flatnonzero(is_unresolved)
            sample = indices[np.linspace(0, len(indices) - 1, min(len(indices), _POOL_SIZE)).astype(int)]
            histogram = RankHistogram(self._runner, self.candidates, self.candidates.fetch_risks(sample))
            lower_bounds[indices] = np.maximum(lower_bounds[indices], histogram.bound_mean_ranks(is_unresolved))
        return lower_bounds
