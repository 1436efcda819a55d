"""Identification of the columns that separate a response, so that no maximum-likelihood estimate exists.

Data are separated if a linear combination of the columns predicts some rows perfectly and is 0 on the others.
Separation is complete if it covers all rows, and otherwise quasi-complete, as with a factor level that has no events.
Newton's method detects it (newton.py). Backward elimination then finds a small set of columns that still separates.

Source: Albert and Anderson (1984), "On the existence of maximum likelihood estimates in logistic regression models".
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxsel._runtime.arrays import use_numpy
from jaxsel.regression.glm.batches import BatchSolver, FitBatch
from jaxsel.regression.glm.newton import DIVERGENT_ETA_CHANGE

_MAX_ELIMINATION_COLUMNS = 40
"""Elimination is skipped if more columns are needed, because their number then causes the separation."""
_ZERO_DEVIANCE_RATIO = 1e-8
"""A deviance below this fraction of `start_deviance` is treated as 0."""


class Separation(NamedTuple):
    """A mask of the separating columns, and the number of rows that they predict perfectly."""

    columns: np.ndarray
    rows: int


def is_completely_separated(solver: BatchSolver, fits: FitBatch) -> np.ndarray:
    """Return whether each fit predicts every row perfectly, which requires every y at a limit of the support."""
    data = solver.data
    is_on_bounds = np.isin(data.y[data.weights > 0], data.family.support).all()
    return fits.separated & is_on_bounds & (fits.deviance < _ZERO_DEVIANCE_RATIO * data.start_deviance)


def _find_minimal_columns(
    is_separating: Callable[[np.ndarray], np.ndarray], columns: np.ndarray, coef: np.ndarray
) -> np.ndarray:
    """Drop columns in increasing order of `abs(coef)` while the remaining columns separate the response."""
    order = sorted(np.flatnonzero(columns).tolist(), key=lambda column: -abs(coef[column + 1]))

    def to_mask(indices: list[int]) -> np.ndarray:
        return np.isin(np.arange(len(columns)), indices)

    selected = order[
        : bisect_left(range(len(order)), True, key=lambda count: is_separating(to_mask(order[:count])[None])[0])
    ]
    for column in selected[::-1] if len(selected) <= _MAX_ELIMINATION_COLUMNS else []:
        remaining = [other for other in selected if other != column]
        selected = remaining if is_separating(to_mask(remaining)[None])[0] else selected
    return to_mask(selected)


def find_separation(solver: BatchSolver, columns: np.ndarray) -> Separation | None:
    """Find the separating columns of the model `columns`, or return None if it is not separated.

    The result has every column that alone separates the response, completely if the model does. If there is no such
    column, it has one set of columns that separates the response jointly.
    """
    full_fit = solver.fit(columns[None])
    if not full_fit.separated[0]:
        return None
    is_complete = is_completely_separated(solver, full_fit)[0]

    def is_separating(models: np.ndarray) -> np.ndarray:
        fits = solver.fit(models)
        return is_completely_separated(solver, fits) if is_complete else fits.separated

    single_column_models = np.eye(len(columns), dtype=bool)[columns]
    separating_columns = single_column_models[is_separating(single_column_models)].any(0) if columns.any() else columns
    if not separating_columns.any():
        separating_columns = _find_minimal_columns(is_separating, columns, full_fit.coef[0])
    if is_complete:
        return Separation(separating_columns, int(solver.row_count))
    # The perfectly predicted rows are those whose linear predictor still changes in a further step.
    coef = solver.fit(separating_columns[None]).coef
    next_coef = solver.fit(separating_columns[None], coef).coef
    with use_numpy():
        eta_changes = np.abs(solver.data.linear_predictor(next_coef) - solver.data.linear_predictor(coef))
    return Separation(separating_columns, int((eta_changes > DIVERGENT_ETA_CHANGE).sum()))
