import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given, settings
from numpy.testing import assert_allclose

from jaxsel import regression
from tests.references import ReferenceDesign, make_regression_data, seeds

pytestmark = pytest.mark.usefixtures("x64")

LONGLEY = np.array(
    [
        [60323, 83.0, 234289, 2356, 1590, 107608, 1947],
        [61122, 88.5, 259426, 2325, 1456, 108632, 1948],
        [60171, 88.2, 258054, 3682, 1616, 109773, 1949],
        [61187, 89.5, 284599, 3351, 1650, 110929, 1950],
        [63221, 96.2, 328975, 2099, 3099, 112075, 1951],
        [63639, 98.1, 346999, 1932, 3594, 113270, 1952],
        [64989, 99.0, 365385, 1870, 3547, 115094, 1953],
        [63761, 100.0, 363112, 3578, 3350, 116219, 1954],
        [66019, 101.2, 397469, 2904, 3048, 117388, 1955],
        [67857, 104.6, 419180, 2822, 2857, 118734, 1956],
        [68169, 108.4, 442769, 2936, 2798, 120445, 1957],
        [66513, 110.8, 444546, 4681, 2637, 121950, 1958],
        [68655, 112.6, 482704, 3813, 2552, 123366, 1959],
        [69564, 114.2, 502601, 3931, 2514, 125368, 1960],
        [69331, 115.7, 518173, 4806, 2572, 127852, 1961],
        [70551, 116.9, 554894, 4007, 2827, 130081, 1962],
    ]
)


def build_factor(data, convert=np.asarray):
    return regression.factorise(convert(data.drop(columns="y").to_numpy()), convert(data.y.to_numpy()))


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_longley_matches_nist(convert):
    coef, rss = regression.least_squares(regression.factorise(convert(LONGLEY[:, 1:]), convert(LONGLEY[:, 0])))
    certified = [-3482258.63459582, 15.0618722713733, -0.358191792925910e-1, -2.02022980381683, -1.03322686717359]
    assert_allclose(coef, [*certified, -0.511041056535807e-1, 1829.15146461355], rtol=1e-11)
    assert_allclose(rss, 836424.055505915, rtol=1e-11)


def test_tall_table_is_factored_in_blocks():
    data = make_regression_data(0, 9000, 3)
    assert_allclose(
        regression.least_squares(build_factor(data))[0], ReferenceDesign("y ~ .", data).fit(["x0", "x1", "x2"])[0]
    )


@settings(max_examples=5)
@given(seeds)
def test_risks_match_the_hat_matrix(seed):
    data = make_regression_data(seed, 30, 9, correlation=0.999)
    factor, design = build_factor(data), ReferenceDesign("y ~ .", data)
    draws = regression.draw_posterior(jax.random.key(seed), factor, 7)
    masks = regression.subset_masks(9)
    named = regression.Draws(pd.DataFrame(draws.coef, columns=design.names), np.asarray(draws.sigma))
    expected = design.compute_risks([list(data.columns[:-1][mask]) for mask in masks], named, 2.0)
    assert_allclose(regression.subset_risks(factor, draws, 2.0), expected, rtol=1e-9)
    assert_allclose(regression.model_risks(factor, draws, masks[::37], 2.0), expected[:, ::37], rtol=1e-9)


@pytest.mark.parametrize("rows", [5, 12, 5000])
def test_draws_follow_the_posterior(rows):
    data = make_regression_data(1, rows, 3)
    design = ReferenceDesign("y ~ .", data)
    coef, rss = design.fit(design.columns)
    draws = regression.draw_posterior(jax.random.key(0), build_factor(data), 50_000)
    assert scipy.stats.kstest(rss / draws.sigma**2, "chi2", (rows - 4,)).pvalue > 1e-3
    whitened = np.asarray((draws.coef - coef) / draws.sigma[:, None]) @ np.linalg.qr(design.x)[1].T
    assert_allclose(whitened.T @ whitened / 50_000, np.eye(4), atol=0.025)


def test_mean_risk_matches_closed_form():
    data = make_regression_data(2, 20, 3)
    factor, design = build_factor(data), ReferenceDesign("y ~ .", data)
    risks = regression.subset_risks(factor, regression.draw_posterior(jax.random.key(0), factor, 50_000))
    rss = np.array([design.fit(list(data.columns[:-1][mask]))[1] for mask in regression.subset_masks(3)])
    error = np.abs(risks.mean(0) - (4 + (rss - rss[-1]) / (rss[-1] / 16)))
    assert (error <= 4 * risks.std(0) / 50_000**0.5 + 1e-9).all()


def test_draw_is_independent_of_draw_count():
    factor = build_factor(make_regression_data(3, 30, 3))
    short_run, long_run = (regression.draw_posterior(jax.random.key(0), factor, count) for count in (7, 50_000))
    assert_allclose(short_run.coef, long_run.coef[:7])


def test_pipeline_runs_under_jit_vmap_and_grad_in_float32():
    data = make_regression_data(4, 30, 3)
    x, y = data.drop(columns="y").to_numpy(np.float32), data.y.to_numpy(np.float32)

    def compute_mean_risks(y, penalty):
        factor = regression.factorise(x, y)
        return regression.subset_risks(factor, regression.draw_posterior(jax.random.key(0), factor, 20), penalty).mean(
            0
        )

    with jax.enable_x64(False):
        batch = jax.jit(jax.vmap(compute_mean_risks, (0, None)))(np.stack([y, 2 * y]), 1.0)
        slope = jax.jit(jax.grad(lambda y, penalty: compute_mean_risks(y, penalty).sum(), 1))(y, 1.0)
    assert batch.dtype == np.float32
    assert_allclose(batch, [compute_mean_risks(y.astype(float), 1.0)] * 2, rtol=1e-4)
    assert_allclose(slope, 8 + 12, rtol=1e-6)
