"""Optional dependencies."""

from importlib import import_module
from types import ModuleType

from jaxsel._core.errors import InputError


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise an InputError that names `purpose` and the `extra` that provides it."""
    try:
        return import_module(module)
    except ImportError as error:
        package = {"sklearn": "scikit-learn"}.get(module, module)
        raise InputError(
            f"{purpose} needs {package}, from jaxsel's '{extra}' extra. Install it with: pip install {package}"
        ) from error
