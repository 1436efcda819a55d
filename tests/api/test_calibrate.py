import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsel
from tests.survey.towns import CALIBRATED, REPLICATES, STAGES, STRATIFIED, TOWNS, TWO_STAGE

TERMS = "P75 + kind + CS82 + SS82"


@pytest.mark.parametrize("options", [{}, {"criterion": "bic"}, {"lasso": 0.05}, {"calibration": "raking"}])
def test_estimate_is_calibrate_and_one_call(options):
    table = {"statistic": "mean", "by": "large"}
    weights = jaxsel.calibrate(f"REV84 + S82 ~ {TERMS}", **CALIBRATED, **options)
    result = jaxsel.estimate(f"REV84 + S82 ~ {TERMS}", **CALIBRATED, **options, **table)
    assert weights.estimate("REV84 + S82", **table).table.equals(result.table)
    assert weights.weights.equals(result.weights)


@pytest.mark.parametrize("options", [{"criterion": "bic"}, {"lasso": 0.2}])
def test_several_key_variables_select_the_union_of_their_terms(options):
    first, second, both = (
        set(jaxsel.calibrate(f"{keys} ~ {TERMS}", **CALIBRATED, **options, missing="exclude").terms)
        for keys in ("gappy", "S82", "gappy + S82")
    )
    assert first != second and both == first | second


def test_missing_key_is_excluded_only_from_selection():
    weights = jaxsel.calibrate(f"gappy ~ {TERMS}", **CALIBRATED, criterion="aic", missing="exclude")
    chosen = jaxsel.select(f"gappy ~ {TERMS}", STRATIFIED, weights="w", search="forward", criterion="aic").terms
    assert_allclose(weights.weights, jaxsel.calibrate(f"~ {' + '.join(chosen)}", **CALIBRATED).weights)


def test_the_summary_shows_every_margin_before_and_after():
    weights = jaxsel.calibrate("~ kind + P75", **CALIBRATED)
    population = [284, *TOWNS.kind.value_counts().sort_index(), TOWNS.P75.sum()]
    before = [284, *STRATIFIED.groupby("kind").w.sum(), STRATIFIED.w @ STRATIFIED.P75]
    assert_allclose(weights.table.T, [population, before, population, [0] * 5])
    assert_allclose(weights.spread.loc["calibrated", ["min", "max"]], weights.weights.agg(["min", "max"]))
    assert "matches the population on kind and P75." in " ".join(repr(weights).split())
    assert json.dumps(weights.to_dict()) and weights.plot()


@pytest.mark.parametrize(
    ("options", "name"),
    [({"ridge": 0.5}, "ridge"), ({"lasso": 0.1}, "lasso"), ({"lasso": 0.1, "ridge": 0.5}, "elastic net")],
)
def test_penalty_reports_nonzero_gaps(options, name):
    weights = jaxsel.calibrate("RMT85 ~ P75", **CALIBRATED, **options)
    assert_allclose(weights.table.gap, [0, weights.weights @ STRATIFIED.P75 - TOWNS.P75.sum()])
    assert "The weights miss 1 of the population totals" in repr(weights)
    assert weights.estimator == f"{name} GREG"


def test_lasso_matches_forced_in_totals():
    table = jaxsel.calibrate(f"RMT85 ~ {TERMS}", **CALIBRATED, lasso=0.1, force_in="kind").table
    assert (table.gap["kind"] == 0).all() and table.gap["P75"].item() != 0


def test_raking_is_iterative_proportional_fitting():
    weights = STRATIFIED.w
    for margin in ["kind", "large"] * 200:
        codes, levels = pd.factorize(STRATIFIED[margin])
        counts = TOWNS[margin].value_counts().reindex(levels).to_numpy()
        weights = weights * (counts / np.bincount(codes, weights))[codes]
    assert_allclose(jaxsel.calibrate("~ kind + large", **CALIBRATED, calibration="raking").weights, weights)


@pytest.mark.parametrize("calibration", ["linear", "raking"])
def test_a_household_gets_one_weight(calibration):
    result = jaxsel.calibrate("~ kind + P75", **STAGES, population=TOWNS, same_within="CL", calibration=calibration)
    assert_allclose(result.weights, result.weights.groupby(TWO_STAGE.CL).transform("first"))
    assert_allclose(result.weights @ TWO_STAGE.P75, TOWNS.P75.sum())


def test_a_working_variance_gives_the_ratio_estimator():
    weights = jaxsel.calibrate("~ 0 + P75", **CALIBRATED, dispersion="P75")
    assert_allclose(weights.g_weights, TOWNS.P75.sum() / (STRATIFIED.w @ STRATIFIED.P75))


@pytest.mark.parametrize("design", [REPLICATES | {"fay": 0.5}, STAGES | {"variance": "jackknife"}])
def test_written_replicate_weights_give_the_same_errors_without_the_population(design):
    weights = jaxsel.calibrate("~ kind + P75", **design, population=TOWNS, calibration="raking")
    written = design["sample"].join(weights.weight_columns())
    restored = jaxsel.estimate(
        "RMT85 ~ 1",
        written,
        weights="calibrated_weight",
        replicate_weights="calibrated_*",
        replicate_scale=weights.replicate_scale,
    )
    assert_allclose(restored.table[["estimate", "se"]], weights.estimate("RMT85").table[["estimate", "se"]])


