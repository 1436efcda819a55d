"""Kernels: jitted functions whose compiled programs the entry points cache, in memory and on disk."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxsel._core.progress import track_progress
from jaxsel._runtime import compile_cache
from jaxsel._runtime.arrays import is_using_numpy, use_numpy
from jaxsel._runtime.compiler import get_compiler_options
from jaxsel._runtime.devices import get_device_count
from jaxsel._runtime.dispatch import record_compiled_call

MAX_LOADED_PROGRAMS = 48
"""Each loaded program holds up to several hundred memory maps, and Linux allows a process 65,530."""

_ARRAY_TYPES = (jax.Array, np.ndarray, np.generic)
_is_caching_programs = ContextVar("is_caching_programs", default=False)
_is_low_optimization = ContextVar("is_low_optimization", default=False)


@contextmanager
def use_program_cache() -> Iterator[None]:
    """Cache kernels' programs. Outside this context a kernel is a plain jitted function, with the caller's settings."""
    token = _is_caching_programs.set(True)
    try:
        yield
    finally:
        _is_caching_programs.reset(token)


@contextmanager
def use_low_optimization(enabled: bool = True) -> Iterator[None]:
    """Compile in less than half the time, to code that may run several times slower. For short computations."""
    token = _is_low_optimization.set(enabled)
    try:
        yield
    finally:
        _is_low_optimization.reset(token)


class _KernelCall(NamedTuple):
    """The static part of a call to a kernel.

    Attributes:
        function: The undecorated function.
        structure: The tree structure of `(arguments, keywords)`.
        constants: Each leaf of that tree, with None in place of an array.
    """

    function: Callable[..., Any]
    structure: Any
    constants: tuple[Any, ...]

    def build_jitted_function(self, donate: int | None = None) -> Any:
        """Return a jitted function of the array leaves, which donates those of the argument at index `donate`."""

        def run_function(*arrays: Any) -> Any:
            remaining = iter(arrays)
            leaves = [next(remaining) if constant is None else constant for constant in self.constants]
            arguments, keywords = self.structure.unflatten(leaves)
            with use_numpy(False):
                return self.function(*arguments, **keywords)

        run_function.__name__ = self.function.__name__
        return jax.jit(run_function, donate_argnums=() if donate is None else self._get_array_indices(donate))

    def _get_array_indices(self, argument_index: int) -> range:
        """Return the indices, among the array leaves, of those in the argument at `argument_index`."""
        leaf_counts = [argument.num_leaves for argument in self.structure.children()[0].children()]
        start = sum(leaf_counts[:argument_index])
        stop = start + leaf_counts[argument_index]
        return range(self.constants[:start].count(None), self.constants[:stop].count(None))


_get_jitted_function = lru_cache(4 * MAX_LOADED_PROGRAMS)(_KernelCall.build_jitted_function)


class _LazyProgram:
    """A program that the first thread to request it loads or compiles, while other threads block."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._compiled: Any = None

    def get_compiled(self, key: Hashable, compile_program: Callable[[], Any]) -> Any:
        with self._lock:
            self._compiled = self._compiled or compile_cache.load_or_compile(key, compile_program)
        return self._compiled


_programs: OrderedDict[Hashable, _LazyProgram] = OrderedDict()
_programs_lock = threading.Lock()
_lowering_lock = threading.RLock()
"""Tracing holds the GIL and compiling does not, so serializing the traces lets compilations start earlier."""


def _get_program(call: _KernelCall, arrays: list[Any], donate: int | None, one_thread: bool) -> Any:
    low_optimization = _is_low_optimization.get()
    shapes = tuple((array.shape, array.dtype, getattr(array, "weak_type", False)) for array in arrays)
    shardings = tuple(getattr(array, "sharding", None) for array in arrays) if get_device_count() > 1 else ()
    settings = jax.config.jax_enable_x64, jax.config.jax_default_device, jax.config.jax_threefry_partitionable
    key = call, shapes, shardings, low_optimization, settings

    def compile_program() -> Any:
        with track_progress("Compiling"):
            with _lowering_lock:
                lowered = call.build_jitted_function(donate).lower(*arrays)
            return lowered.compile(get_compiler_options(one_thread, low_optimization))

    with _programs_lock:
        program = _programs.setdefault(key, _LazyProgram())
        _programs.move_to_end(key)
        if len(_programs) > MAX_LOADED_PROGRAMS:
            _programs.popitem(last=False)
    return program.get_compiled(key, compile_program)


def kernel[Function: Callable[..., Any]](
    donate: int | None = None, one_thread: bool = False
) -> Callable[[Function], Function]:
    """Jit a function that returns arrays. As in `equinox.filter_jit`, every leaf that is not an array is static.

    Args:
        donate: The index of a positional argument whose buffers the result may reuse.
        one_thread: Whether one instance runs on each core, so that XLA should not parallelize its loops.
    """

    def decorate(function: Function) -> Function:
        @wraps(function)
        def run_kernel(*arguments: Any, **keywords: Any) -> Any:
            if is_using_numpy() or jax.config.jax_disable_jit:
                return function(*arguments, **keywords)
            record_compiled_call()
            leaves, structure = jax.tree.flatten((arguments, keywords))
            arrays = [leaf for leaf in leaves if isinstance(leaf, _ARRAY_TYPES)]
            constants = tuple(None if isinstance(leaf, _ARRAY_TYPES) else leaf for leaf in leaves)
            call = _KernelCall(function, structure, constants)
            if not _is_caching_programs.get() or any(isinstance(array, jax.core.Tracer) for array in arrays):
                return _get_jitted_function(call)(*arrays)
            return _get_program(call, arrays, donate, one_thread)(*arrays)

        return cast(Function, run_kernel)

    return decorate
