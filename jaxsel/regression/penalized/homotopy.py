"""The homotopy that solves every lasso problem in the package.

For a symmetric matrix `[[H, c], [c', .]]` the slopes b minimise

    b' H b / 2 - c' b + penalty * sum factors |b|

While the active set and its signs s are constant, `b = H^-1 (c - penalty * factors * s)` is linear in the penalty. The
path from the empty model to any penalty therefore takes one sweep for each column that enters or leaves the active set
(Osborne, Presnell and Turlach, 2000; Efron, Hastie, Johnstone and Tibshirani, 2004).

At penalty t, `offset + t * rate` is an active column's slope, or an inactive column's correlation with the residuals.
One ratio test on those lines serves two representations of the swept matrix. The dense one has a fixed shape, and runs
on either engine. The deferred one needs NumPy, is faster on a large matrix, and can start from a nearby solution.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import get_blas_funcs

from jaxsel._runtime.arrays import Array, is_using_numpy, matmul, xp
from jaxsel._runtime.control_flow import any_in_batch, while_loop
from jaxsel.regression.linear.sweep import SweepState, get_aliasing_tolerance
from jaxsel.regression.penalized.deferred_sweeps import DeferredSweeps

_MAX_ITERATIONS_PER_COLUMN = 20
"""A path rarely has two knots per column. This limit only ends a cycle caused by rounding error at a tie."""

_HUGE = float(np.finfo(np.float32).max)


class QuadraticLasso(NamedTuple):
    """A lasso problem in terms of cross-products.

    Attributes:
        matrix: H bordered by c. H includes any ridge.
        factors: The multiplier of each column's penalty. A column with factor 0 is always fitted, unless aliased.
        is_usable: A mask of the columns that may be fitted.
        tolerance: A column is aliased if its pivot is at most this value.
    """

    matrix: Array
    factors: Array
    is_usable: Array
    tolerance: Array | float


class HomotopySolution(NamedTuple):
    """The solutions at several penalties.

    Attributes:
        slopes: One row for each penalty.
        refit_slopes: The minimiser of the quadratic alone, on each row's active set.
        swept: The matrix, swept on the active set of the least penalty. None if the sweeps were deferred.
    """

    slopes: Array
    refit_slopes: Array
    swept: SweepState | None = None


def _compute_events(offset: Array, rate: Array, signs: Array, bounds: Array, min_rates: Array) -> tuple[Array, Array]:
    """Compute the penalty at which each column would enter or leave, or at most 0, and the direction it moves in.

    `bounds` is 0 for a column that can leave, the factor for one that can enter, and infinite for the others. A column
    that approaches its bound at less than `min_rates` moves parallel to it, apart from rounding error.
    """
    # An active column moves against its sign, and another with its offset. This form needs no branch.
    directions = xp.copysign(1, offset - _HUGE * signs)
    closing_rates = bounds - directions * rate
    return directions * offset / xp.where(closing_rates > min_rates, closing_rates, np.inf), directions


class _Knot(NamedTuple):
    """A point at which a column enters or leaves. The rows of slopes for greater penalties are final."""

    slopes: Array
    refit_slopes: Array
    swept: SweepState
    signs: Array
    penalty: Array
    iteration: Array


def solve_with_dense_sweeps(problem: QuadraticLasso, penalties: Array, tie_tolerance: float = 0.0) -> HomotopySolution:
    """Solve at each of `penalties`. Of events within a relative `tie_tolerance`, the first column's is next."""
    _, factors, is_usable, tolerance = problem
    column_count = len(factors)
    is_penalised = is_usable & (factors > 0)
    min_penalty = penalties.min()

    def should_continue(knot: _Knot) -> Array:
        return (knot.penalty > min_penalty) & (knot.iteration < _MAX_ITERATIONS_PER_COLUMN * (column_count + 1))

    def find_next_knot(knot: _Knot) -> _Knot:
        matrix, is_active = knot.swept
        offset = matrix[-1, :-1]
        rate = matmul(knot.signs * factors, matrix[:-1, :-1])
        is_reached = ((penalties <= knot.penalty) & should_continue(knot))[:, None]
        slopes = xp.where(is_reached, (offset + penalties[:, None] * rate) * is_active, knot.slopes)
        refit_slopes = xp.where(is_reached, offset * is_active, knot.refit_slopes)
        if not column_count:
            return knot._replace(penalty=min_penalty)

        can_toggle = is_penalised & (is_active | (xp.diagonal(matrix)[:-1] > tolerance))
        bounds = xp.where(can_toggle, xp.where(is_active, 0, factors), np.inf)
        events, directions = _compute_events(offset, rate, knot.signs, bounds, tolerance * factors)
        column = (events >= events.max() * (1 - tie_tolerance) if tie_tolerance else events).argmax()
        should_toggle = should_continue(knot) & (events[column] > min_penalty)
        is_toggled = (xp.arange(column_count) == column) & should_toggle
        return _Knot(
            slopes,
            refit_slopes,
            knot.swept.toggle_column(column, should_toggle, tolerance),
            xp.where(is_toggled, xp.where(is_active, 0, directions), knot.signs),
            xp.where(should_toggle, xp.minimum(events[column], knot.penalty), min_penalty),
            knot.iteration + 1,
        )

    unswept = SweepState(problem.matrix, xp.zeros(column_count, bool))
    unpenalised = unswept.toggle_columns(is_usable & ~is_penalised, tolerance)
    zeros = xp.zeros((len(penalties), column_count), factors.dtype)
    start = _Knot(zeros, zeros, unpenalised, zeros[0], xp.full((), np.inf, factors.dtype), xp.int32(0))
    end = while_loop(lambda knot: any_in_batch(should_continue(knot)), find_next_knot, start)
    return HomotopySolution(end.slopes, end.refit_slopes, end.swept)


