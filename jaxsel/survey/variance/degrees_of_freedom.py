"""The design's degrees of freedom: the number of a domain's sampling units, minus the number of their strata.

Certainty units add no variance and are not counted, but the units of their later stages are.
"""

from typing import NamedTuple

from jaxsel._runtime.arrays import Array, segment_sum, xp
from jaxsel.survey.designs.sample import Sample, broadcast_to_rows, is_certain
from jaxsel.survey.statistics import Domains, DomainVector, Estimand, add_reference_sums, sum_by_domain


class DesignCounts(NamedTuple):
    """The numbers of non-certainty sampling units, and of their strata, in which each domain has rows."""

    units: DomainVector
    strata: DomainVector


def count_distinct(labels: Array, count: int, is_counted: Array, domains: Domains) -> Array:
    """Count the distinct `labels`, which are below `count`, among each domain's rows where `is_counted` is 1."""
    if domains.of_row is None and count == 1:
        return is_counted.max()[None]
    domain = 0 if domains.of_row is None else domains.of_row
    pair_codes = xp.where(is_counted > 0, domain, domains.count) * count + labels
    if domains.count * count <= 4 * len(labels):
        is_present = segment_sum(is_counted, pair_codes, domains.count * count) > 0
        return is_present.reshape(domains.count, count).sum(1, dtype=is_counted.dtype)
    pair_codes = xp.sort(pair_codes)
    is_first = xp.diff(pair_codes, prepend=-1) > 0
    return segment_sum(is_first.astype(is_counted.dtype), pair_codes // count, domains.count)


def count_units_and_strata(sample: Sample, domains: Domains) -> DesignCounts:
    """Count each domain's sampling units and strata."""
    units = strata = xp.zeros(domains.count, sample.weights.dtype)
    is_pending = sample.weights > 0
    for stage in sample.stages:
        is_random = broadcast_to_rows(stage, stage.fraction < 1)
        is_counted = (is_pending & is_random).astype(units.dtype)
        if stage.psu is None:
            units = units + sum_by_domain(domains, is_counted)
        else:
            units = units + count_distinct(stage.psu, len(stage.fraction), is_counted, domains)
        row_strata = broadcast_to_rows(stage, stage.stratum_of_psu)
        strata = strata + count_distinct(row_strata, stage.stratum_count, is_counted, domains)
        is_pending = is_pending & ~is_random
    return DesignCounts(units, strata)


def is_within_one_unit(sample: Sample, estimand: Estimand) -> Array:
    """Whether each estimate reads one sampling unit, where a mean has no residual and its variance is unknown."""
    certain_rows = sum_by_domain(estimand.domains, is_certain(sample) * sample.weights)
    has_one_unit = (count_units_and_strata(sample, estimand.domains).units == 1) & (certain_rows == 0)
    return add_reference_sums(estimand, 1.0 * has_one_unit) > 0


def compute_design_df(sample: Sample, estimand: Estimand) -> DomainVector:
    """Compute each estimate's degrees of freedom. A difference sums both domains', up to the full sample's."""
    units, strata = count_units_and_strata(sample, estimand.domains)
    if estimand.reference is None:
        return units - strata
    sample_counts = count_units_and_strata(sample, Domains())
    return xp.minimum(add_reference_sums(estimand, units - strata), sample_counts.units - sample_counts.strata)


def compute_welch_df(estimand: Estimand, terms: Array, domain_df: DomainVector) -> DomainVector:
    """Compute Welch's degrees of freedom of each difference, from the rows' weighted influence values `terms`."""
    parts = sum_by_domain(estimand.domains, terms**2)
    domain_df = xp.maximum(domain_df, 1)
    share = parts / add_reference_sums(estimand, parts)
    return 1 / (share**2 / domain_df + (1 - share) ** 2 / domain_df[estimand.reference])
