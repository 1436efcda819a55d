"""The host-side greedy loop, which records every visited model, and its least-squares step."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxsel._core.progress import track_progress
from jaxsel._runtime.arrays import Array, xp
from jaxsel._runtime.dispatch import Stage, dispatch
from jaxsel._runtime.kernels import kernel
from jaxsel._runtime.precision import compute_context
from jaxsel._runtime.sharding import copy_to_device, fetch_to_host
from jaxsel.regression.criteria import Criterion
from jaxsel.regression.linear.factor import Factor, drop_aliased_columns, find_independent_columns, solve_upper
from jaxsel.regression.linear.subset_fits import ALIASING_TOLERANCE
from jaxsel.regression.linear.sweep import Correlations, SweepState
from jaxsel.regression.search.greedy import GreedySearch, Walk

_MIN_RELATIVE_PIVOT = 1e-3
"""Sweeps are accurate if every diagonal entry of the R factor, including that of the response, is at least this."""


class GreedyPath(NamedTuple):
    """The models visited by a greedy search, in order.

    Attributes:
        terms: A models x terms mask.
        columns: A models x columns mask that excludes aliased columns.
        ran_out_of_rows: Whether the row count, rather than the criterion, stopped the search.
    """

    terms: np.ndarray
    columns: np.ndarray
    ran_out_of_rows: bool = False


class PathEntry[State](NamedTuple):
    """One model on a greedy path.

    Attributes:
        terms: Its term mask.
        columns: The mask of its non-aliased columns.
        state: The family-specific data needed to take the next step.
    """

    terms: np.ndarray
    columns: np.ndarray
    state: State


def iterate_greedy_path[State](
    start: PathEntry[State], take_step: Callable[[PathEntry[State]], PathEntry[State]]
) -> Iterator[PathEntry[State]]:
    """Yield `start`, then the result of each `take_step`, until a step returns a model that was already visited.

    A step ends the search by returning its input. The same check ends a cycle caused by rounding error.
    """
    visited: set[bytes] = set()
    entry = start
    with track_progress("Greedy search", None) as report:
        while (key := entry.terms.tobytes()) not in visited:
            visited.add(key)
            report(len(visited))
            yield entry
            entry = take_step(entry)


def is_well_conditioned(factor: Factor) -> Array:
    """Return whether sweeps are accurate, for one factor or each of a batch. False if any column is aliased."""
    return np.abs(np.linalg.diagonal(factor.triangle)).min(-1) >= _MIN_RELATIVE_PIVOT


def _compute_sweep_state(factor: Factor, column_mask: np.ndarray) -> SweepState:
    """Compute the swept matrix by QR projection, which avoids the squared condition number of the correlations."""
    triangle = np.asarray(factor.triangle)[: int(factor.rows)]
    indices = np.flatnonzero(column_mask)
    basis, upper = np.linalg.qr(triangle[:, indices])
    projections = basis.T @ triangle
    residuals = triangle - basis @ projections
    root = solve_upper(upper, np.eye(len(indices)))
    matrix = residuals.T @ residuals
    matrix[indices] = root @ projections
    matrix[:, indices] = matrix[indices].T
    matrix[np.ix_(indices, indices)] = -root @ root.T
    return SweepState(matrix, column_mask)


def get_initial_model(factor: Factor, search: GreedySearch) -> tuple[np.ndarray, np.ndarray]:
    """Return the term mask of the initial model, and the mask of its non-aliased columns."""
    space = search.space
    forced = np.flatnonzero(space.forced_in[space.column_terms])
    free = np.flatnonzero(space.free[space.column_terms] & search.starts_full)
    columns = find_independent_columns(factor, np.concatenate([forced, free]))
    return space.add_prerequisites(space.terms_with(columns) | space.forced_in), columns


@kernel()
def _take_step(
    search: GreedySearch, walk: Walk, table: Correlations, criterion: Criterion, variance: Array, to_the_end: bool
) -> Walk:
    """Return the state after the best move from `walk`."""
    walk = search.scored(walk, table, criterion, variance)
    start = walk._replace(score=xp.full_like(walk.score, np.inf)) if to_the_end else walk
    return search.step(start, table, criterion, variance)


@kernel()
def _is_row_limited(search: GreedySearch, walk: Walk, table: Correlations) -> Array:
    return search.ran_out_of_rows(walk, table)


def compute_greedy_path(
    factor: Factor, search: GreedySearch, criterion: Criterion, to_the_end: bool = False
) -> GreedyPath:
    """Run a least-squares greedy search. With `to_the_end`, continue while any move is allowed.

    It takes the same `GreedySearch.step` as the traced loop in `GreedySearch.__call__`, which can neither return a
    path of data-dependent length nor refactor an ill-conditioned fit on the host.
    """
    full_rank_factor = drop_aliased_columns(factor)
    variance = np.asarray(full_rank_factor.full_variance)
    table = Correlations.of(factor)
    should_refactor = not is_well_conditioned(full_rank_factor)
    if should_refactor:
        table = replace(table, tolerance=np.asarray(ALIASING_TOLERANCE**2), least_residual=np.asarray(1e-28))

    def take_step(entry: PathEntry[Walk]) -> PathEntry[Walk]:
        state = _take_step(search, entry.state, table, criterion, variance, to_the_end)
        terms, columns = fetch_to_host((state.terms, state.swept.columns))
        if should_refactor and (terms != entry.terms).any():
            state = state._replace(swept=_compute_sweep_state(factor, columns))
        return PathEntry(terms, columns, state)

    terms, columns = get_initial_model(factor, search)
    start = PathEntry(terms, columns, Walk(terms, _compute_sweep_state(factor, columns), np.zeros(()), np.array(True)))
    term_masks, column_masks = [], []
    with compute_context(), dispatch(Stage.GREEDY_SEARCH, factor.columns):
        table = copy_to_device(table)
        for entry in iterate_greedy_path(start, take_step):
            term_masks.append(entry.terms)
            column_masks.append(entry.columns)
        is_row_limited = bool(_is_row_limited(search, entry.state, table))
    return GreedyPath(np.array(term_masks), np.array(column_masks), is_row_limited)
