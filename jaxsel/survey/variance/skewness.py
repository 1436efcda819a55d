"""The skewness of an estimate, from the sampling units' signed terms u, whose squares sum to its variance."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxsel._runtime.arrays import Array, xp
from jaxsel.survey.designs.sample import Lonely, Sample, compute_signed_terms
from jaxsel.survey.statistics import DomainVector, Estimand, add_reference_sums, broadcast_domain_values, sum_by_domain


class PowerSums(NamedTuple):
    """The sums of `u^2`, `u^3` and `u^4` for each estimate."""

    squares: DomainVector
    cubes: DomainVector
    fourth_powers: DomainVector

    def scale_variance(self, factor: Array | float) -> "PowerSums":
        """Multiply every `u^2` by `factor`."""
        return PowerSums(self.squares * factor, self.cubes * factor**1.5, self.fourth_powers * factor**2)


def sum_powers(stage: Sample, totals: Array, lonely: Lonely) -> PowerSums:
    """Compute the power sums for each column of `totals`, which has a row for each sampling unit."""
    terms = compute_signed_terms(stage, totals, lonely)
    squares = terms * terms
    return PowerSums(squares.sum(0), (squares * terms).sum(0), (squares * squares).sum(0))


def compute_skewness(stages: Sequence[PowerSums]) -> DomainVector:
    """Compute `sum u^3 / (sum u^2)^1.5` over all stages. It is in [-1, 1], and is 0 if the variance is 0."""
    variance = sum(stage.squares for stage in stages)
    return sum(stage.cubes for stage in stages) / xp.where(variance > 0, variance, 1) ** 1.5


def compute_row_skewness(estimand: Estimand, terms: Array) -> DomainVector:
    """Compute the skewness with rows as sampling units, in time linear in the rows for any number of domains.

    Args:
        estimand: Gives the domains.
        terms: Each row's weighted residual in its own domain's estimate. It counts as 0 in the other domains.
    """
    domains = estimand.domains
    means = sum_by_domain(domains, terms) / len(terms)
    outside_counts = len(terms) - sum_by_domain(domains, xp.ones_like(terms))
    deviations = terms - broadcast_domain_values(domains, means)
    squares = sum_by_domain(domains, deviations**2) + outside_counts * means**2
    cubes = sum_by_domain(domains, deviations**2 * deviations) - outside_counts * means**3
    cubes = cubes if estimand.reference is None else cubes - cubes[estimand.reference]
    return compute_skewness([PowerSums(add_reference_sums(estimand, squares), cubes, xp.zeros_like(cubes))])
