"""Weight limits, reference samples and shares. R's values use the designs of test_estimate_against_r.py."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsel
from tests.survey.towns import CALIBRATED, DESIGN, STRATIFIED, TOWNS

pytestmark = pytest.mark.usefixtures("unchecked_shapes")

LIMITS = {"min_weight": 3.2, "max_weight": 5.5}
SHARES = {"kind": {"left": 0.5, "mixed": 0.3, "right": 0.2}, "large": {True: 0.4, False: 0.6}}
PERCENTAGES = {name: {level: 100 * share for level, share in margin.items()} for name, margin in SHARES.items()}
STACKED = pd.DataFrame(
    [(name, *item) for name, margin in PERCENTAGES.items() for item in margin.items()],
    columns=["margin", "level", "percent"],
)


def test_limits_match_r():
    """svytotal(~RMT85, cal(d, f, bounds = c(3.2, 5.5), bounds.const = TRUE))."""
    result = jaxsel.estimate("RMT85 ~ kind + P75", **CALIBRATED, **LIMITS, variance="linearized")
    assert_allclose(result.table[["estimate", "se"]], [[73850.65, 3810.264]], rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"calibration": "raking"}, {"calibration": "logit", "bounds": (0.5, 2)}])
def test_weights_stay_within_limits_and_match_the_margins(options):
    calibrated = jaxsel.calibrate("~ kind + P75", **CALIBRATED, **LIMITS, **options)
    assert (calibrated.weights.min() >= 3.2) & (calibrated.weights.max() <= 5.5)
    assert_allclose(calibrated.table.after, calibrated.table.population)


def test_replicates_match_the_margins_where_the_limits_are_infeasible():
    calibrated = jaxsel.calibrate(
        "~ kind + P75", **CALIBRATED, **LIMITS, replicate_method="bootstrap", replicate_count=4
    )
    assert_allclose(STRATIFIED.P75 @ calibrated.replicate_weights, TOWNS.P75.sum())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_weight": 3.9}, "have a mean of 4, which max_weight=3.9"),
        ({"max_weight": 5}, r"within min_weight and max_weight: 'kind\[mixed\]' is 88 but can only reach"),
        ({"min_weight": 5, "max_weight": 4}, "must be less than"),
        ({"min_weight": "w"}, "must be a finite number"),
        ({"max_weight": 4.1, "bounds": (1.05, 2)}, "No g-weight from 1.05 to 2"),
        ({"population_weights": "weight"}, "not a column of any table"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.calibrate("~ kind + P75", **CALIBRATED, **options)


@pytest.mark.parametrize("scale", [1, 1e-3])
def test_reference_sample_matches_r(scale):
    """svytotal(~RMT85, calibrate(d, f, colSums(model.matrix(f, reference) * reference$w)))."""
    reference = TOWNS[TOWNS.LABEL % 2 == 0]
    reference = reference.assign(w=scale * reference.region_size / reference.groupby("REG").REG.transform("size"))
    options = {"population": reference, "population_weights": "w", "variance": "linearized"}
    result = jaxsel.estimate("RMT85 ~ kind + P75", **DESIGN, **options)
    assert_allclose(result.table[["estimate", "se"]], [[76734.58, 3894.657]], rtol=1e-6)
    assert "reference sample with an effective size of 142" in " ".join(result.notes)


@pytest.mark.parametrize(
    "population",
    [
        SHARES,
        PERCENTAGES,
        STACKED,
        PERCENTAGES | {"N": 284},
        {"kind": {"left": 0.505, "mixed": 0.303, "right": 0.202}, "large": 0.4},
        {"kind": {"left": 142, "mixed": 85.2, "right": 56.8}, "large": 0.4},
        {"(Intercept)": 1, "kindmixed": 0.3, "kindright": 0.2, "largeTRUE": 0.4},
        [
            {"kind[left]": 50, "kind[mixed]": 30, "kind[right]": 20},
            pd.DataFrame({"large": [True, False], "share": [0.4, 0.6]}),
        ],
    ],
)
def test_shares_match_r(population):
    """svytotal(~RMT85, calibrate(d, ~kind + large, sum(s$w) * c(1, 0.3, 0.2, 0.4), calfun = "raking"))."""
    options = {"population": population, "calibration": "raking", "variance": "linearized"}
    table = jaxsel.estimate("RMT85 ~ kind + large", **DESIGN, **options).table
    assert_allclose(table[["estimate", "se"]], [[68394.35, 12882.6]], rtol=1e-6)


def test_percentages_scale_to_an_unweighted_sample_of_any_size():
    calibrated = jaxsel.calibrate("~ kind + P75", TOWNS, population={"kind": PERCENTAGES["kind"], "P75": 30})
    assert_allclose(calibrated.weights.groupby(TOWNS.kind).sum(), 284 * np.array([0.5, 0.3, 0.2]))
    assert_allclose(calibrated.weights @ TOWNS.P75, 284 * 30)


def test_partial_counts_that_sum_to_100_are_not_percentages():
    calibrated = jaxsel.calibrate("~ kind", **DESIGN, population={"N": 284, "kind[left]": 60, "kind[mixed]": 40})
    assert_allclose(calibrated.table.after, [284, 60, 40, 184])


def test_bounds_do_not_depend_on_the_scale_of_the_weights():
    towns = jaxsel.datasets.mu284()
    options = {"population": towns, "weights": "w", "calibration": "logit", "bounds": (0.8, 1.3)}
    expected, actual = (jaxsel.calibrate("~ S82", towns[::4].assign(w=w), **options) for w in (4.0, 1.0))
    np.testing.assert_allclose(actual.weights, expected.weights)
    assert "multiplied by 4 " in actual.notes[0]
