"""Phrase helpers that all results use."""

from itertools import accumulate
from typing import Any

import pandas as pd

_TYPICAL_NAME_LENGTH = 20


def include_if(condition: Any, text: str) -> str:
    """Return `text` if `condition` is true, and otherwise an empty string, which renderers omit."""
    return text if condition else ""


def format_list(names: Any, max_count: int = 8) -> str:
    """Format a list, a mapping or a single name as "a, b and c".

    Names beyond the first `max_count`, or fewer if they are long, are replaced by their count.
    """
    if isinstance(names, dict):
        names = [f"{name}: {format_list(value, max_count)}" for name, value in names.items()]
    texts = [str(name) for name in (names if isinstance(names, list | pd.Index | pd.Series) else [names])]
    if len(texts) > max_count or sum(map(len, texts)) > _TYPICAL_NAME_LENGTH * max_count:
        fitting_count = sum(
            length <= _TYPICAL_NAME_LENGTH * max_count for length in accumulate(map(len, texts[: max_count - 1]))
        )
        if (omitted_count := len(texts) - max(fitting_count, 1)) > 1:
            texts[-omitted_count:] = [f"{omitted_count:,} others"]
    separator = "; " if any(", " in text for text in texts) else ", "
    return " and ".join(filter(None, [separator.join(texts[:-1]), *texts[-1:]]))


def capitalize_first(text: str) -> str:
    """Convert the first character to upper case, and leave the others unchanged."""
    return text[:1].upper() + text[1:]


def lowercase_first(text: str) -> str:
    """Convert the first character to lower case, and leave the others unchanged."""
    return text[:1].lower() + text[1:]


def format_count(count: int, noun: str) -> str:
    """Format `count` and `noun`, as in "1 term" or "1,200 terms"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_label(label: Any) -> str:
    """Format an index label, joining the levels of a MultiIndex with commas."""
    return ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def format_level(level: float) -> str:
    """Format a confidence level, as in "95%" for 0.95."""
    return f"{100 * level:.4g}%"
