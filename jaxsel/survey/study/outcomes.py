"""The per-sample outcomes of a study: the values that `estimate` would report."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel._runtime.arrays import Array, xp
from jaxsel.survey.designs.sample import Sample
from jaxsel.survey.estimator import compute_precisions
from jaxsel.survey.quantiles import DomainDistributions, compute_woodruff_interval
from jaxsel.survey.statistics import Domains, Estimand, Total, sum_by_domain
from jaxsel.survey.variance.degrees_of_freedom import compute_design_df, is_within_one_unit
from jaxsel.survey.variance.intervals import compute_t_quantile
from jaxsel.survey.variance.method import Precision, VarianceMethod
from jaxsel.survey.weighting import Weighting

OutcomeFields = dict[str, Array]
"""A subset of the fields of `Outcome`, by name."""


class Outcome(NamedTuple):
    """The result of one strategy on one sample. With `Targets`, per-estimate fields have a trailing axis of targets.

    Attributes:
        estimate: The estimate. NaN if calibration failed, or if it is undefined on this sample.
        se: Its standard error.
        size: The number of fitted columns.
        terms: A mask of the model's terms.
        slope_error: The squared distance between the fitted and the true slopes, if those are provided.
        df: The degrees of freedom of `se`.
        is_calibrated: False if no weights satisfied the calibration totals.
        rows: The row count of each estimate's domain, if shares are estimated.
        even_rows: The effective sample size of those rows, `sum(w)^2 / sum(w^2)`.
        lower: For quantiles, the lower bound of Woodruff's interval.
        upper: For quantiles, its upper bound.
        skewness: The skewness of the estimate, if the interval is adjusted for skewness.
        design_df: The design's degrees of freedom, which the adjusted side of that interval uses.
    """

    estimate: Float[Array, "..."]
    se: Float[Array, "..."]
    size: Int[Array, "..."]
    terms: Bool[Array, "... terms"] | Any
    slope_error: Float[Array, "..."]
    df: Float[Array, "..."] | None = None
    is_calibrated: Bool[Array, "..."] | None = None
    rows: Float[Array, "..."] | None = None
    even_rows: Float[Array, "..."] | None = None
    lower: Float[Array, "..."] | None = None
    upper: Float[Array, "..."] | None = None
    skewness: Float[Array, "..."] | None = None
    design_df: Float[Array, "..."] | None = None


class Replicate(NamedTuple):
    """The result of a `Study` on one sample.

    Attributes:
        strategies: The outcomes, indexed by criterion and ridge.
        baselines: The outcomes of Horvitz-Thompson and of the unpenalised full linear model, in that order.
    """

    strategies: Outcome
    baselines: Outcome


def count_replicates(replicates: Any) -> int:
    """Return the length of the leading axis of a pytree of replicates."""
    return len(jax.tree.leaves(replicates)[0])


def _compute_smooth_fields(estimand: Estimand, precision: Precision, weighting: Weighting) -> OutcomeFields:
    se = xp.sqrt(precision.variance)
    if estimand.domains.of_row is not None and not isinstance(estimand.statistic, Total):
        se = xp.where(is_within_one_unit(weighting.rows.sample, estimand), xp.nan, se)
    return {"estimate": estimand.estimates(weighting.weights), "se": se, "df": precision.df}


def compute_skewness_fields(sample: Sample, estimand: Estimand, precision: Precision) -> OutcomeFields:
    """Compute the per-domain inputs of the skewness-adjusted interval. The skewness is 0 if `precision` has none."""
    skewness = xp.zeros_like(precision.variance) if precision.skewness is None else precision.skewness
    return {"skewness": skewness, "design_df": compute_design_df(sample, estimand)}


def _count_domain_rows(domains: Domains, weights: Array) -> OutcomeFields:
    return {
        "rows": sum_by_domain(domains, (weights != 0).astype(weights.dtype)),
        "even_rows": sum_by_domain(domains, weights) ** 2 / sum_by_domain(domains, weights**2),
    }


class Targets(eqx.Module):
    """The quantities that a study estimates, ordered by estimand, domain (excluding any reference) and quantile.

    Args:
        estimands: The estimands, with values and domains for every population row.
        quantiles: If not empty, these quantiles of each estimand's values replace its statistic. They require NumPy.
        level: The confidence level of the quantile intervals, from which their standard errors are derived.
        has_shares: Whether to compute the row counts that the interval for a share requires.
    """

    estimands: tuple[Estimand, ...]
    quantiles: tuple[float, ...] = eqx.field(static=True, default=())
    level: float = eqx.field(static=True, default=0.95)
    has_shares: bool = eqx.field(static=True, default=False)

    def _restrict_to_sample(self, sample: Sample) -> list[Estimand]:
        def restrict_estimand(estimand: Estimand) -> Estimand:
            domains = estimand.domains
            values = xp.take(estimand.values, sample.rows, axis=0, mode="clip").astype(sample.weights.dtype)
            if domains.of_row is not None or self.quantiles:
                row_domains = 0 if domains.of_row is None else xp.take(domains.of_row, sample.rows, mode="clip")
                domains = Domains(xp.where(sample.weights > 0, row_domains, domains.count), domains.count)
            return replace(estimand, values=values, domains=domains)

        return list(map(restrict_estimand, self.estimands))

    def _concatenate_estimands(self, by_estimand: Sequence[Array]) -> Array:
        pairs = zip((estimand.reference for estimand in self.estimands), by_estimand, strict=True)
        arrays = [values if reference is None else xp.delete(values, reference) for reference, values in pairs]
        return xp.concatenate([values.ravel() for values in arrays])

    def _compute_quantile_fields(
        self, method: VarianceMethod, weighting: Weighting, estimand: Estimand
    ) -> OutcomeFields:
        distributions = DomainDistributions(estimand.values[:, 0], weighting.weights, estimand.domains)
        quantiles = [distributions.compute_quantiles(share) for share in self.quantiles]
        shares = list(map(distributions.build_cdf_estimand, quantiles))
        precisions = compute_precisions(method, weighting, shares)
        results = []
        for values, share, precision in zip(quantiles, shares, precisions, strict=True):
            share_below, se, df = _compute_smooth_fields(share, precision, weighting).values()
            t = compute_t_quantile(self.level, df)
            interval = compute_woodruff_interval(distributions, values, share_below, se, t)
            results.append({"estimate": values, "df": df, **interval._asdict()})
        return {name: np.column_stack([fields[name] for fields in results]) for name in results[0]}

    def figures(self, method: VarianceMethod, weighting: Weighting, with_skewness: bool = False) -> OutcomeFields:
        """Estimate every target from one sample.

        Args:
            method: The variance method.
            weighting: The calibrated sample.
            with_skewness: Whether the intervals of smooth statistics are adjusted for skewness.

        Returns:
            The `estimate`, `se` and `df` of every target, and any other `Outcome` fields that its interval requires.
        """
        estimands = self._restrict_to_sample(weighting.rows.sample)
        if self.quantiles:
            results = [self._compute_quantile_fields(method, weighting, estimand) for estimand in estimands]
        else:
            pairs = zip(estimands, compute_precisions(method, weighting, estimands), strict=True)
            results = [
                _compute_smooth_fields(estimand, precision, weighting)
                | (_count_domain_rows(estimand.domains, weighting.weights) if self.has_shares else {})
                | (compute_skewness_fields(weighting.rows.sample, estimand, precision) if with_skewness else {})
                for estimand, precision in pairs
            ]
        return {name: self._concatenate_estimands([fields[name] for fields in results]) for name in results[0]}

    def in_census(self, weights: np.ndarray) -> np.ndarray:
        """Compute the true values from the complete population.

        Args:
            weights: 1 for each population row, and 0 for padding.

        Returns:
            One value for each target.
        """

        def compute_true_values(estimand: Estimand) -> Array:
            if not self.quantiles:
                return estimand.estimates(weights)
            distributions = DomainDistributions(estimand.values[:, 0], weights, estimand.domains)
            return np.column_stack([distributions.compute_quantiles(share) for share in self.quantiles])

        return self._concatenate_estimands(list(map(compute_true_values, self.estimands)))
