import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxsel import InputError
from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.dispatch import track_execution
from jaxsel.regression import (
    Binomial,
    CoefficientPenalty,
    GreedySearch,
    InformationCriterion,
    ModelSpace,
    Observations,
    best_glm_subsets,
    fit_glm,
    greedy_glm_path,
)
from jaxsel.regression.glm import newton, numpy_adapter
from jaxsel.regression.glm.batches import BatchSolver
from jaxsel.regression.glm.separation import find_separation
from tests.regression.glm.glm_references import FAMILIES, Probit, fit_irls, generate_table

TERMS = 6


def build_observations(x, y, family, *rest, **options):
    with use_numpy():
        return Observations.of(x, y, family, *rest, **options)


@st.composite
def draw_problem(draw):
    """Draw observations, a model space with factors, hierarchy and limits, and an IRLS deviance function."""
    seed = draw(st.integers(0, 10**6))
    rng = np.random.default_rng(seed)
    name = rng.choice(list(FAMILIES))
    widths = rng.choice([1, 1, 2, 3], TERMS)
    needs = np.zeros((TERMS, TERMS), bool)
    if rng.random() < 0.5:
        needs[3, [0, 1]] = needs[5, [0, 1, 3]] = needs[2, 4] = True
    limits = {"force_in": [0] * (rng.random() < 0.3), "force_out": [4] * (rng.random() < 0.2)}
    space = ModelSpace.of(widths, needs=needs, max_size=rng.choice([3, 5, 99, 99]), **limits)
    x, y, weights, offset = generate_table(seed, name, rng.choice([40, 150]), widths.sum())
    if rng.random() < 0.3:
        x[:, -1] = (y == 0) & (rng.random(len(y)) < 0.3)
    if rng.random() < 0.3:
        x[:, 1] = x[:, 0] + 1e-5 * x[:, 0].std() * x[:, 1] / x[:, 1].std()
    intercept = bool(rng.random() < 0.8)

    def compute_deviance(model):
        return fit_irls(x[:, np.array(model)[space.column_terms]], y, name, weights, offset, intercept).deviance

    return build_observations(x, y, FAMILIES[name], weights, offset, intercept=intercept), space, compute_deviance


@settings(max_examples=40)
@given(draw_problem(), st.sampled_from([0.5, 2.0, 5.0]), st.booleans(), st.sampled_from([1, 3]))
def test_exact_search_matches_brute_force(problem, k, by_size, places):
    data, space, compute_deviance = problem
    models = np.array(list(itertools.product([False, True], repeat=TERMS)))
    models = models[space.allows(models)]
    sizes = models @ space.widths
    scores = np.array([compute_deviance(model) for model in models]) + k * sizes
    groups = [sizes == size for size in np.unique(sizes)] if by_size else [sizes >= 0]
    expected = np.concatenate([np.sort(scores[group])[:places] for group in groups])
    actual = best_glm_subsets(data, space, InformationCriterion(k), by_size=by_size, places=places)
    assert len(np.unique(actual, axis=0)) == len(actual)
    np.testing.assert_allclose([scores[(models == model).all(1)].item() for model in actual], expected, atol=1e-5)


@given(
    draw_problem(), st.sampled_from([("forward", False), ("backward", True), ("stepwise", False), ("stepwise", True)])
)
def test_greedy_path_matches_reference(problem, setting):
    data, space, compute_deviance = problem
    direction, from_full = setting
    unlimited = ModelSpace(space.term_widths, True, space.needs, space.forced_in, space.forced_out, np.array(99))

    def compute_score(model):
        return compute_deviance(model) + 2 * model @ space.widths

    path = [~space.forced_out if from_full else space.forced_in]
    while True:
        current = path[-1]
        moves = current ^ np.eye(TERMS, dtype=bool)
        adds = ~current & space.allows(moves) & (direction != "backward")
        moves = moves[adds | (current & unlimited.allows(moves) & (direction != "forward"))]
        best = min(moves, key=compute_score, default=None)
        if best is None or (compute_score(best) >= compute_score(current) and current @ space.widths <= space.max_size):
            break
        path.append(best)
    actual = greedy_glm_path(data, GreedySearch(space, direction, from_full), InformationCriterion(2.0))
    np.testing.assert_allclose(list(map(compute_score, actual)), list(map(compute_score, path)), atol=1e-5)


