"""Number formatting for reports, with the precision set by each value's error.

A simulated value is rounded to the first significant digit of its Monte Carlo error. An estimate and its interval are
rounded to the second significant digit of the standard error. A column of survey estimates, or of values without
errors, has one number of decimals.
"""

__lazy_modules__ = ["jaxsel._io.write"]

import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._io.write import flatten_index

NOT_AVAILABLE = "n/a"
MONTE_CARLO_ERROR_CAPTION = (
    "A number after ± is a Monte Carlo standard error: the typical variation between random seeds."
)

_DEFAULT_DIGITS = 4
_MAX_PERCENT_DECIMALS = 2
_MAX_COLUMN_DECIMALS = 6
_ROUNDOFF_TOLERANCE = 1e-10
"""An error below this fraction of its value is floating-point round-off, and not sampling error."""


def _count_decimals(value: float, digits: int) -> int:
    """Return the decimals that show `digits` significant digits of `value`: negative for tens, hundreds and so on."""
    return digits - 1 - int(f"{value:.{digits - 1}e}".partition("e")[2])


def _format_fixed(value: float, decimals: int) -> str:
    if not math.isfinite(value):
        return NOT_AVAILABLE if math.isnan(value) else "-∞" if value < 0 else "∞"
    if value and (decimals > 8 or abs(value) >= 1e15):
        return f"{value:.{min(max(decimals - _count_decimals(value, 1), 0), 6)}e}"
    return f"{round(value, decimals):z,.{max(decimals, 0)}f}" if decimals <= 8 else "0"


def _is_sampling_error(error: float, value: float) -> bool:
    return math.isfinite(value) and _ROUNDOFF_TOLERANCE * abs(float(value)) < float(error) < math.inf


def format_number(value: float, digits: int = _DEFAULT_DIGITS) -> str:
    """Format a value that has no error to `digits` significant digits, keeping all of its integer digits."""
    value = float(value)
    if not math.isfinite(value) or (math.isclose(value, round(value), rel_tol=1e-6) and abs(value) < 1e15):
        return _format_fixed(value, 0)
    decimals = _count_decimals(value, digits)
    return _format_fixed(value, decimals if abs(value) >= 1e15 else max(decimals, 0))


def format_to_standard_error(value: float, se: float, digits: int = 2) -> str:
    """Format `value` to the last of `digits` significant digits of the standard error `se`."""
    if not _is_sampling_error(se, value):
        return format_number(value)
    return _format_fixed(float(value), _count_decimals(se, digits))


def format_to_monte_carlo_error(value: float, error: float) -> str:
    """Format `value` to the first significant digit of `error`."""
    return format_to_standard_error(value, error, 1)


def format_with_error(value: float, error: float) -> str:
    """Format `value` and its Monte Carlo `error`, as in 4.04 ± 0.02."""
    text = format_to_monte_carlo_error(value, error)
    return f"{text} ± {format_to_monte_carlo_error(error, error)}" if _is_sampling_error(error, value) else text


def format_percent(proportion: float, decimals: int = 0) -> str:
    """Format `proportion` as a percentage. A value that would round to 0% or 100% is shown as a bound, such as <1%."""
    step = 10.0**-decimals
    if 0 < 100 * proportion < step / 2:
        return f"<{step:.{decimals}f}%"
    if _ROUNDOFF_TOLERANCE < 100 * (1 - proportion) < step / 2:
        return f">{100 - step:.{decimals}f}%"
    return NOT_AVAILABLE if math.isnan(proportion) else f"{100 * proportion:z,.{decimals}f}%"


def format_percent_with_error(proportion: float, error: float) -> str:
    """Format `proportion` and its Monte Carlo `error`, as in 25.5% ± 0.4. An `error` of 0 or NaN is omitted."""
    if not _is_sampling_error(error, proportion):
        return format_percent(proportion, 0 if proportion in (0, 1) else 1)
    decimals = min(max(_count_decimals(100 * error, 1), 0), _MAX_PERCENT_DECIMALS)
    text = format_percent(proportion, decimals)
    return f"{text} ± {100 * error:.{decimals}f}" if round(100 * error, decimals) else text


def format_small_percent(proportion: float) -> str:
    """Format `proportion` to about two significant digits, as in 12%, 1.2% or 0.12%."""
    return format_percent(proportion, int(proportion < 0.1) + int(proportion < 0.01))


