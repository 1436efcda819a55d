"""Match a constant, or a label from another table, to the levels of a factor."""

import numbers
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import Any

from jaxsel._core.errors import InputError, quote_names
from jaxsel._io.cells import ValueLabel

_MAX_LISTED_LEVELS = 20


def get_level_code(level: Any) -> Any:
    """Return the code of a value label, and any other level unchanged."""
    return level.code if isinstance(level, ValueLabel) else level


def parse_number(value: Any) -> float | None:
    """Return the number that a level or a constant represents, such as 1 for "01" or "TRUE", or None."""
    code = get_level_code(value)
    if isinstance(code, str):
        code = {"true": 1, "false": 0}.get(code.lower(), code)
    try:
        return float(code)
    except (TypeError, ValueError):
        return None


def format_levels(levels: Sequence[Any]) -> str:
    """List levels for an error message, with the code of each value label."""
    described = (
        f"{level} (code {str(level.code).removesuffix('.0')})" if isinstance(level, ValueLabel) else level
        for level in levels
    )
    return quote_names(described, _MAX_LISTED_LEVELS)


def _normalize_level(level: Any) -> Any:
    """Unify the two Unicode forms of an accent, and a date with its ISO 8601 text."""
    if isinstance(level, date):
        return str(level).removesuffix(" 00:00:00")
    return unicodedata.normalize("NFC", level) if isinstance(level, str) else level


def _can_match_by_number(value: Any, level: Any) -> bool:
    """Two texts match only by spelling, so that "1.1" is not "1.10". Integers such as 01 and 1 are one label."""
    if not isinstance(value, str) or not isinstance(level, str):
        return True
    if isinstance(value, ValueLabel):
        return not isinstance(level, ValueLabel) and isinstance(value.code, numbers.Real) and value.code % 1 == 0
    return isinstance(level, ValueLabel)


class LevelIndex:
    """A lookup from a value to the index of its level: by spelling first, and then by code or numeric value."""

    def __init__(self, levels: Sequence[Any]) -> None:
        self._levels = levels
        self._indices = {
            key: index
            for keys in (map(get_level_code, levels), map(_normalize_level, levels), levels)
            for index, key in enumerate(keys)
            if isinstance(key, str) or not isinstance(levels[index], ValueLabel)
        }

    @cached_property
    def _indices_by_number(self) -> dict[float, list[int]]:
        indices = defaultdict(list)
        for index, level in enumerate(self._levels):
            if (number := parse_number(level)) is not None:
                indices[number].append(index)
        return indices

    def find_index(self, value: Any) -> int:
        """Return the index of the only level that matches `value`, or -1."""
        if (index := self._indices.get(value, self._indices.get(_normalize_level(value)))) is not None:
            return index
        if (number := parse_number(value)) is None:
            return -1
        candidates = self._indices_by_number.get(number, ())
        matches = [index for index in candidates if _can_match_by_number(value, self._levels[index])]
        return matches[0] if len(matches) == 1 else -1


def require_level(levels: Sequence[Any], constant: Any) -> int:
    """Return the index of the level that `constant` identifies, or raise an error that lists the levels."""
    if (index := LevelIndex(levels).find_index(constant)) < 0:
        raise InputError(f"{constant!r} does not identify a level. The levels are {format_levels(levels)}.")
    return index
