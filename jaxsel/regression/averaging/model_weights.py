"""The weight (marginal likelihood) of a least-squares model, as a function of its size and `1 - R^2`.

Under Zellner's prior, `slopes ~ N(0, g sigma^2 (X'X)^-1)`, a model with k columns and `r = 1 - R^2` has

    Bayes factor against the null model = (1 + g)^((m - k) / 2) / (1 + g r)^(m / 2)

where m is the number of rows, minus one if there is an intercept. The least-squares slopes are shrunk by the fraction
`t = 1 / (1 + g)`, and `sigma^2 = TSS (r + t R^2) / chi2(m)`. The hyper-g priors integrate over g (Liang, Paulo, Molina,
Clyde and Berger, 2008). A criterion gives the weight `exp(-score / 2)` and no shrinkage.
"""

import math
from abc import abstractmethod
from typing import NamedTuple

import equinox as eqx
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from jaxsel._runtime.array_ops import prevent_fusion
from jaxsel._runtime.arrays import Array, Parameter, is_using_numpy, to_parameter_array, xp
from jaxsel._runtime.control_flow import map_sequentially
from jaxsel._runtime.modules import Module
from jaxsel.regression.criteria import Criterion, Fit
from jaxsel.regression.linear.factor import Factor
from jaxsel.regression.priors import GPrior

Sizes = Int[Array, "*#models"]
ByModel = Float[Array, "*#models"]
ByNode = Float[Array, "... nodes"]

KNOT_COUNT = 384
"""The number of interpolation knots per model size."""

_QUADRATURE_NODE_COUNT = 112
_GRID_STEP = 3
_LOG_RANGE = 18
"""A value of g is excluded from the quadrature if its log weight is this far below the maximum."""


class ModelWeights(NamedTuple):
    """A model's log weight, and the posterior mean and mean square of its shrinkage fraction t."""

    log_weight: Array
    shrinkage: Array
    shrinkage_squared: Array


class WeightFunction(Module):
    """Computes model weights. Methods broadcast over `size` (the column count) and `residual` (`1 - R^2`)."""

    @abstractmethod
    def by_node(self, factor: Factor, size: Sizes, residual: ByModel) -> tuple[ByNode, ByNode]:
        """Return the log weight and the shrinkage at each quadrature node g. A model's weight is their sum."""

    def __call__(self, factor: Factor, size: Sizes, residual: ByModel) -> ModelWeights:
        log_weights, shrinkage = self.by_node(factor, size, residual)
        if log_weights.shape[-1] == 1:
            return ModelWeights(log_weights[..., 0], shrinkage[..., 0], shrinkage[..., 0] ** 2)
        max_log_weight = log_weights.max(-1)
        if not is_using_numpy():
            # The shift cancels, and its derivative is NaN if XLA rounds a recomputed maximum differently.
            max_log_weight = lax.stop_gradient(max_log_weight)
        weights = xp.exp(log_weights - max_log_weight[..., None])
        total = weights.sum(-1)
        shrunk = weights * shrinkage
        return ModelWeights(
            max_log_weight + xp.log(total), shrunk.sum(-1) / total, (shrunk * shrinkage).sum(-1) / total
        )

    def compute_log_weights(self, factor: Factor, size: Sizes, residual: ByModel) -> ByModel:
        """Return only the log weight of each model. An override may be faster than a call of the module."""
        return self(factor, size, residual).log_weight

    def df(self, factor: Factor, size: Sizes) -> Array:
        """Return the degrees of freedom of the posterior of sigma^2."""
        return factor.rows - factor.intercept

    def variances(self, factor: Factor, size: Sizes, residual: ByModel, weighed: ModelWeights) -> tuple[Array, Array]:
        """Return the posterior means of `sigma^2 / TSS` and of `(1 - t) sigma^2 / TSS`.

        The second value scales `(X'X)^-1` to the covariance of the slopes.
        """
        _, mean, square = weighed
        divisor = self.df(factor, size) - 2
        errors = residual + (1 - residual) * mean
        return errors / divisor, (errors - residual * mean - (1 - residual) * square) / divisor

    def for_many_models(self, factor: Factor, least_residual: Array, largest_size: int) -> "WeightFunction":
        """Return an equivalent weight function with the lowest cost per model."""
        return self


