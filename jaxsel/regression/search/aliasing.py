"""Reduces an exact search with aliased columns, such as complete sets of dummies, to full-rank subproblems.

Branch and bound starts from the unique fit of the full model, which does not exist with aliased columns. Dropping an
aliased column would exclude every model that contains it. Instead, one row is appended for each aliased column, with a
small entry d in that column and a response of 0. This adds at most `(d * slope)^2` to a model's RSS, which is of the
order of the search's rounding error. The resulting models are then ranked by their unperturbed fits.

A redundant column then counts towards a model's size, which is harmless if the model without that column is also
searched. That does not hold for a multi-column term or a prerequisite of another term, so the problem is first split
into one that forces such a term in and one that forces it out.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from jaxsel.regression.linear.factor import (
    Factor,
    drop_aliased_columns,
    find_independent_columns,
    select_columns,
    solve_upper,
)
from jaxsel.regression.search.limits import SearchLimitError
from jaxsel.regression.space import ModelSpace

MAX_SUBPROBLEM_COUNT = 1024

_PERTURBATION = 1e-5
"""d, as a fraction of the norm of the full model's residual."""
_MIN_PERTURBATION = 5e-7


class FullRankSubproblem(NamedTuple):
    """A search over a subset of the terms, with linearly independent columns.

    Attributes:
        factor: The factor of its columns.
        columns: The indices of its columns in the original design.
        space: Its model space.
        terms: A mask of its terms among the original terms.
        parent_space: The original space, with the terms that were branched on forced in or out.
    """

    factor: Factor
    columns: np.ndarray
    space: ModelSpace
    terms: np.ndarray
    parent_space: ModelSpace

    def expand_term_masks(self, models: np.ndarray) -> np.ndarray:
        """Convert `models` to masks of the original terms, including prerequisites that contribute no column."""
        expanded = np.tile(self.parent_space.forced_in, (len(models), 1))
        expanded[:, self.terms] = models
        return self.parent_space.add_prerequisites(expanded)


def _find_nonredundant_columns(factor: Factor, space: ModelSpace) -> np.ndarray:
    """Return a mask of the columns independent of the forced terms and of the earlier columns of their term."""
    column_to_term = space.column_terms
    is_nonredundant = find_independent_columns(factor, np.flatnonzero(space.forced_in[column_to_term]))
    forced = np.flatnonzero(is_nonredundant)
    for term in np.flatnonzero(space.free):
        is_nonredundant |= find_independent_columns(factor, np.append(forced, np.flatnonzero(column_to_term == term)))
    return is_nonredundant


def _perturb_aliased_columns(factor: Factor, aliased: np.ndarray) -> Factor:
    perturbation = max(_PERTURBATION * abs(drop_aliased_columns(factor).triangle[-1, -1]), _MIN_PERTURBATION)
    rows = perturbation * np.eye(factor.columns + 1)[np.flatnonzero(aliased)]
    return replace(factor, triangle=np.linalg.qr(np.concatenate([factor.triangle, rows]), mode="r"))


def _find_collinear_columns(factor: Factor, aliased: np.ndarray) -> np.ndarray:
    """Return a mask of the aliased columns and the columns on which they depend linearly."""
    rank = int((~aliased).sum())
    triangle = select_columns(factor, np.argsort(aliased, kind="stable")).triangle
    loadings = solve_upper(triangle[:rank, :rank], triangle[:rank, rank:-1])
    is_collinear = aliased.copy()
    is_collinear[~aliased] = (np.abs(loadings) > 1e-6).any(1)
    return is_collinear


def _generate_subproblems(factor: Factor, space: ModelSpace) -> Iterator[FullRankSubproblem]:
    forced_in = np.flatnonzero(space.forced_in)
    forced_out = np.flatnonzero(space.forced_out)
    if (space.forced_in & space.forced_out).any() or space.forced_size > space.max_size:
        return
    columns = np.flatnonzero(_find_nonredundant_columns(factor, space))
    column_to_term = space.column_terms[columns]
    subset_factor = select_columns(factor, columns)
    aliased = ~find_independent_columns(subset_factor, np.arange(len(columns)))
    widths = np.bincount(column_to_term, minlength=len(space.widths))
    requires_branching = space.free & ((widths > 1) | space.needs.any(0))
    is_collinear = _find_collinear_columns(subset_factor, aliased)
    if len(branching_terms := column_to_term[is_collinear & requires_branching[column_to_term]]):
        term = branching_terms[widths[branching_terms].argmax()]
        for included, excluded in ((np.append(forced_in, term), forced_out), (forced_in, np.append(forced_out, term))):
            constraints = {"force_in": included, "force_out": excluded, "max_size": int(space.max_size)}
            yield from _generate_subproblems(factor, ModelSpace.of(space.widths, needs=space.needs, **constraints))
        return
    terms = widths > 0
    # Aliased levels of a forced term count towards max_size.
    max_size = int(space.max_size - (space.widths - widths)[forced_in].sum())
    needs = space.needs[np.ix_(terms, terms)]
    subspace = ModelSpace.of(
        widths[terms], needs=needs, force_in=np.flatnonzero(space.forced_in[terms]), max_size=max_size
    )
    yield FullRankSubproblem(_perturb_aliased_columns(subset_factor, aliased), columns, subspace, terms, space)


def build_full_rank_subproblems(factor: Factor, space: ModelSpace) -> list[FullRankSubproblem]:
    """Return subproblems whose union contains the best model of every rank."""
    subproblems = list(islice(_generate_subproblems(factor, space), MAX_SUBPROBLEM_COUNT + 1))
    if len(subproblems) > MAX_SUBPROBLEM_COUNT:
        raise SearchLimitError(
            f"Aliased multi-column terms split this exact search into more than {MAX_SUBPROBLEM_COUNT:,} "
            "subproblems. Fix some of those terms with force_in or force_out, or use a greedy search."
        )
    return subproblems
