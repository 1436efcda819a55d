"""General chart types. Each function draws a labelled table on a matplotlib Axes."""

import textwrap
from collections.abc import Iterable
from itertools import count, cycle, takewhile
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._core.text import split_outside_brackets

MAX_ROW_COUNT = 40
MAX_MODEL_LABEL_LENGTH = 120
"""If any model label is longer than this, models are labelled by number."""
_LABEL_WIDTH = 52
BLUE = "#2b6cb0"
ORANGE = "#dd6b20"
GREY = "#4a5568"
LIGHT_GREY = "#e2e8f0"
_MARKERS = "osD^vPX"


def _escape_math(label: object) -> str:
    """Escape dollar signs, which matplotlib interprets as mathtext delimiters."""
    return str(label).replace("$", r"\$")


def format_numbered_model(number: int, label: str) -> str:
    """Format the substitute for a long model label, as in "Model 1 (12 terms)"."""
    term_count = 0 if label in ("0", "1") else len(split_outside_brackets(label, "+"))
    return f"Model {number} ({term_count} term{'s' * (term_count != 1)})"


def _count_common_prefix(words: list[list[str]]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*words, strict=False))))


def _strip_common_affixes(texts: list[str]) -> list[str]:
    """Remove the leading and trailing words that all `texts` share, except the last word of the common prefix."""
    words = [text.split(" ") for text in texts]
    prefix_length = _count_common_prefix([label_words[:-1] for label_words in words])
    suffix_length = _count_common_prefix([label_words[:prefix_length:-1] for label_words in words])
    prefix_length = max(prefix_length - 1, 0)
    return [
        "..." * (prefix_length > 0)
        + " ".join(label_words[prefix_length : len(label_words) - suffix_length])
        + "..." * (suffix_length > 0)
        for label_words in words
    ]


def shorten_labels(
    labels: Iterable[object], numbers: Iterable[int] | None = None, width: int = _LABEL_WIDTH
) -> list[str]:
    """Shorten `labels` to `width` characters by removing common affixes, and then by eliding and numbering them."""
    texts = [" ".join(str(label).split()) for label in labels]
    if max(map(len, texts), default=0) > MAX_MODEL_LABEL_LENGTH and max(text.count(" + ") for text in texts) > 1:
        return list(map(format_numbered_model, numbers or count(1), texts))
    if len(set(texts)) > 1 and max(map(len, texts)) > width:
        texts = _strip_common_affixes(texts)
    if max(map(len, texts), default=0) > width:
        half = width // 2
        texts = [
            f"{i}. " + (text if len(text) <= width else f"{text[:half]}...{text[-half + 3 :]}")
            for i, text in zip(numbers or count(1), texts, strict=False)
        ]
    return [_escape_math(text) for text in texts]


