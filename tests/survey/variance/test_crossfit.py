"""The default standard error against its definition, with a refit for each unit and matrices of units by rows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxsel
from jaxsel import survey
from jaxsel.survey.variance.held_out import RETAINED_WEIGHT_FRACTION
from tests.references import make_regression_data, seeds
from tests.survey.towns import CALIBRATED, TOWNS

COLUMNS = ["x0", "x1", "x2", "x3"]
OPTIONS = {"weights": "d", "strata": "h", "cluster": "unit", "fpc": "units"}


class SequentialFolds(survey.Folds):
    """Deterministic folds, which the reference implementation can reproduce."""

    def __call__(self, turn, influence):
        return np.arange(len(turn)) % self.count


def draw_sample(seed, rows_per_unit):
    units = make_regression_data(seed, 600, 4)
    unit = np.arange(24 * rows_per_unit) // rows_per_unit
    weights = np.where(unit < 16, np.random.default_rng(seed).uniform(0.5, 1.5, len(unit)) * 800 / len(unit), 1)
    sample = units.head(len(unit)).assign(unit=unit, h=unit // 8, d=weights, units=np.array([200, 20, 8])[unit // 8])
    return units, sample


def build_design_matrix(sample, weights):
    """C, for which the design's variance of residuals e is |C e|^2."""
    member = pd.get_dummies(sample.unit).to_numpy(float).T
    stratum = np.arange(24) // 8
    scale = np.sqrt((1 - 8 / sample.groupby("unit").units.first().to_numpy()) * 8 / 7)
    return scale[:, None] * (np.eye(24) - (stratum[:, None] == stratum) / 8) @ member * weights


def build_residual_matrix(sample, get_columns, ridge):
    """M, for which the residuals from fits without each unit are M y."""
    d = sample.d.to_numpy()
    matrix = np.eye(len(sample))
    for unit in range(24):
        x = np.column_stack([np.ones(len(sample)), sample[get_columns(unit)]])
        penalty = ridge * np.diag(d @ (x - d @ x / d.sum()) ** 2)
        is_own = (sample.unit == unit).to_numpy()
        weighted = x.T * d * np.where(is_own, RETAINED_WEIGHT_FRACTION, 1)
        matrix[is_own] -= x[is_own] @ np.linalg.solve(weighted @ x + penalty, weighted)
    return matrix


@given(seeds, st.sampled_from([1, 3]), st.sampled_from([None, "aic"]), st.sampled_from([0, 0.2]))
def test_variance_and_degrees_of_freedom(seed, rows_per_unit, criterion, ridge):
    units, sample = draw_sample(seed, rows_per_unit)
    model = {"criterion": criterion, "ridge": ridge, "folds": criterion and SequentialFolds(3)}
    result = jaxsel.estimate("y ~ x0 + x1 + x2 + x3", sample, population=units, **OPTIONS, **model)
    chosen = [COLUMNS] * 3
    if criterion:
        parts = (sample[sample.unit % 3 != fold] for fold in range(3))
        search = {"search": "forward", "criterion": criterion, "weights": "d"}
        chosen = [jaxsel.select("y ~ x0 + x1 + x2 + x3", part, **search).terms for part in parts]
    weights = result.weights.to_numpy()
    a = build_design_matrix(sample, weights) @ build_residual_matrix(sample, lambda unit: chosen[unit % 3], ridge)
    u = a @ sample.y.to_numpy()
    b = a @ a.T
    variance = u @ u * ((1 - 8 / sample.units) @ weights**2) / np.trace(b)
    df = min(14, np.trace(b) ** 2 / (b**2).sum(), 2 * (u @ u) ** 2 / ((u**4).sum() - (u @ u) ** 2 / 16))
    assert_allclose(result.table[["se", "df"]].iloc[0], [variance**0.5, df], rtol=1e-9 if rows_per_unit == 1 else 0.02)


