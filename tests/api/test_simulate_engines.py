import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsel
from jaxsel._runtime import devices as sizes
from jaxsel.survey.study import runner

TOWNS = jaxsel.datasets.mu284()
FORMULA = "RMT85 ~ P85 + CS82 + SS82"
VALUE_COLUMNS = ["estimate", "se", "df", "size"]
CASES = {
    "forward": {"variance": "naive", "criterion": ["aic", "bic"]},
    "nonresponse": {"variance": "linearized", "lasso": 0.05, "size": "P75", "response": 0.8},
    "median": {"variance": "linearized", "statistic": "median"},
}


@pytest.mark.parametrize("case", CASES)
def test_engines_give_equal_replicates(case):
    options = {"n": 30, "replicates": 3} | CASES[case]
    compiled, eager = (jaxsel.simulate(FORMULA, TOWNS, engine=engine, **options) for engine in ("jax", "numpy"))
    assert (compiled.engine, compiled.backend) == ("jax", jax.default_backend())
    assert_allclose(compiled.replicates[VALUE_COLUMNS], eager.replicates[VALUE_COLUMNS], rtol=1e-8)
    assert_allclose(compiled.baselines.mean_se, eager.baselines.mean_se, rtol=1e-8)
    assert compiled.inclusion.equals(eager.inclusion)
    assert compiled.sample(2).equals(eager.sample(2))
    assert (eager.engine, eager.backend, eager.devices) == ("numpy", "cpu", 1)


@pytest.mark.parametrize(
    ("engine", "replicates", "expected"), [("auto", 3, "numpy"), ("auto", 70, "jax"), ("numpy", 70, "numpy")]
)
def test_engine_depends_on_request_and_size(engine, replicates, expected):
    result = jaxsel.simulate(FORMULA, TOWNS, n=30, replicates=replicates, engine=engine, **CASES["forward"])
    assert result.engine == expected


def test_numpy_engine_returns_the_requested_dtype():
    assert jaxsel.simulate("SS82 ~ CS82", TOWNS, n=30, replicates=2, engine="numpy", dtype="float32").dtype == "float32"


def test_numpy_engine_raises_when_gradients_are_required():
    with pytest.raises(jaxsel.InputError, match="needs gradients"):
        jaxsel.tune(FORMULA, TOWNS, n=30, engine="numpy")
    with pytest.raises(jaxsel.InputError, match="needs gradients"):
        jaxsel.simulate(FORMULA, TOWNS, n=30, statistic=lambda weights, y: weights @ y[:, 0], engine="numpy")


def test_logistic_tuning_and_profiles_run_in_numpy(monkeypatch):
    monkeypatch.delattr(runner, "_run_compiled")
    options = {"n": 40, "family": "binomial", "method": "lasso", "replicates": 3, "engine": "numpy"}
    result = jaxsel.tune("I(SS82 > 22) ~ CS82", TOWNS, **options)
    assert np.isfinite(result.profiles.rmse).all()
    assert result.engine == "numpy"


def test_accelerator_path_gives_the_same_replicates(monkeypatch):
    options = {"n": 70, "strata": "REG", "replicates": 20, "variance": "linearized"}
    expected = jaxsel.simulate(FORMULA, TOWNS, engine="numpy", **options).replicates[VALUE_COLUMNS]
    monkeypatch.setattr(sizes, "get_platform", lambda: "gpu")
    monkeypatch.setattr(runner, "get_batch_size", lambda _: 8)
    assert_allclose(
        jaxsel.simulate(FORMULA, TOWNS, engine="jax", **options).replicates[VALUE_COLUMNS], expected, rtol=1e-8
    )
