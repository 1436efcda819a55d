"""Calibration on factors with many levels, in time and memory that are linear in the rows.

The columns are `[A, Z]`. A holds the indicators of the widest factor, so `A'WA` is diagonal, and Z holds the other
terms, each row as a few (index, value) pairs. The normal equations are solved through the Schur complement

    S = Z'WZ - Z'WA (A'WA)^-1 A'WZ

which has only the width of Z (Frisch and Waugh, 1933).
"""

from functools import partial
from typing import ClassVar, NamedTuple

import equinox as eqx
from jaxtyping import Bool, Float, Int

from jaxsel._runtime.arrays import Array, matmul, segment_sum, xp
from jaxsel._runtime.control_flow import fori_loop, map_sequentially
from jaxsel._runtime.modules import Module
from jaxsel.survey.calibration import Calibration, RowVector, calibrate_replicate_weights, solve_calibration
from jaxsel.survey.designs.sample import Lonely, Sample

_TOLERANCE = 1e-10
"""Sums by level are accumulated in sequence, so their rounding error exceeds that of a dense product."""

_JITTER = 1e-12
"""The relative amount added to the diagonal of S, which a replicate's zero weights can make singular."""


class NormalEquations(NamedTuple):
    """`[A, Z]' W [A, Z]`, with A eliminated.

    Attributes:
        reciprocals: One over each level's total weight, or 0 for a level with none.
        means: The weighted mean of each column of Z within each level.
        schur: S.
    """

    reciprocals: Float[Array, " levels"]
    means: Float[Array, "levels others"]
    schur: Float[Array, "others others"]

    def solve(self, rhs: Float[Array, "width count"]) -> Float[Array, "width count"]:
        """Solve for each column of `rhs`."""
        level_rhs, other_rhs = rhs[: len(self.means)], rhs[len(self.means) :]
        slopes = xp.linalg.solve(self.schur, other_rhs - matmul(self.means.T, level_rhs))
        return xp.concatenate([level_rhs * self.reciprocals[:, None] - matmul(self.means, slopes), slopes])


class SparseTable(Module):
    """Rows with the same number of entries each.

    Attributes:
        indices: Each entry's column. The first entry of a row is its level of A.
        values: Each entry's value; 1 for the first.
        level_count: The number of columns of A.
        width: The number of all columns.
    """

    indices: Int[Array, "entries rows"]
    values: Float[Array, "entries rows"]
    level_count: int = eqx.field(static=True)
    width: int = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, int]:
        """The row count, and the number of entries in each row."""
        return self.indices.shape[1], self.indices.shape[0]

    def multiply(self, coefficients: Array) -> Array:
        """Compute `X @ coefficients`, for a vector or a matrix."""
        indices, values = xp.asarray(self.indices), xp.asarray(self.values)
        values = values if coefficients.ndim == 1 else values[..., None]
        first = coefficients[indices[0]]
        return fori_loop(
            1, len(indices), lambda entry, total: total + values[entry] * coefficients[indices[entry]], first
        )

    def sum_columns(self, weights: Array) -> Array:
        """Compute `weights @ X`."""
        return segment_sum((self.values * weights).ravel(), self.indices.ravel(), self.width)

    def sum_by_group(self, weights: Array, groups: Array, group_count: int) -> Array:
        """Compute `weights @ X` within each group. Rows of group `group_count` are left out."""
        segment_ids = (groups * self.width + self.indices).ravel()
        sums = segment_sum((self.values * weights).ravel(), segment_ids, group_count * self.width)
        return sums.reshape(-1, self.width)

    def factorise(self, weights: Array) -> NormalEquations:
        """Form the normal equations for `weights`."""
        other_count = self.width - self.level_count
        indices, values = xp.asarray(self.indices), xp.asarray(self.values)

        def add_entry(entry: Array, products: Array) -> Array:
            return products + self.sum_by_group(weights * values[entry], indices[entry] - self.level_count, other_count)

        products = xp.zeros((other_count, self.width), weights.dtype)
        products = fori_loop(1, len(indices), add_entry, products) if other_count else products
        cross, gram = products[:, : self.level_count], products[:, self.level_count :]
        sizes = segment_sum(weights, indices[0], self.level_count)
        reciprocals = (sizes != 0) / xp.where(sizes != 0, sizes, 1)
        means = cross.T * reciprocals[:, None]
        diagonal = xp.diagonal(gram)
        schur = gram - matmul(cross, means) + xp.diag(xp.where(diagonal != 0, _JITTER * diagonal, 1))
        return NormalEquations(reciprocals, means, schur)

    def compute_partial_leverages(self, equations: NormalEquations) -> Array:
        """Compute each row's `z' S^-1 z`, for its Z centred within its level."""
        if self.width == self.level_count:
            return xp.zeros_like(self.values[0])
        inverse = xp.linalg.inv(equations.schur)
        shifts = matmul(equations.means, inverse)
        levels, indices, values = self.indices[0], self.indices[1:] - self.level_count, self.values[1:]

        def multiply_entry(entry: tuple[Array, Array]) -> Array:
            index, value = entry
            return value * ((values * inverse[index, indices]).sum(0) - 2 * shifts[levels, index])

        return map_sequentially(multiply_entry, (indices, values)).sum(0) + (shifts * equations.means).sum(1)[levels]


