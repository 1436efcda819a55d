"""Sorting and selection within rows, using integer keys that pack a value with its column index."""

import numpy as np
from jax import lax

from jaxsel._runtime.array_ops.fusion import is_xla_on_cpu, prevent_fusion
from jaxsel._runtime.array_ops.reductions import MAX_PAIRWISE_LENGTH, count_true
from jaxsel._runtime.arrays import Array, is_using_numpy, matmul, xp
from jaxsel._runtime.padding import round_up_to_power_of_two

_INDEX_MASK = MAX_PAIRWISE_LENGTH - 1
_VALUE_MASK = ~_INDEX_MASK


def _build_unique_sort_keys(values: Array) -> Array:
    """Return int32 keys with the non-negative `values`, truncated, in the high bits and the index in the low bits."""
    return values.astype(np.float32).view(np.int32) & _VALUE_MASK | xp.arange(values.shape[-1], dtype=np.int32)


def find_approximate_argmax(values: Array, mask: Array) -> Array:
    """Return each row's argmax among the entries in `mask`, comparing four significant digits. NaN counts as 0.

    `values` must be non-negative, and have at most `MAX_PAIRWISE_LENGTH` columns.
    """
    keys = prevent_fusion(xp.where(mask, _build_unique_sort_keys(xp.fmax(values, 0)), _VALUE_MASK))
    return prevent_fusion(keys.max(1) & _INDEX_MASK)


def bound_smallest_sums(values: Array, mask: Array) -> Array:
    """Return, at `[i, d]`, a lower bound on the sum of the d smallest non-negative `values[i]` in `mask[i]`.

    The bound is about 1e31 or more where d exceeds the number of entries in `mask[i]`.
    """
    row_count, column_count = values.shape
    values = xp.where(mask, xp.minimum(values, 1e30), 1e31)
    if not is_xla_on_cpu() or column_count > MAX_PAIRWISE_LENGTH:
        sums = xp.sort(values, axis=1).cumsum(1)
        return xp.concatenate([xp.zeros_like(sums[:, :1]), sums], axis=1) * (1 - column_count * 2**-20)
    keys = prevent_fusion(_build_unique_sort_keys(values))
    ranks = count_true(keys[:, None] < keys[..., None])
    targets = xp.zeros((row_count, column_count), np.float32).at[np.arange(row_count)[:, None], ranks]
    ascending = targets.set((keys & _VALUE_MASK).view(np.float32), mode="promise_in_bounds", unique_indices=True)
    prefix_matrix = np.tri(column_count + 1, column_count, -1, np.float32).T
    return matmul(ascending, prefix_matrix) * (1 - (column_count + 1) * 2**-20)


def _to_ordered_integers(values: Array) -> Array:
    """Map floats to integers of the same order, which XLA sorts several times faster."""
    bits = values.view(f"i{values.dtype.itemsize}")
    return bits ^ (bits >> 8 * bits.dtype.itemsize - 1 & np.iinfo(bits.dtype).max)


def _sort_rows_in_numpy(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort keys that hold the column index in their low bits, because `sort` is three times faster than `argsort`."""
    column_count = values.shape[1]
    index_mask = round_up_to_power_of_two(column_count) - 1
    doubles = values.astype(float, copy=False)
    order = (_to_ordered_integers(doubles) if doubles.min() < 0 else doubles.view(np.int64)) & ~index_mask
    order |= np.arange(column_count)
    order.sort(axis=1)
    order &= index_mask
    row_offsets = np.arange(0, values.size, column_count)[:, None]
    order += row_offsets
    sorted_values = values.take(order, mode="clip")
    # Values that differ only in the bits of `index_mask` may be out of order.
    if (rows := np.flatnonzero((sorted_values[:, 1:] < sorted_values[:, :-1]).any(1))).size:
        order[rows] = values[rows].argsort(axis=1) + row_offsets[rows]
        sorted_values[rows] = values.take(order[rows])
    return sorted_values, order


def sort_rows(values: Array) -> tuple[Array, Array]:
    """Sort each row in ascending order. Returns the sorted values, and the `order` argument of `unsort_rows`."""
    if is_using_numpy():
        return _sort_rows_in_numpy(values)
    keys = _to_ordered_integers(values) if xp.issubdtype(values.dtype, np.floating) else values
    order = lax.sort_key_val(keys, lax.broadcasted_iota(np.int32, values.shape, values.ndim - 1), is_stable=False)[1]
    return xp.take_along_axis(values, order, axis=-1), order


def unsort_rows(values: Array, order: Array) -> Array:
    """Apply the inverse of the permutation `order`, from `sort_rows`, to `values`."""
    if not is_using_numpy():
        return xp.put_along_axis(xp.zeros_like(values), order, values, axis=-1, inplace=False)
    unsorted = np.empty(values.size, values.dtype)
    unsorted[order.ravel()] = values.ravel()
    return unsorted.reshape(values.shape)
