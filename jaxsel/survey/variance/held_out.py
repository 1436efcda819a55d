"""Residuals from fits that exclude each sampling unit, computed without refitting.

Let G be `(X'DX + C)^-1` over the full sample, for the model that was selected without the unit's fold. The unit's
weighted residuals from a fit without it equal its residuals from the full fit under inflated weights v, where

    v = w + D X G X' v    over the unit's own rows

(Bell and McCaffrey, 2002). For a single row, `v = w / (1 - leverage)`. The equations of all units are solved together
by conjugate gradients, which take one step for single rows, and few for clusters.

The units' totals are then linear in the errors, with covariance `K = diag(s) + Q H' + H Q'`, where Q and H have a
column for each coefficient and s is `unit_variances`. The traces therefore need no matrix of units by units.
"""

from typing import NamedTuple

from jaxsel._runtime.arrays import Array, dot, is_using_numpy, matmul, xp
from jaxsel._runtime.control_flow import any_in_batch, while_loop
from jaxsel._runtime.segments import compute_segment_dots, compute_segment_products
from jaxsel.regression.criteria import Scalar
from jaxsel.survey.designs.sample import (
    Lonely,
    Sample,
    broadcast_to_rows,
    centre_within_strata,
    compute_centring_weights,
    compute_psu_totals,
    compute_square_weights,
    sum_by_psu,
    sum_within_strata,
)
from jaxsel.survey.folds import get_row_folds
from jaxsel.survey.products import compute_cross_products, compute_sample_gram
from jaxsel.survey.variance.linearized import ResidualOperator
from jaxsel.survey.weighting import Weighting

RETAINED_WEIGHT_FRACTION = 0.01
"""The fraction of its weight that a held-out unit retains, because it may be the only unit in a factor level."""

_TOLERANCE = 0.005
_MAX_ITERATIONS = 30


class _ConjugateGradientState(NamedTuple):
    """The loop state. `squared_norm` is the squared norm of `residual` within each unit."""

    weights: Array
    loadings: Array
    residual: Array
    direction: Array
    squared_norm: Array
    iteration: Array


def _divide_or_zero(numerator: Array, denominator: Array) -> Array:
    return xp.where(denominator > 0, numerator / xp.where(denominator > 0, denominator, 1), 0)


def _compute_row_products(stage: Sample, table: Array, vectors: Array) -> Array:
    """Multiply each row by its sampling unit's vector."""
    return dot(table, vectors) if stage.psu is None else compute_segment_dots(table, vectors, stage.psu)


def _multiply_by_fold_inverse(weighting: Weighting, stage: Sample, totals: Array) -> Array:
    """Multiply each sampling unit's totals by the G of its fold."""
    if weighting.split is None:
        return matmul(totals, weighting.inverses[0])
    fold = weighting.split.of_row
    if stage.psu is not None:
        fold = get_row_folds(weighting.split, len(stage.psu))
        has_weight = (stage.weights > 0).astype(totals.dtype)
        mean_fold = _divide_or_zero(sum_by_psu(stage, fold * has_weight), sum_by_psu(stage, has_weight))
        fold = xp.rint(mean_fold).astype(xp.int32)
    return compute_segment_products(totals, weighting.inverses[1:], fold)


def build_held_out_operator(weighting: Weighting, stage: Sample) -> ResidualOperator:
    """Build the operator that gives each sampling unit's residuals from a fit without it."""
    table = weighting.rows.table
    regression_weights = weighting.regression_weights
    inverse_weights = _divide_or_zero(xp.ones_like(regression_weights), regression_weights)

    def compute_inner_product(left: Array, right: Array) -> Array:
        return sum_by_psu(stage, left * right * inverse_weights)

    def run_iteration(state: _ConjugateGradientState) -> _ConjugateGradientState:
        loadings = _multiply_by_fold_inverse(weighting, stage, compute_psu_totals(stage, table, state.direction))
        fitted = regression_weights * _compute_row_products(stage, table, loadings)
        image = state.direction - (1 - RETAINED_WEIGHT_FRACTION) * fitted
        is_active = state.squared_norm > threshold
        step_size = is_active * _divide_or_zero(state.squared_norm, compute_inner_product(state.direction, image))
        residual = state.residual - broadcast_to_rows(stage, step_size) * image
        squared_norm = compute_inner_product(residual, residual)
        return _ConjugateGradientState(
            state.weights + broadcast_to_rows(stage, step_size) * state.direction,
            state.loadings + step_size[:, None] * loadings,
            residual,
            residual + broadcast_to_rows(stage, _divide_or_zero(squared_norm, state.squared_norm)) * state.direction,
            squared_norm,
            state.iteration + 1,
        )

    def should_continue(state: _ConjugateGradientState) -> Array:
        return any_in_batch((state.squared_norm > threshold).any()) & (state.iteration < _MAX_ITERATIONS)

    weights = weighting.weights
    squared_norm = compute_inner_product(weights, weights)
    threshold = _TOLERANCE**2 * squared_norm
    zero_loadings = xp.zeros((len(squared_norm), table.shape[1]), table.dtype)
    start = _ConjugateGradientState(xp.zeros_like(weights), zero_loadings, weights, weights, squared_norm, xp.int32(0))
    solved = run_iteration(start) if stage.psu is None else while_loop(should_continue, run_iteration, start)
    return ResidualOperator(stage, solved.weights, solved.loadings)


