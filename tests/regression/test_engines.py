"""Linear searches, averages and resampling give equal results on both engines, and report the one that ran."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsel
from jaxsel._runtime import kernels
from jaxsel._runtime.dispatch import Stage, get_execution, get_max_numpy_size, track_execution
from jaxsel._runtime.precision import compute_context
from jaxsel.regression import ModelSpace, factorise
from jaxsel.regression.search.branch_and_bound import driver
from jaxsel.regression.search.branch_and_bound.objectives import BiasBySizeObjective
from tests.references import ReferenceDesign, make_mixed_data, make_regression_data

NARROW = make_regression_data(0, 60, 5)
WIDE = make_regression_data(1, 60, 13)


@pytest.fixture
def kernel_names(monkeypatch):
    """The names of the compiled kernels that are called while a test runs."""
    names = []
    get_program = kernels._get_program

    def record_name(call, *arguments):
        names.append(call.function.__name__)
        return get_program(call, *arguments)

    monkeypatch.setattr(kernels, "_get_program", record_name)
    return names


def run_on_both_engines(run, kernel_names, expected_kernel):
    eager = run("numpy")
    eager_table = eager.table
    assert (eager.engine, eager.backend, kernel_names) == ("numpy", "cpu", [])
    compiled = run("jax")
    assert (compiled.engine, compiled.backend) == ("jax", jax.default_backend())
    assert expected_kernel in kernel_names
    pd.testing.assert_frame_equal(compiled.table, eager_table, rtol=1e-8)
    return compiled, eager


@pytest.mark.parametrize(
    ("data", "options", "expected_kernel"),
    [
        (NARROW, {"by_size": True}, "_score_all_subsets"),
        (WIDE, {"max_size": 2}, "_score_listed_models"),
        (WIDE, {}, "_resume_search"),
        (make_mixed_data(0), {"search": "stepwise"}, "_take_step"),
        (NARROW, {"search": "forward", "criterion": "cv", "folds": 3}, "_take_step"),
        (NARROW.assign(x4=NARROW.x0 + 1e-6 * NARROW.x4), {"search": "forward", "force_in": "x4"}, "_take_step"),
    ],
)
def test_select_is_equal_on_both_engines(data, options, expected_kernel, kernel_names):
    compiled, eager = run_on_both_engines(
        lambda engine: jaxsel.select("y ~ .", data, engine=engine, **options), kernel_names, expected_kernel
    )
    assert compiled.terms == eager.terms


@pytest.mark.parametrize(("data", "expected_kernel"), [(NARROW, "_search_all_subsets_of_chunk")])
def test_stability_uses_the_engine_of_its_selection(data, expected_kernel, kernel_names):
    run_on_both_engines(
        lambda engine: jaxsel.select("y ~ .", data, engine=engine).stability(8), kernel_names, expected_kernel
    )


def test_average_is_equal_on_both_engines(kernel_names):
    compiled, eager = run_on_both_engines(
        lambda engine: jaxsel.average("y ~ .", NARROW, prior="g", engine=engine), kernel_names, "_sum_batches"
    )
    assert_allclose(compiled.coef_table, eager.coef_table, rtol=1e-8)
    assert_allclose(compiled.log_evidence, eager.log_evidence)


def test_first_choices_in_numpy_compile_nothing_and_match_enumeration(compilations):
    factor = factorise(NARROW.drop(columns="y").to_numpy(), NARROW.y.to_numpy())
    root = np.asarray(factor.root)
    slopes = np.random.default_rng(0).standard_normal((300, 5)) @ root.T * 1.5
    with compute_context(), track_execution("numpy"):
        actual = driver.find_min_risk_models(root, slopes, ModelSpace.of(5), 2.0).scores[:, 0]
        assert (get_execution().engine, compilations) == ("numpy", [])
    inverse = root @ root.T
    risks = []
    for index in range(32):
        dropped = np.flatnonzero(index >> np.arange(5) & 1)
        biases = np.vecdot(slopes[:, dropped] @ np.linalg.inv(inverse[np.ix_(dropped, dropped)]), slopes[:, dropped])
        risks.append(biases + 2 * (5 - len(dropped)))
    assert_allclose(actual, np.min(risks, axis=0))


@pytest.mark.parametrize("entry_point", [jaxsel.select, jaxsel.average])
def test_auto_does_not_depend_on_earlier_calls(entry_point, kernel_names):
    options = {"n_best": 3} if entry_point is jaxsel.select else {}
    assert [entry_point("y ~ .", WIDE, **options).engine for _ in range(3)] == ["numpy"] * 3
    assert kernel_names == []


def test_a_search_that_outlasts_the_numpy_step_limit_is_finished_by_the_compiled_one(monkeypatch):
    monkeypatch.setattr(driver, "get_max_numpy_size", lambda _: 2)
    data = make_regression_data(0, 60, 11)
    result = jaxsel.select("y ~ .", data, by_size=True, n_best=2, max_size=10)
    design = ReferenceDesign("y ~ .", data)
    expected = sorted(design.fit(model)[1] for model in design.models(max_size=2) if design.size(model) == 2)[:2]
    assert result.engine == "jax"
    assert_allclose(result.table.query("size == 2").rss, expected)


def test_a_long_search_by_size_is_compiled_from_the_start():
    short, long = (driver._estimate_step_count(BiasBySizeObjective(), count) for count in (36, 41))
    assert short < get_max_numpy_size(Stage.EXACT_SEARCH) < long
