"""Lower bounds on mean ranks, from a histogram of the risks on each ballot.

A candidate is behind all candidates in the bins below its own.
"""

import numpy as np

from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.sharding import fetch_to_host
from jaxsel.voting.streaming.candidate_set import CandidateSet
from jaxsel.voting.streaming.pass_runner import PassRunner
from jaxsel.voting.streaming.tiles import BinWeightSum, Histogram, find_bin_indices

_BIN_COUNT_RANGE = (32, 512)
_MAX_HISTOGRAM_ELEMENTS = 2**24


def choose_bin_count(voter_count: int) -> int:
    """Return a power of two for which the histograms of `voter_count` ballots have a bounded size."""
    return 2 ** int(np.log2(np.clip(_MAX_HISTOGRAM_ELEMENTS // voter_count, *_BIN_COUNT_RANGE)))


def sum_bin_weights(
    runner: PassRunner, description: str, starts: np.ndarray, stops: np.ndarray, weights: np.ndarray, mask: np.ndarray
) -> np.ndarray:
    """Run a `BinWeightSum` over the candidates in `mask`, and return the sums by candidate index."""
    sums = np.zeros(len(mask))
    results = runner.run_pass(description, BinWeightSum(), [(starts, stops, weights)], stops, mask)
    for start_index, _, (by_device,) in results:
        by_candidate = fetch_to_host(by_device).sum(0).ravel()[: len(sums) - start_index]
        sums[start_index : start_index + len(by_candidate)] += by_candidate
    return sums


class RankHistogram:
    """Counts all risks into bins, in one pass.

    Args:
        runner: Runs the passes.
        candidates: The candidates and voters.
        pool_risks: The voters x candidates risks of likely winners. Each voter's bins cover their range.
    """

    def __init__(self, runner: PassRunner, candidates: CandidateSet, pool_risks: np.ndarray) -> None:
        self._runner = runner
        self._bin_count = bin_count = choose_bin_count(len(pool_risks))
        min_risks, stops = pool_risks.min(1), pool_risks.max(1)
        # Other candidates are often better than the pool on a ballot. Extending the range downwards adds no work.
        starts = min_risks - (stops - min_risks) / 2
        counts = np.zeros((len(stops), bin_count), np.int32)
        mask = candidates.is_candidate.ravel()
        results = runner.run_pass("Rank histograms", Histogram(bin_count), [(starts, stops)], stops, mask)
        for _, partition, (by_device,) in results:
            for histograms in fetch_to_host(by_device):
                counts[partition] += histograms.reshape(-1, bin_count + 1)[: partition.stop - partition.start, :-1]
        self._counts_from_bin = np.zeros((len(stops), bin_count + 1), np.int32)
        np.cumsum(counts[:, ::-1], axis=1, out=self._counts_from_bin[:, -2::-1])
        # Lookups use higher bin edges, to allow for ties and for two programs that round the same risk differently.
        margin = stops * (2 * candidates.tolerance + 1024 * np.finfo(stops.dtype).eps)
        self._starts, self._stops = starts + margin, stops + margin

    def bound_ranks(self, risks: np.ndarray) -> np.ndarray:
        """Bound from below the rank of each of the voters x candidates `risks`."""
        with use_numpy():
            bin_indices = find_bin_indices(risks, self._starts[:, None], self._stops[:, None], self._bin_count)
        return 1 + self._counts_from_bin[:, :1] - np.take_along_axis(self._counts_from_bin, bin_indices, axis=1)

    def bound_mean_ranks(self, mask: np.ndarray) -> np.ndarray:
        """Bound from below the mean ranks of the candidates in `mask`, in one pass."""
        counts = self._counts_from_bin
        savings = sum_bin_weights(self._runner, "Rank bounds", self._starts, self._stops, counts, mask)[mask]
        # The margin covers the rounding error of `savings`.
        margin = 1 + 1024 * np.finfo(self._stops.dtype).eps
        return 1 + (counts[:, 0].sum(dtype=np.int64) - savings * margin) / len(counts)