class _NumpyHomotopy:
    """A mutable active set, initially the unpenalised columns and the support of `start`.

    Its vectors have a last entry for the response, which never enters.
    """

    def __init__(self, problem: QuadraticLasso, start: np.ndarray) -> None:
        matrix, factors, is_usable, tolerance = problem
        is_penalised = is_usable & (factors > 0)
        columns = np.concatenate([(is_usable & ~is_penalised).nonzero()[0], (is_penalised & (start != 0)).nonzero()[0]])
        self._sweeps = DeferredSweeps(matrix, columns, float(tolerance))
        self._tolerance = float(tolerance)
        self._start = np.zeros(len(matrix), matrix.dtype)
        self._start[:-1] = start * is_penalised
        self._signs = np.sign(self._start) * self._sweeps.is_swept
        self._factors = np.full_like(self._start, np.inf)
        np.copyto(self._factors[:-1], factors, where=is_penalised)

    def compute_lines(self) -> np.ndarray:
        """Compute the offsets and the rates of the current active set, as two rows."""
        subgradient = np.where(self._signs, self._factors, 0) * self._signs
        return np.array([self._sweeps.compute_row(-1), self._sweeps.multiply_swept(subgradient)])

    def is_optimal(self, lines: np.ndarray, penalty: float) -> bool:
        """Whether the current active set satisfies the optimality conditions at `penalty`."""
        values = lines[0] + penalty * lines[1]
        limits = penalty * (1 + self._tolerance) * self._factors
        return not np.where(self._signs, self._signs * values < 0, np.abs(values) > limits).any()

    def move_from_start(self, lines: np.ndarray, penalty: float) -> None:
        """Move to the solution at `penalty`, along a perturbed problem that `start` solves at twice that penalty."""
        values = lines[0] + penalty * lines[1]
        limits = penalty * self._factors
        initial_values = np.where(self._signs, self._start, np.minimum(np.maximum(values, -limits), limits))
        change = initial_values - values
        self.follow_path(np.array([values - change, change / penalty]), [penalty])

    def follow_path(self, lines: np.ndarray, penalties: list[float]) -> np.ndarray:
        """Pivot down to the last of the decreasing `penalties`, and return the active part of `lines` at each."""
        signs, factors, is_active = self._signs, self._factors, self._sweeps.is_swept
        offset, rate = lines
        bounds, min_rates = np.where(signs, 0, factors), self._tolerance * factors
        update_lines = get_blas_funcs("ger", dtype=lines.dtype)
        recorded = np.empty((len(penalties), *lines.shape), lines.dtype)
        recorded_masks = np.empty((len(penalties), 1, len(signs)), bool)
        recorded_count = 0
        has_aliased_columns = False
        for _ in range(_MAX_ITERATIONS_PER_COLUMN * len(signs)):
            events, directions = _compute_events(offset, rate, signs, bounds, min_rates)
            next_penalty = events.item(int(events.argmax()))
            while recorded_count < len(penalties) and penalties[recorded_count] >= next_penalty:
                recorded[recorded_count], recorded_masks[recorded_count] = lines, is_active
                recorded_count += 1
            if recorded_count == len(penalties):
                break
            # Duplicate columns tie only up to rounding error. The first of them enters.
            column = int((events >= next_penalty * (1 - self._tolerance)).argmax())
            pivot_row = self._sweeps.toggle_column(column)
            if pivot_row is None:
                bounds[column], has_aliased_columns = np.inf, True
                continue
            row, weight = pivot_row
            is_entering, direction, factor = is_active.item(column), directions.item(column), factors.item(column)
            pivot_values = offset.item(column), rate.item(column) - direction * factor * is_entering
            offset[column], rate[column] = 0, 0 if is_entering else -direction * factor
            update_lines(-weight, row, pivot_values, a=lines.T, overwrite_a=True)
            signs[column], bounds[column] = (direction, 0) if is_entering else (0, factor)
            if has_aliased_columns and not is_entering:
                bounds, has_aliased_columns = np.where(signs, 0, factors), False
        recorded[recorded_count:], recorded_masks[recorded_count:] = lines, is_active
        recorded *= recorded_masks
        return recorded


def _solve_with_deferred_sweeps(
    problem: QuadraticLasso, penalties: np.ndarray, start: np.ndarray | None
) -> HomotopySolution:
    homotopy = _NumpyHomotopy(problem, np.zeros_like(problem.factors) if start is None else start)
    lines = homotopy.compute_lines()
    max_penalty = float(penalties.max())
    if start is not None and not homotopy.is_optimal(lines, max_penalty):
        homotopy.move_from_start(lines, max_penalty)
        lines = homotopy.compute_lines()
        # The perturbed problem can require an aliased column to enter, when the active columns span all the rows.
        if not homotopy.is_optimal(lines, max_penalty):
            return _solve_with_deferred_sweeps(problem, penalties, None)
    order = np.argsort(-penalties)
    offsets, rates = homotopy.follow_path(lines, penalties[order].tolist())[order.argsort(), :, :-1].swapaxes(0, 1)
    return HomotopySolution(offsets + penalties[:, None] * rates, offsets)


def solve_homotopy(problem: QuadraticLasso, penalties: Array, start: Array | None = None) -> HomotopySolution:
    """Solve `problem` exactly at each of the non-negative `penalties`, which may be in any order.

    `start` is an optional guess of the slopes at the greatest penalty, which must then be positive. It only saves time.
    Compiled code ignores it, because sweeping its support costs as much as following the path to it.
    """
    if is_using_numpy():
        return _solve_with_deferred_sweeps(problem, penalties, start)
    return solve_with_dense_sweeps(problem, penalties, get_aliasing_tolerance(problem.matrix))
