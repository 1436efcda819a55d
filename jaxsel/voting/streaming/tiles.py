"""Compute and reduce the risks of selected (branch, voter) pairs, one tile at a time.

A tile has the risks of one branch's leaves for a few voters, and fits in the CPU cache. All arrays have fixed shapes,
so one compiled program serves any number of voters and branches.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from operator import le
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float, Int

from jaxsel._runtime.array_ops import (
    count_rows_where,
    count_true,
    find_true_indices,
    prevent_fusion,
    search_thresholds,
    sum_long_axis,
)
from jaxsel._runtime.arrays import Array, is_using_numpy, reduce_at, set_at_index, use_numpy, xp
from jaxsel._runtime.control_flow import fori_loop, vmap
from jaxsel._runtime.devices import ByDevice, get_device_count
from jaxsel._runtime.dispatch import Stage, dispatch
from jaxsel._runtime.kernels import kernel
from jaxsel._runtime.padding import pad_axis
from jaxsel._runtime.sharding import PER_DEVICE, sharded_kernel
from jaxsel.voting.counts import count_ahead
from jaxsel.voting.streaming.candidate_set import BranchGroup
from jaxsel.voting.streaming.counter import MAX_REFERENCE_COUNT

MAX_LEAF_COUNT = 128
_TILE_WIDTH = 128
"""The number of voters in a tile, and its maximum number of leaves. A count along either axis fits in a byte."""

PARTITION_SIZE = ByDevice(5120, 8192)
"""The number of voters in one call, including padding. The last voter is always padding, and fills unused lanes."""

_STEP_ELEMENTS = ByDevice(2**14, 2**25)


class Tiles(NamedTuple):
    """A batch of tiles.

    Attributes:
        risks: The risks of each tile's leaves for its voters.
        branches: Each tile's branch index within the group.
        voters: Each tile's voter indices within the partition.
    """

    risks: Float[Array, "tiles leaves width"]
    branches: Int[Array, " tiles"]
    voters: Int[Array, "tiles width"]

    def gather(self, table: Array) -> Array:
        """Gather each tile's rows of a voters x n `table`, as tiles x 1 x width x n."""
        return prevent_fusion(table[self.voters])[:, None]


class TileReduction(ABC):
    """A reduction of tiles to totals by voter, by candidate or both."""

    def prepare(self, *arguments: np.ndarray) -> Any:
        """Convert the by-voter `arguments` of a pass to the `inputs` of `add`, on the host."""
        return arguments

    @abstractmethod
    def initialize(self, costs: Array, voter_count: int, inputs: Any) -> Any:
        """Return the initial totals."""

    @abstractmethod
    def add(self, totals: Any, tiles: Tiles, inputs: Any) -> Any:
        """Return `totals` updated with `tiles`."""


@dataclass(frozen=True)
class MinRisk(TileReduction):
    """By voter, the minimum risk and the index within the group of a candidate that attains it."""

    def initialize(self, costs: Array, voter_count: int, inputs: Any) -> tuple[Array, Array]:
        return xp.full(voter_count, np.inf, costs.dtype), xp.zeros(voter_count, np.int32)

    def add(self, totals: tuple[Array, Array], tiles: Tiles, inputs: Any) -> tuple[Array, Array]:
        risks = prevent_fusion(tiles.risks)
        leaf_count = risks.shape[1]
        risk = risks.min(1)
        leaf_indices = xp.arange(leaf_count, dtype=risk.dtype)[None, :, None]
        leaf = xp.where(risks == risk[:, None], leaf_indices, leaf_count).min(1).astype(np.int32)
        min_risks = reduce_at("min", totals[0], tiles.voters, risk)
        candidate_indices = tiles.branches[:, None] * leaf_count + leaf
        return min_risks, set_at_index(
            totals[1], tiles.voters, candidate_indices, where=risk == min_risks[tiles.voters], in_place=True
        )


