"""Host-side fitting of many models, in batches sized for the CPU cache or the device memory."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsel._runtime.arrays import Array, use_numpy
from jaxsel._runtime.dispatch import Stage, get_max_numpy_size
from jaxsel._runtime.kernels import kernel
from jaxsel._runtime.padding import round_up_to_power_of_two
from jaxsel._runtime.parallel import map_parallel
from jaxsel._runtime.trees import tree_concatenate, tree_take
from jaxsel.regression.criteria import Criterion, Fit
from jaxsel.regression.glm import numpy_adapter
from jaxsel.regression.glm.design_effects import DesignEffects
from jaxsel.regression.glm.duality import compute_row_threshold
from jaxsel.regression.glm.information import (
    compute_fisher_weights,
)
from jaxsel.regression.glm.newton import (
    Expansion,
    NewtonState,
    create_convergence_error,
    create_initial_state,
    expand_deviance,
    run_newton,
    take_newton_step,
)
from jaxsel.regression.glm.observations import Observations
from jaxsel.regression.glm.runners import (
    MAX_DENSE_COLUMNS,
    CompiledRunner,
    Runner,
    count_models,
    iterate_running_models,
)
from jaxsel.regression.glm.sampling import SamplingDesign
from jaxsel.regression.linear.factor import Factor, factorise

_MAX_USED_COLUMN_FRACTION = 0.8
"""A batch that uses at most this fraction of the columns is fitted on a copy of those columns."""
_EXTREME_LINEAR_PREDICTOR = 15
"""Above this absolute linear predictor, a row's variance may be below the rounding error of the other rows."""


class FitBatch(NamedTuple):
    """Fitted models, one per row. `coef` holds standardised coefficients, with the intercept first."""

    coef: np.ndarray
    deviance: np.ndarray
    converged: np.ndarray
    separated: np.ndarray

    def check_convergence(self) -> "FitBatch":
        """Return `self`, or raise `InputError` if any deviance has not converged."""
        if not self.converged.all():
            raise create_convergence_error()
        return self


@kernel()
def _compute_working_values(data: Observations, eta: Array) -> tuple[Array, Array]:
    return data.family.derivatives(data.y, eta)[0], compute_fisher_weights(data, eta)


@kernel()
def _expand_for_bounds(data: Observations, coef: Array, coef_mask: Array) -> Expansion:
    return expand_deviance(data, coef, coef_mask, compute_row_threshold(data))


def _take_step(data: Observations, coef_mask: Array, state: NewtonState) -> NewtonState:
    return take_newton_step(data, coef_mask, state)[0]


def _extract_fits(state: NewtonState) -> FitBatch:
    return FitBatch(state.best_coef, state.min_deviance, state.converged, state.separated)


@kernel()
def _fit_to_convergence(data: Observations, coef_mask: Array, initial_coef: Array) -> FitBatch:
    return _extract_fits(run_newton(data, coef_mask, create_initial_state(data, initial_coef * coef_mask)))


