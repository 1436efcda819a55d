"""The sweep operator (Goodnight, 1979), which adds a column to a least-squares fit or removes one.

It operates on the correlation matrix M of `[x, y]`. After a set S of columns is swept, M contains the negated inverse
of the block for S, the slopes of every other column on S, and the residual cross-products of the other columns.
Sweeping column k is

    M[i, j] -= M[i, k] M[k, j] / M[k, k];    M[k, j] = +-M[k, j] / M[k, k];    M[k, k] = -1 / M[k, k]

with the plus sign when k enters.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.linalg import blas

from jaxsel._runtime.array_ops import prevent_fusion
from jaxsel._runtime.arrays import Array, get_namespace, is_using_numpy, matmul, xp
from jaxsel._runtime.control_flow import any_in_batch, while_loop
from jaxsel._runtime.modules import Module
from jaxsel.regression.criteria import ByModel, Fit, Scalar
from jaxsel.regression.linear.factor import Factor

SweepMatrix = Float[Array, "width width"]
"""One row and one column for each column of `[x, y]`."""
ColumnMask = Bool[Array, " columns"]


def get_aliasing_tolerance(matrix: Array) -> float:
    """Return the fraction of a column's variance below which its residual on the swept columns counts as zero."""
    return float(np.finfo(matrix.dtype).eps) ** (2 / 3)


def eliminate_pivot(matrix: Array, row: Array, ratios: Array) -> Array:
    """Apply the rank-one update that eliminates a pivot, given its `row` and `ratios = row / pivot`."""
    return matrix - row[:, None] * ratios


def _clear_and_eliminate_pivot(
    matrix: SweepMatrix, is_pivot: Bool[Array, " width"], row: Array, ratios: Array
) -> SweepMatrix:
    """Set the pivot's row and column to 0, then apply `eliminate_pivot`."""
    if not is_using_numpy():
        non_pivot_mask, row, ratios = prevent_fusion(xp.stack([1 - is_pivot.astype(row.dtype), row, ratios]))
        return eliminate_pivot(matrix * non_pivot_mask[:, None] * non_pivot_mask, row, ratios)
    # XLA fuses the update above into one pass over the matrix. NumPy would make four passes; BLAS `ger` makes one.
    cleared = matrix.copy()
    cleared[is_pivot] = cleared[:, is_pivot] = 0
    return blas.get_blas_funcs("ger", dtype=matrix.dtype)(-1, ratios, row, a=cleared.T, overwrite_a=True).T


def sweep_column(
    matrix: SweepMatrix, column: Int[Array, ""], is_entering: Array | bool, is_active: Array | bool
) -> SweepMatrix:
    """Sweep `column` in or out. The matrix is unchanged unless `is_active`."""
    row = xp.where(is_active, matrix[column], 0)
    is_pivot = (xp.arange(len(matrix)) == column) & is_active
    reciprocal = 1 / xp.where(is_active, row[column], 1)
    # With this entry, the rank-one update also fills in the cleared pivot row and column.
    row = xp.where(is_pivot, xp.where(is_entering, -1, 1).astype(row.dtype), row)
    return _clear_and_eliminate_pivot(matrix, is_pivot, row, row * reciprocal)


class SweepState(NamedTuple):
    """A least-squares fit on standardised columns, stored as a swept matrix.

    Attributes:
        matrix: The swept correlation matrix of `[x, y]`. Its last entry is `1 - R^2`.
        columns: A mask of the columns in the fit.
    """

    matrix: SweepMatrix
    columns: ColumnMask

    @property
    def slopes(self) -> Float[Array, " columns"]:
        """The standardised slopes; 0 for an excluded column."""
        return xp.where(self.columns, self.matrix[-1, :-1], 0)

    @property
    def inverse(self) -> Float[Array, "columns columns"]:
        """`(X'X)^-1` for the standardised columns in the fit, and 0 elsewhere."""
        return xp.where(self.columns[:, None] & self.columns, -self.matrix[:-1, :-1], 0)

    def toggle_column(self, column: Int[Array, ""], is_active: Array | bool, tolerance: Array | float) -> "SweepState":
        """If `is_active`, remove `column` from the fit, or add it unless it is aliased."""
        is_entering = ~self.columns[column]
        is_active &= ~is_entering | (self.matrix[column, column] > tolerance)
        is_toggled = (xp.arange(len(self.columns)) == column) & is_active
        return SweepState(sweep_column(self.matrix, column, is_entering, is_active), self.columns ^ is_toggled)

    def toggle_columns(self, columns: ColumnMask, tolerance: Array | float) -> "SweepState":
        """Toggle each column in the mask `columns`: removals first, then additions, each in index order."""
        if not len(columns):
            return self
        return (_toggle_columns if is_using_numpy() else _toggle_columns_differentiably)(self, columns, tolerance)


