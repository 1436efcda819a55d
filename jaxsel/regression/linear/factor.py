"""The QR factorisation of a regression. The cost of every later step is independent of the number of rows.

With the columns of `[x, y]` weighted, centred and scaled, `[x, y] = QR`. A least-squares fit on the triangular factor R
has the same slopes and residual sum of squares as on the original rows (Golub and Van Loan, Matrix Computations).
"""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
import scipy.linalg
from jaxtyping import Bool, Float

from jaxsel._runtime.arrays import Array, get_namespace, matmul
from jaxsel._runtime.modules import Module
from jaxsel.regression.linear.subset_fits import fit_subsets, get_aliasing_norm

_QR_BLOCK_ROWS = 2048


def solve_upper(triangle: Any, rhs: Any) -> Any:
    """Solve `triangle @ solution = rhs` for an upper triangular matrix."""
    if get_namespace(triangle, rhs) is np:
        return scipy.linalg.solve_triangular(triangle, rhs, check_finite=False)
    from jax.scipy.linalg import solve_triangular

    return solve_triangular(triangle, rhs)


class Factor(Module):
    """The QR factor of `[x, y]`, weighted, centred and scaled to unit norm. Build it with `factorise`.

    A batch of factors has a leading axis on every array, as `jax.vmap(factorise)` returns it.

    Attributes:
        triangle: The upper triangular factor R. Its last column is the response.
        centre: The weighted mean of each column; 0 without an intercept.
        scale: The norm of each centred column.
        rows: The number of rows with positive weight.
        total_weight: The sum of the weights.
        intercept: Whether every model has an intercept.
    """

    triangle: Float[Array, "width width"]
    centre: Float[Array, " width"]
    scale: Float[Array, " width"]
    rows: Float[Array, ""]
    total_weight: Float[Array, ""]
    intercept: bool = eqx.field(static=True)

    @property
    def columns(self) -> int:
        """The number of predictor columns, excluding the intercept."""
        return self.triangle.shape[-1] - 1

    @property
    def residual_df(self) -> Float[Array, ""]:
        """The full model's residual degrees of freedom."""
        return self.rows - self.columns - self.intercept

    @property
    def full_variance(self) -> Float[Array, ""]:
        """The residual variance of the full model."""
        return (self.triangle[-1, -1] * self.scale[-1]) ** 2 / get_namespace(self.rows).maximum(self.residual_df, 1)

    @property
    def root(self) -> Float[Array, "columns columns"]:
        """`R^-1`, so that `root @ root.T` is `(X'X)^-1` for the standardised columns."""
        identity = get_namespace(self.triangle).eye(self.columns, dtype=self.triangle.dtype)
        return solve_upper(self.triangle[:-1, :-1], identity)

    @property
    def slopes(self) -> Float[Array, " columns"]:
        """The full model's standardised slopes."""
        return solve_upper(self.triangle[:-1, :-1], self.triangle[:-1, -1])

    def coefficients(self, slopes: Float[Array, "... columns"]) -> Float[Array, "... coefficients"]:
        """Convert standardised slopes to coefficients in the units of the data.

        Args:
            slopes: The standardised slopes of one model or of a batch of models.

        Returns:
            The coefficients, with the intercept first if there is one.
        """
        slopes = slopes * (self.scale[-1] / self.scale[:-1])
        if not self.intercept:
            return slopes
        intercept = self.centre[-1] - (slopes * self.centre[:-1]).sum(-1, keepdims=True)
        return get_namespace(slopes).concatenate([intercept, slopes], axis=-1)


def _compute_r_factor(matrix: Array) -> Array:
    """Return the R factor of the QR factorisation of `matrix`, or of each matrix of a batch."""
    if not isinstance(matrix, np.ndarray) or matrix.ndim > 2:
        return get_namespace(matrix).linalg.qr(matrix, mode="r")
    # LAPACK's recursive `geqrt` is up to three times as fast as the routine that NumPy calls.
    geqrt = scipy.linalg.get_lapack_funcs("geqrt", dtype=matrix.dtype)
    return np.triu(geqrt(min(32, *matrix.shape), matrix)[0][: matrix.shape[1]])


def _reduce_rows(matrix: Array) -> Array:
    """Return a shorter matrix with the same R factor, by stacking the R factors of cache-sized row blocks."""
    array_module = get_namespace(matrix)
    block_height = max(_QR_BLOCK_ROWS, 4 * matrix.shape[-1])
    while matrix.shape[-2] > 2 * block_height:
        if matrix.ndim > 2:
            return array_module.stack(list(map(_reduce_rows, matrix)))
        blocked_row_count = len(matrix) // block_height * block_height
        blocks = matrix[:blocked_row_count].reshape(-1, block_height, matrix.shape[1])
        upper = (
            list(map(_compute_r_factor, blocks))
            if array_module is np
            else [array_module.concatenate(_compute_r_factor(blocks))]
        )
        matrix = array_module.concatenate([*upper, matrix[blocked_row_count:]])
    return matrix


