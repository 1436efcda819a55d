"""Newton's method for a generalised linear model, batched over subsets of its columns.

At coefficients b, each row has a score r and a curvature v (for a canonical link, `y - mean` and the variance). With
prior weights w, the step on a model's columns X is

    (X' diag(w v) X)^-1 X' (w r).

A step that increases the deviance is divided by 4 and retried in the next iteration. Under separation the deviance
still converges to its infimum, but each step changes some linear predictors by about 1, which identifies that case.

Sources: McCullagh and Nelder (1989), Generalized Linear Models; Albert and Anderson (1984), "On the
existence of maximum likelihood estimates in logistic regression models".
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel._core.errors import InputError
from jaxsel._runtime.arrays import Array, dot, is_using_numpy, matmul, xp
from jaxsel._runtime.control_flow import any_in_batch, while_loop
from jaxsel._runtime.kernels import kernel
from jaxsel.regression.glm.family import expand_rows
from jaxsel.regression.glm.information import (
    Coefficients,
    CoefMask,
    Information,
    compute_fisher_information,
    compute_information,
    invert_information,
    restrict_information,
)
from jaxsel.regression.glm.observations import Observations

ModelValues = Float[Array, "*models"]

MAX_ITERATIONS = 100

_LOCAL_ETA_CHANGE = 0.1
"""A point whose step changes every linear predictor by less than this is accepted despite rounding error."""
DIVERGENT_ETA_CHANGE = 0.5
"""A converged fit whose step changes a linear predictor by more than this is separated."""
_STALL_ITERATIONS = 50
_STALL_DECREMENT = 1e-7
"""The tolerance of a separated fit after `_STALL_ITERATIONS`, where rounding error can stall convergence."""
DAMPING = 1e-9
"""Excluding rows can leave some coefficients unidentified. This relative damping keeps their steps near 0."""


class Expansion(NamedTuple):
    """The second-order expansion of the deviance at `coef`. It is valid for every nested model."""

    coef: Coefficients
    deviance: ModelValues
    score: Float[Array, "*models rows"]
    curvature: Float[Array, "*models rows"]
    gradient: Coefficients
    information: Information


class NewtonState(NamedTuple):
    """The last accepted point of each model, and the next trial step."""

    coef: Coefficients
    deviance: ModelValues
    step: Coefficients
    decrement: ModelValues
    """The decrease in deviance that `step` predicts; infinite unless `step` is a full Newton step."""
    iteration: Int[Array, "*models"]
    converged: Bool[Array, "*models"]
    """Whether `min_deviance` is within the tolerance of the infimum."""
    separated: Bool[Array, "*models"]
    """Whether the deviance has converged although the coefficients diverge."""

    @property
    def is_running(self) -> Bool[Array, "*models"]:
        return ~self.converged & (self.iteration < MAX_ITERATIONS)

    @property
    def best_coef(self) -> Coefficients:
        return xp.where(self.converged[..., None], self.coef + self.step, self.coef)

    @property
    def min_deviance(self) -> ModelValues:
        return xp.maximum(self.deviance - xp.where(self.converged, self.decrement, 0), 0)


class GlmFit(NamedTuple):
    """A maximum-likelihood fit, or a batch of fits.

    Attributes:
        coef: The coefficients in the original units, with any intercept first. An excluded column has 0.
        covariance: The inverse of the Fisher information, in the same units.
        deviance: The residual deviance, or its infimum under separation.
        converged: Whether `coef` is the maximum-likelihood estimate.
        separated: Whether no such estimate exists. `coef` is then a finite point in the direction of divergence.
    """

    coef: Float[Array, "*models reported"]
    covariance: Float[Array, "*models reported reported"]
    deviance: ModelValues
    converged: Bool[Array, "*models"]
    separated: Bool[Array, "*models"]


def create_convergence_error(steps: int = MAX_ITERATIONS) -> InputError:
    return InputError(
        f"A required fit did not converge in {steps:,} Newton steps. Check the columns and the weights for extreme "
        "values. An offset must be on the scale of the link, as in offset(log(exposure))."
    )


def compute_deviance_tolerance(data: Observations, deviance: ModelValues) -> ModelValues:
    """Compute the convergence tolerance of `deviance`, which is a relative 1e-11 in float64."""
    return float(np.finfo(data.y.dtype).eps) ** 0.7 * (xp.abs(deviance) + data.weights.sum() / 100)


@kernel()
def expand_deviance(
    data: Observations, coef: Coefficients, coef_mask: CoefMask, row_threshold: Array | None = None
) -> Expansion:
    """Expand the deviance at `coef`, excluding rows whose weighted `abs(score) + curvature <= row_threshold`."""
    unit_deviances, score, curvature = expand_rows(data.family, data.y, data.linear_predictor(coef))
    if row_threshold is not None:
        is_included = (xp.abs(score) + curvature) * data.weights > row_threshold
        score = score * is_included
        curvature = curvature * is_included
    gradient = matmul(score * data.weights, data.design.T)
    information = compute_information(data, curvature, coef_mask)
    return Expansion(coef, matmul(unit_deviances, data.weights), score, curvature, gradient, information)


def solve_step(expansion: Expansion, coef_mask: CoefMask, damping: float = 0.0) -> Coefficients:
    """Solve for the step to the minimum of `expansion` over coefficients that are 0 outside `coef_mask`."""
    removed = xp.where(coef_mask, 0, expansion.coef)
    rhs = expansion.gradient + matmul(expansion.information, removed[..., None])[..., 0]
    information = restrict_information(expansion.information, coef_mask, damping)
    return xp.linalg.solve(information, (rhs * coef_mask)[..., None])[..., 0] - removed


def create_initial_state(data: Observations, initial_coef: Coefficients) -> NewtonState:
    """Create a state whose first trial is `initial_coef`. If that is rejected, the fit starts at `data.start`."""
    zeros = xp.zeros_like(initial_coef[..., 0])
    coef = xp.broadcast_to(data.start, initial_coef.shape)
    step, iteration, is_false = initial_coef - coef, zeros.astype(np.int32), zeros.astype(bool)
    return NewtonState(coef, zeros + data.start_deviance, step, zeros + np.inf, iteration, is_false, is_false)


def take_newton_step(
    data: Observations, coef_mask: CoefMask, state: NewtonState, row_threshold: Array | None = None
) -> tuple[NewtonState, Expansion]:
    """Evaluate each model's trial step. Return the next state, and the expansion at the trial point."""
    expansion = expand_deviance(data, state.coef + state.step, coef_mask, row_threshold)
    deviance = expansion.deviance
    step = solve_step(expansion, coef_mask, 0.0 if row_threshold is None else DAMPING)
    decrement = dot(step, expansion.gradient)
    eta_change = xp.abs(matmul(step, data.design)).max(-1)
    tolerance = compute_deviance_tolerance(data, deviance)

    is_accepted = (deviance <= state.deviance + tolerance) | (eta_change < _LOCAL_ETA_CHANGE)
    is_accepted &= xp.isfinite(deviance + decrement)
    # The decrement differs from the remaining decrease by a third-order term of at most about `decrement * eta_change`.
    converged = xp.abs(decrement) * xp.minimum(eta_change, 1) <= tolerance
    is_divergent = eta_change > DIVERGENT_ETA_CHANGE
    converged |= is_divergent & (state.iteration > _STALL_ITERATIONS) & (xp.abs(decrement) < _STALL_DECREMENT)
    is_bounded = np.isfinite(data.family.support).any()
    separated = converged & is_divergent & is_bounded
    iteration = state.iteration + 1
    accepted = NewtonState(expansion.coef, deviance, step, decrement, iteration, converged, separated)
    shortened_step = xp.where(state.iteration[..., None] > 0, state.step / 4, 0)
    rejected = state._replace(step=shortened_step, decrement=xp.full_like(deviance, np.inf), iteration=iteration)
    return select_state(state.is_running, select_state(is_accepted, accepted, rejected), state), expansion


