"""Validation of the options that several entry points share: criteria, searches, the model space and weights."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, quote_names, validate_choice, validate_integer, validate_non_negative
from jaxsel._formula.encoding import Encoding
from jaxsel._formula.variables import check_finite_columns
from jaxsel._io.cells import format_row, to_numeric_array
from jaxsel._io.read import resolve_column
from jaxsel.regression.criteria import CRITERIA, CoefficientPenalty, Criterion, InformationCriterion, extended_bic
from jaxsel.regression.search.custom import Search
from jaxsel.regression.search.greedy import DIRECTIONS, GreedySearch
from jaxsel.regression.space import ModelSpace

Terms = str | Sequence[str] | None

SEARCHES = ("exhaustive", *DIRECTIONS)

WEIGHT_TYPES = ("sampling", "precision", "frequency")

_CRITERION_NAMES = ("auto", *CRITERIA, "ebic")


def validate_boolean(option: str, value: Any) -> bool:
    """Raise unless `value` is a boolean. A string such as "no" would otherwise be truthy."""
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{option} must be True or False, not {value!r}.")
    return bool(value)


def _count_free_columns(space: ModelSpace) -> int:
    return int(space.widths[space.free].sum())


def resolve_auto_criterion(criterion: Any, space: ModelSpace, row_count: int) -> Any:
    """Resolve "auto" to "ebic" if the free columns exceed half of `row_count`, and otherwise to "bic"."""
    if get_criterion_name(criterion) != "auto":
        return criterion
    return "ebic" if 2 * _count_free_columns(space) > row_count else "bic"


def build_criterion(
    criterion: Any, coef_penalty: float = 0.0, *, space: ModelSpace | None = None, rows: int | None = None
) -> Criterion:
    """Build a criterion from a name, a number k or a module, and add `coef_penalty` if it is nonzero.

    "ebic" requires `space`. "auto" requires `space` and the row count `rows`.
    """
    if space is not None and rows is not None:
        criterion = resolve_auto_criterion(criterion, space, rows)
    if isinstance(criterion, Criterion):
        base = criterion
    elif isinstance(criterion, numbers.Real):
        base = InformationCriterion(validate_non_negative("A numeric criterion", criterion))
    elif not isinstance(criterion, str):
        raise InputError(
            f"criterion must be one of {', '.join(_CRITERION_NAMES)}, a number or a Criterion, not {criterion!r}."
        )
    elif criterion.lower() == "cv":
        raise InputError('criterion="cv" works only in select. Use "aic", which also estimates prediction error.')
    elif criterion.lower() == "ebic" and space is not None:
        base = extended_bic(_count_free_columns(space))
    else:
        base = CRITERIA[validate_choice("criterion", criterion.lower(), CRITERIA if rows is None else _CRITERION_NAMES)]
    return CoefficientPenalty(base, coef_penalty) if validate_non_negative("coef_penalty", coef_penalty) else base


def get_criterion_name(criterion: Any) -> str:
    """Return the display name of a `criterion` option."""
    if isinstance(criterion, numbers.Real):
        return f"k={criterion:.4g}"
    return str(criterion).lower() if isinstance(criterion, str | None) else type(criterion).__name__


def needs_full_model(criterion: Criterion | None) -> bool:
    """Return whether `criterion` requires more rows than columns. None, which keeps every term, does."""
    return criterion is None or criterion.needs_full_model


def build_search(space: ModelSpace, search: Any, start: str | None = None) -> GreedySearch | Search | None:
    """Build the search that the options `search` and `start` specify. Returns None for the exhaustive search."""
    if isinstance(search, GreedySearch):
        raise InputError(
            f'Pass a greedy search by name, as in search="{search.direction}". Its terms come from the formula.'
        )
    if isinstance(search, Search) or validate_choice("search", search, SEARCHES) == "exhaustive":
        if start is not None:
            raise InputError('start is for a greedy search. Remove it, or use search="stepwise".')
        return search if isinstance(search, Search) else None
    from_full = start is not None and validate_choice("start", start, ("null", "full")) == "full"
    if start is not None and search == ("forward" if from_full else "backward"):
        raise InputError(
            f'A {search} search cannot start from the {start} model. Use search="stepwise", or remove start.'
        )
    return GreedySearch(space, search, from_full)


def build_model_space(
    encoding: Encoding,
    *,
    force_in: Terms = None,
    force_out: Terms = None,
    max_size: int | None = None,
    hierarchy: bool = True,
    selects: bool = True,
) -> ModelSpace:
    """Build the space of allowed models. Pass `selects=False` if every term that is not forced out is kept."""
    formula = encoding.formula
    space = ModelSpace.of(
        encoding.widths,
        needs=encoding.get_prerequisites(validate_boolean("hierarchy", hierarchy)),
        force_in=formula.find_terms(force_in),
        force_out=formula.find_terms(force_out),
        max_size=None if max_size is None else validate_integer("max_size", max_size, 0),
    )
    if (is_conflicting := space.forced_in & space.forced_out).any():
        raise InputError(
            f"{quote_names(np.array(formula.labels)[is_conflicting])} would be both forced in and forced out. "
            "Forcing an interaction in also forces its margins in, and forcing a margin out also forces the "
            "interaction out."
        )
    if (forced_count := int(space.widths[space.forced_in].sum())) > space.max_size:
        raise InputError(f"force_in has {forced_count} columns, but max_size is {space.max_size}. Raise max_size.")
    encoding.check_shared_margins(space.forced_in if selects else ~space.forced_out, space.forced_out)
    return space


def validate_weight_type(weight_type: Any, weights: Any) -> str | None:
    """Validate `weight_type`. None, which requests the default, is returned unchanged."""
    if weight_type is None:
        return None
    if validate_choice("weight_type", weight_type, WEIGHT_TYPES) and weights is None:
        raise InputError(
            f'weight_type="{weight_type}" describes weights, but there are none. Pass weights, or remove weight_type.'
        )
    return str(weight_type)


def is_integer(values: np.ndarray) -> np.ndarray:
    """Return whether each value is an integer, up to rounding error."""
    return np.abs(values - np.round(values)) <= 1e-8 * np.abs(values)


def parse_weights(frame: pd.DataFrame, weights: Any) -> np.ndarray:
    """Convert `weights`, a column name or a value for each row, to a non-negative array with NaN for missing values."""
    column = resolve_column(frame, "weights", weights)
    values = to_numeric_array(str(column.name), column)
    check_finite_columns(np.where(np.isnan(values), 0, values)[:, None], [str(column.name)], range(len(frame)))
    if (values < 0).any():
        row = int((values < 0).argmax())
        raise InputError(f"Weights cannot be negative, but '{column.name}' is {values[row]:g} in {format_row(row)}.")
    return values
