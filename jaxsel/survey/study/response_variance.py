"""The variance of an uncalibrated estimate whose respondent weights are scaled to each stratum's weight sum.

With d the design weights, w the adjusted weights (0 for nonrespondents), and m the respondents' weighted mean of the
influence values z in a row's stratum, the estimate varies like the total over the full drawn sample of

    u = d m + w (z - m)

The design's formula on u omits the share of the response variance that its finite population corrections remove. A
second term restores that share (Shao and Steel, 1999).
"""

from collections.abc import Sequence

from jaxsel._runtime.arrays import Array, segment_sum, xp
from jaxsel._runtime.control_flow import map_sequentially
from jaxsel.survey.designs.nonresponse import compute_uncounted_share
from jaxsel.survey.designs.sample import Lonely, Sample, broadcast_to_rows, sum_by_psu
from jaxsel.survey.statistics import Estimand
from jaxsel.survey.variance.method import Precision, VarianceMethod
from jaxsel.survey.variance.skewness import compute_skewness, sum_powers
from jaxsel.survey.weighting import Weighting
from jaxsel.survey.working_models.choice import take_first


def compute_sum_precision(row_terms: Array, sample: Sample, lonely: Lonely = "remove") -> Precision:
    """Compute the design variance and skewness of `sum(row_terms)`, as one domain."""
    sums = [sum_powers(stage, sum_by_psu(stage, row_terms)[:, None], lonely) for stage in sample.stages]
    return Precision(sum(stage.squares for stage in sums), None, compute_skewness(sums))


def compute_response_precision(values: Array, weights: Array, drawn: Sample) -> Precision:
    """Compute the variance and skewness of `sum(weights * values)`, for nonresponse-adjusted `weights` of `drawn`."""
    strata = broadcast_to_rows(drawn, drawn.stratum_of_psu)
    is_drawn = drawn.weights > 0
    responds = weights > 0
    values = xp.where(responds, values, 0)
    terms = xp.column_stack([weights * values, weights, responds.astype(values.dtype), is_drawn.astype(values.dtype)])
    sums = xp.take(segment_sum(terms, strata, drawn.stratum_count), strata, axis=0, mode="clip")
    totals, weight_sums, respondent_counts, row_counts = sums.T
    means = totals / xp.where(weight_sums > 0, weight_sums, 1)
    # A stratum's only respondent has no residual there, so it is centred on the mean of all respondents.
    centres = xp.where((respondent_counts > 1) | (row_counts == 1), means, terms[:, 0].sum() / weights.sum())
    squares_factor = xp.where(respondent_counts > 1, respondent_counts / xp.maximum(respondent_counts - 1, 1), 1)
    residuals = weights * (values - centres) * xp.sqrt(squares_factor)
    # Cancel the factor n / (n - 1) that the design's formula applies.
    row_terms = drawn.weights * means + residuals * xp.sqrt(xp.maximum(1 - 1 / xp.maximum(row_counts, 1), 0))
    precision = compute_sum_precision(row_terms, drawn)
    nonresponse_rates = 1 - drawn.weights / xp.where(responds, weights, 1)
    uncounted_variance = (compute_uncounted_share(drawn) * nonresponse_rates * residuals**2).sum()
    return precision._replace(variance=precision.variance + uncounted_variance)


class ResponseLinearized(VarianceMethod):
    """The linearized variance without calibration, allowing for the estimated response rates.

    Args:
        drawn: The sample before nonresponse.
    """

    drawn: Sample

    def __call__(self, weighting: Weighting, estimands: Sequence[Estimand]) -> list[Precision]:
        return [self._compute_precision(estimand, weighting.weights) for estimand in estimands]

    def _compute_precision(self, estimand: Estimand, weights: Array) -> Precision:
        influence = estimand.influence(weights)
        row_domains = 0 if estimand.domains.of_row is None else estimand.domains.of_row

        def restrict_to_domain(domain: Array | int) -> Array:
            return xp.where(row_domains == domain, influence, 0)

        reference = 0 if estimand.reference is None else restrict_to_domain(estimand.reference)
        return map_sequentially(
            lambda domain: take_first(
                compute_response_precision(restrict_to_domain(domain) - reference, weights, self.drawn)
            ),
            xp.arange(estimand.domains.count),
        )