class BatchSolver:
    """Runs the Newton kernels on one data set. A `columns` argument is a models x columns mask unless stated.

    Args:
        data: The observations.
        observation_count: The sample size n of a criterion. The default is `row_count`.

    Attributes:
        row_count: The number of rows with a positive weight.
        design: The sampling design, or None.
        design_effects: Its design effects, or None. A resample has those of the full sample, and no `design`.
    """

    def __init__(self, data: Observations, observation_count: float | None = None) -> None:
        self._set_data(
            replace(jax.device_get(data), family=numpy_adapter.wrap_family(data.family)), stores_products=True
        )
        self.row_count = np.asarray(float((self.data.weights > 0).sum()))
        self.observation_count = self.row_count if observation_count is None else np.asarray(float(observation_count))
        self.design: SamplingDesign | None = None
        self.design_effects: DesignEffects | None = None
        # Result objects fit models after the entry point has returned, and must use the same engine.
        self._max_numpy_size = get_max_numpy_size(Stage.GLM_FITS)

    def _set_data(self, data: Observations, stores_products: bool) -> None:
        self.data = data
        self._numpy_runner = Runner(data, stores_products)
        self._compiled_runner = CompiledRunner(data, stores_products)

    def take_columns(self, columns: np.ndarray, stores_products: bool = True) -> "BatchSolver":
        """Return a solver for the columns with the indices `columns`."""
        subset = copy(self)
        subset._set_data(self.data.with_columns(columns), stores_products)
        subset.design_effects = self.design_effects and self.design_effects.take_columns(columns)
        return subset

    def get_runner(self, model_count: float) -> Runner:
        """Return the runner that the engine policy selects for `model_count` models."""
        is_compiled = model_count * self.data.design.size > self._max_numpy_size
        return self._compiled_runner if is_compiled else self._numpy_runner

    def run(self, function: Callable[..., Any], *batch: Any, shared: tuple[Any, ...] = ()) -> Any:
        """Call the kernel `function(data, *shared, *batch)` on one batch from `split_models`."""
        return self.get_runner(count_models(batch)).run(function, *batch, shared=shared)

    def split_models(self, model_count: int) -> list[slice]:
        """Split `model_count` models into batches."""
        return self.get_runner(model_count).split(model_count)

    def map(
        self, function: Callable[[slice], Any], model_count: int, description: str | None = "Fitting models"
    ) -> Iterator[Any]:
        """Call `function` on the slice of each batch of `model_count` models, in parallel."""
        slices = self.split_models(model_count)
        return map(function, slices) if len(slices) <= 2 else map_parallel(function, slices, description, to_host=False)

    @use_numpy()
    def to_coef_mask(self, columns: np.ndarray) -> np.ndarray:
        """Convert column masks to coefficient masks, which start with the intercept."""
        return self.data.held(columns)

    @property
    @use_numpy()
    def to_data_units(self) -> np.ndarray:
        return self.data.to_data_units

    def restrict_columns(self, coef_mask: np.ndarray) -> tuple["BatchSolver", np.ndarray]:
        """Return a solver without the columns that `coef_mask` does not use, and its coefficient indices.

        The solver is `self` if a copy of the columns would not save time.
        """
        unrestricted = self, np.arange(coef_mask.shape[1])
        is_compiled = self.get_runner(len(coef_mask)).is_compiled
        if is_compiled and self.data.columns <= MAX_DENSE_COLUMNS:
            return unrestricted
        is_used = coef_mask.any(0)
        if is_used.mean() > _MAX_USED_COLUMN_FRACTION:
            return unrestricted
        # Unused columns pad a compiled program's width to a power of two.
        used_count = int(is_used[1:].sum())
        column_count = round_up_to_power_of_two(used_count) if is_compiled else used_count
        used_first = np.argsort(~is_used[1:], kind="stable")
        columns = np.sort(used_first[:column_count])
        return self.take_columns(columns, len(coef_mask) > len(columns) and not is_compiled), np.append(0, columns + 1)

    def compute_expansion(self, coef: np.ndarray) -> Expansion:
        """Expand the deviance to second order at each row of `coef`, excluding perfectly predicted rows."""
        return self.run(_expand_for_bounds, coef, np.ones(coef.shape, bool))

    @use_numpy()
    def _fit_batch(self, coef_mask: np.ndarray, initial_coef: np.ndarray) -> FitBatch:
        """Fit one batch, starting from `initial_coef`."""
        runner = self.get_runner(len(coef_mask))
        if runner.is_compiled:
            return jax.tree.map(np.array, runner.run(_fit_to_convergence, coef_mask, initial_coef))
        initial_state = create_initial_state(self.data, initial_coef * coef_mask)
        return _extract_fits(iterate_running_models(partial(runner.run, _take_step), coef_mask, initial_state))

    def fit(self, columns: np.ndarray, start: np.ndarray | None = None) -> FitBatch:
        """Fit each model from the coefficients `start`, or from zero slopes if that fails or there are none."""
        coef_mask = self.to_coef_mask(columns)

        def fit_batch(batch: slice) -> FitBatch:
            initial_coef = np.broadcast_to(self.data.start if start is None else start, coef_mask.shape)[batch]
            reduced_solver, indices = self.restrict_columns(coef_mask[batch])
            if reduced_solver is self:
                return self._fit_batch(coef_mask[batch], initial_coef)
            fits = reduced_solver._fit_batch(coef_mask[batch, indices], initial_coef[:, indices])
            coef = np.zeros_like(initial_coef)
            coef[:, indices] = fits.coef
            return fits._replace(coef=coef)

        fits = tree_concatenate(list(self.map(fit_batch, len(coef_mask))))
        return fits if start is None else self._refit_models(columns, fits, ~fits.converged)

    def recheck_separation(self, columns: np.ndarray, fits: FitBatch) -> FitBatch:
        """Refit from zero slopes each model whose extreme linear predictor may hide a separation."""

        def has_extreme_predictor(batch: slice) -> np.ndarray:
            return np.abs(fits.coef[batch] @ self.data.design).max(1) > _EXTREME_LINEAR_PREDICTOR

        is_extreme = tree_concatenate([has_extreme_predictor(batch) for batch in self.split_models(len(columns))])
        return self._refit_models(columns, fits, is_extreme & ~fits.separated)

    def _refit_models(self, columns: np.ndarray, fits: FitBatch, needs_refit: np.ndarray) -> FitBatch:
        for field, values in zip(fits, self.fit(columns[needs_refit]) if needs_refit.any() else (), strict=False):
            field[needs_refit] = values
        return fits

    @property
    def dispersion(self) -> float:
        """The divisor of a deviance in a criterion: the mean design effect of sampling weights, and otherwise 1."""
        return 1.0 if self.design_effects is None else self.design_effects.mean

    def compute_effective_sizes(self, columns: np.ndarray) -> np.ndarray:
        """Compute the size that a criterion penalises: the column count or, with sampling weights, the trace."""
        if self.design_effects is None:
            return columns.sum(1)
        return self.design_effects.compute_effective_sizes(self.to_coef_mask(columns))

    def build_criterion_input(self, deviances: np.ndarray, sizes: np.ndarray, coef: np.ndarray | None = None) -> Fit:
        """Build the `Fit` of models with the effective `sizes`. Both of its variances are the dispersion."""
        data = self.data
        slopes = np.zeros(data.columns) if coef is None else coef[..., 1:]
        rank = np.asarray(sizes + data.intercept, float)
        variance = np.asarray(self.dispersion)
        return Fit(
            self.observation_count, deviances, rank, slopes, 1 / data.scale, variance, variance, deviances / variance
        )

    @use_numpy()
    def compute_scores(
        self, criterion: Criterion, deviances: np.ndarray, sizes: np.ndarray, coef: np.ndarray | None = None
    ) -> np.ndarray:
        """Evaluate `criterion`. `coef` is required only if the criterion reads the slopes."""
        return criterion.scores(self.build_criterion_input(deviances, sizes, coef))

    def score_fits(self, criterion: Criterion, columns: np.ndarray, fits: FitBatch) -> np.ndarray:
        """Evaluate `criterion` for the `fits` of the models `columns`, which must have converged."""
        fits.check_convergence()
        return self.compute_scores(criterion, fits.deviance, self.compute_effective_sizes(columns), fits.coef)

    def compute_working_values(self, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute each row's score and variance at the linear predictor `eta`, for a weight of 1."""
        return tree_take(self.run(_compute_working_values, eta[None]), 0)

    @use_numpy()
    def build_quadratic_approximation(self, coef: np.ndarray) -> Factor:
        """Factorise the Fisher scoring least-squares problem at the standardised `coef`, in the original units.

        At the full model's fit, the least-squares slopes equal the fitted slopes, and the Gram matrix is the Fisher
        information.
        """
        data = self.data
        eta = data.linear_predictor(coef)
        score, variance = self.compute_working_values(eta)
        safe_variance = np.where(variance > 0, variance, 1)
        working_response = eta - data.offset + score / safe_variance
        x = data.design[1:].T * data.scale + data.centre
        factor = factorise(x, working_response, data.weights * variance / self.dispersion, intercept=data.intercept)
        return replace(factor, rows=self.observation_count)
