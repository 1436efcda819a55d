"""The types of value that an expression can have, and the conversions between them.

A numeric column is a float array with NaN for a missing value. A logical column is a bool array or, if it has a
missing value, a float array of 0, 1 and NaN. A column of labels is a `pandas.Categorical`. Constants are Python
scalars, and `c(...)` is a list.
"""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError
from jaxsel._formula.levels import format_levels, get_level_code


class DeclaredFactor(NamedTuple):
    """The value of `C(values, contrasts, levels=...)`. `reference` is the level that `relevel` moves to the front."""

    values: pd.Categorical
    contrasts: Any = None
    levels: Sequence[Any] | None = None
    reference: Any = None


class Basis(NamedTuple):
    """Several numeric columns, such as those of a spline.

    Attributes:
        values: Columns x rows.
        fields: The suffix of each column's name.
        spans_intercept: Whether the columns sum to a constant.
    """

    values: np.ndarray
    fields: list[Any]
    spans_intercept: bool = False


def has_numeric_codes(labels: pd.Categorical) -> bool:
    """Whether every level is a number, or is the value label of one."""
    return all(isinstance(get_level_code(level), numbers.Real) for level in labels.categories.tolist())


def expand_levels(labels: pd.Categorical, level_values: Any) -> np.ndarray:
    """Look up each row's level in `level_values`. A missing label gives NaN."""
    return np.append(np.asarray(level_values, float), np.nan)[labels.codes]


def to_numbers(value: Any) -> Any:
    """Convert to a float array or scalar. True is 1, and a column with value labels gives its codes."""
    if isinstance(value, np.ndarray):
        return value.astype(float, copy=False)
    if isinstance(value, numbers.Real | np.bool_):
        return np.float64(value)
    if isinstance(value, pd.Categorical):
        levels = value.categories.tolist()
        if not has_numeric_codes(value):
            raise InputError(f"Numbers are required, but the column has the levels {format_levels(levels)}.")
        return expand_levels(value, list(map(get_level_code, levels)))
    if isinstance(value, DeclaredFactor | Basis):
        raise InputError("One column of numbers is required, not a factor or a matrix.")
    raise InputError(f"A number or a column of numbers is required, not {value!r}.")


def to_logical(is_true: Any, is_missing: Any) -> Any:
    """Combine truth values with a mask of the rows in which they are unknown."""
    return np.where(is_missing, np.nan, is_true)[()] if np.any(is_missing) else is_true


def to_labels(value: Any) -> pd.Categorical:
    """Convert a column to labels. Numbers are sorted, and become integers if all are integral."""
    if isinstance(value, DeclaredFactor):
        value = value.values
    if isinstance(value, pd.Categorical):
        return value
    if not isinstance(value, np.ndarray):
        raise InputError("A factor needs one column, with a label for every row.")
    codes, levels = pd.factorize(value, sort=True)
    is_integral = levels.dtype == float and (levels % 1 == 0).all()
    return create_labels(codes, list(map(int, levels)) if is_integral else levels.tolist())


def create_labels(codes: np.ndarray, levels: Sequence[Any], is_ordered: bool = False) -> pd.Categorical:
    """Build a column from indices into `levels`, with -1 for a missing value. The levels keep their Python types."""
    return pd.Categorical.from_codes(codes, pd.Index(levels, object), is_ordered, validate=False)


def to_list(value: Any) -> list[Any]:
    """Convert a constant or a list of constants to a list."""
    items = value if type(value) is list else [value]
    if not all(isinstance(item, str | numbers.Real | np.bool_) for item in items):
        raise InputError("A list of constants is required, such as c(1, 2) or ['a', 'b'].")
    return items


def find_missing(value: Any) -> Any:
    """Return a mask of the rows in which a value is missing."""
    if isinstance(value, DeclaredFactor):
        return find_missing(value.values)
    if isinstance(value, Basis):
        return np.isnan(value.values).any(0)
    if isinstance(value, pd.Categorical):
        return value.codes < 0
    return np.False_ if isinstance(value, str) else np.isnan(to_numbers(value))
