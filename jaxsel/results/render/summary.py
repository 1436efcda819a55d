"""Render the summary of a `Document`, as text for a terminal or as an HTML fragment for a notebook."""

import html
import math
import re
import textwrap
from collections.abc import Iterator

import pandas as pd
from rich.cells import cell_len

from jaxsel.results.document import Document, Table

_MAX_ROW_COUNT = 60
_LINE_WIDTH = 100
_WIDE_COLUMN_WIDTH = 32
_CONTROL_PATTERN = re.compile(r"\r\n|[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_NUMBER_PATTERN = re.compile(r"[-+\d.,e%]*")


def format_summary_number(value: float) -> str:
    """Format `value` to four significant digits, or as an integer if its magnitude is in [1e4, 1e15)."""
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"


def _format_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Convert the leading rows to strings, with named index levels as columns and without empty columns."""
    rows = table.head(_MAX_ROW_COUNT).dropna(axis=1, how="all")
    rows = rows.reset_index(drop=not any(table.index.names), allow_duplicates=True)
    return rows.map(lambda cell: format_summary_number(cell) if isinstance(cell, float) else str(cell))


def _describe_truncation(table: pd.DataFrame) -> list[str]:
    return [f"... and {len(table) - _MAX_ROW_COUNT:,} more rows."] if len(table) > _MAX_ROW_COUNT else []


def _align_column(name: str, cells: list[str]) -> list[str]:
    """Pad `name` and `cells` to one terminal width. Numeric columns are right-aligned, and others left-aligned."""
    texts = [_CONTROL_PATTERN.sub(" ", text) for text in (name, *cells)]
    width = max(map(cell_len, texts))
    is_numeric = all(map(_NUMBER_PATTERN.fullmatch, cells))
    paddings = (" " * (width - cell_len(text)) for text in texts)
    return [padding + text if is_numeric else text + padding for text, padding in zip(texts, paddings, strict=True)]


def render_text_table(table: pd.DataFrame) -> str:
    """Render `table` as aligned columns."""
    cells = _format_cells(table)
    if cells.empty:
        return "  ".join(map(str, table.columns))
    columns = [_align_column(str(name), list(column)) for name, column in cells.items()]
    # Wide columns are sorted last so that the numeric columns stay within the terminal width.
    columns.sort(key=lambda lines: cell_len(lines[0]) > _WIDE_COLUMN_WIDTH)
    lines = ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
    return "\n".join([*lines, *_describe_truncation(table)])


def _render_text_block(block: str | Table) -> str:
    if isinstance(block, Table):
        return render_text_table(block.data)
    return textwrap.fill(block, _LINE_WIDTH, break_on_hyphens=False)


def _render_html_block(block: str | Table) -> str:
    if isinstance(block, str):
        return f"<p>{html.escape(block)}</p>"
    with pd.option_context("display.max_colwidth", None):
        markup = _format_cells(block.data).to_html(index=False, border=0)
    return "".join([markup, *map(_render_html_block, _describe_truncation(block.data))])


def _iterate_sections(document: Document) -> Iterator[tuple[str, list[str | Table]]]:
    """Yield the heading and the blocks of each non-empty section of the summary. The first has no heading."""
    opening = [" ".join(filter(None, document.finding)), *document.warnings]
    for heading, blocks in [("", opening), *document.sections.items()]:
        if summary_blocks := [block for block in blocks if isinstance(block, str | Table) and block]:
            yield heading, summary_blocks


def render_text_summary(document: Document) -> str:
    """Render the finding, the warnings, and the paragraphs and tables that are not report-only."""
    return "\n\n".join(
        (f"{heading}:\n" if heading else "") + "\n\n".join(map(_render_text_block, blocks))
        for heading, blocks in _iterate_sections(document)
    )


def render_html_summary(document: Document) -> str:
    """Render the content of `render_text_summary` as HTML, with all text escaped."""
    return "\n".join(
        (f"<h4>{html.escape(heading)}</h4>" if heading else "") + "\n".join(map(_render_html_block, blocks))
        for heading, blocks in _iterate_sections(document)
    )
