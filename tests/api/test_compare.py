"""`compare`: its compiled methods against the entry points, its statistics, and its options."""

import json
import pickle
import re

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsel
from jaxsel import regression
from jaxsel._analysis.comparisons.host import HostReplicate

pytestmark = pytest.mark.usefixtures("unchecked_shapes")

TABLE = pd.DataFrame(np.random.default_rng(0).standard_normal((3, 30)).T + 1, columns=["a", "b", "t"])
FORMULA = "y ~ a + b + offset(t)"
COEF = {"Intercept": 0.5, "a": 0.4}


def run_comparison(methods, formula=FORMULA, data=TABLE, **options):
    return jaxsel.compare(formula, data, methods=methods, **{"coef": COEF, "replicates": 4, "draws": 20} | options)


class Halved(regression.Method):
    def __call__(self, data):
        return jnp.where(data.y[0] > data.y[1], data.coef / 2, jnp.nan)


def test_compiled_methods_equal_the_entry_points_across_a_checkpoint(tmp_path, monkeypatch):
    methods = ["full", "aic", "stepwise", "average:g", "median:g", "plurality", "condorcet", lambda *_: {"b": 1}]
    methods.append({"method": "lasso", "penalties": [0.3, 0.1, 0.01], "folds": 3})
    expected = run_comparison(methods, replicates=8, engine="numpy")
    run_comparison(methods, replicates=2, engine="numpy", checkpoint=tmp_path)
    with pytest.raises(jaxsel.InputError, match="differs in 'sigma'"):
        run_comparison(methods, sigma=2, checkpoint=tmp_path)
    monkeypatch.delattr(HostReplicate, "_call_entry_point")
    actual = run_comparison(methods, replicates=8, engine="jax", checkpoint=tmp_path)
    assert (expected.engine, actual.engine) == ("numpy", "jax")
    pd.testing.assert_frame_equal(actual.replicates, expected.replicates, rtol=1e-7)
    assert run_comparison(methods, replicates=5, engine="jax", checkpoint=tmp_path).engine == "numpy"


def test_statistics_match_a_loop_over_samples():
    def fit_aic(formula, table):
        return jaxsel.select(formula, table, criterion="aic")

    study = run_comparison({"own": fit_aic, "vote": "stv:average", "full": "full"}, replicates=6, sigma=2, seed=3)
    losses, models = {"own": [], "vote": []}, []
    for sample in map(study.sample, range(6)):
        posterior = jaxsel.average(FORMULA, sample)
        vote = jaxsel.vote(FORMULA, sample, posterior=posterior, draws=20, seed=3)
        for label, fit in {"vote": vote.fit("stv"), "own": fit_aic(FORMULA, sample)}.items():
            losses[label].append(((fit.fitted - 0.5 - 0.4 * TABLE.a - TABLE.t) ** 2).sum() / 4)
        models.append(fit.terms)
    row, differences = study.table.loc["own"], pd.Series(losses["own"]) - losses["vote"]
    assert_allclose([row.loss, row.loss_mcse], pd.Series(losses["own"]).agg(["mean", "sem"]))
    assert_allclose(study.differences("vote").loc["own"], differences.agg(["mean", "sem"]), atol=1e-12)
    rates = np.mean([["a" in terms, "b" in terms, terms == ["a"], len(terms)] for terms in models], axis=0)
    assert_allclose(row[["true_positive_rate", "false_positive_rate", "exact_recovery", "mean_size"]], rates)
    assert_allclose(study.inclusion.loc["own"], rates[:2])


def test_drawn_predictors_have_the_stated_correlation_and_failures_are_omitted():
    study = run_comparison(Halved(), "y ~ .", 3, n=20, correlation=0.6, coef=[1, 0, 2], sigma=2, replicates=400)
    data, row = study.data_sets(), study.table.loc["Halved"]
    assert_allclose(np.cov(data.x.reshape(-1, 3).T)[0], [1, 0.6, 0.36], atol=0.05)
    assert_allclose(study.sample(399), np.column_stack([data.x[399], data.y[399]]))
    assert_allclose(row.test_loss, 20 * (1 + 4 + 4 * 0.36) / 4 / 4)
    assert_allclose(row.failure_rate, np.mean(data.y[:, 0] <= data.y[:, 1]))
    assert "no result from Halved" in repr(study)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_loss_of_another_family_is_twice_the_divergence(family):
    study = run_comparison("full", family=family, replicates=2)
    fit, eta = jaxsel.select(FORMULA, study.sample(1), family=family, force_in="a + b"), 0.5 + 0.4 * TABLE.a + TABLE.t
    means = np.exp(eta) if family == "poisson" else 1 / (1 + np.exp(-eta))
    remainder = fit.fitted - means if family == "poisson" else (1 - means) * np.log((1 - means) / (1 - fit.fitted))
    assert_allclose(study.replicates.loss[1], 2 * (means * np.log(means / fit.fitted) + remainder).sum())