def factorise(
    x: Float[Any, "rows columns"],
    y: Float[Any, " rows"],
    weights: Float[Any, " rows"] | None = None,
    *,
    intercept: bool = True,
) -> Factor:
    """Compute the QR factor of a regression. NumPy input is factored on the host.

    Args:
        x: The predictors, without a column of ones.
        y: The response.
        weights: Row weights, inversely proportional to the error variance. Rows of weight 0 are ignored.
        intercept: Whether every model has an intercept.

    Returns:
        The factor, in the dtype of the input.
    """
    return factorise_table(get_namespace(x, y, weights).column_stack([x, y]), weights, intercept)


def _centre_and_weight(table: Array, weights: Array | None, intercept: bool) -> tuple[Array, Array, Array, Array]:
    """Return `table` centred and weighted, its column means, the row count and the total weight."""
    array_module = get_namespace(table, weights)
    table = table.astype(array_module.result_type(table, np.float32), copy=False)
    row_weights = array_module.asarray(
        array_module.ones(table.shape[:-1]) if weights is None else weights, dtype=table.dtype
    )
    total_weight = array_module.asarray(row_weights.sum(-1))
    centre = array_module.zeros((*table.shape[:-2], table.shape[-1]), table.dtype)
    # The second pass removes the rounding error of the first, which matters when the mean is much larger than the
    # standard deviation.
    for _ in range(2 * intercept):
        shift = matmul(row_weights[..., None, :], table) / total_weight[..., None, None]
        table -= shift
        centre += shift[..., 0, :]
    if weights is not None:
        table *= array_module.sqrt(row_weights)[..., None]
    return table, centre, array_module.asarray((row_weights > 0).sum(-1), table.dtype), total_weight


def factorise_table(table: Array, weights: Array | None, intercept: bool) -> Factor:
    """Factor the rows x columns `table` `[x, y]`, or a batch of tables with their weights. NumPy overwrites `table`."""
    array_module = get_namespace(table, weights)
    table, centre, row_count, total_weight = _centre_and_weight(table, weights, intercept)
    triangle = _compute_r_factor(_reduce_rows(table))
    if missing_row_count := triangle.shape[-1] - triangle.shape[-2]:
        triangle = array_module.pad(triangle, [*[(0, 0)] * (triangle.ndim - 2), (0, missing_row_count), (0, 0)])
    max_abs = array_module.abs(triangle).max(-2, keepdims=True)
    # Dividing by the largest entry first prevents overflow in the squares.
    relative = triangle / array_module.where(max_abs > 0, max_abs, 1)
    norms = max_abs * array_module.linalg.norm(relative, axis=-2, keepdims=True)
    scale = array_module.where(norms > 0, norms, 1)
    # A positive diagonal makes the factor, and hence seeded draws, independent of the row order.
    signs = array_module.where(array_module.linalg.diagonal(triangle) < 0, -1, 1).astype(table.dtype)
    return Factor(signs[..., None] * triangle / scale, centre, scale[..., 0, :], row_count, total_weight, intercept)


def stack_factors(factors: Sequence[Factor]) -> Factor:
    """Return the batch of `factors`, which have the same columns."""
    stack = get_namespace(factors[0].triangle).asarray
    batch: Factor = jax.tree.map(lambda *leaves: stack(leaves), *factors)
    return batch


def replace_response(
    factor: Factor,
    effects: Float[Array, "problems columns"],
    residual_norms: Float[Array, " problems"],
    means: Float[Array, " problems"] | None = None,
) -> Factor:
    """Return a batch of factors with the design of `factor` and other responses.

    Args:
        factor: The factor of the design.
        effects: `Q'y` of each response, in the units of `factor.triangle[:, -1]`.
        residual_norms: The norm of each response's residual from the full model, in the same units.
        means: The mean of each response; by default that of the response of `factor`.
    """
    array_module = get_namespace(factor.triangle, effects, residual_norms)
    responses = array_module.column_stack([effects, residual_norms])
    norms = array_module.linalg.norm(responses, axis=1, keepdims=True)
    norms = array_module.where(norms > 0, norms, 1)
    is_response = np.arange(factor.columns + 1) == factor.columns
    means = array_module.broadcast_to(factor.centre[-1] if means is None else means, len(effects))
    return Factor(
        array_module.where(is_response, (responses / norms)[..., None], factor.triangle),
        array_module.where(is_response, means[:, None], factor.centre),
        array_module.where(is_response, norms, 1) * factor.scale,
        array_module.broadcast_to(factor.rows, len(effects)),
        array_module.broadcast_to(factor.total_weight, len(effects)),
        factor.intercept,
    )


