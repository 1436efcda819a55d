"""Deferred charts, and their rendering to matplotlib figures and image files."""

import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Chart(NamedTuple):
    """A chart that has not been drawn yet.

    Attributes:
        draw: Draws the chart on a matplotlib Axes.
        rows: The number of labelled rows, which determines the height.
    """

    draw: Callable[[Any], None]
    rows: int = 0

    @property
    def size(self) -> tuple[float, float]:
        """The width and height, in inches."""
        return 8.5, max(2.2, 1.6 + 0.19 * min(self.rows, 100)) if self.rows else 4.0


def create_axes(chart: Chart) -> Any:
    """Create a figure of the size of `chart`, and return its Axes."""
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=chart.size, layout="constrained")[1]


def render_charts(charts: Sequence[Chart], image_format: str) -> bytes:
    """Render `charts` as one image, stacked vertically. No display is required."""
    from matplotlib.figure import Figure

    heights = [chart.size[1] for chart in charts]
    figure = Figure((charts[0].size[0], sum(heights)), layout="constrained")
    for chart, panel in zip(
        charts, figure.subfigures(len(charts), squeeze=False, height_ratios=heights)[:, 0], strict=True
    ):
        chart.draw(panel.subplots())
    figure.savefig(buffer := io.BytesIO(), format=image_format, dpi=144)
    return buffer.getvalue()