def test_top_k_search_matches_batched_fits():
    x, y, *_ = generate_table(0, "binomial", 200, 11)
    data = build_observations(x, y, Binomial())
    models = np.array(list(itertools.product([False, True], repeat=11)))
    with use_numpy():
        fits = fit_glm(data, models)
    scores = fits.deviance + 2 * models.sum(1)
    actual = best_glm_subsets(data, ModelSpace.of(11), InformationCriterion(2.0), places=25)
    assert (actual == models[scores.argsort()[:25]]).all()
    penalised = scores + 3 * np.abs(fits.coef[:, 1:] * x.std(0)).sum(1)
    actual = best_glm_subsets(data, ModelSpace.of(11), CoefficientPenalty(InformationCriterion(2.0), 3.0), places=5)
    assert (actual == models[penalised.argsort()[:5]]).all()


@pytest.mark.parametrize("seed", range(12))
def test_search_is_exact_with_sparse_columns_and_counts(seed):
    rng = np.random.default_rng(seed)
    x = np.c_[rng.standard_cauchy((24, 3)), rng.random((24, 4)) < 0.15]
    data = build_observations(x, np.append([3.0, 1, 1, 2], np.zeros(20)), FAMILIES["poisson"])
    models = np.array(list(itertools.product([False, True], repeat=7)))
    actual = best_glm_subsets(data, ModelSpace.of(7), InformationCriterion(2.0), by_size=True)
    with use_numpy():
        deviances = fit_glm(data, models).deviance
        expected = [deviances[models.sum(1) == size].min() for size in range(8)]
        np.testing.assert_allclose(fit_glm(data, actual).deviance, expected, atol=1e-6)


def test_search_is_exact_without_dual_deviance(x64):
    x, y, *_ = generate_table(1, "binomial", 100, 5)
    data = build_observations(x, y, numpy_adapter.wrap_family(Probit()))
    models = np.array(list(itertools.product([False, True], repeat=5)))
    with use_numpy():
        scores = fit_glm(data, models).deviance + 2 * models.sum(1)
    actual = best_glm_subsets(data, ModelSpace.of(5), InformationCriterion(2.0), places=3)
    assert (actual == models[scores.argsort()[:3]]).all()


def test_compiled_search_matches_numpy(x64):
    data = build_observations(*generate_table(5, "binomial", 60, 4)[:2], Binomial())
    options = data, ModelSpace.of(4), InformationCriterion(2.0)
    expected = best_glm_subsets(*options, by_size=True)
    with track_execution("jax"):
        assert (best_glm_subsets(*options, by_size=True) == expected).all()


def test_non_convergence_raises_error(monkeypatch):
    monkeypatch.setattr(newton, "MAX_ITERATIONS", 1)
    data = build_observations(*generate_table(2, "binomial", 100, 5)[:2], Binomial())
    with pytest.raises(InputError, match="did not converge"):
        best_glm_subsets(data, ModelSpace.of(5), InformationCriterion(2.0))


def test_exceeding_max_nodes_raises_error():
    data = build_observations(*generate_table(2, "binomial", 100, 12)[:2], Binomial())
    with pytest.raises(InputError, match="budget of 3 nodes"):
        best_glm_subsets(data, ModelSpace.of(12), InformationCriterion(2.0), by_size=True, max_nodes=3)


def test_find_separation_reports_columns_and_row_count():
    x, y, *_ = generate_table(3, "binomial", 100, 5)
    full_mask = np.ones(5, bool)

    def describe_separation(x, y):
        separation = find_separation(BatchSolver(build_observations(x, y, Binomial())), full_mask)
        return separation and (np.flatnonzero(separation.columns).tolist(), separation.rows)

    assert describe_separation(x, y) is None
    z = (x - x.mean(0)) / x.std(0)
    assert describe_separation(x, 1.0 * (z[:, 1] > z[:, 3])) == ([1, 3], 100)
    x[:, 2] = np.isin(np.arange(100), np.flatnonzero(y)[:4])
    assert describe_separation(x, y) == ([2], 4)


def test_search_far_over_its_budget_stops_at_the_estimate():
    rng = np.random.default_rng(0)
    data = build_observations(rng.normal(size=(150, 40)), rng.random(150) < 0.5, Binomial())
    with pytest.raises(InputError, match="would need far more than its budget of 4,000 nodes"):
        best_glm_subsets(data, ModelSpace.of(40), InformationCriterion(2.0), by_size=True, max_nodes=4000)
