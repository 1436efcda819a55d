"""Fixed-size sampling without replacement, with probability proportional to size (Tille, 2006).

Units whose probability would exceed 1 are certainty units. The probabilities of the others are accumulated, ordered by
stratum. Their total is the remaining sample size, and each interval of length 1 yields one unit.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsel._runtime.arrays import Array
from jaxsel._runtime.padding import get_padded_length, pad_axis
from jaxsel.survey.designs.allocation import compute_inclusion_probabilities
from jaxsel.survey.designs.base import (
    Counts,
    Design,
    SampleShape,
    draw_uniforms,
    get_padded_sample_length,
    replace_fields,
)
from jaxsel.survey.designs.sample import Sample

_BLOCKS_PER_DRAW = 4
_MIN_BLOCK_COUNT = 2048


class _CumulativeProbabilities(NamedTuple):
    """The cumulative inclusion probabilities of the ordered units.

    Attributes:
        units: The non-certainty units, in order.
        ends: Their cumulative probabilities, with a leading 0.
        boundary_unit_indices: For each interval of length 1, the index in `units` of the unit at its start.
        certain: The certainty units.
        strata: The stratum of each interval, then of each certainty unit. Certainty units share one stratum, which has
            zero variance.
    """

    units: np.ndarray
    ends: np.ndarray
    boundary_unit_indices: np.ndarray
    certain: np.ndarray
    strata: np.ndarray


def _compute_stratified_probabilities(
    size: np.ndarray, n: int | Counts, strata: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """Compute each unit's inclusion probability. `order` sorts the units by stratum."""
    probabilities = np.zeros(len(size))
    for members, count in zip(np.split(order, np.cumsum(np.bincount(strata))[:-1]), np.atleast_1d(n), strict=True):
        probabilities[members] = compute_inclusion_probabilities(size[members], int(count))
    return probabilities


def _accumulate_probabilities(
    probabilities: np.ndarray, strata: np.ndarray, order: np.ndarray
) -> _CumulativeProbabilities:
    is_certain = probabilities[order] == 1
    units = order[~is_certain]
    ends = np.cumsum(probabilities[units])
    is_stratum_end = np.diff(strata[units], append=-1) != 0
    ends = np.where(is_stratum_end, np.round(ends), ends)
    ends = np.append(0, ends)
    boundary_unit_indices = np.searchsorted(ends[1:], np.arange(ends[-1]), side="right")
    labels = np.append(strata[units[boundary_unit_indices]], np.full(is_certain.sum(), strata.max() + 1))
    return _CumulativeProbabilities(
        units, ends, boundary_unit_indices, order[is_certain], np.unique(labels, return_inverse=True)[1]
    )


class _PpsDesign(Design):
    """The methods that read the fields `probabilities`, `strata` and `stratum_count`, which each subclass declares."""

    def _build_sample(self: Any, rows: Array) -> Sample:
        is_real = self.strata < self.stratum_count
        probabilities = jnp.where(is_real, jnp.asarray(self.probabilities)[rows], 1)
        return Sample(rows, is_real / probabilities, probabilities, jnp.asarray(self.strata), self.stratum_count)

    def _get_shape(self: Any) -> SampleShape:
        return SampleShape(len(self.strata), len(self.strata))


