"""The `Fitter` for least squares."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.parallel import map_parallel
from jaxsel._runtime.trees import tree_concatenate
from jaxsel.regression.criteria import Criterion, Fit
from jaxsel.regression.linear.factor import (
    Factor,
    drop_aliased_columns,
    factorise,
    factorise_table,
    select_columns,
    solve_upper,
)
from jaxsel.regression.linear.subset_fits import SubsetFits
from jaxsel.regression.search.exhaustive import build_criterion_input, find_best_models
from jaxsel.regression.search.greedy import GreedySearch
from jaxsel.regression.search.greedy_path import GreedyPath, compute_greedy_path, is_well_conditioned
from jaxsel.regression.selection.fitter import Fitter, Inference, RegressionData
from jaxsel.regression.space import ModelSpace

_MAX_TABLE_ELEMENTS = 2**17
_MAX_TOTAL_INFLATION = 1e4
"""Below this sum of variance inflation factors, the normal equations give about ten correct digits."""


def compute_rounding_fraction(factor: Factor) -> np.ndarray:
    """Return the rounding error of each column's values, relative to the column's standard deviation."""
    return (
        4 * np.finfo(float).eps * (1 + np.abs(factor.centre) * np.sqrt(factor.total_weight)[..., None] / factor.scale)
    )


def _clear_constant_columns(factor: Factor) -> Factor:
    """Make each column whose variation is within rounding error exactly constant, in one factor or a batch."""
    is_varying = compute_rounding_fraction(factor) < 1
    return factor if is_varying.all() else replace(factor, triangle=factor.triangle * is_varying[..., None, :])


def _refit_models(factor: Factor, columns: np.ndarray, with_slopes: bool) -> SubsetFits:
    """Fit each row of a models x columns mask by QR. Nested models, as on a greedy path, share one factorisation."""
    sizes = columns.sum(1)
    slopes = np.zeros(columns.shape)
    residuals = np.zeros(len(columns))
    pending = np.argsort(-sizes)
    while len(pending):
        largest = columns[pending[0]]
        largest_columns = np.flatnonzero(largest)
        submodel_indices = np.flatnonzero(~(columns[pending] & ~largest).any(1))
        order = largest_columns[np.argsort(-columns[pending[submodel_indices]].sum(0)[largest_columns], kind="stable")]
        ordered_masks = columns[pending[submodel_indices]][:, order]
        nested_indices = submodel_indices[(ordered_masks[:, 1:] <= ordered_masks[:, :-1]).all(1)]
        nested = pending[nested_indices]
        triangle = select_columns(factor, order).triangle
        residuals[nested] = np.cumsum(triangle[::-1, -1] ** 2)[::-1][sizes[nested]]
        if with_slopes:
            effects = triangle[:-1, -1:] * (np.arange(len(order))[:, None] < sizes[nested])
            slopes[np.ix_(nested, order)] = solve_upper(triangle[:-1, :-1], effects).T
        pending = np.delete(pending, nested_indices)
    return SubsetFits(residuals, sizes, slopes)


def _fit_models(factor: Factor, columns: np.ndarray, with_slopes: bool) -> SubsetFits:
    """Return the result of `_refit_models`. For a few small models, one batched solve is several times faster."""
    triangle = factor.triangle
    is_small_batch = len(columns) > 2 and 0 < len(columns) * factor.columns**2 <= _MAX_TABLE_ELEMENTS
    if not (is_small_batch and is_well_conditioned(factor) and (factor.root**2).sum() < _MAX_TOTAL_INFLATION):
        return _refit_models(factor, columns, with_slopes)
    products = triangle.T @ triangle
    matrices = np.where(columns[:, :, None] & columns[:, None], products[:-1, :-1], np.eye(factor.columns))
    slopes = np.linalg.solve(matrices, (columns * products[-1, :-1])[..., None])[..., 0]
    residuals = triangle[:, -1] - slopes @ triangle[:, :-1].T
    return SubsetFits(np.vecdot(residuals, residuals), columns.sum(1), slopes)


class LinearFitter(Fitter):
    """Fits linear models by least squares.

    Args:
        factor: The QR factor of the design matrix and of the response minus the offset.
        cases: The observations, required only for resampling and residuals.
    """

    def __init__(self, factor: Factor, cases: RegressionData | None = None) -> None:
        self.factor = factor
        if cases is not None:
            self.cases = cases

    @classmethod
    def from_data(cls, cases: RegressionData, intercept: bool) -> "LinearFitter":
        """Factor `cases`. A column whose variation is within rounding error is made exactly constant."""
        response = cases.y if cases.offset is None else cases.y - cases.offset
        return cls(_clear_constant_columns(factorise(cases.x, response, cases.weights, intercept=intercept)), cases)

    def factorise_samples(self, row_samples: np.ndarray) -> Factor:
        """Return the batch of `select_rows(rows).factor` for each row of the index array `row_samples`."""
        x, y, weights, offset = self.cases
        table = np.column_stack([x, y if offset is None else y - offset])

        def factorise_chunk(rows: np.ndarray) -> Factor:
            return factorise_table(
                table.take(rows, 0), None if weights is None else weights[rows], self.factor.intercept
            )

        chunk_count = min(row_samples.size * table.shape[1] // _MAX_TABLE_ELEMENTS + 1, len(row_samples))
        chunks = list(map_parallel(factorise_chunk, np.array_split(row_samples, chunk_count), None))
        return _clear_constant_columns(tree_concatenate(chunks))

    @cached_property
    def _full_variance(self) -> np.ndarray:
        return np.asarray(drop_aliased_columns(self.factor).full_variance)

    def select_rows(self, rows: np.ndarray) -> "LinearFitter":
        return self.from_data(self.cases.take_rows(rows), self.factor.intercept)

    def fit_models(self, columns: np.ndarray, with_slopes: bool) -> Fit:
        with use_numpy():
            return build_criterion_input(
                self.factor, _fit_models(self.factor, columns, with_slopes), self._full_variance
            )

    def coefficients(self, columns: np.ndarray) -> np.ndarray:
        return self.factor.coefficients(_fit_models(self.factor, columns, with_slopes=True).slopes)

    def compute_inference(self, columns: np.ndarray) -> Inference:
        model = select_columns(self.factor, np.flatnonzero(columns))
        root = model.root / model.scale[:-1, None]
        if model.intercept:
            # The mean response is independent of the slopes.
            root = np.block([[model.total_weight**-0.5, -model.centre[:-1] @ root], [np.zeros((len(root), 1)), root]])
        variance = float(model.full_variance) if model.residual_df > 0 else np.nan
        return Inference(model.coefficients(model.slopes), root * np.sqrt(variance), variance, float(model.residual_df))

    def mean(self, linear: np.ndarray) -> np.ndarray:
        return linear

    def unit_deviance(self, y: np.ndarray, linear: np.ndarray) -> np.ndarray:
        return (y - linear) ** 2

    def find_best_models(
        self, space: ModelSpace, criterion: Criterion, by_size: bool, n_best: int, max_nodes: int
    ) -> np.ndarray:
        return find_best_models(self.factor, space, criterion, by_size, n_best, max_nodes)

    def compute_greedy_path(self, search: GreedySearch, criterion: Criterion, to_the_end: bool = False) -> GreedyPath:
        return compute_greedy_path(self.factor, search, criterion, to_the_end)
