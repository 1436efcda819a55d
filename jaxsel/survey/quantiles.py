"""Weighted quantiles, with Woodruff's (1952) intervals.

The p-th quantile is the smallest value at which the estimated distribution function reaches p. The proportion of the
population at or below it is a mean, so any variance method gives it an interval. The inverse distribution function
maps that interval to the scale of the variable.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jaxsel.survey.statistics import Domains, Estimand, Mean, broadcast_domain_values

_PROBABILITY_TOLERANCE = 1e-12


class DomainDistributions:
    """The estimated distribution function of one variable in each domain."""

    def __init__(self, values: np.ndarray, weights: np.ndarray, domains: Domains) -> None:
        self._values = values
        self._domains = domains
        domain = np.zeros(len(values), int) if domains.of_row is None else domains.of_row
        order = np.lexsort((values, domain))
        self._steps = []
        for start, stop in pairwise(np.searchsorted(domain[order], np.arange(domains.count + 1))):
            rows = order[start:stop]
            is_last_of_value = np.diff(values[rows], append=np.inf) > 0
            probabilities = np.cumsum(weights[rows])[is_last_of_value] / weights[rows].sum()
            # Negative weights can make the function decrease, so the first crossing is used.
            self._steps.append(
                (np.maximum.accumulate(probabilities), np.append(values[rows][is_last_of_value], np.nan))
            )

    def compute_quantiles(self, probabilities: np.ndarray | float) -> np.ndarray:
        """Compute each domain's quantile at its own probability; NaN if that is outside [0, 1]."""
        probabilities = np.broadcast_to(probabilities, len(self._steps))
        pairs = zip(self._steps, probabilities, strict=True)
        quantiles = [
            values[np.searchsorted(steps, probability - _PROBABILITY_TOLERANCE)]
            for (steps, values), probability in pairs
        ]
        return np.where(probabilities >= 0, quantiles, np.nan)

    def build_cdf_estimand(self, quantiles: np.ndarray, scales: np.ndarray | None = None) -> Estimand:
        """Build the estimand for the proportion of each domain at or below its quantile, times `scales` if provided."""
        is_below = self._values <= broadcast_domain_values(self._domains, quantiles)
        scale = 1.0 if scales is None else broadcast_domain_values(self._domains, np.nan_to_num(scales))
        return Estimand(Mean(), (is_below * scale)[:, None], self._domains)


class WoodruffInterval(NamedTuple):
    """The standard errors and intervals of quantiles. A limit beyond the sample maximum is NaN."""

    se: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def compute_woodruff_interval(
    distributions: DomainDistributions,
    quantiles: np.ndarray,
    probabilities: np.ndarray,
    probability_se: np.ndarray,
    t: np.ndarray,
) -> WoodruffInterval:
    """Convert intervals for the proportions at or below `quantiles` into intervals for those quantiles."""
    # At the sample maximum the proportion is 1 in every replicate, so its variance is uninformative.
    margin = np.where(probabilities < 1 - _PROBABILITY_TOLERANCE, t * probability_se, np.nan)
    lower = distributions.compute_quantiles(probabilities - margin)
    upper = distributions.compute_quantiles(probabilities + margin)
    one_sided_width = np.fmax(quantiles - lower, upper - quantiles)
    return WoodruffInterval(np.where(np.isnan(upper - lower), one_sided_width, (upper - lower) / 2) / t, lower, upper)
