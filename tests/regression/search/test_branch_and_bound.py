"""Branch and bound, compared with a loop over `lstsq`."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis.strategies import sampled_from
from numpy.testing import assert_allclose

import jaxsel
from jaxsel._runtime.devices import ByDevice
from jaxsel._runtime.dispatch import track_execution
from jaxsel.regression.search import exhaustive
from jaxsel.regression.search.branch_and_bound import driver, first_choices
from tests.references import ReferenceDesign, make_mixed_data, make_regression_data, seeds

GROUPED_FORMULA = "y ~ x0 * x1 * x2 + g + h + x0:g"


@pytest.fixture(scope="module", autouse=True, params=["numpy", "jax"])
def force_branch_and_bound(request):
    """Prune even small problems, on each engine, with a narrow frontier so that the stacks grow deep."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exhaustive, "PRUNING_THRESHOLD", 1)
        patch.setattr(driver, "_MAX_FRONTIER_WIDTH", ByDevice(2, 2))
        patch.setattr(driver, "_MAX_SINGLE_FRONTIER_WIDTH", ByDevice(4, 4))
        patch.setattr(driver, "_MAX_NUMPY_FRONTIER_WIDTH", 8)
        patch.setattr(driver, "_INITIAL_STEP_COUNT", 5)
        patch.setattr(jaxsel, "select", partial(jaxsel.select, engine=request.param))
        # Only the search of a vote runs on this engine, so that the other stages compile nothing.
        search = track_execution(request.param)(driver.find_min_risk_models)
        patch.setattr(first_choices, "find_min_risk_models", search)
        yield


def assert_best_by_size(formula, data, weights=None, **space):
    design = ReferenceDesign(formula, data, weights)
    expected = pd.DataFrame(
        [(design.size(model), design.fit(model)[1]) for model in design.models(**space)], columns=["size", "rss"]
    )
    actual = jaxsel.select(formula, data, by_size=True, n_best=2, weights=weights, **space).table
    assert actual.index.is_unique
    assert_allclose(actual[["size", "rss"]], expected.sort_values(["size", "rss"]).groupby("size").head(2), rtol=1e-6)


@settings(max_examples=6)
@given(
    seeds,
    sampled_from([0.0, 0.9, 0.999]),
    sampled_from([{}, {"max_size": 3}, {"force_in": ["x2"], "force_out": ["x5"]}]),
)
def test_best_of_each_size(seed, correlation, space):
    assert_best_by_size("y ~ .", make_regression_data(seed, 20, 8, correlation), **space)


@settings(max_examples=6)
@given(seeds, sampled_from([{}, {"max_size": 6}, {"force_in": ["x0:x1"], "force_out": ["g"]}]))
def test_factors_and_hierarchy(seed, space):
    assert_best_by_size(GROUPED_FORMULA, make_mixed_data(seed), "w", **space)


@settings(max_examples=4)
@given(seeds)
def test_nearly_collinear_columns(seed):
    data = make_regression_data(seed, 20, 7)
    assert_best_by_size("y ~ .", data.assign(x1=data.x0 + 1e-6 * data.x1, x4=data.x2 - data.x3 + 1e-5 * data.x4))


def test_exact_ties():
    signs = np.array([[1, 1], [1, -1]])
    hadamard = np.kron(np.kron(signs, signs), np.kron(signs, signs))
    assert_best_by_size(
        "y ~ .", pd.DataFrame(hadamard[:, 1:9]).add_prefix("x").assign(y=hadamard[:, 1:7].sum(1) + hadamard[:, 12])
    )


@settings(max_examples=6)
@given(seeds, sampled_from([0.5, 2.0, 6.0]), sampled_from([1.0, 1e-8]))
def test_best_model_is_independent_of_column_order(seed, k, noise):
    data = make_regression_data(seed, 30, 7, 0.8, noise)
    design = ReferenceDesign("y ~ .", data)
    best = min(design.models(), key=lambda model: 30 * np.log(design.fit(model)[1]) + k * len(model))
    for table in (data, data.iloc[:, ::-1]):
        assert set(jaxsel.select("y ~ .", table, criterion=k).terms) == set(best)