class RandomisedSystematic(_PpsDesign):
    """Systematic sampling from a new random order for each sample (Hartley and Rao, 1962).

    The sample contains the units whose cumulative probability interval includes `u + i`, for a uniform start u and each
    integer i. To keep the cost proportional to the sample size, the smaller units of a population over 2,048 are
    shuffled in fixed blocks. There are at least four blocks per drawn unit, and all inclusion probabilities are exact.

    Args:
        size: The positive size measure of each unit.
        n: The sample size, or the sample size of each stratum.
        strata: The zero-based stratum index of each unit.
    """

    units: Array
    ends: Array
    block_starts: Array
    """The index of each block's first unit, followed by the unit count."""
    sort_keys: Array
    """Each block's stratum (high bits) and index within it (low bits). `draw` randomises the bits in between."""
    random_bits: Array
    index_bits: Array
    stratum_start: Array
    """For each block, the index of the first block of its stratum."""
    block_range: Array
    """For each draw, the first and the last block of its stratum."""
    certain: Array
    """For each draw, its certainty unit, or -1."""
    probabilities: Array
    strata: Array
    stratum_count: int = eqx.field(static=True)

    def __init__(self, size: np.ndarray, n: int | Counts, strata: np.ndarray | None = None) -> None:
        strata = np.zeros(len(size), int) if strata is None else strata
        order = np.random.default_rng(0).permutation(np.argsort(size, kind="stable"))
        self.probabilities = _compute_stratified_probabilities(
            size, n, strata, order[np.argsort(strata[order], kind="stable")]
        )
        block_count = max(_MIN_BLOCK_COUNT, _BLOCKS_PER_DRAW * int(np.sum(n)))
        width = np.sum(n) / block_count
        order = order[np.lexsort((self.probabilities[order] < width, strata[order]))]
        cumulative = _accumulate_probabilities(self.probabilities, strata, order)
        # A trailing padding unit keeps the arrays non-empty in a census.
        self.units = np.append(cumulative.units, 0)
        self.ends = cumulative.ends
        self.strata = cumulative.strata
        self.stratum_count = int(cumulative.strata.max()) + 1
        self.certain = np.append(np.full(len(cumulative.boundary_unit_indices), -1), cumulative.certain)

        stratum = np.unique(strata[cumulative.units], return_inverse=True)[1]
        is_first = np.diff(cumulative.ends[:-1] // width, prepend=-1) + np.diff(stratum, prepend=-1) > 0
        block_starts = np.flatnonzero(is_first | (len(cumulative.units) <= block_count))
        self.block_starts = np.append(block_starts, [len(cumulative.units)] * 2)
        stratum = np.append(stratum[block_starts], self.stratum_count)
        self.stratum_start = np.searchsorted(stratum, stratum)
        block_index = np.arange(len(stratum)) - self.stratum_start
        shift = 32 - self.stratum_count.bit_length()
        self.sort_keys = (stratum << shift | block_index).astype(np.uint32)
        self.index_bits = np.uint32(2 ** int(block_index.max()).bit_length() - 1)
        self.random_bits = np.uint32(2**shift - 1) & ~self.index_bits
        self.block_range = np.searchsorted(stratum, [cumulative.strata, cumulative.strata + 1]).T - [0, 1]

    def draw(self, key: PRNGKeyArray) -> Sample:
        ends = jnp.asarray(self.ends)
        block_starts = jnp.asarray(self.block_starts)
        order_key, start_key = jax.random.split(key)
        # Sorting one array of integers is several times as fast as sorting by a key.
        sort_keys = self.sort_keys | jax.random.bits(order_key, self.sort_keys.shape, jnp.uint32) & self.random_bits
        shuffled = self.stratum_start + (jnp.sort(sort_keys, stable=False) & self.index_bits).astype(block_starts.dtype)
        widths = jnp.diff(ends[block_starts])[shuffled]
        starts = jnp.cumsum(widths) - widths
        points = jnp.arange(len(self.strata)) + draw_uniforms(start_key, len(self.strata), ends.dtype)[self.strata]
        # Clipping guards against rounding error at the boundaries of strata and blocks.
        shuffled_index = jnp.clip(jnp.searchsorted(starts, points, side="right") - 1, *self.block_range.T)
        first_unit = block_starts[shuffled[shuffled_index]]
        position = jnp.searchsorted(ends, ends[first_unit] + points - starts[shuffled_index], side="right") - 1
        drawn = jnp.asarray(self.units)[jnp.clip(position, first_unit, block_starts[shuffled[shuffled_index] + 1] - 1)]
        rows = jnp.where(self.certain < 0, drawn, self.certain)
        return self._build_sample(rows)

    def _pad(self) -> Design:
        length = get_padded_sample_length(len(self.strata))
        units = get_padded_length(len(self.probabilities) + 1)
        max_block_count = max(_MIN_BLOCK_COUNT, _BLOCKS_PER_DRAW * length) + 2 * self.stratum_count
        block_count = max(min(units, max_block_count), len(self.sort_keys))
        return replace_fields(
            self,
            units=pad_axis(self.units, units),
            ends=pad_axis(self.ends, units),
            block_starts=pad_axis(self.block_starts, block_count + 1),
            sort_keys=pad_axis(self.sort_keys, block_count),
            stratum_start=pad_axis(self.stratum_start, block_count),
            block_range=pad_axis(self.block_range, length),
            certain=pad_axis(self.certain, length, 0),
            probabilities=pad_axis(self.probabilities, units),
            strata=pad_axis(self.strata, length, self.stratum_count),
        )


class ProportionalToSize(_PpsDesign):
    """Deville's systematic method (ordered pivotal sampling) on one fixed permutation of the units.

    Each interval of length 1 yields one unit. The variance of an estimate depends slightly on that permutation, and
    therefore on the row order. With `RandomisedSystematic` it does not.

    Args:
        size: The positive size measure of each unit.
        n: The sample size, or the sample size of each stratum.
        strata: The zero-based stratum index of each unit.
    """

    units: Array
    ends: Array
    boundary_unit_indices: Array
    """For each interval, the index of the unit that overlaps it and the preceding interval."""
    probabilities: Array
    certain: Array
    strata: Array
    stratum_count: int = eqx.field(static=True)

    def __init__(self, size: np.ndarray, n: int | Counts, strata: np.ndarray | None = None) -> None:
        strata = np.zeros(len(size), int) if strata is None else strata
        order = np.lexsort((np.random.default_rng(0).random(len(size)), strata))
        self.probabilities = _compute_stratified_probabilities(size, n, strata, order)
        self.units, self.ends, self.boundary_unit_indices, self.certain, self.strata = _accumulate_probabilities(
            self.probabilities, strata, order
        )
        self.stratum_count = int(self.strata.max()) + 1

    def draw(self, key: PRNGKeyArray) -> Sample:
        ends = jnp.asarray(self.ends)
        boundary_unit_indices = jnp.asarray(self.boundary_unit_indices)
        interval_count = ends[-1].astype(boundary_unit_indices.dtype)
        start = jnp.arange(len(boundary_unit_indices), dtype=ends.dtype)
        mass_before = start - ends[boundary_unit_indices]
        mass_within = ends[boundary_unit_indices + 1] - start
        uniform = draw_uniforms(key, 2 * len(start), ends.dtype)
        boundary_uniform = uniform[: len(start)]
        interior_uniform = jax.lax.dynamic_slice_in_dim(uniform, interval_count, len(start))
        points = start + mass_within + interior_uniform * (1 - mass_within)
        interior_unit = jnp.searchsorted(ends, points, side="right") - 1
        interior_unit = jnp.clip(interior_unit, boundary_unit_indices + 1, jnp.searchsorted(ends, start + 1) - 1)

        def select_unit(previous: jax.Array, choice: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            boundary_unit, is_boundary_drawn, fallback = choice
            unit = jnp.where(is_boundary_drawn & (previous != boundary_unit), boundary_unit, fallback)
            return unit, unit

        is_boundary_drawn = boundary_uniform * (1 - mass_before) < mass_within
        choices = boundary_unit_indices, is_boundary_drawn, interior_unit.astype(boundary_unit_indices.dtype)
        selected = jax.lax.scan(select_unit, jnp.array(-1, boundary_unit_indices.dtype), choices)[1]
        draw_index = jnp.arange(len(self.strata))
        unit_indices = jnp.concatenate([jnp.asarray(self.units)[selected], self.certain])
        positions = jnp.where(draw_index < interval_count, draw_index, draw_index - interval_count + len(selected))
        return self._build_sample(unit_indices[positions])

    def _pad(self) -> Design:
        if not len(self.boundary_unit_indices):
            return self
        length = get_padded_sample_length(len(self.strata))
        units = get_padded_length(len(self.probabilities))
        return replace_fields(
            self,
            units=pad_axis(self.units, units),
            ends=pad_axis(self.ends, units + 1),
            boundary_unit_indices=pad_axis(self.boundary_unit_indices, length),
            probabilities=pad_axis(self.probabilities, units),
            certain=np.resize(self.certain, length),
            strata=pad_axis(self.strata, length, self.stratum_count),
        )


type PpsClass = type[RandomisedSystematic | ProportionalToSize]
