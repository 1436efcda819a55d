"""Selection regions against repeated searches, and hybrid intervals against a numerical truncated t distribution."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxsel
from jaxsel.regression.inference import exact_region, selective
from jaxsel.regression.inference.hybrid import compute_hybrid_limits, compute_hybrid_p_values
from jaxsel.regression.inference.multipliers import MaxTBound
from tests.references import make_mixed_data, make_regression_data

pytestmark = pytest.mark.usefixtures("unchecked_shapes")

MIXED = make_mixed_data(1).assign(copy=lambda table: table.x0 + table.x1)
SHIFTS = np.array([-9.1, -6.8, -4.3, -2.2, -0.4, 1.7, 5.9])


def compare_with_repeated_selection(formula, data, **options):
    """Return whether each shift is in the computed region, and whether `select` returns the same model there."""
    model = jaxsel.select(formula, data, **options)
    inference, root = model._intervals.inference, model._fit.inference.root
    starts, stops = inference._required_edges[..., None]
    actual = ((starts < SHIFTS) & (stops > SHIFTS)).any(1)
    design = model._fit.prepend_intercept(model._problem.cases.x[:, model._fit.columns])
    # Each column raises one coefficient by the standard error that the intervals use.
    directions = design @ root @ root.T / model.se.to_numpy() * np.sqrt(inference.dispersion) / model.sigma
    expected = [
        [
            jaxsel.select(f"{formula} + offset(shift)", data.assign(shift=-shift * direction), **options).terms
            == model.terms
            for shift in SHIFTS
        ]
        for direction in directions.T[-3:]
    ]
    return actual[-3:], np.array(expected)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x0 * x1 + g + x2", {"criterion": "aicc", "weights": "w"}),
        ("I(y - 4) ~ 0 + x0 + x1 + x2", {"criterion": "cp", "force_in": "x1", "max_size": 2}),
        ("y ~ x0 * x1 + g + x2", {"search": "forward", "criterion": "aic"}),
        ("y ~ x0 + x1 + copy + g + x2", {"search": "stepwise", "start": "full", "criterion": "adjr2"}),
        ("y ~ x0 + x1 + g + x2", {"search": "backward", "max_size": 3}),
        ("y ~ x0 + x1 + x2", {"coef_penalty": 5.0}),
    ],
)
def test_region_matches_repeated_selection(formula, options):
    actual, expected = compare_with_repeated_selection(formula, MIXED, **options)
    assert not expected.all()
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("search", ["exhaustive", "forward"])
def test_poisson_region_is_close_to_that_of_true_deviances(search):
    data = make_regression_data(0, 300, 4)
    data["y"] = np.random.default_rng(0).poisson(np.exp(1 + 0.12 * data.x0 + 0.1 * data.x2))
    actual, expected = compare_with_repeated_selection("y ~ x0 + x1 + x2 + x3", data, family="poisson", search=search)
    assert not expected.all() and (actual != expected).sum() <= 1


def test_pruned_tree_and_repeated_searches_give_the_region_of_all_rivals(monkeypatch):
    def select_model():
        return jaxsel.select("y ~ .", make_regression_data(3, 60, 13, noise=2.0), criterion="aic")

    monkeypatch.setattr(exact_region, "_MIN_SEPARABLE_NODE_COUNT", 1)
    pruned = select_model().coef_table
    with monkeypatch.context() as patch:
        patch.setattr(exact_region, "_MAX_ELEMENT_COUNT", 0)
        assert select_model().interval_method == "simultaneous"
        searched = select_model().intervals(method="selective")
    monkeypatch.setattr(exact_region, "_MIN_SEPARABLE_NODE_COUNT", np.inf)
    monkeypatch.setattr(exact_region.Quadratics, "is_below", lambda _, limits, region: np.ones(len(limits), bool))
    expected = select_model().coef_table
    assert_allclose(pruned, expected, rtol=1e-6)
    assert_allclose(searched, expected, rtol=1e-3)


def test_long_greedy_search_conditions_on_its_path(monkeypatch):
    data = make_regression_data(0, 60, 6)
    on_model = jaxsel.select("y ~ .", data, search="forward")._intervals.inference._default_edges
    monkeypatch.setattr(selective, "_PATH_COUNT", 10**9)
    model = jaxsel.select("y ~ .", data, search="forward")
    assert "path" in model.coef_table.attrs["note"]
    path_lengths, model_lengths = (
        np.diff(edges.clip(-9, 9), axis=0).sum(-1) for edges in (model._intervals.inference._default_edges, on_model)
    )
    assert (path_lengths <= model_lengths + 1e-3).all() and (path_lengths < model_lengths - 1).any()


@pytest.mark.parametrize(("t", "df"), [(2.3, 12.0), (3.0, np.inf), (-4.5, 40.0)])
def test_hybrid_limits_invert_the_truncated_distribution(t, df):
    edges = np.array([[[-np.inf, 2.1 - t]], [[-2.1 - t, np.inf]]])
    bound = MaxTBound(np.log(400), df, 8)
    band = min(stats.t.isf(0.005 / 800, df), np.sqrt(8 * stats.f.isf(0.005, 8, min(df, 1e8))))
    far_limit = t + compute_hybrid_limits(edges, bound, 0.95)[int(t < 0), 0]
    values = far_limit + np.linspace(-band, band, 400_001)
    density = stats.t.pdf(values - far_limit, df) * (np.abs(values) > 2.1)
    assert_allclose(density[values / t > 1].sum() / density.sum(), 0.045 / (2 * 0.995), rtol=2e-3)
    (p,) = compute_hybrid_p_values(edges, bound, np.array([t]))
    assert_allclose(t + compute_hybrid_limits(edges, bound, 1 - p)[int(t < 0), 0], 0, atol=2e-3)


def test_strong_term_is_significant_with_few_clusters():
    design = {"weights": "WTMEC2YR", "strata": "SDMVSTRA", "cluster": "SDMVPSU", "where": 'age != "0-19"'}
    path = Path(__file__).parents[3] / "docs/data/nhanes.csv.gz"
    table = jaxsel.select("HI_CHOL ~ (age + race + sex)^2", path, family="binomial", **design).coef_table
    assert (table.t.abs() > 5).all()
    assert (table.p < 0.01).all()
