"""Design-based regression in the array API. It runs on the host, and cannot be traced."""

from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsel._core.errors import InputError
from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.entry_points import entry_point
from jaxsel._runtime.precision import compute_context
from jaxsel.regression.criteria import Criterion
from jaxsel.regression.enumeration.lattice import model_risks
from jaxsel.regression.glm.family import Family
from jaxsel.regression.glm.fitter import GlmFitter
from jaxsel.regression.glm.sampling import SamplingDesign
from jaxsel.regression.posterior import Draws, draw_normals
from jaxsel.regression.search.branch_and_bound.driver import MAX_NODES
from jaxsel.regression.search.greedy import GreedySearch
from jaxsel.regression.selection.fitter import Inference, RegressionData
from jaxsel.regression.selection.procedure import Procedure
from jaxsel.regression.space import ModelSpace


class SurveyRegression:
    """The subsets of a regression on a survey sample. The constructor fits the full model, for its design effects.

    Args:
        x: The predictors, without a column of ones.
        y: The responses.
        family: A `Family`, such as `Gaussian()`.
        weights: The sampling weights, on any scale. A row of weight 0 has no effect.
        design: The design of the same rows, from `jaxsel.survey.regression_design`.
        offset: A known part of each row's linear predictor.
        intercept: Whether every model has an intercept.
    """

    @entry_point("Fitting")
    def __init__(
        self,
        x: Any,
        y: Any,
        family: Family,
        weights: Any,
        design: SamplingDesign,
        offset: Any = None,
        *,
        intercept: bool = True,
    ) -> None:
        if design.df < 1:
            raise InputError("The design has no degrees of freedom: no stratum has two randomly sampled units.")
        x, y, weights = (np.asarray(values, float) for values in (x, y, weights))
        cases = RegressionData(x, y, weights, None if offset is None else np.asarray(offset, float))
        self._fitter = GlmFitter(cases, family, intercept, design=design)
        self._all_columns = np.ones(x.shape[1], bool)

    def fit(self, columns: Any = None) -> Inference:
        """Fit one model, as if it were fixed in advance.

        Args:
            columns: A mask of its columns. The default is every column.

        Returns:
            Its `coef`, a `root` such that `root @ root.T` is their design-based covariance, and its `df`.
        """
        return self._fitter.compute_inference(self._all_columns if columns is None else np.asarray(columns, bool))

    @entry_point("Fitting")
    @compute_context()
    def compute_scores(self, columns: Any, criterion: Criterion) -> np.ndarray:
        """Score models. Their weights in an average are proportional to `exp(-score / 2)`.

        Args:
            columns: A models x columns mask.
            criterion: The criterion, in which the trace replaces the rank.

        Returns:
            The score of each model.
        """
        solver, columns = self._fitter.solver, np.asarray(columns, bool)
        return solver.score_fits(criterion, columns, solver.fit(columns))

    @entry_point("Searching")
    @compute_context()
    def search(
        self,
        space: ModelSpace | GreedySearch,
        criterion: Criterion,
        *,
        by_size: bool = False,
        places: int = 1,
        max_nodes: int = MAX_NODES,
    ) -> np.ndarray:
        """Find the exact best subsets, or run a greedy search.

        Args:
            space: The models to search exactly, or a `GreedySearch`.
            criterion: The criterion, in which the trace replaces the rank.
            by_size: Whether an exact search returns the best models of each size, and not overall.
            places: The number of models that it returns, overall or at each size.
            max_nodes: Its node limit. A search that exceeds it raises `InputError`.

        Returns:
            A models x terms mask, as from `best_glm_subsets` or `greedy_glm_path`.
        """
        if isinstance(space, GreedySearch):
            return self._fitter.compute_greedy_path(space, criterion).terms
        return Procedure(space, criterion, None, by_size, places, max_nodes).run(self._fitter).terms

    @compute_context()
    @use_numpy()
    def draw_risks(self, key: PRNGKeyArray, count: int, columns: Any, penalty: float = 1.0) -> np.ndarray:
        """Draw voters from the normal approximation at the full fit, and compute their risks.

        Args:
            key: A random key.
            count: The number of draws.
            columns: A models x columns mask.
            penalty: The risk that each unit of the trace adds.

        Returns:
            A draws x models matrix, which is the input of the voting rules.
        """
        solver, columns = self._fitter.solver, np.asarray(columns, bool)
        coef, root, _, _ = self.fit()
        draws = Draws(coef + draw_normals(key, count, root.shape[1]) @ root.T, np.ones(count))
        factor = solver.build_quadratic_approximation(self._fitter.estimate_coefficients(self._all_columns))
        sizes = solver.compute_effective_sizes(columns) + factor.intercept
        return np.asarray(model_risks(factor, draws, columns, 0.0)) + penalty * sizes
