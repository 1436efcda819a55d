"""`average` and `vote` with a family, against a loop over every model."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, logsumexp

import jaxsel
from jaxsel import InputError
from tests.regression.glm.glm_references import fit_irls, generate_table

NAMES = ["a", "b", "c", "d"]
MODELS = np.array(list(itertools.product([False, True], repeat=4)))
FORMULA = "y ~ a + b + c + d + offset(o)"
WEIGHT_OPTIONS = {"weights": "w", "weight_type": "precision"}


def make_table(family):
    x, y, weights, offset = generate_table(1, family, 120, 4)
    return pd.DataFrame(x, columns=NAMES).assign(y=y, w=weights, o=offset)


def fit_reference_model(table, family, model):
    return fit_irls(
        table[NAMES].to_numpy()[:, model], table["y"].to_numpy(), family, table["w"].to_numpy(), table["o"].to_numpy()
    )


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_average_matches_reference_bic_weights(family, compilations):
    table = make_table(family)
    fits = [fit_reference_model(table, family, model) for model in MODELS]
    weights = np.exp(-(np.array([fit.deviance for fit in fits]) + np.log(120) * MODELS.sum(1)) / 2)
    weights /= weights.sum()
    coef = np.zeros((16, 5))
    covariance = np.zeros((16, 5, 5))
    for index, (model, fit) in enumerate(zip(MODELS, fits, strict=True)):
        mask = np.append(True, model)
        coef[index, mask] = fit.coef
        covariance[index][np.ix_(mask, mask)] = fit.covariance
    actual = jaxsel.average(FORMULA, table, family=family, **WEIGHT_OPTIONS, model_prior="uniform")
    assert_allclose(actual.inclusion, weights @ MODELS, rtol=1e-7)
    assert_allclose(actual.coef, weights @ coef, rtol=1e-5)
    total = np.tensordot(weights, covariance, 1) + np.cov(coef, rowvar=False, aweights=weights, ddof=0)
    assert_allclose(actual.covariance, total, rtol=1e-4)
    assert_allclose(actual.predict(table), weights @ [fit.mean for fit in fits], rtol=1e-5)
    draws = actual.draws(20_000).coef
    assert_allclose((draws.mean() - actual.coef) / actual.se, 0, atol=0.03)
    assert_allclose(draws.std(), actual.se, rtol=0.06)
    intervals = actual.predict(table[:9], "confidence")
    assert ((intervals["lower"] < intervals["fit"]) & (intervals["fit"] < intervals["upper"])).all()
    assert_allclose(actual.fit("best").deviance, fits[weights.argmax()].deviance)
    assert "BIC weights" in " ".join(str(actual).split()) and actual.to_dict()["family"] == family
    assert not compilations


@pytest.mark.usefixtures("unchecked_shapes")
def test_screened_average_matches_full_enumeration():
    x, y, *_ = generate_table(3, "poisson", 3000, 7)
    models = np.array(list(itertools.product([False, True], repeat=7)))
    scores = np.array([fit_irls(x[:, model], y, "poisson").deviance for model in models]) + np.log(3000) * models.sum(1)
    log_weights = -scores / 2 - logsumexp(-scores / 2)
    table = pd.DataFrame(x).add_prefix("x").assign(y=y)
    actual = jaxsel.average("y ~ .", table, family="poisson", model_prior="uniform", top=100)
    assert len(actual._posterior.probabilities[0]) < 64 and actual.n_models == 128
    assert_allclose(actual.inclusion, np.exp(log_weights) @ models, atol=1e-8)
    assert_allclose(actual.table["probability"], np.exp(np.sort(log_weights)[::-1][:100]), rtol=1e-6)
    assert_allclose(actual.log_evidence, logsumexp(-(scores + np.log(3000)) / 2) - np.log(128))


def test_screening_skips_models_without_separating_term():
    rng = np.random.default_rng(0)
    x = np.c_[np.arange(400) < 150, rng.normal(size=(400, 6))]
    y = (rng.random(400) < expit(0.3 * x[:, 1])) * (1 - x[:, 0])
    models = np.array(list(itertools.product([False, True], repeat=7)))
    scores = np.array([fit_irls(x[:, model], y, "binomial").deviance for model in models]) + np.log(400) * models.sum(1)
    table = pd.DataFrame(x).add_prefix("x").assign(y=y)
    actual = jaxsel.average("y ~ .", table, family="binomial", model_prior="uniform")
    assert actual._posterior.probabilities[0][:, 0].all() and actual.n_models == 128
    assert_allclose(actual.inclusion, np.exp(-scores / 2 - logsumexp(-scores / 2)) @ models, atol=1e-7)


@pytest.mark.parametrize("steps", [None, 1024])
def test_reweighted_sample_matches_exact_average(steps):
    x, y, *_ = generate_table(7, "binomial", 70, 9)
    table = pd.DataFrame(x).add_prefix("x").assign(y=y)
    exact = jaxsel.average("y ~ .", table, family="binomial", criterion="aic")
    sampled = jaxsel.average("y ~ .", table, family="binomial", criterion="aic", method="sample", steps=steps)
    assert not sampled.is_exact and sampled.chains_agree and "reweighted" in str(sampled)
    assert (np.abs(sampled.inclusion - exact.inclusion) < 4 * sampled.term_table["mc_error"] + 1e-4).all()
    assert_allclose((sampled.coef - exact.coef) / exact.se, 0, atol=0.04)
    assert_allclose(sampled.se, exact.se, rtol=0.05)
    assert_allclose(sampled.table["probability"][:3], exact.table["probability"][:3], rtol=0.05)
    assert_allclose(sampled.predict(table), exact.predict(table), atol=0.01)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_vote_scores_normal_draws_in_fisher_metric(family):
    table = make_table(family)
    full = fit_reference_model(table, family, MODELS[-1])
    vote = jaxsel.vote(FORMULA, table, family=family, **WEIGHT_OPTIONS, draws=4000, rules="plurality")
    coef = vote.posterior.coef.to_numpy()
    whitened = np.linalg.solve(np.linalg.cholesky(full.covariance), (coef - full.coef).T)
    assert_allclose(whitened @ whitened.T / 4000, np.eye(5), atol=0.08)
    risks = []
    for model in MODELS:
        dropped = np.append(False, ~model)
        precision = np.linalg.inv(full.covariance[np.ix_(dropped, dropped)])
        risks.append(1 + model.sum() + ((coef[:, dropped] @ precision) * coef[:, dropped]).sum(1))
    assert_allclose(vote.inclusion, MODELS[np.argmin(risks, axis=0)].mean(0))
    for name, label in vote.criteria.items():
        assert label == jaxsel.select(FORMULA, table, family=family, **WEIGHT_OPTIONS, criterion=name).table.index[0]
    winner = vote.fit("plurality")
    assert_allclose(winner.coef, fit_reference_model(table, family, np.isin(NAMES, winner.terms)).coef)

    sites = {name: column.to_numpy() for name, column in vote.posterior.coef.items()}
    external_vote = jaxsel.vote(FORMULA, table, family=family, **WEIGHT_OPTIONS, posterior=sites, rules="plurality")
    assert_allclose(external_vote.inclusion, vote.inclusion)
    with pytest.raises(InputError, match="does not fit the data"):
        jaxsel.vote(FORMULA, table, family=family, **WEIGHT_OPTIONS, posterior=sites | {"a": sites["a"] * 1000})


def test_vote_accepts_average_as_posterior():
    table = make_table("binomial")
    averaged = jaxsel.average(FORMULA, table, family="binomial")
    vote = jaxsel.vote(FORMULA, table, family="binomial", posterior=averaged, penalty=1e-6, rules="plurality")
    assert_allclose(vote.inclusion, averaged.inclusion, atol=0.02)
    for family, other in (("gaussian", averaged), ("binomial", jaxsel.average(FORMULA, table))):
        with pytest.raises(InputError, match="family"):
            jaxsel.vote(FORMULA, table, family=family, posterior=other)


@pytest.mark.parametrize("function", [jaxsel.average, jaxsel.vote])
def test_complete_separation_and_slope_prior_raise(function):
    table = make_table("binomial")
    with pytest.raises(InputError, match="prior"):
        function(FORMULA, table, family="binomial", prior="g")
    table["y"] = expit(table["a"] / table["a"].std() - table["c"] / table["c"].std()) > 0.5
    with pytest.raises(InputError, match="Complete separation: 'a', 'c' predict 'y'"):
        function(FORMULA, table, family="binomial")


def test_max_size_excludes_separated_models():
    table = make_table("binomial")
    table["y"] = table["a"] / table["a"].std() > table["c"] / table["c"].std()
    assert jaxsel.average(FORMULA, table, family="binomial", max_size=1).n_models == 5
    with pytest.raises(InputError, match="separation"):
        jaxsel.average(FORMULA, table, family="binomial", max_size=2)


def test_average_and_vote_accept_quasi_separation():
    table = make_table("binomial").assign(w=1.0)
    table["d"] = 1.0 * ((table["y"] == 0) & (np.arange(120) < 8))
    scores = np.array([fit_reference_model(table, "binomial", model).deviance for model in MODELS]) + np.log(
        120
    ) * MODELS.sum(1)
    weights = np.exp(-scores / 2) / np.exp(-scores / 2).sum()
    averaged = jaxsel.average(FORMULA, table, family="binomial", model_prior="uniform")
    assert_allclose(averaged.inclusion, weights @ MODELS, rtol=1e-6)
    assert_allclose(averaged.separated_probability, averaged.inclusion["d"])
    assert -3 < averaged.coef["d"] < 0 and averaged.se["d"] < 3
    vote = jaxsel.vote(FORMULA, table, family="binomial", draws=4000, rules="plurality")
    assert vote.posterior.coef["d"].abs().max() < 12
    assert_allclose(vote.term_table["probability"], jaxsel.average(FORMULA, table, family="binomial").inclusion)
    for result in averaged, vote:
        assert "separation: 'd' predicts" in result.separation and "Firth's" in str(result)


def test_vote_criteria_are_restricted_to_listed_models():
    table = make_table("poisson")
    vote = jaxsel.vote(FORMULA, table, family="poisson", candidates=["a", "b + c"], draws=4000, rules="plurality")
    masks = {"a": [True, False, False, False], "b + c": [False, True, True, False]}
    scores = {
        label: fit_reference_model(table.assign(w=1.0), "poisson", mask).deviance + 2 * sum(mask)
        for label, mask in masks.items()
    }
    assert vote.criteria["aic"] == min(scores, key=scores.get) and vote.to_dict()["family"] == "poisson"


def test_input_over_limit_raises():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 260))).add_prefix("x").assign(y=np.arange(300) % 2)
    with pytest.raises(InputError, match="256"):
        jaxsel.select("y ~ .", table, family="binomial", search="exhaustive")
    with pytest.raises(InputError, match="over 262,144"):
        jaxsel.average("y ~ .", table.iloc[:, -20:], family="binomial", method="exact")
    with pytest.raises(InputError, match="over 262,144"):
        jaxsel.select("y ~ .", table.iloc[:, -20:], family="binomial", search="exhaustive", coef_penalty=1)


@pytest.mark.parametrize(("row_count", "signal_count", "slope", "max_size"), [(3000, 5, 1.0, 3), (400, 8, 0.4, 4)])
def test_sampled_average_with_binding_max_size_matches_exact(row_count, signal_count, slope, max_size):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 12))
    y = rng.random(row_count) < 1 / (1 + np.exp(-slope * x[:, :signal_count].sum(1)))
    table = pd.DataFrame(x).add_prefix("x").assign(y=y)
    expected, actual = (
        jaxsel.average("y ~ .", table, family="binomial", max_size=max_size, method=method, top=2)
        for method in ("exact", "sample")
    )
    assert_allclose(actual.inclusion, expected.inclusion, atol=2e-3)
    assert_allclose(actual.coef, expected.coef, atol=2e-3)
    assert_allclose(actual.table.probability, expected.table.probability, rtol=0.01)
    assert_allclose(actual.draws(4000).coef.ne(0).mean()[1:], expected.inclusion, atol=0.02)
    assert list(actual.table.index) == list(expected.table.index) and actual.chains_agree


@pytest.mark.usefixtures("unchecked_shapes")
def test_average_samples_if_screening_leaves_too_many_fits():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(100, 16))).add_prefix("x").assign(y=rng.random(100) < 0.5)
    actual = jaxsel.average("y ~ .", table, family="binomial")
    assert not actual.is_exact and actual.term_table["mc_error"].max() < 0.005
