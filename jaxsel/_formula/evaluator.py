"""The evaluator of expressions, for formulas and for options such as `where`.

It walks the syntax tree of a canonical expression and can call only what `functions.py` lists. No text is run as code.
"""

import ast
import inspect
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache, reduce
from itertools import pairwise
from typing import Any

import numpy as np

from jaxsel._core.errors import InputError
from jaxsel._formula import logic
from jaxsel._formula.functions import (
    AGGREGATES,
    CONSTANTS,
    FUNCTIONS,
    MISSING_AWARE_FUNCTIONS,
    STATEFUL_TRANSFORMS,
    Function,
    wrap_ufunc,
)
from jaxsel._formula.syntax import DOT, parse_canonical
from jaxsel._formula.transforms import State
from jaxsel._formula.values import Basis, to_numbers
from jaxsel._formula.variables import Variables

_BINARY_OPERATORS: dict[type, Function] = {
    ast.Add: wrap_ufunc(np.add),
    ast.Sub: wrap_ufunc(np.subtract),
    ast.Mult: wrap_ufunc(np.multiply),
    ast.Div: wrap_ufunc(np.divide),
    ast.Pow: wrap_ufunc(np.power),
    ast.Mod: wrap_ufunc(np.mod),
    ast.FloorDiv: wrap_ufunc(np.floor_divide),
    ast.BitAnd: logic.apply_and,
    ast.BitOr: logic.apply_or,
    ast.MatMult: logic.match_any,
}
_COMPARISONS: dict[type, np.ufunc] = {
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}


class MissingRule(Enum):
    """How the rows in which an expression is missing are determined."""

    ANY_COLUMN = auto()
    """Wherever one of its columns is missing."""
    EVALUATED = auto()
    """Wherever one of its columns is missing and the result is NaN, as for `x.fillna(z)` or `a | b`."""
    ANY_NAN = auto()
    """Wherever the result is NaN, because the expression itself can produce NA, as `ifelse(x == 99, NA, x)` does."""


def _get_name(node: ast.AST) -> str | None:
    """Return the key of a function or constant in the allow-list. That of a method has a leading dot."""
    match node:
        case ast.Attribute(ast.Name("np" | "contr" as module), name):
            return f"{module}.{name}"
        case ast.Attribute(_, name):
            return f".{name}"
        case ast.Name(name):
            return name.replace(DOT, ".")
    return None


@lru_cache(4096)
def get_missing_rule(text: str) -> MissingRule:
    """Classify a canonical expression by how it treats missing values."""
    nodes = list(ast.walk(parse_canonical(text)))
    names = set(map(_get_name, nodes))
    if names & {"NA", "np.nan", "cut", ".where", ".mask"}:
        return MissingRule.ANY_NAN
    has_logic = any(
        isinstance(node, ast.BitAnd | ast.BitOr | ast.MatMult) or (isinstance(node, ast.Compare) and len(node.ops) > 1)
        for node in nodes
    )
    is_evaluated = has_logic or names & (MISSING_AWARE_FUNCTIONS.keys() | AGGREGATES.keys())
    return MissingRule.EVALUATED if is_evaluated else MissingRule.ANY_COLUMN