def select_state[State: tuple[Any, ...]](condition: Array, if_true: State, if_false: State) -> State:
    """Select between two named tuples of batched arrays, with one entry of `condition` per model."""
    pairs = zip(if_true, if_false, strict=True)
    fields = (xp.where(condition[..., None] if a.ndim > condition.ndim else condition, a, b) for a, b in pairs)
    return type(if_true)(*fields)


# This loop is batched over models, and `run_damped_newton` solves one problem at a time. For 1,024 logistic models of
# 300 rows and 10 columns in NumPy, the batched step takes 0.13 CPU-seconds and `run_damped_newton` 0.87. Branch and
# bound also needs the individual steps.
@kernel()
def run_newton(data: Observations, coef_mask: CoefMask, initial_state: NewtonState) -> NewtonState:
    """Iterate until every model's deviance has converged, or for `MAX_ITERATIONS`."""
    return while_loop(
        lambda state: any_in_batch(state.is_running.any()),
        lambda state: take_newton_step(data, coef_mask, state)[0],
        initial_state,
    )


@kernel()
def fit_glm(data: Observations, columns: Bool[Array, "*models columns"] | None = None) -> GlmFit:
    """Fit a generalised linear model by maximum likelihood. It works under `jit`, `vmap` and `grad`.

    Args:
        data: The observations.
        columns: A mask of the columns to fit, or a batch of masks. The default is every column.

    Returns:
        The fit, or the batch of fits. Failure sets `converged` to false and gives no NaN. The effect of aliased columns
            is divided among them.
    """
    coef_mask = data.held(xp.ones(data.columns, bool) if columns is None else columns)
    detached_data = data if is_using_numpy() else jax.tree.map(_stop_leaf_gradient, data)
    initial_state = create_initial_state(detached_data, xp.broadcast_to(detached_data.start, coef_mask.shape))
    state = run_newton(detached_data, coef_mask, initial_state)
    converged = state.converged & ~state.separated
    # One more step reaches full precision, and its derivative is that of the optimum (the implicit function theorem).
    final_step = solve_step(expand_deviance(data, state.best_coef, coef_mask), coef_mask)
    coef = state.best_coef + xp.where(converged[..., None], final_step, 0)
    deviance = xp.maximum(matmul(data.family.unit_deviance(data.y, data.linear_predictor(coef)), data.weights), 0)
    units = data.to_data_units
    information = compute_fisher_information(data, coef, coef_mask)
    covariance = matmul(matmul(units, invert_information(information, coef_mask)), units.T)
    return GlmFit(matmul(coef, units.T), covariance, deviance, converged, state.separated)


def _stop_leaf_gradient(leaf: object) -> object:
    return jax.lax.stop_gradient(leaf) if isinstance(leaf, jax.Array) else leaf
