"""The columns of a table of survey estimates: the estimate, its interval, sample size, CV and design effect."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxsel._analysis.samples.intervals import EstimateColumns, adjust_interval
from jaxsel._analysis.samples.sample_variance import SampleVariance
from jaxsel._inputs.samples.table_request import TableRequest, Variable
from jaxsel.survey.quantiles import DomainDistributions, compute_woodruff_interval
from jaxsel.survey.statistics import Estimand, Total, add_reference_sums, sum_by_domain
from jaxsel.survey.variance.degrees_of_freedom import is_within_one_unit
from jaxsel.survey.variance.intervals import compute_srs_variance, compute_t_quantile
from jaxsel.survey.variance.method import Precision

_RELATIVE_TOLERANCE = 1e-11


class EstimateOutcome(NamedTuple):
    """A table of estimates, with the inputs from which covariances and total rows are computed later.

    Attributes:
        table: The estimates: a block of consecutive rows, of equal length, for each variable.
        estimands: For each variable and quantile, the smooth statistic that has the same correlations.
        request: The specification.
        variance: The variance method.
        weights: The final weights.
    """

    table: pd.DataFrame
    estimands: list[Estimand]
    request: TableRequest
    variance: SampleVariance
    weights: np.ndarray


def _compute_columns(
    estimand: Estimand, precision: Precision, weights: np.ndarray, variance: SampleVariance, level: float
) -> EstimateColumns:
    design = variance.design
    estimate = estimand.estimates(weights)
    estimate = np.where(np.isfinite(estimate), estimate, np.nan)
    row_counts = sum_by_domain(estimand.domains, 1.0 * (design.weights > 0))
    # A calibrated total is the same in every sample, so its computed standard error is rounding error.
    se = np.sqrt(precision.variance)
    se = np.where(se <= _RELATIVE_TOLERANCE * np.abs(estimate), 0, se)
    if not isinstance(estimand.statistic, Total):
        se = np.where(is_within_one_unit(design, estimand) | np.isnan(estimate), np.nan, se)
    margin = compute_t_quantile(level, precision.df) * se
    srs_variance = compute_srs_variance(estimand, weights, variance.is_population_scale)
    return {
        "estimate": estimate,
        "se": se,
        "lower": estimate - margin,
        "upper": estimate + margin,
        "df": np.asarray(precision.df),
        "n": add_reference_sums(estimand, row_counts).astype(int),
        "deff": np.where(srs_variance > (_RELATIVE_TOLERANCE * estimate) ** 2, se**2 / srs_variance, np.nan),
    }


def _compute_smooth_columns(
    request: TableRequest, variance: SampleVariance, weights: np.ndarray
) -> tuple[list[EstimateColumns], list[Estimand]]:
    level = request.level
    estimands = [variable.estimand for variable in request.variables]

    def compute_variable_columns(variable: Variable, precision: Precision) -> EstimateColumns:
        estimand = variable.estimand
        columns = _compute_columns(estimand, precision, weights, variance, level)
        skewness = precision.skewness if variance.adjusts_for_skewness else None
        return columns | adjust_interval(columns, variable, skewness, weights, variance.design, level)

    return list(map(compute_variable_columns, request.variables, variance(estimands))), estimands


def _compute_quantile_columns(
    request: TableRequest, variance: SampleVariance, weights: np.ndarray
) -> tuple[list[EstimateColumns], list[Estimand]]:
    """Compute the columns of quantiles. A difference is linearized with the slope from Woodruff's interval."""
    level = request.level
    cases = []
    for variable in request.variables:
        distributions = DomainDistributions(variable.estimand.values[:, 0], weights, variable.estimand.domains)
        cases += [(distributions, distributions.compute_quantiles(share)) for share in request.quantiles]
    shares = [distributions.build_cdf_estimand(quantiles) for distributions, quantiles in cases]
    column_sets = []
    differences = []
    for (distributions, quantiles), share, precision in zip(cases, shares, variance(shares), strict=True):
        columns = _compute_columns(share, precision, weights, variance, level)
        t = compute_t_quantile(level, columns["df"])
        interval = compute_woodruff_interval(distributions, quantiles, columns["estimate"], columns["se"], t)
        column_sets.append(columns | {"estimate": quantiles, **interval._asdict()})
        if request.reference is not None:
            slopes = np.where(interval.se == 0, 0, interval.se / columns["se"])
            scaled_share = distributions.build_cdf_estimand(quantiles, slopes)
            differences.append(replace(scaled_share, reference=request.reference))
    if request.reference is None:
        return column_sets, shares
    for columns, difference, precision in zip(column_sets, differences, variance(differences), strict=True):
        estimate = columns["estimate"] - columns["estimate"][request.reference]
        is_unknown = np.isnan(add_reference_sums(difference, columns["se"]))
        columns |= _compute_columns(difference, precision, weights, variance, level)
        se = np.where(is_unknown, np.nan, columns["se"])
        margin = compute_t_quantile(level, columns["df"]) * se
        columns |= {"estimate": estimate, "se": se, "lower": estimate - margin, "upper": estimate + margin}
    return column_sets, differences


def list_rows(request: TableRequest, values: np.ndarray) -> np.ndarray:
    """Reorder a first axis of (variable, quantile, domain) as the table's rows, which omit any reference domain."""
    grid = values.reshape(len(request.variables), max(len(request.quantiles), 1), -1, *values.shape[1:]).swapaxes(1, 2)
    listed = grid if request.reference is None else np.delete(grid, request.reference, 1)
    return listed.reshape(-1, *values.shape[1:])


def compute_estimate_table(request: TableRequest, variance: SampleVariance, weights: np.ndarray) -> EstimateOutcome:
    """Compute every estimate in `request`."""
    compute_columns = _compute_quantile_columns if request.quantiles else _compute_smooth_columns
    column_sets, estimands = compute_columns(request, variance, weights)
    columns = {name: list_rows(request, np.ravel([item[name] for item in column_sets])) for name in column_sets[0]}
    if (columns["df"] % 1 == 0).all():
        columns["df"] = columns["df"].astype(int)
    cv = np.where(columns["estimate"] != 0, columns["se"] / np.abs(columns["estimate"]), np.nan)
    deff = columns.pop("deff")
    table = pd.DataFrame(columns | {"cv": cv, "deff": deff}, request.labels)
    return EstimateOutcome(table, estimands, request, variance, weights)
