"""Reading of delimited text, with detection of the separator, the decimal mark and any title lines."""

import csv
import io
import re
from bisect import bisect
from collections import Counter
from itertools import accumulate, islice
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError
from jaxsel._io.cells import MISSING_MARKERS, detect_decimal_mark, find_non_numeric_columns, find_rounded_columns
from jaxsel._io.grid import HEAD_ROWS, build_raw_table, build_table, find_header_row, is_number, is_year_sequence

_SEPARATORS = "\t;|, "
_HEAD_BYTES = 2**18
_MIN_HEAD_ROWS = 10


def _split_rows(lines: list[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """Return the cells of each row, and the number of the line on which each row ends."""
    reader = csv.reader((line.strip(" \n") + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows_and_lines = [(row, reader.line_num) for row in reader]
    return [row for row, _ in rows_and_lines], [line for _, line in rows_and_lines]


def _detect_separator(head: list[str]) -> str:
    """Return the separator that gives the most rows the same width. A space scores half as much as the others."""

    def score_separator(separator: str) -> float:
        rows = [row for row in _split_rows(head, separator)[0] if row]
        max_count = max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)
        if separator != " ":
            return max_count
        is_one_column_of_phrases = max_count < len(rows) and not any(is_number(cell) for row in rows for cell in row)
        return 0 if is_one_column_of_phrases else max_count / 2

    best = max(_SEPARATORS, key=score_separator)
    return best if score_separator(best) > sum(bool(line.strip()) for line in head) / 4 else ","


def _count_full_rows(content: bytes, separator: str, width: int) -> int:
    """Count the lines that have `width - 1` separators outside quotes."""
    data = np.frombuffer(content, np.uint8)
    separators, line_ends, quotes = (np.flatnonzero(data == ord(character)) for character in (separator, "\n", '"'))
    if len(quotes):
        separators, line_ends = (indices[quotes.searchsorted(indices) % 2 == 0] for indices in (separators, line_ends))
    return int((np.diff(separators.searchsorted([0, *line_ends.tolist(), len(data)])) == width - 1).sum())


def _check_row_widths(content: bytes, separator: str, first_line: int, width: int) -> None:
    rows, ends = _split_rows(content.decode().split("\n")[first_line:], separator)
    for row, end in zip(rows, ends, strict=True):
        if any(cell.strip() for cell in (row if len(row) < width else row[width:])):
            raise InputError(
                f"Line {first_line + end} has {len(row)} cells where the header has {width}: "
                f"'{separator.join(row)[:60]}'. Correct or remove it."
            )


def _remove_comments(head: list[str]) -> list[str]:
    """Blank the lines that start with "# ", except a header such as `# of rooms,price` directly above the data."""
    lines = ["\n" if line.startswith("# ") else line for line in head]
    first_index = next((i for i, line in enumerate(lines) if line.strip()), 0)
    comment_indices = [i for i in range(first_index) if head[i].strip()]
    if not comment_indices:
        return lines
    separator = _detect_separator(lines)
    # `numpy.savetxt` starts its header with "# ". With a space as separator, "#" would be a column name.
    line = head[comment_indices[-1]].removeprefix("# " * (separator == " "))
    (names,), _ = _split_rows([line], separator)
    first_row, *other_rows = [row for row in _split_rows(lines[first_index:], separator)[0] if row]
    numbers = [cell for cell in first_row if is_number(cell)]
    has_repeated_value = any(
        cell == other for row in other_rows for cell, other in zip(first_row, row, strict=False) if cell
    )
    is_data = has_repeated_value or (numbers and not is_year_sequence(numbers))
    if is_data and len(names) == len(first_row):
        lines[comment_indices[-1]] = line
    return lines


def read_delimited(text: str, decimal: str | None, raw: bool) -> pd.DataFrame:
    """Find and read the table in a text.

    Args:
        text: The file's content.
        decimal: The decimal mark, or None to detect it.
        raw: Whether cells are returned as unparsed text. `attrs` then holds the separator and the decimal mark.

    Returns:
        The table, indexed by row number below the header, counting from 0 and including empty rows.
    """
    if text.startswith("```"):
        # Remove Markdown code fences, without changing the line numbers.
        text = re.sub(r"(?m)^```\w*", "", text)
    # pandas parses UTF-8 bytes, and a StringIO would hold four bytes for each character.
    content = (text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text).encode()
    lines = list(islice(io.BytesIO(content), HEAD_ROWS))
    # The head is parsed once for each separator, and a few rows of a wide table are enough.
    del lines[_MIN_HEAD_ROWS + bisect(list(accumulate(map(len, lines))), _HEAD_BYTES) :]
    head = [line.decode() for line in lines]
    if head and re.fullmatch(r"sep=.\n", head[0]):
        head[0] = "\n"
    head = _remove_comments(head)
    separator = _detect_separator(head)
    rows, end_lines = _split_rows(head, separator)
    start = find_header_row(rows)
    header = rows[start]
    body = [row for row in rows[start + 1 :] if any(row)]
    if body and all(len(row) == len(header) + 1 for row in body):
        # R's write.table has no header cell for row names. Other programs end each row with a separator.
        header = ["", *header] if any(row[-1].strip() for row in body) else [*header, ""]
    while len(header) > 1 and not header[-1].strip() and body and len(body[0]) < len(header):
        header = header[:-1]

    body_offset = sum(map(len, lines[: end_lines[start]])) if body else len(content)

    def parse_cells(**options: Any) -> pd.DataFrame:
        stream = io.BytesIO(content)
        stream.seek(body_offset)
        return pd.read_csv(
            stream,
            sep=r"\s+" if separator == " " else separator,
            names=range(len(header)),
            usecols=range(len(header)),
            index_col=False,
            keep_default_na=False,
            low_memory=False,
            **{"skipinitialspace": True, "na_values": MISSING_MARKERS} | options,
        )

    try:
        cells = parse_cells()
    except ValueError as error:
        _check_row_widths(content, separator, end_lines[start], len(header))
        raise InputError(f"The table cannot be read: {str(error).strip()}. Look for an unclosed quote.") from error
    # pandas pads a short row and truncates a long one. Splitting every row in Python takes several times as long as it.
    may_be_padded = cells.iloc[:, -1].isna().any()
    is_regular = not may_be_padded and content.count(separator.encode(), body_offset) == len(cells) * (len(header) - 1)
    if not is_regular and (
        separator == " " or _count_full_rows(content[body_offset:], separator, len(header)) != len(cells)
    ):
        _check_row_widths(content, separator, end_lines[start], len(header))
    has_commas = any(cells[index].astype(str).str.contains(r"\d,\d").any() for index in find_non_numeric_columns(cells))
    if decimal is None and (has_commas or separator == ";"):
        decimal = detect_decimal_mark(parse_cells(dtype=object), is_point_ambiguous=separator == ";")
    if decimal == ",":
        cells = parse_cells(decimal=decimal)
    if rounded_columns := find_rounded_columns(cells):
        cells = parse_cells(decimal=decimal or ".", dtype=dict.fromkeys(rounded_columns, object))
    table = build_table(header, cells, decimal or ".")
    if raw:
        # Spaces after a separator belong to the cell, unless they precede a quote.
        skips_spaces = separator == " " or re.search(f'(^|[\n{separator}]) +"', text) is not None
        table = build_raw_table(
            header, parse_cells(dtype=object, na_values=(), skipinitialspace=skips_spaces), table.index
        )
        table.attrs = {"separator": separator, "decimal": decimal or "."}
    return table
