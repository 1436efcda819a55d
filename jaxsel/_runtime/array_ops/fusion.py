"""Control over which operations XLA fuses or skips."""

from collections.abc import Callable

import numpy as np

from jaxsel._runtime.arrays import Array, is_using_numpy, xp
from jaxsel._runtime.control_flow import cond
from jaxsel._runtime.devices import is_on_cpu


def is_xla_on_cpu() -> bool:
    """Whether the current code is traced for XLA's CPU backend."""
    return not is_using_numpy() and is_on_cpu()


def prevent_fusion(array: Array) -> Array:
    """Return `array` stored contiguously in memory, so that XLA does not recompute it inside each consumer."""
    if is_using_numpy():
        return np.asarray(array, order="C")
    if not is_on_cpu() or not array.size:
        return array
    # XLA does not fuse across a scatter of more than one update, and runs the scatter in place.
    first_element = xp.asarray(array).at[(np.zeros(2, np.int32),) * array.ndim]
    scatter = first_element.max if array.dtype == bool else first_element.add
    return scatter(array.dtype.type(0), mode="promise_in_bounds")


def compute_if_needed(is_needed: Array, compute: Callable[[], Array], default: Array) -> Array:
    """Return `compute()`, which must equal `default` if `is_needed` is false.

    The CPU skips the call in that case. An accelerator does not, because a branch synchronizes with the host.
    """
    return cond(is_needed, compute, lambda: default) if is_on_cpu() else compute()
