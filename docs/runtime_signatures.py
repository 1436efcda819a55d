"""A Griffe extension for the signatures and docstrings that exist only at run time.

Static analysis sees neither the generated `__init__` of an Equinox module nor the keywords that a decorator adds.
"""

import inspect
import pkgutil
import re
from typing import Any

import equinox as eqx
import griffe


def _format_default(value: Any) -> str | None:
    if value is inspect.Parameter.empty:
        return None
    if isinstance(value, str | int | float | tuple | None):
        return repr(value)
    # The repr of an arbitrary object can contain its address.
    return getattr(value, "__name__", f"{type(value).__name__}()")


def _convert_parameters(runtime_object: Any) -> list[griffe.Parameter]:
    return [
        griffe.Parameter(
            name,
            kind=griffe.ParameterKind[parameter.kind.name.lower()],
            default=_format_default(parameter.default),
            annotation=None if parameter.annotation is parameter.empty else _format_annotation(parameter.annotation),
        )
        for name, parameter in inspect.signature(runtime_object).parameters.items()
    ]


def _format_annotation(annotation: Any) -> str:
    return re.sub(r"(?:\w+\.)+(?=\w)", "", inspect.formatannotation(annotation))


class RuntimeSignatures(griffe.Extension):
    """Replace static signatures with those of `inspect.signature`."""

    def on_function(self, *, func: griffe.Function, **_: Any) -> None:
        if not (func.decorators and func.docstring and func.path.startswith(("jaxsel._api.", "jaxsel.results."))):
            return
        function = pkgutil.resolve_name(func.path)
        if hasattr(function, "__signature__"):
            func.parameters = griffe.Parameters(*_convert_parameters(function))
            func.docstring.value = inspect.getdoc(function)

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        if cls.path.startswith("jaxsel.results."):
            # Only entry points construct results.
            cls.members.pop("__init__", None)
        elif "__init__" not in cls.members and cls.parent.is_module:
            runtime_class = pkgutil.resolve_name(cls.path)
            if issubclass(runtime_class, eqx.Module | tuple):
                parameters = griffe.Parameters(griffe.Parameter("self"), *_convert_parameters(runtime_class))
                cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))
