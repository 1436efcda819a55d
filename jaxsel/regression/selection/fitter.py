"""The interface between model selection and a model family, implemented by `LinearFitter` and `GlmFitter`."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from jaxsel.regression.criteria import Criterion, Fit
from jaxsel.regression.linear.factor import Factor, find_independent_columns, has_full_rank
from jaxsel.regression.search.greedy import GreedySearch
from jaxsel.regression.search.greedy_path import GreedyPath
from jaxsel.regression.space import ModelSpace


class RegressionData(NamedTuple):
    """The observations of a regression.

    Attributes:
        x: The design matrix, without the intercept.
        y: The response.
        weights: The row weights, or None.
        offset: The offset added to the linear predictor of each row, or None.
    """

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None = None
    offset: np.ndarray | None = None

    def take_rows(self, rows: np.ndarray) -> "RegressionData":
        """Return the observations at the indices `rows`, which may repeat."""
        return RegressionData(*(None if values is None else values[rows] for values in self))


class Inference(NamedTuple):
    """The coefficients of one model and their sampling distribution, ignoring model selection.

    Attributes:
        coef: The intercept, if any, and the slope of each fitted column.
        root: A matrix such that `root @ root.T` is the covariance of `coef`.
        dispersion: The error variance of a row of weight 1.
        df: The degrees of freedom of t intervals; infinite for normal intervals.
    """

    coef: np.ndarray
    root: np.ndarray
    dispersion: float
    df: float


def draw_rows(rng: np.random.Generator, row_count: int, replace: bool) -> np.ndarray:
    """Draw the row indices of a bootstrap sample or, without `replace`, of a random half."""
    return np.asarray(rng.choice(row_count, row_count if replace else row_count // 2, replace))


class Fitter(ABC):
    """Fits and searches the models of one data set. A batch of models is a mask with one row per model.

    Attributes:
        cases: The observations.
        factor: The QR factor of the design matrix, used to detect aliased columns.
    """

    cases: RegressionData
    factor: Factor

    @abstractmethod
    def select_rows(self, rows: np.ndarray) -> "Fitter":
        """Return a fitter of the same type for the indices `rows`, which may repeat."""

    @abstractmethod
    def fit_models(self, columns: np.ndarray, with_slopes: bool) -> Fit:
        """Fit each model and return the input of a criterion. No model may include aliased columns."""

    @abstractmethod
    def coefficients(self, columns: np.ndarray) -> np.ndarray:
        """Return each model's intercept, if any, and slopes, with 0 for excluded columns."""

    @abstractmethod
    def compute_inference(self, columns: np.ndarray) -> Inference:
        """Fit one model and compute the covariance of its coefficients."""

    @abstractmethod
    def mean(self, linear: np.ndarray) -> np.ndarray:
        """Return the expected response for the linear predictor `linear`."""

    @abstractmethod
    def unit_deviance(self, y: np.ndarray, linear: np.ndarray) -> np.ndarray:
        """Return the prediction loss of a row of weight 1. The arguments broadcast."""

    @abstractmethod
    def find_best_models(
        self, space: ModelSpace, criterion: Criterion, by_size: bool, n_best: int, max_nodes: int
    ) -> np.ndarray:
        """Return the term masks of the exact `n_best` best models, overall or of each size, in any order."""

    @abstractmethod
    def compute_greedy_path(self, search: GreedySearch, criterion: Criterion, to_the_end: bool = False) -> GreedyPath:
        """Run a greedy search. With `to_the_end`, continue even if the score increases."""

    @property
    def unit_count(self) -> int:
        """The number of units that folds and resamples keep intact: the rows, or a design's sampling units."""
        return len(self.cases.y)

    def assign_folds(self, rng: np.random.Generator, fold_count: int) -> np.ndarray:
        """Assign the units to `fold_count` folds at random, and return each row's fold."""
        return rng.permutation(self.unit_count) % fold_count

    def draw_resample(self, rng: np.random.Generator, replace: bool) -> tuple["Fitter", int]:
        """Return a fitter for a bootstrap sample, or for half of the units, and its number of distinct rows."""
        rows = draw_rows(rng, self.unit_count, replace)
        return self.select_rows(rows), int(np.count_nonzero(np.bincount(rows)))

    def get_fitted_columns(self, space: ModelSpace, models: np.ndarray) -> np.ndarray:
        """Return a mask of the non-aliased columns of each model."""
        columns = models[:, space.column_terms]
        if has_full_rank(self.factor):
            return columns
        return np.array([find_independent_columns(self.factor, np.flatnonzero(model)) for model in columns])

    def linear_predictor(self, x: np.ndarray, offset: np.ndarray | None, coef: np.ndarray) -> np.ndarray:
        """Return `offset + [1, x] @ coef` for each row, for one coefficient vector or a batch."""
        intercept = int(self.factor.intercept)
        linear = coef[..., intercept:] @ x.T + coef[..., :intercept].sum(-1, keepdims=True)
        return linear if offset is None else linear + offset
