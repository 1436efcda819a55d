"""Reading of Excel workbooks, which may have sheets of notes and numbers stored as text."""

from contextlib import closing
from itertools import zip_longest
from typing import Any, BinaryIO

import pandas as pd

from jaxsel._core.errors import InputError, build_unknown_name_error, quote_names
from jaxsel._core.extras import import_extra
from jaxsel._io.cells import detect_decimal_mark
from jaxsel._io.grid import HEAD_ROWS, build_raw_table, build_table, find_header_row


def _is_table(cells: pd.DataFrame) -> bool:
    """Whether at least two rows hold numbers, which excludes sheets of notes and codebooks."""
    return int(cells.head(HEAD_ROWS).map(lambda cell: isinstance(cell, int | float)).any(axis=1).sum()) > 1


def _select_sheet(sheets: dict[str, pd.DataFrame], name: str | None) -> pd.DataFrame:
    if name is not None:
        if name not in sheets:
            raise build_unknown_name_error("sheet", name, sheets)
        return sheets[name]
    non_empty = [title for title, cells in sheets.items() if (cells != "").any(axis=None)] or list(sheets)[:1]
    tables = [title for title in non_empty if _is_table(sheets[title])] or non_empty
    if len(tables) > 1:
        raise InputError(
            f"The workbook has sheets {quote_names(non_empty)}. Choose one with --sheet (sheet= in jaxsel.read)."
        )
    return sheets[tables[0]]


def _format_decimal_comma(cell: Any) -> Any:
    return str(cell).replace(".", ",") if isinstance(cell, float) else cell


def _read_sheets(file: BinaryIO) -> dict[str, pd.DataFrame]:
    """Read each sheet's cells, with "" for an empty one. Errors keep their text, which pandas would read as NaN."""
    openpyxl = import_extra("openpyxl", "excel", "Reading a workbook")
    sheets = {}
    with closing(openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)) as workbook:
        for sheet in workbook.worksheets:
            # Some programs store wrong dimensions.
            sheet.reset_dimensions()
            cells = pd.DataFrame(dict(enumerate(zip_longest(*sheet.values))), dtype=object)
            sheets[sheet.title] = cells.where(cells.notna(), "")
    return sheets


def read_workbook(file: BinaryIO, sheet: str | None, decimal: str | None, raw: bool) -> pd.DataFrame:
    """Find and read the table in a workbook.

    Args:
        file: The workbook's content.
        sheet: The sheet's name, or None for the only one that holds a table.
        decimal: The decimal mark of numbers stored as text, or None to detect it.
        raw: Whether cells are returned as stored, without parsing.

    Returns:
        The table, indexed by row number below the header, counting from 0 and including empty rows.
    """
    cells = _select_sheet(_read_sheets(file), sheet)
    head = cells.head(HEAD_ROWS).fillna("").astype(str).to_numpy().tolist()
    start = find_header_row(head)
    body = cells.iloc[start + 1 :].reset_index(drop=True)
    if decimal is None:
        texts = [cell for cell in pd.unique(body.to_numpy().ravel()) if isinstance(cell, str)]
        decimal = detect_decimal_mark(pd.DataFrame(texts), is_point_ambiguous=False)
    # Columns that mix text and numbers are read as text, so the numbers need the same decimal mark.
    formatted = body.map(_format_decimal_comma) if decimal == "," else body
    table = build_table(head[start], formatted.infer_objects(), decimal)
    return build_raw_table(head[start], body.where(body != "", None), table.index) if raw else table
