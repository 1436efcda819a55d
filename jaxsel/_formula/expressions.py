"""Conversion of one expression of a formula, such as `x`, `poly(x, 2)` or `C(g)`, to numeric columns.

`evaluator.py` evaluates the expression, and formulaic defines the contrasts. Every factor is coded here, by looking up
each row's level in a matrix of contrasts, so main effects, interactions and responses use the same coding.
"""

__lazy_modules__ = ["formulaic.transforms.contrasts"]

from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms.contrasts import Contrasts, CustomContrasts

from jaxsel._core.errors import InputError, quote_names
from jaxsel._formula.evaluator import Evaluator, MissingRule, get_missing_rule
from jaxsel._formula.expansion import MAX_DESIGN_COLUMNS
from jaxsel._formula.levels import LevelIndex, parse_number, require_level
from jaxsel._formula.parsing import Formula
from jaxsel._formula.syntax import parse_canonical
from jaxsel._formula.transforms import State
from jaxsel._formula.values import Basis, DeclaredFactor, find_missing, to_numbers
from jaxsel._formula.variables import Variables
from jaxsel._io.cells import check_label_spellings, check_stray_text, has_interval_labels, is_text


class Expression:
    """An expression, with the levels and transform parameters fitted on one table.

    Args:
        formula: The formula that contains it.
        text: The expression, with aliases for the columns.

    Attributes:
        label: The expression with column names in place of aliases.
        levels: A factor's levels, and None for numbers.
        fields: The name suffixes of a numeric expression that has several columns.
        spans_intercept: Whether its columns sum to a constant, as a factor's indicators do.
    """

    def __init__(self, formula: Formula, text: str) -> None:
        self.formula = formula
        self.text = text
        self.label = formula.format_text(text)
        self.levels: list[Any] | None = None
        self.fields: list[Any] = []
        self.spans_intercept = False
        self.contrasts: Any = None
        self._state: dict[int, State] = {}
        self._dtypes: dict[str, Any] = {}

    @property
    def has_fitted_transforms(self) -> bool:
        """Whether any transform has parameters fitted on the table."""
        return any(self._state.values())

    def fit(self, variables: Variables, keeps_unused_levels: bool = False) -> np.ndarray:
        """Fit the levels and transforms on a table, and return the result of `evaluate`."""
        self._dtypes = {alias: variables.columns[alias].dtype for alias in self.formula.get_variables([self.text])}
        value = self._compute_value(variables, self._state)
        if not isinstance(value, DeclaredFactor):
            if isinstance(value, Basis):
                self.fields, self.spans_intercept = value.fields, value.spans_intercept
            return self._to_columns(value, len(variables.rows))
        self.spans_intercept = True
        self.contrasts = value.contrasts
        codes, levels = self._get_codes_and_levels(value)
        if value.levels is None:
            is_used = (np.bincount(codes, minlength=len(levels)) > 0) | keeps_unused_levels
            self.levels = [level for level, is_level_used in zip(levels, is_used, strict=True) if is_level_used]
            if value.reference is None:
                return codes if is_used.all() else (np.cumsum(is_used) - 1)[codes]
        else:
            self.levels = list(value.levels)
        if value.reference is not None:
            self.levels.insert(0, self.levels.pop(require_level(self.levels, value.reference)))
        return self._recode_levels(codes, levels, "data", "among the levels that the formula lists. Add it to them")

    def evaluate(self, variables: Variables, table_name: str = "data") -> np.ndarray:
        """Return each row's index into `levels` for a factor, and otherwise the numbers, as columns x rows."""
        value = self._compute_value(variables, self._state)
        if self.levels is not None:
            fitted = "the sample" if table_name == "population" else "the rows that the model was fitted to"
            hint = f"in {fitted}. Merge it with another level"
            return self._recode_levels(*self._get_codes_and_levels(value), table_name, hint)
        if isinstance(value, DeclaredFactor):
            raise InputError(f"Column '{self.label}' must hold numbers, as it did in the fitted data.")
        self._check_spelling(variables)
        return self._to_columns(value, len(variables.rows))

    def find_missing(self, variables: Variables) -> np.ndarray:
        """Return a mask of the rows in use in which the expression is missing. An undefined result is not missing."""
        if self.text in variables.columns:
            return find_missing(variables.get_values(self.text))
        is_missing = np.zeros(len(variables.rows), bool)
        for alias in self.formula.get_variables([self.text]):
            is_missing |= find_missing(variables.get_values(alias))
        rule = get_missing_rule(self.text)
        if rule is MissingRule.ANY_COLUMN or (rule is MissingRule.EVALUATED and not is_missing.any()):
            return is_missing
        # The state is copied, because an unfitted transform must be fitted later, on the complete rows only.
        is_nan = find_missing(self._compute_value(variables, dict(self._state)))
        return is_nan & (is_missing | (rule is MissingRule.ANY_NAN))

    def get_column_names(self, is_reduced: bool) -> list[str]:
        """Return the column names. `is_reduced` omits the column that the intercept or a margin already spans."""
        if self.levels is None:
            return [f"{self.label}[{field}]" for field in self.fields[is_reduced:]] if self.fields else [self.label]
        if self.contrasts is None:
            return [f"{self.label}[{'T.' * is_reduced}{level}]" for level in self.levels[is_reduced:]]
        pattern = self._get_contrasts().get_factor_format(self.levels, reduced_rank=is_reduced)
        return [pattern.format(name=self.label, field=field) for field in self._build_coding_matrix(is_reduced).columns]

    def encode(self, values: np.ndarray, is_reduced: bool) -> np.ndarray:
        """Convert the result of `evaluate` to design columns, as columns x rows."""
        if self.levels is None:
            return values[is_reduced:]
        if self.contrasts is None:
            # Treatment contrasts are rows of the identity, and a comparison is faster than a lookup.
            return values == np.arange(is_reduced, len(self.levels))[:, None]
        return self._build_coding_matrix(is_reduced).to_numpy(float).T[:, values]

    def _get_contrasts(self) -> Contrasts:
        return self.contrasts if isinstance(self.contrasts, Contrasts) else CustomContrasts(self.contrasts)

    def _build_coding_matrix(self, is_reduced: bool) -> pd.DataFrame:
        try:
            return self._get_contrasts().get_coding_matrix(self.levels, reduced_rank=is_reduced)
        except (ValueError, TypeError, IndexError) as error:
            raise InputError(f"The contrasts of '{self.label}' do not fit its levels. {error}") from error

    def _compute_value(self, variables: Variables, states: dict[int, State]) -> Any:
        """Return numbers, a Basis or a DeclaredFactor."""
        if self.text in variables.columns:
            value = variables.get_values(self.text)
        else:
            try:
                with np.errstate(all="ignore"):
                    value = Evaluator(variables, states).evaluate(parse_canonical(self.text))
                if not isinstance(value, pd.Categorical | DeclaredFactor | Basis):
                    value = to_numbers(value)
            except (ValueError, TypeError, IndexError, ArithmeticError) as error:
                cause = self.formula.format_text(str(error)) + self._describe_stray_text(variables)
                raise InputError(f"'{self.label}' cannot be evaluated. {cause}") from error
            # A cell such as '1O.5' must not turn I(x) or x.fillna(0) into a factor.
            is_inferred = isinstance(value, pd.Categorical) and self.levels is None
            if is_inferred and (cause := self._describe_stray_text(variables, set(value.categories))):
                raise InputError(cause.strip())
        return DeclaredFactor(value) if isinstance(value, pd.Categorical) else value

    def _describe_stray_text(self, variables: Variables, levels: set[Any] | None = None) -> str:
        """Name a cell that made a numeric column text. With `levels`, only in a column whose labels are among them."""
        try:
            for alias, name in self.formula.get_variables([self.text]).items():
                values, column = variables.columns[alias], variables.table[name]
                is_text_column = isinstance(values, pd.Categorical) and is_text(column)
                if (
                    is_text_column
                    and (levels is None or levels >= set(values.categories))
                    and not has_interval_labels(column)
                ):
                    check_stray_text(name, column)
        except InputError as error:
            return f" {error}"
        return ""

    def _check_spelling(self, variables: Variables) -> None:
        """Raise if another table spells a fitted level differently, so that a comparison with it would not match."""
        for alias, dtype in self._dtypes.items():
            if not isinstance(dtype, pd.CategoricalDtype):
                continue
            name, levels = variables.names[alias], variables.columns[alias].categories.tolist()
            fitted_levels, new_levels = levels[: len(dtype.categories)], levels[len(dtype.categories) :]
            if not new_levels:
                continue
            check_label_spellings(name, map(str, levels), " The first is the fitted level.")
            has_numbers = [
                any(parse_number(level) is not None for level in part) for part in (fitted_levels, new_levels)
            ]
            if has_numbers == [False, True]:
                raise InputError(
                    f"Column '{name}' holds {quote_names(new_levels)}, but the fitted data had "
                    f"{quote_names(fitted_levels)}."
                )

    def _get_codes_and_levels(self, value: DeclaredFactor) -> tuple[np.ndarray, list[Any]]:
        if (value.values.codes < 0).any():
            raise InputError(f"'{self.label}' must give a label for every row.")
        return value.values.codes, value.values.categories.tolist()

    def _to_columns(self, value: Any, row_count: int) -> np.ndarray:
        if isinstance(value, Basis) and value.values.ndim != 2:
            raise InputError(f"'{self.label}' must give a number for every row.")
        if isinstance(value, Basis):
            return value.values
        return value[None] if np.shape(value) == (row_count,) else np.broadcast_to(value, (1, row_count))

    def _recode_levels(self, codes: np.ndarray, levels: list[Any], table_name: str, hint: str) -> np.ndarray:
        fitted_levels = self.levels or []
        recoded = np.array(list(map(LevelIndex(fitted_levels).find_index, levels)), int)[codes]
        if (recoded < 0).any():
            columns = list(self.formula.get_variables([self.text]).values())
            name = columns[0] if len(columns) == 1 else self.label
            level = levels[codes[recoded.argmin()]]
            raise InputError(
                f"'{name}' has the level '{level}' in the {table_name}, but not {hint}, or spell it as one of "
                f"{quote_names(fitted_levels)}."
            )
        return recoded


def check_column_count(column_count: int, max_columns: int = MAX_DESIGN_COLUMNS) -> None:
    """Raise if `column_count` exceeds `max_columns`."""
    if column_count > max_columns:
        raise InputError(f"The formula makes at least {column_count:,} columns; the limit is {max_columns:,}.")
