"""The linearized variance of a calibrated estimate, as in R's survey (Deville and Sarndal, 1992).

The influence values z are regressed on the calibration's columns, and the design's formula is applied to the
residuals times the calibrated weights w. Over one sampling unit they sum to

    sum w z - q' X'Dz,    where q = (X'DX + C)^-1 sum w x

so that no residual need be formed, and each further domain costs little.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel._core.progress import track_progress
from jaxsel._runtime.arrays import Array, dot, matmul, segment_sum, xp
from jaxsel._runtime.control_flow import cond, map_sequentially
from jaxsel._runtime.segments import compute_weighted_sums
from jaxsel._runtime.trees import tree_concatenate
from jaxsel.survey.calibration import RowVector
from jaxsel.survey.designs.adjusted import AdjustedStage
from jaxsel.survey.designs.sample import Lonely, Sample, broadcast_to_rows, compute_signed_terms, sum_by_psu
from jaxsel.survey.statistics import DomainVector, Estimand, broadcast_domain_values, sum_by_domain
from jaxsel.survey.variance.degrees_of_freedom import count_distinct
from jaxsel.survey.variance.method import Precision, VarianceMethod
from jaxsel.survey.variance.skewness import PowerSums, compute_skewness, sum_powers
from jaxsel.survey.weighting import Weighting

_BLOCK_ELEMENT_COUNT = 2**20


class Influence(NamedTuple):
    """An estimand's influence values z, and `X'Dz` within each domain."""

    estimand: Estimand
    values: RowVector
    cross: Float[Array, "domains width"]


class ResidualOperator(NamedTuple):
    """The w of each row and the q of each sampling unit, at one stage of the design."""

    stage: Sample
    weights: RowVector
    loadings: Float[Array, "psus width"]


def compute_influence(weighting: Weighting, estimand: Estimand, values: RowVector | None = None) -> Influence:
    """Linearize `estimand`, unless `values` provides its influence values."""
    values = estimand.influence(weighting.weights) if values is None else values
    domains, table = estimand.domains, weighting.rows.table
    cross = compute_weighted_sums(table, weighting.regression_weights * values, domains.of_row, domains.count)
    return Influence(estimand, values, cross)


def compute_domain_residuals(weighting: Weighting, estimand: Estimand) -> RowVector:
    """Compute each row's residual from the regression of its own domain's influence values on the calibration."""
    if not weighting.has_margins:
        return estimand.influence(weighting.weights)
    _, values, cross = compute_influence(weighting, estimand)
    coefficients = broadcast_domain_values(estimand.domains, matmul(cross, weighting.inverses[0]))
    return values - dot(weighting.rows.table, coefficients)


def is_calibrated_total(weighting: Weighting, influence: Influence) -> Array:
    """Whether each estimate is a calibration total. Its error is 0, even if a fold's model excludes its term."""
    estimand, values, cross = influence
    weights = weighting.regression_weights
    domains = estimand.domains
    coefficients = matmul(cross, weighting.inverses[0])
    squares = sum_by_domain(domains, weights * values**2)
    tolerance = np.finfo(values.dtype).eps ** (2 / 3)
    is_nearly_fitted = squares - dot(cross, coefficients) <= tolerance * squares

    def is_fitted(domain: Array) -> Array:
        inside = values if domains.of_row is None else values * (domains.of_row == domain)
        residuals = inside - matmul(weighting.rows.table, coefficients[domain])
        return (weights * residuals**2).sum() <= tolerance**2 * squares[domain]

    def check_domain(domain: Array) -> Array:
        return cond(is_nearly_fitted[domain], lambda: is_fitted(domain), lambda: is_nearly_fitted[domain])

    is_matched = map_sequentially(check_domain, xp.arange(domains.count))
    return is_matched if estimand.reference is None else is_matched & is_matched[estimand.reference]


def build_residual_operator(weighting: Weighting, stage: Sample, table: Array) -> ResidualOperator:
    """Build the operator for the residuals from the full sample's coefficients, applied to the columns of `table`."""
    totals = stage.compute_linearized_totals(table, weighting.weights)
    return ResidualOperator(stage, weighting.weights, matmul(totals, weighting.inverses[0]))


def _iterate_residual_totals(operator: ResidualOperator, influence: Influence) -> Iterator[Array]:
    """Yield each sampling unit's weighted residual totals, in blocks of domains to bound memory."""
    stage, weights, loadings = operator
    estimand, values, cross = influence
    domain = estimand.domains.of_row
    weighted = weights * values

    def compute_block_totals(start: int, width: int) -> Array:
        if isinstance(stage, AdjustedStage):
            is_member = True if domain is None else domain[:, None] == start + xp.arange(width)
            sums = stage.compute_linearized_totals(xp.where(is_member, values[:, None], 0), weights)
        elif domain is None:
            sums = sum_by_psu(stage, weighted)[:, None]
        else:
            is_inside = (domain >= start) & (domain < start + width)
            pair_codes = xp.where(is_inside, stage.psu_of_row * width + domain - start, len(loadings) * width)
            sums = segment_sum(weighted, pair_codes, len(loadings) * width).reshape(-1, width)
        return sums - matmul(loadings, cross[start : start + width].T)

    reference = None if estimand.reference is None else compute_block_totals(estimand.reference, 1)
    height = len(stage.sampled_psu if isinstance(stage, AdjustedStage) else loadings)
    width = max(_BLOCK_ELEMENT_COUNT // height, 1)
    with track_progress("Estimating domains" if len(cross) > width else None, len(cross)) as set_progress:
        for start in range(0, len(cross), width):
            set_progress(start)
            totals = compute_block_totals(start, min(width, len(cross) - start))
            yield totals if reference is None else totals - reference


def compute_stage_variance(operator: ResidualOperator, influence: Influence, lonely: Lonely) -> DomainVector:
    """Compute each estimate's variance at one stage."""
    blocks = _iterate_residual_totals(operator, influence)
    return xp.concatenate([(compute_signed_terms(operator.stage, totals, lonely) ** 2).sum(0) for totals in blocks])


def compute_power_sums(operator: ResidualOperator, influence: Influence, lonely: Lonely) -> PowerSums:
    """Sum the powers of the sampling units' terms at one stage."""
    blocks = _iterate_residual_totals(operator, influence)
    return tree_concatenate([sum_powers(operator.stage, totals, lonely) for totals in blocks])


def compute_stage_terms(operator: ResidualOperator, influence: Influence, lonely: Lonely) -> Array:
    """Compute the sampling units' signed terms at one stage, with a column for each domain."""
    blocks = _iterate_residual_totals(operator, influence)
    return xp.hstack([compute_signed_terms(operator.stage, totals, lonely) for totals in blocks])


def compute_linearized_terms(weighting: Weighting, estimands: Sequence[Estimand]) -> Array:
    """Compute the matrix U, with a column for each estimate, for which `U'U` is the linearized covariance."""
    stages = [build_residual_operator(weighting, stage, weighting.rows.table) for stage in weighting.rows.sample.stages]
    influences = (compute_influence(weighting, estimand) for estimand in estimands)
    return xp.hstack(
        [xp.vstack([compute_stage_terms(stage, item, weighting.lonely) for stage in stages]) for item in influences]
    )


