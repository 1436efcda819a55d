"""Response families of generalised linear models.

A row with response y and linear predictor eta adds `weight * d(y, eta)` to the deviance. The unit deviance d is twice
the log-likelihood ratio of the saturated model to the fit. With a canonical link and cumulant function b,

    d(y, eta) = 2 (b(eta) - y eta + b*(y)),    b*(mean) = max over eta of (mean eta - b(eta)).

Source: McCullagh and Nelder (1989), Generalized Linear Models.
"""

from abc import abstractmethod
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Float

from jaxsel._runtime.arrays import Array, xp
from jaxsel._runtime.modules import Module

Responses = Float[Array, "... rows"]
RowValues = Float[Array, "*models rows"]

_MIN_LOG_ODDS = -60.0
"""Keeps `exp(-eta)` finite in float32. The probability at this value, 1e-26, is negligible."""


class Family(Module):
    """The base class of response families. Implement `mean`, `link` and `unit_deviance` with `jax.numpy`.

    Every method is elementwise. The unit deviance must be convex in the linear predictor, so that a converged fit is a
    global minimum. It includes any dispersion, which is treated as known.

    Attributes:
        ratio_name: The label of `exp(coefficient)`, or None if that value has no interpretation.
        support: The minimum and maximum of the response.
    """

    ratio_name: ClassVar[str | None] = None
    support: ClassVar[tuple[float, float]] = (-np.inf, np.inf)

    @abstractmethod
    def mean(self, eta: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Apply the inverse link function.

        Args:
            eta: Linear predictors.

        Returns:
            The expected responses.
        """

    @abstractmethod
    def link(self, mean: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Apply the link function, which is the inverse of `mean`.

        Args:
            mean: Expected responses.

        Returns:
            The linear predictors.
        """

    @abstractmethod
    def unit_deviance(self, y: Responses, eta: RowValues) -> RowValues:
        """Compute the unit deviance of each row.

        Args:
            y: The responses.
            eta: The linear predictors of one model or a batch.

        Returns:
            Twice the difference between each row's saturated log-likelihood and its log-likelihood at `eta`.
        """

    def derivatives(self, y: Responses, eta: RowValues) -> tuple[RowValues, RowValues]:
        """Differentiate the log-likelihood with respect to `eta`. The default uses automatic differentiation.

        Args:
            y: The responses.
            eta: The linear predictors of one model or a batch.

        Returns:
            Each row's score and curvature (minus the second derivative). With a canonical link these are `y - mean` and
                the variance.
        """
        score = jax.grad(lambda point: -self.unit_deviance(y, point).sum() / 2)
        scores, slopes = jax.jvp(score, (eta,), (xp.ones_like(eta),))
        return scores, -slopes

    def dual_deviance(self, y: Responses, score: RowValues) -> RowValues:
        """Compute the dual of the unit deviance. This optional method lets a search prune unfitted models.

        Args:
            y: The responses.
            score: The dual variable of each row: minus half the slope of a linear lower bound on the unit deviance.

        Returns:
            The minimum over eta of `unit_deviance(y, eta) + 2 * score * eta`, or NaN or minus infinity where it is
                unbounded. The default is minus infinity.
        """
        return xp.full_like(score, -np.inf)

    @property
    def has_dual(self) -> bool:
        """Whether the family overrides `dual_deviance`."""
        return type(self).dual_deviance is not Family.dual_deviance


def _compute_x_log_x(x: Array) -> Array:
    """Compute `x log x`, which is 0 at `x = 0` and NaN for `x < 0`."""
    return x * xp.log(x + (x == 0))


def _compute_negative_entropy(probability: Array) -> Array:
    return _compute_x_log_x(probability) + _compute_x_log_x(1 - probability)


class Gaussian(Family):
    """The Gaussian family with the identity link. The deviance is the residual sum of squares."""

    def mean(self, eta: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return eta

    def link(self, mean: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return mean

    def unit_deviance(self, y: Responses, eta: RowValues) -> RowValues:
        return (y - eta) ** 2

    def derivatives(self, y: Responses, eta: RowValues) -> tuple[RowValues, RowValues]:
        return y - eta, xp.ones_like(eta)

    def dual_deviance(self, y: Responses, score: RowValues) -> RowValues:
        return score * (2 * y - score)


def _expand_binomial_rows(y: Responses, eta: RowValues, with_deviance: bool = True) -> tuple[Any, RowValues, RowValues]:
    """Compute the unit deviance, the score and the curvature from one exponential. NumPy reuses the temporaries."""
    deviance = xp.maximum(eta, _MIN_LOG_ODDS)
    curvature = xp.exp(-deviance)
    mean = 1 / (1 + curvature)
    curvature *= mean
    curvature *= mean
    if with_deviance:
        # `log1p` takes twice as long as `log`, and only the absolute error matters.
        deviance -= xp.log(mean)
        deviance = 2 * (deviance - y * eta + _compute_negative_entropy(y))
    return deviance, y - mean, curvature


class Binomial(Family):
    """Logistic regression. The response is 0 or 1, or a proportion with the number of trials as its weight."""

    ratio_name: ClassVar[str | None] = "odds_ratio"
    support: ClassVar[tuple[float, float]] = (0.0, 1.0)

    def mean(self, eta: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return 1 / (1 + xp.exp(-xp.maximum(eta, _MIN_LOG_ODDS)))

    def link(self, mean: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return xp.log(mean) - xp.log1p(-mean)

    def unit_deviance(self, y: Responses, eta: RowValues) -> RowValues:
        return _expand_binomial_rows(y, eta)[0]

    def derivatives(self, y: Responses, eta: RowValues) -> tuple[RowValues, RowValues]:
        return _expand_binomial_rows(y, eta, with_deviance=False)[1:]

    def dual_deviance(self, y: Responses, score: RowValues) -> RowValues:
        return 2 * (_compute_negative_entropy(y) - _compute_negative_entropy(y - score))


class Poisson(Family):
    """The Poisson family with the log link, for counts."""

    ratio_name: ClassVar[str | None] = "rate_ratio"
    support: ClassVar[tuple[float, float]] = (0.0, np.inf)

    def mean(self, eta: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return xp.exp(eta)

    def link(self, mean: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return xp.log(mean)

    def unit_deviance(self, y: Responses, eta: RowValues) -> RowValues:
        return 2 * (xp.exp(eta) - y * eta + (_compute_x_log_x(y) - y))

    def derivatives(self, y: Responses, eta: RowValues) -> tuple[RowValues, RowValues]:
        mean = xp.exp(eta)
        return y - mean, mean

    def dual_deviance(self, y: Responses, score: RowValues) -> RowValues:
        return 2 * (_compute_x_log_x(y) - _compute_x_log_x(y - score) - score)


def expand_rows(family: Family, y: Responses, eta: RowValues) -> tuple[RowValues, RowValues, RowValues]:
    """Compute `family.unit_deviance` and both of `family.derivatives`."""
    if type(family) is Binomial:
        return _expand_binomial_rows(y, eta)
    return family.unit_deviance(y, eta), *family.derivatives(y, eta)


FAMILIES: dict[str, Family] = {"gaussian": Gaussian(), "binomial": Binomial(), "poisson": Poisson()}
