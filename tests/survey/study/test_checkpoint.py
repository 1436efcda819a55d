"""Each directory in checkpoints/ holds six replicates, written by a released version in the format in its name."""

import errno
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsel
from jaxsel import regression, survey
from jaxsel._core import files
from jaxsel.survey.study import checkpoint

FORMULA = "RMT85 ~ P85 + CS82 + SS82"
POPULATION = jaxsel.datasets.mu284()
LEGACY_CASES = {
    "auto": {"n": 30, "criterion": ["aic", None, "bic"], "ridge": [0, 0.1]},
    "lin": {"n": 10, "cluster": "CL", "variance": "linearized", "criterion": ["cp", "aic"], "coef_penalty": [0, 2]},
    "pps": {"n": [30, 40], "size": "P75", "strata": "REG", "criterion": None},
}
VALUE_COLUMNS = ["estimate", "se", "df", "size"]


simulate = partial(jaxsel.simulate, engine="numpy")


def copy_fixture(name, tmp_path):
    """Copy a stored checkpoint, and return the copy's directory and the arrays of its first file."""
    directory = shutil.copytree(Path(__file__).parent / "checkpoints" / name, tmp_path / "run")
    with np.load(directory / "design0-000000000-000000006.npz") as arrays:
        return directory, dict(arrays)


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("case", LEGACY_CASES)
def test_formats_1_and_2_load_and_extend_with_one_variance_method(tmp_path, version, case):
    directory, stored = copy_fixture(f"format_{version}_{case}", tmp_path)
    file = directory / "design0-000000000-000000006.npz"
    result = simulate(FORMULA, POPULATION, replicates=7, checkpoint=directory, **LEGACY_CASES[case])
    first = result.replicates.query("replicate < 6 and n == n.min()")
    assert sorted(first.estimate) == sorted(stored["strategies_estimate"].ravel())
    # Replicate 1 is migrated and 6 is new. Each setting checks one of them in each format.
    for setting, rows in result.replicates.groupby("setting"):
        replicate = 1 if (setting + version) % 2 else 6
        row = rows[rows.replicate == replicate]
        expected = jaxsel.estimate(**result.estimate_arguments(replicate, setting)).table
        assert_allclose(row[VALUE_COLUMNS[:3]], expected[VALUE_COLUMNS[:3]], rtol=1e-7)
    assert json.loads((directory / "study.json").read_text())["format"] == checkpoint.FORMAT
    if case != "lin":
        with np.load(file) as arrays:
            assert (arrays["strategies_former_se"] == stored["strategies_se"]).all()
    before = read_files(directory)
    reopened = simulate(FORMULA, POPULATION, replicates=7, checkpoint=directory, **LEGACY_CASES[case])
    assert reopened.replicates.equals(result.replicates)
    assert read_files(directory) == before


def test_format_3_cluster_nonresponse_errors_are_recomputed_once(tmp_path):
    directory, stored = copy_fixture("format_3_response", tmp_path)
    options = {"n": 30, "cluster": "CL", "response": 0.6, "criterion": None, "replicates": 7}
    result = simulate(FORMULA, POPULATION, checkpoint=directory, **options).replicates
    assert_allclose(result[VALUE_COLUMNS], simulate(FORMULA, POPULATION, **options).replicates[VALUE_COLUMNS])
    assert_allclose(result.estimate[:6], stored["strategies_estimate"].ravel())
    assert (result.se[:6] > stored["strategies_se"].ravel()).all()
    assert json.loads((directory / "study.json").read_text())["format"] == checkpoint.FORMAT
    before = read_files(directory)
    assert simulate(FORMULA, POPULATION, checkpoint=directory, **options).replicates.equals(result)
    assert read_files(directory) == before


