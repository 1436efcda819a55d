"""Targets on another scale than the weights, and population tables with two readings."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsel
from tests.survey.towns import DESIGN, STRATIFIED, TOWNS

SHARES = pd.Series({"left": 0.3, "mixed": 0.45, "right": 0.25})


@pytest.mark.parametrize("size", [71, 72, 100])
@pytest.mark.parametrize("as_table", [False, True])
def test_relative_targets_give_no_finite_population_correction(size, as_table):
    targets = size * SHARES.rename_axis("kind") if as_table else {"kind": size * SHARES}
    actual = jaxsel.estimate("RMT85 ~ kind", STRATIFIED, population=targets, statistic="mean")
    options = {"population": {"kind": 1e12 * SHARES}, "statistic": "mean"}
    assert_allclose(actual.table, jaxsel.estimate("RMT85 ~ kind", STRATIFIED, **options).table)
    assert "no finite population correction" in actual.notes[0]


def test_explicit_size_keeps_its_finite_population_correction():
    expected = jaxsel.estimate("RMT85 ~ 1", STRATIFIED, fpc=100, population=100).table
    assert_allclose(jaxsel.estimate("RMT85 ~ 1", STRATIFIED, population=100).table, expected)


@pytest.mark.parametrize("weight_scale", [1e-9, 1e-4, 1e9])
def test_raking_does_not_depend_on_the_scale_of_the_weights(weight_scale):
    options = {"population": TOWNS, "weights": "w", "calibration": "raking"}
    expected = jaxsel.calibrate("~ kind + large + P75", STRATIFIED, **options)
    actual = jaxsel.calibrate("~ kind + large + P75", STRATIFIED.assign(w=STRATIFIED.w * weight_scale), **options)
    assert_allclose(actual.weights, expected.weights)
    assert_allclose(actual.estimate("RMT85").table.se, expected.estimate("RMT85").table.se)


@pytest.mark.parametrize("in_list", [False, True])
def test_counts_of_an_integer_code_need_a_declaration(in_list):
    counts = TOWNS.value_counts("REG")
    options = DESIGN | {"population": [counts, {"N": 284}] if in_list else counts}
    with pytest.raises(jaxsel.InputError, match=r"C\(REG\)"):
        jaxsel.calibrate("~ REG", **options)
    assert_allclose(jaxsel.calibrate("~ I(REG)", **options).weights @ STRATIFIED.REG, TOWNS.REG.sum())
    weights = jaxsel.calibrate("~ C(REG)", **options).weights
    assert_allclose(weights.groupby(STRATIFIED.REG).sum(), counts.sort_index())


@pytest.mark.parametrize("reference_weights", [1000.0, np.linspace(0.5, 1.5, 284)])
def test_reference_sample_requires_population_weights(reference_weights):
    with pytest.raises(jaxsel.InputError, match=r"population_weights='w'"):
        jaxsel.calibrate("~ kind", **DESIGN, population=TOWNS.assign(w=reference_weights))


@pytest.mark.parametrize(
    "frame_weights",
    [
        STRATIFIED.w,
        STRATIFIED.w.reindex(TOWNS.index, fill_value=2) / 4,
        TOWNS.REG.map(STRATIFIED.groupby("REG").w.first()),
    ],
)
def test_sampling_frame_may_hold_design_weights(frame_weights):
    actual = jaxsel.calibrate("~ kind", **DESIGN, population=TOWNS.assign(w=frame_weights)).weights
    assert_allclose(actual, jaxsel.calibrate("~ kind", **DESIGN, population=TOWNS).weights)


def test_totals_may_be_decimals():
    weights = jaxsel.calibrate("~ P75", **DESIGN, population={"N": Decimal(284), "P75": Decimal("8182.5")}).weights
    assert_allclose(weights @ STRATIFIED.P75, 8182.5)


@pytest.mark.parametrize(
    ("options", "name", "value"),
    [({}, "population", "284"), ({}, "fpc", "284"), ({"probabilities": "chance"}, "response_rate", "0.5")],
)
def test_scalar_option_may_be_a_decimal(options, name, value):
    actual = jaxsel.estimate("RMT85 ~ 1", STRATIFIED, **options, **{name: Decimal(value)}).table
    assert_allclose(actual, jaxsel.estimate("RMT85 ~ 1", STRATIFIED, **options, **{name: float(value)}).table)


@pytest.mark.parametrize(
    ("total", "expected"),
    [
        (list(TOWNS.P75), "an object of type list"),
        (TOWNS.P75.to_numpy(), "an object of type ndarray"),
        (Decimal("sNaN"), "sNaN"),
        (np.inf, "inf"),
        ("many", "'many'"),
    ],
)
def test_invalid_total_is_reported_without_row_values(total, expected):
    with pytest.raises(jaxsel.InputError, match=rf"must be a finite number, not {expected}\.$"):
        jaxsel.calibrate("~ P75", **DESIGN, population={"N": 284, "P75": total})
