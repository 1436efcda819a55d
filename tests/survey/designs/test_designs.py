from collections import Counter
from math import comb

import jax
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxsel import survey
from jaxsel.survey.designs import floyd, pps
from jaxsel.survey.designs.allocation import allocate_sample, compute_inclusion_probabilities, compute_neyman_shares
from jaxsel.survey.designs.base import pad_design
from tests.references import compile_with_low_optimization

pytestmark = pytest.mark.usefixtures("x64")
SAMPLE_COUNT = 10_000
STRATA = np.arange(30) % 3
SIZE = np.random.default_rng(0).lognormal(size=30) * np.where(np.arange(30) == 4, 50, 1)


def draw_samples(design, count=SAMPLE_COUNT):
    keys = jax.random.split(jax.random.key(0), count)
    draw = compile_with_low_optimization(jax.vmap(lambda key: design.draw(key)), keys)
    return jax.device_get(draw(keys))


@pytest.mark.parametrize(("size", "n"), [(9, 7)])
def test_every_simple_random_sample_is_equally_likely(size, n):
    sample_counts = Counter(frozenset(rows) for rows in draw_samples(survey.SimpleRandom(size, n)).rows.tolist())
    assert {len(rows) for rows in sample_counts} == {n}
    assert len(sample_counts) == comb(size, n)
    assert scipy.stats.chisquare(list(sample_counts.values())).pvalue > 1e-3


@pytest.mark.parametrize(
    "design",
    [
        survey.Stratified(STRATA, [2, 10, 5]),
        survey.RandomisedSystematic(SIZE, [3, 5, 4], STRATA),
        survey.TwoStage(np.arange(30) ** 2 // 100, survey.SimpleRandom(9, 3), 3),
        survey.ProportionalToSize(SIZE, [3, 5, 4], STRATA),
        survey.Clustered(np.arange(30) ** 2 // 100, survey.SimpleRandom(9, 3)),
    ],
)
def test_weights_are_inverse_inclusion_probabilities(design):
    drawn = draw_samples(design)
    is_real = drawn.weights > 0
    assert all(len(set(rows[real])) == real.sum() for rows, real in zip(drawn.rows[:500], is_real, strict=False))
    frequency, probability = np.bincount(drawn.rows[is_real]) / SAMPLE_COUNT, np.zeros(30)
    probability[drawn.rows[is_real]] = 1 / drawn.weights[is_real]
    assert (
        np.abs(frequency - probability) <= 4.5 * np.sqrt(probability * (1 - probability) / SAMPLE_COUNT) + 1e-12
    ).all()


def test_accelerator_path_draws_equal_samples_with_one_while_loop(monkeypatch):
    expected = draw_samples(survey.Stratified(STRATA, [2, 10, 9]), 500).rows
    monkeypatch.setattr(floyd, "is_on_cpu", lambda: False)
    design = survey.Stratified(STRATA, [2, 10, 9])
    assert (draw_samples(design, 500).rows == expected).all()
    assert str(jax.make_jaxpr(lambda key: design.draw(key).rows)(jax.random.key(0))).count("while[") == 1


def test_non_certainty_probabilities_are_proportional_to_size():
    probabilities = compute_inclusion_probabilities(SIZE, 9)
    assert probabilities[4] == 1
    assert_allclose(probabilities.sum(), 9)
    assert np.ptp((probabilities / SIZE)[probabilities < 1]) < 1e-12


def test_variance_estimator_is_unbiased_for_two_stratified_stages():
    design = survey.TwoStage(np.arange(30) // 5, survey.Stratified(np.arange(6) % 2, [2, 2]), 3)
    drawn, y = draw_samples(design), np.log(SIZE)
    variances = jax.jit(jax.vmap(survey.design_variance))(y[drawn.rows], drawn)
    clusters = y.reshape(6, 5)
    between = 9 * (1 - 2 / 3) * clusters.sum(1).reshape(3, 2).var(0, ddof=1).sum() / 2
    within = 3 / 2 * 25 * (1 - 3 / 5) * clusters.var(1, ddof=1).sum() / 3
    assert_allclose([variances.mean(), (y[drawn.rows] * drawn.weights).sum(1).var()], between + within, rtol=0.05)


def test_pps_joint_probabilities_match_random_order_reference():
    size = np.array([1.0, 2, 3, 4, 5, 6])
    rng = np.random.default_rng(0)
    orders = rng.permuted(np.tile(np.arange(6), (40_000, 1)), axis=1)
    ends = np.cumsum(size[orders] / 7, axis=1)
    points = rng.random((40_000, 1)) + np.arange(3)
    expected = np.take_along_axis(orders, (ends[:, None] < points[..., None]).sum(2), 1)

    def compute_joint_probabilities(rows):
        is_drawn = np.eye(6)[rows].sum(1)
        return is_drawn.T @ is_drawn / len(rows)

    assert_allclose(
        compute_joint_probabilities(draw_samples(survey.RandomisedSystematic(size, 3)).rows),
        compute_joint_probabilities(expected),
        atol=0.02,
    )


def test_blocks_preserve_probabilities_and_padding_preserves_samples(monkeypatch):
    monkeypatch.setattr(pps, "_MIN_BLOCK_COUNT", 8)
    design = survey.RandomisedSystematic(SIZE, [2, 2], np.arange(30) % 2)
    assert len(design.block_starts) < 20
    rows = draw_samples(design).rows
    assert_allclose(np.bincount(rows.ravel()) / SAMPLE_COUNT, design.probabilities, atol=0.02)
    assert (draw_samples(pad_design(design), 100).rows[:, :4] == rows[:100]).all()


@given(st.lists(st.tuples(st.integers(1, 30), st.floats(0.01, 100)), min_size=1, max_size=6), st.floats(0, 1))
def test_allocation_matches_rounded_bounded_optimum(strata, share):
    sizes, shares = map(np.array, zip(*strata, strict=True))
    min_counts = np.minimum(sizes, 2)
    n = int(min_counts.sum() + share * (sizes - min_counts).sum())
    low, high = 0.0, 1e4
    for _ in range(80):
        middle = (low + high) / 2
        low, high = (middle, high) if np.clip(middle * shares, min_counts, sizes).sum() < n else (low, middle)
    counts = allocate_sample(n, shares, min_counts, sizes)
    assert counts.sum() == n
    assert (np.abs(counts - np.clip(high * shares, min_counts, sizes)) < 1).all()


def test_neyman_shares_are_counts_times_standard_deviations():
    expected = [10 * SIZE[stratum == STRATA].std(ddof=1) for stratum in range(3)]
    assert_allclose(compute_neyman_shares(SIZE, STRATA, np.ones(30)), expected)