class Linearized(VarianceMethod):
    """The design's formula on g-weighted residuals, as in R's survey. It treats the model as fixed."""

    def __call__(self, weighting: Weighting, estimands: Sequence[Estimand]) -> list[Precision]:
        sample = weighting.rows.sample
        stages = [build_residual_operator(weighting, stage, weighting.rows.table) for stage in sample.stages]

        def compute_precision(estimand: Estimand) -> Precision:
            influence = compute_influence(weighting, estimand)
            sums = [compute_power_sums(stage, influence, weighting.lonely) for stage in stages]
            if weighting.lonely == "average" and not weighting.has_margins:
                sums[0] = sums[0].scale_variance(_compute_domain_average_factor(sample, estimand))
            return Precision(sum(stage.squares for stage in sums), None, compute_skewness(sums))

        return list(map(compute_precision, estimands))


def _compute_domain_average_factor(sample: Sample, estimand: Estimand) -> Array | float:
    """Restrict `lonely="average"` to the strata in which a domain has rows, as R does for an uncalibrated design."""
    if estimand.domains.of_row is None or estimand.reference is not None:
        return 1.0
    is_lonely = (sample.stratum_sizes == 1) & (sample.fraction < 1)
    strata = broadcast_to_rows(sample, sample.stratum_of_psu)
    lonely_count, stratum_count = (
        count_distinct(strata, sample.stratum_count, is_counted.astype(sample.weights.dtype), estimand.domains)
        for is_counted in (broadcast_to_rows(sample, is_lonely), sample.weights > 0)
    )
    return (1 - is_lonely.sum() / sample.stratum_count) / (1 - lonely_count / xp.maximum(stratum_count, 1))
