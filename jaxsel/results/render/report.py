"""Render a `Document` as a self-contained HTML page. All text is escaped, and the page's policy forbids scripts."""

import base64
import platform
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from importlib.metadata import version
from importlib.resources import files
from typing import NamedTuple

import pandas as pd

from jaxsel._core.version import __version__
from jaxsel.results.calls import Call
from jaxsel.results.charts.figures import Chart, render_charts
from jaxsel.results.document import CHECK_MARK, Block, Document, Figure, Table
from jaxsel.results.render.rounding import NOT_AVAILABLE, format_table

_MAX_ROW_COUNT = 500
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_NUMBER_PATTERN = re.compile(rf"([-+<>\d.,e%∞ ±]| to )*|{NOT_AVAILABLE}")
_LONG_TEXT_LENGTH = 32
_WIDE_TABLE_COLUMN_COUNT = 8


class Provenance(NamedTuple):
    """How a result was computed.

    Attributes:
        call: The call that returned the result, if it was recorded.
        command: The command line, which the report shows instead of the Python call. None for a Python call.
        runtime: The precision, the devices and the engine, as a sentence.
    """

    call: Call | None
    command: str | None
    runtime: str


def _read_resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _render_element(tag: str, text: str, css_class: str = "") -> str:
    attribute = f' class="{css_class}"' if css_class else ""
    return f"<{tag}{attribute}>{escape(text)}</{tag}>"


def _choose_column_class(texts: pd.Series, is_wide_table: bool) -> str:
    if set(texts) <= {CHECK_MARK, ""}:
        return "marks"
    if all(map(_NUMBER_PATTERN.fullmatch, texts)):
        return "number"
    return "long" if max(map(len, texts)) > _LONG_TEXT_LENGTH else "" if is_wide_table else "short"


def _render_table(table: Table) -> str:
    data = table.data if table.transform is None else table.transform(table.data)
    cells = format_table(data, table.headings, table.percent_columns).head(_MAX_ROW_COUNT)
    css_classes = [_choose_column_class(texts, cells.shape[1] > _WIDE_TABLE_COLUMN_COUNT) for _, texts in cells.items()]

    def render_row(tag: str, texts: list[str]) -> str:
        elements = (_render_element(tag, text, css_class) for text, css_class in zip(texts, css_classes, strict=True))
        return f"<tr>{''.join(elements)}</tr>"

    header = render_row("th", list(cells))
    body = "\n".join(render_row("td", texts) for texts in cells.to_numpy().tolist())
    caption = table.caption
    if len(data) > _MAX_ROW_COUNT:
        caption = f"These are the first {_MAX_ROW_COUNT} of {len(data):,} rows. {caption}"
    paragraph = _render_element("p", caption, "caption") if caption else ""
    return f'{paragraph}<div class="scroll"><table><thead>{header}</thead><tbody>{body}</tbody></table></div>'


def _render_figure(chart: Chart, caption: str) -> str:
    encoded_image = base64.b64encode(render_charts([chart], "png")).decode()
    image = f'<img alt="{escape(caption)}" src="data:image/png;base64,{encoded_image}">'
    return f"<figure>{image}{_render_element('figcaption', caption)}</figure>"


def _render_blocks(blocks: Iterable[Block | Sequence[Block]], charts: Mapping[str, Chart]) -> Iterator[str]:
    """Yield the markup of each non-empty block, calling the functions that build report-only blocks."""
    for block in filter(None, blocks):
        if isinstance(block, str):
            yield _render_element("p", block)
        elif isinstance(block, Table):
            yield _render_table(block)
        elif isinstance(block, Figure):
            chart = charts.get(block.chart) if isinstance(block.chart, str) else block.chart
            if chart is not None:
                yield _render_figure(chart, block.caption)
        else:
            yield from _render_blocks([block()] if callable(block) else block, charts)


def _render_methods(sentences: Sequence[str]) -> Iterator[str]:
    text = " ".join([*filter(None, sentences), f"Computations used jaxsel {__version__}."])
    yield _render_element("h2", "Methods")
    yield _render_element("p", text)
    bibliography = tomllib.loads(_read_resource("references.toml"))
    if references := [_render_element("p", entry) for citation, entry in bibliography.items() if citation in text]:
        yield _render_element("h2", "References")
        yield f'<div class="references">{"".join(references)}</div>'


def _format_arguments(arguments: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items() if name != "self")


def _render_provenance(provenance: Provenance) -> Iterator[str]:
    call, command, runtime = provenance
    yield _render_element("h2", "To repeat this analysis")
    if command is None and call is not None:
        command = f"{'calibrated' if 'self' in call.given else 'jaxsel'}.{call.verb}({_format_arguments(call.given)})"
    if command is not None:
        yield _render_element("pre", command)
    if call is not None:
        defaults = {
            name: value for name, value in call.defaults.items() if name not in call.given and value is not None
        }
        if defaults:
            yield _render_element("p", f"Left at their defaults: {_format_arguments(defaults)}.", "caption")
    versions = [f"{name} {version(name)}" for name in ("jax", "numpy", "pandas", "formulaic")]
    software = ", ".join([f"jaxsel {__version__}", f"Python {platform.python_version()}", *versions])
    yield _render_element("p", f"{software}. {runtime}", "caption")


def render_report(document: Document, charts: Mapping[str, Chart], provenance: Provenance) -> bytes:
    """Render every part of `document`.

    Args:
        document: The content.
        charts: The charts that the document's figures name.
        provenance: The content of the last section.

    Returns:
        The page, encoded as UTF-8.
    """
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">',
        _render_element("title", document.title),
        f"<style>{_read_resource('report.css')}</style>",
        _render_element("h1", document.title),
        _render_element("p", " ".join(filter(None, document.finding)), "finding"),
    ]
    if warnings := "".join(_render_blocks(document.warnings, charts)):
        parts.append(f'<div class="warnings">{warnings}</div>')
    parts += _render_blocks(document.figures, charts)
    for heading, blocks in document.sections.items():
        if elements := list(_render_blocks(blocks, charts)):
            parts += [_render_element("h2", heading), *elements]
    parts += [*_render_methods(document.methods()), *_render_provenance(provenance), "</html>"]
    return "\n".join(parts).encode()
