"""The thread pool, forked processes and progress display."""

import os
import sys
import threading
import warnings

import pytest

import jaxsel
from jaxsel._core import progress
from jaxsel._runtime import parallel


def test_map_parallel_can_be_nested():
    def sum_products(outer):
        return sum(parallel.map_parallel(lambda item: outer * item, range(5), None))

    assert list(parallel.map_parallel(sum_products, range(9), None)) == [10 * outer for outer in range(9)]


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_thread_count_respects_cgroup_quota(files, count, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(parallel, "_CGROUP_DIRECTORY", tmp_path)
    monkeypatch.setattr(parallel, "_read_cpu_quota", parallel._read_cpu_quota.__wrapped__)
    assert parallel.get_thread_count() == count


def test_result_is_independent_of_thread_count(monkeypatch):
    tables = []
    for count in (1, 5):
        monkeypatch.setenv("JAXSEL_THREADS", str(count))
        assert parallel.get_thread_count() == count
        tables.append(jaxsel.vote("y ~ .", jaxsel.datasets.hald()).table)
    assert tables[0].equals(tables[1])
    monkeypatch.setenv("JAXSEL_THREADS", "many")
    with pytest.raises(jaxsel.InputError, match="JAXSEL_THREADS must be"):
        jaxsel.vote("y ~ .", jaxsel.datasets.hald())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_process_raises_input_error():
    hald = jaxsel.datasets.hald()
    jaxsel.vote("y ~ .", hald, draws=9)
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        try:
            jaxsel.select("y ~ .", hald)
        except jaxsel.InputError as error:
            os._exit(7 if "spawn" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_progress_is_displayed_in_a_notebook_and_then_cleared(monkeypatch):
    written, is_displayed = [], threading.Event()

    class RecordingStream:
        def write(self, text):
            written.append(text)
            if "Counting: 50%" in text:
                is_displayed.set()

        def flush(self):
            pass

    monkeypatch.setitem(sys.modules, "ipykernel", None)
    monkeypatch.setattr(sys, "stderr", RecordingStream())
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0.01)
    with progress.track_progress("Voting"), progress.track_progress("Counting", 4) as report:
        report(2)
        assert is_displayed.wait(60)
    assert "".join(written).endswith(" \r")
