"""The base class of all results."""

__lazy_modules__ = ["jaxsel._core.files", "jaxsel._io.json_data", "jaxsel._io.write"]

import dataclasses
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import pandas as pd

from jaxsel._core.errors import validate_choice
from jaxsel._core.files import write_atomically
from jaxsel._io.json_data import to_json_compatible
from jaxsel._io.write import require_writer, serialize_tables
from jaxsel._runtime.dispatch import Execution, get_execution
from jaxsel.results.calls import Call
from jaxsel.results.charts.figures import Chart, create_axes
from jaxsel.results.document import Document, Table
from jaxsel.results.render.summary import render_html_summary, render_text_summary


class Result(ABC):
    """The base class of all results. A result prints as a text summary, and displays as HTML in a notebook.

    Attributes:
        table: The main table.
        devices: The number of devices that ran the computation.
        dtype: The floating-point precision of the computation.
        call: The name of the entry point (`verb`) and its arguments (`given`), without tables. None for a result
            whose call is not recorded.
    """

    table: pd.DataFrame
    call: Call | None = None
    devices = 1
    dtype = "float64"
    _execution: Execution

    def __new__(cls, *_arguments: Any, **_keywords: Any) -> Self:
        result = super().__new__(cls)
        result._execution = get_execution()
        return result

    @property
    def engine(self) -> str:
        """ "jax" if any stage ran as a compiled program, and otherwise "numpy"."""
        return self._execution.engine

    @property
    def backend(self) -> str:
        """The kind of device that ran the computation, such as "cpu" or "gpu"."""
        return self._execution.backend

    @property
    def _call_options(self) -> dict[str, Any]:
        """Every argument of `call`, provided or default. Empty if `call` is None."""
        return {} if self.call is None else self.call.defaults | self.call.given

    @abstractmethod
    def build_document(self) -> Document:
        """Build the content of the summary and of the report. results/document.py describes the parts."""

    @abstractmethod
    def charts(self) -> dict[str, Chart]:
        """Build the charts that `plot` can draw, by name, with the main chart first."""

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables that `--out FILE.xlsx` writes as sheets.

        Returns:
            The tables by name, with the main table first.
        """
        return {"table": self.table}

    def build_sheets(self) -> Mapping[str, Any]:
        """Build the sheets of a workbook, by name: each a DataFrame, or a formatted `Sheet`."""
        return self.tables()

    def to_excel(self, path: str | os.PathLike[str]) -> None:
        """Write the workbook that `--out FILE.xlsx` writes. Requires the `excel` extra.

        Args:
            path: The output file, with the suffix .xlsx.
        """
        file = Path(path).expanduser()
        suffix = validate_choice("workbook format", file.suffix.lower(), (".xlsx",))
        require_writer(suffix)
        write_atomically(file, serialize_tables(self.build_sheets(), suffix))

    def plot(self, kind: str | None = None, ax: Any = None) -> Any:
        """Draw a chart.

        Args:
            kind: The chart's name. By default, the result's main chart.
            ax: The matplotlib Axes to draw on. By default, those of a new figure.

        Returns:
            The Axes.
        """
        charts = self.charts()
        chart = charts[next(iter(charts)) if kind is None else validate_choice("plot", kind, charts)]
        ax = create_axes(chart) if ax is None else ax
        chart.draw(ax)
        return ax

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained HTML report with the finding, figures, tables and methods.

        Args:
            path: The output file, with the suffix .html or .htm.
        """
        file = Path(path).expanduser()
        validate_choice("report format", file.suffix.lower(), (".html", ".htm"))
        write_atomically(file, self.render_report())

    def render_report(self, command: str | None = None, extra_tables: Mapping[str, Table] | None = None) -> bytes:
        """Render the HTML report.

        Args:
            command: The command line to show instead of the Python call.
            extra_tables: Tables to append, by heading.

        Returns:
            The page, encoded as UTF-8.
        """
        from jaxsel.results.render.report import Provenance, render_report

        document = self.build_document()
        extra_sections = {heading: [table] for heading, table in (extra_tables or {}).items()}
        document = dataclasses.replace(document, sections={**document.sections, **extra_sections})
        runtime = f"Computed in {self.dtype} on {self.devices} x {self.backend}, by the {self.engine} engine."
        return render_report(document, self.charts(), Provenance(self.call, command, runtime))

    @abstractmethod
    def _get_summary_fields(self) -> dict[str, Any]:
        """Return the class-specific entries of `to_dict`."""

    def to_dict(self) -> dict[str, Any]:
        """Convert the result to builtin types.

        Returns:
            A dict that `json.dumps` accepts. Each table is a list of rows.
        """
        return to_json_compatible(
            {
                **self._get_summary_fields(),
                "table": self.table,
                "engine": self.engine,
                "backend": self.backend,
                "devices": self.devices,
                "dtype": self.dtype,
            }
        )

    def __repr__(self) -> str:
        return render_text_summary(self.build_document())

    def _repr_html_(self) -> str:
        return render_html_summary(self.build_document())
