"""The reader that adds a population's tables and named totals to cross tables."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, quote_names
from jaxsel._formula.cross_tables import (
    CrossTables,
    Margin,
    TermComponent,
    TotalNameParser,
    format_level,
)
from jaxsel._formula.encoding import Encoding
from jaxsel._formula.model_matrix import ModelMatrix, encode_table
from jaxsel._formula.variables import Variables, check_no_missing
from jaxsel._inputs.population_forms import NUMBER_TYPES, SIZE_NAMES, PopulationTable

SIZE_MARGIN = Margin((), frozenset())
_INDICATOR_VALUES = {"false": 0, "true": 1, "0": 0, "1": 1}


def is_factor_term(encoding: Encoding, term: int) -> bool:
    """Whether every expression in `term` is a factor."""
    return all(encoding.expressions[text].levels is not None for text in encoding.formula.expressions[term])


def encode_population(
    population_table: PopulationTable, encoding: Encoding, terms: list[int] | None
) -> tuple[ModelMatrix, np.ndarray | None]:
    """Encode `terms` in the rows with a positive count. Returns the matrix and the counts of those rows."""
    is_occupied = None if population_table.counts is None else population_table.counts > 0
    matrix = encode_table(
        encoding, population_table.table, terms, rows=is_occupied, missing="error", table_name="population"
    )
    return matrix, None if population_table.counts is None else population_table.counts[is_occupied]


def add_cell_counts(
    tables: CrossTables,
    population_table: PopulationTable,
    encoding: Encoding,
    terms: list[tuple[str, ...]],
    source: str,
) -> None:
    """Add the table's unit counts, cross-classified by the factors of each term that the table contains."""
    formula = encoding.formula
    factors = [
        text
        for text, expression in encoding.expressions.items()
        if expression.levels is not None
        and set(formula.get_variables([text]).values()) <= set(population_table.table.columns)
    ]
    counts = np.ones(len(population_table.table)) if population_table.counts is None else population_table.counts
    variables = Variables.from_table(formula, factors, population_table.table, "population", has_fitted_levels=True)
    variables = variables.conform(encoding.dtypes, formula.find_declared_factors())
    for expression in (encoding.expressions[text] for text in factors):
        check_no_missing(expression.label, expression.find_missing(variables) & (counts > 0), "population")
    variables = variables.take_rows(counts > 0)
    codes = {text: encoding.expressions[text].evaluate(variables, "population") for text in factors}
    tables.add(SIZE_MARGIN, (), counts.sum(), source)
    for crossed_factors in {tuple(sorted(codes.keys() & term)) for term in terms} - {()}:
        margin = Margin(crossed_factors, frozenset())
        shape = tables.get_table(margin).shape
        cells = np.ravel_multi_index([codes[text] for text in crossed_factors], shape[:-1])
        tables.add(margin, (), np.bincount(cells, counts[counts > 0], np.prod(shape)).reshape(shape), source)


def validate_total(name: str, total: Any) -> float:
    """Convert the population total of `name` to a finite number."""
    if isinstance(total, NUMBER_TYPES):
        if total.is_finite() if isinstance(total, Decimal) else np.isfinite(float(total)):
            return float(total)
        description = str(total)
    else:
        # A container may be a column of row values, which the message must not include.
        description = repr(total) if isinstance(total, str | None) else f"an object of type {type(total).__name__}"
    raise InputError(f"The population total of '{name}' must be a finite number, not {description}.")


