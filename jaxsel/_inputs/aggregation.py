"""Detect tables whose rows are aggregated cells, rather than individual observations."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from jaxsel._formula.model_matrix import ModelMatrix

_MAX_CELLS_PER_ROW = 2
"""A cross-classification may omit up to half of its cells."""
_MAX_PATTERNS_PER_ROW = 0.75
"""If a repeated predictor pattern has two rows, this ratio means that half of the rows are in such pairs."""


def _encode_rows(values: np.ndarray) -> np.ndarray:
    """Assign consecutive integer codes, from 0, to the distinct rows of `values`."""
    return np.unique(values, axis=0, return_inverse=True)[1].ravel()


def _is_cross_classification(factors: Iterable[np.ndarray], row_count: int) -> bool:
    """Return whether each row is a distinct cell in the cross-classification of `factors`, given as integer codes."""
    cells = np.zeros(row_count, int)
    possible_count = 1
    for codes in factors:
        level_count = int(codes.max()) + 1
        refined = pd.factorize(cells * level_count + codes)[0]
        # A factor that earlier ones determine, such as their interaction, adds no cells.
        possible_count *= level_count if refined.max() > cells.max() else 1
        cells = refined
        if possible_count > _MAX_CELLS_PER_ROW * row_count:
            return False
        if cells.max() + 1 == row_count:
            return True
    return False


def is_contingency_table(matrix: ModelMatrix) -> bool:
    """Return whether the full model is saturated, or the rows are the cells of a cross-classification by its terms."""
    row_count, column_count = matrix.x.shape
    if column_count + matrix.encoding.formula.intercept == row_count:
        return True
    blocks = np.split(matrix.x, np.cumsum(matrix.encoding.widths)[:-1], axis=1) if column_count else []
    encoded = ((_encode_rows(block), block.shape[1]) for block in blocks)
    # A continuous term has a distinct value in most rows, and is not a factor.
    factors = (codes for codes, width in encoded if codes.max() < max(width + 1, row_count // 2))
    return _is_cross_classification(factors, row_count)


def is_frequency_table(table: pd.DataFrame, weights_name: str | None, matrix: ModelMatrix) -> bool:
    """Return whether `table` lists distinct combinations of values, each exactly once.

    Either the rows of `matrix` are distinct although most share their predictors with another row, or the columns of
    `table` cross-classify its rows. Rows of individuals would have duplicates or many empty cells.
    """
    patterns = _encode_rows(matrix.x)
    has_distinct_rows = _encode_rows(np.column_stack([patterns, matrix.y])).max() + 1 == len(patterns)
    if has_distinct_rows and patterns.max() + 1 <= _MAX_PATTERNS_PER_ROW * len(patterns):
        return True
    encoded = (
        pd.factorize(column.astype(str), use_na_sentinel=False)[0]
        for name, column in table.items()
        if name != weights_name
    )
    return _is_cross_classification((codes for codes in encoded if codes.max() < len(table) // 2), len(table))
