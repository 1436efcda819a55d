"""The known population quantities: its size, the totals of the design columns and, from a table, its rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, cast

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, quote_names
from jaxsel._formula.cross_tables import (
    TOTALS_TOLERANCE,
    CrossTables,
    Margin,
)
from jaxsel._formula.encoding import Encoding
from jaxsel._formula.model_matrix import ModelMatrix
from jaxsel._inputs.population_checks import check_numeric_codes, check_weights_column
from jaxsel._inputs.population_forms import NUMBER_TYPES, PopulationTable, parse_population
from jaxsel._inputs.population_shares import convert_shares
from jaxsel._inputs.totals_reader import (
    SIZE_MARGIN,
    TotalsReader,
    add_cell_counts,
    encode_population,
    is_factor_term,
    validate_total,
)

_MAX_INFERRED_FRACTION = 0.8
"""If the sample size exceeds this fraction of the population size, the totals were probably scaled to the sample."""


@dataclass(frozen=True)
class KnownTotals:
    """The population, expressed in the sample's design columns.

    Attributes:
        size: Its number of units, if known.
        totals: The total of each design column.
        units: Its rows x design columns, if a single table describes it.
        counts: The number of units that each of those rows represents, or None if each is one unit.
        index: The labels of those rows.
        is_relative: Whether the totals are percentages or are scaled to the sample, so that `size` is only a scale.
        tables: The totals by cell, or None if a single table was encoded directly.
        is_size_estimated: Whether the targets were shares, so that `size` is the sum of the sample's design weights.
        reference_size: The effective size (Kish's) of the reference sample from which totals were estimated, if any.
    """

    size: float | None
    totals: np.ndarray
    units: np.ndarray | None = None
    counts: np.ndarray | None = None
    index: pd.Index | None = None
    is_relative: bool = False
    tables: CrossTables | None = None
    is_size_estimated: bool = False
    reference_size: float | None = None

    def get_cell_totals(self, factors: tuple[str, ...]) -> np.ndarray:
        """Get the count of every cell of crossed factors. The last factor varies fastest."""
        tables = cast(CrossTables, self.tables)
        cells = tables.locate_cells(factors)
        tables.complete()
        return np.array([tables.get_table(margin)[cell][0] for margin, cell in cells])

    def compute_covariance(self) -> np.ndarray | None:
        """Compute the covariance of the design columns over the units, or None if the units are unknown."""
        if self.units is None or self.size is None:
            return None
        centred = self.units - self.totals / self.size
        return (centred.T if self.counts is None else centred.T * self.counts) @ centred / (self.size - 1)


def read_known_totals(
    population: Any,
    sample: ModelMatrix,
    weights: pd.Series | None = None,
    numeric_names: list[str] | None = None,
    population_weights: str | None = None,
    estimate_size: Callable[[], float] | None = None,
) -> KnownTotals:
    """Match a description of the population to a sample's design columns, by name.

    Args:
        population: Its size, totals by name, a table or file of units or of counts, or a list of such margins.
        sample: The sample's design.
        weights: The sample's column of weights, if one was named.
        numeric_names: If given, `sample.x` holds only these columns, and factors are counted without being encoded.
        population_weights: The column of weights of a table that is a reference sample.
        estimate_size: Gives the size by which shares are multiplied if none is stated. By default, the sample's.

    Returns:
        The size and the totals.
    """
    encoding = sample.encoding
    sources = population if isinstance(population, list | tuple) else [population]
    if not isinstance(population_weights, str | None):
        raise InputError("population_weights must be the name of a column of the population's table.")
    forms = [parse_population(source, encoding, len(sample.x), population_weights) for source in sources]
    references = [np.asarray(form.counts) for form in forms if isinstance(form, PopulationTable) and form.is_reference]
    if population_weights is not None and not references:
        raise InputError(f"population_weights={population_weights!r} is not a column of any table in population.")
    for form in forms:
        if isinstance(form, PopulationTable):
            check_numeric_codes(form, encoding)
            check_weights_column(form, weights)
    column_names = encoding.names if numeric_names is None else numeric_names
    forms, is_size_estimated = convert_shares(forms, sample, column_names, estimate_size or (lambda: len(sample.x)))
    if len(forms) > 1 or not forms or not isinstance(forms[0], PopulationTable):
        known = _read_margin_totals(forms, sample, numeric_names)
    elif numeric_names is None:
        known = _read_table_totals(forms[0], sample, checks_size=not is_size_estimated)
    else:
        terms = [term for term in range(len(encoding.widths)) if not is_factor_term(encoding, term)]
        matrix, counts = encode_population(forms[0], encoding, terms)
        known = _read_margin_totals(forms, sample, numeric_names)
        known = replace(known, units=matrix.x, counts=counts, index=forms[0].table.index[matrix.is_used])
    if references:
        known = replace(known, reference_size=min(counts.sum() ** 2 / (counts @ counts) for counts in references))
    if is_size_estimated:
        return replace(known, is_relative=True, is_size_estimated=True)
    _check_population_size(known.size, len(sample.x))
    has_units = any(isinstance(form, PopulationTable) and form.counts is None for form in forms)
    if known.size is None or has_units or any(isinstance(source, NUMBER_TYPES) for source in sources):
        return known
    is_percent = abs(known.size - 100) < 1 and bool(encoding.names)
    return replace(known, is_relative=is_percent or len(sample.x) > _MAX_INFERRED_FRACTION * known.size)


def _check_population_size(size: float | None, sample_row_count: int) -> None:
    if size is not None and size < sample_row_count * (1 - TOTALS_TOLERANCE):
        raise InputError(
            f"The population has {size:,.12g} units, which is fewer than the sample's {sample_row_count:,}. Give every "
            "unit, counts (not thousands) in a column named Freq, or shares that sum to 1 or 100."
        )


def _read_table_totals(population_table: PopulationTable, sample: ModelMatrix, checks_size: bool) -> KnownTotals:
    encoding = sample.encoding
    size = float(len(population_table.table) if population_table.counts is None else population_table.counts.sum())
    _check_population_size(size if checks_size else None, len(sample.x))
    matrix, counts = encode_population(population_table, encoding, None)
    totals = matrix.x.sum(0) if counts is None else counts @ matrix.x
    tables = CrossTables(encoding)
    add_cell_counts(tables, population_table, encoding, [(text,) for text in encoding.expressions], "the population")
    _check_level_counts(tables, encoding)
    return KnownTotals(size, totals, matrix.x, counts, population_table.table.index[matrix.is_used])


def _check_level_counts(tables: CrossTables, encoding: Encoding) -> None:
    for text, expression in encoding.expressions.items():
        if expression.levels is None:
            continue
        counts = tables.get_table(Margin((text,), frozenset()))[:, 0]
        if empty := [level for level, count in zip(expression.levels, counts, strict=True) if count <= 0]:
            raise InputError(
                f"'{expression.label}' has the level {quote_names(empty)} in the sample, but the count of its other "
                f"levels is {counts[counts > 0].sum():,.12g}, which leaves none for it. Check its spelling."
            )


def _read_margin_totals(
    forms: list[dict[str, Any] | PopulationTable], sample: ModelMatrix, numeric_names: list[str] | None
) -> KnownTotals:
    encoding = sample.encoding
    formula = encoding.formula
    encoding.check_no_aggregates(range(len(formula.terms)))
    if encoding.has_fitted_transforms and not any(isinstance(form, PopulationTable) for form in forms):
        raise InputError("A transform such as poly or scale depends on the sample, so it needs a table of units.")
    reader = TotalsReader(sample, encoding.names if numeric_names is None else numeric_names)
    for number, form in enumerate(forms, 1):
        if isinstance(form, PopulationTable):
            reader.add_table(form, f"table {number}")
        else:
            for name, total in form.items():
                reader.add_named_total(name, total)
    totals = reader.tables.compute_design_totals()
    _check_level_counts(reader.tables, encoding)
    for column in np.flatnonzero(np.isnan(totals)):
        if (name := encoding.names[column]) not in reader.named_totals:
            raise InputError(
                f"The population's totals lack '{name}'{_describe_uncounted_levels(reader.tables, encoding, name)}. "
                f"They have {quote_names(reader.named_totals)}."
            )
        totals[column] = validate_total(name, reader.named_totals[name])
    size = reader.tables.get_table(SIZE_MARGIN).item()
    return KnownTotals(None if np.isnan(size) else size, totals, tables=reader.tables)


def _describe_uncounted_levels(tables: CrossTables, encoding: Encoding, column: str) -> str:
    """List the levels without a count. One count is implied, so a misspelt level can be reported as another."""
    for text, expression in encoding.expressions.items():
        if expression.levels is not None and column in expression.get_column_names(is_reduced=True):
            is_unknown = np.isnan(tables.get_table(Margin((text,), frozenset()))[:, 0])
            return f": the sample's levels {quote_names(compress(expression.levels, is_unknown))} have no count"
    return ""
