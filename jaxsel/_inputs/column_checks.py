"""Errors for constant columns, dependent columns and a perfect fit, which name the terms to remove."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from jaxsel._core.errors import InputError, quote_names
from jaxsel._formula.encoding import Encoding
from jaxsel._formula.parsing import Formula
from jaxsel.regression.linear.factor import Factor, drop_aliased_columns, find_independent_columns, solve_upper
from jaxsel.regression.linear.subset_fits import ALIASING_TOLERANCE
from jaxsel.regression.selection.linear_fitter import compute_rounding_fraction
from jaxsel.regression.space import ModelSpace

_MAX_REPORTED_TERMS = 20


class PerfectFitError(InputError):
    """The response is a linear function of the design columns named in `columns`."""

    columns: list[str]


def _format_removal_hint(formula: Formula, terms: list[int]) -> str:
    """Format `formula` without `terms`, as the end of an error message."""
    sources = [formula.format_source(formula.terms[term]) for term in terms]
    reduced_formula = " - ".join([formula.text, *sources])
    return "and the other terms like it, " * (len(sources) > 1) + f'as in "{reduced_formula}"'


def find_constant_columns(factor: Factor) -> np.ndarray:
    """Return the mask of the columns that vary only by rounding error. The last entry is the response."""
    return (np.abs(factor.triangle).max(0) == 0) | (compute_rounding_fraction(factor) >= 1)


def _find_dependent_terms(factor: Factor, column_to_term: np.ndarray) -> Iterator[int]:
    """Yield each term that depends on the earlier remaining terms. Removing them all leaves no aliased column."""
    columns = np.arange(factor.columns)
    while len(aliased := columns[~find_independent_columns(factor, columns)[columns]]):
        yield int(column_to_term[aliased[0]])
        columns = columns[column_to_term[columns] != column_to_term[aliased[0]]]


def check_independent_columns(factor: Factor, encoding: Encoding) -> None:
    """Raise for the first column that is constant or depends on earlier ones. The hint also removes later ones."""
    constant = find_constant_columns(factor)[:-1]
    triangle = np.asarray(factor.triangle)
    min_pivots = np.maximum(ALIASING_TOLERANCE, compute_rounding_fraction(factor)[:-1])
    if not (is_dependent := constant | (np.diagonal(triangle)[:-1] < min_pivots)).any():
        return
    column = int(is_dependent.argmax())
    names = np.array(encoding.names)
    column_to_term = np.repeat(np.arange(len(encoding.widths)), encoding.widths)
    dependent = islice(_find_dependent_terms(factor, column_to_term), _MAX_REPORTED_TERMS)
    removed = np.unique([column_to_term[column], *column_to_term[constant], *dependent]).tolist()[:_MAX_REPORTED_TERMS]
    hint = _format_removal_hint(encoding.formula, removed)
    if constant[column]:
        raise InputError(f"'{names[column]}' is constant. Remove it, {hint}.")
    loadings = np.abs(solve_upper(triangle[:column, :column], triangle[:column, column]))
    dependencies = names[:column][loadings > 1e-5 * loadings.max(initial=0)]
    raise InputError(
        f"'{names[column]}' is a linear combination of {quote_names(dependencies)}. Remove one of them, {hint}."
    )


def check_varying_terms(factor: Factor, encoding: Encoding, space: ModelSpace) -> None:
    """Raise for a term whose columns are all constant, unless it is forced out."""
    is_valid = space.terms_with(~find_constant_columns(factor)[:-1]) | space.forced_out
    if not is_valid.all():
        terms = np.flatnonzero(~is_valid)[:_MAX_REPORTED_TERMS].tolist()
        hint = _format_removal_hint(encoding.formula, terms)
        raise InputError(f"'{encoding.formula.labels[terms[0]]}' is constant. Remove it, {hint}.")


def check_nonzero_residual(factor: Factor, encoding: Encoding) -> None:
    """Raise `PerfectFitError` if the full model has residual degrees of freedom, but no residual."""
    full = drop_aliased_columns(factor)
    magnitudes = np.abs(full.slopes)
    if full.residual_df <= 0:
        return
    rounding_error = 8 * compute_rounding_fraction(full) @ np.append(magnitudes, 1)
    if abs(full.triangle[-1, -1]) < rounding_error:
        names = np.array(encoding.names)[find_independent_columns(factor, np.arange(factor.columns))]
        columns = names[magnitudes > 1e-9 * magnitudes.max()].tolist()
        error = PerfectFitError(
            f"'{encoding.formula.response_label}' is fitted perfectly by {quote_names(columns)}, so the error variance "
            "cannot be estimated. Remove any term that is computed from the response."
        )
        error.columns = columns
        raise error
