"""Options whose value is a column or an expression, such as `where`. They use the formula evaluator."""

from typing import Any

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError
from jaxsel._formula.levels import format_levels
from jaxsel._formula.parsing import Formula
from jaxsel._formula.responses import build_response_matrix
from jaxsel._io.cells import to_numeric_array
from jaxsel._io.read import resolve_column


def _evaluate_expression(table: pd.DataFrame, option: str, text: str, is_required: np.ndarray) -> np.ndarray:
    try:
        formula = Formula(f"{{{text}}} ~ 1", table.columns)
        values, _, levels = build_response_matrix(formula, table, rows=is_required, keeps_missing=True)
    except InputError as error:
        cause = str(error).replace(f"The formula {f'{{{text}}} ~ 1'!r}", "The expression")
        raise InputError(f"{option}={text!r}: {cause}") from error
    if levels != [None]:
        raise InputError(f"{option}={text!r} must give numbers or true and false, not {format_levels(levels)}.")
    return values[:, 0]


def read_option_values(table: pd.DataFrame, option: str, value: Any, is_required: np.ndarray) -> tuple[str, np.ndarray]:
    """Read the label and the numeric values of a column name, an expression or an array.

    A row outside `is_required` gets 0, and a missing value gets NaN.
    """
    if isinstance(value, str) and value not in table.columns:
        return value, _evaluate_expression(table, option, value, is_required)
    column = resolve_column(table, option, value)
    return str(column.name), np.where(is_required, to_numeric_array(str(column.name), column), 0)


def read_subpopulation(table: pd.DataFrame, where: Any, is_used: np.ndarray) -> tuple[str | None, np.ndarray]:
    """Return the label of `where`, and its value in each row: 1, 0, or NaN if it is missing."""
    if where is None:
        return None, np.ones(len(table))
    label, values = read_option_values(table, "where", where, is_used)
    if not np.isin(np.nan_to_num(values), (0, 1)).all():
        raise InputError(f"where must be true or false in each row, as \"age >= 65\" is, but '{label}' is not.")
    if not (values == 1).any():
        raise InputError(f"'{label}' is true in no row that has a weight.")
    return label, values
