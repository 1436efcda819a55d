"""The table on which `select` compares its listed models, encoded like the table that they were fitted to."""

from typing import Any

import numpy as np

from jaxsel._core.errors import InputError, quote_names
from jaxsel._formula.expressions import Expression
from jaxsel._formula.model_matrix import encode_table
from jaxsel._formula.responses import evaluate_response
from jaxsel._formula.variables import Variables
from jaxsel._inputs.options import parse_weights
from jaxsel._inputs.problem import Problem
from jaxsel._io.read import to_dataframe
from jaxsel.regression.selection.fitter import RegressionData

_TABLE_NAME = "validation table"


def _encode_labels(problem: Problem, expression: Expression, codes: np.ndarray) -> np.ndarray:
    """Code a response of labels as the fitted table did, even if it has only one of them."""
    levels, fitted_levels = expression.levels or [], problem.matrix.response_levels or ()
    if unknown := [level for level in levels if level not in fitted_levels]:
        raise InputError(f"'{expression.label}' has {quote_names(unknown)} in the {_TABLE_NAME}, but not in the data.")
    return np.array([fitted_levels.index(level) for level in levels], float)[codes]


def read_validation_table(problem: Problem, data: Any) -> RegressionData:
    """Encode the complete rows of `data`. Columns that are forced out need not be present, and hold 0."""
    if problem.weight_type == "sampling":
        raise InputError('validation does not apply to a survey sample. Use criterion="cv", which follows its design.')
    if problem.weight_type is not None and problem.weights_name is None:
        raise InputError("With validation, weights must name a column that both tables have.")
    table, formula, space = to_dataframe(data), problem.formula, problem.space
    weights = None if problem.weights_name is None else parse_weights(table, problem.weights_name)
    response = Expression(formula, formula.response)
    variables = Variables.from_table(formula, [formula.response], table, _TABLE_NAME)
    has_response = ~response.find_missing(variables) & (True if weights is None else weights > 0)
    terms = np.flatnonzero(~space.forced_out)
    matrix = encode_table(problem.encoding, table, terms, rows=has_response, table_name=_TABLE_NAME)
    if not matrix.is_used.any():
        raise InputError(f"The {_TABLE_NAME} has no complete row.")
    variables = variables.take_rows(matrix.is_used)
    weights = None if weights is None else weights[matrix.is_used]
    codes = response.fit(variables)
    if response.has_fitted_transforms:
        raise InputError(f"'{response.label}' would differ between the two tables. Transform the response beforehand.")
    if response.levels is not None:
        y = _encode_labels(problem, response, codes)
    else:
        y, _, trials = evaluate_response(formula, variables, is_binomial=problem.matrix.trials is not None)
        weights = weights if trials is None else trials * (1 if weights is None else weights)
    minimum, maximum = problem.family.support
    if (is_outside := (y < minimum) | (y > maximum)).any():
        raise InputError(
            f"'{response.label}' must be from {minimum:g} to {maximum:g}, but it is {y[is_outside][0]:g} in the "
            f"{_TABLE_NAME}."
        )
    x = matrix.x
    if space.forced_out.any():
        x = np.zeros((len(y), problem.column_count), order="F")
        x[:, ~space.forced_out[space.column_terms]] = matrix.x
    return RegressionData(x, y, weights, matrix.offset)
