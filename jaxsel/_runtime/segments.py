"""Sums and products over segments of a table's rows, such as clusters, domains or folds.

XLA fuses the weighting with the sum. NumPy would allocate a weighted copy of the table, so it uses BLAS for both.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from jaxsel._runtime.array_ops import prevent_fusion
from jaxsel._runtime.arrays import Array, dot, is_using_numpy, matmul, segment_sum, xp
from jaxsel._runtime.control_flow import map_sequentially, vmap

_BLOCK_ELEMENTS = 2**17
"""The size of a block of rows that fits the CPU's cache."""

_MIN_MEAN_RUN_LENGTH = 100


def compute_gram(table: Array, weights: Array, is_signed: bool = True) -> Array:
    """Return `table.T @ diag(weights) @ table`. `is_signed=False` is faster, and requires non-negative `weights`."""
    if not is_using_numpy():
        # The CPU multiplies 1.5 times as fast with the rows along the last axis.
        columns = prevent_fusion(table.T * (weights if is_signed else xp.sqrt(weights)))
        return matmul(columns, table if is_signed else columns.T)
    is_signed = is_signed and bool((weights < 0).any())
    block_size = max(_BLOCK_ELEMENTS // table.shape[1], 512)
    gram = np.zeros((table.shape[1],) * 2, table.dtype)
    for start in range(0, len(table), block_size):
        block = slice(start, start + block_size)
        # BLAS computes only one triangle of `rows.T @ rows`.
        rows = table[block] * (weights[block] if is_signed else np.sqrt(weights[block]))[:, None]
        gram += rows.T @ (table[block] if is_signed else rows)
    return gram


def _find_segment_slices(segment_ids: np.ndarray, segment_count: int) -> Iterator[slice] | None:
    """Return each segment's slice, or None if `segment_ids` is unsorted or the segments are too short to loop over."""
    if segment_count * _MIN_MEAN_RUN_LENGTH > len(segment_ids) or (segment_ids[1:] < segment_ids[:-1]).any():
        return None
    return (slice(*bounds) for bounds in pairwise(np.searchsorted(segment_ids, np.arange(segment_count + 1))))


def compute_weighted_sums(table: Array, weights: Array, segment_ids: Array | None, segment_count: int) -> Array:
    """Sum the weighted rows by segment. Rows with id `segment_count` are dropped. `segment_ids=None` is one segment."""
    if segment_ids is None:
        return matmul(weights, table)[None]
    if not is_using_numpy() or table.shape[1] == 1:
        return segment_sum(table * weights[:, None], segment_ids, segment_count)
    if slices := _find_segment_slices(segment_ids, segment_count):
        return np.array([weights[rows] @ table[rows] for rows in slices])
    from scipy.sparse import csc_array

    weight_matrix = csc_array((weights, segment_ids, np.arange(len(table) + 1)), (segment_count + 1, len(table)))
    return (weight_matrix @ table)[:segment_count]


def compute_segment_dots(table: Array, vectors: Array, segment_ids: Array) -> Array:
    """Return `table[i] @ vectors[segment_ids[i]]` for each row i."""
    if is_using_numpy() and (slices := _find_segment_slices(segment_ids, len(vectors))):
        return np.concatenate([table[rows] @ vector for rows, vector in zip(slices, vectors, strict=True)])
    return dot(table, vectors[segment_ids])


def _split_round_robin(array: Array, segment_count: int) -> Array:
    """Stack `array[s::segment_count]` for each s, zero-padded. All segments' products then cost as much as one."""
    padded = xp.pad(array, [(0, -len(array) % segment_count)] + [(0, 0)] * (array.ndim - 1))
    return padded.reshape(-1, segment_count, *array.shape[1:]).swapaxes(0, 1)


def compute_segment_grams(table: Array, weights: Array, segment_ids: Array | None, segment_count: int) -> Array:
    """Return each segment's `compute_gram`, for non-negative `weights`. `segment_ids=None` assigns rows round-robin."""
    if segment_ids is None:
        split = partial(_split_round_robin, segment_count=segment_count)
        return vmap(partial(compute_gram, is_signed=False))(split(table), split(weights))
    if is_using_numpy():
        masks = (segment_ids == segment for segment in range(segment_count))
        return np.array([compute_gram(table[mask], weights[mask]) for mask in masks])
    return map_sequentially(
        lambda segment: compute_gram(table, weights * (segment_ids == segment), False), xp.arange(segment_count)
    )


def compute_segment_products(table: Array, matrices: Array, segment_ids: Array | None) -> Array:
    """Multiply each row by its segment's square matrix. `segment_ids=None` assigns rows round-robin."""
    if segment_ids is None:
        products = matmul(_split_round_robin(table, len(matrices)), matrices)
        return products.swapaxes(0, 1).reshape(-1, table.shape[1])[: len(table)]
    if not is_using_numpy():
        return matmul(table, matrices)[segment_ids, xp.arange(len(table))]
    products = np.empty_like(table)
    for segment, matrix in enumerate(matrices):
        products[segment_ids == segment] = table[segment_ids == segment] @ matrix
    return products
