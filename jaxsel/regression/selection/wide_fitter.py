"""The `Fitter` for a design whose factor would be too large. Each fit factorises only the columns that it uses."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from jaxsel.regression.column_moments import ColumnMoments, compute_column_moments
from jaxsel.regression.criteria import Criterion, Fit
from jaxsel.regression.search.greedy import GreedySearch
from jaxsel.regression.search.greedy_path import GreedyPath
from jaxsel.regression.search.limits import SearchLimitError
from jaxsel.regression.search.small_models import check_enumeration_work, find_small_models
from jaxsel.regression.selection.fitter import Fitter, Inference
from jaxsel.regression.selection.linear_fitter import LinearFitter
from jaxsel.regression.space import ModelSpace

MAX_FACTOR_COLUMNS = 2000


def _create_row_fitter(create_fitter: Callable[[np.ndarray], Fitter], rows: np.ndarray, terms: np.ndarray) -> Fitter:
    return create_fitter(terms).select_rows(rows)


class WideFitter(Fitter):
    """Delegates each batch of models to a fitter of the terms that they hold.

    Args:
        x: The design matrix, in column-major order.
        space: Its terms.
        create_fitter: Maps ascending term indices, which include their prerequisites, to the fitter of those terms.

    Attributes:
        factor: The factor of the model without terms.
    """

    def __init__(self, x: np.ndarray, space: ModelSpace, create_fitter: Callable[[np.ndarray], Fitter]) -> None:
        self._space = space
        self._create_fitter = create_fitter
        self._null_fitter = create_fitter(np.zeros(0, int))
        self._latest = np.zeros(0, int), self._null_fitter
        self.cases = self._null_fitter.cases._replace(x=x)
        self.factor = self._null_fitter.factor

    @cached_property
    def moments(self) -> ColumnMoments:
        """The centre and scale of each column."""
        return compute_column_moments(self.cases.x, self.cases.weights, self.factor.intercept)

    def _restrict_to_terms(self, models: np.ndarray) -> tuple[Fitter, np.ndarray, np.ndarray]:
        """Return the fitter of the terms that any of `models` holds, and the indices of its terms and its columns."""
        terms = np.flatnonzero(self._space.add_prerequisites(models.any(0)))
        if not np.array_equal(terms, self._latest[0]):
            self._latest = terms, self._create_fitter(terms)
        return self._latest[1], terms, self._space.columns_of(terms)

    def _scatter_columns(self, values: np.ndarray, indices: np.ndarray, leading_count: int = 0) -> np.ndarray:
        """Scatter the last axis over all columns, after `leading_count` entries that stay first."""
        expanded = np.zeros((*values.shape[:-1], leading_count + self.cases.x.shape[1]), values.dtype)
        expanded[..., np.append(np.arange(leading_count), indices + leading_count)] = values
        return expanded

    def select_rows(self, rows: np.ndarray) -> "WideFitter":
        x = self.cases.x.T.take(rows, axis=1).T
        return WideFitter(x, self._space, partial(_create_row_fitter, self._create_fitter, rows))

    def get_fitted_columns(self, space: ModelSpace, models: np.ndarray) -> np.ndarray:
        fitter, terms, indices = self._restrict_to_terms(models)
        return self._scatter_columns(fitter.get_fitted_columns(space.take_terms(terms), models[:, terms]), indices)

    def fit_models(self, columns: np.ndarray, with_slopes: bool) -> Fit:
        fitter, _, indices = self._restrict_to_terms(self._space.terms_with(columns))
        fits = fitter.fit_models(columns[:, indices], with_slopes)
        return fits._replace(
            slopes=self._scatter_columns(fits.slopes, indices),
            slope_units=self._scatter_columns(fits.slope_units, indices),
            full_variance=np.asarray(np.nan) if fits.deviance is None else fits.full_variance,
        )

    def coefficients(self, columns: np.ndarray) -> np.ndarray:
        fitter, _, indices = self._restrict_to_terms(self._space.terms_with(columns))
        return self._scatter_columns(fitter.coefficients(columns[:, indices]), indices, int(self.factor.intercept))

    def compute_inference(self, columns: np.ndarray) -> Inference:
        fitter, _, indices = self._restrict_to_terms(self._space.terms_with(columns[None]))
        return fitter.compute_inference(columns[indices])

    def mean(self, linear: np.ndarray) -> np.ndarray:
        return self._null_fitter.mean(linear)

    def unit_deviance(self, y: np.ndarray, linear: np.ndarray) -> np.ndarray:
        return self._null_fitter.unit_deviance(y, linear)

    @cached_property
    def _full_fitter(self) -> Fitter:
        return self._create_fitter(np.arange(len(self._space.term_widths)))

    def find_best_models(
        self, space: ModelSpace, criterion: Criterion, by_size: bool, n_best: int, max_nodes: int
    ) -> np.ndarray:
        x, y, weights, offset = self.cases
        if not isinstance(self._null_fitter, LinearFitter) or not criterion.is_monotone:
            if x.shape[1] > MAX_FACTOR_COLUMNS:
                raise SearchLimitError(
                    f"An exact search of more than {MAX_FACTOR_COLUMNS:,} columns needs least squares, and a criterion "
                    'of the fit and the size alone. Use search="splicing".'
                )
            return self._full_fitter.find_best_models(space, criterion, by_size, n_best, max_nodes)
        check_enumeration_work(len(y), space, max_nodes)
        roots = 1 if weights is None else np.sqrt(weights)
        vectors = x.T - self.moments.centre[:, None]
        vectors *= roots
        vectors *= (self.moments.is_varying / self.moments.scale)[:, None]
        response = (y - (0 if offset is None else offset) - self.factor.centre[-1]) * roots
        return find_small_models(vectors, response, space, n_best, max_nodes)

    def compute_greedy_path(self, search: GreedySearch, criterion: Criterion, to_the_end: bool = False) -> GreedyPath:
        return self._full_fitter.compute_greedy_path(search, criterion, to_the_end)


def get_column_moments(fitter: Fitter) -> ColumnMoments:
    """Return the centre and scale of each column of `fitter`."""
    if isinstance(fitter, WideFitter):
        return fitter.moments
    return compute_column_moments(fitter.cases.x, fitter.cases.weights, fitter.factor.intercept)