class _ScaledOperator(NamedTuple):
    """The `LinearOperator` of `table` with its columns multiplied by `scales`. A scale of 0 omits a column."""

    table: SparseTable
    scales: Array

    def multiply(self, coefficients: Array) -> Array:
        return self.table.multiply(coefficients * self.scales)

    def sum_columns(self, weights: Array) -> Array:
        return self.table.sum_columns(weights) * self.scales

    def solve(self, weights: Array, ridge: Array, rhs: Array) -> Array:
        reciprocals = (self.scales > 0) / xp.where(self.scales > 0, self.scales, 1)
        return self.table.factorise(weights).solve((rhs * reciprocals)[:, None])[:, 0] * reciprocals


class SparseRows(NamedTuple):
    """A sample's columns and its design."""

    table: SparseTable
    sample: Sample


def _compute_g_weights(
    table: SparseTable, weights: Array, totals: Array, calibration: Calibration
) -> tuple[Array, Array]:
    """Calibrate `weights` to `totals`. Return the g-weights and a convergence flag.

    The total of a level of A with zero weight is redistributed proportionally over the other levels, which preserves
    the population size.
    """
    total_weight = weights.sum()
    squares = table.sum_columns(table.values * xp.abs(weights)) / total_weight
    scales = (squares > 0) / xp.sqrt(xp.where(squares > 0, squares, 1))
    is_level = xp.arange(table.width) < table.level_count
    totals = totals * xp.where(is_level, (totals * is_level).sum() / (totals * is_level * (squares > 0)).sum(), 1)
    equation = weights / total_weight, totals * scales / total_weight, xp.zeros_like(totals), 1.0
    return solve_calibration(calibration, _ScaledOperator(table, scales), *equation, _TOLERANCE)


class SparseWeighting(Module):
    """A sample calibrated on a `SparseTable`, with the `Weighting` interface that replicate methods use.

    Attributes:
        rows: The columns and the design.
        totals: The population total of each column; 0 for an aliased column, whose values are set to 0.
        g_weights: The ratio of each calibrated weight to its design weight.
        is_met: Whether the calibration converged.
        calibration: The calibration method.
        lonely: The rule for a stratum with one sampling unit.
    """

    rows: SparseRows
    totals: Float[Array, " width"]
    g_weights: RowVector
    is_met: Bool[Array, ""]
    calibration: Calibration
    lonely: Lonely = eqx.field(static=True)
    has_margins: ClassVar[bool] = True

    @property
    def weights(self) -> RowVector:
        """The calibrated weights."""
        return self.rows.sample.weights * self.g_weights

    def recalibrate(self, weights: RowVector) -> RowVector:
        """Calibrate other design weights on the same columns. The result is NaN if that fails."""
        solve = partial(_compute_g_weights, self.rows.table, weights, self.totals)
        return calibrate_replicate_weights(self.calibration, weights, solve)


def calibrate_sparse_sample(
    rows: SparseRows, totals: Array, calibration: Calibration, lonely: Lonely
) -> SparseWeighting:
    """Calibrate a sample to `totals`."""
    g_weights, is_met = _compute_g_weights(rows.table, rows.sample.weights, totals, calibration)
    return SparseWeighting(rows, totals, g_weights, xp.asarray(is_met), calibration, lonely)