def _compute_log_bayes_factor(factor: Factor, size: Array, residual: Array, g: Array) -> Array:
    df = factor.rows - factor.intercept
    return ((df - size.astype(residual.dtype)) * xp.log1p(g) - df * xp.log(1 + g * residual)) / 2


class _FixedGWeights(WeightFunction):
    g: Parameter

    def by_node(self, factor: Factor, size: Sizes, residual: ByModel) -> tuple[ByNode, ByNode]:
        g = xp.asarray(self.g, residual.dtype).reshape(1)
        return _compute_log_bayes_factor(factor, size[..., None], residual[..., None], g), 1 / (1 + g)


class GMixture(WeightFunction):
    """Zellner's prior with a hyperprior on g. Subclass it and implement `log_density` to define that hyperprior."""

    @abstractmethod
    def log_density(self, g: Array, rows: Array) -> Array:
        """Evaluate the log prior density of g, using `jax.numpy`.

        Args:
            g: An array of positive values, of any shape.
            rows: The number of rows.

        Returns:
            The log density at each value. The density must be smooth and integrate to 1.
        """

    def by_node(self, factor: Factor, size: Sizes, residual: ByModel) -> tuple[ByNode, ByNode]:
        """Apply the trapezoid rule in log g, over the range where a coarse grid finds non-negligible weight."""
        size = size[..., None]
        residual = residual[..., None]

        def compute_log_integrand(log_g: Array, g: Array) -> Array:
            log_density = xp.asarray(self.log_density(g, factor.rows), g.dtype)
            return _compute_log_bayes_factor(factor, size, residual, g) + log_density + log_g

        # The upper end of the grid avoids overflow, which limits the range in float32.
        grid = np.arange(-30, min(110, np.log(np.finfo(residual.dtype).max) - 8), _GRID_STEP, dtype=residual.dtype)
        coarse = compute_log_integrand(grid, np.exp(grid))
        is_significant = coarse >= coarse.max(-1, keepdims=True) - _LOG_RANGE
        lowest = xp.where(is_significant, grid, grid[-1]).min(-1, keepdims=True) - _GRID_STEP
        highest = xp.where(is_significant, grid, grid[0]).max(-1, keepdims=True) + _GRID_STEP
        step = (highest - lowest) / (_QUADRATURE_NODE_COUNT - 1)
        log_g = lowest + step * np.arange(_QUADRATURE_NODE_COUNT, dtype=residual.dtype)
        g = xp.exp(log_g)
        # The null model's Bayes factor is exactly 1. Quadrature could miss the tail of the prior.
        return xp.where(
            size == 0, -math.log(_QUADRATURE_NODE_COUNT), compute_log_integrand(log_g, g) + xp.log(step)
        ), 1 / (1 + g)

    def for_many_models(self, factor: Factor, least_residual: Array, largest_size: int) -> WeightFunction:
        return _InterpolatedWeights.from_exact(self, factor, least_residual, largest_size)


class HyperG(GMixture):
    """Zellner's prior with a hyperprior on g whose density is proportional to `(1 + g / scale)^(-a / 2)`.

    Args:
        a: The shape parameter, greater than 2. Larger values shrink the slopes more.
        scale: 1 gives the hyper-g prior. The number of rows gives hyper-g/n, which is also consistent under the null
            model.
    """

    a: Parameter = eqx.field(converter=to_parameter_array, default=3.0)
    scale: Parameter = eqx.field(converter=to_parameter_array, default=1.0)

    def log_density(self, g: Array, rows: Array) -> Array:
        a, scale = (xp.asarray(value, g.dtype) for value in (self.a, self.scale))
        return xp.log((a - 2) / (2 * scale)) - a / 2 * xp.log(1 + g / scale)


