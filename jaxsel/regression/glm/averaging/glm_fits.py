"""The fits of a GLM average. Each model has the weight `exp(-score / 2)`, from its exact deviance.

Within a model, the coefficients are approximated as normal around their estimate. The covariance is the inverse Fisher
information, or the design-based covariance on a survey sample. A separated model uses the infimum of its deviance and
Firth's estimate.

Source: Raftery (1995), "Bayesian model selection in social research".
"""

import numpy as np

from jaxsel._runtime.precision import compute_context
from jaxsel._runtime.trees import tree_take
from jaxsel.regression.averaging.posteriors import ByModel, ModelFits, Models, find_unique_models
from jaxsel.regression.criteria import Criterion
from jaxsel.regression.glm.batches import FitBatch
from jaxsel.regression.glm.covariance import compute_covariance_roots
from jaxsel.regression.glm.firth import compute_finite_coefficients
from jaxsel.regression.glm.fitter import GlmFitter
from jaxsel.regression.glm.starts import compute_initial_coef
from jaxsel.regression.posterior import Draws
from jaxsel.regression.space import ModelSpace

MIN_PROBABILITY = 1e-15
"""Models below this probability are omitted from covariances and predictions, where their total is negligible."""
_RARE_PROBABILITY = 0.005
"""On a survey sample, models below this probability share one estimate of the covariance of the scores."""
_RARE_REPLICATED_PROBABILITY = 0.1
"""The same with replicate weights, where a model's own covariance takes a fit for each replicate."""


class GlmFits(ModelFits):
    """Fits models by Newton's method and stores their coefficients. A model with an aliased column has weight 0.

    Args:
        fitter: The data and the family.
        space: The model space.
        criterion: The model score.
        reference_columns: The column mask of a probable model, whose fit initialises the other fits.

    Attributes:
        centre: The reference model's standardised coefficients, which are finite even if it is separated.
    """

    def __init__(
        self,
        fitter: GlmFitter,
        space: ModelSpace,
        criterion: Criterion,
        reference_columns: np.ndarray,
    ) -> None:
        self.fitter = fitter
        self.space = space
        self.criterion = criterion
        self.centre = fitter.estimate_coefficients(reference_columns)
        self._start = fitter.fit_max_likelihood(reference_columns[None])
        self._solver = fitter.solver
        is_replicated = fitter.design is not None and fitter.design.replicates is not None
        self._rare_probability = _RARE_REPLICATED_PROBABILITY if is_replicated else _RARE_PROBABILITY
        self._indices: dict[bytes, int] = {}
        self._coef = np.zeros((0, len(self.centre)))
        self._is_separated = np.zeros(0, bool)

    def fit(self, columns: np.ndarray, starts: np.ndarray | None = None) -> FitBatch:
        """Fit each row of a models x columns mask from its row of `starts`, or else from the reference model."""
        if starts is not None:
            return self._solver.fit(columns, starts)
        is_small = 4 * columns.sum(1).max() < columns.shape[1]
        # All models share the expansion for their first step, but for small models it costs more than it saves.
        start = self._start.coef[0]
        return self._solver.fit(columns, start if is_small else compute_initial_coef(self._solver, start, columns))

    def compute_log_weights(
        self, models: Models, starts: np.ndarray | None = None, has_separated_starts: bool = False
    ) -> ByModel:
        """Fit and score `models`. `has_separated_starts` is whether any of `starts` comes from a separated fit."""
        columns = models[:, self.space.column_terms]
        fits = self.fit(columns, starts)
        if self._start.separated[0] if starts is None else has_separated_starts:
            fits = self._solver.recheck_separation(columns, fits)
        scores = self._solver.score_fits(self.criterion, columns, fits)
        self._indices |= {bytes(key): index for index, key in enumerate(np.packbits(models, axis=1), len(self._coef))}
        self._coef = np.concatenate([self._coef, compute_finite_coefficients(self._solver, columns, fits, self.centre)])
        self._is_separated = np.append(self._is_separated, fits.separated)
        has_full_rank = (self.fitter.get_fitted_columns(self.space, models) == columns).all(1)
        return np.where(has_full_rank, -scores / 2, -np.inf)

    def _get_indices(self, models: Models) -> list[int]:
        return [self._indices[bytes(key)] for key in np.packbits(models, axis=1)]

    def _get_standardised_coef(self, models: Models) -> np.ndarray:
        return self._coef[self._get_indices(models)]

    def is_separated(self, models: Models) -> np.ndarray:
        """Return whether each of `models` is separated. They must have been passed to `compute_log_weights`."""
        return self._is_separated[self._get_indices(models)]

    @property
    def has_separated_models(self) -> bool:
        """Whether any model passed to `compute_log_weights` is separated."""
        return bool(self._is_separated.any())

    def coefficients(self, models: Models) -> np.ndarray:
        """Return the estimates, in the original units, of `models` that were passed to `compute_log_weights`."""
        return self._get_standardised_coef(models) @ self._solver.to_data_units.T

    @compute_context()
    def compute_within_moments(self, models: Models, probabilities: ByModel) -> tuple[np.ndarray, np.ndarray]:
        indices = np.flatnonzero(probabilities > MIN_PROBABILITY)
        columns = models[indices][:, self.space.column_terms]
        coef = self._get_standardised_coef(models[indices])
        is_separated = self.is_separated(models[indices])
        fits = columns, coef, is_separated, probabilities[indices] < self._rare_probability

        def sum_covariances(batch: slice) -> np.ndarray:
            roots = compute_covariance_roots(self._solver, *tree_take(fits, batch))
            roots *= np.sqrt(probabilities[indices[batch], None, None])
            return np.tensordot(roots, roots, ((0, 2), (0, 2)))

        means = self.coefficients(models)
        return means, sum(self._solver.map(sum_covariances, len(indices)), np.zeros((means.shape[1],) * 2))

    @compute_context()
    def draw(self, rng: np.random.Generator, models: Models) -> Draws:
        unique_models, inverse = find_unique_models(models)
        columns = unique_models[:, self.space.column_terms]
        coef = self._get_standardised_coef(unique_models)
        draws = self.coefficients(unique_models)[inverse]
        order = np.argsort(inverse, kind="stable")
        by_model = np.split(order, np.cumsum(np.bincount(inverse))[:-1])
        is_rare = np.bincount(inverse) < self._rare_probability * len(inverse)
        fits = columns, coef, self.is_separated(unique_models), is_rare
        roots = self._solver.map(
            lambda batch: compute_covariance_roots(self._solver, *tree_take(fits, batch)), len(coef)
        )
        for draw_indices, root in zip(by_model, (root for batch_roots in roots for root in batch_roots), strict=True):
            # Zero columns depend on the batch, so they must not consume random numbers.
            root = root[:, root.any(0)]
            draws[draw_indices] += rng.standard_normal((len(draw_indices), root.shape[1])) @ root.T
        return Draws(draws, np.ones(len(draws)))