def test_format_4_keeps_its_estimates_and_gets_the_current_baseline_errors(tmp_path):
    directory, stored = copy_fixture("format_4_response", tmp_path)
    options = {"n": 20, "cluster": "CL", "size": "P75", "response": 0.6, "criterion": None, "replicates": 6}
    actual, expected = (simulate(FORMULA, POPULATION, checkpoint=path, **options) for path in (directory, None))
    assert actual.replicates.estimate.tolist() == stored["strategies_estimate"].ravel().tolist()
    assert_allclose(actual.baselines.mean_se, expected.baselines.mean_se)
    assert actual.baselines.mean_se.iloc[0] != pytest.approx(stored["baselines_se"][:, 0].mean(), rel=0.01)
    with np.load(directory / "design0-000000000-000000006.npz") as arrays:
        assert (arrays["baselines_former_se"] == stored["baselines_se"]).all()


def test_legacy_study_without_terms_stays_calibrated(tmp_path):
    directory, stored = copy_fixture("format_3_no_terms", tmp_path)
    options = {"n": 30, "size": "P75", "replicates": 8}
    expected = simulate("RMT85 ~ 1", POPULATION, calibration="linear", **options).replicates
    for _ in range(2):
        actual = simulate("RMT85 ~ 1", POPULATION, checkpoint=directory, **options)
        assert_allclose(actual.replicates.estimate, expected.estimate)
    assert_allclose(expected.estimate[:6], stored["strategies_estimate"].ravel())
    assert "are calibrated to the population size" in str(actual)


def test_legacy_study_with_built_in_modules_loads(tmp_path):
    directory, stored = copy_fixture("format_3_modules", tmp_path)
    size = POPULATION.P75.to_numpy(float)
    two_stage = survey.TwoStage(POPULATION.CL.to_numpy() - 1, survey.SimpleRandom(50, 10), 3)
    result = simulate(
        FORMULA,
        POPULATION,
        n=[survey.RandomisedSystematic(size, 30), survey.ProportionalToSize(size, 30), two_stage],
        criterion=regression.CoefficientPenalty(regression.InformationCriterion(2.0), 1.0),
        calibration=survey.Raking(),
        variance=survey.CrossFitted(),
        folds=survey.DealtFolds(3),
        replicates=6,
        checkpoint=directory,
    )
    assert result.replicates.estimate[:6].tolist() == stored["strategies_estimate"].ravel().tolist()


def run_moment_study(power, directory):
    def compute_moment(weights, values):
        return weights @ values[:, 0] ** power / weights.sum()

    options = {"n": 30, "replicates": 6, "variance": "linearized", "statistic": compute_moment}
    return jaxsel.simulate("SS82 ~ 1", POPULATION, checkpoint=directory, **options).replicates.estimate.tolist()


def test_different_closure_raises(tmp_path):
    assert run_moment_study(1, tmp_path) == run_moment_study(1, tmp_path)
    with pytest.raises(jaxsel.InputError, match="differs in 'code'"):
        run_moment_study(2, tmp_path)


def test_legacy_study_verifies_user_function_by_recomputation(tmp_path):
    directory, stored = copy_fixture("format_3_function", tmp_path)
    with pytest.raises(jaxsel.InputError, match="does not reproduce"):
        run_moment_study(2, directory)
    assert run_moment_study(1, directory) == stored["strategies_estimate"].ravel().tolist()


def test_legacy_study_with_different_random_stream_raises_without_writing(tmp_path, monkeypatch):
    directory, _ = copy_fixture("format_3_no_terms", tmp_path)
    monkeypatch.setattr("jaxsel._analysis.studies.simulation.create_key", lambda _: jax.random.key(1))
    before = read_files(directory)
    with pytest.raises(jaxsel.InputError, match="JAX_THREEFRY_PARTITIONABLE"):
        simulate("RMT85 ~ 1", POPULATION, n=30, size="P75", replicates=7, checkpoint=directory)
    assert read_files(directory) == before