class TotalsReader:
    """Adds totals to cross tables, and ignores those that the formula does not use."""

    def __init__(self, sample: ModelMatrix, column_names: list[str]) -> None:
        self._column_names = column_names
        self._sample = sample
        self._names = TotalNameParser(sample.encoding)
        self.tables = CrossTables(sample.encoding)
        self.named_totals: dict[str, Any] = {}

    def add_table(self, population_table: PopulationTable, source: str) -> None:
        encoding = self._sample.encoding
        formula = encoding.formula
        add_cell_counts(self.tables, population_table, encoding, formula.expressions, source)
        for term, text in enumerate(formula.terms):
            has_columns = set(formula.get_variables([text]).values()) <= set(population_table.table.columns)
            if has_columns and not is_factor_term(encoding, term):
                matrix, counts = encode_population(population_table, encoding, [term])
                totals = matrix.x.sum(0) if counts is None else counts @ matrix.x
                for name, total in zip(encoding.term_names[term], totals, strict=True):
                    self.add_named_total(name, total)

    def add_named_total(self, name: str, total: Any) -> None:
        self.named_totals[name] = total
        parts = self._names.parse_name(name)
        if isinstance(total, Mapping | pd.Series):
            if parts and len(parts) == 1:
                self._add_indicator_counts(name, parts, dict(total.items()))
            else:
                self._add_level_counts(name, dict(total.items()))
        elif parts or name in SIZE_NAMES:
            self._add_total(parts or [], name, total)
        elif ":" not in name:
            self._check_level_exists(name, total)

    def _add_total(self, parts: list[TermComponent], name: str, total: Any) -> None:
        self.tables.add(*self.tables.locate(parts), validate_total(name, total), f"'{name}'")

    def _add_indicator_counts(self, name: str, parts: list[TermComponent], counts: dict[Any, Any]) -> None:
        """Add the counts of a boolean column, which is encoded as 1 and 0."""
        names = self._column_names
        is_indicator = name not in names or np.isin(self._sample.x[:, names.index(name)], (0, 1)).all()
        counts = {_INDICATOR_VALUES.get(format_level(key).lower()): count for key, count in counts.items()}
        if 1 not in counts or None in counts or not is_indicator:
            raise InputError(
                f"'{name}' is numeric, so it needs one total and not counts by level. If it is a factor, write "
                f"C({name}) in the formula."
            )
        self._add_total(parts, name, counts[1])
        if 0 in counts:
            self._add_total([], name, sum(validate_total(name, count) for count in counts.values()))

    def _add_level_counts(self, name: str, counts: dict[Any, Any]) -> None:
        """Add counts of the form `"sex": {"f": 460}` or `"sex:area": {("f", "north"): 120}`."""
        names = [name] if name in self._names.factors else [part.strip() for part in name.split(":")]
        if not self._names.factors.keys() >= set(names):
            return
        factors = [self._names.factors[part] for part in names]
        counted_parts = set()
        for cell, count in counts.items():
            levels = [format_level(level) for level in (cell if isinstance(cell, tuple) else [cell])]
            if len(levels) != len(names):
                raise InputError(f"Each total of '{name}' needs a tuple of {len(names)} levels, not {cell!r}.")
            parts = []
            for factor_name, text, level in zip(names, factors, levels, strict=True):
                if level in self._names.levels[text]:
                    parts.append(TermComponent(text, self._names.levels[text][level]))
                elif count:
                    raise _build_unseen_level_error(factor_name, level)
            if len(parts) == len(names):
                self._add_total(parts, f"{name}[{', '.join(levels)}]", count)
                counted_parts.update(parts)
        for factor_name, text in zip(names, factors, strict=True):
            sample_levels = self._sample.encoding.expressions[text].levels or ()
            if missing := [level for index, level in enumerate(sample_levels) if (text, index) not in counted_parts]:
                raise InputError(
                    f"'{factor_name}' has the level {quote_names(missing)} in the sample but no count in the "
                    "population."
                )

    def _check_level_exists(self, name: str, total: Any) -> None:
        """Raise for a name such as `sexx`, whose longest matching prefix is a factor and whose level is unknown."""
        known_names = *self._names.factors, *self._sample.encoding.formula.columns
        factor = max(filter(name.startswith, known_names), key=len, default=None)
        if factor in self._names.factors and factor != name and total:
            level = name[len(factor) :]
            is_bracketed = level[0] + level[-1] == "[]"
            raise _build_unseen_level_error(factor, level[1:-1].removeprefix("T.") if is_bracketed else level)


def _build_unseen_level_error(factor: str, level: str) -> InputError:
    return InputError(f"'{factor}' has the level '{level}' in the population but not in the sample. Merge levels.")
