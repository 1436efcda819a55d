"""The best models found so far by an exact GLM search, whose scores are the pruning thresholds."""

import numpy as np

from jaxsel.regression.criteria import Criterion, InformationCriterion, QuadraticCriterion
from jaxsel.regression.glm.batches import BatchSolver
from jaxsel.regression.search.exhaustive import rank_models
from jaxsel.regression.search.greedy import GreedySearch
from jaxsel.regression.search.greedy_path import compute_greedy_path
from jaxsel.regression.space import ModelSpace


class Incumbents:
    """The best `top_k` models found so far, overall or at each size."""

    def __init__(self, solver: BatchSolver, space: ModelSpace, criterion: Criterion, by_size: bool, top_k: int) -> None:
        self._solver = solver
        self._criterion = criterion
        self._by_size = by_size
        self._top_k = top_k
        self._space = space
        self._widths = space.widths
        self.sizes = np.arange(space.max_size + 1)
        self.models = np.zeros((0, len(space.widths)), bool)
        self._deviances = np.zeros(0)
        self._thresholds = np.full(len(self.sizes), np.inf)

    def _compute_scores(self, deviances: np.ndarray, effective_sizes: np.ndarray) -> np.ndarray:
        """Score models. Without design effects, the deviance alone orders the models of one size."""
        if self._by_size and self._solver.design_effects is None:
            return deviances
        return self._solver.compute_scores(self._criterion, deviances, effective_sizes)

    def _compute_effective_sizes(self, models: np.ndarray) -> np.ndarray:
        return self._solver.compute_effective_sizes(models[:, self._space.column_terms])

    def seed(self, coef: np.ndarray) -> None:
        """Insert the models from a stepwise search of the quadratic approximation at `coef`."""
        space = self._space
        approximation = self._solver.build_quadratic_approximation(coef)
        # A penalty larger than any change in deviance makes the path visit every size.
        criterion = InformationCriterion(1e6 * float(approximation.rows)) if self._by_size else self._criterion
        search = GreedySearch(space, "stepwise", from_full=True)
        path = compute_greedy_path(approximation, search, QuadraticCriterion(criterion)).terms
        models = np.vstack([space.forced_in, path if self._by_size else path[-self._top_k :]])
        models = models[space.allows(models)]
        fits = self._solver.fit(models[:, space.column_terms], coef)
        self.insert(models[fits.converged], fits.deviance[fits.converged])

    def insert(self, models: np.ndarray, deviances: np.ndarray) -> None:
        is_competitive = self.is_competitive(deviances, models)
        if not is_competitive.any():
            return
        models, first_indices = np.unique(
            np.concatenate([self.models, models[is_competitive]]), axis=0, return_index=True
        )
        deviances = np.append(self._deviances, deviances[is_competitive])[first_indices]
        sizes = models @ self._widths
        scores = self._compute_scores(deviances, self._compute_effective_sizes(models))
        indices = rank_models(scores, sizes, self._by_size, self._top_k)
        self.models = models[indices]
        self._deviances = deviances[indices]
        groups = sizes[indices] * self._by_size
        for group in np.flatnonzero(np.bincount(groups) == self._top_k):
            self._thresholds[group if self._by_size else slice(None)] = scores[indices][groups == group].max()

    def is_competitive(self, lower_bounds: np.ndarray, models: np.ndarray) -> np.ndarray:
        """Return whether each model could be among the best `top_k`, given a lower bound on its deviance."""
        sizes = models @ self._widths
        scores = self._compute_scores(lower_bounds, self._compute_effective_sizes(models))
        return (sizes <= self.sizes[-1]) & (scores <= self._thresholds.take(sizes, mode="clip"))

    def find_open_sizes(self, lower_bounds: np.ndarray, smallest: np.ndarray) -> np.ndarray:
        """For each model in `smallest` and each of `sizes`, return whether such a superset could be competitive."""
        effective_sizes = self.sizes
        if (effects := self._solver.design_effects) is not None:
            added = np.maximum(self.sizes - (smallest @ self._widths)[:, None], 0)
            effective_sizes = self._compute_effective_sizes(smallest)[:, None] + added * effects.min_column_size
        return self._compute_scores(lower_bounds[:, None], effective_sizes) <= self._thresholds
