"""The interface of linear working models, and the fixed and greedy models."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
from jaxtyping import Bool

from jaxsel._core.errors import InputError
from jaxsel._runtime.arrays import Array, Parameter, to_parameter_array, xp
from jaxsel._runtime.control_flow import vmap
from jaxsel._runtime.modules import Module
from jaxsel.regression.criteria import Criterion
from jaxsel.regression.linear.sweep import Correlations, SweepState
from jaxsel.regression.search.greedy import GreedySearch, Walk
from jaxsel.survey.folds import Training


class Choice(NamedTuple):
    """The output of a working model.

    Attributes:
        columns: A mask of the columns to calibrate on. A column that is aliased with the others is excluded.
        ridge: The penalty on squared standardised slopes: a scalar, or one value per column.
        least_squares: The unpenalised fit on `columns`, if available. It is used only as a warm start.
    """

    columns: Bool[Array, "... columns"]
    ridge: Parameter = 0.0
    least_squares: SweepState | None = None


class WorkingModel(Module):
    """The base class of working models. Implement `__call__`, or `choose` if the model needs the rows."""

    selects: ClassVar[bool] = True
    """Whether the choice depends on the response, so that it must be repeated without each fold."""

    def __call__(self, table: Correlations) -> Choice:
        """Select the columns for one sample, or for the rows outside one fold.

        Args:
            table: The weighted correlations of `[x, y]`.

        Returns:
            The column mask and an optional ridge.
        """
        raise NotImplementedError("A WorkingModel must define __call__ or choose.")

    def choose(self, training: Training) -> Choice:
        """Choose the columns for the whole sample, and then without each fold.

        Args:
            training: The sample and its folds.

        Returns:
            A batch of choices, each with a ridge for every column.
        """
        return choose_for_tables(self, training.moments.correlations)


class FixedModel(WorkingModel):
    """Calibrate on the same columns in every sample.

    Args:
        columns: A mask of the columns.
        ridge: The penalty on squared standardised slopes.
    """

    columns: Bool[Array, " columns"]
    ridge: Parameter = eqx.field(converter=to_parameter_array, default=0.0)
    selects: ClassVar[bool] = False

    def __call__(self, table: Correlations) -> Choice:
        return Choice(self.columns, self.ridge)


class GreedyModel(WorkingModel):
    """Calibrate on the terms that a forward, backward or stepwise search selects.

    Args:
        search: The direction, and the models to search.
        criterion: The score of a model.
        ridge: The penalty on squared standardised slopes, which is applied after the search.
    """

    search: GreedySearch
    criterion: Criterion
    ridge: Parameter = eqx.field(converter=to_parameter_array, default=0.0)

    def __call__(self, table: Correlations) -> Choice:
        return build_search_choice(self.search, self.search(table, self.criterion), self.ridge)


def build_search_choice(search: GreedySearch, walk: Walk, ridge: Parameter = 0.0) -> Choice:
    """Convert the final state `walk` of a search, or a batch of states, to a `Choice`."""
    return Choice(walk.terms[..., search.space.column_terms], ridge, walk.swept)


def take_first(batch: Any) -> Any:
    """Return index 0 of a batch of moments or choices, which is the entry for the whole sample."""
    return jax.tree.map(lambda leaf: leaf[0], batch)


def normalise_choice(choice: Choice, table: Correlations) -> Choice:
    """Validate `choice`, and convert it to arrays with one ridge per column."""
    columns = xp.asarray(choice.columns)
    if columns.shape != (len(table.matrix) - 1,) or columns.dtype != bool:
        raise InputError(
            f"model must return a mask of true and false for the {len(table.matrix) - 1} columns, but "
            f"Choice.columns has shape {columns.shape} and dtype {columns.dtype}."
        )
    ridges = xp.broadcast_to(xp.asarray(choice.ridge, table.matrix.dtype), columns.shape)
    return Choice(columns, ridges, choice.least_squares)


def choose_for_tables(model: WorkingModel, tables: Correlations) -> Choice:
    """Apply a working model to a batch of tables."""
    return vmap(lambda table: normalise_choice(model(table), table))(tables)


def merge_choices(choices: Sequence[Choice]) -> Choice:
    """Return the union of the columns of `choices`, each with its minimum ridge among those that include it."""
    columns = xp.stack([choice.columns for choice in choices])
    ridges = xp.where(columns, xp.stack([choice.ridge for choice in choices]), xp.inf).min(0)
    return Choice(columns.any(0), xp.where(columns.any(0), ridges, 0))


def refit_with_ridge(table: Correlations, columns: Array, ridge: Array, warm_start: SweepState) -> SweepState:
    """Fit `columns` with `ridge`. If `ridge` is 0, the sweeps start from the least-squares fit `warm_start`."""
    has_ridge = (ridge != 0).any()
    unswept = table.matrix + xp.diag(xp.append(xp.broadcast_to(ridge, columns.shape), 0).astype(table.matrix.dtype))
    start = SweepState(xp.where(has_ridge, unswept, warm_start.matrix), warm_start.columns & ~has_ridge)
    is_varying = xp.diagonal(table.matrix)[:-1] > 0
    return start.toggle_columns((columns & is_varying) != start.columns, table.tolerance)