@pytest.mark.parametrize(("fay", "step"), [(0.5, 1), (0, 0.2)])
def test_each_replicate_repeats_selection(fay, step):
    replicates = STRATIFIED.filter(regex=r"rep\d").sub(STRATIFIED.w, axis=0).mul(2 - 2 * fay).add(STRATIFIED.w, axis=0)
    formula = "REV84 ~ P75 + CS82 + SS82 + S82 + ME84"
    options = {"sample": STRATIFIED.assign(**replicates), "population": TOWNS}
    method = {"fay": fay} if fay else {"replicate_method": "brr"}
    result = jaxsel.calibrate(formula, **REPLICATES | options, **method, criterion=1)
    choices = set()
    for name, replicate in replicates.items():
        selection_weights = STRATIFIED.w + step * (replicate - STRATIFIED.w)
        terms = " + ".join(jaxsel.calibrate(formula, **options, weights=selection_weights, criterion=1).terms)
        choices.add(terms)
        expected = jaxsel.calibrate(f"~ {terms}", **options, weights=replicate).weights
        assert_allclose(result.replicate_weights[name], expected, atol=1e-8)
    assert len(choices) > 1
    errors = STRATIFIED.REV84 @ result.replicate_weights.sub(result.weights, axis=0)
    assert_allclose(result.estimate("REV84").table.se ** 2, errors**2 @ result.replicate_scale)
    assert (result.estimate(result.terms).table.se == 0).all()


def test_infeasible_replicate_falls_back_to_full_sample_terms():
    population = {"N": 284, "P75": TOWNS.P75.sum(), "CS82": -1}
    options = REPLICATES | {"fay": 0.5, "population": population, "calibration": "raking"}
    result = jaxsel.calibrate("SS82 ~ P75 + CS82", **options, criterion=3, force_in="P75")
    assert result.terms == ["P75"]
    assert_allclose(result.replicate_weights, jaxsel.calibrate("~ P75", **options).replicate_weights)


def test_population_rows_far_outside_the_sample_are_named():
    weights = jaxsel.calibrate("~ P75", TOWNS[TOWNS.P75 < 100], population=TOWNS.set_index("LABEL"))
    assert weights.far_rows.index.tolist() == [16, 137, 114]
    assert "The intervals are unreliable" in weights.estimate("RMT85").notes[-1]


INFEASIBLE_TOTALS = {"N": 284, "kind": TOWNS.kind.value_counts(), "P75": 284 * 1000}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (0.99, 1.01)}, r"'kind\[left\]' is \d+ but can only reach.*Widen the bounds"),
        ({"population": INFEASIBLE_TOTALS, "calibration": "raking"}, "'P75' is 284,000 but.*sum to N"),
        ({"calibration": "logit"}, "needs finite bounds"),
        ({"bounds": (2, 1)}, "the minimum and the maximum"),
        ({"criterion": "aic"}, "key variable"),
        ({"ridge": "CV"}, 'or "cv"'),
        ({"lasso": -1}, "lasso must be"),
        ({"lasso": 0.1, "criterion": "aic"}, "either lasso or a criterion"),
        ({"lasso": 0.1, "max_size": 1}, "max_size acts only through selection"),
        ({"formula": "~ 1", "population": None, "lasso": 0.1}, "lasso acts only through calibration"),
        ({"dispersion": "gappy"}, "positive dispersion"),
        ({"replicate_weights": "rep*", "fay": 0.5}, "encodes the design"),
        ({"replicate_scale": 1}, "describes replicate weights"),
    ],
)
def test_invalid_input_raises(options, message):
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.calibrate(**{"formula": "~ kind + P75"} | CALIBRATED | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either replicate_method"),
        ({"replicate_method": "fay"}, "passed together"),
        ({"replicate_scale": [1, 2]}, "each of the 16"),
        ({"replicate_scale": 1, "replicate_weights": "wt*"}, "gives none"),
        ({"replicate_scale": 1, "weights": STRATIFIED.w * 50}, "If they are factors"),
        ({"fay": 0.5, "bounds": (0.9, 1.1)}, r"of replicate 'rep\d+' did not converge.*'large"),
    ],
)
def test_invalid_replicate_options_raise(options, message):
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.estimate("RMT85 ~ large", **REPLICATES | options, population=TOWNS)


def test_replicate_without_a_level_matches_the_other_margins():
    sample = STRATIFIED.assign(rep3=STRATIFIED.w * ~STRATIFIED.large)
    weights = jaxsel.calibrate("~ large + S82", **REPLICATES | {"sample": sample}, fay=0.5, population=TOWNS)
    assert_allclose(weights.replicate_weights.rep3 @ sample[["S82"]].assign(one=1), [TOWNS.S82.sum(), 284])
