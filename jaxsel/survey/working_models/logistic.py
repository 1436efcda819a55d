"""Weighted logistic regression as a working model, with a ridge, a lasso or a greedy search.

Each Newton step is a least-squares fit to the working response `z = eta + (y - mean) / v`, with weights `d v` for the
variance `v = mean (1 - mean)` (McCullagh and Nelder, 1989). Adding the ridge or the lasso to each of those
fits gives the penalised estimate, as in glmnet. The penalties apply to standardised columns, relative to half the mean
weighted deviance.

A search ranks its moves on the same least-squares problem, which gives Rao's score statistic for adding a term and
Wald's for dropping one. It fits the best move, and accepts it only if the criterion improves on the exact deviance,
with the weights scaled to a mean of 1.
"""

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxsel._runtime.arrays import Array, Parameter, matmul, set_at_index, xp
from jaxsel._runtime.control_flow import vmap, while_loop
from jaxsel._runtime.modules import Module
from jaxsel._runtime.segments import compute_gram
from jaxsel.regression.criteria import Fit, Scalar
from jaxsel.regression.damped_newton import LineSearch, run_damped_newton
from jaxsel.regression.glm.family import Binomial
from jaxsel.regression.linear.sweep import SweepState
from jaxsel.regression.penalized.lasso import lasso_slopes
from jaxsel.regression.search.moves import compute_term_moves
from jaxsel.survey.folds import Rows, Training
from jaxsel.survey.greg import Moments
from jaxsel.survey.working_models.choice import FixedModel, GreedyModel
from jaxsel.survey.working_models.lasso import LassoModel

BINOMIAL = Binomial()

_MAX_ITERATIONS = 50
_MIN_STEP_LENGTH = 2.0**-30
_COARSE_TOLERANCE = 0.1
"""With `is_rough`, a fit stops after a step that reduces the deviance by at most this value."""

_MIN_VARIANCE = 1e-6
"""Keeps the working response finite under separation."""


class LogisticFit(NamedTuple):
    """A fitted logistic regression.

    Attributes:
        coefficients: The coefficients of the frame's columns `[1, x]`.
        columns: A mask of the fitted columns.
    """

    coefficients: Float[Array, "... margins"]
    columns: Bool[Array, "... columns"]


class _IrlsState(NamedTuple):
    """The state of iteratively reweighted least squares, with its last least-squares fit `swept`."""

    coefficients: Array
    objective: Scalar
    """The deviance plus the penalties, on the deviance scale."""
    swept: SweepState
    working_squares: Scalar
    """The working response's sum of squares."""
    is_running: Array


