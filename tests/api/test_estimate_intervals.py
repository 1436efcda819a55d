"""Intervals for skewed variables, counts and domains of zeros, and the design effect."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import jaxsel
from tests.survey.towns import CALIBRATED, DESIGN, REPLICATES, STAGES, STRATIFIED, TOWNS


@pytest.mark.parametrize("sign", [1, -1])
def test_interval_is_asymmetric_in_the_direction_of_skewness(sign):
    sample = pd.DataFrame({"y": sign * np.random.default_rng(0).lognormal(size=60)})
    row = jaxsel.estimate("y ~ 1", sample, fpc=1000).table.iloc[0]
    g = 1.5 * abs(scipy.stats.skew(sample.y)) / np.sqrt(60)
    t = scipy.stats.t.ppf(0.975, 59)
    expected = np.sort(row.estimate + sign * row.se * np.array([-t, np.expm1(g * t) / g]))
    assert_allclose([row.lower, row.upper], expected)


@pytest.mark.parametrize("options", [DESIGN, STAGES, REPLICATES | {"fay": 0.5}])
def test_every_design_allows_for_skewness(options):
    row = jaxsel.estimate("REV84 ~ 1", **options).table.iloc[0]
    assert row.upper - row.estimate > 1.05 * (row.estimate - row.lower)


def test_linearized_interval_is_symmetric():
    table = jaxsel.estimate("RMT85 ~ P75", **CALIBRATED, variance="linearized", by="REG").table
    assert_allclose(table.upper - table.estimate, table.estimate - table.lower)


def test_skewed_total_covers():
    """Each of 600 domains is a simple random sample of 40 towns. The t interval covers 0.69."""
    rows = np.random.default_rng(0).permuted(np.tile(np.arange(284), (600, 1)), axis=1)[:, :40]
    sample = pd.DataFrame({"y": TOWNS.RMT85.to_numpy()[rows.ravel()], "draw": np.repeat(np.arange(600), 40), "N": 284})
    table = jaxsel.estimate("y ~ 1", sample, strata="draw", fpc="N", by="draw").table
    assert (table.lower.le(TOWNS.RMT85.sum()) & table.upper.ge(TOWNS.RMT85.sum())).mean() > 0.85


def test_interval_of_a_tiny_domain_stays_bounded():
    table = jaxsel.estimate("RMT85 ~ 1", **DESIGN, where="LABEL < 6").table
    assert table.df.item() == 1
    assert table.upper.item() < table.estimate.item() + 7 * 12.71 * table.se.item()


@pytest.mark.parametrize("variance", ["auto", "linearized", "jackknife"])
def test_lower_limit_of_a_count_is_not_negative(variance):
    assert jaxsel.estimate("I(P85 > 400) ~ 1", **DESIGN, variance=variance).table.lower.item() == 0


@pytest.mark.parametrize("options", [{}, {"statistic": "mean"}, {"statistic": "ratio", "denominator": "P85"}])
def test_domain_of_zeros_has_an_interval(options):
    sample = STRATIFIED.assign(y=STRATIFIED.RMT85 * (STRATIFIED.REG != 2))
    table = jaxsel.estimate("y ~ 1", **DESIGN | {"sample": sample}, by="REG", **options).table
    assert table.lower[2] == 0 < table.upper[2] < table.upper.max()


def test_domain_of_zeros_in_a_census_has_no_error():
    sample = pd.DataFrame({"y": [0, 0, 0, 2, 5, 9], "h": list("aaabbb"), "N": [3, 3, 3, 30, 30, 30]})
    assert jaxsel.estimate("y ~ 1", sample, strata="h", fpc="N", by="h").table.upper["a"] == 0


@pytest.mark.parametrize("mean_weight", [0.01, 1, 1.05, 1.6])
def test_design_effect_of_normalised_weights(mean_weight):
    """deff(svymean(~RMT85, svydesign(~1, weights = ~u, data = s), deff = "replace"))."""
    sample = STRATIFIED.assign(u=STRATIFIED.w * mean_weight / STRATIFIED.w.mean())
    assert_allclose(jaxsel.estimate("RMT85 ~ 1", sample, weights="u", statistic="mean").table.deff, 1.002537276)


@pytest.mark.parametrize("variance", ["auto", "linearized", "jackknife"])
def test_separated_logistic_model_raises(variance):
    options = {"sample": STRATIFIED[::3], "population": TOWNS, "family": "binomial", "variance": variance}
    with pytest.raises(jaxsel.InputError, match="separate"):
        jaxsel.estimate("large ~ P85", **options)
    assert jaxsel.estimate("large ~ P85", **options, ridge=0.01).table.se.item() > 1
