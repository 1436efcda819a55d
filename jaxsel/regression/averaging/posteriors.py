"""The family-independent interface of a posterior over models, and its implementation for an explicit list."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxsel._core.errors import InputError
from jaxsel._runtime.arrays import Array, get_namespace
from jaxsel.regression.averaging.model_priors import LogPrior
from jaxsel.regression.posterior import Draws

Models = Bool[np.ndarray, "models terms"]
ByModel = Float[np.ndarray, " models"]

_NEGLIGIBLE_PROBABILITY = 1e-24
"""A model with a lower probability changes every average by less than the rounding error."""

_MODEL_BATCH_SIZE = 2**15


class CoefficientMoments(NamedTuple):
    """The mean and covariance of the coefficients, in the units of the data, with the intercept first."""

    mean: Float[np.ndarray, " coefficients"]
    covariance: Float[np.ndarray, "coefficients coefficients"]


class Marginals(NamedTuple):
    """The mean and variance of each coefficient, in the units of the data, with the intercept first."""

    mean: Float[np.ndarray, " coefficients"]
    variance: Float[np.ndarray, " coefficients"]


class ModelFits(ABC):
    """Fits models to one data set on the host. Coefficients are in the units of the data, and 0 if excluded."""

    @abstractmethod
    def compute_log_weights(self, models: Models) -> ByModel:
        """Return each model's log marginal likelihood, or `-score / 2`; -inf if the model cannot be fitted."""

    @abstractmethod
    def compute_within_moments(
        self, models: Models, probabilities: ByModel
    ) -> tuple[Float[np.ndarray, "models coefficients"], Float[np.ndarray, "coefficients coefficients"]]:
        """Return each model's mean coefficients, and the probability-weighted sum of their covariances."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, models: Models) -> Draws:
        """Draw the coefficients and sigma once for each row of `models`. Rows may repeat."""

    def compute_mixture_moments(self, models: Models, probabilities: ByModel) -> CoefficientMoments:
        """Return the mean and the total (within-model plus between-model) covariance of a mixture of models."""
        order = np.argsort(-probabilities)[: np.count_nonzero(probabilities > _NEGLIGIBLE_PROBABILITY)]
        # Centring on the mean of the most probable model avoids cancellation when the intercept is large.
        origin = self.compute_within_moments(models[order[:1]], np.ones(1))[0][0]
        shift = np.zeros(len(origin))
        second_moment = np.zeros((len(origin),) * 2)
        for batch_indices in np.array_split(order, -(-len(order) // _MODEL_BATCH_SIZE)):
            means, covariance = self.compute_within_moments(models[batch_indices], probabilities[batch_indices])
            weighted = (means - origin).T * probabilities[batch_indices]
            shift += weighted.sum(1)
            second_moment += covariance + weighted @ (means - origin)
        return CoefficientMoments(origin + shift, second_moment - np.outer(shift, shift))


def find_unique_models(models: Models) -> tuple[Bool[np.ndarray, "different terms"], np.ndarray]:
    """Return the unique rows of `models`, and the inverse indices."""
    packed = np.packbits(np.pad(models, ((0, 0), (0, 1))), axis=1)
    keys = packed.view(f"V{packed.shape[1]}")[:, 0]
    _, first_indices, inverse_indices = np.unique(keys, return_index=True, return_inverse=True)
    return models[first_indices], inverse_indices


def select_top_indices(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` largest values above -inf, in decreasing order of value."""
    indices = np.flatnonzero(values > -np.inf)
    if len(indices) > count:
        indices = indices[values[indices] >= np.partition(values[indices], -count)[-count]]
    return indices[np.argsort(-values[indices], kind="stable")[:count]]


def compute_logsumexp(log_values: Array) -> Array:
    """Compute `log(sum(exp(log_values)))` without overflow."""
    array_module = get_namespace(log_values)
    maximum = log_values.max()
    return maximum + array_module.log(array_module.exp(log_values - maximum).sum())


def check_finite_weight(log_weight: float) -> None:
    if not np.isfinite(log_weight):
        raise InputError("No model has a finite weight. Use more rows, fewer forced terms, or another criterion.")


class ModelPosterior(ABC):
    """The posterior distribution over a model space.

    Attributes:
        fits: Fits the individual models.
        inclusion: The posterior inclusion probability of each term.
        count: The number of models evaluated; for a sample, the number of unique models visited.
        log_evidence: The log of the prior mean of the model weights. None for a sampled posterior.
        devices: The number of devices used.
    """

    fits: ModelFits
    inclusion: Float[np.ndarray, " terms"]
    count: int
    log_evidence: float | None
    devices = 1

    @abstractmethod
    def compute_moments(self) -> CoefficientMoments:
        """Return the model-averaged mean and covariance of the coefficients."""

    @cached_property
    def moments(self) -> CoefficientMoments:
        """The cached result of `compute_moments`."""
        return self.compute_moments()

    def compute_marginals(self) -> Marginals:
        """Return the model-averaged mean and variance of each coefficient."""
        return Marginals(self.moments.mean, self.moments.covariance.diagonal().clip(min=0))

    @abstractmethod
    def find_top_models(self, count: int) -> tuple[Models, ByModel]:
        """Return the `count` most probable models in decreasing order, and their probabilities."""

    @abstractmethod
    def draw_models(self, rng: np.random.Generator, count: int) -> Models:
        """Sample `count` models from the posterior."""

    def draw(self, seed: int, count: int) -> Draws:
        """Sample `count` models, then the coefficients and sigma conditional on each."""
        rng = np.random.default_rng(seed)
        return self.fits.draw(rng, self.draw_models(rng, count))


class ListedPosterior(ModelPosterior):
    """The exact posterior over an explicit list of all models, each fitted individually."""

    def __init__(self, fits: ModelFits, prior: LogPrior, models: Models) -> None:
        log_prior = prior.compute_log_prob(models)
        self._log_posterior = log_prior + fits.compute_log_weights(models)
        check_finite_weight(self._log_posterior.max())
        log_total = compute_logsumexp(self._log_posterior)
        self._models = models
        self._probabilities = np.exp(self._log_posterior - log_total)
        self.fits = fits
        self.inclusion = np.einsum("m,mt->t", self._probabilities, models)
        self.count = int(np.isfinite(self._log_posterior).sum())
        self.log_evidence = float(log_total - compute_logsumexp(log_prior))

    def compute_moments(self) -> CoefficientMoments:
        return self.fits.compute_mixture_moments(self._models, self._probabilities)

    def find_top_models(self, count: int) -> tuple[Models, ByModel]:
        top_indices = select_top_indices(self._log_posterior, count)
        return self._models[top_indices], self._probabilities[top_indices]

    def draw_models(self, rng: np.random.Generator, count: int) -> Models:
        return self._models[rng.choice(len(self._models), count, p=self._probabilities)]