def multiply_by_design_matrix(stage: Sample, totals: Array, lonely: Lonely) -> Array:
    """Multiply by the matrix P for which the design's variance of the units' totals t is `t' P t`."""
    deviations = centre_within_strata(stage, totals)
    return centre_within_strata(stage, compute_square_weights(stage, lonely)[:, None] * deviations)


def _compute_design_diagonal(stage: Sample, scale: Array, share: Array) -> Array:
    """Compute the diagonal of P, from the square weights `scale` and the centring weights `share`."""
    return scale * (1 - 2 * share) + share**2 * sum_within_strata(stage, scale)


def _compute_score_covariance(weighting: Weighting) -> Array:
    """Compute the covariance of X'Dz for independent errors. With equal weights it is a multiple of X'DX."""
    weights = weighting.rows.sample.weights
    if is_using_numpy() and xp.ptp(weights) == 0:
        return weights[0] * weighting.fit.moments.gram
    return compute_sample_gram(weighting.rows.frame, weighting.rows.table, weights * weighting.regression_weights)


def compute_null_moments(weighting: Weighting, operator: ResidualOperator) -> tuple[Scalar, Scalar]:
    """Compute `tr(PK)` and `tr(PKPK)`: the mean and half the variance of the design's formula under independence."""
    stage, weights, loadings = operator
    frame, table, _, dispersion = weighting.rows
    regression_weights = weighting.regression_weights
    unit_variances = sum_by_psu(stage, weights**2 * dispersion)
    partners = matmul(loadings, _compute_score_covariance(weighting) / 2)
    partners = partners - compute_psu_totals(stage, table, weights * regression_weights * dispersion)
    left = multiply_by_design_matrix(stage, loadings, weighting.lonely)
    right = multiply_by_design_matrix(stage, partners, weighting.lonely)
    mixed = compute_cross_products(frame, left, partners)
    scale, share = compute_square_weights(stage, weighting.lonely), compute_centring_weights(stage)
    mean = (_compute_design_diagonal(stage, scale, share) * unit_variances).sum() + 2 * xp.trace(mixed)

    # Within a stratum, centring turns diag(s) into diag(s) + shift 1' + 1 shift'.
    shift = share * (share * sum_within_strata(stage, unit_variances) / 2 - unit_variances)
    by_stratum = shift * sum_within_strata(stage, scale) + sum_within_strata(stage, scale * shift)
    diagonal_part = (scale**2 * unit_variances * (unit_variances + 4 * shift) + 2 * scale * shift * by_stratum).sum()
    low_rank_part = (
        2
        * (
            mixed * mixed.T
            + compute_cross_products(frame, left, loadings) * compute_cross_products(frame, right, partners)
        ).sum()
    )
    return mean, diagonal_part + 4 * (unit_variances * dot(left, right)).sum() + low_rank_part


def compute_row_null_means(weighting: Weighting, operator: ResidualOperator) -> Array:
    """Compute the contribution of each row's error to `tr(PK)`."""
    stage, weights, loadings = operator
    frame, table, _, dispersion = weighting.rows
    regression_weights = weighting.regression_weights
    left = multiply_by_design_matrix(stage, loadings, weighting.lonely)
    scale, share = compute_square_weights(stage, weighting.lonely), compute_centring_weights(stage)
    unit_variances = weights**2 * broadcast_to_rows(stage, _compute_design_diagonal(stage, scale, share))
    mixed = weights * regression_weights * _compute_row_products(stage, table, left)
    fitted = regression_weights**2 * dot(table, matmul(compute_cross_products(frame, left, loadings), table.T).T)
    return (unit_variances - 2 * mixed + fitted) * dispersion
