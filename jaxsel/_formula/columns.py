"""Convert one column of a table to the numbers or labels that an expression reads."""

from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError
from jaxsel._formula.levels import LevelIndex
from jaxsel._formula.parsing import quote_name
from jaxsel._formula.values import create_labels, has_numeric_codes, to_labels, to_numbers
from jaxsel._io.arrow import convert_arrow_column
from jaxsel._io.cells import (
    ValueLabel,
    check_label_spellings,
    check_spreadsheet_errors,
    check_stray_text,
    factorize_text,
    has_interval_labels,
    is_plain_numeric,
    is_text,
    to_numeric_array,
)
from jaxsel._io.source import check_merged_labels, find_merged_labels, read_source_labels


@lru_cache(16)  # Creating the type takes longer than reading a short column, and many columns can share their levels.
def _create_text_dtype(labels: tuple[str, ...]) -> pd.CategoricalDtype:
    return pd.CategoricalDtype(pd.Index(labels, object))


def read_column(
    name: str, column: pd.Series, is_declared_factor: bool, is_plain: bool, has_fitted_levels: bool
) -> np.ndarray | pd.Categorical:
    """Convert a column to numbers or labels.

    Args:
        name: The column's name.
        column: Its values.
        is_declared_factor: Whether the formula wraps it in C().
        is_plain: Whether the formula uses it without a function, so that its type decides whether it is a factor.
        has_fitted_levels: Whether its labels are later checked against fitted levels.

    Returns:
        An array of numbers, or labels.
    """
    if is_plain_numeric(column.dtype) and not is_declared_factor:
        return to_numeric_array(name, column)
    column = convert_arrow_column(column)
    infers_type = is_plain and not is_declared_factor and not has_fitted_levels
    if isinstance(column.dtype, pd.CategoricalDtype):
        if not column.dtype.categories.inferred_type.startswith("mixed"):
            return column.array
        # pandas makes a numeric column of SPSS or Stata categorical if just one of its values has a label.
        column = column.astype(object)
    kind = pd.api.types.infer_dtype(column) if is_text(column) or is_declared_factor else None
    if kind in ("string", "mixed", "mixed-integer"):
        codes, labels = factorize_text(column)
        check_spreadsheet_errors(name, column, labels)
        if infers_type and not all(label[:1].isalpha() for label in labels) and not has_interval_labels(column):
            check_stray_text(name, column, f" If it is a factor, write C({quote_name(name)}).")
        if not is_declared_factor and not has_fitted_levels:
            check_label_spellings(name, labels, f" If they are different levels, write C({quote_name(name)}).")
        return pd.Categorical.from_codes(codes, dtype=_create_text_dtype(tuple(labels)), validate=False)
    if is_declared_factor and kind == "integer":
        # Long identifiers would merge as floats.
        return column.to_numpy() if column.dtype == np.int64 else pd.Categorical(column)
    if column.dtype.kind == "M" or kind == "date":
        if infers_type:
            raise InputError(
                f"Column '{name}' must hold numbers, but it holds dates. Leave it out, turn it into days, or if it is "
                f"a factor write C({quote_name(name)})."
            )
        return pd.Categorical(column)
    return to_numeric_array(name, column)


def split_merged_labels(table: pd.DataFrame, name: str, values: Any, is_plain: bool) -> Any:
    """Return a file's column as labels if it spells one number in two ways, such as 1.1 and 1.10, or else `values`."""
    if is_plain:
        check_merged_labels(table, name)
    if not find_merged_labels(table, name):
        return values
    if (labels := read_source_labels(table, name)) is None:
        check_merged_labels(table, name, " Or keep the index of jaxsel.read, which identifies each row's spelling.")
        return values
    return create_labels(np.where(np.isnan(values), -1, labels.codes), labels.categories).remove_unused_categories()


def conform_column(table: pd.DataFrame, name: str, values: Any, fitted_dtype: Any, is_declared_factor: bool) -> Any:
    """Give a column of another table the type that it had in the fitted table.

    Args:
        table: The other table.
        name: The column's name.
        values: The column, from `read_column`.
        fitted_dtype: Its type in the fitted table.
        is_declared_factor: Whether the formula wraps it in C().

    Returns:
        Numbers, or labels whose levels are the fitted ones followed by any new ones.
    """
    if not isinstance(fitted_dtype, pd.CategoricalDtype):
        if isinstance(values, np.ndarray) or is_declared_factor:
            return values
        return to_numbers(values) if has_numeric_codes(values) else to_numeric_array(name, table[name])
    fitted_levels = fitted_dtype.categories.tolist()
    if isinstance(values, np.ndarray) and any(isinstance(level, str) for level in fitted_levels):
        source_labels = read_source_labels(table, name)
        values = values if source_labels is None else source_labels
    labels = to_labels(values)
    level_index = LevelIndex(fitted_levels)
    new_levels: list[Any] = []
    indices = []
    for level in labels.categories.tolist():
        index = level_index.find_index(level)
        is_missing = isinstance(level, ValueLabel) and pd.isna(level.code)
        if index < 0 and not is_missing:
            index = len(fitted_levels) + len(new_levels)
            new_levels.append(level)
        indices.append(index)
    return create_labels(np.array([*indices, -1])[labels.codes], fitted_levels + new_levels, fitted_dtype.ordered)