def fail_writes_after(monkeypatch, success_count):
    """Raise ENOSPC on every write after `success_count` successful ones."""
    successes = iter(range(success_count))

    def sync_or_fail(_descriptor):
        if next(successes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(files.os, "fsync", sync_or_fail)


run_small_study = partial(simulate, FORMULA, POPULATION, n=30, replicates=20, variance="linearized")


def test_failed_first_write_leaves_the_directory_usable(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        fail_writes_after(patch, 0)
        with pytest.raises(jaxsel.InputError, match="No space left"):
            run_small_study(checkpoint=tmp_path)
    assert not read_files(tmp_path)
    assert run_small_study(checkpoint=tmp_path).count == 20


def test_empty_manifest_of_a_killed_study_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_MANIFEST_TIMEOUT_SECONDS", 0)
    (tmp_path / "study.json").touch()
    assert run_small_study(checkpoint=tmp_path).replicates.equals(run_small_study(checkpoint=tmp_path).replicates)


def test_failed_later_write_still_returns_the_result(tmp_path, monkeypatch):
    expected = run_small_study().replicates
    with monkeypatch.context() as patch:
        fail_writes_after(patch, 2)
        with pytest.warns(RuntimeWarning, match="No space left.*replicates from 16"):
            assert run_small_study(checkpoint=tmp_path).replicates.equals(expected)
    assert sorted(read_files(tmp_path)) == ["design0-000000000-000000016.npz", "study.json"]
    assert run_small_study(checkpoint=tmp_path).replicates.equals(expected)


def test_checkpoint_resumes_extends_and_rejects_different_settings(tmp_path):
    directory = tmp_path / "run"

    def run_study(replicates, data=POPULATION, **options):
        options = {"n": 30, "variance": "linearized", "by": "REG", "statistic": "mean"} | options
        return simulate(FORMULA, data, replicates=replicates, **options).replicates[VALUE_COLUMNS]

    for count in (3, 8, 5):
        assert run_study(count, checkpoint=directory).equals(run_study(count))
    before = read_files(directory)
    assert sorted(before) == ["design0-000000000-000000003.npz", "design0-000000003-000000008.npz", "study.json"]
    changes = {
        "seed": {"seed": 1},
        "ridge": {"ridge": 0.1},
        "data": {"data": POPULATION.assign(P85=POPULATION.P85 + 1)},
        "estimates": {"statistic": "total"},
        "designs": {"response": 0.9},
        "calibration": {"calibration": "raking"},
        "lasso": {"lasso": 0.1},
    }
    for name, change in changes.items():
        with pytest.raises(jaxsel.InputError, match=f"differs in .*'{name}'"):
            run_study(5, checkpoint=directory, **change)
    with pytest.raises(jaxsel.InputError, match="holds other files"):
        run_study(5, checkpoint=tmp_path)
    assert read_files(directory) == before

    first = directory / min(before)
    with np.load(first) as stored:
        arrays = dict(stored)
    np.savez(first, **arrays | {"strategies_size": arrays["strategies_size"] * 0 + 9})
    assert (run_study(3, checkpoint=directory)["size"] == 9).all(), "stored replicates are read, not computed again"
    first.write_bytes(before[first.name][:100])
    with pytest.raises(jaxsel.InputError, match="is damaged"):
        run_study(3, checkpoint=directory)


def test_model_modules_are_identified_by_field_values(tmp_path):
    def run_study(columns):
        model = survey.FixedModel(np.array(columns))
        return simulate(FORMULA, POPULATION, n=30, replicates=2, model=model, checkpoint=tmp_path)

    run_study([True, False, True])
    run_study([True, False, True])
    with pytest.raises(jaxsel.InputError, match="differs in 'criterion'"):
        run_study([True, True, True])


def test_exactly_one_concurrent_study_creates_the_checkpoint(tmp_path):
    barrier = threading.Barrier(4)

    def try_open_checkpoint(directory, seed):
        barrier.wait()
        try:
            checkpoint.open_checkpoint(directory, {"seed": seed})
        except jaxsel.InputError as error:
            return "another study" not in str(error)
        return True

    with ThreadPoolExecutor(4) as pool:
        for attempt in range(20):
            assert sum(pool.map(try_open_checkpoint, [tmp_path / str(attempt)] * 4, range(4))) == 1
