"""The exception for invalid input, and validators for common option types."""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any


class InputError(ValueError):
    """The data or an option is invalid. The message states the cause and how to correct it."""


def quote_names(names: Iterable[object], max_count: int = 8) -> str:
    """Quote and join the first `max_count` names, followed by the count of the others."""
    quoted_names = [f"'{name}'" for name in names]
    suffix = f" and {len(quoted_names) - max_count} more" if len(quoted_names) > max_count else ""
    return ", ".join(quoted_names[:max_count]) + suffix


def build_unknown_name_error(kind: str, name: object, known_names: Iterable[object]) -> InputError:
    """Build the error for a `name` that is not in `known_names`, suggesting a close match if there is one."""
    spellings = {str(option).casefold(): option for option in known_names}
    matches = difflib.get_close_matches(str(name).casefold(), spellings, n=1)
    if matches:
        return InputError(f"Unknown {kind} '{name}'. Did you mean '{spellings[matches[0]]}'?")
    return InputError(f"Unknown {kind} '{name}'. Choose from {quote_names(spellings.values(), 12) or 'nothing'}.")


def validate_choice(option: str, value: Any, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`, or raise an InputError that names `option`."""
    if not isinstance(value, str) or value not in choices:
        raise build_unknown_name_error(option, value, choices)
    return value


def validate_integer(option: str, value: Any, minimum: int = 1, maximum: float = math.inf) -> int:
    """Return `value` as an int if it is integral and within the inclusive bounds, or raise InputError."""
    is_integer = isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value).is_integer()
    if not is_integer or not minimum <= value <= maximum:
        range_text = f"of at least {minimum:,}" if maximum == math.inf else f"from {minimum:,} to {maximum:,}"
        raise InputError(f"{option} must be an integer {range_text}, not {value!r}.")
    return int(value)


def validate_proportion(option: str, value: Any) -> float:
    """Return `value` as a float if 0 < value < 1, or raise InputError."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise InputError(f"{option} must lie strictly between 0 and 1, such as 0.95, not {value!r}.")
    return float(value)


def validate_non_negative(option: str, value: Any) -> float:
    """Return `value` as a float if it is finite and at least 0, or raise InputError."""
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or not 0 <= float(value) < math.inf:
        raise InputError(f"{option} must be a finite number that is not negative, not {value!r}.")
    return float(value)
