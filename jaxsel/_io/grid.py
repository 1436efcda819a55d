"""Detection of the table in a grid of cells: its header, its row names, and any surrounding text."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, quote_names
from jaxsel._io.cells import find_non_numeric_columns, format_row, is_missing_number, is_text, parse_column

HEAD_ROWS = 200
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_YEAR = re.compile(r"(18|19|20|21)\d\d")
_SUMMARY_ROW = re.compile(r"(grand |sub)?(totals?|sum|average):?", re.IGNORECASE)


def is_number(cell: str) -> bool:
    """Whether a cell is a plain number, with either decimal mark."""
    return bool(_NUMBER.fullmatch(cell.strip()))


def find_header_row(head: Sequence[Sequence[str]]) -> int:
    """Return the index of the first row that fills most of the table's width. Rows above it are a title."""
    filled_counts = [sum(bool(cell.strip()) for cell in row) for row in head]
    if not any(filled_counts):
        raise InputError("The file holds no table.")
    modal_count = max(Counter(filter(None, filled_counts)).items(), key=lambda item: (item[0] > 1, item[1], item[0]))[0]
    filled_rows = [cells for cells, count in zip(head, filled_counts, strict=True) if count]
    for row, count in enumerate(filled_counts):
        if not count:
            continue
        del filled_rows[0]
        # A title or a note can be nearly as wide as a narrow table, but it has no numbers directly below it.
        if count >= modal_count or (2 * count >= modal_count and any(map(is_number, filled_rows[0]))):
            _check_single_header(filled_rows)
            return row
    raise AssertionError("some row has the modal width")


def _check_single_header(body: Sequence[Sequence[str]]) -> None:
    """Raise if the first row holds non-repeated words above numeric columns, as a row of names or units does."""
    if len(body) < 4 or any(re.search(r"(?i)\d|^\W?inf(inity)?$", cell) or is_missing_number(cell) for cell in body[0]):
        return
    columns = list(zip(*body, strict=False))
    if any(all(map(is_number, rest)) for _, *rest in columns) and not any(first in rest for first, *rest in columns):
        raise InputError(
            f"The row under the header has words ({quote_names(body[0], 3)}) over columns of numbers, so it "
            "looks like a second header. Keep one row of names."
        )


def is_year_sequence(cells: Sequence[str]) -> bool:
    """Whether `cells` are distinct years, which are plausible column names."""
    return len(set(cells)) == len(cells) and all(_YEAR.fullmatch(cell.strip()) for cell in cells)


def _check_header_has_names(names: Sequence[str], body: pd.DataFrame) -> None:
    numeric = [name for name, dtype in zip(names, body.dtypes.tolist(), strict=True) if dtype.kind in "iuf"]
    if not numeric or not all(map(is_number, numeric)):
        return
    if is_year_sequence(numeric):
        # A year above a column of years is data, unless the row's years are consecutive.
        is_evenly_spaced = len(numeric) > 1 and set(np.diff([int(year) for year in numeric])) in ({1}, {-1})
        numeric_body = body.select_dtypes("number").astype(float)
        is_year = (numeric_body % 1 == 0) & (numeric_body >= 1800) & (numeric_body < 2200)
        if is_evenly_spaced or not (is_year | numeric_body.isna()).all().any():
            return
    is_consecutive = numeric in ([str(i + start) for i in range(len(numeric))] for start in (0, 1))
    has_fractions = (body.select_dtypes("number") % 1 > 0).any().all()
    is_distinct_integers = all(name.isdigit() for name in numeric) and len(set(numeric)) == len(numeric)
    if not (is_distinct_integers and has_fractions) and not (
        is_consecutive and len(numeric) > 2 and _has_no_permutation_row(numeric, body)
    ):
        raise InputError(
            f"The first row holds numbers ({', '.join(numeric[:3])}), not names. Add a row of column names."
        )


def _has_no_permutation_row(header_numbers: Sequence[str], body: pd.DataFrame) -> bool:
    """Whether no row of `body` is a permutation of `header_numbers`. If one is, a first row 1, 2, 3 may be a ballot."""
    values = np.sort(body.select_dtypes("number").to_numpy(), axis=1)
    return not (values == np.array(header_numbers, float)).all(1).any()


def _normalize_column_names(header: Sequence[str]) -> list[str]:
    return [" ".join(name.splitlines()).strip() for name in header]


def build_raw_table(header: Sequence[str], cells: pd.DataFrame, rows: pd.Index) -> pd.DataFrame:
    """Return the unparsed cells of `rows`, for every column that has a name or a value."""
    names = _normalize_column_names(header)
    column_indices = [i for i, name in enumerate(names) if name or (cells.iloc[:, i].fillna("") != "").any()]
    return cells.loc[rows].iloc[:, column_indices].set_axis([names[i] for i in column_indices], axis=1)


def build_table(header: Sequence[str], body: pd.DataFrame, decimal: str) -> pd.DataFrame:
    """Name and parse the columns, preserving the index. Drop empty rows and columns, and a column of row names."""
    names = _normalize_column_names(header)
    body = body.copy(deep=False)
    for index in find_non_numeric_columns(body):
        if is_text(column := body.iloc[:, index]):
            body.isetitem(index, parse_column(column, decimal))
    column_indices = [i for i, name in enumerate(names) if name or body.iloc[:, i].notna().any()]
    row_names = None
    if column_indices and names[column_indices[0]] in ("", "Unnamed: 0"):
        is_unique = body.iloc[:, column_indices[0]].dropna().is_unique
        row_names = body.iloc[:, column_indices.pop(0)] if is_unique else None
    for i in column_indices:
        if not names[i]:
            row = int(body.iloc[:, i].notna().to_numpy().argmax())
            raise InputError(
                f"Column {i + 1} has no name, but {format_row(row)} has '{body.iloc[row, i]}' in it. "
                "Name the column, or delete it."
            )
    row_count = len(body)
    body = body.iloc[:, column_indices].dropna(how="all")
    if len(body) < row_count:
        # An empty row converts every integer column to floats, so they are converted back.
        floats = body.select_dtypes(float)
        body = body.astype(dict.fromkeys(floats.columns[((floats % 1 == 0) & (floats.abs() < 1e15)).all()], np.int64))
    if body.empty:
        raise InputError("The file has no rows of data under its header.")
    _check_header_has_names([names[i] for i in column_indices], body)
    labels = body.iloc[:, 0] if row_names is None else row_names[body.index]
    if _SUMMARY_ROW.fullmatch(str(labels.iloc[-1])) and (labels == labels.iloc[-1]).sum() == 1:
        raise InputError(f"The last row is labelled '{labels.iloc[-1]}', so it looks like a summary. Remove it.")
    return body.set_axis([names[i] for i in column_indices], axis=1)