def _toggle_columns(start: SweepState, columns: ColumnMask, tolerance: Array | float) -> SweepState:
    def toggle_next(carry: tuple[SweepState, Array]) -> tuple[SweepState, Array]:
        swept, pending = carry
        column = (pending.astype(xp.int8) + (pending & start.columns)).argmax()
        return swept.toggle_column(column, pending.any(), tolerance), pending & (xp.arange(len(pending)) != column)

    # Besides skipping aliased columns, this makes the mask batched under `vmap`, which lets XLA sweep in place.
    columns = columns & ((columns & start.columns).any() | (xp.diagonal(start.matrix)[:-1] > tolerance))
    return while_loop(lambda carry: any_in_batch(carry[1].any()), toggle_next, (start, columns))[0]


_toggle_columns_differentiably = jax.custom_jvp(_toggle_columns)


@_toggle_columns_differentiably.defjvp
def _differentiate_sweeps(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[SweepState, SweepState]:
    """Compute the JVP in closed form, because a `while_loop` has no reverse-mode derivative.

    A perturbation D of the initial matrix perturbs the final matrix M by `B D B'`. Column j of B is that of -M if j
    entered, that of M if j left, and otherwise that of the identity.
    """
    start, end = primals[0], _toggle_columns_differentiably(*primals)
    signs = xp.pad(start.columns.astype(end.matrix.dtype) - end.columns, (0, 1))
    transform = end.matrix * signs + xp.diag(1 - abs(signs))
    tangent = matmul(matmul(transform, tangents[0].matrix), transform.T)
    return end, SweepState(tangent, np.zeros(end.columns.shape, jax.dtypes.float0))


class Correlations(Module):
    """The sufficient statistics for a greedy search. Build them with `Correlations.of(factor)`.

    Attributes:
        matrix: The correlation matrix of `[x, y]`. A constant column has a row of zeros.
        rows: The number of rows.
        total_squares: The sum of squares of the response, about its mean if there is an intercept.
        slope_units: The factors that convert standardised slopes to the units of the data.
        tolerance: A column is aliased if its residual variance is below this fraction of its variance.
        least_residual: The lower limit applied to `1 - R^2`. Smaller values are rounding error and compare equal.
        intercept: Whether every model has an intercept.
    """

    matrix: SweepMatrix
    rows: Scalar
    total_squares: Scalar
    slope_units: Float[Array, " columns"]
    tolerance: Scalar
    least_residual: Scalar
    intercept: bool = eqx.field(static=True)

    @classmethod
    def of(cls, factor: Factor) -> "Correlations":
        """Compute the correlations from a QR factor.

        Args:
            factor: The result of `factorise`.

        Returns:
            The correlations, in the dtype of `factor`.
        """
        array_module = get_namespace(factor.triangle)
        matrix = matmul(factor.triangle.T, factor.triangle)
        tolerance = array_module.asarray(get_aliasing_tolerance(matrix), matrix.dtype)
        units = factor.scale[-1] / factor.scale[:-1]
        total_squares = array_module.asarray(factor.scale[-1] ** 2)
        return cls(matrix, factor.rows, total_squares, units, tolerance, tolerance / 100, factor.intercept)

    def fitted(self, columns: ColumnMask | bool, ridge: Array | float = 0.0) -> SweepState:
        """Fit the response on a subset of the columns, skipping aliased ones.

        Args:
            columns: A column mask, or True for all columns.
            ridge: The penalty on squared standardised slopes: a scalar, or one value per column.

        Returns:
            The fit, with attributes `matrix`, `columns`, `slopes` and `inverse`.
        """
        empty_mask = xp.zeros(len(self.matrix) - 1, bool)
        penalties = xp.append(xp.broadcast_to(ridge, empty_mask.shape), 0).astype(self.matrix.dtype)
        is_usable = columns & (xp.diagonal(self.matrix)[:-1] > 0)
        return SweepState(self.matrix + xp.diag(penalties), empty_mask).toggle_columns(is_usable, self.tolerance)

    def fit(self, residual: ByModel, size: Array, slopes: Float[Array, "... columns"], full_variance: Scalar) -> Fit:
        """Build the input of a criterion for one model or a batch of models.

        Args:
            residual: `1 - R^2` of each model.
            size: The number of columns of each model.
            slopes: The standardised slopes of each model.
            full_variance: The residual variance of the full model.

        Returns:
            The statistics that a criterion reads.
        """
        rss = xp.maximum(residual, self.least_residual) * self.total_squares
        rank = (size + self.intercept).astype(rss.dtype)
        null_variance = self.total_squares / (self.rows - self.intercept)
        return Fit(self.rows, rss, rank, slopes, self.slope_units, null_variance, full_variance)

    def residual_variance(self, swept: SweepState) -> Scalar:
        """Estimate the error variance.

        Args:
            swept: A fit computed from these correlations.

        Returns:
            The RSS divided by the residual degrees of freedom.
        """
        residual = xp.maximum(swept.matrix[-1, -1], self.least_residual) * self.total_squares
        return residual / xp.maximum(self.rows - self.intercept - swept.columns.sum(), 1).astype(residual.dtype)
