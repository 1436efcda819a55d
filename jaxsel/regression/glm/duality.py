"""Lower bounds on a model's deviance, from an unconverged fit or from the fit of a larger model.

By weak duality, `d(y, eta) >= d*(y, r) - 2 r eta` for any r, where d* is the family's `dual_deviance`. If the scores r
are orthogonal to the model's columns, `X' (w r) = 0`, then `sum w r eta` does not depend on the coefficients, so

    minimum deviance >= sum w (d*(y, r) - 2 r offset).

A Newton step from any point gives such scores: `r - v X step` is orthogonal to the columns of the step. The duality gap
is of fourth order in the step, and the bound needs no new information matrix.

The bound is finite only if every implied mean `y - r` is within the family's support. Two adjustments ensure this:

- A long step, such as one that drops a strong term, is truncated. Any convex combination of a larger model's scores and
  the step's scores is also orthogonal to the columns.
- Rows that are predicted almost perfectly, as under separation, are excluded. Unit deviances are non-negative, so a
  bound for the other rows is a bound for all rows.

Source: Boyd and Vandenberghe (2004), Convex Optimization.
"""

import numpy as np

from jaxsel._runtime.arrays import Array, matmul, xp
from jaxsel._runtime.kernels import kernel
from jaxsel.regression.glm.family import RowValues
from jaxsel.regression.glm.information import Coefficients, CoefMask
from jaxsel.regression.glm.newton import (
    Expansion,
    ModelValues,
    NewtonState,
    compute_deviance_tolerance,
    solve_step,
    take_newton_step,
)
from jaxsel.regression.glm.observations import Observations

_TOLERANCE_MULTIPLIER = 100
"""Bounds are reduced by this multiple of the deviance tolerance, to allow for rounding error."""
_MAX_COEF_MAGNITUDE = 1000
"""Bounds allow for inexact orthogonality of the scores at standardised coefficients up to this magnitude."""


def _subtract_rounding_margin(data: Observations, bound: ModelValues) -> ModelValues:
    """Reduce `bound` by the rounding margin. A negative or non-finite bound becomes the trivial bound 0."""
    return xp.where(
        xp.isfinite(bound), xp.maximum(bound - _TOLERANCE_MULTIPLIER * compute_deviance_tolerance(data, bound), 0), 0
    )


def compute_converged_lower_bound(data: Observations, deviance: ModelValues, converged: Array) -> ModelValues:
    """Use `deviance` as its own lower bound where `converged` is true, and 0 elsewhere."""
    return _subtract_rounding_margin(data, xp.where(converged, deviance, np.nan))


def compute_row_threshold(data: Observations) -> Array | None:
    """Compute the weighted score below which a row is excluded. All such rows reduce a bound by at most 0.2."""
    return xp.minimum(data.start_deviance / 1000, 0.1) / len(data.y) if data.family.has_dual else None


def _orthogonalise_scores(
    data: Observations, expansion: Expansion, coef_mask: CoefMask
) -> tuple[RowValues, Coefficients]:
    """Return scores orthogonal to each model's columns, and the coefficients after the Newton step."""
    step = solve_step(expansion, coef_mask)
    return expansion.score - expansion.curvature * matmul(step, data.design), expansion.coef + step


def _evaluate_dual_bound(data: Observations, coef_mask: CoefMask, scores: RowValues, coef: Coefficients) -> ModelValues:
    """Evaluate the dual at `scores`, minus a margin for their orthogonality error that grows with `coef`."""
    weighted = scores * data.weights
    orthogonality_error = (xp.abs(matmul(weighted, data.design.T)) * coef_mask).sum(-1)
    rounding_margin = 2 * orthogonality_error * (_MAX_COEF_MAGNITUDE + 10 * xp.abs(coef).max(-1))
    dual = matmul(data.family.dual_deviance(data.y, scores), data.weights) - 2 * matmul(weighted, data.offset)
    return _subtract_rounding_margin(data, dual - rounding_margin)


@kernel()
def compute_orthogonal_scores(data: Observations, expansion: Expansion, coef_mask: CoefMask) -> RowValues:
    """Compute scores orthogonal to each model's columns, and therefore to those of every nested model."""
    return _orthogonalise_scores(data, expansion, coef_mask)[0]


@kernel()
def compute_deviance_lower_bound(
    data: Observations, expansion: Expansion, coef_mask: CoefMask, feasible_scores: RowValues
) -> ModelValues:
    """Compute a lower bound on each model's deviance. `feasible_scores` must be orthogonal to its columns."""
    scores, coef = _orthogonalise_scores(data, expansion, coef_mask)
    means = data.y - feasible_scores
    shift = feasible_scores - scores
    min_mean, max_mean = data.family.support
    # `slack` is the distance from a row's mean to the limit of the support. An excluded row has a shift of 0.
    slack = xp.where(shift < 0, means - min_mean, max_mean - means) + np.finfo(shift.dtype).tiny
    max_ratio = (xp.abs(shift) / slack).max(-1)
    return _evaluate_dual_bound(
        data, coef_mask, feasible_scores - shift / xp.fmax(1.001 * max_ratio, 1)[..., None], coef
    )


@kernel()
def compute_bounds_from_fit(
    data: Observations, expansion: Expansion, scores: Array, coef_mask: CoefMask, is_nested: Array
) -> ModelValues:
    """Compute deviance lower bounds for a batch, from the `expansion` and orthogonal `scores` of one model.

    `scores` are used where `is_nested` is true. The other models use zeros, which are orthogonal to any columns.
    """
    batched_expansion = Expansion(*(xp.broadcast_to(part, (len(coef_mask), *part.shape)) for part in expansion))
    return compute_deviance_lower_bound(data, batched_expansion, coef_mask, scores * is_nested[:, None])


@kernel()
def take_step_with_bound(
    data: Observations, coef_mask: CoefMask, state: NewtonState
) -> tuple[NewtonState, Expansion, RowValues, ModelValues]:
    """Take one Newton step. Return the state, the expansion, orthogonal scores and deviance lower bounds.

    Rows below `compute_row_threshold` are excluded. If the family has no dual, only a converged fit gives a bound.
    """
    next_state, expansion = take_newton_step(data, coef_mask, state, compute_row_threshold(data))
    scores, coef = _orthogonalise_scores(data, expansion, coef_mask)
    if data.family.has_dual:
        bounds = _evaluate_dual_bound(data, coef_mask, scores, coef)
    else:
        bounds = compute_converged_lower_bound(data, next_state.min_deviance, next_state.converged)
    return next_state, expansion, scores, bounds
