"""A lasso path over many columns, solved on small working sets.

Each round fits a segment of the penalties on the active columns and those most likely to enter. One matrix product then
checks the optimality conditions of all the other columns at all those penalties. The round keeps the penalties before
the first violation, and the gradients rank the columns for the next round. The ranking generalises the sequential
strong rule (Tibshirani and others, 2012), and the check makes the result independent of it.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxsel._runtime.array_ops import get_superset_index
from jaxsel._runtime.arrays import Array, is_using_numpy, matmul, set_at_index, xp
from jaxsel._runtime.control_flow import while_loop
from jaxsel.regression.linear.sweep import get_aliasing_tolerance
from jaxsel.regression.penalized.working_set import Response, WorkingSet, fit_penalties

_SEGMENT_LENGTH = 20
_MIN_SPARE_COLUMNS = 64
_SPARE_COLUMNS_PER_ACTIVE = 0.75
_TREND_WEIGHT = 1.5
_MAX_ROUNDS_PER_PENALTY = 50


class Predictors(NamedTuple):
    """A design matrix in its original units, and the values that standardise it.

    Attributes:
        x: The rows x columns matrix, without the intercept.
        centre: Each column's weighted mean, or 0 without an intercept.
        inverse_scale: The reciprocal of each column's weighted standard deviation; 0 if it may not be fitted.
        factors: The multiplier of each column's penalty, which is finite.
        weights: The row weights, which sum to 1.
        intercept: Whether the model has an intercept.
    """

    x: Array
    centre: Array
    inverse_scale: Array
    factors: Array
    weights: Array
    intercept: bool

    def build_working_set(self, indices: Array) -> WorkingSet:
        """Standardise the columns at `indices`, and prepend the intercept."""
        inverse_scale = self.inverse_scale[indices]
        design = self.x.T[indices]
        design -= self.centre[indices, None]
        design *= inverse_scale[:, None]
        design = xp.concatenate([xp.ones((1, len(self.x)), design.dtype), design])
        design *= (self.weights > 0).astype(design.dtype)
        factors = xp.concatenate([xp.zeros(1, design.dtype), self.factors[indices]])
        return WorkingSet(design, factors, xp.append(self.intercept, inverse_scale > 0))

    def compute_entry_penalties(self, scores: Array) -> Array:
        """Compute the size of each penalised column's gradient over its factor, for each row of `scores`."""
        if self.intercept:
            # Centring the scores has the effect of centring the columns.
            scores = scores - scores.sum(-1, keepdims=True) * self.weights
        products = matmul(scores, self.x)
        products *= self.inverse_scale / xp.where(self.factors > 0, self.factors, np.inf)
        return abs(products)

    def store_coefficients(self, table: Array, rows: Array, indices: Array, coefficients: Array) -> Array:
        """Write a working set's `coefficients` to `rows` of `table`, in the original units, intercept first."""
        slopes = coefficients[:, 1:] * self.inverse_scale[indices]
        intercepts = coefficients[:, 0] - matmul(slopes, self.centre[indices])
        index = rows[:, None], xp.append(0, indices + 1)
        return set_at_index(table, index, xp.column_stack([intercepts, slopes]), in_place=True)


class PathTables(NamedTuple):
    """The fits along a path, with one row for each penalty. Only the first `count` rows are meaningful."""

    coefficients: Array
    refit_coefficients: Array | None
    deviances: Array
    count: Array  # type: ignore[assignment]


class PathStart(NamedTuple):
    """The point from which a round starts.

    Attributes:
        intercept: The standardised intercept.
        slopes: The standardised slopes of all columns.
        priorities: The order in which columns join the working set. It is infinite for those that must.
    """

    intercept: Array
    slopes: Array
    priorities: Array