def label_axes(ax: Any, title: str, x: object = "", y: object = "") -> None:
    """Set the title and the axis labels."""
    # Long y tick labels reduce the width available to the title.
    max_label_length = max((len(label.get_text()) for label in ax.get_yticklabels()), default=0)
    ax.set_title(_escape_math(textwrap.fill(title, 80 - 2 * max_label_length // 3)), loc="left", fontsize=11)
    ax.set(xlabel=_escape_math(x), ylabel=_escape_math(y))
    ax.spines[["top", "right"]].set_visible(False)


def _add_truncation_note(title: str, displayed_count: int, row_count: int) -> str:
    return title if displayed_count == row_count else f"{title} (the first {displayed_count} of {row_count:,})"


def _format_plain_ticks(axis: Any) -> None:
    """Format ticks as 4,100,000, instead of 4.1 with an offset text of 1e6."""
    axis.get_major_locator().set_params(nbins=5)
    axis.set_major_formatter(lambda value, _: f"{round(value, 14):z,.12g}")


def _add_legend(ax: Any, labels: list[str]) -> None:
    from matplotlib.transforms import offset_copy

    # Labels are passed explicitly, because matplotlib omits an artist's label that starts with an underscore.
    lines = [line for line in ax.lines if line.get_gid() == "series"]
    # The offset below the x axis is in points, so it is independent of the chart's height.
    legend_transform = offset_copy(ax.transAxes, ax.figure, y=-32, units="points")
    columns = 3 if max(map(len, labels)) < 25 else 2
    style = {"ncols": columns, "frameon": False, "fontsize": 8}
    ax.legend(lines, labels, loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=legend_transform, **style)


def draw_heatmap(ax: Any, table: pd.DataFrame, title: str, x: str, diverging: bool = False) -> None:
    """Draw proportions. If `diverging`, `table` is a pairwise matrix, and its columns are labelled by row number."""
    title = _add_truncation_note(title, min(len(table), MAX_ROW_COUNT), len(table))
    table = table.iloc[:MAX_ROW_COUNT, : MAX_ROW_COUNT if diverging else None]
    values = table.to_numpy(float, copy=True)
    rows = shorten_labels(table.index)
    columns = [str(label) for label in table.columns]
    if diverging:
        np.fill_diagonal(values, np.nan)
        columns = [str(i + 1) for i in range(len(rows))]
        rows = (
            rows
            if rows[0].startswith(("1. ", "Model 1 "))
            else [f"{i}. {row}" for i, row in zip(columns, rows, strict=True)]
        )
    image = ax.imshow(
        values, cmap="RdBu" if diverging else "Blues", vmin=0, vmax=1 if diverging else None, aspect="auto"
    )
    tick_step = -(-len(columns) // 20)
    ax.set_xticks(
        range(0, len(columns), tick_step), columns[::tick_step], fontsize=8, rotation=45 * (len(columns[-1]) > 3)
    )
    ax.set_yticks(range(len(rows)), rows, fontsize=8)
    ax.figure.colorbar(image, ax=ax, label="share of voters")
    label_axes(ax, title, x)


def draw_shares(ax: Any, values: pd.Series, title: str, marks: pd.DataFrame | None = None) -> None:
    """Draw a bar for each proportion, in descending order, with a marker for each column of `marks`."""
    order = np.argsort(-values.to_numpy(float), kind="stable")[: 2 * MAX_ROW_COUNT]
    displayed = values.iloc[order]
    ax.barh(range(len(displayed)), displayed, color=BLUE, alpha=0.75)
    if marks is not None and marks.shape[1]:
        for (_, column), marker, color in zip(marks.items(), cycle(_MARKERS), cycle((ORANGE, "black", "#38a169"))):
            style = {"marker": marker, "color": color, "markeredgecolor": "white", "linestyle": "none"}
            ax.plot(column.to_numpy(float)[order], range(len(displayed)), clip_on=False, gid="series", **style)
        _add_legend(ax, shorten_labels(marks.columns))
    ax.set_yticks(range(len(displayed)), shorten_labels(displayed.index), fontsize=8)
    ax.set(xlim=(0, 1), ylim=(max(len(displayed), 1) - 0.4, -0.6))
    label_axes(ax, _add_truncation_note(title, len(displayed), len(values)))
    ax.xaxis.set_major_formatter(lambda share, _: f"{share:.0%}")


def draw_lines(
    ax: Any,
    table: pd.DataFrame,
    title: str,
    y: str,
    *,
    reference: float | None = None,
    mark: Any = None,
    numbers: list[int] | None = None,
) -> None:
    """Draw each column against the index, and circle the point `mark`. A wide range of x uses a symlog scale."""
    for i, (_, column) in enumerate(table.items()):
        observed = column.dropna()
        marker = _MARKERS[i % len(_MARKERS)] if len(observed) < 50 or not observed.index.is_unique else None
        # A series with several values at one x is drawn without a connecting line.
        line = "-" if observed.index.is_unique else "none"
        ax.plot(
            observed.index.to_numpy(), observed.to_numpy(), marker=marker, markersize=4, linestyle=line, gid="series"
        )
    if table.index.dtype.kind in "iu":
        ax.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        ax.ticklabel_format(axis="x", style="plain", useOffset=False)
    elif (
        table.index.dtype.kind == "f"
        and len(positive_x := table.index[table.index > 0])
        and positive_x.max() > 30 * positive_x.min()
    ):
        ax.set_xscale("symlog", linthresh=positive_x.min(), linscale=0.5)
        ax.set_xlim(table.index.min() - 0.3 * positive_x.min(), 1.5 * positive_x.max())
        ax.xaxis.set_major_formatter("{x:g}")
    if reference is not None:
        ax.axhline(reference, color=GREY, linestyle="--", linewidth=1)
    if mark is not None:
        ax.plot(*mark, "o", markersize=12, fillstyle="none", color=ORANGE, markeredgewidth=2)
    if table.shape[1] > 1:
        _add_legend(ax, shorten_labels(table.columns, numbers))
    label_axes(ax, title, table.index.name or "", y)


def draw_histogram(
    ax: Any, values: np.ndarray, title: str, x: str, reference: float, *, with_normal: bool = False
) -> None:
    """Draw a histogram with a line at `reference` and, if `with_normal`, the fitted normal density."""
    spread = values.std()
    is_variable = spread > 1e-12 * abs(values.mean())
    span = None if is_variable else (values[0] - 0.5 - abs(values[0]) / 100, values[0] + 0.5 + abs(values[0]) / 100)
    _, edges, _ = ax.hist(values, int(np.clip(len(values) ** 0.5, 9, 60)), range=span, color=BLUE, alpha=0.75)
    if with_normal and is_variable:
        grid = np.linspace(edges[0], edges[-1], 200)
        density = np.exp(-(((grid - values.mean()) / spread) ** 2) / 2) / (spread * np.sqrt(2 * np.pi))
        ax.plot(grid, density * len(values) * (edges[1] - edges[0]), color=ORANGE)
    ax.axvline(reference, color=GREY, linestyle="--", linewidth=1)
    _format_plain_ticks(ax.xaxis)
    label_axes(ax, title, x, "count")


def draw_intervals(
    ax: Any, table: pd.DataFrame, title: str, reference: float | None = None, x: str = "estimate"
) -> None:
    """Draw each row's estimate as a marker and its interval as a bar. A marker without an interval is hollow."""
    displayed = table[: 2 * MAX_ROW_COUNT]
    rows = np.arange(len(displayed))
    estimates = displayed["estimate"].to_numpy(float)
    has_interval = displayed["lower"].notna().to_numpy()
    ax.hlines(rows, displayed["lower"], displayed["upper"], color=BLUE)
    ax.plot(estimates[has_interval], rows[has_interval], "o", color=BLUE, markersize=5)
    ax.plot(estimates[~has_interval], rows[~has_interval], "o", color=ORANGE, markersize=5, fillstyle="none")
    if reference is not None:
        ax.axvline(reference, color=GREY, linestyle="--", linewidth=1)
    ax.set_yticks(rows, shorten_labels(displayed.index), fontsize=8)
    ax.set_ylim(max(len(displayed), 1) - 0.4, -0.6)
    ax.grid(axis="y", color=LIGHT_GREY, linewidth=0.6)
    ax.set_axisbelow(True)
    _format_plain_ticks(ax.xaxis)
    label_axes(ax, _add_truncation_note(title, len(displayed), len(table)), x)
