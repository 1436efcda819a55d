"""Score other models relative to the selected one, from their bias in the normal approximation."""

from dataclasses import dataclass

import numpy as np

from jaxsel._runtime.arrays import use_numpy
from jaxsel.regression.criteria import Criterion, Fit, QuadraticCriterion
from jaxsel.regression.inference.approximation import NormalApproximation
from jaxsel.regression.inference.roots import find_first_root

_MAX_LOG_CHANGE = 80.0


@dataclass(frozen=True)
class RelativeScorer:
    """A monotone criterion as a function of a model's size and of its bias minus that of the selected model.

    Attributes:
        approximation: The approximation at the selected model.
        criterion: The criterion.
        selected: The statistics of the selected model alone.
    """

    approximation: NormalApproximation
    criterion: Criterion
    selected: Fit

    @property
    def least_squares_criterion(self) -> Criterion:
        """The criterion for a search of `approximation.factor`."""
        return self.criterion if self.approximation.glm is None else QuadraticCriterion(self.criterion)

    @use_numpy()
    def compute_scores(self, changes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Score models whose bias exceeds that of the selected model by `changes`. The arguments broadcast."""
        fit = self.selected._replace(rank=sizes + float(self.approximation.factor.intercept))
        if fit.deviance is None:
            rss = np.maximum(fit.rss + changes * self.approximation.sigma**2, fit.rss * np.finfo(float).eps)
            return self.criterion.scores(fit._replace(rss=rss))
        deviance = fit.deviance + changes
        return self.criterion.scores(fit._replace(rss=deviance * fit.full_variance, deviance=deviance))

    def compute_limits(self, sizes: np.ndarray) -> np.ndarray:
        """Compute the change in bias below which a model of each size scores better than the selected model."""
        unique_sizes, inverse = np.unique(sizes, return_inverse=True)
        score = self.compute_scores(
            np.zeros(1), np.atleast_1d(self.selected.rank - self.approximation.factor.intercept)
        )
        limits = find_first_root(
            lambda values: self.compute_scores(np.sinh(values), unique_sizes[:, None]) - score,
            np.full(len(unique_sizes), -_MAX_LOG_CHANGE),
            _MAX_LOG_CHANGE,
            round_count=7,
        )
        return np.sinh(limits)[inverse]

    def fit_changes(self, columns: np.ndarray) -> np.ndarray:
        """Fit generalised linear models, and return their deviances minus that of the selected model."""
        return self.approximation.fitter.fit_models(columns, with_slopes=False).lack_of_fit - self.selected.lack_of_fit
