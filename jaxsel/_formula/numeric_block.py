"""The terms of a formula that are numeric columns, read as one array instead of one column at a time."""

from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxsel._formula.parsing import Formula
from jaxsel._io.cells import is_plain_numeric

_MIN_TERM_COUNT = 6
"""With fewer terms, reading each column is as fast."""
_MAX_SMALL_TABLE_SIZE = 50_000
"""Up to this many cells, converting a whole table is faster than selecting its columns first."""
_COPY_BATCH_SIZE = 256
"""The number of columns copied at once, so that a transposing copy stays in the cache."""


class NumericBlock(NamedTuple):
    """Terms that are each one numeric column, which no other term or response reads.

    Attributes:
        is_member: A mask of the formula's terms.
        values: Those terms' columns x the table's rows. It may be a view of the table.
        is_finite: Whether each of those columns is known to have only finite values.
    """

    is_member: np.ndarray
    values: np.ndarray
    is_finite: np.ndarray

    @classmethod
    def from_table(cls, formula: Formula, table: pd.DataFrame, candidates: np.ndarray | None = None) -> "NumericBlock":
        """Read the block. `candidates` is a mask of the terms to consider, if not all."""
        is_member = np.zeros(len(formula.terms), bool)
        if (len(is_member) if candidates is None else candidates.sum()) < _MIN_TERM_COUNT:
            return cls(is_member, np.zeros((0, len(table))), np.zeros(0, bool))
        indices = formula.locate_isolated_terms(table.columns.tolist())
        dtypes = table.dtypes.tolist()
        distinct_dtypes = set(dtypes)
        numeric_dtypes = {dtype for dtype in distinct_dtypes if dtype.kind in "biuf"}
        # The last entry serves the index -1.
        is_numeric = np.fromiter(chain(map(numeric_dtypes.__contains__, dtypes), [False]), bool)
        is_member = is_numeric[indices] & (True if candidates is None else candidates)
        if table.size <= _MAX_SMALL_TABLE_SIZE and all(map(is_plain_numeric, distinct_dtypes)):
            values = table.to_numpy(float).T[indices[is_member]]
        else:
            # `na_value` makes pandas copy the table, and only its own types need it.
            options = {} if all(map(is_plain_numeric, numeric_dtypes)) else {"na_value": np.nan}
            values = table.take(indices[is_member], axis=1).to_numpy(float, **options).T
        with np.errstate(all="ignore"):
            return cls(is_member, values, np.isfinite(values @ np.ones(len(table))))

    def find_missing(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the terms that may have a missing value, and a mask of those terms x the table's rows."""
        return np.flatnonzero(self.is_member)[~self.is_finite], np.isnan(self.values[~self.is_finite])

    def copy_to(self, by_column: np.ndarray, column_indices: np.ndarray, rows: np.ndarray) -> None:
        """Copy the row indices `rows` of the block to `by_column[column_indices]`."""
        selection = slice(None) if len(rows) == self.values.shape[1] else rows
        for start in range(0, len(column_indices), _COPY_BATCH_SIZE):
            batch = slice(start, start + _COPY_BATCH_SIZE)
            by_column[column_indices[batch]] = self.values[batch, selection]
