"""The content of a result, independent of the output format.

A result implements `build_document`. Its summary (`repr` and `_repr_html_`) and its HTML report render that document:

| Part | Summary | Report |
|---|---|---|
| `finding`, `warnings` | yes | yes |
| In `sections`: a heading, a `str`, a `Table` | yes | yes |
| In `sections`: a `Figure`, or a function of no arguments | no | yes |
| `title`, `figures`, `methods` | no | yes |

`build_document` runs on every `repr`, so wrap anything expensive or report-only in a function: only the report calls
it. Empty strings, None and sections without content are omitted. `Stability.build_document` is a complete example.

```python
Document(
    title=f"Choosing a model for {response}",
    finding=["The best model has 2 of 4 terms.", "The runner-up is close." if is_close else ""],
    figures=[Figure("coefficients", "Each dot is an estimate.")],
    sections={
        "Models": [Table(self.table, "Best first.", {"weight": "Weight"}, percent_columns=["weight"])],
        "Allocation": [lambda: Table(self.allocation)],
    },
    methods=self._describe_methods,
)
```
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

import pandas as pd

from jaxsel.results.charts.figures import Chart

CHECK_MARK = "●"
"""A table cell that means "included". The report centers a column that has no other text."""


@dataclass(frozen=True)
class Table:
    """A table of unformatted values.

    The summary prints `data` under its own column names, to four significant digits. The other fields apply only to
    the report, which also merges each column `x_mcse` into column `x` as "value ± error". Both show named index levels
    as leading columns, omit empty columns and truncate long tables.

    Attributes:
        data: The values.
        caption: How to read the table.
        headings: The heading for each column or index level name. Other names are unchanged.
        percent_columns: The columns of proportions to format as percentages.
        transform: Maps `data` to the frame that the report shows, such as one with other columns, shorter labels or
            preformatted strings. It runs before `headings` and `percent_columns` apply.
    """

    data: pd.DataFrame
    caption: str = ""
    headings: Mapping[str, str] = field(default_factory=dict)
    _: KW_ONLY
    percent_columns: Collection[str] = ()
    transform: Callable[[pd.DataFrame], pd.DataFrame] | None = None


@dataclass(frozen=True)
class Figure:
    """A chart in the report.

    Attributes:
        chart: A `Chart`, or a `kind` that `Result.plot` accepts. The figure is omitted if the result lacks that kind.
        caption: How to read the chart.
    """

    chart: Chart | str
    caption: str


type Block = str | Table | Figure | Callable[[], Block | Sequence[Block]] | None
"""A paragraph, a table, a figure, or a function that builds report-only blocks."""


@dataclass(frozen=True, kw_only=True)
class Document:
    """The content of a result, in the order of the report. All text is plain: renderers escape it.

    Attributes:
        title: The subject of the analysis.
        finding: The sentences of the opening paragraph, which state the outcome.
        warnings: A paragraph for each condition that limits the validity of the finding.
        figures: The figures that illustrate the finding.
        sections: The blocks under each heading.
        methods: Builds the sentences of a methods section. The report lists the reference for each citation that is a
            key in render/references.toml.
    """

    title: str
    finding: Sequence[str]
    warnings: Sequence[str] = ()
    figures: Sequence[Figure] = ()
    sections: Mapping[str, Sequence[Block]] = field(default_factory=dict)
    methods: Callable[[], Sequence[str]] = tuple
