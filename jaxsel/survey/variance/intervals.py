"""Confidence intervals, and the design effect.

A proportion's interval is Korn and Graubard's (1998): Clopper and Pearson's, at the size that a simple random sample
would need for the same standard error, reduced for the design's degrees of freedom.

A sample from a skewed population tends to underestimate a total and its variance together, so the t interval misses
mostly on the side of the skew. On that side the quantile t is replaced by `expm1(g t) / g`, where g is 1.5 times the
absolute skewness of the estimate. The constant is empirical; docs/standard-errors.md reports the coverage.
"""

from typing import Any

import numpy as np

from jaxsel.survey.statistics import Estimand, add_reference_sums, broadcast_domain_values, sum_by_domain

_SKEWNESS_MULTIPLIER = 1.5
_MIN_DF_IN_EXPONENT = 30
"""The quantile in the exponent has at least these degrees of freedom. With 1, `exp(g t)` could reach 10^8."""


def compute_t_quantile(level: float, df: Any) -> Any:
    """Compute the half-width of an interval in standard errors. `df` is raised to 1, since a census has 0."""
    from scipy.special import stdtrit

    return stdtrit(np.maximum(df, 1), (1 + level) / 2)


def compute_skewed_quantiles(level: float, df: Any, skewness: Any) -> tuple[np.ndarray, np.ndarray]:
    """Compute the distances from an estimate to its lower and upper limits, in standard errors."""
    from scipy.special import exprel

    exponent = _SKEWNESS_MULTIPLIER * skewness * compute_t_quantile(level, np.maximum(df, _MIN_DF_IN_EXPONENT))
    t = compute_t_quantile(level, df)
    return t * exprel(np.fmax(-exponent, 0)), t * exprel(np.fmax(exponent, 0))


def compute_proportion_interval(
    share: np.ndarray, se: np.ndarray, df: np.ndarray, row_counts: np.ndarray, kish_sizes: np.ndarray, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the limits of each proportion. `kish_sizes` is the effective size if it is 0 or 1, or `se` is NaN."""
    from scipy.special import betaincinv

    share = np.clip(share, 0, 1)
    is_degenerate = (share == 0) | (share == 1) | np.isnan(se)
    effective_size = np.where(is_degenerate, kish_sizes, share * (1 - share) / se**2)
    effective_size *= np.minimum(compute_t_quantile(level, row_counts - 1) / compute_t_quantile(level, df), 1) ** 2
    cases = effective_size * share
    lower = np.where(share > 0, betaincinv(cases, effective_size - cases + 1, (1 - level) / 2), 0)
    upper = np.where(share < 1, betaincinv(cases + 1, effective_size - cases, (1 + level) / 2), 1)
    is_known = np.isinf(effective_size)
    return np.where(is_known, share, lower), np.where(is_known, share, upper)


def compute_srs_variance(estimand: Estimand, weights: np.ndarray, has_fpc: bool) -> np.ndarray:
    """Compute each domain's variance under simple random sampling of its size; without replacement if `has_fpc`."""
    domains = estimand.domains
    values = estimand.influence(weights)
    row_counts = sum_by_domain(domains, 1.0 * (weights != 0))
    size = sum_by_domain(domains, weights)
    deviations = values - broadcast_domain_values(domains, sum_by_domain(domains, weights * values) / size)
    correction = 1 - row_counts / size if has_fpc else 1
    return add_reference_sums(
        estimand, size * sum_by_domain(domains, weights * deviations**2) / (row_counts - 1) * correction
    )
