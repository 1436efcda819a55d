"""The predictors of a comparison: the rows of a user's table, or normal columns with a stated correlation."""

import numbers
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, validate_integer
from jaxsel._core.text import split_outside_brackets
from jaxsel._formula.parsing import Formula, has_tilde
from jaxsel._inputs.problem import Problem
from jaxsel._inputs.problem_options import ProblemOptions, build_problem

MAX_DRAWN_COLUMNS = 5000
MAX_DESIGN_ELEMENTS = 10**8

_PLACEHOLDER_SEED = 0x5EED_C0DE_9E37_79B9
"""A common seed could reproduce a column that the user simulated, which would then fit the placeholder perfectly."""
_COLUMN_NAME = re.compile(r"`([^`]+)`|([^\W\d][\w.]*)")


class Predictors(NamedTuple):
    """The design of one setting.

    Attributes:
        table: The predictors' columns. If they are drawn, its values are placeholders.
        response: The name of the column that holds a simulated response.
        problem: The least-squares regression of a placeholder response, which defines the columns and the models.
        root: The lower Cholesky factor of the correlation matrix if the predictors are drawn, and otherwise None.
    """

    table: pd.DataFrame
    response: str
    problem: Problem
    root: np.ndarray | None = None


def _rename_response(formula: str, table: pd.DataFrame) -> tuple[str, pd.DataFrame, str]:
    """Return a formula whose response is a plain column, the table without that column, and the column's name.

    A response such as log(y) is simulated on the transformed scale, as a column named "log(y)".
    """
    if not isinstance(formula, str) or not has_tilde(formula):
        raise InputError(f'The formula must have a response and one "~", as in "y ~ x1 + x2", not {formula!r}.')
    if match := _COLUMN_NAME.fullmatch(split_outside_brackets(formula, "~")[0].strip()):
        name = match[1] or match[2]
        return formula, table.drop(columns=name, errors="ignore"), name
    parsed = Formula(formula, table.columns)
    name = parsed.response_label.replace("`", "")
    if name.startswith("cbind("):
        raise InputError('compare simulates one trial for each row. Name a single response, as in "y ~ a + b".')
    terms = [str(int(parsed.intercept)), *map(parsed.format_source, parsed.terms + parsed.offsets)]
    predictor_names = parsed.get_variables(parsed.terms + parsed.offsets).values()
    observed_names = set(parsed.get_variables(parsed.responses).values()).difference(predictor_names)
    return f"`{name}` ~ {' + '.join(terms)}", table.drop(columns=[*observed_names, name], errors="ignore"), name


def _build_predictors(formula: str, table: pd.DataFrame, options: ProblemOptions) -> Predictors:
    formula, table, response = _rename_response(formula, table)
    placeholder = np.random.default_rng(_PLACEHOLDER_SEED).standard_normal(len(table))
    problem = build_problem(formula, append_response(table, response, placeholder), options)
    return Predictors(table[problem.matrix.is_used], response, problem)


def append_response(table: pd.DataFrame, name: str, values: np.ndarray) -> pd.DataFrame:
    """Return `table` with `values` as its last column."""
    return pd.concat([table, pd.Series(values, table.index, name=name)], axis=1)


def _validate_row_count(n: Any, column_count: int) -> int:
    return validate_integer("n", n, 2, MAX_DESIGN_ELEMENTS // max(column_count, 1))


def build_fixed_predictors(formula: str, table: pd.DataFrame, n: Any, seed: int, options: ProblemOptions) -> Predictors:
    """Use the complete rows of `table`. If `n` is not None, repeat a seeded permutation of them up to `n` rows."""
    predictors = _build_predictors(formula, table, options)
    if n is None or n == len(predictors.table):
        return predictors
    row_count = _validate_row_count(n, max(predictors.problem.column_count, table.shape[1]))
    rows = np.resize(np.random.default_rng(seed).permutation(len(predictors.table)), row_count)
    subset = predictors.table.iloc[np.sort(rows)].reset_index(drop=True)
    return _build_predictors(predictors.problem.formula.text, subset, options)


def _factorise_correlation(correlation: Any, column_count: int) -> np.ndarray:
    if isinstance(correlation, numbers.Real):
        if not -1 < float(correlation) < 1:
            raise InputError(f"correlation must lie strictly between -1 and 1, not {correlation!r}.")
        lags = np.subtract.outer(np.arange(column_count), np.arange(column_count))
        root = np.tril(float(correlation) ** np.abs(lags))
        root[:, 1:] *= np.sqrt(1 - float(correlation) ** 2)
        return root
    message = (
        f"correlation must be a number, or a positive definite {column_count} x {column_count} correlation matrix."
    )
    try:
        matrix = np.asarray(correlation, float).reshape(column_count, column_count)
        root = np.linalg.cholesky(matrix)
    except (TypeError, ValueError) as error:
        raise InputError(message) from error
    if not (np.allclose(matrix, matrix.T) and np.allclose(matrix.diagonal(), 1)):
        raise InputError(f"{message} It must be symmetric, with ones on its diagonal.")
    return root


def build_drawn_predictors(formula: str, count: Any, n: Any, correlation: Any, options: ProblemOptions) -> Predictors:
    """Describe `count` standard normal predictors, named as the columns of `correlation`, or x0, x1 and so on."""
    if count is None and np.ndim(correlation) != 2:
        raise InputError("Pass data: a table of predictors, or the number of predictors to draw.")
    column_count = validate_integer(
        "The predictor count", len(correlation) if count is None else count, 1, MAX_DRAWN_COLUMNS
    )
    if n is None:
        raise InputError("Drawn predictors need n, the number of rows.")
    root = _factorise_correlation(0.0 if correlation is None else correlation, column_count)
    names = list(map(str, getattr(correlation, "columns", [f"x{index}" for index in range(column_count)])))
    placeholders = np.random.default_rng(1).standard_normal((_validate_row_count(n, column_count), column_count))
    predictors = _build_predictors(formula, pd.DataFrame(placeholders, columns=names), options)
    matrix = predictors.problem.matrix
    if matrix.offset is not None or not np.array_equal(matrix.x, placeholders):
        raise InputError(
            'With drawn predictors, the terms must be all of those predictors in order, as in "y ~ .". Exclude some '
            "with force_out, or pass a table as data."
        )
    return predictors._replace(root=root)
