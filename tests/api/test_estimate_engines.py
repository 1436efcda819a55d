"""`calibrate` and `estimate` on both engines."""

import pytest
from numpy.testing import assert_allclose

import jaxsel
from jaxsel._runtime.kernels import use_low_optimization
from tests.survey.towns import CALIBRATED, DESIGN, REPLICATES, TOWNS

CASES = {
    "folds": ("RMT85 ~ P75 + CS82", CALIBRATED | {"criterion": "aic"}),
    "exhaustive": ("RMT85 ~ P75 + CS82", CALIBRATED | {"criterion": "bic", "search": "exhaustive"}),
    "replicates": ("RMT85 ~ P75", REPLICATES | {"fay": 0.5, "population": TOWNS, "calibration": "raking"}),
    "jackknife": ("RMT85 ~ 1", DESIGN | {"variance": "jackknife", "statistic": "median"}),
}


@pytest.mark.parametrize("case", CASES)
def test_engines_agree(case, compilations):
    formula, options = CASES[case]
    expected = jaxsel.estimate(formula, **options, engine="numpy")
    assert (expected.engine, compilations) == ("numpy", [])
    with use_low_optimization():
        actual = jaxsel.estimate(formula, **options, engine="jax")
    assert actual.engine == "jax"
    assert_allclose(actual.table, expected.table, rtol=1e-7)
    assert_allclose(actual.weights, expected.weights, rtol=1e-9)


@use_low_optimization()
def test_ridge_calibration_and_variance_are_each_one_program(compilations):
    table_options = {"by": "large", "statistic": "mean"}
    expected = jaxsel.estimate("RMT85 ~ kind + P75", **CALIBRATED, ridge=0.1, **table_options, engine="numpy")
    assert compilations == []
    calibrated = jaxsel.calibrate("~ kind + P75", **CALIBRATED, ridge=0.1, engine="jax")
    assert (calibrated.engine, compilations) == ("jax", ["jit(weigh)"])
    assert calibrated.estimate("RMT85", engine="numpy").engine == "numpy"
    actual = calibrated.estimate("RMT85", **table_options)
    assert (actual.engine, compilations) == ("jax", ["jit(weigh)", "jit(compute_precisions)"])
    assert_allclose(actual.table, expected.table, rtol=1e-7)
    assert_allclose(actual.weights, expected.weights, rtol=1e-9)
