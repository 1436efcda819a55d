"""The formatted sheet of a workbook of survey estimates."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxsel._analysis.samples.estimate_table import EstimateOutcome
from jaxsel._analysis.samples.total_rows import compute_table_with_totals
from jaxsel._io.write import Sheet
from jaxsel.results.phrases.common import format_level
from jaxsel.results.phrases.estimates import MAX_RELIABLE_CV
from jaxsel.results.render.rounding import choose_estimate_decimals, format_percent

_MIN_RELIABLE_ROW_COUNT = 30
_MAX_DECIMALS = 12


def _find_unreliable_rows(rows: pd.DataFrame, is_difference: bool) -> dict[str, tuple[pd.Series, str]]:
    """Map each flag to its rows and its meaning."""
    return {
        "*": (
            (rows["cv"] > MAX_RELIABLE_CV) & (not is_difference),
            f"the standard error exceeds {format_percent(MAX_RELIABLE_CV)} of the estimate",
        ),
        "†": (rows["n"] < _MIN_RELIABLE_ROW_COUNT, f"fewer than {_MIN_RELIABLE_ROW_COUNT} sample rows"),
        "‡": (rows["se"].isna(), "the standard error cannot be estimated"),
    }


def _choose_number_formats(rows: pd.DataFrame, statistic: str) -> np.ndarray:
    """Give all rows of a response one format, which for shares is a percentage."""
    formats = np.empty(len(rows), object)
    for indices in rows.groupby("response").indices.values():
        block = rows.iloc[indices]
        is_share = statistic == "mean" and bool(block["is_indicator"].all())
        decimals = min(choose_estimate_decimals(block), _MAX_DECIMALS)
        decimals = max(decimals - 2, 1) if is_share else decimals
        formats[indices] = f"#,##0.{'0' * decimals}".rstrip(".") + "%" * is_share
    return formats


def build_publication_sheet(outcome: EstimateOutcome, title: str, subtitle: str, notes: Sequence[str]) -> Sheet:
    """Build the sheet with total rows, number formats and flags. `notes` follow the meanings of the flags."""
    rows = compute_table_with_totals(outcome)
    is_difference = outcome.request.reference is not None
    flags = _find_unreliable_rows(rows, is_difference)
    marks = np.add.reduce([np.where(mask, flag, "").astype(object) for flag, (mask, _) in flags.items()])
    formats = _choose_number_formats(rows, outcome.request.statistic)
    level = format_level(outcome.request.level)
    labels = [
        ("Variable", "response"),
        ("Level", "level"),
        *((str(name), index) for index, name in enumerate(outcome.request.domain_names)),
        ("Quantile", "quantile"),
    ]
    columns = [
        *((heading, rows[name], "General") for heading, name in labels if rows[name].notna().any()),
        ("Difference" if is_difference else "Estimate", rows["estimate"], formats),
        ("Flag", pd.Series(marks), "General"),
        ("Standard error", rows["se"], formats),
        (f"Lower {level} limit", rows["lower"], formats),
        (f"Upper {level} limit", rows["upper"], formats),
        *[("Relative error", rows["cv"], "0.0%")] * (not is_difference),
        ("Sample rows", rows["n"], "#,##0"),
    ]
    headings, values, column_formats = zip(*columns, strict=True)
    return Sheet(
        table=pd.concat(values, axis=1).set_axis(list(headings), axis=1),
        title=title,
        subtitle=subtitle,
        number_formats=np.column_stack([np.broadcast_to(item, len(rows)) for item in column_formats]),
        is_total=rows["is_total"].to_numpy(),
        is_flagged=marks != "",
        notes=[*(f"{flag} Unreliable: {meaning}." for flag, (mask, meaning) in flags.items() if mask.any()), *notes],
    )
