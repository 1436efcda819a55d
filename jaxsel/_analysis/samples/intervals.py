"""Replacements for the t interval of a survey estimate: for proportions, counts, skewness and all-zero domains."""

import numpy as np

from jaxsel._inputs.samples.table_request import Variable
from jaxsel.survey.designs.sample import Sample, is_certain
from jaxsel.survey.statistics import Estimand, Mean, Ratio, Total, sum_by_domain
from jaxsel.survey.variance.degrees_of_freedom import compute_design_df
from jaxsel.survey.variance.intervals import compute_proportion_interval, compute_skewed_quantiles

type EstimateColumns = dict[str, np.ndarray]
type _Limits = tuple[np.ndarray, np.ndarray]


def _compute_share_limits(
    columns: EstimateColumns, shares: np.ndarray, estimand: Estimand, weights: np.ndarray, design: Sample, level: float
) -> _Limits:
    domains = estimand.domains
    kish_sizes = sum_by_domain(domains, weights) ** 2 / sum_by_domain(domains, weights**2)
    kish_sizes = np.where(sum_by_domain(domains, 1.0 * ~is_certain(design)) == 0, np.inf, kish_sizes)
    return compute_proportion_interval(shares, columns["se"], columns["df"], columns["n"], kish_sizes, level)


def _compute_skewed_limits(
    columns: EstimateColumns, skewness: np.ndarray, estimand: Estimand, design: Sample, level: float
) -> _Limits:
    """Use at least the design's `df`: crossfit lowers it for the same dominant units that cause the skewness."""
    df = np.maximum(compute_design_df(design, estimand), columns["df"])
    below, above = compute_skewed_quantiles(level, df, skewness)
    return (
        np.minimum(columns["lower"], columns["estimate"] - below * columns["se"]),
        np.maximum(columns["upper"], columns["estimate"] + above * columns["se"]),
    )


def _compute_zero_domain_limits(
    columns: EstimateColumns, estimand: Estimand, weights: np.ndarray, design: Sample, level: float
) -> _Limits:
    """For an all-zero domain, multiply the upper limit of its nonzero proportion by the sample's nonzero mean."""
    domains = estimand.domains
    values = estimand.values[:, 0]
    scale = _compute_share_limits(columns, np.zeros(domains.count), estimand, weights, design, level)[1]
    scale = scale * sum_by_domain(domains, weights)
    if not isinstance(estimand.statistic, Total):
        scale /= sum_by_domain(domains, weights * estimand.statistic.denominator(estimand.values))
    if not values.any():
        return np.zeros_like(scale), scale if type(estimand.statistic) is not Ratio else scale * np.nan
    signed_weights = (values < 0) * design.weights, (values > 0) * design.weights
    first, second = (scale * (side @ values / side.sum() if side.any() else 0) for side in signed_weights)
    return np.minimum(first, second), np.maximum(first, second)


def adjust_interval(
    columns: EstimateColumns,
    variable: Variable,
    skewness: np.ndarray | None,
    weights: np.ndarray,
    design: Sample,
    level: float,
) -> EstimateColumns:
    """Compute the final `lower` and `upper`. Without `skewness`, only those of proportions and counts change."""
    estimand = variable.estimand
    estimate, lower, upper = columns["estimate"], columns["lower"], columns["upper"]
    if skewness is not None:
        lower, upper = _compute_skewed_limits(columns, skewness, estimand, design, level)
    is_builtin_statistic = estimand.reference is None and type(estimand.statistic) in (Total, Mean, Ratio)
    if not is_builtin_statistic or not (variable.is_indicator or skewness is not None):
        return {"lower": lower, "upper": upper}
    nonzero_counts = sum_by_domain(estimand.domains, 1.0 * ((estimand.values[:, 0] != 0) & (weights != 0)))
    if variable.is_indicator and type(estimand.statistic) is Mean:
        shares = np.where(nonzero_counts == columns["n"], 1, estimate)
        lower, upper = np.where(
            np.isnan(estimate), np.nan, _compute_share_limits(columns, shares, estimand, weights, design, level)
        )
    elif (is_all_zero := (nonzero_counts == 0) & (columns["n"] > 0) & (estimate == 0)).any():
        zero_domain_limits = _compute_zero_domain_limits(columns, estimand, weights, design, level)
        lower, upper = np.where(is_all_zero, zero_domain_limits, (lower, upper))
    if (estimand.values >= 0).all():
        # Negative weights can make the estimate itself negative.
        lower, upper = np.maximum(lower, 0), np.maximum(upper, 0)
    return {"lower": lower, "upper": upper}
