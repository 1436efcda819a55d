"""Convert Arrow and polars data to the pandas types that a file of the same values would have."""

from typing import Any

import pandas as pd

from jaxsel._core.extras import import_extra
from jaxsel._io.cells import find_non_numeric_columns, find_rounded_columns


def is_arrow_array(values: Any) -> bool:
    """Whether `values` is an Arrow array, or exports itself as one, as a polars Series does."""
    is_exported = hasattr(values, "__arrow_c_array__") or hasattr(values, "__arrow_c_stream__")
    return is_exported and not isinstance(values, pd.Series) and not hasattr(values, "columns")


def convert_arrow_table(data: Any, is_lossless: bool = False) -> pd.DataFrame:
    """Convert an Arrow or polars table. A named index that pandas stored in it becomes a column.

    Args:
        data: The table.
        is_lossless: Whether decimals, and integers with a null, stay exact. Otherwise they become floats, unless that
            would round long identifiers.

    Returns:
        The table. The levels of an unordered dictionary are sorted, unless pandas stored them.
    """
    pyarrow = import_extra("pyarrow", "parquet", "Converting a polars or Arrow table")
    table = data.to_arrow() if hasattr(data, "to_arrow") else data
    frame = table.to_pandas(integer_object_nulls=is_lossless)
    if find_rounded_columns(frame):
        frame = table.to_pandas(integer_object_nulls=True)
    frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame.columns])
    is_from_pandas = isinstance(table, pyarrow.Table | pyarrow.RecordBatch) and table.schema.pandas_metadata
    for index in find_non_numeric_columns(frame):
        column = frame.iloc[:, index]
        if isinstance(column.dtype, pd.CategoricalDtype) and not column.cat.ordered and not is_from_pandas:
            # A dictionary lists its values in order of first appearance, which depends on the order of the rows.
            used = column.cat.remove_unused_categories()
            frame.isetitem(index, used.cat.reorder_categories(used.cat.categories.sort_values()))
        elif not is_lossless and column.dtype == object and pd.api.types.infer_dtype(column) == "decimal":
            numbers = column.astype(float)
            frame.isetitem(index, column if find_rounded_columns(numbers.to_frame()) else numbers)
    return frame


def convert_arrow_array(values: Any) -> pd.Series:
    """Convert an Arrow array or a polars Series."""
    pyarrow = import_extra("pyarrow", "parquet", "Converting a polars or Arrow column")
    table = pyarrow.table({"values": values.to_arrow() if hasattr(values, "to_arrow") else values})
    return convert_arrow_table(table)["values"]


def convert_arrow_column(column: pd.Series) -> pd.Series:
    """Convert a pandas column of `ArrowDtype`, and return any other unchanged."""
    if not isinstance(column.dtype, pd.ArrowDtype):
        return column
    return convert_arrow_array(column.array).set_axis(column.index).rename(column.name)
