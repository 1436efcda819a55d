"""Worker processes: JAX deadlocks in one forked after its initialization, and each would reserve most of a GPU."""

import os
import sys

from jaxsel._core.errors import InputError
from jaxsel._runtime.compat import is_jax_initialized

_has_inherited_jax = False


def _disable_preallocation() -> None:
    """JAX reads this variable when it creates a GPU client. By default that reserves 75% of the GPU's memory."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _record_fork() -> None:
    global _has_inherited_jax
    _has_inherited_jax = is_jax_initialized()
    _disable_preallocation()


def _is_worker_process() -> bool:
    """A spawned worker has its name before it imports the main module, and its `parent_process()` only afterwards."""
    module = sys.modules.get("multiprocessing.process")
    return module is not None and module.current_process().name != "MainProcess"


def check_not_forked() -> None:
    """Raise InputError in a process that was forked after JAX had started its threads."""
    if _has_inherited_jax:
        raise InputError(
            "This process was forked after JAX had started, and JAX cannot run in it. Start workers with "
            'multiprocessing.get_context("spawn"), or use threads.'
        )


if _is_worker_process():
    _disable_preallocation()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)
