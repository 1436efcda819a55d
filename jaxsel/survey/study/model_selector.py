"""Model selection for many linear strategies on one sample, with shared computation done once.

Strategies that differ only in their array values run in one compiled loop. A forward search resumes from the result for
a larger penalty, and all lasso penalties share one path.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import equinox as eqx
import jax

from jaxsel._runtime.arrays import Array, xp
from jaxsel._runtime.control_flow import map_sequentially, scan, vmap
from jaxsel._runtime.trees import tree_concatenate, tree_take
from jaxsel.regression.criteria import Criterion
from jaxsel.regression.linear.sweep import SweepState
from jaxsel.regression.penalized.lasso import solve_lasso_path
from jaxsel.regression.search.greedy import GreedySearch, Walk
from jaxsel.survey.folds import Training
from jaxsel.survey.greg import Moments
from jaxsel.survey.working_models.choice import Choice, GreedyModel, WorkingModel, build_search_choice, take_first
from jaxsel.survey.working_models.lasso import LassoModel, build_lasso_choice

_MIN_WARM_START_COLUMNS = 16


class SettingChoices(NamedTuple):
    """The models that the linear settings selected on one sample.

    Attributes:
        moments: The moments of the full sample.
        choices: The choices, stacked along a leading axis of settings.
        slopes: The standardised slopes of each setting, if selection already computed all of them.
    """

    moments: Moments
    choices: Choice
    slopes: Array | None = None


def _get_structure(strategy: Any) -> Any:
    arrays, static = eqx.partition(strategy, eqx.is_array)
    return jax.tree.structure(strategy), jax.tree.leaves(static), [leaf.shape for leaf in jax.tree.leaves(arrays)]


def group_by_structure(strategies: Sequence[Any]) -> list[list[Any]]:
    """Group consecutive strategies that differ only in their array values."""
    return [list(group) for _, group in groupby(strategies, _get_structure)]


def add_batch_axis(tree: Any) -> Any:
    """Add a leading axis of length 1 to every leaf of `tree`."""
    return jax.tree.map(lambda leaf: xp.asarray(leaf)[None], tree)


def scan_modules(step: Callable[[Any, Any], tuple[Any, Any]], state: Any, modules: Sequence[Any]) -> Any:
    """Scan `step` over `modules`, which have equal structure, and stack the outputs."""
    if len(modules) == 1:
        return add_batch_axis(step(state, modules[0])[1])
    arrays, static = zip(*(eqx.partition(module, eqx.is_array) for module in modules), strict=True)
    # The index array defines the scan length even if the modules contain no arrays.
    batch = jax.tree.map(lambda *leaves: xp.stack(leaves), *arrays), xp.arange(len(modules))
    return scan(lambda state, member: step(state, eqx.combine(member[0], static[0])), state, batch)[1]


class ModelSelector:
    """Selects models for one key variable, on the full sample and on the training set of each fold.

    To be stackable, each `Choice` has a ridge for every column, and the fit of the full sample only.

    Args:
        search: The search that is run with each criterion.
        training: The moments of the full sample and of the training sets.
        requires_exact_fit: Whether the fit must be on the selected columns. Otherwise it is only a warm start.
    """

    def __init__(self, search: GreedySearch, training: Training, requires_exact_fit: bool) -> None:
        self._search = search
        self._training = training
        self._tables = training.moments.correlations
        self._full_table = take_first(self._tables)
        self._requires_exact_fit = requires_exact_fit
        self._empty_fit = SweepState(self._full_table.matrix, xp.zeros(len(self._full_table.matrix) - 1, bool))

    def _make_stackable(self, choices: Choice) -> Choice:
        columns, ridge, fits = choices
        if fits is not None:
            fit = take_first(fits)
        else:
            fit = self._full_table.fitted(columns[0]) if self._requires_exact_fit else self._empty_fit
        ridge = xp.broadcast_to(xp.asarray(ridge, self._full_table.matrix.dtype), columns.shape)
        return Choice(columns, ridge, add_batch_axis(fit))

    def _select_by_models(self, models: Sequence[WorkingModel]) -> Choice:
        return scan_modules(lambda _, model: (None, self._make_stackable(model.choose(self._training))), None, models)

    def _select_by_criteria(self, criteria: Sequence[Criterion]) -> Choice:
        search = self._search
        tables = self._tables
        # With one-column terms, the order in which a forward search adds them does not depend on k.
        if len(criteria) == 1 or search.direction != "forward" or set(search.space.term_widths) != {1}:
            return self._select_by_models([GreedyModel(search, criterion) for criterion in criteria])
        starts = vmap(search.start)(tables)

        def run_search(state: tuple[Walk, Array], criterion: Criterion) -> tuple[tuple[Walk, Array], Choice]:
            states, previous_penalty = state
            penalty = criterion.strictness(tables.rows)
            penalty = xp.nan * previous_penalty if penalty is None else penalty
            can_resume = xp.all(penalty <= previous_penalty)
            states = jax.tree.map(lambda last, start: xp.where(can_resume, last, start), states, starts)
            states = vmap(lambda table, search_state: search(table, criterion, search_state))(tables, states)
            return (states, penalty), self._make_stackable(build_search_choice(search, states))

        return scan_modules(run_search, (starts, xp.full_like(tables.rows, xp.inf)), criteria)

    def _fit_full_model(self, search_choices: Sequence[Choice]) -> Choice:
        """Fit all allowed columns. Wide tables warm-start from a search, unless aliasing makes the order matter."""
        space = self._search.space
        tolerance = self._full_table.tolerance
        allowed = ~space.forced_out[space.column_terms]
        fit = self._empty_fit
        if search_choices and len(allowed) >= _MIN_WARM_START_COLUMNS:
            warm_start = tree_take(search_choices[-1].least_squares, (-1, 0))
            continued = warm_start.toggle_columns(warm_start.columns != allowed, tolerance)
            has_all_columns = (continued.columns == allowed).all()
            fit = jax.tree.map(lambda new, old: xp.where(has_all_columns, new, old), continued, fit)
        fit = fit.toggle_columns(fit.columns != allowed, tolerance)
        columns = xp.broadcast_to(allowed, (len(self._tables.rows), len(allowed)))
        return add_batch_axis(self._make_stackable(Choice(columns, 0.0, add_batch_axis(fit))))

    def _select_along_lasso_path(self, model: LassoModel, ridges: Array) -> tuple[Choice, Array]:
        """Return the choices for each lasso penalty and ridge, and the slopes on the full sample."""

        def solve_for_ridge(ridge: Array) -> tuple[Choice, Array]:
            ends = vmap(lambda table: solve_lasso_path(table, model.lasso, ridge, model.factors, model.columns))(
                self._tables
            )

            def select_at_penalty(fit: SweepState, point: tuple[Array, Array]) -> tuple[SweepState, Choice]:
                lasso, slopes = point
                columns, ridges, _ = build_lasso_choice(slopes, lasso * model.factors, ridge)
                columns = columns | (model.columns & model.unpenalised)
                if self._requires_exact_fit:
                    fit = fit.toggle_columns(fit.columns != columns[0], self._full_table.tolerance)
                return fit, self._make_stackable(Choice(columns, ridges, add_batch_axis(fit)))

            # With ridge 0 the path ends at a least-squares fit, which is a warm start for the other penalties.
            has_no_ridge = xp.all(ridge == 0)
            warm_start = jax.tree.map(
                lambda end, empty: xp.where(has_no_ridge, end[0], empty), ends.swept, self._empty_fit
            )
            return scan(select_at_penalty, warm_start, (model.lasso, ends.slopes.swapaxes(0, 1)))[1], ends.slopes[0]

        results = map_sequentially(solve_for_ridge, ridges + model.ridge)
        count = len(model.lasso) * len(ridges)
        return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1).reshape(count, *leaf.shape[2:]), results)

    def __call__(
        self, strategies: Sequence[Any], lassos: LassoModel | None, ridges: Array, includes_full_model: bool
    ) -> SettingChoices:
        """Select for each strategy, then each lasso, crossed with `ridges`. The optional full model is last."""

        def select_for_group(group: list[Any]) -> Choice:
            select = self._select_by_models if isinstance(group[0], WorkingModel) else self._select_by_criteria
            return select(group)

        def expand_by_ridges(choices: Choice) -> Choice:
            count = len(choices.columns)
            choices = jax.tree.map(lambda leaf: xp.repeat(leaf, len(ridges), axis=0), choices)
            added = xp.tile(ridges.reshape(len(ridges), 1, -1), (count, 1, 1))
            return choices._replace(ridge=choices.ridge + added.astype(choices.ridge.dtype))

        groups = group_by_structure(strategies)
        search_choices = {index: select_for_group(group) for index, group in enumerate(groups) if group[0] is not None}
        lasso_choices, slopes = (None, None) if lassos is None else self._select_along_lasso_path(lassos, ridges)
        fitted = list(filter(None, [*search_choices.values(), lasso_choices]))
        full = self._fit_full_model(fitted) if includes_full_model or len(search_choices) < len(groups) else None
        parts = [
            expand_by_ridges(search_choices.get(index) or tree_concatenate([full] * len(group)))
            for index, group in enumerate(groups)
        ]
        choices = tree_concatenate(list(filter(None, [*parts, lasso_choices, full if includes_full_model else None])))
        if slopes is not None and includes_full_model:
            slopes = xp.vstack([slopes, tree_take(choices.least_squares, (-1, 0)).slopes])
        return SettingChoices(take_first(self._training.moments), choices, None if strategies else slopes)