class _InterpolatedWeights(WeightFunction):
    """Cubic interpolation of `exact` in `log(1 + m R^2 / (1 - R^2))`, in which it is smooth for every m."""

    exact: WeightFunction
    step: Float[Array, ""]
    table: ModelWeights
    """Indexed by size and knot, flattened. The log weights omit the steep term `-m / 2 log(1 - R^2)`."""

    @classmethod
    def from_exact(
        cls, exact: WeightFunction, factor: Factor, least_residual: Array, largest_size: int
    ) -> "_InterpolatedWeights":
        df = factor.rows - factor.intercept
        step = (xp.log1p(df * (1 / least_residual - 1)) + 0.1) / (KNOT_COUNT - 1)
        residual = 1 / (1 + xp.expm1(step * xp.arange(KNOT_COUNT, dtype=step.dtype)) / df)

        def tabulate_size(size: Array) -> ModelWeights:
            weights = exact(factor, size, residual)
            return weights._replace(log_weight=weights.log_weight + df / 2 * xp.log(residual))

        return cls(
            exact,
            step,
            ModelWeights(*(part.ravel() for part in map_sequentially(tabulate_size, np.arange(largest_size + 1)))),
        )

    def by_node(self, factor: Factor, size: Sizes, residual: ByModel) -> tuple[ByNode, ByNode]:
        return self.exact.by_node(factor, size, residual)

    def for_many_models(self, factor: Factor, least_residual: Array, largest_size: int) -> WeightFunction:
        return self.exact.for_many_models(factor, least_residual, largest_size)

    def _compute_logs(self, factor: Factor, residual: ByModel) -> tuple[ByModel, ByModel]:
        """Return the position among the knots, and the term of the log weight that the table omits."""
        df = factor.rows - factor.intercept
        return xp.log(1 + df * xp.maximum(1 / residual - 1, 0)) / self.step, -df / 2 * xp.log(residual)

    def _interpolate_table(self, values: Array, size: Sizes, position: ByModel) -> ByModel:
        first = xp.clip(position.astype(xp.int32) - 1, 0, KNOT_COUNT - 4)
        indices = xp.minimum(size * KNOT_COUNT + first, len(values) - 4)
        a, b, c, d = (position - first.astype(position.dtype) - knot for knot in range(4))
        lagrange = -b * c * d / 6, a * c * d / 2, -a * b * d / 2, a * b * c / 6
        return sum(values[indices + knot] * lagrange[knot] for knot in range(4))

    def __call__(self, factor: Factor, size: Sizes, residual: ByModel) -> ModelWeights:
        position, steep_term = self._compute_logs(factor, residual)
        smooth_log_weight, *shrinkage = (self._interpolate_table(part, size, position) for part in self.table)
        return ModelWeights(smooth_log_weight + steep_term, *shrinkage)

    def compute_log_weights(self, factor: Factor, size: Sizes, residual: ByModel) -> ByModel:
        # XLA does not vectorize the logarithms if it fuses them with the table lookups.
        position, steep_term = map(prevent_fusion, self._compute_logs(factor, residual))
        return self._interpolate_table(self.table.log_weight, size, position) + steep_term


class _CriterionWeights(WeightFunction):
    """Weights from a criterion. The prior within a model is flat, so inference matches least squares."""

    criterion: Criterion

    def by_node(self, factor: Factor, size: Sizes, residual: ByModel) -> tuple[ByNode, ByNode]:
        total_squares = factor.scale[-1] ** 2
        null_variance = total_squares / (factor.rows - factor.intercept)
        rank = (size + factor.intercept).astype(residual.dtype)
        zero_slopes = xp.zeros(factor.columns, residual.dtype)
        fits = Fit(
            factor.rows, residual * total_squares, rank, zero_slopes, zero_slopes, null_variance, factor.full_variance
        )
        return -self.criterion.scores(fits)[..., None] / 2, xp.zeros(1, residual.dtype)

    def df(self, factor: Factor, size: Sizes) -> Array:
        return factor.rows - factor.intercept - size.astype(factor.rows.dtype)

    def variances(self, factor: Factor, size: Sizes, residual: ByModel, weighed: ModelWeights) -> tuple[Array, Array]:
        variance = residual / xp.maximum(self.df(factor, size), 1)
        return variance, variance


def create_weight_function(prior: GPrior | GMixture | Criterion) -> WeightFunction:
    """Create the weight function for a prior on the slopes or for a criterion."""
    if isinstance(prior, GPrior):
        return _FixedGWeights(prior.g)
    return _CriterionWeights(prior) if isinstance(prior, Criterion) else prior
