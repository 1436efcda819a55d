"""Replicate weights: which columns are read, their degrees of freedom, and exported jackknives.

R's values are from survey 4.1.1, with the designs of test_estimate_against_r.py.
"""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsel
from tests.survey.towns import CALIBRATED, DESIGN, LONELY, REPLICATES, STAGES, STRATIFIED, TOWNS

FAY = REPLICATES | {"fay": 0.5}


@pytest.mark.parametrize(
    ("extra_column", "values"),
    [("rep", 1), ("rep_flag", STRATIFIED.w), ("repp1", STRATIFIED.w), ("rep99", 1), ("rep99", 100 * STRATIFIED.w)],
)
def test_pattern_that_matches_another_column_raises(extra_column, values):
    with pytest.raises(jaxsel.InputError, match=f"'{extra_column}'"):
        jaxsel.estimate("RMT85 ~ 1", **FAY | {"sample": STRATIFIED.assign(**{extra_column: values})})


def test_full_weight_numbered_zero_raises():
    sample = STRATIFIED.assign(rep16=STRATIFIED.rep0, rep0=STRATIFIED.w)
    with pytest.raises(jaxsel.InputError, match="'rep0' contains the full sample's weights"):
        jaxsel.estimate("RMT85 ~ 1", **FAY | {"sample": sample})


def test_summary_lists_the_matched_columns():
    assert "the 16 columns 'rep0', 'rep1', ..., 'rep15'" in jaxsel.estimate("RMT85 ~ 1", **FAY).notes[0]


def test_jk1_is_the_unstratified_jackknife():
    assert_allclose(jaxsel.estimate("RMT85 ~ 1", **REPLICATES, replicate_method="JK1").table.se, 52785.0239)


def test_jkn_reads_its_scales_from_the_weights():
    """svymean(~RMT85, as.svrepdesign(svydesign(~1, strata = ~REG, weights = ~w, data = s), "JKn", mse = TRUE))."""
    replicates = jaxsel.calibrate("~ 1", STRATIFIED, strata="REG", weights="w", variance="jackknife").replicate_weights
    sample = STRATIFIED.join(replicates.set_axis(range(71), axis=1).add_prefix("jk"))
    options = {"weights": "w", "replicate_weights": "jk*", "replicate_method": "JKn", "statistic": "mean"}
    assert_allclose(jaxsel.estimate("RMT85 ~ 1", sample, **options).table[["se", "df"]], [[95.93050552, 63]])
    with pytest.raises(jaxsel.InputError, match="replicate_scale"):
        jaxsel.estimate("RMT85 ~ 1", sample.assign(jk3=sample.jk3 * (1 + sample.P75 / 1000)), **options)


def test_domain_has_its_own_degrees_of_freedom():
    """sapply(1:8, function(k) degf(subset(reps(type = "Fay", rho = 0.5), REG == k)))."""
    assert jaxsel.estimate("RMT85 ~ 1", **FAY, by="REG").table.df.tolist() == [4, 7, 5, 6, 8, 6, 2, 4]


def test_difference_from_a_small_domain_has_few_degrees_of_freedom():
    sample = STRATIFIED.assign(is_small=STRATIFIED.REG == 7, y=np.random.default_rng(0).normal(size=71))
    table = jaxsel.estimate("y ~ 1", **FAY | {"sample": sample}, by="is_small", versus=False, statistic="mean").table
    assert 2 <= table.df.item() < 5


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("~ 1", DESIGN),
        ("~ kind + P75", CALIBRATED),
        ("~ kind + P75", {"sample": STRATIFIED[::3], "fpc": 284, "population": TOWNS, "calibration": "raking"}),
        ("~ P75", DESIGN | {"population": {"N": 284, "P75": 3000}}),
        ("~ P75", STAGES | {"population": TOWNS}),
        ("~ P75", CALIBRATED | {"sample": LONELY, "lonely": "adjust"}),
    ],
    ids=["stratified", "calibrated", "raked", "negative weights", "two stages", "lonely"],
)
def test_exported_jackknife_round_trips(formula, options):
    calibrated = jaxsel.calibrate(formula, **options, variance="jackknife")
    written = options["sample"].join(calibrated.weight_columns()).iloc[::-1]
    names = {"weights": "calibrated_weight", "replicate_weights": "calibrated_jackknife*"}
    for table_options in ({}, {"by": "large", "statistic": "mean"}):
        expected = calibrated.estimate("RMT85", **table_options).table[["estimate", "se", "df"]]
        for scale in ({}, {"replicate_method": "jackknife"}, {"replicate_scale": list(calibrated.replicate_scale)}):
            actual = jaxsel.estimate("RMT85 ~ 1", written, **names, **scale, **table_options).table
            pd.testing.assert_frame_equal(actual[expected.columns], expected)


def test_jackknife_module_includes_later_stages():
    actual = jaxsel.estimate("RMT85 ~ 1", **STAGES, variance=jaxsel.survey.Jackknife()).table.se
    assert_allclose(actual, 10595.0041)  # svytotal(~RMT85, d2)
