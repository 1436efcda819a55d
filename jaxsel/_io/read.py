"""The table reader of every entry point: files, standard input, and tables in memory."""

__lazy_modules__ = ["jaxsel._io.delimited", "jaxsel._io.labelled", "jaxsel._io.workbook", "tempfile"]

import csv
import io
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from jaxsel._core.errors import InputError, build_unknown_name_error, quote_names, validate_choice
from jaxsel._core.extras import import_extra
from jaxsel._io import archives, preflib
from jaxsel._io.arrow import convert_arrow_array, convert_arrow_column, convert_arrow_table, is_arrow_array
from jaxsel._io.cells import check_spreadsheet_errors, is_text
from jaxsel._io.delimited import read_delimited
from jaxsel._io.labelled import read_labelled
from jaxsel._io.source import attach_source, check_merged_labels
from jaxsel._io.workbook import read_workbook

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_LABELLED_SUFFIXES = (".dta", ".sav", ".zsav", ".sas7bdat", ".xpt")
_TYPED_SUFFIXES = (*_PARQUET_SUFFIXES, *_LABELLED_SUFFIXES)
_UNSUPPORTED_SUFFIXES = (".xls", ".ods", ".rds", ".rdata", ".json", ".tar", ".tgz", ".7z", ".rar", *archives.SUFFIXES)
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", *_WORKBOOK_SUFFIXES, *_TYPED_SUFFIXES, *preflib.SUFFIXES)
_ENCODING_HINT = "Name its encoding, as in --encoding cp1252 or --encoding utf-16 (encoding= in jaxsel.read)."


@lru_cache(1)
def _read_stream(stream: Any) -> bytes:
    """Read and cache a stream's content, because standard input can be read only once."""
    return stream.buffer.read()


class TableFile(NamedTuple):
    """A file, and the options of `read` for it."""

    path: str | os.PathLike[str]
    encoding: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    labels: bool = True

    def read(self, raw: bool = False) -> pd.DataFrame:
        """Read the table. `raw` gives the same rows unparsed: text is not converted, and codes get no labels."""
        suffix, content = self._load_content()
        table = self._parse_content(suffix, content, raw)
        if not raw and suffix not in _TYPED_SUFFIXES:
            attach_source(table, partial(self._parse_content, suffix, content, raw=True))
        return table

    def _load_content(self) -> tuple[str, bytes | Path]:
        """Return the table's extension, and its content or, for a format with typed columns, its path."""
        if self.decimal is not None:
            validate_choice("decimal mark", self.decimal, (".", ","))
        file = Path(self.path).expanduser()
        suffix = file.suffix.lower()
        content: bytes | Path = file
        try:
            if str(self.path) == "-":
                return "", _read_stream(sys.stdin)
            if suffix in archives.SUFFIXES:
                file.stat()
                name, content = archives.extract_table(file, self.sheet, _TABLE_SUFFIXES)
                suffix = Path(name).suffix.lower()
            elif suffix in _TYPED_SUFFIXES:
                file.stat()
            elif suffix not in _UNSUPPORTED_SUFFIXES:
                content = file.read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read '{self.path}': {error.strerror}.") from error
        if suffix in _UNSUPPORTED_SUFFIXES:
            raise InputError(f"jaxsel does not read {suffix} files. Save '{self.path}' as CSV, xlsx or Parquet.")
        return suffix, content

    def _parse_content(self, suffix: str, content: bytes | Path, raw: bool) -> pd.DataFrame:
        if isinstance(content, bytes) and suffix not in (*_WORKBOOK_SUFFIXES, *_TYPED_SUFFIXES):
            return self._parse_text(content, suffix, raw).reset_index(drop=True)
        try:
            if isinstance(content, Path):
                return self._parse_binary(content, suffix, raw)
            if suffix in _WORKBOOK_SUFFIXES:
                return read_workbook(io.BytesIO(content), self.sheet, self.decimal, raw).reset_index(drop=True)
            with tempfile.TemporaryDirectory() as directory:
                (file := Path(directory, f"table{suffix}")).write_bytes(content)
                return self._parse_binary(file, suffix, raw)
        except InputError:
            raise
        except Exception as error:  # each library raises its own exception types for a corrupt file
            is_encoding = isinstance(error, UnicodeError) or "encoding" in str(error)
            hint = f" {_ENCODING_HINT}" if is_encoding else ""
            raise InputError(f"Cannot read '{self.path}' as a {suffix} file: {error}.{hint}") from error

    def _parse_text(self, content: bytes, suffix: str, raw: bool) -> pd.DataFrame:
        encoding = self.encoding or "utf-8"
        try:
            text = content.decode(encoding).removeprefix("\ufeff")
        except (UnicodeError, LookupError) as error:
            raise InputError(f"'{self.path}' is not {encoding} text ({error}). {_ENCODING_HINT}") from error
        if "\0" in text:
            raise InputError(f"'{self.path}' is not {encoding} text: it holds NUL characters. {_ENCODING_HINT}")
        if suffix in preflib.SUFFIXES or preflib.is_preflib(text):
            return preflib.read_preflib(text)
        try:
            return read_delimited(text, self.decimal, raw)
        except csv.Error as error:
            raise InputError(f"The table cannot be read: {error}. Look for an unclosed quote.") from error

    def _parse_binary(self, file: Path, suffix: str, raw: bool) -> pd.DataFrame:
        if suffix in _PARQUET_SUFFIXES:
            import_extra("pyarrow", "parquet", "Reading Parquet")
            table = import_extra("pyarrow.parquet", "parquet", "Reading Parquet").read_table(file)
            return convert_arrow_table(table, is_lossless=raw)
        return read_labelled(file, self.encoding, self.labels, raw)


