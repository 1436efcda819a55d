"""Parse the text of an option into the value of a keyword, according to the keyword's annotation."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import NoneType
from typing import Any

from jaxsel._core.errors import InputError, validate_choice
from jaxsel._core.text import split_outside_brackets
from jaxsel.cli.introspection import Keyword

_LIST_TYPES = (Sequence, Iterable, Collection, list, tuple)
_CANDIDATE_SET_NAMES = ("auto", "all", "contenders")
_UNANNOTATED_MAPPING_KEYWORDS = ("n", "population")
_NAMED_NUMBER_PATTERN = re.compile(r"(.+?) *= *([-+]?[\d.]+(?:[eE][-+]?\d+)?)")


def accepts_text(keyword: Keyword) -> bool:
    """Whether `keyword` accepts a string or a path."""
    return keyword.accepts(str, os.PathLike, Path, Any)


def has_option(keyword: Keyword) -> bool:
    """Whether `keyword` accepts a value that the command line can express."""
    return accepts_text(keyword) or keyword.accepts(int, float, bool)


def is_flag(keyword: Keyword) -> bool:
    """Whether `keyword` is a boolean."""
    return keyword.types - {NoneType} == {bool}


def _parse_scalar(keyword: Keyword, text: str, columns: Collection[str]) -> Any:
    """Non-numeric `text` is returned unchanged, for the entry point to validate."""
    if accepts_text(keyword) and text in columns:
        return text
    if text.lower() == "none" and keyword.accepts(NoneType, Any):
        return None
    if keyword.accepts(int, float, Any):
        with suppress(ValueError):
            return int(text)
        with suppress(ValueError):
            return float(text)
    if not accepts_text(keyword):
        raise InputError(f"{keyword.option_name} must be a number, not '{text}'.")
    return text


def _parse_occurrence(keyword: Keyword, text: str, columns: Collection[str]) -> list[Any]:
    """Parse one occurrence of an option: a scalar, a list such as 200,500, or a mapping such as E=50,H=20."""
    if text in columns or not keyword.accepts(*_LIST_TYPES, Mapping, Any):
        return [_parse_scalar(keyword, text, columns)]
    pairs = [pair for item in text.split(",") if (pair := _NAMED_NUMBER_PATTERN.fullmatch(item.strip()))]
    if len(pairs) > text.count(",") and (keyword.accepts(Mapping) or keyword.name in _UNANNOTATED_MAPPING_KEYWORDS):
        return [{pair[1]: _parse_scalar(keyword, pair[2], ()) for pair in pairs}]
    items = split_outside_brackets(text, ",")
    if any(re.fullmatch(r"0\d+", item) for item in items[1:]):
        raise InputError(
            f"{keyword.option_name} {text} is parsed as a list. Write the number without a thousands separator."
        )
    return [_parse_scalar(keyword, item, columns) for item in items]


def parse_option(keyword: Keyword, texts: list[str], columns: Collection[str]) -> Any:
    """Parse all occurrences of an option.

    Args:
        keyword: The keyword that the option sets.
        texts: The text of each occurrence.
        columns: The table's column names. Text equal to one is not parsed, even if it has commas or only digits.

    Returns:
        One value, or a list if there are several or `keyword` requires a list.
    """
    if keyword.name == "candidates":
        # A single model is also passed as a list, because a string names a candidate set.
        return texts[0] if len(texts) == 1 and texts[0] in _CANDIDATE_SET_NAMES else texts
    values = [value for text in texts for value in _parse_occurrence(keyword, text, columns)]
    if not keyword.accepts(*_LIST_TYPES, Any):
        if len(values) > len(texts):
            raise InputError(f"{keyword.option_name} takes one value, not {texts[-1]}.")
        return values[-1]
    return values if len(values) > 1 or keyword.requires_list else values[0]


def parse_design(text: str, keywords: Sequence[Keyword], columns: Collection[str]) -> tuple[str, dict[str, Any]]:
    """Parse one design of a study, such as "by region: strata=region; allocation=neyman".

    Args:
        text: The label and, after a colon, the keywords that the design overrides.
        keywords: The entry point's keywords.
        columns: The table's column names.

    Returns:
        The label, and the value of each overridden keyword.
    """
    label, _, settings = text.partition(":")
    pairs = [setting.partition("=") for setting in settings.split(";") if setting.strip()]
    if "=" in label or not all(value for _, _, value in pairs):
        raise InputError(f'Write a design as "LABEL: keyword=value; keyword=value", not "{text}".')
    keywords_by_name = {keyword.name: keyword for keyword in keywords}
    overrides = {}
    for option, _, value in pairs:
        name = validate_choice("design keyword", option.strip().replace("-", "_"), keywords_by_name)
        overrides[name] = parse_option(keywords_by_name[name], [value.strip()], columns)
    return label.strip(), overrides