def test_calibrating_on_the_strata_changes_neither_the_estimate_nor_its_error():
    pairs = TOWNS.groupby("REG").head(2)
    design = {"strata": "REG", "fpc": "region_size"}
    uncalibrated = jaxsel.estimate("RMT85 ~ 1", pairs, **design).table
    calibrated = jaxsel.estimate("RMT85 ~ C(REG)", pairs, population=TOWNS, **design).table
    assert_allclose(calibrated[["estimate", "se"]], uncalibrated[["estimate", "se"]])


def test_uncalibrated_estimate_uses_design_variance():
    options = CALIBRATED | {"population": None, "statistic": "mean", "by": "kind"}
    result = jaxsel.estimate("RMT85 ~ 1", **options)
    assert result.variance == "linearized"
    expected = jaxsel.estimate("RMT85 ~ 1", **options, variance="linearized").table
    assert result.table[["estimate", "se", "df"]].equals(expected[["estimate", "se", "df"]])


@pytest.mark.parametrize("options", [{}, {"criterion": "aic"}, {"calibration": "raking"}, {"variance": "jackknife"}])
def test_calibrated_total_has_zero_standard_error(options):
    weights = jaxsel.calibrate("REV84 ~ large + P75", **CALIBRATED, **options)
    margins = weights.estimate(weights.terms).table
    assert len(margins) and (margins.se == 0).all()


def test_mean_equals_total_divided_by_calibrated_size():
    weights = jaxsel.calibrate("RMT85 ~ kind + P75 + CS82", **CALIBRATED, criterion="aic")
    total, mean = (weights.estimate("RMT85", statistic=statistic).table for statistic in ("total", "mean"))
    assert_allclose(mean[["estimate", "se", "df"]] * [284, 284, 1], total[["estimate", "se", "df"]])


def test_standard_error_is_insensitive_to_the_seed():
    sample = TOWNS.sample(100, random_state=0)
    formula = "RMT85 ~ P85 + P75 + CS82 + SS82 + S82 + ME84 + REV84"
    errors = [jaxsel.estimate(formula, sample, population=TOWNS, criterion="aic", seed=s).table.se for s in range(4)]
    assert np.std(errors) < 0.05 * np.mean(errors)


@pytest.mark.parametrize("denominator", ["one", "w"])
def test_domain_ratio_variance_has_small_sample_correction(denominator):
    units, sample = draw_sample(0, 1)
    sample = sample.assign(one=1.0, w=np.exp(sample.x3 / 3), inside=sample.unit % 3 == 0)
    weights = jaxsel.calibrate("~ x0 + x1", sample, population=units, **OPTIONS)
    x = (sample[denominator] * sample.inside).to_numpy()
    w = (weights.weights * sample.inside).to_numpy()
    a = build_design_matrix(sample, weights.weights.to_numpy()) @ build_residual_matrix(
        sample, lambda unit: ["x0", "x1"], 0
    )
    a = a * sample.inside.to_numpy()
    centring = np.eye(24) - np.outer(x, w) / (w @ x)
    share = ((a @ centring) ** 2).sum() / (a**2).sum()
    linearized = sample.assign(z=centring @ sample.y.to_numpy() / (w @ x))
    total = jaxsel.estimate("z ~ x0 + x1", linearized, population=units, **OPTIONS, where="inside").table
    ratio = weights.estimate("y", statistic="ratio", denominator=denominator, where="inside").table
    assert share < 0.99
    assert_allclose(ratio.se, total.se / share**0.5)


def test_a_difference_from_a_small_domain_has_few_degrees_of_freedom():
    units = make_regression_data(0, 600, 2).assign(y=np.resize([-1.0, 1.0], 600), is_small=np.arange(600) < 4)
    options = {"population": units, "statistic": "mean", "by": "is_small", "versus": False}
    assert 3 <= jaxsel.estimate("y ~ x0", units.head(200), **options).table.df.item() < 3.2