def read(
    path: str | os.PathLike[str],
    *,
    encoding: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    labels: bool = True,
) -> pd.DataFrame:
    """Read a table by its file's extension: xlsx, Parquet, Stata, SPSS, SAS, PrefLib, or else delimited text.

    Args:
        path: The file, or "-" for standard input. It may be compressed: .gz, .bz2, .xz or .zip.
        encoding: The text encoding, such as cp1252. By default it is UTF-8, or what a Stata, SPSS or SAS file states.
        decimal: The decimal mark, either "." or ",". Required only if the file is ambiguous, as 1,234 is.
        sheet: The sheet to read from a workbook, or the file to read from a zip archive, if there are several.
        labels: False reads a Stata, SPSS or SAS file's codes as numbers, even if every code has a value label.

    Returns:
        The table, as every entry point reads it.
    """
    return TableFile(path, encoding, decimal, sheet, labels).read()


def to_dataframe(data: Any, groups: Iterable[str] = ()) -> pd.DataFrame:
    """Convert a pandas, polars or Arrow table, a mapping of columns, or a path to a DataFrame with string names.

    `groups` names the columns of strata, clusters or domains, whose labels must not have merged as numbers.
    """
    if isinstance(data, str | os.PathLike):
        frame = TableFile(data).read()
    elif isinstance(data, pd.DataFrame):
        frame = data
    elif hasattr(data, "to_pandas") and hasattr(data, "columns"):
        frame = convert_arrow_table(data)
    elif isinstance(data, Mapping):
        columns = {
            name: convert_arrow_array(values).array if is_arrow_array(values) else values
            for name, values in data.items()
        }
        try:
            frame = pd.DataFrame(columns)
        except ValueError as error:
            raise InputError(f"The mapping is not a table: {error}.") from error
    else:
        raise InputError(f"The data must be a pandas, polars or Arrow table or a file path, not {type(data).__name__}.")
    original_names = frame.columns.tolist()
    names = [str(name).strip() for name in original_names]
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise InputError(f"More than one column is named {quote_names(repeated)}. Rename them.")
    for name in groups:
        check_merged_labels(frame, name)
    return frame if names == original_names else frame.set_axis(names, axis=1)


def resolve_column(frame: pd.DataFrame, option: str, value: Any) -> pd.Series:
    """Return the column for an option whose `value` is a column name, or has one value for each row."""
    if isinstance(value, str):
        if value not in frame.columns:
            raise build_unknown_name_error(f"{option} column", value, frame.columns)
        column = convert_arrow_column(frame[value])
        if is_text(column):
            check_spreadsheet_errors(value, column, column.unique().tolist())
        return column
    if is_arrow_array(value):
        value = convert_arrow_array(value).array
    if not hasattr(value, "__len__") or len(value) != len(frame) or getattr(value, "ndim", 1) != 1:
        raise InputError(f"{option} must name a column or hold one value for each of the {len(frame):,} rows.")
    if isinstance(value, pd.Series) and not value.index.equals(frame.index):
        raise InputError(f"{option} is a Series whose index differs from the data's. Align it, or pass an array.")
    return pd.Series(list(value), index=frame.index, name=option)