class _LogisticSolver:
    """Fits logistic regressions to a sample's rows under one weight vector."""

    def __init__(self, rows: Rows, weights: Array, moments: Moments) -> None:
        self._frame, self._table, *_ = rows
        self._y = xp.rint(self._frame.centre[-1] + self._frame.scale[-1] * self._table[:, -1])
        self._row_count = moments.correlations.rows
        self._weights = weights * (self._row_count / moments.gram[0, 0])
        self._tolerance = moments.correlations.tolerance
        inverse_sd = moments.inverse_norms[:-1] * xp.sqrt(moments.gram[0, 0])
        self._sd = xp.where(inverse_sd > 0, 1 / xp.where(inverse_sd > 0, inverse_sd, 1), 0)
        prevalence = xp.clip(matmul(self._weights, self._y) / self._row_count, _MIN_VARIANCE, 1 - _MIN_VARIANCE)
        self.null_coefficients = xp.append(BINOMIAL.link(prevalence), xp.zeros_like(inverse_sd))

    def _compute_linear_predictor(self, coefficients: Array) -> Array:
        return matmul(self._table, xp.pad(coefficients, (0, 1)))

    def compute_deviance(self, coefficients: Array) -> Scalar:
        return matmul(self._weights, BINOMIAL.unit_deviance(self._y, self._compute_linear_predictor(coefficients)))

    def _compute_working_moments(self, coefficients: Array) -> Moments:
        eta = self._compute_linear_predictor(coefficients)
        score, variance = BINOMIAL.derivatives(self._y, eta)
        variance = xp.maximum(variance, _MIN_VARIANCE)
        table = set_at_index(self._table, (slice(None), -1), eta + score / variance)
        gram = compute_gram(table, self._weights * variance, is_signed=False)
        return Moments.from_gram(self._frame, gram, self._row_count)

    def fit(
        self,
        columns: Array,
        start: Array,
        ridge: Parameter = 0.0,
        lassos: Array | None = None,
        is_rough: Parameter = False,
    ) -> _IrlsState:
        """Fit the masked `columns` from the coefficients `start`. `lassos` is one penalty per column, or None."""
        dtype = start.dtype
        ridge = xp.asarray(ridge, dtype)
        tolerance = xp.where(is_rough, _COARSE_TOLERANCE, float(np.finfo(dtype).eps) ** 0.5 * self._row_count)

        def compute_objective(coefficients: Array) -> Scalar:
            magnitudes = xp.abs(coefficients[1:]) * self._sd
            penalties = ridge * magnitudes**2 + (0 if lassos is None else 2 * lassos * magnitudes)
            return self.compute_deviance(coefficients) + self._row_count * penalties.sum()

        def create_line_search(state: _IrlsState) -> LineSearch[_IrlsState]:
            moments = self._compute_working_moments(state.coefficients)
            table = moments.correlations
            # The working problem standardises by its own weights, so the penalties change units.
            units = self._sd * moments.inverse_norms[:-1]
            ridges = self._row_count * ridge * units**2
            if lassos is None:
                swept = table.fitted(columns, ridges)
                slopes = swept.slopes
            else:
                slopes = lasso_slopes(
                    table, self._row_count * moments.inverse_norms[-1], ridges, lassos * units, columns
                )
                swept = SweepState(table.matrix, slopes != 0)
            step = moments.coefficients(slopes) - state.coefficients
            is_large_step = matmul(step, matmul(moments.gram[:-1, :-1], step)) > tolerance

            working_squares = table.total_squares / self._frame.scale[-1] ** 2

            def compute_trial_objective(length: Array) -> Scalar:
                return compute_objective(state.coefficients + length * step)

            def update_state(length: Array, value: Scalar) -> _IrlsState:
                is_running = is_large_step & (state.objective - value > tolerance)
                return _IrlsState(state.coefficients + length * step, value, swept, working_squares, is_running)

            min_length = xp.where(is_large_step, _MIN_STEP_LENGTH, 1)
            return LineSearch(compute_trial_objective, state.objective, min_length, update_state)

        unswept = SweepState(xp.zeros((len(start),) * 2, dtype), xp.zeros(len(start) - 1, bool))
        initial_state = _IrlsState(start, compute_objective(start), unswept, xp.zeros((), dtype), xp.array(True))
        return run_damped_newton(create_line_search, lambda state: state.is_running, initial_state, _MAX_ITERATIONS)

    # Studies trace this loop, so it cannot use the host loop `iterate_greedy_path`: 256 samples of 100 rows take 0.1
    # CPU-seconds compiled, and 4.5 on the host. `GreedySearch.__call__` scores moves only by least squares.
    def run_greedy_search(self, model: GreedyModel, initial_terms: Array) -> _IrlsState:
        """Make the move with the best predicted score, until a move fails to improve the criterion."""
        search = model.search
        space = search.space

        def compute_scores(deviance: Array, size: Array) -> Array:
            rank = (size + 1).astype(deviance.dtype)
            nan = xp.full_like(self._row_count, xp.nan)
            fits = Fit(self._row_count, deviance, rank, 0 * self._sd, self._sd, nan, nan, deviance)
            return model.criterion.scores(fits)

        def try_move(state: tuple[Array, _IrlsState, Array]) -> tuple[Array, _IrlsState, Array]:
            terms, fit, _ = state
            size = fit.swept.columns.sum()
            moves = compute_term_moves(fit.swept, terms, space, self._tolerance, False, search.direction != "forward")
            deviance_changes = (moves.residual - fit.swept.matrix[-1, -1]) * fit.working_squares
            predicted_scores = compute_scores(fit.objective + deviance_changes, moves.size)
            is_allowed = search.allowed(terms, size, moves.size, self._row_count - 2) & ~xp.isnan(predicted_scores)
            trial_terms = terms ^ (xp.arange(len(terms)) == xp.where(is_allowed, predicted_scores, xp.inf).argmin())
            columns = trial_terms[space.column_terms]
            start = fit.coefficients * xp.append(True, columns)
            start = xp.where(self.compute_deviance(start) < null_deviance, start, self.null_coefficients)
            trial = self.fit(columns, start, is_rough=True)
            threshold = xp.where(size > space.max_size, xp.inf, compute_scores(fit.objective, size))
            is_improved = is_allowed.any() & (compute_scores(trial.objective, trial.swept.columns.sum()) < threshold)
            selected = jax.tree.map(
                lambda new, old: xp.where(is_improved, new, old), (trial_terms, trial), (terms, fit)
            )
            return *selected, is_improved  # type: ignore[return-value]

        null_deviance = self.compute_deviance(self.null_coefficients)
        initial_fit = self.fit(initial_terms[space.column_terms], self.null_coefficients, is_rough=True)
        return while_loop(lambda state: state[2], try_move, (initial_terms, initial_fit, xp.array(True)))[1]


