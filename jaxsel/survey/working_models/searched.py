"""A working model whose columns an exact or custom search selects."""

from typing import Any

import numpy as np

from jaxsel._runtime.arrays import Parameter, use_numpy
from jaxsel.regression.criteria import Criterion
from jaxsel.regression.linear.factor import Factor
from jaxsel.regression.linear.sweep import Correlations
from jaxsel.regression.space import ModelSpace
from jaxsel.survey.working_models.choice import Choice, WorkingModel


class SearchedModel(WorkingModel):
    """The columns that an exact or custom search selects. The host controls the search, so it cannot be traced."""

    space: ModelSpace
    search: Any
    criterion: Criterion
    ridge: Parameter

    def __call__(self, table: Correlations) -> Choice:
        # Imported lazily, because a greedy search does not need the exact searches.
        from jaxsel.regression.selection.procedure import run_column_selection

        # A square root of the correlations replaces the rows, with rounding errors set to exactly 0.
        eigenvalues, vectors = np.linalg.eigh(table.matrix)
        root = np.sqrt(np.where(eigenvalues > table.least_residual, eigenvalues, 0))[:, None] * vectors.T
        triangle: Any = np.linalg.qr(root * (np.diagonal(table.matrix) > 0), mode="r")
        triangle *= np.where(np.diagonal(triangle) < 0, -1, 1)[:, None]
        scale = np.sqrt(table.total_squares) / np.append(table.slope_units, 1)
        factor = Factor(triangle, np.zeros(len(scale)), scale, table.rows, table.rows, table.intercept)
        with use_numpy(False):
            return Choice(run_column_selection(factor, self.space, self.criterion, self.search), self.ridge)
