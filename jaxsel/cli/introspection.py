"""Read an entry point's keywords, defaults and help from its signature and docstring."""

import inspect
import re
from collections.abc import Callable, Iterator
from functools import cache
from types import UnionType
from typing import Any, Literal, NamedTuple, TypeAliasType, Union, get_args, get_origin

import jaxsel


class Keyword(NamedTuple):
    """A keyword-only parameter of an entry point.

    Attributes:
        name: The parameter's name.
        annotation: Its type annotation.
        help: Its entry under `Args:`.
        default: Its default, or `inspect.Parameter.empty` if it is required.
    """

    name: str
    annotation: Any
    help: str = ""
    default: Any = None

    @property
    def option_name(self) -> str:
        """The command-line spelling, such as --max-size."""
        return "--" + self.name.replace("_", "-")

    @property
    def types(self) -> set[Any]:
        """The types in the annotation, including those of its elements."""
        return set(_iterate_types(self.annotation, include_elements=True))

    @property
    def requires_list(self) -> bool:
        """Whether a single value must be wrapped in a list."""
        return {str, int, float, Any}.isdisjoint(_iterate_types(self.annotation, include_elements=False))

    def accepts(self, *types: Any) -> bool:
        """Whether the annotation contains any of `types`."""
        return not self.types.isdisjoint(types)


class EntryPoint(NamedTuple):
    """A public function that has a command.

    Attributes:
        function: The function.
        description: Its docstring, up to `Args:`.
        takes_formula: Whether its first parameter is a formula.
        keywords: Its keyword-only parameters.
        result_type: The class that it returns.
    """

    function: Callable[..., Any]
    description: str
    takes_formula: bool
    keywords: list[Keyword]
    result_type: type


def _iterate_types(annotation: Any, include_elements: bool) -> Iterator[Any]:
    """Yield the members of a union, with aliases expanded and generic types reduced to their origin."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        yield from _iterate_types(annotation.__value__, include_elements)
    elif origin is Literal:
        yield from map(type, arguments)
    else:
        is_union = origin in (Union, UnionType)
        if not is_union:
            yield origin or annotation
        if is_union or (include_elements and origin is not Callable):
            for argument in arguments:
                yield from _iterate_types(argument, include_elements)


@cache
def parse_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """Return a function's description, and its entries under `Args:` by name, each joined into one line."""
    description, _, sections = (inspect.getdoc(function) or "").partition("\nArgs:\n")
    entries = re.findall(r"^ {4}(\S[^:\n]*): (.*(?:\n {5}.*)*)", re.split(r"\n\S", sections)[0], re.MULTILINE)
    return (
        "\n\n".join(" ".join(paragraph.split()) for paragraph in description.strip().split("\n\n")),
        {keyword: " ".join(text.split()) for keywords, text in entries for keyword in keywords.split(", ")},
    )


def _resolve_help(name: str, keyword_name: str) -> str:
    """Return a keyword's entry under `Args:`, with "As in `select`." replaced by the entry of that function."""
    return re.sub(
        r"As in `(\w+)`\.",
        lambda match: _resolve_help(match[1], keyword_name) if match[1] in jaxsel.__all__ else match[0],
        parse_docstring(getattr(jaxsel, name))[1].get(keyword_name, ""),
    )


def inspect_entry_point(name: str, *, include_help: bool = True) -> EntryPoint:
    """Import and inspect `jaxsel.<name>`.

    Args:
        name: The function's name.
        include_help: Whether to fill `Keyword.help`, which imports each entry point that the docstring refers to.
    """
    function = getattr(jaxsel, name)
    signature = inspect.signature(function)
    keywords = [
        Keyword(key, parameter.annotation, _resolve_help(name, key) if include_help else "", parameter.default)
        for key, parameter in signature.parameters.items()
        if parameter.kind == parameter.KEYWORD_ONLY
    ]
    takes_formula = "formula" in signature.parameters
    return EntryPoint(function, parse_docstring(function)[0], takes_formula, keywords, signature.return_annotation)
