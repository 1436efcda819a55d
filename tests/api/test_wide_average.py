"""`average` and `vote` on tables with more columns than rows, compared with enumeration."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsel
from jaxsel import InputError
from jaxsel._inputs.averaging_priors import build_model_prior
from jaxsel._inputs.problem import Problem

ROW_COUNT, COLUMN_COUNT = 60, 300
OPTIONS = {"prior": "g", "model_prior": 0.002, "max_size": 2, "weights": "w"}


@pytest.fixture(scope="module")
def table():
    """Groups of ten near-duplicate columns, of which two have an effect. x1 equals x0, and x299 is constant."""
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(ROW_COUNT, COLUMN_COUNT // 10))
    x = np.repeat(latent, 10, axis=1) + 0.03 * rng.normal(size=(ROW_COUNT, COLUMN_COUNT))
    x[:, 1], x[:, -1] = x[:, 0], 0
    data = pd.DataFrame(5 + x * rng.uniform(0.5, 2, COLUMN_COUNT)).add_prefix("x")
    weights = rng.uniform(0.5, 2, ROW_COUNT)
    y = 1.5 * latent[:, 0] - 0.6 * latent[:, 7] + rng.normal(size=ROW_COUNT) / np.sqrt(weights)
    return pd.concat([data, pd.DataFrame({"y": y, "w": weights})], axis=1)


@pytest.fixture(scope="module")
def exact(table):
    return jaxsel.average("y ~ .", table, method="exact", **OPTIONS)


@pytest.fixture(scope="module")
def sampled(table):
    return jaxsel.average("y ~ .", table, method="sample", steps=1024, **OPTIONS)


def test_inclusion_of_near_duplicates_matches_enumeration(exact, sampled):
    assert exact.is_exact and not sampled.is_exact and sampled.chains_agree
    differences, errors = sampled.inclusion - exact.inclusion, sampled.term_table.mc_error
    assert errors.max() < 0.002
    assert (differences.abs() < 4 * errors + 1e-4).all()
    assert sampled.inclusion["x299"] == 0
    probabilities = sampled.table.probability
    assert_allclose(probabilities.iloc[:5], exact.table.probability.iloc[:5], rtol=0.05)
    assert len(sampled.confidence_set(0.5)) == pytest.approx(len(exact.confidence_set(0.5)), rel=0.1)


def test_coefficients_and_predictions_match_enumeration(table, exact, sampled):
    actual, expected = sampled.coef_table, exact.coef_table
    is_probable = expected.inclusion > 0.03
    assert ((actual.coef - expected.coef).abs() < 4 * actual.mc_error)[is_probable].all()
    assert_allclose(actual.se[is_probable], expected.se[is_probable], rtol=0.15)
    assert_allclose(sampled.se**2, np.diag(sampled.covariance), atol=1e-9)
    assert (actual[["lower", "upper"]][expected.inclusion < 0.005] == 0).all(axis=None)
    for interval in ("confidence", "prediction"):
        assert_allclose(sampled.predict(table[:5], interval), exact.predict(table[:5], interval), atol=0.1)
    draws = sampled.draws(4000)
    assert (draws.coef.drop(columns="Intercept") != 0).sum(axis=1).max() == 2
    assert draws.sigma.mean() == pytest.approx(exact.draws(4000).sigma.mean(), rel=0.02)
    assert " + ".join(sampled.fit("best").terms) == sampled.table.index[0]


def test_summary_and_charts_show_only_the_probable_terms(sampled):
    summary = str(sampled)
    assert "None of the other 280" in summary and len(summary.splitlines()) < 90
    assert sampled.inclusion.idxmax() in summary
    assert "20 of 300 terms" in sampled.plot("inclusion").get_title("left")
    assert len(sampled.tables()["terms"]) == COLUMN_COUNT


def test_ballots_equal_those_of_the_unprojected_draws(table, sampled):
    result = jaxsel.vote("y ~ .", table, weights="w", posterior=sampled, draws=200, max_size=2, rules="borda")
    terms = result.candidate_terms
    assert 12 <= len(terms) <= 16 and not {"x0", "x1"} <= set(terms)
    assert f"The candidates are the subsets of {len(terms)} of the 300 terms: {terms[0]}," in " ".join(
        str(result).split()
    )
    coef, sigma = sampled.draws(200)
    root_weights = np.sqrt(table[["w"]].to_numpy())
    means = table[coef.columns[1:]].to_numpy() @ coef.to_numpy()[:, 1:].T / sigma * root_weights
    risks = {}
    for model in (model for size in range(3) for model in combinations(terms, size)):
        design = np.column_stack([np.ones(ROW_COUNT), table[list(model)]]) * root_weights
        residuals = means - design @ np.linalg.lstsq(design, means)[0]
        risks[" + ".join(model) or "1"] = (residuals**2).sum(0) + len(model)
    risks = pd.DataFrame(risks)
    assert result.field_size == risks.shape[1]
    assert result.first_choice.tolist() == risks.idxmin(axis=1).tolist()
    assert result.winners["borda"] == [risks.rank(axis=1).mean().idxmin()]
    assert result.fit("borda").terms == result.winners["borda"][0].split(" + ")


def test_vote_without_a_full_model_uses_the_default_average(table):
    narrow = table[[*table.columns[:120:10], "y"]][:12]
    options = {"draws": 200, "rules": "plurality", "candidates": ["1", "x0", "x0 + x70"]}
    actual = jaxsel.vote("y ~ .", narrow, **options)
    expected = jaxsel.vote("y ~ .", narrow, posterior=jaxsel.average("y ~ .", narrow), **options)
    assert actual.candidate_terms == ["x0", "x70"]
    pd.testing.assert_frame_equal(actual.table, expected.table)


def test_default_model_prior_is_sparse_only_on_a_wide_table_without_max_size(table):
    def get_prior_name(data, **options):
        return build_model_prior(Problem("y ~ . - w", data, **options), "auto")[1]

    assert get_prior_name(table) == "beta-binomial(1, 58.8)"
    assert get_prior_name(table, max_size=5) == get_prior_name(table.iloc[:, -20:].drop(columns="x299"))
    assert get_prior_name(table, max_size=5) == "beta-binomial(1, 1)"


def test_invalid_input_raises(table, sampled):
    with pytest.raises(InputError, match="same formula, rows and weights"):
        jaxsel.vote("y ~ . - w", table, posterior=sampled)
    with pytest.raises(InputError, match="with draws from an average"):
        jaxsel.vote("y ~ .", table, prior="g")
    with pytest.raises(InputError, match="too many models to average exactly"):
        jaxsel.average("y ~ .", table, method="exact")
    rng = np.random.default_rng(0)
    binary = pd.DataFrame(rng.normal(size=(10, 2001))).add_prefix("x").assign(y=np.arange(10) % 2)
    with pytest.raises(InputError, match="among at most 1,000 columns"):
        jaxsel.average("y ~ .", binary, family="binomial")
    with pytest.raises(InputError, match="force_in have a constant or aliased"):
        jaxsel.average("y ~ .", table, force_in=["x0", "x1"])
