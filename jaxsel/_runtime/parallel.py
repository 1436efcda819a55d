"""A thread pool with one thread per core, for independent tasks."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from functools import cache
from itertools import islice
from pathlib import Path

import jax

from jaxsel._core.errors import validate_integer
from jaxsel._core.progress import track_progress
from jaxsel._runtime.devices import get_device_count, is_compiling_for_cpu
from jaxsel._runtime.settings import pin_jax_settings
from jaxsel._runtime.sharding import fetch_to_host

THREADS_VARIABLE = "JAXSEL_THREADS"

_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
_WORKER_NAME_PREFIX = "jaxsel worker"
_precompiled_keys: set[Hashable] = set()


@cache
def _read_cpu_quota() -> float:
    """Return this process's CPU quota in cores, from cgroup v2 or v1, or infinity if it has none."""
    for file_names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((_CGROUP_DIRECTORY / name).read_text() for name in file_names).split())
            return quota / period if quota > 0 else math.inf
    return math.inf


def get_thread_count() -> int:
    """Return the pool's size: one per core on a single CPU device, where XLA runs a loop of small steps on one core."""
    if not is_compiling_for_cpu() or get_device_count() > 1:
        return 1
    if setting := os.environ.get(THREADS_VARIABLE):
        return validate_integer(THREADS_VARIABLE, int(setting) if setting.isdecimal() else setting, 1, 1024)
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(core_count, _read_cpu_quota()))


@cache
def _get_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    """Return a persistent pool. The scheduler initially runs newly created threads on the same core."""
    return ThreadPoolExecutor(thread_count, _WORKER_NAME_PREFIX)


def _is_worker_thread() -> bool:
    return threading.current_thread().name.startswith(_WORKER_NAME_PREFIX)


def submit_task[Output](task: Callable[[], Output]) -> Future[Output]:
    """Run `task` in the pool with this thread's settings. A worker thread runs it synchronously, to avoid deadlock."""
    if _is_worker_thread():
        future: Future[Output] = Future()
        future.set_result(task())
        return future
    is_x64 = jax.config.jax_enable_x64
    device = jax.config.jax_default_device

    def run_task() -> Output:
        with jax.enable_x64(is_x64), jax.default_device(device), pin_jax_settings():
            return task()

    return _get_thread_pool(get_thread_count()).submit(copy_context().run, run_task)


def precompile_in_background(key: Hashable, warm_up: Callable[[], object]) -> None:
    """Call `warm_up` on another core, once per process and `key`, so that its programs are compiled or loaded.

    An exception in `warm_up` is ignored, because the call that needs the programs raises it again.
    """
    if get_thread_count() > 1 and not _is_worker_thread() and key not in _precompiled_keys:
        _precompiled_keys.add(key)
        submit_task(warm_up)


def map_parallel[Item, Output](
    function: Callable[[Item], Output],
    items: Sequence[Item],
    description: str | None,
    *,
    to_host: bool = True,
    max_concurrency: int = 2**31,
    on_exit: Callable[[], None] = lambda: None,
) -> Iterator[Output]:
    """Apply `function` to `items` in the pool.

    Args:
        function: The task.
        items: Its arguments.
        description: The progress message, or None for none.
        to_host: Whether each output is converted to NumPy.
        max_concurrency: The maximum number of concurrent tasks.
        on_exit: Called before waiting for the running tasks, so that it can signal them to stop after an exception.

    Yields:
        The outputs, in the order of `items`.
    """

    def submit_item(item: Item) -> Future[Output]:
        return submit_task(lambda: fetch_to_host(function(item)) if to_host else function(item))

    with track_progress(description, len(items)) as report_progress:
        unsubmitted = iter(items)
        max_pending = 2 * get_thread_count() if max_concurrency >= get_thread_count() else max_concurrency
        pending = deque(map(submit_item, islice(unsubmitted, max_pending)))
        try:
            for index in range(len(items)):
                # A future stays in `pending` until it completes, so that the cleanup after an interrupt waits for it.
                yield pending[0].result()
                pending.popleft()
                pending.extend(map(submit_item, islice(unsubmitted, 1)))
                report_progress(index + 1)
        finally:
            on_exit()
            wait([future for future in pending if not future.cancel()])