def get_capacity(max_size: int) -> int:
    """Return the number of columns in a compiled program's working set."""
    return max_size + max(max_size // 2, _MIN_SPARE_COLUMNS)


def find_top_indices(priorities: Array, count: int) -> Array:
    """Return the indices of the `count` greatest `priorities`, in increasing order of index."""
    if count >= len(priorities):
        return xp.arange(len(priorities))
    if is_using_numpy():
        return np.sort(np.argpartition(-priorities, count)[:count])
    return xp.sort(jax.lax.top_k(priorities, count)[1])


def _count_leading(mask: Array) -> Array:
    return mask.cumprod().sum(dtype=np.int32)


def _check_segment(entry_penalties: Array, segment: Array, indices: Array) -> tuple[Array, Array]:
    """Count the leading penalties at which no column outside `indices` should enter, and rank all columns.

    A column's priority estimates the penalty at which it enters, after those leading penalties.
    """
    tolerance = get_aliasing_tolerance(segment)
    is_outside = set_at_index(xp.ones(entry_penalties.shape[1], bool), indices, False, in_place=True)
    is_violator = (entry_penalties > (1 + tolerance) * segment[:, None]) & is_outside
    optimal_count = _count_leading(~is_violator.any(1))
    row = xp.minimum(optimal_count, len(segment) - 1)

    is_later = xp.arange(len(segment)) >= row
    later_rows = get_superset_index(is_later)
    thresholds = xp.where(is_later, (1 - tolerance) * segment, np.inf)[later_rows, None]
    observed = (entry_penalties[later_rows] * (entry_penalties[later_rows] > thresholds)).max(0)
    earlier = -1 - len(segment) // 4
    trend = entry_penalties[-1] - entry_penalties[earlier] * (segment[-1] / segment[earlier])
    priorities = xp.maximum(observed, entry_penalties[-1] + _TREND_WEIGHT * trend)
    # A column on its bound is active, or is a duplicate of an active one and would only displace useful columns.
    priorities *= abs(entry_penalties[row] - segment[row]) > tolerance * segment[row]
    # Ranking the violators of the first failed penalty above all others guarantees progress at that penalty.
    return optimal_count, priorities + is_violator[row] * priorities.max()


def solve_path(
    predictors: Predictors, response: Response, penalties: Array, start: PathStart, max_size: int, relax: bool
) -> PathTables:
    """Fit the decreasing `penalties`, and stop before the first model with more than `max_size` columns."""
    penalty_count, column_count = len(penalties), len(start.slopes)
    capacity = get_capacity(max_size)
    # NumPy sizes each working set by its active columns, so it can screen below the capacity.
    is_screened = column_count > (min(capacity, get_capacity(len(response.y))) if is_using_numpy() else capacity)
    segment_length = min(_SEGMENT_LENGTH, penalty_count) if is_screened else penalty_count
    size_limit = xp.maximum(max_size, (start.slopes != 0).sum())

    def select_columns(priorities: Array) -> Array:
        if not (is_screened and is_using_numpy()):
            return find_top_indices(priorities, capacity)
        required_count = np.count_nonzero(priorities == np.inf)
        spare_count = _MIN_SPARE_COLUMNS + int(_SPARE_COLUMNS_PER_ACTIVE * required_count)
        return find_top_indices(priorities, int(required_count) + spare_count)

    def run_round(state: tuple[PathTables, PathStart, Array]) -> tuple[PathTables, PathStart, Array]:
        tables, start, remaining_rounds = state
        rows = tables.count + xp.arange(segment_length)
        segment = penalties[xp.minimum(rows, penalty_count - 1)]
        indices = select_columns(start.priorities)
        columns = predictors.build_working_set(indices)
        initial = xp.append(start.intercept, start.slopes[indices])
        coefficients, refits = fit_penalties(columns, response, segment, initial, relax)
        fitted = matmul(coefficients, columns.design)
        sizes = (coefficients[:, 1:] != 0).sum(1)

        optimal_count = xp.int32(segment_length)
        if is_screened:
            entry_penalties = predictors.compute_entry_penalties(response.compute_scores(fitted))
            optimal_count, priorities = _check_segment(entry_penalties, segment, indices)
            row = xp.minimum(optimal_count, segment_length - 1)
            slopes = set_at_index(xp.zeros_like(start.slopes), indices, coefficients[row, 1:], in_place=True)
            is_required = (slopes != 0) | (predictors.factors == 0)
            start = PathStart(coefficients[row, 0], slopes, xp.where(is_required, np.inf, priorities))
            remaining_rounds = xp.where(sizes[row] < capacity, remaining_rounds - 1, 0)

        accepted_count = xp.minimum(optimal_count, _count_leading(sizes <= size_limit))
        is_accepted = (xp.arange(segment_length) < accepted_count)[:, None]
        tables = PathTables(
            predictors.store_coefficients(tables.coefficients, rows, indices, coefficients * is_accepted),
            refits
            if refits is None
            else predictors.store_coefficients(tables.refit_coefficients, rows, indices, refits * is_accepted),
            set_at_index(tables.deviances, rows, response.compute_deviance(fitted), in_place=True),
            tables.count + accepted_count,
        )
        return tables, start, xp.where(accepted_count < optimal_count, 0, remaining_rounds)

    # The last segment can extend past the last penalty.
    shape = penalty_count + segment_length * is_screened, column_count + 1
    refit_table = xp.zeros(shape, penalties.dtype) if relax else None
    empty = PathTables(xp.zeros(shape, penalties.dtype), refit_table, xp.zeros(shape[0], penalties.dtype), xp.int32(0))
    state = empty, start, xp.int32(_MAX_ROUNDS_PER_PENALTY * penalty_count)
    if not is_screened:
        return run_round(state)[0]
    return while_loop(lambda state: (state[0].count < penalty_count) & (state[2] > 0), run_round, state)[0]
