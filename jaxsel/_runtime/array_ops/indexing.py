"""Searches for indices, and slices at computed offsets."""

import jax
import numpy as np
from jax import lax

from jaxsel._runtime.array_ops.fusion import prevent_fusion
from jaxsel._runtime.array_ops.reductions import MAX_PAIRWISE_LENGTH, count_rows_where, count_true_cumulative
from jaxsel._runtime.arrays import Array, is_using_numpy, xp
from jaxsel._runtime.control_flow import cond, fori_loop
from jaxsel._runtime.devices import is_on_cpu


def _search_by_selects(values: Array, thresholds: Array) -> tuple[Array, Array]:
    """Run a binary search built from selects, which XLA vectorizes. It does not vectorize one built from gathers.

    Returns:
        The counts of `search_thresholds` as int32, and whether each value equals a threshold.
    """
    remaining = list(prevent_fusion(xp.moveaxis(thresholds, -1, 0)))
    counts, is_equal = np.int32(0), np.False_
    while remaining:
        middle = len(remaining) // 2
        is_upper = values >= remaining[middle]
        counts, is_equal = 2 * counts + is_upper.astype(np.int32), is_equal | (values == remaining[middle])
        halves = zip(remaining[middle + 1 :], remaining[:middle], strict=True)
        remaining = [xp.where(is_upper, upper, lower) for upper, lower in halves]
    return counts, is_equal


def search_thresholds(values: Array, thresholds: Array) -> Array:
    """Count the `thresholds` that are at most each of the `values`, as int8.

    The last axis of `thresholds` is ascending and has length 2^k - 1. The others broadcast against `values`.
    """

    def search_linearly() -> Array:
        rows = prevent_fusion(xp.moveaxis(thresholds, -1, 0))
        zeros = xp.zeros(values.shape, np.int8)
        return fori_loop(0, len(rows), lambda index, counts: counts + (values >= rows[index]).astype(np.int8), zeros)

    if is_using_numpy():
        return search_linearly()
    if not is_on_cpu():
        # The barrier prevents XLA from repeating the search in each consumer.
        return lax.optimization_barrier(_search_by_selects(values, thresholds)[0].astype(np.int8))
    # Float32 doubles the SIMD lanes. Rounding is monotone, so only a value that rounds to a threshold is miscounted.
    # Subtracting the median threshold is also monotone, and makes that several times rarer.
    median = prevent_fusion(thresholds[..., thresholds.shape[-1] // 2])
    counts, is_equal = _search_by_selects(
        prevent_fusion((values - median).astype(np.float32)), (thresholds - median[..., None]).astype(np.float32)
    )
    counts = prevent_fusion(xp.where(is_equal, np.int32(-1), counts).astype(np.int8))
    has_equal = count_rows_where(xp.less, counts, np.zeros((1,) * counts.ndim, np.int8)).any()
    return cond(has_equal, search_linearly, lambda: counts)


def get_superset_index(mask: Array) -> Array | slice:
    """Return an index of the true entries of `mask` in NumPy, and of all entries in JAX, where shapes are static."""
    return np.flatnonzero(mask) if is_using_numpy() else slice(None)


def find_true_indices(mask: Array, max_count: int) -> Array:
    """Return the first `max_count` true indices of `mask`. JAX pads with `len(mask)`, which `set_at_index` drops."""
    if is_using_numpy():
        return np.flatnonzero(mask)[:max_count]
    ranks = xp.arange(max_count, dtype=np.int32)
    if is_on_cpu() and len(mask) <= MAX_PAIRWISE_LENGTH:
        return prevent_fusion((count_true_cumulative(mask) <= ranks[:, None]).sum(1, dtype=np.int32))
    output_indices = xp.where(mask, count_true_cumulative(mask) - 1, max_count)
    padding = xp.full(max_count, len(mask), np.int32)
    return padding.at[output_indices].set(xp.arange(len(mask), dtype=np.int32), mode="drop")


def slice_row_windows(rows: Array, starts: Array, length: int) -> Array:
    """Return `rows[i, starts[i] : starts[i] + length]` for each row i."""
    if is_using_numpy():
        return np.take_along_axis(rows, starts[:, None] + np.arange(length), axis=1)
    return prevent_fusion(jax.vmap(lambda row, start: lax.dynamic_slice_in_dim(row, start, length))(rows, starts))
