"""Calibration on factors with many levels, against the dense design matrix."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsel
from jaxsel._analysis.samples import sparse_margins
from jaxsel._runtime.kernels import use_low_optimization


def make_table(row_count, level_count, seed):
    rng = np.random.default_rng(seed)
    county = np.arange(row_count) % level_count
    x = rng.normal(1000, 5, row_count)
    columns = {"county": county, "state": county // 4, "sex": np.arange(row_count) // level_count % 2, "x": x}
    table = pd.DataFrame(columns).astype({"county": "category", "state": "category", "sex": "category"})
    y = x / 5 + county % 3 + rng.normal(size=row_count)
    return table.assign(y=y, psu=rng.integers(0, 40, row_count), stratum=rng.integers(0, 3, row_count))


POPULATION = make_table(3000, 12, 0)
SAMPLE = make_table(300, 12, 1).assign(w=np.random.default_rng(2).uniform(5, 15, 300))
OPTIONS = {"sample": SAMPLE, "population": POPULATION, "weights": "w"}


def calibrate_sparse_and_dense(monkeypatch, formula, **options):
    dense = jaxsel.calibrate(formula, **OPTIONS | options | {"engine": "numpy"})
    monkeypatch.setattr(sparse_margins, "MAX_DENSE_ELEMENT_COUNT", 0)
    monkeypatch.setattr(sparse_margins, "MAX_DENSE_COLUMNS_PER_ENTRY", 0)
    return jaxsel.calibrate(formula, **OPTIONS | options), dense


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("~ county", {"calibration": "raking"}),
        ("~ 0 + county", {}),
        ("~ sex + county + x", {"calibration": "raking", "cluster": "psu", "strata": "stratum"}),
        ("~ state + county + poly(x, 2)", {"calibration": "logit", "bounds": (0.3, 3)}),
        ("~ state * sex + county", {"population": POPULATION.value_counts(["state", "county", "sex"])}),
        ("~ sex + county + x", {"calibration": "raking", "cluster": "psu", "engine": "jax"}),
    ],
)
@use_low_optimization()
def test_sparse_and_dense_calibrations_agree(monkeypatch, formula, options):
    actual, expected = calibrate_sparse_and_dense(monkeypatch, formula, **options)
    assert (actual.variance, expected.variance) == ("leverage-corrected", "crossfit")
    assert_allclose(actual.weights, expected.weights, rtol=1e-7)
    pd.testing.assert_frame_equal(actual.table, expected.table, atol=1e-6)
    assert_allclose(actual.estimate("y").table.se, expected.estimate("y").table.se, rtol=0.03)
    table_options = {"by": "stratum", "versus": 0, "statistic": "mean", "variance": "linearized"}
    assert_allclose(actual.estimate("y", **table_options).table, expected.estimate("y", **table_options).table, 1e-6)


@pytest.mark.parametrize("variance", ["jackknife", "crossfit"])
def test_other_variance_methods_agree(monkeypatch, variance):
    actual, expected = calibrate_sparse_and_dense(monkeypatch, "~ county + sex", cluster="psu", variance=variance)
    assert_allclose(actual.estimate("y").table, expected.estimate("y").table, rtol=1e-6)


def test_replicate_without_a_level_matches_the_size(monkeypatch):
    replicates = {f"r{level}": SAMPLE.w * (SAMPLE.county != level) for level in range(4)}
    options = {"sample": SAMPLE.assign(**replicates), "replicate_weights": "r*", "replicate_method": "jackknife"}
    calibrated = calibrate_sparse_and_dense(monkeypatch, "~ county + sex", **options)[0]
    assert_allclose(calibrated.replicate_weights.sum(), 3000)
    assert calibrated.estimate("y").table.se.item() > 0


def test_conflicting_margins_raise(monkeypatch):
    calibrate_sparse_and_dense(monkeypatch, "~ county")
    targets = {"county": dict.fromkeys(range(12), 250), "state": {0: 1200, 1: 800, 2: 1000}}
    with pytest.raises(jaxsel.InputError, match=r"missed 'state\[0\]' by -200"):
        jaxsel.calibrate("~ county + state", **OPTIONS | {"population": targets})


def test_raking_on_many_levels_needs_no_matrix_of_rows_by_levels():
    sample = make_table(30_000, 1500, 3).assign(w=10.0)
    counts = pd.Series(np.random.default_rng(4).uniform(100, 300, 1500))
    targets = {"county": counts, "sex": {0: 0.4 * counts.sum(), 1: 0.6 * counts.sum()}}
    tracemalloc.start()
    result = jaxsel.estimate("y ~ county + sex", sample, population=targets, weights="w", calibration="raking")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 30_000 * 1500
    assert_allclose(result.weights, counts.to_numpy()[sample.county] / 10 * np.where(sample.sex, 0.6, 0.4))
