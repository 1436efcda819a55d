"""Exact model averaging, compared with fitting every model."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxsel._runtime import devices as sizes
from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.devices import ByDevice
from jaxsel._runtime.dispatch import track_execution
from jaxsel._runtime.precision import compute_context
from jaxsel.regression import GPrior, InformationCriterion, ModelSpace, factorise, subset_masks
from jaxsel.regression.averaging import branch_sums, branches
from jaxsel.regression.averaging.branches import Branches
from jaxsel.regression.averaging.exact import LatticePosterior, average_models
from jaxsel.regression.averaging.linear_fits import LinearFits
from jaxsel.regression.averaging.model_priors import Bernoulli, BetaBinomial
from jaxsel.regression.averaging.model_weights import HyperG, create_weight_function
from jaxsel.regression.averaging.posteriors import ListedPosterior
from tests.regression.averaging.reference import (
    compute_hyper_g_moments,
    compute_reference_average,
    generate_correlated_data,
)

PRIORS = {("g", 20.0): GPrior(20.0), ("hyper", 3.0, 30.0): HyperG(3.0, 30.0), ("k", 2.0): InformationCriterion(2.0)}


def assert_matches(posterior, expected):
    assert_allclose(posterior.inclusion, expected.inclusion, atol=1e-6)
    assert_allclose(posterior.log_evidence, expected.log_evidence, atol=1e-6)
    assert posterior.count == len(expected.models)
    mean, covariance = posterior.compute_moments()
    assert_allclose(mean, expected.coef, rtol=1e-6, atol=1e-7)
    assert_allclose(covariance, expected.covariance, rtol=1e-5, atol=1e-7)
    models, probabilities = posterior.find_top_models(3)
    best = np.argsort(-expected.probabilities)[:3]
    assert models.tolist() == expected.models[best].tolist()
    assert_allclose(probabilities, expected.probabilities[best], rtol=1e-5)


@settings(max_examples=12)
@given(st.integers(0, 999), st.sampled_from(list(PRIORS)), st.integers(0, 5), st.booleans(), st.booleans())
def test_lattice_and_listed_posteriors_match_reference(seed, prior, inner_terms, intercept, is_per_term):
    rng = np.random.default_rng(seed)
    widths = rng.choice([1, 1, 2, 3], 5)
    needs = np.zeros((5, 5), bool)
    needs[4, :2] = rng.random() < 0.5
    forced = {"force_in": [2][: rng.integers(2)], "force_out": [3][: rng.integers(3) // 2]}
    space = ModelSpace.of(widths, needs=needs, max_size=int(rng.integers(4, 12)), **forced)
    x, y = generate_correlated_data(seed, 30, widths.sum())
    weights = rng.uniform(0.5, 2, 30)
    probabilities = rng.uniform(0.1, 0.9, 5) if is_per_term else None
    expected = compute_reference_average(x, y, space, prior, probabilities, weights, intercept)
    fits = LinearFits(factorise(x, y, weights, intercept=intercept), space, create_weight_function(PRIORS[prior]))
    with pytest.MonkeyPatch.context() as patch, use_numpy(), track_execution("numpy"):
        patch.setattr(branches, "_INNER_TERM_COUNT", inner_terms)
        log_prior = (Bernoulli(probabilities) if is_per_term else BetaBinomial()).over(space.free)
        assert_matches(LatticePosterior(fits, log_prior, Branches.from_space(space)), expected)
        assert_matches(ListedPosterior(fits, log_prior, expected.models), expected)


@pytest.mark.parametrize("rows", [12, 200, 10**6])
@pytest.mark.parametrize(("a", "per_row"), [(3, False), (3, True), (2.1, True), (20, False)])
def test_hyper_g_quadrature_and_interpolation_match_adaptive_integral(rows, a, per_row):
    factor = factorise(*generate_correlated_data(0, 5, 1))
    factor = type(factor)(factor.triangle, factor.centre, factor.scale, np.array(rows + 1.0), factor.rows, True)
    prior = HyperG(a, rows if per_row else 1)
    with use_numpy():
        table = prior.for_many_models(factor, np.array(1e-6), 60)
        for size in (1, 2, 9, 60)[: 3 if rows < 60 else 4]:
            for residual in (1.0, 1 - size / rows, 1 / (1 + 5 * size / rows), 0.3, 1e-6):
                log_weight, mean, square = compute_hyper_g_moments(rows, size, residual, a, float(prior.scale))
                for weight_function, tolerance in ((prior, 2e-6), (table, 2e-4)):
                    actual = weight_function(factor, np.array(size), np.array(residual))
                    assert_allclose(actual, (log_weight, 1 - mean, 1 - 2 * mean + square), rtol=0, atol=tolerance)


@pytest.mark.parametrize("batch_element_count", [2**8, branches._BATCH_ELEMENT_COUNT.accelerator])
def test_compiled_batches_of_any_size_give_the_same_sums_and_draws(monkeypatch, batch_element_count):
    monkeypatch.setattr(branches, "_INNER_TERM_COUNT", 2)
    monkeypatch.setattr(branches, "_BATCH_ELEMENT_COUNT", ByDevice(batch_element_count, batch_element_count))
    x, y = generate_correlated_data(1, 40, 7)
    space = ModelSpace.of(7, max_size=4)
    expected = compute_reference_average(x, y, space, ("g", 20.0))
    with compute_context(), track_execution("jax" if batch_element_count > 2**8 else "numpy"):
        with use_numpy():
            prior = BetaBinomial().over(space.free)
        fits = LinearFits(factorise(x, y), space, create_weight_function(GPrior(20.0)))
        posterior = LatticePosterior(fits, prior, Branches.from_space(space))
    drawn = posterior.draw_models(np.random.default_rng(0), 40_000)
    assert_allclose((drawn[:, None] == expected.models).all(2).mean(0), expected.probabilities, atol=0.008)
    assert_matches(posterior, expected)


def test_the_accelerator_form_has_the_same_sums_and_gradient(x64, monkeypatch):
    x, y = generate_correlated_data(2, 30, 4)
    space = ModelSpace.of([1, 2, 1])

    def compute_trace(g):
        return average_models(factorise(x, y), space, GPrior(g)).covariance.trace()

    monkeypatch.setattr(branch_sums, "is_on_cpu", lambda: False)
    value, gradient = jax.jit(jax.value_and_grad(compute_trace))(20.0)
    lower, middle, upper = (
        compute_reference_average(x, y, space, ("g", g)).covariance.trace() for g in (19.99, 20.0, 20.01)
    )
    assert_allclose(value, middle)
    assert_allclose(gradient, (upper - lower) / 0.02, rtol=1e-5)


def test_an_accelerator_splits_a_large_space_into_fewer_branches(monkeypatch):
    monkeypatch.setattr(sizes, "get_platform", lambda: "gpu")
    assert [len(Branches.from_space(ModelSpace.of(count)).outer_masks) for count in (24, 25)] == [2**12, 2**11]


def test_average_models_supports_jit_vmap_and_grad(x64):
    x, y = generate_correlated_data(2, 30, 2)
    space = ModelSpace.of(2)

    def compute_outputs(parameters, y):
        a, probability = parameters
        average = average_models(factorise(x, y), space, HyperG(a, 30.0), Bernoulli(probability))
        return jax.numpy.append(average.inclusion, average.log_evidence), average

    def compute_reference(a, probability, y):
        expected = compute_reference_average(x, y, space, ("hyper", a, 30.0), np.full(2, probability))
        return np.append(expected.inclusion, expected.log_evidence), expected

    responses = np.stack([y, y + x[:, 1]])
    slopes, average = jax.jit(jax.vmap(jax.jacrev(compute_outputs, has_aux=True), (None, 0)))((3.0, 0.3), responses)
    for i, response in enumerate(responses):
        expected = compute_reference(3.0, 0.3, response)[1]
        assert_allclose(average.coef[i], expected.coef, rtol=1e-6)
        assert_allclose(average.covariance[i], expected.covariance, rtol=1e-5, atol=1e-9)
        for slope, (da, dp) in zip(slopes, 1e-4 * np.eye(2), strict=True):
            difference = (
                compute_reference(3 + da, 0.3 + dp, response)[0] - compute_reference(3 - da, 0.3 - dp, response)[0]
            )
            assert_allclose(slope[i], difference / 2e-4, atol=1e-5)


def test_average_models_preserves_float32_with_interpolated_weights(x64, monkeypatch):
    monkeypatch.setattr(branches, "_INNER_TERM_COUNT", 4)
    x, y = generate_correlated_data(3, 50, 13)
    with use_numpy():
        expected = average_models(factorise(x, y))
    actual = average_models(factorise(x.astype(np.float32), y.astype(np.float32)))
    assert {part.dtype for part in actual} == {np.dtype(np.float32)}
    assert_allclose(actual.inclusion, expected.inclusion, atol=2e-4)
    assert_allclose(actual.coef, expected.coef, atol=2e-3)


@pytest.mark.parametrize("prior", list(PRIORS))
@pytest.mark.parametrize("signal", [0, 8])
def test_skipped_branches_change_no_sum_and_are_searched_for_top_models(monkeypatch, prior, signal):
    monkeypatch.setattr(branches, "_INNER_TERM_COUNT", 2)
    x, y = generate_correlated_data(4, 60, 6)
    y = signal * (x / x.std(0)) @ [1, 0, 1, 0, 0, 0.5] + np.random.default_rng(0).normal(size=60)
    space = ModelSpace.of(6)
    expected = compute_reference_average(x, y, space, prior)
    fits = LinearFits(factorise(x, y), space, create_weight_function(PRIORS[prior]))
    with use_numpy():
        posterior = LatticePosterior(fits, BetaBinomial().over(space.free), Branches.from_space(space, fits.factor))
    assert np.isinf(posterior._masses.log_mass).any() == bool(signal)
    assert_matches(posterior, expected)
    assert_allclose(posterior.find_top_models(50)[1], np.sort(expected.probabilities)[::-1][:50], rtol=1e-5)


@pytest.mark.parametrize("gap", [1e-3, 1e-4, 1e-6])
def test_nearly_aliased_columns_are_averaged_accurately(gap):
    x, y = generate_correlated_data(5, 40, 6)
    x[:, 3:] = x[:, :3] + gap * x[:, 3:]
    space = ModelSpace.of(6)
    fits = LinearFits(factorise(x, y), space, create_weight_function(GPrior(20.0)))
    with use_numpy():
        prior = BetaBinomial().over(space.free)
        actual = LatticePosterior(fits, prior, Branches.from_space(space, fits.factor))
        expected = ListedPosterior(fits, prior, subset_masks(6))
    assert_allclose(actual.inclusion, expected.inclusion, atol=1e-7)
    se = np.sqrt(expected.compute_moments().covariance.diagonal())
    assert_allclose(actual.compute_moments().mean / se, expected.compute_moments().mean / se, atol=1e-6)
    assert_allclose(np.sqrt(actual.compute_moments().covariance.diagonal()), se, rtol=1e-5)


@given(st.integers(0, 999))
def test_has_over_matches_the_model_count(seed):
    rng = np.random.default_rng(seed)
    space = ModelSpace.of(rng.choice([1, 2, 5], 7), force_in=[0], force_out=[1], max_size=int(rng.integers(6, 20)))
    count = int(space.allows(subset_masks(7)).sum())
    assert not space.has_over(count)
    assert space.has_over(count - 1)