def test_coverage_targets_the_projection_on_the_selected_model():
    study = run_comparison(["bic"], coef={"a": 9, "b": 9}, force_out="b", replicates=8, coverage=True)
    target = np.polyfit(TABLE.a, 9 * TABLE.a + 9 * TABLE.b, 1)[0]
    fits = [jaxsel.select(FORMULA, study.sample(index), force_out="b") for index in range(8)]
    is_covered = [fit.coef_table.lower["a"] <= target <= fit.coef_table.upper["a"] for fit in fits]
    assert_allclose(study.table.coverage["bic"], np.mean(is_covered))


def test_truths_are_drawn_from_an_average_of_a_transformed_response():
    table = TABLE.assign(y=np.exp(TABLE.a + TABLE.t + np.random.default_rng(1).standard_normal(30)))
    study = run_comparison(["bic"], "log(y) ~ a + b + offset(t)", table, coef="average")
    assert list(study.sample(0)) == ["a", "b", "t", "log(y)"]
    truths = study.data_sets(2048).coef
    assert len(np.unique(truths[:, 0])) == 2048
    assert_allclose(truths.mean(0), jaxsel.average("log(y) ~ a + b + offset(t)", table).coef, atol=0.04)


def test_selection_gives_the_true_coefficients_and_sigma():
    fit = jaxsel.select(FORMULA, TABLE.assign(y=1000 * (TABLE.a + np.sin(np.arange(30)))))
    expected = run_comparison("bic", coef=fit.coef, sigma=fit.sigma, replicates=2).sample(0)
    assert run_comparison("bic", coef=fit, replicates=2).sample(0).equals(expected)


def test_grid_has_the_rows_of_separate_calls_and_renders(tmp_path):
    study = run_comparison(["bic", "average"], coef={"null": {}, "<b>": COEF}, sigma=[1, 2], replicates=2)
    single = run_comparison(["bic", "average"], sigma=2, replicates=2)
    pd.testing.assert_frame_equal(study.table.loc["<b>", 2], single.table)
    assert pickle.loads(pickle.dumps(study)).sample(1, coef="<b>", sigma=2).equals(single.sample(1))
    assert len(json.loads(json.dumps(study.to_dict()))["table"]) == 8
    assert b"<b>," not in study.render_report()
    with pytest.raises(jaxsel.InputError, match="2 settings match"):
        study.sample(0, sigma=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["bicc"]}, "Did you mean 'bic'"),
        ({"methods": ["bic", "bic"]}, "Two methods are named 'bic'"),
        ({"methods": [{"method": "borda", "penalti": 2}]}, "Did you mean 'penalty'"),
        ({"methods": [lambda formula, table: 3]}, "must return coefficients by name"),
        ({"coef": {"c": 1}}, "Unknown coefficient 'c'"),
        ({"sigma": 0}, "sigma must be a positive"),
        ({"sigma": 2, "family": "poisson"}, "sigma has no effect"),
        ({"coef": {"a": 50}, "family": "poisson"}, "A simulated count exceeds"),
        ({"correlation": 0.5}, "correlation is for drawn predictors"),
        ({"data": 3, "formula": "y ~ ."}, "need n"),
        ({"data": 3, "n": 9, "formula": "y ~ x0 * x1"}, "must be all of those predictors"),
        ({"data": None, "n": 9, "formula": "y ~ .", "correlation": [[1, 2], [2, 1]]}, "positive definite"),
        ({"replicates": 10**12}, "replicates must be an integer from 2"),
    ],
)
def test_invalid_option_raises(options, message):
    with pytest.raises(jaxsel.InputError, match=re.escape(message)):
        run_comparison(**{"methods": ["bic"]} | options)


@pytest.mark.parametrize("intercept", ["1", "0"])
def test_searches_in_numpy_equal_the_entry_points(intercept, monkeypatch):
    methods, formula = ["full", "aic", "forward"], f"{FORMULA} + {intercept}"
    expected = run_comparison(methods, formula, coef={"a": 0.4}, engine="numpy")
    monkeypatch.delattr(HostReplicate, "_call_entry_point")
    actual = run_comparison(methods, formula, coef={"a": 0.4}, replicates=100).replicates.query("replicate < 4")
    assert_allclose(actual.loss, expected.replicates.loss)
    assert actual.model.tolist() == expected.replicates.model.tolist()
