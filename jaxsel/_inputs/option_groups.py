"""Keyword options that several entry points share, each declared once as a field of a dataclass."""

import inspect
import re
import textwrap
from collections.abc import Callable, Hashable, Iterator
from dataclasses import MISSING, Field, dataclass, field, fields
from functools import cache, wraps
from typing import Any, Self, cast

import numpy as np


def declare_option(default: Any, description: str) -> Any:
    """Declare a field of an `OptionGroup`. A `default` of `dataclasses.MISSING` makes the keyword required."""
    return field(default=default, metadata={"description": description})


def _is_group(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, OptionGroup)


def _differs_from_default(value: Any, default: Any) -> bool:
    if default is None and not isinstance(value, list | tuple):
        return value is not None
    return value is not default and bool(np.any(np.asarray(value, object) != default))


@dataclass(frozen=True, kw_only=True)
class OptionGroup:
    """The base of frozen, keyword-only dataclasses whose fields are `declare_option` calls or nested groups.

    A subclass of a group can declare a field again, with another annotation, default or description.
    """

    @classmethod
    def list_names(cls) -> list[str]:
        """List the keywords, including those of nested groups."""
        return [option.name for option in _iterate_options(cls)]

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """Build the group from the entries of `keywords` that it declares. Other entries are ignored."""
        defaults, nested_groups = _partition_fields(cast(Hashable, cls))
        values = {name: keywords[name] for name in defaults if name in keywords}
        return cls(**values, **{name: group.from_keywords(keywords) for name, group in nested_groups.items()})

    def to_keywords(self) -> dict[str, Any]:
        """Return the value of every keyword, including those of nested groups. Values are not copied."""
        defaults, nested_groups = _partition_fields(cast(Hashable, type(self)))
        keywords = {name: getattr(self, name) for name in defaults}
        for name in nested_groups:
            keywords |= getattr(self, name).to_keywords()
        return keywords

    def list_non_default(self, *names: str) -> list[str]:
        """List the options in `names` (by default all outside nested groups) with a non-default value or list item."""
        defaults, _ = _partition_fields(cast(Hashable, type(self)))
        return [name for name in names or defaults if _differs_from_default(getattr(self, name), defaults[name])]


@cache
def _partition_fields(group: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Map the group's own options to their defaults, and its nested groups to their classes."""
    nested_groups = {option.name: option.type for option in fields(group) if _is_group(option.type)}
    return {option.name: option.default for option in fields(group) if option.name not in nested_groups}, nested_groups


def _iterate_options(group: Any) -> Iterator[Field[Any]]:
    for option in fields(group):
        yield from _iterate_options(option.type) if _is_group(option.type) else [option]


def _expand_signature(signature: inspect.Signature) -> inspect.Signature:
    parameters = []
    for parameter in signature.parameters.values():
        if not _is_group(parameter.annotation):
            parameters.append(parameter)
            continue
        for option in _iterate_options(parameter.annotation):
            default = parameter.empty if option.default is MISSING else option.default
            parameters.append(parameter.replace(name=option.name, default=default, annotation=option.type))
    return signature.replace(parameters=parameters)


def _expand_docstring(docstring: str, groups: dict[str, type[OptionGroup]]) -> str:
    def expand_entry(match: re.Match[str]) -> str:
        entries = (f"{option.name}: {option.metadata['description']}" for option in _iterate_options(groups[match[1]]))
        return "\n".join(map(wrapper.fill, entries))

    wrapper = textwrap.TextWrapper(116, " " * 4, " " * 8, break_on_hyphens=False)
    return re.sub(rf"^ {{4}}({'|'.join(groups)}): .*", expand_entry, docstring, flags=re.MULTILINE)


def expand_option_groups[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Replace each keyword-only parameter whose annotation is an `OptionGroup` by the keywords of that group.

    Callers pass the individual keywords, and `function` receives the groups. The signature and the annotations list
    the keywords, and their descriptions replace the group's one-line entry under `Args:`. Apply this decorator first,
    so that the outer decorators read the expanded signature.
    """
    signature = inspect.signature(function)
    groups = {name: one.annotation for name, one in signature.parameters.items() if _is_group(one.annotation)}
    grouped_names = {name for group in groups.values() for name in group.list_names()}

    @wraps(function)
    def call_with_groups(*arguments: Any, **keywords: Any) -> Result:
        ungrouped = {name: value for name, value in keywords.items() if name not in grouped_names}
        instances = {name: group.from_keywords(keywords) for name, group in groups.items()}
        return function(*arguments, **ungrouped, **instances)

    expanded = _expand_signature(signature)
    annotations = {name: one.annotation for name, one in expanded.parameters.items() if one.annotation is not one.empty}
    annotations["return"] = expanded.return_annotation
    wrapper: Any = call_with_groups
    wrapper.__signature__ = expanded
    wrapper.__doc__ = _expand_docstring(inspect.getdoc(function) or "", groups)
    # `functools.wraps` copies `__annotations__` up to Python 3.13, and `__annotate__` from 3.14.
    wrapper.__annotations__ = annotations
    wrapper.__annotate__ = lambda _format: dict(annotations)
    return call_with_groups
