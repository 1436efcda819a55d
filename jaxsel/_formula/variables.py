"""The columns of a table that a formula reads, as plain arrays. pandas' overhead exceeds the time of a short search."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, build_unknown_name_error
from jaxsel._formula.columns import conform_column, read_column, split_merged_labels
from jaxsel._formula.parsing import Formula
from jaxsel._formula.values import find_missing
from jaxsel._io.cells import format_row


def check_no_missing(name: str, is_missing: np.ndarray, table_name: str, hint: str = "leave out that column") -> None:
    """Raise if a column has a missing value. For tables in which dropping the row would change a total."""
    if is_missing.any():
        raise InputError(
            f"'{name}' is missing in {is_missing.sum():,} of the {table_name}'s rows, first in "
            f"{format_row(int(np.argmax(is_missing)))}. Fill in the values, or {hint}."
        )


def check_finite_columns(
    values: np.ndarray, names: Sequence[str], rows: Sequence[int] | np.ndarray, table_name: str = "data"
) -> None:
    """Raise if a rows x columns array holds NaN or infinity. `rows` are its rows' indices in the table."""
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0].tolist()
        kind = "undefined" if np.isnan(values[row, column]) else "infinite"
        location = format_row(rows[row]) + f" of the {table_name}" * (table_name != "data")
        raise InputError(f"'{names[column]}' is {kind} in {location}. Correct or remove that row.")


class Variables(NamedTuple):
    """Some columns of a table, and the rows in use. Rows are selected on access, so no column is copied twice.

    Attributes:
        columns: By alias, each column's numbers or labels, for all rows.
        rows: The indices of the rows in use, in ascending order.
        names: By alias, each column's name in `table`.
        table: The table.
    """

    columns: dict[str, Any]
    rows: np.ndarray
    names: dict[str, str]
    table: pd.DataFrame

    @classmethod
    def from_table(
        cls,
        formula: Formula,
        terms: Iterable[str],
        table: pd.DataFrame,
        table_name: str = "data",
        has_fitted_levels: bool = False,
    ) -> "Variables":
        """Read the columns that `terms` use. `has_fitted_levels` is for a table that is later conformed to a fit."""
        declared = formula.find_declared_factors()
        plain = formula.find_plain_columns()
        names = formula.get_variables(terms)
        columns = {}
        for alias, name in names.items():
            if name not in table.columns:
                raise InputError(
                    f"The {table_name} lacks a column that the formula uses. "
                    f"{build_unknown_name_error('column', name, table)}"
                )
            columns[alias] = read_column(name, table[name], alias in declared, alias in plain, has_fitted_levels)
        if table.attrs and not has_fitted_levels:
            for alias in names.keys() & (declared | formula.find_text_comparisons()):
                columns[alias] = split_merged_labels(table, names[alias], columns[alias], alias in plain)
        return cls(columns, np.arange(len(table)), names, table)

    def conform(self, dtypes: Mapping[str, Any], declared: set[str]) -> "Variables":
        """Convert another table's columns to the fitted `dtypes`. `declared` are the aliases of declared factors."""
        converted = {
            alias: conform_column(self.table, self.names[alias], column, dtypes[alias], alias in declared)
            for alias, column in self.columns.items()
            if alias in dtypes
        }
        return self._replace(columns=self.columns | converted)

    def get_values(self, alias: str) -> Any:
        """Return the column `alias`, for the rows in use."""
        column = self.columns[alias]
        return column if len(column) == len(self.rows) else column[self.rows]

    def find_missing_cells(self) -> np.ndarray:
        """Return a columns x rows mask of missing values, for all rows of the table."""
        masks = [find_missing(column) for column in self.columns.values()]
        return np.array(masks, bool).reshape(len(masks), len(self.table))

    def take_rows(self, rows: Any) -> "Variables":
        """Return the same columns, with `rows`, an index into the rows in use, as the new rows in use."""
        return self._replace(rows=self.rows[rows])