@pytest.mark.parametrize("penalty", [0.0, 1.0, 4.0])
def test_first_choices_match_enumeration(penalty):
    data, design = make_mixed_data(1), ReferenceDesign(GROUPED_FORMULA, make_mixed_data(1))
    result = jaxsel.vote(
        GROUPED_FORMULA, data, draws=16, candidates="contenders", rules=["plurality", "stv"], penalty=penalty
    )
    models = design.models()
    risks = pd.DataFrame(design.compute_risks(models, result.posterior, penalty), columns=map(design.label, models))
    assert list(result.first_choice) == list(risks.idxmin(axis=1))
    assert_allclose(result.table.mean_risk, risks.mean()[result.table.index], atol=1e-12)
    direct = jaxsel.elect(risks, rules=["plurality", "stv"])
    assert {rule: set(winners) for rule, winners in result.winners.items()} == {
        rule: set(winners) for rule, winners in direct.winners.items()
    }


@pytest.mark.parametrize("force_branch_and_bound", ["jax"], indirect=True)
@pytest.mark.parametrize("compact_column_count", [3, 7])
@settings(max_examples=4)
@given(seeds, sampled_from([0.0, 0.9]), sampled_from([{}, {"force_in": ["x2"], "force_out": ["x5"]}]))
def test_compacted_nodes_give_the_same_first_choices(compact_column_count, seed, correlation, space):
    data = make_regression_data(seed, 16, 11, correlation)
    options = {"draws": 300, "rules": "plurality", **space}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "_MIN_COMPACTION_COLUMNS", 0)
        patch.setattr(driver, "_MIN_COMPACTION_DRAWS", 0)
        patch.setattr(driver, "_get_compact_column_count", lambda _: compact_column_count)
        patch.setattr(driver, "_MAX_FRONTIER_WIDTH", ByDevice(8, 8))
        patch.setattr(driver, "_STEPS_PER_CALL", 7)
        searched = jaxsel.vote("y ~ .", data, candidates="contenders", **options)
    assert list(searched.first_choice) == list(jaxsel.vote("y ~ .", data, candidates="all", **options).first_choice)


def test_contenders_split_tied_ballots_and_are_labelled():
    data = make_regression_data(0, 30, 4)
    coef = pd.DataFrame([[0, 1, 0, 0, 1], [0, 1, 1, 1, 1.0]], columns=["Intercept", "x0", "x1", "x2", "x3"])
    options = {"posterior": jaxsel.Draws(coef, np.ones(2)), "penalty": 0}
    result, reference = (jaxsel.vote("y ~ .", data, candidates=field, **options) for field in ("contenders", "all"))
    assert_allclose(result.inclusion, [1, 0.75, 0.75, 1])
    assert_allclose(result.table.first_share, reference.table.first_share)
    assert (result.field, reference.field) == ("contenders", "all")
    assert "only the contenders" in " ".join(repr(result).split())


def test_exceeding_max_nodes_raises():
    with pytest.raises(jaxsel.InputError, match=r"budget of 5 nodes.*max_nodes"):
        jaxsel.select("y ~ .", make_regression_data(0, 20, 8), by_size=True, n_best=2, max_nodes=5)


def test_more_than_64_terms():
    rng = np.random.default_rng(0)
    x = np.linalg.qr(np.column_stack([np.ones(100), rng.standard_normal((100, 71))]))[0]
    strong = [0, 33, 64, 69]
    data = (
        pd.DataFrame(x[:, 1:71])
        .add_prefix("x")
        .assign(y=x[:, 1:71] @ (0.01 + 5 * np.isin(range(70), strong)) + x[:, 71])
    )
    assert jaxsel.select("y ~ .", data).terms == [f"x{j}" for j in strong]


def test_more_threads_than_branches(monkeypatch):
    monkeypatch.setattr(driver, "get_thread_count", lambda: 64)
    for seed in range(3):
        assert_best_by_size("y ~ .", make_regression_data(seed, 20, 8))
