"""Classification of a cell's text as missing, a number or a label."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError

MISSING_MARKERS = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>")
# In a column of labels these could be valid values.
_NUMERIC_MISSING_MARKERS = ("na", "n/a", "n.a.", "nan", "null", "none", "nil", "missing", ".", "..", "-", "--", "?")
_ASCII_TRANSLATION = {0x2212: "-", 0x2013: "-", 0x2014: "-"} | {0xFEE0 + code: chr(code) for code in range(0x2B, 0x3A)}
"""Typographic dashes and full-width digits."""
_GROUPING_SPACE = "[ '\u00a0\u202f\u2019]"
_DECORATED_NUMBER = "[-+(<>~$\u20ac\u00a3\u00a5 ]*[0-9][0-9.,' \u00a0]*[-%$\u20ac\u00a3)]?"
_NUMBER_WITH_UNIT = r"^[-+]?[0-9][0-9.,]* ([^0-9 ]{1,6})$"
_INTERVAL_LABEL = "(?:[<>\u2264\u2265]=? *[0-9.]+|[0-9.]+ *(?:[+]|[-\u2013] *[0-9.]+))[^0-9]*"
_MAX_INTERVAL_LABELS = 20
_MAX_EXACT_FLOAT = 2**53
_SPREADSHEET_ERRORS = frozenset(
    ("#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#FIELD!", "#ERROR!")
)
"""#N/A is not among them: it means that a value is missing."""


class ValueLabel(str):
    """A level's text, with the code that a file stores for it. pandas preserves it in filters, merges and copies."""

    code: Any

    @classmethod
    def from_code(cls, text: str, code: Any) -> "ValueLabel":
        """Attach `code` to `text`."""
        label = cls(text)
        label.code = code
        return label


def format_row(index: int | np.integer) -> str:
    """Name a row in a message. Rows are numbered from 1, excluding the header."""
    return f"row {index + 1}"


def is_text(column: pd.Series) -> bool:
    """Whether a column's type can hold text."""
    return column.dtype == object or isinstance(column.dtype, pd.StringDtype) or column.dtype.kind == "U"


def is_plain_numeric(dtype: Any) -> bool:
    """Whether a column's type is one of NumPy's types of real numbers or booleans."""
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def find_non_numeric_columns(table: pd.DataFrame) -> list[int]:
    """Return the indices of the columns that do not hold plain numbers. A loop over all columns would be slow."""
    return [index for index, dtype in enumerate(table.dtypes.tolist()) if dtype.kind not in "biuf"]


def find_rounded_columns(table: pd.DataFrame) -> list[int]:
    """Return the indices of the float columns that could hold rounded long integers, as when one value is missing."""
    indices = np.flatnonzero([dtype == np.float64 for dtype in table.dtypes.tolist()])
    return indices[(np.abs(table.take(indices, axis=1).to_numpy(float)) >= _MAX_EXACT_FLOAT).any(0)].tolist()


def _parse_numbers(cells: pd.Series, decimal: str) -> pd.Series:
    """Parse numbers, which may have thousands separators. Any other cell gives NaN."""
    group = f"(?:{re.escape(',' if decimal == '.' else '.')}|{_GROUPING_SPACE})"
    cells = cells.str.translate(_ASCII_TRANSLATION)
    is_grouped = cells.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}(?:{group}\d{{3}})+(?:{re.escape(decimal)}\d*)?")
    cells = cells.mask(is_grouped, cells.str.replace(group, "", regex=True))
    if decimal == ",":
        cells = cells.mask(cells.str.contains(".", regex=False), "").str.replace(",", ".")
    return pd.to_numeric(cells, errors="coerce")


