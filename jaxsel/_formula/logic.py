"""Comparisons and logical operators, with R's three-valued logic.

A comparison that cannot match, by type or by level, raises `InputError`.
"""

import re
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError
from jaxsel._formula.levels import LevelIndex, format_levels, parse_number, require_level
from jaxsel._formula.values import (
    DeclaredFactor,
    create_labels,
    expand_levels,
    find_missing,
    has_numeric_codes,
    to_labels,
    to_list,
    to_logical,
    to_numbers,
)

_EQUALITIES = (np.equal, np.not_equal)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T].*)?")


def negate(value: Any) -> Any:
    """R's `!`."""
    numbers = to_numbers(value)
    return to_logical(numbers == 0, np.isnan(numbers))


def apply_and(left: Any, right: Any) -> Any:
    """R's `&`: false where either operand is false, even if the other is missing."""
    left, right = to_numbers(left), to_numbers(right)
    is_false = (left == 0) | (right == 0)
    return to_logical(~is_false, (np.isnan(left) | np.isnan(right)) & ~is_false)


def apply_or(left: Any, right: Any) -> Any:
    """R's `|`: true where either operand is true, even if the other is missing."""
    return negate(apply_and(negate(left), negate(right)))


def _align_with_constant(labels: pd.Categorical, constant: Any, is_equality: bool) -> tuple[Any, Any]:
    levels = labels.categories.tolist()
    if is_equality or (labels.ordered and (isinstance(constant, str) or not has_numeric_codes(labels))):
        return expand_levels(labels, range(len(levels))), require_level(levels, constant)
    if has_numeric_codes(labels):
        is_label = isinstance(constant, str) and (constant in levels or parse_number(constant) is None)
        return to_numbers(labels), parse_number(levels[require_level(levels, constant)] if is_label else constant)
    if all(_ISO_DATE.fullmatch(str(text)) for text in (constant, *levels)):
        times = pd.to_datetime([str(text) for text in (constant, *levels)], format="ISO8601", utc=True)
        return expand_levels(labels, (times[1:] - times[0]).total_seconds()), 0
    raise InputError(f"The levels {format_levels(levels)} have no order. Use == or %in%, or an ordered Categorical.")


def _align_labels(left: pd.Categorical, right: pd.Categorical, is_equality: bool) -> tuple[Any, Any]:
    if has_numeric_codes(left) and has_numeric_codes(right):
        return to_numbers(left), to_numbers(right)
    left_levels, right_levels = left.categories.tolist(), right.categories.tolist()
    indices = list(map(LevelIndex(left_levels).find_index, right_levels))
    if max(indices, default=0) < 0 or not (is_equality or (left.ordered and min(indices, default=0) >= 0)):
        raise InputError(
            f"The levels {format_levels(left_levels)} cannot be compared with {format_levels(right_levels)}."
        )
    return expand_levels(left, range(len(left_levels))), expand_levels(right, indices)


def _align_operands(left: Any, right: Any, is_equality: bool) -> tuple[Any, Any]:
    """Convert both operands to numbers that compare as the operands do."""
    if isinstance(left, pd.Categorical) and isinstance(right, pd.Categorical):
        return _align_labels(left, right, is_equality)
    if isinstance(right, pd.Categorical) or (isinstance(left, str) and not isinstance(right, str)):
        return _align_operands(right, left, is_equality)[::-1]
    if isinstance(left, pd.Categorical) and not isinstance(right, np.ndarray):
        return _align_with_constant(left, right, is_equality)
    if isinstance(right, str):
        if (number := parse_number(right)) is None or np.isnan(number):
            levels = to_labels(np.atleast_1d(to_numbers(left))).categories.tolist()
            raise InputError(f"The text {right!r} is compared with the numbers {format_levels(levels)}.")
        right = number
    return to_numbers(left), to_numbers(right)


def _unwrap_factor(value: Any) -> Any:
    """A factor of numbers compares as those numbers, since its levels depend on which rows are evaluated."""
    if not isinstance(value, DeclaredFactor):
        return value
    is_numeric = all(isinstance(level, int | float) for level in value.values.categories.tolist())
    return to_numbers(value.values) if is_numeric else value.values


def compare(operator: np.ufunc, left: Any, right: Any) -> Any:
    """Apply a comparison such as `np.less`. The result is missing where either operand is."""
    left, right = _unwrap_factor(left), _unwrap_factor(right)
    for value in (left, right):
        if type(value) is list:
            raise InputError("A column cannot be compared with a list. Use %in%.")
        if value is None or (isinstance(value, float) and np.isnan(value)):
            raise InputError("A comparison with a missing value is never true. Use is.na().")
    left, right = _align_operands(left, right, operator in _EQUALITIES)
    return to_logical(operator(left, right), np.isnan(left) | np.isnan(right))


def match_any(x: Any, values: Any) -> Any:
    """R's `%in%`, which is false for a missing value unless `values` lists NA."""
    is_missing = find_missing(x)
    masks = (is_missing if pd.isna(value) else compare(np.equal, x, value) == 1 for value in to_list(values))
    return reduce(np.logical_or, masks, np.zeros_like(is_missing))


def is_in(x: Any, values: Any) -> Any:
    """`x in values` and `x.isin(values)`, which are missing where `x` is."""
    return to_logical(match_any(x, values), find_missing(x))


def is_between(x: Any, left: Any, right: Any) -> Any:
    """Whether `left <= x <= right`."""
    return apply_and(compare(np.greater_equal, x, left), compare(np.less_equal, x, right))


def select_values(test: Any, yes: Any, no: Any) -> Any:
    """R's `ifelse`: missing where `test` is, or where the selected branch is."""
    test = to_numbers(test)
    branches = [to_labels(value) if isinstance(value, DeclaredFactor) else value for value in (yes, no)]
    has_text = any(isinstance(value, str) for value in branches)
    columns = [value for value in branches if isinstance(value, pd.Categorical)]
    if not has_text and len(columns) < 2 and all(map(has_numeric_codes, columns)):
        return np.where(np.isnan(test), np.nan, np.where(test != 0, *map(to_numbers, branches)))[()]
    # The levels come from both branches, so that they do not depend on which rows are evaluated.
    factors = [to_labels(value if np.ndim(value) else np.array([value], object)) for value in branches]
    levels = [level for factor in factors for level in factor.categories.tolist()]
    levels = list(dict.fromkeys(level if isinstance(level, str) else str(level) for level in levels))
    if not columns:
        levels.sort()
    indices = {level: index for index, level in enumerate(levels)}
    codes = [expand_levels(factor, [indices[str(level)] for level in factor.categories]) for factor in factors]
    return create_labels(np.nan_to_num(select_values(test, *codes), nan=-1).astype(int), levels)


def fill_missing(x: Any, value: Any) -> Any:
    """Replace the missing values of `x` by `value`."""
    return select_values(~find_missing(x), x, value)
