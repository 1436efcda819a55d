"""The correction for a domain's mean or ratio, which is estimated from the same rows as its variance.

A ratio's influence values are residuals `z = e - x (w'e) / (w'x)` from the domain's own estimate, where x is the
denominator, and so are smaller than the errors e. Let A give the units' terms in the design's formula, as in
`crossfit`, and let s be the norm of the weights w. For independent errors of variance 1, the mean of `|A z|^2` is

    |A|_F^2 - |A w / s|^2 + |A (s x / (w'x) - w / s)|^2

with every sum over the domain's rows. The influence values are scaled up so that it is `|A|_F^2`. For m rows of a large
simple random sample that multiplies the variance by `m / (m - 1)`. A domain of calibrated size needs no correction.
Any other statistic that does not change with the scale of the weights is treated as a mean.
"""

from dataclasses import replace

import numpy as np

from jaxsel._runtime.arrays import Array, dot, matmul, segment_sum, xp
from jaxsel._runtime.segments import compute_weighted_sums
from jaxsel.survey.designs.sample import Lonely, Sample, compute_centring_weights, compute_square_weights
from jaxsel.survey.statistics import DomainVector, broadcast_domain_values, sum_by_domain
from jaxsel.survey.variance.held_out import multiply_by_design_matrix
from jaxsel.survey.variance.linearized import Influence, ResidualOperator, compute_influence, compute_stage_variance
from jaxsel.survey.weighting import Weighting

_MIN_VARIANCE_FRACTION = 0.1
"""The fraction is near 0 if one sampling unit dominates a domain. Dividing by it would amplify rounding error."""

_MIN_EXPANDED_DOMAIN_COUNT = 16
_MAX_CELL_COUNT = 2**23


def _compute_row_stage_variance(operator: ResidualOperator, influence: Influence, lonely: Lonely) -> DomainVector:
    """Compute `compute_stage_variance` for units that are rows, without a matrix of rows by domains.

    The units' totals are `s - L c`, where s is 0 outside the domain, so the variance is `s'Ps - 2 c'L'Ps + c'L'PL c`.
    A table of 300 means from 100,000 rows then takes 1.5 CPU-seconds, against 4.0.
    """
    stage, weights, loadings = operator
    estimand, values, cross = influence
    domains, strata, stratum_count = estimand.domains, stage.stratum_of_psu, stage.stratum_count
    sums = weights * values
    scale = compute_square_weights(stage, lonely)
    row_to_domain = 0 if domains.of_row is None else domains.of_row
    cells = row_to_domain * stratum_count + xp.minimum(strata, stratum_count - 1)

    def sum_by_cell(terms: Array) -> Array:
        return segment_sum(terms, cells, domains.count * stratum_count).reshape(domains.count, stratum_count)

    means = sum_by_cell(sums * compute_centring_weights(stage))
    centring = means * (means * segment_sum(scale, strata, stratum_count) - 2 * sum_by_cell(scale * sums))
    products = multiply_by_design_matrix(stage, loadings, lonely)
    mixed = compute_weighted_sums(products, sums, domains.of_row, domains.count)
    fitted = matmul(cross, matmul(products.T, loadings))
    return sum_by_domain(domains, scale * sums**2) + centring.sum(1) + dot(fitted - 2 * mixed, cross)


def inflate_domain_influence(
    weighting: Weighting, operator: ResidualOperator, influence: Influence, null_means: DomainVector
) -> Influence:
    """Scale up each domain's influence values. `null_means` holds its `|A|_F^2`."""
    estimand, values, cross = influence
    domains = estimand.domains
    weights = weighting.weights
    dispersion = weighting.rows.dispersion
    stage = operator.stage
    # The expansion omits the terms of `lonely="adjust"` and of a nonresponse adjustment.
    is_expandable = type(stage) is Sample and stage.psu is None and weighting.lonely != "adjust"
    is_large = _MIN_EXPANDED_DOMAIN_COUNT <= domains.count <= _MAX_CELL_COUNT // stage.stratum_count
    compute_variance = _compute_row_stage_variance if is_expandable and is_large else compute_stage_variance

    def broadcast_domain_sums(terms: Array) -> Array:
        return broadcast_domain_values(domains, sum_by_domain(domains, terms))

    def compute_squared_norm(terms: Array) -> DomainVector:
        finite = xp.where(xp.isfinite(terms), terms, 0)
        by_domain = compute_influence(weighting, replace(estimand, reference=None), finite)
        return compute_variance(operator, by_domain, weighting.lonely)

    denominator = estimand.statistic.denominator(estimand.values)
    weight_norm = xp.sqrt(broadcast_domain_sums(weights**2 * dispersion))
    direction = weights * dispersion / weight_norm
    imbalance = weight_norm * denominator / broadcast_domain_sums(weights * denominator) - direction
    variance_fraction = 1 - (compute_squared_norm(direction) - compute_squared_norm(imbalance)) / null_means
    parts = weights * values
    tolerance = float(np.finfo(parts.dtype).eps) ** 0.5
    is_centred = xp.abs(sum_by_domain(domains, parts)) <= tolerance * sum_by_domain(domains, xp.abs(parts))
    is_shrunk = is_centred & (null_means > 0) & (variance_fraction < 1)
    scale = xp.where(is_shrunk, xp.maximum(variance_fraction, _MIN_VARIANCE_FRACTION), 1) ** -0.5
    return Influence(estimand, values * broadcast_domain_values(domains, scale), cross * scale[:, None])
