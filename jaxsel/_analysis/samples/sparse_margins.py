"""The margins of a formula with many factor levels, stored without a matrix of rows by levels."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy.linalg import lapack

from jaxsel._analysis.samples.margins import build_convergence_error, describe_missed_margins, tabulate_margins
from jaxsel._core.errors import InputError
from jaxsel._formula.cross_tables import TOTALS_TOLERANCE
from jaxsel._formula.encoding import Encoding
from jaxsel._formula.expansion import MAX_DESIGN_COLUMNS
from jaxsel._formula.model_matrix import ModelMatrix
from jaxsel._formula.parsing import Formula
from jaxsel._formula.variables import Variables
from jaxsel._inputs.totals import KnownTotals
from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.dispatch import Stage, dispatch
from jaxsel._runtime.kernels import kernel
from jaxsel.survey.calibration import Calibration
from jaxsel.survey.designs.sample import Lonely, Sample
from jaxsel.survey.sparse_calibration import SparseRows, SparseTable, SparseWeighting, calibrate_sparse_sample

MAX_DENSE_ELEMENT_COUNT = 2**23
"""Up to this number of rows x columns, the design matrix is dense."""

MAX_DENSE_COLUMNS_PER_ENTRY = 16
"""The design matrix is also dense if more than one in this many of its entries can be nonzero."""

_ALIASING_TOLERANCE = 1e-9

type TotalsReader = Callable[[ModelMatrix, list[str]], KnownTotals]
"""`read_known_totals` as a function of its arguments `sample` and `numeric_names`."""


_calibrate_sample = kernel()(calibrate_sparse_sample)


def _get_factor_terms(encoding: Encoding) -> list[int] | None:
    """Get the indices of the terms with only factors; None if a term mixes them with numbers or has contrasts."""
    factor_terms = []
    for term, texts in enumerate(encoding.formula.expressions):
        expressions = [encoding.expressions[text] for text in texts]
        if all(expression.levels is not None and expression.contrasts is None for expression in expressions):
            factor_terms.append(term)
        elif any(expression.levels is not None for expression in expressions):
            return None
    return factor_terms


def build_sparse_margins(
    formula: Formula, table: pd.DataFrame, is_used: np.ndarray, read_totals: TotalsReader
) -> "SparseMargins | None":
    """Build the margins if the design matrix is large and sparse. Otherwise return None."""
    row_count = int(is_used.sum())
    if formula.offsets or row_count * MAX_DESIGN_COLUMNS <= MAX_DENSE_ELEMENT_COUNT:
        return None
    variables = Variables.from_table(formula, formula.terms, table, "sample")
    if (variables.find_missing_cells() & is_used).any():
        return None
    variables = variables.take_rows(is_used)
    encoding = Encoding(formula, variables)
    if not (factor_terms := _get_factor_terms(encoding)):
        return None
    entry_count = len(factor_terms) + np.delete(encoding.widths, factor_terms).sum()
    column_count = len(encoding.names)
    if row_count * column_count <= MAX_DENSE_ELEMENT_COUNT or column_count <= MAX_DENSE_COLUMNS_PER_ENTRY * entry_count:
        return None
    return SparseMargins(encoding, variables, factor_terms, read_totals)


class SparseMargins:
    """Every cell of each factor term, and each numeric column, with its population total.

    Attributes:
        known: The population.
        numeric_names: The numeric columns.
        numeric_values: Rows x those columns.
        labels: The (margin, level) of each total, in the formula's order.
    """

    def __init__(
        self,
        encoding: Encoding,
        variables: Variables,
        factor_terms: list[int],
        read_totals: TotalsReader,
    ) -> None:
        formula = encoding.formula
        numeric_terms = [term for term in range(len(formula.terms)) if term not in factor_terms]
        self.numeric_names = [name for term in numeric_terms for name in encoding.term_names[term]]
        self.numeric_values = encoding.encode(variables, numeric_terms, "sample")
        matrix = ModelMatrix(encoding, self.numeric_values, np.ones(len(variables.rows), bool), None)
        self.known = read_totals(matrix, self.numeric_names)

        labels: list[tuple[str, str]] = []
        # Each entry is the index of its first total, its number of totals, and every row's offset and value.
        entries: list[tuple[int, int, Any, Any]] = []
        totals: list[Any] = []
        numeric_columns = iter(self.numeric_values.T)
        for term, texts in enumerate(formula.expressions):
            expressions = [encoding.expressions[text] for text in texts]
            if term in factor_terms:
                shape = [len(expression.levels or ()) for expression in expressions]
                cells = np.ravel_multi_index([expression.evaluate(variables) for expression in expressions], shape)
                entries.append((len(totals), prod(shape), cells, 1.0))
                totals += list(self.known.get_cell_totals(texts))
            else:
                for name in encoding.term_names[term]:
                    entries.append((len(totals), 1, 0, next(numeric_columns)))
                    totals.append(self.known.totals[encoding.names.index(name)])
            levels = product(*filter(None, (expression.levels or expression.fields for expression in expressions)))
            names = [", ".join(map(str, level)) for level in levels]
            names = names if len(labels) + len(names) == len(totals) else encoding.term_names[term]
            labels += [(formula.labels[term], name) for name in names]
        self._has_size = formula.intercept
        self.labels = pd.MultiIndex.from_tuples([("N", "")] * self._has_size + labels, names=["margin", "level"])
        self._store_entries(entries, np.array(totals), len(variables.rows))

    def _store_entries(self, entries: list[tuple[int, int, Any, Any]], totals: np.ndarray, row_count: int) -> None:
        """Build the table with the widest factor first. `_columns` maps each total to its column in the table."""
        entries = sorted(entries, key=lambda entry: -entry[1])
        self._columns = np.empty(len(totals), int)
        indices = np.empty((len(entries), row_count), int)
        values = np.empty(indices.shape)
        first_column = 0
        for entry, (start, count, offsets, entry_values) in enumerate(entries):
            self._columns[start : start + count] = first_column + np.arange(count)
            indices[entry], values[entry] = first_column + offsets, entry_values
            first_column += count
        self._table = SparseTable(indices, values, entries[0][1], len(totals))
        self._totals = totals[np.argsort(self._columns)]

    def _find_independent_columns(self, table: SparseTable, weights: np.ndarray) -> np.ndarray:
        """Mask the columns by pivoted Cholesky. It tends to drop a factor's largest level, which no replicate lacks."""
        squares = np.bincount(table.indices.ravel(), (table.values**2 * weights).ravel(), table.width)
        scales = np.where(squares > 0, squares, np.inf)[table.level_count :] ** -0.5
        schur = table.factorise(weights).schur * scales * scales[:, None]
        is_independent = np.arange(table.width) < table.level_count
        if schur.size and schur.max() > _ALIASING_TOLERANCE:
            _, pivots, rank, _ = lapack.dpstrf(schur, _ALIASING_TOLERANCE)
            is_independent[table.level_count + pivots[:rank] - 1] = True
        return is_independent

    def calibrate(self, sample: Sample, calibration: Calibration, lonely: Lonely) -> SparseWeighting:
        """Calibrate on the independent columns, with the numeric ones centred."""
        indices, values, level_count = self._table.indices, self._table.values.copy(), self._table.level_count
        totals = self._totals.copy()
        for entry in np.flatnonzero((np.ptp(indices, axis=1) == 0) & (indices[:, 0] >= level_count)):
            mean = values[entry].mean()
            values[entry] -= mean
            totals[indices[entry, 0]] -= mean * totals[:level_count].sum()
        is_independent = self._find_independent_columns(replace(self._table, values=values), sample.weights)
        rows = SparseRows(replace(self._table, values=values * is_independent[indices]), sample)
        with dispatch(Stage.CALIBRATION):
            return jax.device_get(_calibrate_sample(rows, totals * is_independent, calibration, lonely))

    def _order_totals(self, totals: np.ndarray) -> np.ndarray:
        return np.append([totals[: self._table.level_count].sum()] * self._has_size, totals[self._columns])

    def _compute_magnitudes(self, weights: np.ndarray) -> np.ndarray:
        """Compute the magnitude of each total's summands, which scales the tolerance of its gap."""
        sums = np.bincount(self._table.indices.ravel(), np.abs(self._table.values * weights).ravel(), len(self._totals))
        return self._order_totals(np.maximum(sums, np.abs(weights).sum()))

    def build_table(self, before: np.ndarray, after: np.ndarray) -> pd.DataFrame:
        """Tabulate each margin in the population, and under the weights `before` and `after`."""
        with use_numpy():
            sums = self._totals, self._table.sum_columns(before), self._table.sum_columns(after)
        return tabulate_margins(
            self.labels, list(map(self._order_totals, sums)), 1e-8 * self._compute_magnitudes(after)
        )

    def find_error(self, weighting: SparseWeighting) -> InputError | None:
        """Build the error for a calibration that did not converge, or that misses the total of an aliased column."""
        weights = np.nan_to_num(weighting.weights)
        table = self.build_table(weighting.rows.sample.weights, weights)
        errors = np.abs(table["gap"].to_numpy()) / self._compute_magnitudes(weights)
        is_empty = (table["before"] == 0).to_numpy() & (table["gap"] != 0).to_numpy()
        if weighting.is_met and not is_empty.any() and errors.max() <= TOTALS_TOLERANCE:
            return None
        cause = describe_missed_margins(table["gap"].iloc[np.lexsort((-errors, ~is_empty))])
        return build_convergence_error(weighting.calibration, "", cause)
