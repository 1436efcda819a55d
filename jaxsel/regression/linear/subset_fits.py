"""Batched least squares on subsets of the columns, by modified Gram-Schmidt (Bjorck, 1967).

Each column of `[x, y]` is stored as a vector. Adding column u to a model projects it out of each later vector v,
`v -= u (u'v) / (u'u)`, and the remainder of y is the residual. A column with a negligible remainder is aliased and is
skipped. If slopes are requested, each vector is augmented with its coefficients on the original columns.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel._runtime.arrays import Array, dot, xp
from jaxsel._runtime.control_flow import fori_loop

ALIASING_TOLERANCE = 1e-7
"""A column is aliased if its residual on the earlier columns is below this fraction of its norm, as in R's `lm`."""

Triangle = Float[Array, "width width"]
"""The R factor of `[x, y]`, with columns of unit norm."""


class SubsetFits(NamedTuple):
    """The least-squares fits of a batch of models.

    Attributes:
        residual: `1 - R^2` of each model.
        size: The number of non-aliased columns.
        slopes: The standardised slopes, or broadcastable zeros if they were not requested.
    """

    residual: Float[Array, "..."]
    size: Int[Array, "..."]
    slopes: Float[Array, "... columns"]


def get_aliasing_norm(dtype: np.dtype) -> float:
    """Return `ALIASING_TOLERANCE`, or in float32 the smallest norm that exceeds the rounding error."""
    return max(ALIASING_TOLERANCE, 100 * float(np.finfo(dtype).eps))


def _build_vectors(triangle: Triangle, with_slopes: bool) -> Array:
    width = len(triangle)
    return xp.concatenate([triangle.T, xp.eye(width, (width - 1) * with_slopes, dtype=triangle.dtype)], axis=1)


def project_out(vectors: Array, pivot: Array, width: int, is_requested: Array | bool = True) -> tuple[Array, Array]:
    """Project `pivot` out of `vectors` unless it is aliased. Also return whether the projection was applied."""
    squared_norm = dot(pivot[..., :width], pivot[..., :width])
    is_applied = is_requested & (squared_norm > get_aliasing_norm(pivot.dtype) ** 2)
    multipliers = dot(vectors[..., :width], pivot[..., None, :width]) / xp.where(is_applied, squared_norm, 1)[..., None]
    return vectors - (multipliers * is_applied[..., None])[..., None] * pivot[..., None, :], is_applied


def _extract_fits(response: Array, size: Array, width: int) -> SubsetFits:
    slopes = 0 - response[..., width:] if response.shape[-1] > width else xp.zeros(width - 1, response.dtype)
    return SubsetFits(dot(response[..., :width], response[..., :width]), size, slopes)


def fit_all_subsets(triangle: Triangle, widths: tuple[int, ...], with_slopes: bool) -> SubsetFits:
    """Fit all subsets of terms with `widths` columns. Bit t of a model's index is set if it includes term t."""
    vectors = _build_vectors(triangle, with_slopes)[None]
    sizes = xp.zeros(1, int)
    for term_width in widths:
        added, added_sizes = vectors, sizes
        for _ in range(term_width):
            added, is_applied = project_out(added[:, 1:], added[:, 0], len(triangle))
            added_sizes = added_sizes + is_applied
        vectors = xp.concatenate([vectors[:, term_width:], added])
        sizes = xp.concatenate([sizes, added_sizes])
    return _extract_fits(vectors[:, 0], sizes, len(triangle))


def fit_subsets(
    triangle: Triangle, column_mask: Bool[Array, "... columns"], with_slopes: bool, max_size: int
) -> SubsetFits:
    """Fit the model given by each column mask. No mask may select more than `max_size` columns."""
    order = xp.argsort(~column_mask, axis=-1, stable=True)[..., :max_size]
    is_requested = xp.take_along_axis(column_mask, order, axis=-1)
    with_response = xp.concatenate([order, xp.full((*column_mask.shape[:-1], 1), len(triangle) - 1)], axis=-1)

    def add_column(position: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        vectors, size = carry
        vectors, is_applied = project_out(
            vectors, vectors[..., position, :], len(triangle), is_requested[..., position]
        )
        return vectors, size + is_applied

    start = _build_vectors(triangle, with_slopes)[with_response], xp.zeros(column_mask.shape[:-1], int)
    vectors, size = fori_loop(0, max_size, add_column, start) if max_size else start
    return _extract_fits(vectors[..., -1, :], size, len(triangle))
