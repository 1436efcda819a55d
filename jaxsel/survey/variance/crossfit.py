"""The default standard error of a calibrated estimate, which accounts for selecting and fitting the model.

Each sampling unit's residuals come from a model that was selected without its fold and fitted without the unit. Given
those models, the units' terms in the design's formula are `u = A z`, linear in the influence values z. With w the
calibrated weights and f the sampling fractions,

    variance = |u|^2 * sum((1 - f) w^2) / |A|_F^2

The second factor makes it unbiased for independent errors of equal variance. Without it, leverage would count twice:
once in the weights and once in the residuals. For a domain, both of its sums run over the domain's rows,
and `small_domains` corrects for its estimated mean or ratio.

The degrees of freedom are the minimum of three: the design's; Satterthwaite's `tr(B)^2 / |B|_F^2` for `B = A A'`, as in
Bell and McCaffrey (2002); and `2 |u|^4 / (sum u^4 - |u|^4 / m)` over the m non-certainty units, which is low
when a few of them dominate. A difference between domains has no more than Welch's.

A logistic model is selected and fitted without each fold, and its variance is `|u|^2` alone.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from jaxsel._runtime.arrays import Array, matmul, xp
from jaxsel.survey.designs.adjusted import AdjustedStage
from jaxsel.survey.designs.sample import Sample, broadcast_to_rows, compute_fpc_factors, sum_by_psu
from jaxsel.survey.statistics import Estimand, Total, add_reference_sums, sum_by_domain
from jaxsel.survey.variance.degrees_of_freedom import compute_design_df, compute_welch_df
from jaxsel.survey.variance.held_out import build_held_out_operator, compute_null_moments, compute_row_null_means
from jaxsel.survey.variance.linearized import (
    Influence,
    ResidualOperator,
    build_residual_operator,
    compute_influence,
    compute_power_sums,
    compute_stage_terms,
    is_calibrated_total,
)
from jaxsel.survey.variance.method import Precision, VarianceMethod
from jaxsel.survey.variance.skewness import PowerSums, compute_skewness
from jaxsel.survey.variance.small_domains import inflate_domain_influence
from jaxsel.survey.weighting import Weighting


def _compute_power_sums_and_df(
    weighting: Weighting, operator: ResidualOperator, influence: Influence, means: Array | None
) -> tuple[PowerSums, Array]:
    """Compute the power sums of u and their degrees of freedom. `means` has each row's contribution to `|A|_F^2`."""
    estimand = influence.estimand
    if estimand.domains.of_row is not None and not isinstance(estimand.statistic, Total):
        influence = inflate_domain_influence(weighting, operator, influence, sum_by_domain(estimand.domains, means))
    sums = compute_power_sums(operator, influence, weighting.lonely)
    unit_count = (compute_fpc_factors(operator.stage, weighting.lonely) > 0).sum(dtype=sums.squares.dtype)
    excess = sums.fourth_powers / sums.squares**2 - 1 / unit_count
    return sums, xp.where(excess > 0, 2 / excess, xp.inf)


