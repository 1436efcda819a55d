"""The distribution of the largest |t| over all models and coefficients (Berk, Brown, Buja, Zhang and Zhao, 2013).

Its quantile is the multiplier of intervals that cover simultaneously, and hence after any selection.
"""

from dataclasses import dataclass
from math import lgamma, log
from typing import NamedTuple

import numpy as np

from jaxsel.regression.inference.roots import find_first_root
from jaxsel.regression.space import ModelSpace

_MAX_UNIFORM_TERM_COUNT = 30
_BY_SIZE_SHARE = 0.1
"""With more free terms than `_MAX_UNIFORM_TERM_COUNT`, this share of the error rate goes to a bound by model size."""
_MIN_TAIL = 1e-300


def compute_norm_tail(norms: np.ndarray, dimension: int | np.ndarray, df: float) -> np.ndarray:
    """Compute the probability that a standard t vector is longer than `norms`."""
    from scipy.special import chdtrc, fdtrc

    return chdtrc(dimension, norms**2) if np.isinf(df) else fdtrc(dimension, df, norms**2 / dimension)


def _compute_log_binomial(total: int, count: int) -> float:
    return lgamma(total + 1) - lgamma(count + 1) - lgamma(total - count + 1)


class MaxTBound(NamedTuple):
    """The lesser of Bonferroni's and Scheffé's upper bounds on the tail of the largest |t|.

    Attributes:
        log_count: The log of the divisor in Bonferroni's bound.
        df: The degrees of freedom of each t statistic.
        dimension: The dimension of the span of the contrasts. None if Scheffé's bound does not apply.
        scheffe_share: The share of the error rate that Scheffé's bound may use.
    """

    log_count: float
    df: float
    dimension: int | None = None
    scheffe_share: float = 1.0

    @classmethod
    def from_model_size(cls, free_count: int, size: int, contrast_count: int, df: float) -> "MaxTBound":
        """Divide the error rate among the sizes, then among the models with `size` of `free_count` terms.

        The bound holds even if each model has its own variance estimate.
        """
        return cls(_compute_log_binomial(free_count, size) + log((size + 1) * (size + 2) * contrast_count), df)

    @classmethod
    def from_space(
        cls, space: ModelSpace, size: int, contrast_count: int, df: float, dimension: int | None
    ) -> "MaxTBound":
        """Bound up to `contrast_count` statistics in each model of `space`, after a choice of `size` free terms."""
        free_count = int(space.free.sum())
        max_added_count = min(free_count, int(space.max_size - space.forced_size))
        log_counts = [_compute_log_binomial(free_count, count) for count in range(max_added_count + 1)]
        log_count = float(np.logaddexp.reduce(log_counts)) + log(contrast_count)
        if free_count <= _MAX_UNIFORM_TERM_COUNT:
            return cls(log_count, df, dimension)
        by_size = cls.from_model_size(free_count, size, contrast_count, df).log_count - log(_BY_SIZE_SHARE)
        return cls(min(log_count - log(1 - _BY_SIZE_SHARE), by_size), df, dimension, 1 - _BY_SIZE_SHARE)

    def compute_tail(self, multipliers: np.ndarray) -> np.ndarray:
        """Bound the probability that the largest |t| exceeds each of `multipliers`."""
        from scipy.special import stdtr

        marginal = 2 * stdtr(self.df, -multipliers)
        # Chernoff's bound replaces a tail that underflows.
        log_chernoff = -(multipliers**2) / 2 if np.isinf(self.df) else -self.df / 2 * np.log1p(multipliers**2 / self.df)
        log_marginal = np.where(marginal < _MIN_TAIL, log_chernoff, np.log(marginal.clip(min=_MIN_TAIL)))
        tails = np.exp((log_marginal + self.log_count).clip(max=0))
        if self.dimension is None:
            return tails
        return np.minimum(tails, compute_norm_tail(multipliers, self.dimension, self.df) / self.scheffe_share)

    def compute_multiplier(self, error_rate: float) -> float:
        """Compute the multiplier whose tail is `error_rate`."""
        return _invert_tail(self, error_rate)


@dataclass(frozen=True)
class SimulatedMaxT:
    """The largest |t| as the length of a standard t vector, times the largest cosine between it and a contrast.

    The two are independent, so only the cosine is simulated.

    Attributes:
        cosines: Equally probable values of the largest absolute cosine.
        dimension: The dimension of the vector.
        df: Its degrees of freedom.
    """

    cosines: np.ndarray
    dimension: int
    df: float

    def compute_tail(self, multipliers: np.ndarray) -> np.ndarray:
        """Estimate the probability that the largest |t| exceeds each of `multipliers`."""
        return compute_norm_tail(multipliers[..., None] / self.cosines, self.dimension, self.df).mean(-1)

    def compute_multiplier(self, error_rate: float) -> float:
        """Compute the multiplier whose tail is `error_rate`."""
        return _invert_tail(self, error_rate)


def _invert_tail(distribution: MaxTBound | SimulatedMaxT, error_rate: float) -> float:
    log_multiplier = find_first_root(
        lambda values: error_rate - distribution.compute_tail(np.exp(values)), -20.0, 60.0, 6, 16
    )
    return float(np.exp(log_multiplier[0]))
