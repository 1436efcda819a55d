"""What jaxsel changes in its caller's process, and in worker processes."""

import os
import subprocess
import sys

import pytest

COLLECTOR_SCRIPT = """
import gc, sys
calls = []
def wrap(name, function):
    def record(*arguments):
        if sys._getframe(1).f_globals["__name__"].startswith("jaxsel"):
            calls.append(name)
        return function(*arguments)
    return record
for name in ("disable", "enable", "freeze", "set_threshold", "collect"):
    setattr(gc, name, wrap(name, getattr(gc, name)))
import jaxsel
jaxsel.select("y ~ .", jaxsel.datasets.hald())
print(calls)
"""

WORKER_SCRIPT = """
import multiprocessing, os
import jaxsel

def get_setting():
    return os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE")

if __name__ == "__main__":
    print(get_setting())
    for method in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.apply(get_setting))
"""


def run_script(text, directory, **variables):
    (path := directory / "script.py").write_text(text)
    environment = {name: value for name, value in os.environ.items() if name != "XLA_PYTHON_CLIENT_PREALLOCATE"}
    command = [sys.executable, path]
    return subprocess.run(command, env=environment | variables, capture_output=True, text=True, check=True).stdout


def test_library_call_does_not_configure_the_garbage_collector(tmp_path):
    assert run_script(COLLECTOR_SCRIPT, tmp_path).strip() == "[]"


@pytest.mark.parametrize(
    ("variables", "in_parent", "in_workers"),
    [({}, "None", "false"), ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true", "true")],
)
def test_workers_do_not_preallocate_gpu_memory_by_default(tmp_path, variables, in_parent, in_workers):
    parent, *workers = run_script(WORKER_SCRIPT, tmp_path, **variables).split()
    assert (parent, set(workers)) == (in_parent, {in_workers})
