"""Run a tile reduction over a candidate set, for one group of branches and one partition of the voters at a time.

A (branch, voter) pair is skipped when the branch's lower bound exceeds the voter's risk threshold.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from jaxsel._runtime.arrays import Array, xp
from jaxsel._runtime.devices import ByDevice
from jaxsel._runtime.dispatch import Stage, dispatch
from jaxsel._runtime.kernels import kernel
from jaxsel._runtime.padding import pad_axis
from jaxsel._runtime.parallel import get_thread_count, map_parallel
from jaxsel._runtime.sharding import copy_to_device
from jaxsel.voting.streaming.candidate_set import BranchGroup, CandidateSet, take_rows
from jaxsel.voting.streaming.tiles import PARTITION_SIZE, TileReduction, count_tiles

_MAX_CACHED_BOUNDS = ByDevice(2**26, 2**30)
_MAX_CACHED_PARTITIONS = 16


class TaskResult(NamedTuple):
    """The totals of one group and one partition.

    Attributes:
        start_index: The candidate index at which the group starts.
        partition: The voters.
        totals: The result of `count_tiles` for each tuple of arguments.
    """

    start_index: int
    partition: slice
    totals: list[Any]


@kernel(one_thread=True)
def _evaluate_lower_bounds(compute_lower_bounds: Callable[[Array], Array], voter_features: Array) -> Array:
    """Compute the bounds in float32, reduced by more than the conversion can round them up."""
    return (xp.minimum(compute_lower_bounds(voter_features), 1e38) * (1 - 2**-22)).astype(np.float32)


class PassRunner:
    """Runs passes over `candidates`, and caches lower bounds between them."""

    def __init__(self, candidates: CandidateSet) -> None:
        self._candidates = candidates
        self._partition_size = size = PARTITION_SIZE.value
        voter_count = len(candidates.voter_features)
        group_count = -(-len(candidates.is_candidate) // candidates.group_size)
        # Each partition needs one padding voter, and each thread needs a task.
        partition_count = max(-(-voter_count // (size - 1)), min(-(-get_thread_count() // group_count), voter_count))
        ends = np.linspace(0, voter_count, partition_count + 1).astype(int).tolist()
        self._partitions = list(map(slice, ends[:-1], ends[1:]))
        features = [take_rows(candidates.voter_features, start + np.arange(size)) for start in ends[:-1]]
        with dispatch(Stage.PRUNED_COUNT):
            self._features = copy_to_device(features)
        self._cached_bounds: dict[tuple[int, int], Array] = {}

    def precompile_reduction(self, reduction: TileReduction, *arguments: np.ndarray) -> None:
        """Compile the kernel of `reduction` for by-voter `arguments`, by running it with every pair skipped."""
        bounds = np.ones((self._candidates.group_size, self._partition_size), np.float32)
        (inputs,) = self._prepare_inputs(reduction, [arguments], 0)
        count_tiles(reduction, self._candidates.get_group(0), self._features[0], inputs, bounds, 0 * bounds[0])

    def _get_lower_bounds(self, group: BranchGroup, group_index: int, partition_index: int) -> Array:
        """Return the branches x voters bounds. They are cached until the cache has `_MAX_CACHED_BOUNDS` elements."""
        if (bounds := self._cached_bounds.get((group_index, partition_index))) is None:
            with dispatch(Stage.PRUNED_COUNT):
                bounds = _evaluate_lower_bounds(group.compute_lower_bounds, self._features[partition_index])
            if len(self._cached_bounds) * bounds.size < _MAX_CACHED_BOUNDS.element_limit:
                self._cached_bounds[group_index, partition_index] = bounds
        return bounds

    def _prepare_inputs(
        self, reduction: TileReduction, arguments: list[tuple[np.ndarray, ...]], partition_index: int
    ) -> list[Any]:
        """Slice, pad and convert `arguments` for one partition. Padding thresholds are 0, which no risk is below."""

        def pad_partition(array: np.ndarray) -> np.ndarray:
            return pad_axis(array[self._partitions[partition_index]], self._partition_size, 0)

        inputs = [reduction.prepare(*map(pad_partition, arrays)) for arrays in arguments]
        with dispatch(Stage.PRUNED_COUNT):
            return copy_to_device(inputs)

    def run_pass(
        self,
        description: str,
        reduction: TileReduction,
        arguments: list[tuple[np.ndarray, ...]],
        risk_thresholds: np.ndarray,
        candidate_mask: np.ndarray,
        best_branch_only: bool = False,
    ) -> Iterator[TaskResult]:
        """Reduce the risks of the candidates in `candidate_mask`.

        Args:
            description: The label of the progress display.
            reduction: The reduction to apply.
            arguments: Tuples of by-voter arrays for `reduction.prepare`. The reduction runs once for each.
            risk_thresholds: By voter, the largest risk that can affect the result.
            candidate_mask: By candidate index, whether to include the candidate.
            best_branch_only: As in `count_tiles`.

        Yields:
            The result of each task, ordered by group. A group in which every pair is skipped may be omitted.
        """
        candidates, partitions = self._candidates, self._partitions
        leaf_count = candidates.is_candidate.shape[1]
        group_length = candidates.group_size * leaf_count
        padded_length = -(-len(candidate_mask) // group_length) * group_length
        group_masks = pad_axis(candidate_mask, padded_length, False).reshape(-1, candidates.group_size, leaf_count)
        # The margin covers the difference in rounding between a lower bound and the risks that it bounds.
        risk_thresholds = risk_thresholds * (1 + np.finfo(risk_thresholds.dtype).eps ** 0.5)
        group_indices = [
            index
            for index in np.flatnonzero(group_masks.any((1, 2))).tolist()
            if (index, 0) in self._cached_bounds
            or (candidates.compute_group_lower_bounds(index) <= risk_thresholds).any()
        ]
        with np.errstate(over="ignore"):
            risk_thresholds = risk_thresholds.astype(np.float32)
        get_inputs = lru_cache(_MAX_CACHED_PARTITIONS)(partial(self._prepare_inputs, reduction, arguments))

        def run_task(task: tuple[int, int]) -> list[Any]:
            group_index, partition_index = task
            group = candidates.get_group(group_index)
            bounds = self._get_lower_bounds(group, group_index, partition_index)
            group = group._replace(costs=np.where(group_masks[group_index], group.costs, np.inf))
            thresholds = pad_axis(risk_thresholds[partitions[partition_index]], self._partition_size, -np.inf)
            features = self._features[partition_index]
            return [
                count_tiles(reduction, group, features, inputs, bounds, thresholds, best_branch_only)
                for inputs in get_inputs(partition_index)
            ]

        tasks = [(group, partition) for group in group_indices for partition in range(len(partitions))]
        results = map_parallel(run_task, tasks, description, to_host=False)
        for (group_index, partition_index), totals in zip(tasks, results, strict=True):
            yield TaskResult(group_index * group_length, partitions[partition_index], totals)
