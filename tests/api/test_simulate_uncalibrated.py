"""Studies of estimates from the design weights alone: a formula without terms, and the Horvitz-Thompson baseline."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsel

TOWNS = jaxsel.datasets.mu284()
VALUE_COLUMNS = ["estimate", "se", "df"]


@pytest.mark.parametrize("design", [{"n": 40, "size": "P75"}, {"n": 10, "cluster": "CL"}])
def test_formula_without_terms_equals_estimate_without_a_population(design):
    result = jaxsel.simulate("P85 ~ 1", TOWNS, replicates=2, **design)
    options = {"weights": "weight", "probabilities": "probability", "cluster": design.get("cluster")}
    expected = jaxsel.estimate("P85 ~ 1", result.sample(1), **options).table[VALUE_COLUMNS]
    assert_allclose(result.replicates[VALUE_COLUMNS][1:], expected)
    assert_allclose(jaxsel.estimate(**result.estimate_arguments(1)).table[VALUE_COLUMNS], expected)
    assert "The design weights were not calibrated." in result.build_document().methods()


@pytest.mark.parametrize("calibration", ["linear", "raking"])
def test_explicit_calibration_meets_the_population_size(calibration):
    result = jaxsel.simulate("P85 ~ 1", TOWNS, n=40, size="P75", replicates=2, calibration=calibration)
    sample = result.sample(1)
    assert_allclose(result.replicates.estimate[1], 284 * np.average(sample.P85, weights=sample.weight))
    assert_allclose(
        jaxsel.estimate(**result.estimate_arguments(1)).table[VALUE_COLUMNS], result.replicates[VALUE_COLUMNS][1:]
    )


NONRESPONSE_DESIGNS = {
    "pps": {"n": 60, "size": "P75"},
    "clusters": {"n": 35, "cluster": "CL"},
    "two stages": {"n": 25, "cluster": "CL", "per_cluster": 4, "size": "P75"},
    "difference of domains": {"n": 80, "size": "P75", "by": "north", "versus": "False"},
}


@pytest.mark.parametrize("case", NONRESPONSE_DESIGNS)
def test_uncalibrated_variance_is_nearly_unbiased_under_nonresponse(case):
    towns = TOWNS.assign(P75=TOWNS.P75.clip(upper=60), P85=TOWNS.P85.clip(upper=60) + 5, north=TOWNS.REG > 4)
    result = jaxsel.simulate("P85 ~ 1", towns, response=0.7, replicates=1500, **NONRESPONSE_DESIGNS[case])
    assert (result.replicates.se**2).mean() ** 0.5 == pytest.approx(result.table.sd.item(), rel=0.07)
    assert result.baselines.mean_se.iloc[0] == pytest.approx(result.table.mean_se.item())
    assert result.baselines.coverage.iloc[0] > 0.91


def test_nonresponse_with_equal_weights_gives_the_stratified_formula():
    result = jaxsel.simulate("P85 ~ 1", TOWNS, n=120, strata="REG", response=0.7, replicates=2)
    assert_allclose(
        jaxsel.estimate(**result.estimate_arguments(1)).table[VALUE_COLUMNS], result.replicates[VALUE_COLUMNS][1:]
    )
