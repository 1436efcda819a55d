import json

import numpy as np
import pytest

import jaxsel
from jaxsel._analysis.studies import tuning

POPULATION = jaxsel.datasets.synthetic_population(500, [1] + [0] * 9)


def test_tuned_rmse_is_below_aic_when_most_columns_are_noise():
    result = jaxsel.tune("y ~ .", POPULATION, n=20, steps=10, replicates=200)
    assert result.parameters["criterion"] > 3
    assert result.table.ratio["aic"] > 1 + 2 * result.table.ratio_mcse["aic"]
    assert list(result.table.index) == ["tuned", "aic", "bic", "full model"]
    assert result.path.criterion.nunique() > 1
    assert result.plot("path").get_xlabel() == "step"


def test_descent_without_improvement_keeps_initial_penalties(monkeypatch):
    monkeypatch.setattr(tuning, "minimize_risk", lambda *_: np.array([[0.9, 0, 1, 1]]))
    result = jaxsel.tune("y ~ .", POPULATION, n=20, method="lasso", replicates=20)
    assert result.kept_start
    assert "starting point" in repr(result)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False)) == result.to_dict()
    assert result.parameters == {"lasso": result.profiles.set_index("value").rmse.idxmin()}
    assert jaxsel.simulate("y ~ .", POPULATION, n=20, replicates=2, **result.parameters).table.lasso.item() < 0.9


def test_logistic_model_is_tuned_by_grid_search():
    result = jaxsel.tune("I(y > 0) ~ x1 + x2", POPULATION, n=40, method="lasso", family="binomial", replicates=4)
    assert (list(result.parameters), result.path) == (["lasso", "family"], None)
    assert np.isfinite(result.table).all().all()


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ 1", {}, "nothing to tune"),
        ("y + x1 ~ x2", {}, "total of one variable"),
        ("y ~ .", {"n": [20, 30]}, "one allocation"),
        ("y ~ .", {"method": "lasso", "max_size": 2}, "max_size has no effect"),
    ],
)
def test_invalid_input_raises(formula, options, message):
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.tune(formula, POPULATION, **{"n": 20} | options)
