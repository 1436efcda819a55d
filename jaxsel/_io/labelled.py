"""Reading of Stata, SPSS and SAS files, which store codes and value labels separately."""

import codecs
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.io.stata import StataMissingValue

from jaxsel._core.extras import import_extra
from jaxsel._io.cells import ValueLabel, is_text
from jaxsel._runtime.compat import read_stata

ValueLabels = dict[str, Mapping[Any, str]]
"""For each column that has labels, the label of each code."""


def _read_stata_codes(path: Path, encoding: str | None, keeps_missing_codes: bool) -> tuple[pd.DataFrame, ValueLabels]:
    with warnings.catch_warnings():
        warnings.simplefilter("error", UnicodeWarning)
        try:
            table, labels = read_stata(path, encoding, convert_missing=keeps_missing_codes)
        except UnicodeWarning as error:
            raise UnicodeError("some of its text is in another encoding") from error
    if keeps_missing_codes:
        for name in table.columns[table.dtypes == "object"]:
            table[name] = pd.Series(list(map(_convert_missing_code, table[name])), dtype=object)
    return table, labels


def _convert_missing_code(cell: Any) -> Any:
    """Convert Stata's .a to .z to text, and its system missing value to None."""
    if not isinstance(cell, StataMissingValue):
        return cell
    return None if cell.string == "." else cell.string


def _read_spss_or_sas_codes(
    path: Path, encoding: str | None, keeps_missing_codes: bool
) -> tuple[pd.DataFrame, ValueLabels]:
    readstat = import_extra("pyreadstat", "stats", "Reading SPSS and SAS files")
    options: dict[str, Any] = {"encoding": encoding and codecs.lookup(encoding).name}
    if path.suffix.lower() == ".xpt":
        reader = readstat.read_xport
    else:
        reader = readstat.read_sas7bdat if path.suffix.lower() == ".sas7bdat" else readstat.read_sav
        options["user_missing"] = keeps_missing_codes
    table, metadata = reader(str(path), **options)
    return table, metadata.variable_value_labels


def _apply_value_labels(codes: pd.Series, labels: Mapping[Any, str]) -> pd.Series:
    """Convert `codes` to a factor only if every value has a label, so that a label on 99 leaves an age numeric."""
    labels = {code: str(label).strip() for code, label in labels.items() if str(label).strip()}
    indices, observed = pd.factorize(codes, sort=True)
    if not len(observed) or not all(code in labels for code in observed):
        return codes
    label_counts = Counter(labels.values())
    levels = [
        labels[code] if label_counts[labels[code]] == 1 else f"{labels[code]} ({str(code).removesuffix('.0')})"
        for code in observed
    ]
    categories = pd.Index(list(map(ValueLabel.from_code, levels, observed.tolist())), object)
    return pd.Series(pd.Categorical.from_codes(indices, categories), codes.index)


def read_labelled(path: Path, encoding: str | None, uses_labels: bool, raw: bool) -> pd.DataFrame:
    """Read a file with its labelled columns as factors, in the order of their codes.

    Args:
        path: The file. Its extension gives its format.
        encoding: Overrides the text encoding that the file declares or implies.
        uses_labels: Whether to apply value labels. If not, the codes are returned.
        raw: Whether to return the values as they are stored, including the codes that are declared missing.

    Returns:
        The table. Unless `raw`, empty text and codes that are declared missing are NaN.
    """
    read_codes = _read_stata_codes if path.suffix.lower() == ".dta" else _read_spss_or_sas_codes
    table, labels = read_codes(path, encoding, keeps_missing_codes=raw)
    if raw:
        # These formats store integers as floats.
        floats = table.select_dtypes(float)
        is_integral = ((floats.fillna(0) % 1 == 0) & ~(floats.abs() >= 2**63)).all()
        return table.astype(dict.fromkeys(floats.columns[is_integral], "Int64"))
    columns = {}
    for name, column in table.items():
        if is_text(column) and pd.api.types.infer_dtype(column) == "string":
            column = column.str.strip()
            column = column.mask(column == "")
        columns[name] = _apply_value_labels(column, labels[name]) if uses_labels and name in labels else column
    return pd.DataFrame(columns)
