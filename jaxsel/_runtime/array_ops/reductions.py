"""Sums and counts along an axis."""

from collections.abc import Callable

import numpy as np
from jax import lax

from jaxsel._runtime.array_ops.fusion import is_xla_on_cpu, prevent_fusion
from jaxsel._runtime.arrays import Array, is_using_numpy, xp
from jaxsel._runtime.devices import is_on_cpu

MAX_PAIRWISE_LENGTH = 256
"""Up to this length, XLA compares every pair of elements faster than it scans or sorts them."""

_MAX_UNROLLED_ROWS = 64
_SLICE_COUNT = 16


def sum_rows(function: Callable[..., Array], *arrays: Array) -> Array:
    """Sum the elementwise `function(*arrays)` over axis -2."""
    row_count = arrays[0].shape[-2]
    if not is_xla_on_cpu() or not 0 < row_count <= _MAX_UNROLLED_ROWS:
        return function(*arrays).sum(-2)
    # XLA vectorizes the unrolled sum, but not a short reduction.
    rows = [function(*(lax.slice_in_dim(array, row, row + 1, axis=-2) for array in arrays)) for row in range(row_count)]
    while len(rows) > 1:
        rows = [*rows[2:], rows[0] + rows[1]]
    return rows[0][..., 0, :]


def sum_long_axis(array: Array, axis: int) -> Array:
    """Sum over an `axis` whose length is a power of two. XLA adds slices faster than it reduces."""
    if is_xla_on_cpu() and array.shape[axis] > _SLICE_COUNT:
        first, *others = xp.split(array, _SLICE_COUNT, axis)
        array = prevent_fusion(sum(others, first))
    return array.sum(axis)


def sum_earlier_rows(rows: Array) -> Array:
    """Return the exclusive cumulative sum over the first axis. JAX only."""
    if not is_on_cpu():
        return rows.cumsum(0, dtype=rows.dtype) - rows
    # XLA's `cumsum` is several times slower on the CPU.
    return lax.scan(lambda total, row: (total + row, total), xp.zeros_like(rows[0]), rows)[1]


def sum_squares(rows: Array) -> Array:
    """Sum the squares over axis -2."""
    return np.einsum("...rd,...rd->...d", rows, rows) if is_using_numpy() else sum_rows(xp.square, rows)


def count_rows_where(compare: Callable[[Array, Array], Array], left: Array, right: Array) -> Array:
    """Count the true values of `compare(left, right)` over axis -2 of `left`. `right` broadcasts against `left`."""
    row_count = left.shape[-2]
    # The CPU accumulates in uint8, so that one vector instruction covers many columns.
    if is_using_numpy():
        ones = compare(left, right).view(np.uint8)
        blocks = (ones[..., start : start + 255, :] for start in range(0, row_count, 255))
        return sum(block.sum(-2, dtype=np.uint8).astype(np.int32) for block in blocks)
    if not is_on_cpu() or row_count > 255 or row_count % _SLICE_COUNT:
        return compare(left, right).sum(-2, dtype=np.int32)
    right_slices = [right] * _SLICE_COUNT if right.shape[-2] == 1 else xp.split(right, _SLICE_COUNT, -2)
    first, *others = (mask.astype(np.uint8) for mask in map(compare, xp.split(left, _SLICE_COUNT, -2), right_slices))
    return prevent_fusion(sum_rows(xp.asarray, prevent_fusion(sum(others, first)))).astype(np.int32)


def _count_two_masks(first: Array, second: Array) -> tuple[Array, Array]:
    """Count over the last axis in one reduction, which fuses with the comparisons. A plain sum stores its mask."""
    operands = first.astype(np.int32), second.astype(np.int32)
    zeros = np.int32(0), np.int32(0)
    return lax.reduce(operands, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), (first.ndim - 1,))


def count_true(mask: Array, axes: int = 1) -> Array:
    """Count the true values over the last `axes` axes of `mask`, as int32."""
    if is_using_numpy():
        mask = mask if axes == 1 else mask.reshape(*mask.shape[:-axes], -1)
        if mask.shape[-1] < 256:
            return mask.view(np.uint8).sum(-1, dtype=np.uint8).astype(np.int32)
        return np.bitwise_count(np.packbits(mask, axis=-1)).sum(-1, dtype=np.int32)
    if not is_on_cpu():
        return mask.sum(range(-axes, 0), dtype=np.int32)
    true_count, false_count = _count_two_masks(mask, ~mask)
    return xp.minimum(true_count, mask.shape[-1] - false_count).sum(tuple(range(1 - axes, 0)), dtype=np.int32)


def sum_signs(left: Array, right: Array) -> Array:
    """Sum the signs of `left - right` over the last axis, as int32. A NaN counts as 0. JAX only."""
    greater, less = _count_two_masks(left > right, left < right)
    return greater - less


def count_true_cumulative(mask: Array) -> Array:
    """Return the inclusive cumulative count of true values along the last axis, as int32."""
    if not is_xla_on_cpu() or mask.shape[-1] > MAX_PAIRWISE_LENGTH:
        return mask.cumsum(-1, dtype=np.int32)
    return count_true(mask[..., None, :] & np.tri(mask.shape[-1], dtype=bool))