def factorise_responses(
    x: Float[Any, "rows columns"],
    responses: Float[Any, "problems rows"],
    weights: Float[Any, " rows"] | None = None,
    *,
    intercept: bool = True,
) -> Factor:
    """Return the batch of `factorise(x, y, weights)` for each row y of `responses`, from one factorisation of `x`."""
    array_module = get_namespace(x, responses, weights)
    column_count = x.shape[1]
    table, centre, row_count, total_weight = _centre_and_weight(
        array_module.column_stack([x, responses.T]), weights, intercept
    )
    table = array_module.pad(table, ((0, column_count), (0, 0))) if len(table) < column_count else table
    basis, upper = array_module.linalg.qr(table[:, :column_count])
    basis *= array_module.where(upper.diagonal() < 0, -1, 1).astype(table.dtype)
    effects = matmul(table.T, basis)
    residuals = table[:, column_count:].T - matmul(effects[column_count:], basis.T)
    triangle = array_module.pad(array_module.triu(effects[:column_count].T), (0, 1))
    norms = array_module.linalg.norm(triangle, axis=0)
    scale = array_module.where(norms > 0, norms, 1)
    design = Factor(triangle / scale, centre[: column_count + 1], scale, row_count, total_weight, intercept)
    residual_norms = array_module.linalg.norm(residuals, axis=1)
    return replace_response(design, effects[column_count:], residual_norms, centre[column_count:])


def select_columns(factor: Factor, columns: np.ndarray) -> Factor:
    """Return the factor of the regression on the column indices `columns`, in that order."""
    indices = np.append(columns, -1)
    triangle = _compute_r_factor(factor.triangle[:, indices])
    return Factor(
        triangle, factor.centre[indices], factor.scale[indices], factor.rows, factor.total_weight, factor.intercept
    )


def fit_standardised(factor: Factor, column_mask: np.ndarray) -> tuple[Array, Array]:
    """Return the standardised slopes (0 outside `column_mask`) and `1 - R^2`."""
    array_module = get_namespace(factor.triangle)
    subset_factor = select_columns(factor, np.flatnonzero(column_mask))
    slopes = array_module.append(subset_factor.slopes, array_module.zeros(1, factor.triangle.dtype))
    return slopes[np.where(column_mask, np.cumsum(column_mask) - 1, -1)], subset_factor.triangle[-1, -1] ** 2


def least_squares(
    factor: Factor, kept: Bool[Array, " columns"] | None = None, *, with_zeros: bool = False
) -> tuple[Float[Array, " coefficients"], Float[Array, ""]]:
    """Fit the response on a subset of the columns.

    Args:
        factor: The result of `factorise`.
        kept: A mask of the columns to fit; by default all. It may be traced.
        with_zeros: Whether to return 0 for each excluded column instead of omitting it. Always True if `kept` is
            traced, because a shape cannot depend on traced values.

    Returns:
        The coefficients, with the intercept first, and the residual sum of squares.
    """
    kept = np.ones(factor.columns, bool) if kept is None else kept
    if isinstance(kept, jax.core.Tracer):
        residual, _, slopes = fit_subsets(factor.triangle, kept, with_slopes=True, max_size=factor.columns)
        return factor.coefficients(slopes), residual * factor.scale[-1] ** 2
    slopes, residual = fit_standardised(factor, np.asarray(kept))
    returned_mask = np.append(np.ones(int(factor.intercept), bool), np.asarray(kept) | with_zeros)
    return factor.coefficients(slopes)[returned_mask], residual * factor.scale[-1] ** 2


def has_full_rank(factor: Factor) -> bool:
    """Return whether the predictor columns are linearly independent."""
    diagonal = np.asarray(factor.triangle).diagonal()[:-1]
    return bool((np.abs(diagonal) > get_aliasing_norm(diagonal.dtype)).all())


def find_independent_columns(factor: Factor, order: np.ndarray) -> np.ndarray:
    """Return a mask of the columns in `order` that are linearly independent of the preceding ones."""
    is_independent = np.zeros(factor.columns, bool)
    if has_full_rank(factor):
        is_independent[order] = True
        return is_independent
    min_norm = get_aliasing_norm(factor.triangle.dtype)
    remainders = np.asarray(factor.triangle)[: int(factor.rows), order]
    while (is_remaining := np.linalg.norm(remainders, axis=0) > min_norm).any():
        upper = _compute_r_factor(remainders[:, is_remaining])
        order = order[is_remaining]
        independent_count = int(np.append(np.abs(upper.diagonal()) > min_norm, False).argmin())
        is_independent[order[:independent_count]] = True
        remainders, order = upper[independent_count:, independent_count + 1 :], order[independent_count + 1 :]
    return is_independent


def drop_aliased_columns(factor: Factor) -> Factor:
    """Return the factor without columns that depend linearly on earlier ones. The fitted values are unchanged."""
    if has_full_rank(factor):
        return factor
    return select_columns(factor, np.flatnonzero(find_independent_columns(factor, np.arange(factor.columns))))