def _iterate_row_calls(node: ast.AST) -> Iterator[str | None]:
    """Yield the names of the calls, except in the parameters of a stateful transform, which it stores."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call):
        yield (name := _get_name(node.func))
        if name in STATEFUL_TRANSFORMS and node.args:
            children = [node.args[0]]
    for child in children:
        yield from _iterate_row_calls(child)


@lru_cache(4096)
def depends_on_other_rows(text: str) -> bool:
    """Whether a canonical expression summarises a column, so that its meaning would differ in another table."""
    return any(name in AGGREGATES for name in _iterate_row_calls(parse_canonical(text)))


def _compare_pair(operator: ast.cmpop, left: Any, right: Any) -> Any:
    if isinstance(operator, ast.In):
        return logic.is_in(left, right)
    if isinstance(operator, ast.NotIn):
        return logic.negate(logic.is_in(left, right))
    return logic.compare(_COMPARISONS[type(operator)], left, right)


def _call_function(name: str, function: Function, *arguments: Any, **keywords: Any) -> Any:
    try:
        return function(*arguments, **keywords)
    except TypeError:
        try:
            inspect.signature(function).bind(*arguments, **keywords)
        except TypeError as error:
            raise InputError(f"Invalid call of {name.lstrip('.')}(): {error}.") from error
        raise


def _apply_transform(name: str, state: State, x: Any, *arguments: Any, **keywords: Any) -> Any:
    """Apply a stateful transform to the finite values of `x`. The other rows get NaN."""
    x = to_numbers(x)
    if np.ndim(x) != 1:
        raise InputError(f"The first argument of {name}() must be a column.")
    is_finite = np.isfinite(x)
    if not state and not is_finite.any():
        raise InputError(f"The first argument of {name}() has no finite value.")
    result = _call_function(name, FUNCTIONS[name], state, x[is_finite], *arguments, **keywords)
    if is_finite.all():
        return result
    finite_values = result.values if isinstance(result, Basis) else result
    values = np.full((*finite_values.shape[:-1], len(x)), np.nan)
    values[..., is_finite] = finite_values
    return result._replace(values=values) if isinstance(result, Basis) else values


class Evaluator:
    """Evaluates expressions on the rows in use of a table.

    Args:
        variables: The columns.
        states: The parameters of each stateful transform, by its offset in the text. Absent ones are fitted and added.
    """

    def __init__(self, variables: Variables, states: dict[int, State]) -> None:
        self._variables = variables
        self._states = states

    def evaluate(self, node: ast.expr) -> Any:
        """Return the value of a node, as one of the types in `values.py`."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(alias) if alias in self._variables.columns:
                return self._variables.get_values(alias)
            case ast.Name() | ast.Attribute() if (name := _get_name(node)) in CONSTANTS:
                return CONSTANTS[name]
            case ast.List(items) | ast.Tuple(items):
                return [self.evaluate(item) for item in items]
            case ast.Dict(keys, values):
                return {self.evaluate(key): self.evaluate(item) for key, item in zip(keys, values, strict=True) if key}
            case ast.UnaryOp(ast.Invert(), operand):
                return logic.negate(self.evaluate(operand))
            case ast.UnaryOp(operator, operand):
                number = self.evaluate(operand)
                number = number if isinstance(number, int) else to_numbers(number)
                return -number if isinstance(operator, ast.USub) else number
            case ast.BinOp(left, operator, right):
                return _BINARY_OPERATORS[type(operator)](self.evaluate(left), self.evaluate(right))
            case ast.Compare(first, operators, others):
                pairs = zip(operators, pairwise(map(self.evaluate, [first, *others])), strict=True)
                return reduce(logic.apply_and, [_compare_pair(operator, *pair) for operator, pair in pairs])
            case ast.Call(function) if (name := _get_name(function)) in FUNCTIONS:
                return self._evaluate_call(name, node)
        raise InputError(f"'{ast.unparse(node)}' is not a column, a constant or a call of an allowed function.")

    def _evaluate_call(self, name: str, call: ast.Call) -> Any:
        receiver = [call.func.value] if isinstance(call.func, ast.Attribute) and name.startswith(".") else []
        # As in R, a summary covers every row of the table, including those that are dropped later.
        evaluator = self
        if name in AGGREGATES:
            evaluator = Evaluator(self._variables._replace(rows=np.arange(len(self._variables.table))), self._states)
        arguments = [evaluator.evaluate(argument) for argument in (*receiver, *call.args)]
        keywords = {
            str(keyword.arg).replace(DOT, "_").lower(): evaluator.evaluate(keyword.value) for keyword in call.keywords
        }
        if name in STATEFUL_TRANSFORMS:
            return _apply_transform(name, self._states.setdefault(call.col_offset, {}), *arguments, **keywords)
        result = _call_function(name, FUNCTIONS[name], *arguments, **keywords)
        return result[self._variables.rows] if name in AGGREGATES and isinstance(result, np.ndarray) else result
