"""Firth's estimate, which is finite when separation makes the maximum-likelihood estimate infinite.

It minimises `deviance - log det I`, where I is the Fisher information, and so maximises the likelihood times Jeffreys'
prior. In a 2 x 2 table this adds 0.5 to each cell. With q = x' I^-1 x, each row's score increases by `q v' / 2`, where
v' is the derivative of its variance with respect to eta. A step that increases the objective is halved.

Sources: Firth (1993), "Bias reduction of maximum likelihood estimates"; Heinze and Schemper (2002), "A solution to the
problem of separation in logistic regression".
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from jaxsel._runtime.arrays import dot, matmul, use_numpy, xp
from jaxsel._runtime.kernels import kernel
from jaxsel.regression.glm.batches import BatchSolver, FitBatch
from jaxsel.regression.glm.information import (
    Coefficients,
    CoefMask,
    compute_fisher_weights,
    compute_information,
    compute_predictor_variances,
    restrict_information,
)
from jaxsel.regression.glm.newton import ModelValues, create_convergence_error, select_state
from jaxsel.regression.glm.observations import Observations
from jaxsel.regression.glm.runners import iterate_running_models
from jaxsel.regression.glm.starts import compute_initial_coef

_MAX_ITERATIONS = 1000
_MAX_STEP_SCALE = 4
_BASE_TRUST_RADIUS = 2
"""A Newton step changes each linear predictor by at most this value plus `abs(eta - offset) / 2`."""
_COARSE_TOLERANCE = 1e-5
"""A step with this Newton decrement has a length of 0.003 standard errors."""
_ACCEPTANCE_DECREMENT = 1e-4
"""A point with a smaller decrement is always accepted: with collinear columns, rounding hides such a decrease."""
_FULL_PRECISION_ITERATIONS = 40
"""`_COARSE_TOLERANCE` applies after this many iterations, since collinear columns may prevent full precision."""


@kernel()
def _compute_penalised_step(
    data: Observations, coef_mask: CoefMask, coef: Coefficients
) -> tuple[ModelValues, Coefficients, Coefficients]:
    """Return the objective at `coef`, minus half of its gradient, and the approximate Newton step."""
    eta = data.linear_predictor(coef)
    variance = compute_fisher_weights(data, eta)
    information = restrict_information(compute_information(data, variance, coef_mask), coef_mask)
    objective = matmul(data.family.unit_deviance(data.y, eta), data.weights) - xp.linalg.slogdet(information)[1]

    eta_variance = compute_predictor_variances(data, xp.linalg.inv(information) * coef_mask[..., None])
    delta = float(np.finfo(eta.dtype).eps) ** (1 / 3)
    variance_change = compute_fisher_weights(data, eta + delta) - compute_fisher_weights(data, eta - delta)
    variance_slope = variance_change / (2 * delta)
    score = data.family.derivatives(data.y, eta)[0] + eta_variance * variance_slope / 2
    gradient = matmul(score * data.weights, data.design.T) * coef_mask
    # The penalty approximately adds each row's leverage to its weight. Without that term, the step overshoots at a row
    # of leverage 1.
    curvature = compute_information(data, variance * (1 + eta_variance * variance * data.weights), coef_mask)
    step = xp.linalg.solve(restrict_information(curvature, coef_mask), gradient[..., None])[..., 0]
    radius_ratio = (xp.abs(matmul(step, data.design)) / (_BASE_TRUST_RADIUS + xp.abs(eta - data.offset) / 2)).max(-1)
    return objective, gradient, step / xp.maximum(radius_ratio, 1)[..., None]


class _FirthState(NamedTuple):
    """The last accepted point of each model, and the next trial step, which is `length` times a Newton step."""

    coef: np.ndarray
    objective: np.ndarray
    gradient: np.ndarray
    step: np.ndarray
    length: np.ndarray
    iteration: np.ndarray
    converged: np.ndarray

    @property
    def is_running(self) -> np.ndarray:
        return ~self.converged & (self.iteration < _MAX_ITERATIONS)


# This step rule is batched, and shares the loop of the maximum-likelihood fits. For 256 separated models of 300 rows it
# takes 0.13 CPU-seconds in NumPy, and `run_damped_newton` takes 0.64.
def _take_firth_step(solver: BatchSolver, tolerance: float, coef_mask: np.ndarray, state: _FirthState) -> _FirthState:
    """Evaluate the trial step of each model, and accept it or halve it."""
    coef = state.coef + state.step
    objective, gradient, direction = solver.run(_compute_penalised_step, coef_mask, coef)
    decrement = dot(direction, gradient)
    is_accepted = (objective <= state.objective + _COARSE_TOLERANCE) | (decrement < _ACCEPTANCE_DECREMENT)
    is_accepted &= np.isfinite(objective + decrement)
    # The Hessian is approximate, so the next step uses a secant estimate of the optimal length of the last step.
    length = state.length / (1 - dot(state.step, gradient) / dot(state.step, state.gradient))
    length = np.where(length > 0, length.clip(1 / _MAX_STEP_SCALE, _MAX_STEP_SCALE), 1)
    converged = decrement <= np.where(state.iteration < _FULL_PRECISION_ITERATIONS, tolerance, _COARSE_TOLERANCE)
    iteration = state.iteration + 1
    step = (direction * length[:, None]).astype(coef.dtype)
    accepted = _FirthState(coef, objective, gradient, step, length, iteration, converged)
    rejected = state._replace(step=state.step / 2, length=state.length / 2, iteration=iteration)
    return select_state(is_accepted, accepted, rejected)


@use_numpy()
def _minimise_penalised_deviance(
    solver: BatchSolver, coef_mask: np.ndarray, initial_coef: np.ndarray, tolerance: float
) -> np.ndarray:
    """Return Firth's estimate for each row of `coef_mask`. `tolerance` applies to the Newton decrement."""
    coef = solver.data.start * coef_mask
    model_count = len(coef_mask)
    state = _FirthState(
        coef=coef,
        objective=solver.run(_compute_penalised_step, coef_mask, coef)[0],
        gradient=np.zeros_like(coef),
        step=initial_coef * coef_mask - coef,
        length=np.ones(model_count),
        iteration=np.zeros(model_count, int),
        converged=np.zeros(model_count, bool),
    )
    state = iterate_running_models(partial(_take_firth_step, solver, tolerance), coef_mask, state)
    if not state.converged.all():
        raise create_convergence_error(_MAX_ITERATIONS)
    return state.coef + state.step


def compute_finite_coefficients(
    solver: BatchSolver, columns: np.ndarray, fits: FitBatch, reference_coef: np.ndarray | None = None
) -> np.ndarray:
    """Return the standardised coefficients of `fits`, with Firth's estimate for each separated model.

    With `reference_coef`, as in a model average, the iteration starts from the expansion at those coefficients and
    stops within 0.003 standard errors. Otherwise it runs to full precision.
    """
    coef = fits.coef.copy()
    separated = np.flatnonzero(fits.separated)
    coef_mask = solver.to_coef_mask(columns[separated])
    tolerance = float(np.finfo(coef.dtype).eps) if reference_coef is None else _COARSE_TOLERANCE

    def refit_batch(batch: slice) -> None:
        reduced_solver, indices = solver.restrict_columns(coef_mask[batch])
        initial_coef = (
            solver.data.start
            if reference_coef is None
            else compute_initial_coef(solver, reference_coef, columns[separated[batch]])
        )
        coef[separated[batch, None], indices] = _minimise_penalised_deviance(
            reduced_solver, coef_mask[batch, indices], initial_coef[..., indices], tolerance
        )

    list(solver.map(refit_batch, len(separated)))
    return coef
