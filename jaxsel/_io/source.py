"""The cells of a text file or workbook as they were written, for a numeric column that turns out to hold labels.

Whether 1.10 is a number or a label depends on the formula or the fitted model, which the reader does not know. So a
table that was read from a file carries its source in `attrs`, and the text is parsed again only if it is needed.
"""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, quote_names
from jaxsel._io.cells import ValueLabel

_ATTRIBUTE = "jaxsel.source"


class _Source(str):
    """The table as it was read, and its unparsed cells. It is a string because `to_parquet` stores `attrs` as JSON."""

    table: pd.DataFrame
    read_cells: Callable[[], pd.DataFrame]

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Source":
        """pandas deep-copies `attrs` in every operation."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled table holds neither the file's content nor a class of this package."""
        return str, ()

    def locate_rows(self, table: pd.DataFrame) -> np.ndarray | None:
        """Return the file's row for each row of `table`, or None if its unchanged columns do not confirm its index."""
        rows = self.table.index.get_indexer(table.index.to_flat_index())
        names = self.table.columns.intersection(table.columns)
        expected = self.table[names].take(rows).set_axis(table.index)
        if (rows >= 0).all() and expected.equals(table[names]):
            return rows
        unchanged = [name for name in names if expected[name].equals(table[name])]
        return rows if unchanged and (rows >= 0).all() and not self.table.duplicated(unchanged).any() else None


def attach_source(table: pd.DataFrame, read_cells: Callable[[], pd.DataFrame]) -> None:
    """Record a function that returns the same rows as `table`, with their cells as they were written."""
    source = _Source()
    source.table = table.set_axis([name.strip() for name in table.columns], axis=1)
    source.read_cells = cache(read_cells)
    table.attrs[_ATTRIBUTE] = source


def _get_source(table: pd.DataFrame, name: str) -> _Source | None:
    """Return the source of `table`, if the column `name` was read from it as numbers and still holds numbers."""
    source = table.attrs.get(_ATTRIBUTE)
    if not isinstance(source, _Source) or not list(source.table).count(name) == list(table).count(name) == 1:
        return None
    return source if source.table[name].dtype.kind in "biuf" and table[name].dtype.kind in "biuf" else None


def _read_spellings(source: _Source, name: str) -> pd.Categorical:
    cells = source.read_cells()[name]
    codes, texts = pd.factorize(cells.map(lambda cell: str(cell).strip(), na_action="ignore"), sort=True)
    numbers = np.full(len(texts), np.nan)
    numbers[codes[codes >= 0]] = source.table[name].to_numpy(float, na_value=np.nan)[codes >= 0]
    levels = pd.Index(list(map(ValueLabel.from_code, texts, numbers.tolist())), object)
    return pd.Categorical.from_codes(codes, levels).reorder_categories(levels[numbers.argsort(kind="stable")])


def read_source_labels(table: pd.DataFrame, name: str) -> pd.Categorical | None:
    """Return a numeric column's spellings, sorted by number and with the numbers as codes, or None if unknown."""
    if (source := _get_source(table, name)) is None or (rows := source.locate_rows(table)) is None:
        return None
    labels = _read_spellings(source, name)[rows].remove_unused_categories()
    return labels if source.table[name].take(rows).set_axis(table.index).equals(table[name]) else None


def find_merged_labels(table: pd.DataFrame, name: str) -> list[str]:
    """Return two spellings in the file of one of the column's numbers, such as 1.1 and 1.10, or an empty list."""
    if (source := _get_source(table, name)) is None or not (table[name] % 1 > 0).any():
        return []
    pairs = pairwise(_read_spellings(source, name).categories.tolist())
    return next(([a, b] for a, b in pairs if a.code == b.code and (table[name] == a.code).any()), [])


def check_merged_labels(table: pd.DataFrame, name: str, hint: str = "") -> None:
    """Raise if labels such as 1.1 and 1.10 were read as one number."""
    if labels := find_merged_labels(table, name):
        raise InputError(
            f"Column '{name}' has the labels {quote_names(labels)} in its file, which are the same number. Spell them "
            f"alike, or if they are different groups put a letter in each label.{hint}"
        )
