"""Each part of the estimator can be replaced by a small module, written with jax.numpy."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsel
from jaxsel import survey
from tests.survey.towns import CALIBRATED, STRATIFIED

FORMULA = "RMT85 ~ P75 + CS82 + SS82"


def compute_estimates(formula=FORMULA, **options):
    return jaxsel.estimate(formula, **CALIBRATED, **options).table[["estimate", "se", "df"]]


class Exponential(survey.Calibration):
    def g(self, u):
        return jnp.exp(u)


class Average(survey.Statistic):
    def __call__(self, weights, values):
        return jnp.average(values[:, 0], weights=weights)


class WithReplacement(survey.VarianceMethod):
    def __call__(self, weighting, estimands):
        weights = weighting.weights
        return [
            survey.Precision(len(weights) * jnp.var(weights * estimand.influence(weights))[None])
            for estimand in estimands
        ]


class BestCorrelated(survey.WorkingModel):
    def __call__(self, table):
        strengths = jnp.abs(table.matrix[-1, :-1])
        return survey.Choice(strengths == strengths.max())


class LeaveOneOutFolds(survey.Folds):
    def __call__(self, turn, influence):
        return jnp.asarray(turn)


def test_custom_calibration():
    assert_allclose(compute_estimates(calibration=Exponential()), compute_estimates(calibration="raking"))


@pytest.mark.parametrize("variance", ["auto", "jackknife"])
def test_custom_statistic(variance):
    options = {"by": "kind", "versus": "left", "variance": variance}
    assert_allclose(compute_estimates(statistic=Average(), **options), compute_estimates(statistic="mean", **options))


def test_custom_variance_method():
    result = jaxsel.estimate(FORMULA, **CALIBRATED, variance=WithReplacement())
    assert_allclose(result.table.se, np.sqrt(71 * np.var(result.weights * STRATIFIED.RMT85)))
    assert (result.variance, result.table.df.item()) == ("withreplacement", 63)


def test_custom_working_model():
    assert_allclose(compute_estimates(model=BestCorrelated()), compute_estimates(criterion=0, max_size=1))


def test_custom_folds():
    options = {"criterion": "aic"}
    expected = compute_estimates(**options)
    assert_allclose(compute_estimates(**options, folds=LeaveOneOutFolds(71)), expected)
    assert_allclose(compute_estimates(**options, folds="LABEL"), expected)


class IndexReturningModel(survey.WorkingModel):
    def __call__(self, table):
        return survey.Choice(jnp.array([0, 2]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": IndexReturningModel()}, "mask of true and false for the 3 columns"),
        ({"model": BestCorrelated(), "lasso": 0.1}, "omit lasso"),
        ({"model": "lasso"}, "must be a jaxsel.survey.WorkingModel"),
        ({"criterion": "aic", "folds": LeaveOneOutFolds(5)}, "from 0 to 4"),
        ({"folds": LeaveOneOutFolds(5)}, "only through selection"),
        ({"calibration": Exponential(), "bounds": (0, 2)}, "omit bounds"),
        ({"statistic": lambda weights, values: weights @ values}, "one number"),
        ({"statistic": lambda weights, values: np.average(values[:, 0], weights=weights)}, "no NumPy"),
    ],
)
def test_invalid_extension_raises(options, message):
    with pytest.raises(jaxsel.InputError, match=message):
        compute_estimates(**options)