class _LinearStageVariance:
    """The quantities that all estimates share at one stage of the design, for a linear working model."""

    def __init__(self, weighting: Weighting, stage: Sample, has_domains: bool) -> None:
        self._weighting = weighting
        self._operator = build_held_out_operator(weighting, stage)
        fpc_factors = broadcast_to_rows(stage, compute_fpc_factors(stage, weighting.lonely))
        self._correction = fpc_factors * weighting.rows.dispersion
        self._means = compute_row_null_means(weighting, self._operator) if has_domains else None
        mean, half_variance = compute_null_moments(weighting, self._operator)
        target_mean = (self._correction * weighting.weights**2).sum()
        self._is_saturated = mean <= 1e5 * np.finfo(mean.dtype).eps * target_mean
        self._factor = xp.where(self._is_saturated, 1, target_mean / mean)
        self._df = xp.where(self._is_saturated | (half_variance <= 0), xp.inf, mean**2 / half_variance)

    def _compute_factors(self, estimand: Estimand) -> Array:
        if estimand.domains.of_row is None:
            return self._factor

        def sum_over_domains(values: Array) -> Array:
            return add_reference_sums(estimand, sum_by_domain(estimand.domains, values))

        squares = self._weighting.weights**2
        # A domain of certainty units still varies through its g-weights. The factor cancels at most its inflation.
        min_factors = sum_over_domains(squares) / sum_over_domains(self._operator.weights**2)
        factors = xp.fmax(sum_over_domains(self._correction * squares) / sum_over_domains(self._means), min_factors)
        return xp.where(self._is_saturated, 1, xp.fmin(factors, xp.maximum(self._factor, 1)))

    def _build_usable_operator(self) -> ResidualOperator:
        """Use residuals about the mean if the model is saturated: it fits every unit's total exactly."""
        stage, weights, loadings = self._operator
        calibrated_weights = self._weighting.weights
        is_intercept = (xp.arange(loadings.shape[1]) == 0) & self._weighting.rows.frame.intercept
        shares = sum_by_psu(stage, calibrated_weights) / self._weighting.regression_weights.sum()
        weights = xp.where(self._is_saturated, calibrated_weights, weights)
        loadings = xp.where(self._is_saturated, shares[:, None] * is_intercept, loadings)
        if isinstance(stage, AdjustedStage):
            corrections = stage.compute_corrections(self._weighting.rows.table, weights)
            loadings = loadings + matmul(corrections, self._weighting.inverses[0])
        return ResidualOperator(stage, weights, loadings)

    def compute_stage_sums(self, influence: Influence) -> tuple[PowerSums, Array]:
        """Compute the power sums at this stage, and the variance's degrees of freedom."""
        means = None if self._means is None else self._means * ~self._is_saturated
        sums, df = _compute_power_sums_and_df(self._weighting, self._build_usable_operator(), influence, means)
        return sums.scale_variance(self._compute_factors(influence.estimand)), xp.minimum(self._df, df)

    def compute_terms(self, influence: Influence) -> Array:
        """Compute the sampling units' terms at this stage, without the correction of `small_domains`."""
        terms = compute_stage_terms(self._build_usable_operator(), influence, self._weighting.lonely)
        return terms * xp.sqrt(self._compute_factors(influence.estimand))


class _LogisticStageVariance:
    """The counterpart for a logistic model. Its weights have negligible leverage, so no scale factor applies."""

    def __init__(self, weighting: Weighting, stage: Sample, has_domains: bool) -> None:
        self._weighting = weighting
        self._operator = build_residual_operator(weighting, stage, weighting.held_out_table)
        self._means = compute_row_null_means(weighting, self._operator) if has_domains else None

    def compute_stage_sums(self, influence: Influence) -> tuple[PowerSums, Array]:
        """Compute the power sums at this stage, and the variance's degrees of freedom."""
        return _compute_power_sums_and_df(self._weighting, self._operator, influence, self._means)

    def compute_terms(self, influence: Influence) -> Array:
        """Compute the sampling units' terms at this stage, without the correction of `small_domains`."""
        return compute_stage_terms(self._operator, influence, self._weighting.lonely)


def _build_stages(
    weighting: Weighting, estimands: Sequence[Estimand]
) -> list[_LinearStageVariance | _LogisticStageVariance]:
    has_domains = any(estimand.domains.of_row is not None for estimand in estimands)
    stage_class = _LinearStageVariance if weighting.held_out_table is None else _LogisticStageVariance
    return [stage_class(weighting, stage, has_domains) for stage in weighting.rows.sample.stages]


def compute_crossfit_terms(weighting: Weighting, estimands: Sequence[Estimand]) -> Array:
    """Compute the matrix U, with a column for each estimate, for which `U'U` is the cross-fitted covariance."""
    stages = _build_stages(weighting, estimands)
    influences = (compute_influence(weighting, estimand) for estimand in estimands)
    return xp.hstack([xp.vstack([stage.compute_terms(influence) for stage in stages]) for influence in influences])


class CrossFitted(VarianceMethod):
    """Residuals from models selected and fitted without each sampling unit, scaled so that leverage counts once."""

    uses_folds: ClassVar[bool] = True

    def __call__(self, weighting: Weighting, estimands: Sequence[Estimand]) -> list[Precision]:
        sample = weighting.rows.sample
        stages = _build_stages(weighting, estimands)

        def compute_precision(estimand: Estimand) -> Precision:
            influence = compute_influence(weighting, estimand)
            parts = [stage.compute_stage_sums(influence) for stage in stages]
            variance = sum(part.squares for part, _ in parts)
            df: Array = 1 / sum((part.squares / variance) ** 2 / df for part, df in parts)
            if estimand.reference is not None:
                domain_df = compute_design_df(sample, replace(estimand, reference=None))
                df = xp.fmin(df, compute_welch_df(estimand, weighting.weights * influence.values, domain_df))
            if weighting.split is not None:
                variance = xp.where(is_calibrated_total(weighting, influence), 0, variance)
            df = xp.fmin(compute_design_df(sample, estimand), xp.maximum(df, 1))
            return Precision(variance, df, compute_skewness([part for part, _ in parts]))

        return [compute_precision(estimand) for estimand in estimands]