class LogisticModel(Module):
    """The working model of the logistic GREG, for a 0/1 response. It needs population rows and an intercept.

    Args:
        model: A `FixedModel`, `GreedyModel` or `LassoModel`, whose selection rule is applied to the logistic
            regression.
    """

    model: Any
    selects: ClassVar[bool] = True
    """A fixed model is also refitted without each fold, since its held-out residuals have no closed form."""

    def fit(self, rows: Rows, weights: Array, moments: Moments, is_rough: Parameter = False) -> LogisticFit:
        """Select and fit the model.

        Args:
            rows: The sample.
            weights: The weight of each row.
            moments: The moments of `rows` under `weights`.
            is_rough: Whether to use a coarse tolerance, which is sufficient for held-out residuals.

        Returns:
            The fit.
        """
        model = self.model
        solver = _LogisticSolver(rows, weights, moments)
        if isinstance(model, FixedModel):
            fit = solver.fit(model.columns, solver.null_coefficients, model.ridge, None, is_rough)
        elif isinstance(model, LassoModel):
            lassos = (model.lasso * model.factors).astype(weights.dtype)
            fit = solver.fit(model.columns, solver.null_coefficients, model.ridge, lassos, is_rough)
        else:
            search_fit = solver.run_greedy_search(model, model.search.start(moments.correlations).terms)
            fit = solver.fit(search_fit.swept.columns, search_fit.coefficients, model.ridge, None, is_rough)
        return LogisticFit(fit.coefficients, fit.swept.columns)

    def fit_each(self, training: Training) -> LogisticFit:
        """Choose and fit the model on the whole sample, and then without each fold.

        Args:
            training: The sample and its folds.

        Returns:
            A batch of fits.
        """

        def fit_subsample(fit_index: Array, moments: Moments) -> LogisticFit:
            return self.fit(training.rows, training.weights_of(fit_index), moments, is_rough=fit_index > 0)

        return vmap(fit_subsample)(training.positions, training.moments)

    def on_columns(self, columns: Array) -> "LogisticModel":
        """Fix the selected columns.

        Args:
            columns: A mask of the selected columns.

        Returns:
            A model restricted to `columns`, with the same penalties.
        """
        if isinstance(self.model, LassoModel):
            return LogisticModel(replace(self.model, columns=columns))
        return LogisticModel(FixedModel(columns, self.model.ridge))
