"""Digests of the user-defined code in a study's options, and of every value that the code can read."""

import dis
import hashlib
import inspect
import pickle
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Set
from dataclasses import fields, is_dataclass
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import equinox as eqx
import jax
import numpy as np
import pandas as pd


@cache
def _is_library(module_name: str | None) -> bool:
    """Whether a module belongs to jaxsel, Python or an installed package. Such code is identified by name."""
    package = (module_name or "__main__").partition(".")[0]
    if package == "jaxsel" or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(package), "__file__", None)
    directories = [sysconfig.get_path("purelib"), *site.getsitepackages(), site.getusersitepackages()]
    return package != "__main__" and file is not None and any(map(Path(file).is_relative_to, directories))


def _list_names(code: CodeType, operations: tuple[str, ...]) -> list[str]:
    """List the names that the bytecode `operations` load in `code` and its nested functions."""
    names = {instruction.argval for instruction in dis.get_instructions(code) if instruction.opname in operations}
    nested = (_list_names(constant, operations) for constant in code.co_consts if isinstance(constant, CodeType))
    return sorted(names.union(*nested))


def _list_function_parts(function: FunctionType) -> Iterator[Any]:
    """Yield a function's defaults and captured values and, if it is user-defined, its code and referenced globals."""
    is_library = _is_library(function.__globals__.get("__name__"))
    yield function.__qualname__ if is_library else function.__code__
    yield function.__defaults__, function.__kwdefaults__
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            yield None
    names = [] if is_library else _list_names(function.__code__, ("LOAD_GLOBAL", "LOAD_NAME"))
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        yield value
        if isinstance(value, ModuleType) and not _is_library(value.__name__):
            yield [vars(value).get(name) for name in _list_names(function.__code__, ("LOAD_ATTR",))]


def _list_class_parts(cls: type) -> Iterator[Any]:
    """Yield the attributes of the user-defined bases of `cls`, except special methods that Equinox may generate."""
    for base in cls.__mro__:
        if not _is_library(base.__module__):
            attributes = vars(base).items()
            yield base.__name__, {name: value for name, value in attributes if not _is_generated(name)}


def _is_generated(name: str) -> bool:
    return name == "_abc_impl" or (name.startswith("__") and name != "__call__")


def _list_parts(value: Any) -> list[Any]:
    """List the components of `value` that its digest includes."""
    match value:
        case ModuleType():
            return [value.__name__]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case type():
            return list(_list_class_parts(value)) or [value.__name__]
        case pd.DataFrame() | pd.Series() | pd.Index():
            return [list(getattr(value, "columns", ())), pd.util.hash_pandas_object(value).to_numpy()]
        case Mapping():
            return list(value.items())
        case Set():
            return sorted(map(repr, value))
        case list() | tuple():
            return list(value)
        case partial():
            return [value.func, value.args, value.keywords]
        case MethodType():
            return [value.__func__, value.__self__]
        case property():
            return [value.fget]
        case FunctionType():
            return list(_list_function_parts(value))
    if inspect.getattr_static(value, "__wrapped__", None) is not None:
        return [value.__wrapped__]
    if is_dataclass(value):
        return [*_list_class_parts(type(value)), *(getattr(value, field.name, None) for field in fields(value))]
    return [type(value), _get_state(value)]


def _get_state(value: Any) -> Any:
    """Return the state that `pickle` would store, or None for an unpicklable handle such as an open file."""
    try:
        reduced = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    except (TypeError, pickle.PicklingError):
        return None
    return reduced if isinstance(reduced, str) else reduced[1:3]


def _serialize_value(value: Any, ancestors: dict[int, Any]) -> Iterator[bytes]:
    if value is None or isinstance(value, str | bytes | int | float | complex):
        yield repr(value).encode()
    elif isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        yield from _serialize_value(jax.random.key_data(value), ancestors)
    elif eqx.is_array(value) and (array := np.asarray(value)).dtype.kind not in "OT":
        yield repr((array.shape, array.dtype.str)).encode() + array.tobytes()
    elif id(value) not in ancestors:
        ancestors[id(value)] = value
        yield b"("
        for part in _list_parts(value):
            yield from _serialize_value(part, ancestors)
            yield b","
        yield b")"
        del ancestors[id(value)]


def _find_user_code(value: Any) -> Iterator[Any]:
    """Yield the functions and the instances of user-defined classes within an option value."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _find_user_code(item)
    elif isinstance(value, eqx.Module) and type(value).__module__.startswith("jaxsel."):
        yield from _find_user_code([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, eqx.Module) or callable(value):
        yield value


def compute_code_digests(options: list[Any]) -> list[str]:
    """Compute a SHA-256 digest of each user-defined function or module within `options`."""
    return [hashlib.sha256(b"".join(_serialize_value(value, {}))).hexdigest() for value in _find_user_code(options)]
