import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from jaxsel._runtime.arrays import use_numpy
from jaxsel.regression import Binomial, Gaussian, Observations, Poisson, fit_glm
from jaxsel.regression.glm.duality import compute_deviance_lower_bound, compute_orthogonal_scores
from jaxsel.regression.glm.newton import expand_deviance
from tests.regression.glm.glm_references import FAMILIES, Probit, fit_irls, generate_table, is_separated

seeds = st.integers(0, 10**6)


@given(seeds, st.sampled_from(list(FAMILIES)), st.booleans(), st.sampled_from([2, 9]))
def test_batched_fits_match_irls(seed, name, intercept, models):
    x, y, weights, offset = generate_table(seed, name, 80, 5)
    masks = np.random.default_rng(seed).random((models, 5)) < 0.6
    with use_numpy():
        fits = fit_glm(Observations.of(x, y, FAMILIES[name], weights, offset, intercept=intercept), masks)
    assert fits.converged.all()
    for mask, coef, covariance, deviance in zip(masks, *fits[:3], strict=True):
        expected = fit_irls(x[:, mask], y, name, weights, offset, intercept)
        coef_mask = np.append(np.ones(int(intercept), bool), mask)
        np.testing.assert_allclose(deviance, expected.deviance, rtol=1e-10)
        np.testing.assert_allclose(coef[coef_mask], expected.coef, rtol=1e-7, atol=1e-10)
        np.testing.assert_allclose(covariance[np.ix_(coef_mask, coef_mask)], expected.covariance, rtol=1e-6, atol=1e-12)
        assert not coef[~coef_mask].any()


def test_gaussian_fit_matches_least_squares_at_large_scale():
    x, y, *_ = generate_table(0, "poisson", 50, 3)
    with use_numpy():
        fit = fit_glm(Observations.of(x, 1e9 * y, Gaussian()))
    coef, rss, *_ = np.linalg.lstsq(np.c_[np.ones(50), x], 1e9 * y)
    assert fit.converged
    np.testing.assert_allclose([*fit.coef, fit.deviance], [*coef, *rss], rtol=1e-9)


def test_fit_supports_jit_vmap_and_grad(x64):
    x, y, weights, _ = generate_table(1, "binomial", 60, 3)
    mask = np.array([True, False, True])

    def compute_slope(weights, mask):
        return fit_glm(Observations.of(x, y, Binomial(), weights), mask).coef[1]

    weight_batch = np.stack([weights, weights[::-1]])
    slopes, gradients = jax.jit(jax.vmap(jax.value_and_grad(compute_slope), (0, None)))(weight_batch, mask)
    delta = 1e-6 * np.eye(60)[7]
    for weights, actual, gradient in zip(weight_batch, slopes, gradients, strict=True):
        upper, centre, lower = (
            fit_irls(x[:, mask], y, "binomial", weights + sign * delta).coef[1] for sign in (1, 0, -1)
        )
        np.testing.assert_allclose([actual, gradient[7]], [centre, (upper - lower) / 2e-6], rtol=1e-5)


def test_float32_input_gives_float32_output():
    x, y, *_ = generate_table(2, "binomial", 200, 4)
    fit = fit_glm(Observations.of(jnp.asarray(x, jnp.float32), y, Binomial()))
    assert fit.coef.dtype == jnp.float32 and fit.converged
    np.testing.assert_allclose(fit.coef, fit_irls(x, y, "binomial").coef, rtol=2e-3, atol=1e-4)


def test_custom_family_uses_automatic_derivatives(x64):
    x, y, *_ = generate_table(3, "binomial", 100, 2)
    fit = fit_glm(Observations.of(x, y, Probit()))
    design = np.c_[np.ones(100), x]
    eta = design @ np.asarray(fit.coef)
    variance = norm.cdf(eta) * norm.sf(eta)
    np.testing.assert_allclose(design.T @ ((y - norm.cdf(eta)) * norm.pdf(eta) / variance), 0, atol=1e-8)
    fisher = design.T * (norm.pdf(eta) ** 2 / variance) @ design
    np.testing.assert_allclose(fit.covariance, np.linalg.inv(fisher), rtol=1e-7)


def test_separation_flag_matches_linear_program():
    flags = []
    for seed in range(120):
        name = list(FAMILIES)[seed % 2]
        x, y, *_ = generate_table(seed, name, 12, 4)
        x[:, 0] = np.arange(12) < 2
        x[:, 1] = np.round(x[:, 1] / x[:, 1].std())
        with use_numpy():
            fit = fit_glm(Observations.of(x, y, FAMILIES[name]))
        assert all(np.isfinite(part).all() for part in fit)
        assert fit.separated == is_separated(x, y, name) != fit.converged, seed
        flags.append(fit.separated)
    assert 20 < sum(flags) < 100


def test_fit_ignores_aliased_columns_and_zero_weight_rows():
    x, y, *_ = generate_table(4, "binomial", 70, 2)
    redundant_x = np.c_[x, x[:, 0] - x[:, 1], np.full(70, 0.1)]
    redundant_x[60:] = np.nan
    with use_numpy():
        fit = fit_glm(Observations.of(redundant_x, y, Binomial(), np.arange(70) < 60))
    assert fit.converged and fit.coef[-1] == 0
    np.testing.assert_allclose(fit.deviance, fit_irls(x[:60], y[:60], "binomial").deviance, rtol=1e-10)


@pytest.mark.parametrize("level", [1e-2, 1e9])
def test_poisson_fit_converges_at_extreme_means(level):
    rng = np.random.default_rng(5)
    x = rng.normal(size=(3000, 1))
    with use_numpy():
        fit = fit_glm(Observations.of(x, rng.poisson(level * np.exp(2 * x[:, 0])), Poisson()))
    assert fit.converged
    assert (np.abs(fit.coef - [np.log(level), 2]) < 4 * np.sqrt(np.diag(fit.covariance))).all()


@given(seeds, st.sampled_from(list(FAMILIES)), st.sampled_from([0, 0.05, 1]), st.sampled_from([0.0, 0.3]))
def test_lower_bound_is_valid_everywhere_and_tight_at_optimum(seed, name, error, row_threshold):
    x, y, weights, offset = generate_table(seed, name, 150, 4)
    rng = np.random.default_rng(seed)
    masks = np.vstack([np.ones(4, bool), rng.random((7, 4)) < 0.7])
    deviances = np.array([fit_irls(x[:, mask], y, name, weights, offset).deviance for mask in masks])
    with use_numpy():
        data = Observations.of(x, y, FAMILIES[name], weights, offset)
        full = np.linalg.solve(data.to_data_units, fit_glm(data).coef)
        full_mask = np.ones((8, 5), bool)
        expansion = expand_deviance(data, full + error * rng.normal(size=(8, 5)), full_mask, np.array(row_threshold))
        lower_bounds = compute_deviance_lower_bound(
            data, expansion, data.held(masks), compute_orthogonal_scores(data, expansion, full_mask)
        )
    assert (lower_bounds <= deviances).all()
    assert error + row_threshold > 0 or (lower_bounds > deviances[0] - 1e-5).all()