@dataclass(frozen=True)
class CountBelow(TileReduction):
    """For each of a voter's thresholds, the number of risks below it: by voter, and by candidate.

    One search replaces each risk with its rank among the voter's thresholds. That rank is a byte, and is at most a
    threshold's own rank exactly when the risk is below that threshold. All counts therefore compare bytes.
    """

    def prepare(self, *arguments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        thresholds = pad_axis(arguments[0], MAX_REFERENCE_COUNT, 0, axis=1)
        with use_numpy():
            return np.sort(thresholds, axis=1), count_ahead(thresholds)[0].astype(np.int8)

    def initialize(self, costs: Array, voter_count: int, inputs: Any) -> tuple[Array, Array]:
        reference_count = inputs[0].shape[1]
        return xp.zeros((voter_count, reference_count), np.int32), xp.zeros((*costs.shape, reference_count), np.int32)

    def add(self, totals: tuple[Array, Array], tiles: Tiles, inputs: Any) -> tuple[Array, Array]:
        sorted_thresholds, threshold_ranks = map(tiles.gather, inputs)
        ranks = search_thresholds(tiles.risks, sorted_thresholds)
        transposed_ranks = prevent_fusion(ranks.mT)

        def count_below_threshold(threshold_rank: Array) -> tuple[Array, Array]:
            return count_rows_where(le, ranks, threshold_rank), count_rows_where(
                le, transposed_ranks, threshold_rank.mT
            )

        tallies = vmap(count_below_threshold)(prevent_fusion(xp.moveaxis(threshold_ranks, -1, 0)))
        by_voter, by_candidate = (xp.moveaxis(tally, 0, -1) for tally in tallies)
        return reduce_at("add", totals[0], tiles.voters, by_voter), reduce_at(
            "add", totals[1], tiles.branches, by_candidate
        )


def find_bin_indices(risks: Array, starts: Array, stops: Array, bin_count: int) -> Array:
    """Assign `risks` to equal bins from `starts` to `stops`, as int32. The index never decreases as the risk increases.

    A risk below its start is in bin 0, and one at or above its stop has the index `bin_count`.
    """
    positions = (risks - starts) * (bin_count / xp.where(stops > starts, stops - starts, 1))
    positions = xp.where(positions > 0, xp.where(positions < bin_count - 1, positions, bin_count - 1), 0)
    return xp.where(risks < stops, positions, bin_count).astype(np.int32)


def _find_flat_bin_indices(tiles: Tiles, starts: Array, stops: Array, bin_count: int) -> Array:
    """Index each risk into a flat array of voters x (`bin_count` + 1) elements."""
    starts, stops = (prevent_fusion(array[tiles.voters])[:, None] for array in (starts, stops))
    bin_indices = find_bin_indices(tiles.risks, starts, stops, bin_count)
    # JAX does not check an unsigned index for negative values.
    return prevent_fusion((tiles.voters[:, None] * (bin_count + 1) + bin_indices).astype(np.uint32))


@dataclass(frozen=True)
class Histogram(TileReduction):
    """By voter, the number of risks in each bin of `find_bin_indices`, flattened. Arguments: starts and stops."""

    bin_count: int

    def initialize(self, costs: Array, voter_count: int, inputs: Any) -> Array:
        # The last bin of a padding voter may overflow, and is never read.
        return xp.zeros(voter_count * (self.bin_count + 1), np.uint16 if costs.size < 2**16 else np.int32)

    def add(self, totals: Array, tiles: Tiles, inputs: tuple[Array, Array]) -> Array:
        indices = _find_flat_bin_indices(tiles, *inputs, self.bin_count).ravel()
        return reduce_at("add", totals, indices, xp.ones(len(indices), totals.dtype))


@dataclass(frozen=True)
class BinWeightSum(TileReduction):
    """By candidate, the total weight of the bins of its risks. Arguments: starts, stops and voters x bins weights.

    The weights have a last column of zeros, for the risks at or above the stop.
    """

    def initialize(self, costs: Array, voter_count: int, inputs: Any) -> Array:
        return xp.zeros_like(costs)

    def add(self, totals: Array, tiles: Tiles, inputs: tuple[Array, Array, Array]) -> Array:
        starts, stops, weights = inputs
        indices = _find_flat_bin_indices(tiles, starts, stops, weights.shape[1] - 1)
        tile_weights = prevent_fusion(xp.take(weights.ravel(), indices, mode="clip").astype(totals.dtype))
        return reduce_at("add", totals, tiles.branches, sum_long_axis(tile_weights, 2))


class _Schedule(NamedTuple):
    """The tiles of one call. The active voters of each branch start a new tile.

    Attributes:
        pairs: The flat indices of the active pairs in a branches x voters array, followed by padding.
        tiles: For each tile, its branch, its start index in `pairs` and its pair count, as devices x steps x tiles
            per step x 3.
        step_count: The number of steps that contain a pair.
    """

    pairs: Array
    tiles: Array
    step_count: Array


@kernel()
def _schedule_tiles(
    lower_bounds: Array,
    risk_thresholds: Array,
    is_counted: Array,
    *,
    best_branch_only: bool,
    step_shape: tuple[int, int],
) -> _Schedule:
    """Schedule the (branch, voter) pairs whose lower bound is at most the voter's risk threshold."""
    is_active = (
        lower_bounds
        <= (xp.minimum(risk_thresholds, lower_bounds.min(0)) if best_branch_only else risk_thresholds)[None]
    )
    is_active &= is_counted[:, None]
    active_counts = count_true(is_active)
    tile_counts = -(-active_counts // _TILE_WIDTH)
    tile_ends, pair_ends = xp.cumsum(tile_counts), xp.cumsum(active_counts)
    step_size = step_shape[0] * step_shape[1]
    indices = xp.arange(-(-is_active.size // (_TILE_WIDTH * step_size)) * step_size)
    branches = xp.minimum(xp.searchsorted(tile_ends, indices, side="right"), len(lower_bounds) - 1)
    starts = (pair_ends - active_counts)[branches] + _TILE_WIDTH * (indices - (tile_ends - tile_counts)[branches])
    tiles = xp.stack([branches, starts, pair_ends[branches] - starts], axis=-1, dtype=np.int32)
    active_pairs = find_true_indices(is_active.ravel(), is_active.size)
    pairs = set_at_index(xp.zeros(is_active.size, np.int32), slice(len(active_pairs)), active_pairs, in_place=True)
    # Consecutive tiles should have nearly the same voters, whose inputs and totals then stay in the CPU cache.
    first_voters = xp.take(pairs, starts, mode="clip") % lower_bounds.shape[1]
    tiles = tiles[xp.argsort(xp.where(indices < tile_ends[-1], first_voters, lower_bounds.shape[1]), stable=True)]
    step_count = (-(-tile_ends[-1] // step_size)).astype(np.int32)
    return _Schedule(pairs, tiles.reshape(-1, *step_shape, 3).swapaxes(0, 1), step_count)


@sharded_kernel((None, None, None, None, _Schedule(None, PER_DEVICE, None)), PER_DEVICE, one_thread=True)
def _count_tiles(
    compute_biases: Partial,
    costs: Array,
    voter_features: Array,
    inputs: Any,
    schedule: _Schedule,
    *,
    reduction: TileReduction,
) -> Any:
    lanes = np.arange(_TILE_WIDTH, dtype=np.int32)[None]

    def add_step(step: Array, totals: Any) -> Any:
        branches, starts, pair_counts = schedule.tiles[step].T
        pairs = xp.take(schedule.pairs, starts[:, None] + lanes, mode="clip")
        voter_indices = xp.where(
            lanes < pair_counts[:, None], pairs - branches[:, None] * len(voter_features), len(voter_features) - 1
        )
        voter_indices = prevent_fusion(voter_indices)
        risks = (
            prevent_fusion(compute_biases(branches, prevent_fusion(voter_features[voter_indices])))
            + costs[branches][..., None]
        )
        return reduction.add(totals, Tiles(risks, branches, voter_indices), inputs)

    return fori_loop(
        np.int32(0), schedule.step_count, add_step, reduction.initialize(costs, len(voter_features), inputs)
    )


def count_tiles(
    reduction: TileReduction,
    group: BranchGroup,
    voter_features: Array,
    inputs: Any,
    lower_bounds: Array,
    risk_thresholds: Array,
    best_branch_only: bool = False,
) -> Any:
    """Reduce the (branch, voter) pairs whose lower bound is at most the voter's risk threshold.

    Args:
        reduction: The reduction to apply.
        group: The branches. Leaves of infinite cost are not counted.
        voter_features: The features of `PARTITION_SIZE` voters.
        inputs: The result of `reduction.prepare`.
        lower_bounds: The branches x voters bounds on the risks.
        risk_thresholds: A threshold for each voter.
        best_branch_only: Whether to count only each voter's branch with the smallest lower bound.

    Returns:
        The totals of `reduction`, each with a leading device axis.
    """
    tiles_per_step = int(
        np.clip(_STEP_ELEMENTS.element_limit // (group.costs.shape[1] * _TILE_WIDTH), 1, 2 * len(lower_bounds))
    )
    step_shape = 1 if is_using_numpy() else get_device_count(), tiles_per_step
    is_counted = np.isfinite(group.costs).any(1)
    schedule = _schedule_tiles(
        xp.asarray(lower_bounds), risk_thresholds, is_counted, best_branch_only=best_branch_only, step_shape=step_shape
    )
    with dispatch(Stage.PRUNED_COUNT):
        totals = _count_tiles(group.compute_biases, group.costs, voter_features, inputs, schedule, reduction=reduction)
    return jax.tree.map(xp.asarray, totals)
