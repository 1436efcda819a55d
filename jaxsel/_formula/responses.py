"""The left side of a formula: one response to fit, or several to estimate."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, quote_names
from jaxsel._formula.expressions import Expression, check_column_count
from jaxsel._formula.parsing import Formula
from jaxsel._formula.variables import Variables, check_finite_columns
from jaxsel._io.cells import format_row

_MAX_MAGNITUDE = 1e100


class Response(NamedTuple):
    """One response of a regression.

    Attributes:
        values: A number for each row. With `trials`, the proportion of successes.
        levels: For a response of two labels, the labels coded as 0 and 1.
        trials: For `cbind(successes, failures)`, their sum.
    """

    values: np.ndarray
    levels: tuple[Any, Any] | None = None
    trials: np.ndarray | None = None


class Responses(NamedTuple):
    """Several responses, with an indicator column for each level of a factor.

    Attributes:
        values: Table rows x columns. NaN where a response is missing, and 0 in the rows that were not requested.
        labels: The response that each column comes from.
        levels: The level that each column indicates, and None for a number.
    """

    values: np.ndarray
    labels: list[str]
    levels: list[Any]


def _validate_numeric_response(expression: Expression, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    if len(values) != 1:
        hint = ' Successes and failures need family="binomial".' if expression.text.startswith("cbind(") else ""
        raise InputError(f"The response '{expression.label}' must be one column of numbers.{hint}")
    check_finite_columns(values.T, [expression.label], rows)
    if not 1 / _MAX_MAGNITUDE < (np.abs(values).max(initial=0) or 1) < _MAX_MAGNITUDE:
        raise InputError(f"The response '{expression.label}' is too large or too small to square. Rescale it.")
    return values[0]


def _build_binomial_response(label: str, counts: np.ndarray, rows: np.ndarray) -> Response:
    check_finite_columns(counts.T, [label] * 2, rows)
    if (is_invalid := ((counts < 0) | (np.abs(counts - counts.round()) > 1e-8)).any(0)).any():
        row = is_invalid.argmax()
        raise InputError(
            f"'{label}' must hold counts of successes and of failures, but {format_row(rows[row])} has "
            f"{counts[0, row]:g} and {counts[1, row]:g}."
        )
    trials = counts.sum(0)
    return Response(counts[0] / np.maximum(trials, 1), trials=trials)


def evaluate_response(formula: Formula, variables: Variables, is_binomial: bool) -> Response:
    """Evaluate the response of a regression on complete rows.

    Args:
        formula: A formula with one response.
        variables: The columns that the response reads.
        is_binomial: Whether it may also be two labels, of which the second is the event, or successes and failures.

    Returns:
        The response as numbers.
    """
    expression = Expression(formula, formula.response)
    label = expression.label
    values = expression.fit(variables)
    if (levels := expression.levels) is None:
        if is_binomial and len(values) == 2:
            return _build_binomial_response(label, values, variables.rows)
        return Response(_validate_numeric_response(expression, values, variables.rows))
    if not is_binomial:
        hint = ' For a response of two labels, use family="binomial".' if len(levels) == 2 else ""
        hint += " For the codes of a Stata or SPSS file, use as.numeric() or --no-labels (labels=False in jaxsel.read)."
        raise InputError(
            f"The response '{label}' must hold numbers, not labels such as {quote_names(levels, 4)}.{hint}"
        )
    if len(levels) == 1:
        raise InputError(f"The response '{label}' has one value, '{levels[0]}', so no model can be fitted.")
    if len(levels) > 2:
        raise InputError(
            f"A binomial response has two labels, but '{label}' has {len(levels):,}: {quote_names(levels)}. "
            f"Merge some, or name the event, as in I({formula.format_source(formula.response)} == {levels[-1]!r})."
        )
    return Response(values.astype(float), (levels[0], levels[1]))


def build_response_matrix(
    formula: Formula, table: pd.DataFrame, *, rows: np.ndarray | None = None, keeps_missing: bool = False
) -> Responses:
    """Evaluate every response of a formula, such as "y1 + log(y2) + a_factor ~ 1".

    Args:
        formula: A formula with at least one response.
        table: The sample.
        rows: A mask of the rows that need values, if not all.
        keeps_missing: Whether a missing response gives NaN. Otherwise it is an error.

    Returns:
        A column for each numeric response, and one for each level of a factor, including levels absent from `rows`.
    """
    is_requested = np.ones(len(table), bool) if rows is None else rows
    blocks = []
    labels: list[str] = []
    levels: list[Any] = []
    for text in formula.responses or [formula.response]:
        expression = Expression(formula, text)
        variables = Variables.from_table(formula, [text], table, "sample")
        is_missing = np.zeros(len(table), bool)
        is_missing[is_requested] = expression.find_missing(variables.take_rows(is_requested))
        if is_missing.any() and not keeps_missing:
            raise InputError(
                f"'{expression.label}' is missing in {is_missing.sum():,} of the sample's rows, first in "
                f'{format_row(int(is_missing.argmax()))}. Impute the values, or use missing="exclude", which keeps the '
                "design and the weights and describes only the respondents."
            )
        variables = variables.take_rows(is_requested & ~is_missing)
        if not len(variables.rows):
            raise InputError(f"'{expression.label}' has no value in the rows of the sample that are in use.")
        values = expression.fit(variables, keeps_unused_levels=True)
        levels += expression.levels or [None]
        check_column_count(len(levels))
        if expression.levels is None:
            _validate_numeric_response(expression, values, variables.rows)
        block = np.zeros((len(levels) - len(labels), len(table)))
        block[:, variables.rows] = expression.encode(values, is_reduced=False)
        block[:, is_missing] = np.nan
        labels += [expression.label] * len(block)
        blocks.append(block)
    return Responses(np.concatenate(blocks).T, labels, levels)
