"""The record of the call that returned a result. It stores settings, and never per-row values."""

import inspect
import os
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import cache, partial, wraps
from typing import Any, NamedTuple, cast

import numpy as np

from jaxsel._io.read import to_dataframe

_MAX_ITEM_COUNT = 200
_MAX_REREAD_BYTES = 2**24

_TABLE_KEYWORDS = ("self", "data", "sample", "population", "risks")
_SETTING_KEYWORDS = frozenset(
    {"bounds", "candidates", "coef", "coef_penalty", "criterion", "family", "force_in", "force_out", "lasso", "methods"}
    | {"model_prior", "n", "population", "quantiles", "replicate_scale", "replicate_weights", "responses", "ridge"}
    | {"rules", "search", "versus"}
)
"""A flat list or dict for one of these holds settings, or a population's totals."""
_COLUMN_LIST_KEYWORDS = frozenset(
    {"by", "cluster", "fpc", "probabilities", "response_classes", "same_within", "strata"}
)
"""A list for one of these names columns or stages, unless it has one item for each row."""


class Unrecorded(NamedTuple):
    """A placeholder for an argument that is not stored, such as a table."""

    kind: str

    def __repr__(self) -> str:
        return f"<{self.kind}>"


class Call(NamedTuple):
    """The call that returned a result.

    Attributes:
        verb: The function's name.
        given: The arguments that were passed, by name.
        defaults: The default of every keyword.
    """

    verb: str
    given: dict[str, Any]
    defaults: dict[str, Any]


def _count_rows(arguments: Mapping[str, Any]) -> int | None:
    """Count the rows of the main table. None for a pipe or a file over `_MAX_REREAD_BYTES`, which is not read again."""
    name = next(name for name in _TABLE_KEYWORDS if name in arguments)
    table = arguments[name]
    if name == "self":
        return len(table.weights)
    if not isinstance(table, str | os.PathLike):
        return len(to_dataframe(table) if isinstance(table, Mapping) else table)
    # Standard input is cached, and a pipe cannot be read twice.
    is_small_file = os.path.isfile(path := os.path.expanduser(table)) and os.path.getsize(path) <= _MAX_REREAD_BYTES
    return len(to_dataframe(table)) if is_small_file or table == "-" else None


def _record_scalar(value: Any) -> Any:
    """Return a number, string or path unchanged, and an `Unrecorded` with the name or type name of other values."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Decimal):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return Unrecorded(getattr(value if callable(value) else None, "__name__", type(value).__name__))


def _record_argument(name: str, value: Any, count_rows: Callable[[], int | None]) -> Any:
    """A container is stored only for a keyword known to take settings, so a new keyword cannot expose row values."""
    if value is None:
        return None
    if name == "designs" and isinstance(value, Mapping):
        return {
            label: {key: _record_argument(key, item, count_rows) for key, item in design.items()}
            for label, design in value.items()
        }
    is_vector = isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim == 1)
    if (is_vector or isinstance(value, dict)) and len(value) <= _MAX_ITEM_COUNT:
        is_column_list = is_vector and name in _COLUMN_LIST_KEYWORDS and len(value) != count_rows()
        if name in _SETTING_KEYWORDS or is_column_list:
            if is_vector:
                return list(map(_record_scalar, value))
            if all(map(np.isscalar, value.values())):
                return {key: _record_scalar(item) for key, item in value.items()}
    return _record_scalar(value)


def record_call[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate an entry point so that it sets its result's `call`, from which the report derives its methods."""
    parameters = inspect.signature(function).parameters
    defaults = {
        name: parameter.default for name, parameter in parameters.items() if parameter.default is not parameter.empty
    }

    @wraps(function)
    def call_and_record(*arguments: Any, **keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        provided = dict(zip(parameters, arguments, strict=False)) | keywords
        count_rows = cache(partial(_count_rows, provided))
        recorded = {name: _record_argument(name, value, count_rows) for name, value in provided.items()}
        result.call = Call(function.__name__, recorded, defaults)
        return result

    return cast(Function, call_and_record)
