"""The context in which every entry point runs."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from typing import Any, cast

import scipy.linalg  # noqa: F401 (loads SciPy's BLAS, so that ThreadpoolController finds it)
from threadpoolctl import ThreadpoolController

from jaxsel._core.errors import build_unknown_name_error
from jaxsel._core.progress import track_progress
from jaxsel._runtime.dispatch import track_execution
from jaxsel._runtime.forking import check_not_forked
from jaxsel._runtime.settings import pin_jax_settings

_get_threadpool_controller = cache(ThreadpoolController)
_lock = threading.Lock()
_blas_limit = ExitStack()
_reference_count = 0


@contextmanager
def _limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. The last caller to exit restores the previous limit.

    After any call, OpenBLAS threads busy-wait for longer than many searches take.
    """
    global _reference_count
    with _lock:
        if not _reference_count:
            _blas_limit.enter_context(_get_threadpool_controller().limit(limits=1, user_api="blas"))
        _reference_count += 1
    try:
        yield
    finally:
        with _lock:
            _reference_count -= 1
            if not _reference_count:
                _blas_limit.close()


@contextmanager
def runtime_context(description: str, engine: str | None = None) -> Iterator[None]:
    """Pin JAX's settings, select the engine, limit BLAS threads and track progress.

    Args:
        description: The progress message, displayed while no nested task provides one.
        engine: As in `track_execution`.
    """
    check_not_forked()
    with pin_jax_settings(), track_execution(engine), _limit_blas_threads(), track_progress(description, None):
        yield


def entry_point[Function: Callable[..., Any]](description: str) -> Callable[[Function], Function]:
    """Run the decorated function in `runtime_context`. An unknown keyword raises InputError with the closest match.

    A function runs on the engine that its `engine` keyword names. A method of a result uses that result's engine.
    """

    def decorate(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        is_method = "self" in parameters

        @wraps(function)
        def run_entry_point(*arguments: Any, **keywords: Any) -> Any:
            if unknown_names := [name for name in keywords if name not in parameters]:
                raise build_unknown_name_error("option", unknown_names[0], parameters)
            inherited = getattr(arguments[0], "_execution", None) if is_method else None
            with runtime_context(description, inherited.requested_engine if inherited else keywords.get("engine")):
                return function(*arguments, **keywords)

        return cast(Function, run_entry_point)

    return decorate