def format_interval(lower: float, upper: float, se: float) -> str:
    """Format an interval to the precision of `se`, or of a quarter of its width if `se` is not positive."""
    if math.isnan(lower) and math.isnan(upper):
        return NOT_AVAILABLE
    scale = se if se > 0 else (upper - lower) / 4
    return f"{format_to_standard_error(lower, scale)} to {format_to_standard_error(upper, scale)}"


def format_estimate_columns(table: pd.DataFrame, column: str, heading: str, level: str) -> pd.DataFrame:
    """Format the estimates in `column` under `heading`, with the columns se, lower and upper of `table`."""
    cells = {
        heading: list(map(format_to_standard_error, table[column], table["se"])),
        "Standard error": list(map(format_to_standard_error, table["se"], table["se"])),
        f"{level} interval": list(map(format_interval, table["lower"], table["upper"], table["se"])),
    }
    return pd.DataFrame(cells, table.index)


def choose_estimate_decimals(table: pd.DataFrame) -> int:
    """Choose decimals that show two digits of the median standard error in `table`, and usually one of the least."""
    errors = [se for se, value in zip(table["se"], table["estimate"], strict=True) if _is_sampling_error(se, value)]
    if not errors:
        return _choose_decimals(table["estimate"].to_numpy(float))
    decimals = _count_decimals(float(np.median(errors)), 2)
    return max(decimals, min(_count_decimals(min(errors), 1), decimals + 2), 0)


def _choose_decimals(values: np.ndarray) -> int:
    """Choose decimals that show four digits of the median non-integer value, and two of the least."""
    magnitudes = np.abs(values[np.isfinite(values)])
    magnitudes = magnitudes[~np.isclose(magnitudes, np.rint(magnitudes), 1e-6, 0)]
    if not len(magnitudes):
        return 0
    return max(_count_decimals(float(np.median(magnitudes)), _DEFAULT_DIGITS), _count_decimals(magnitudes.min(), 2), 0)


def format_column(values: Iterable[float], decimals: int) -> list[str]:
    """Format all `values` with the same number of decimals."""
    return [_format_fixed(float(value), decimals) for value in values]


def _format_values(column: pd.Series, errors: pd.Series | None, is_percent: bool) -> list[str]:
    """Use one number of decimals, unless each value has its own Monte Carlo error or they differ widely in size."""
    if errors is not None or is_percent:
        values = column.to_numpy(float, na_value=np.nan)
        if errors is None:
            return [format_percent(value, 1) for value in values]
        return list(map(format_percent_with_error if is_percent else format_with_error, values, errors))
    if column.dtype.kind == "f":
        values = column.to_numpy(float, na_value=np.nan)
        if (decimals := _choose_decimals(values)) <= _MAX_COLUMN_DECIMALS and not (np.abs(values) >= 1e15).any():
            return format_column(values, decimals)
    return list(map(_format_cell, column))


def _format_cell(cell: Any) -> str:
    if isinstance(cell, bool | np.bool_):
        return "yes" if cell else "no"
    if isinstance(cell, numbers.Real):
        return format_number(float(cell))
    return "" if cell is None or cell is pd.NA else str(cell)


def format_table(
    table: pd.DataFrame, headings: Mapping[str, str], percent_columns: Collection[str] = ()
) -> pd.DataFrame:
    """Convert a table to strings.

    Args:
        table: The values. A column `x_mcse` holds the Monte Carlo errors of column `x`, and is merged into it.
        headings: The heading for each column or index level name. Other names are unchanged.
        percent_columns: The columns to format as percentages.

    Returns:
        The strings, with named index levels as leading columns, and without empty columns.
    """
    labels = flatten_index(table[[]]).astype(str)
    columns = [(name, list(labels[name])) for name in labels]
    for name, column in table.items():
        is_error = str(name).endswith("_mcse") and name.removesuffix("_mcse") in table
        if is_error or (len(table) and column.isna().all()):
            continue
        columns.append((name, _format_values(column, table.get(f"{name}_mcse"), name in percent_columns)))
    cells = pd.DataFrame(dict(enumerate(texts for _, texts in columns)), dtype=object)
    return cells.set_axis([headings.get(name, str(name)) for name, _ in columns], axis=1)