def detect_decimal_mark(cells: pd.DataFrame, is_point_ambiguous: bool) -> str:
    """Return "." or ",", from all the cells of a file, or raise if the only evidence is ambiguous.

    1,234 is always ambiguous, and 1.234 is if `is_point_ambiguous`.
    """
    text = pd.Series(pd.unique(cells.to_numpy(object).ravel()), dtype=object).dropna().astype(str).str.strip()
    three_decimals = text[text.str.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")]
    unambiguous = text.drop(three_decimals.index)
    comma_count = unambiguous.str.fullmatch(
        r"[-+\u2212]?(\d*|\d{1,3}([.\s']\d{3})+),\d+([eE][-+]?\d+)?|-?\d{1,3}(\.\d{3}){2,}"
    ).sum()
    point_count = unambiguous.str.fullmatch(
        r"[-+\u2212]?(\d*|\d{1,3}([,\s']\d{3})+)\.\d+([eE][-+]?\d+)?|-?\d{1,3}(,\d{3}){2,}"
    ).sum()
    if comma_count or point_count:
        return "," if comma_count > point_count else "."
    ambiguous = three_decimals if is_point_ambiguous else three_decimals[three_decimals.str.contains(",")]
    if len(ambiguous):
        raise InputError(
            f"'{ambiguous.iloc[0]}' could have a decimal mark or a thousands separator. "
            "Specify the decimal mark: --decimal . or --decimal , (decimal= in jaxsel.read)."
        )
    return "."


def _factorize_cells(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Return each row's code (-1 if empty), and the stripped text of each code."""
    codes, values = pd.factorize(column)
    return codes, pd.Series([str(value).strip() for value in values], dtype=object)


def factorize_text(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return each row's code (-1 if missing) and the sorted labels. pandas' own sort takes longer for a few labels."""
    values = column if pd.api.types.infer_dtype(column) == "string" else column.map(str, na_action="ignore")
    codes, distinct = values.array.factorize()
    labels = list(map(str, np.asarray(distinct)))
    order = sorted(range(len(labels)), key=labels.__getitem__)
    return np.append(np.argsort(order), -1)[codes], [labels[index] for index in order]


def is_missing_number(cell: str) -> bool:
    """Whether a cell of a numeric column is a marker for a missing value."""
    return (
        cell.strip() in MISSING_MARKERS
        or cell.strip().translate(_ASCII_TRANSLATION).lower() in _NUMERIC_MISSING_MARKERS
    )


def _find_missing_numbers(cells: pd.Series) -> pd.Series:
    return cells.map(is_missing_number).astype(bool)


def parse_column(column: pd.Series, decimal: str) -> pd.Series:
    """Convert a text column to numbers if all its cells are numbers or booleans, and otherwise strip its labels."""
    codes, cells = _factorize_cells(column)
    numbers = _parse_numbers(cells, decimal)
    booleans = cells.str.lower().map({"true": 1.0, "false": 0.0})
    missing = _find_missing_numbers(cells)
    if (numbers.abs() >= _MAX_EXACT_FLOAT).any() and cells[~missing].str.fullmatch(r"[-+]?[0-9]+").all():
        integers = [None if is_missing else int(cell) for cell, is_missing in zip(cells, missing, strict=True)]
        values = pd.Series(integers, dtype="Int64" if numbers.abs().max() < 2.0**63 else object)
    elif (numbers.notna() | missing).all():
        values = numbers
    elif (booleans.notna() | missing).all():
        values = booleans
    else:
        if not "".join(cells).isascii():
            # An accented character has a composed and a decomposed Unicode form.
            cells = cells.groupby(cells.str.normalize("NFC")).transform("first")
        values = cells.mask(cells.isin(MISSING_MARKERS))
    return values.reindex(codes).set_axis(column.index).rename(column.name)


def _find_number_like(cells: pd.Series) -> pd.Series:
    """Return a mask of number-like cells. A suffix common to all is a unit, as in "5 kg"; "1 Male" is a label."""
    units = cells.str.extract(_NUMBER_WITH_UNIT, expand=False)
    is_number = _parse_numbers(cells, ".").notna() | _parse_numbers(cells, ",").notna()
    return is_number | cells.str.fullmatch(_DECORATED_NUMBER) | (units.notna() & (units.nunique() == 1))


def has_interval_labels(column: pd.Series) -> bool:
    """Whether a column is a few intervals and numbers, such as 0, 1-2 and 3+. An interval seen once may be a typo."""
    codes, cells = _factorize_cells(column)
    if len(cells) > _MAX_INTERVAL_LABELS:
        return False
    is_interval = cells.str.fullmatch(_INTERVAL_LABEL) & (np.bincount(codes[codes >= 0], minlength=len(cells)) > 1)
    return bool(is_interval.any() and (is_interval | _find_number_like(cells)).all())


def check_spreadsheet_errors(name: str, column: pd.Series, distinct_cells: Iterable[Any]) -> None:
    """Raise if a text column, whose distinct values are `distinct_cells`, holds an error such as #DIV/0!."""
    if errors := _SPREADSHEET_ERRORS.intersection(distinct_cells):
        row = int(column.isin(errors).to_numpy().argmax())
        raise InputError(
            f"Column '{name}' has the spreadsheet error '{column.iloc[row]}' in {format_row(row)}. "
            "Correct that cell or leave it empty."
        )


def check_stray_text(name: str, column: pd.Series, hint: str = "") -> None:
    """Raise if a text column is mostly numbers, so that a typo does not turn it into a factor."""
    codes, cells = _factorize_cells(column)
    is_number_like = _find_number_like(cells).to_numpy(bool)
    present_codes = codes[codes >= 0]
    present_codes = present_codes[~_find_missing_numbers(cells).to_numpy()[present_codes]]
    if len(present_codes) == 0 or is_number_like[present_codes].mean() < 0.5:
        return
    # Report the first cell that does not parse with the column's more common decimal mark.
    is_parsable = max(
        (_parse_numbers(cells, mark).notna() for mark in ".,"),
        key=lambda is_parsed: is_parsed.to_numpy()[present_codes].sum(),
    )
    stray_rows = np.flatnonzero((codes >= 0) & ~(is_parsable | _find_missing_numbers(cells)).to_numpy()[codes])
    if len(stray_rows):
        raise InputError(
            f"Column '{name}' holds numbers, but {format_row(stray_rows[0])} has '{cells[codes[stray_rows[0]]]}'. "
            f"Correct that cell or leave it empty.{hint}"
        )
    raise InputError(f"Column '{name}' holds numbers stored as text. Convert it with pandas.to_numeric.{hint}")


def check_label_spellings(name: str, labels: Iterable[str], hint: str) -> None:
    """Raise if a label has two spellings, so that a typo does not add a level. AA, Aa and aa are genotypes."""
    spellings: dict[str, str] = {}
    for label in labels:
        word = unicodedata.normalize("NFKC", label).strip().removesuffix(".")
        key = word if len(word) == 2 and word[0].casefold() == word[1].casefold() else word.casefold()
        if (other := spellings.setdefault(key, label)) != label:
            raise InputError(f"Column '{name}' has both '{other}' and '{label}'. Spell them alike.{hint}")


def to_numeric_array(name: str, column: pd.Series, hint: str = "") -> np.ndarray:
    """Convert a column to floats, with NaN for missing values, or raise an error whose message ends with `hint`."""
    if is_plain_numeric(column.dtype):
        return column.to_numpy().astype(float, copy=False)
    column = column.infer_objects()
    if is_text(column) and pd.api.types.infer_dtype(column) in ("string", "mixed", "mixed-integer"):
        check_stray_text(name, column, hint)
    elif is_text(column) or column.dtype.kind in "biuf":
        try:
            return column.to_numpy(float, na_value=np.nan)
        except (TypeError, ValueError):
            pass
    row = int(column.notna().to_numpy().argmax())
    raise InputError(f"Column '{name}' must hold numbers, but {format_row(row)} has '{column.iloc[row]}'.{hint}")
