"""Execution of a kernel `function(data, *shared, *batch)` on a batch of models, in NumPy or compiled."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxsel._runtime.arrays import Array, use_numpy
from jaxsel._runtime.devices import ByDevice
from jaxsel._runtime.kernels import kernel
from jaxsel._runtime.padding import pad_axis, round_up_to_power_of_two
from jaxsel._runtime.sharding import fetch_to_host
from jaxsel._runtime.trees import tree_take
from jaxsel.regression.glm import numpy_adapter
from jaxsel.regression.glm.observations import Observations

MAX_DENSE_COLUMNS = 128
"""Above this column count, a compiled batch is fitted on a copy of only the columns that its models use."""

_MAX_BATCH_ELEMENTS = ByDevice(2**16, 2**25)
_MAX_BATCH_SIZE = ByDevice(256, 2**15)
_MAX_SPARSE_BATCH_SIZE = 64
_MAX_PRODUCT_ELEMENTS = ByDevice(2**23, 2**27)
_PADDING_RATIO = ByDevice(16, 4)
"""The ratio between consecutive padded batch sizes. Each size compiles its own program."""

_program_lock = threading.Lock()
"""Two compiled programs that solve batches of equations at once can deadlock XLA's thread pool."""


def count_models(batch: Any) -> int:
    """Return the length of the first axis of the leaves of `batch`."""
    return len(jax.tree.leaves(batch)[0])


def iterate_running_models(take_step: Callable[[np.ndarray, Any], Any], coef_mask: np.ndarray, state: Any) -> Any:
    """Apply `take_step(coef_mask, state)` to the models with `state.is_running`, until there are none.

    `state` is a named tuple of arrays with one row per model. Finished models are removed from the batch, because a
    separated model needs many more iterations than the others.
    """
    state = jax.tree.map(np.array, state)
    while (is_running := np.array(state.is_running)).any():
        for field, values in zip(state, take_step(coef_mask[is_running], tree_take(state, is_running)), strict=True):
            field[is_running] = values
    return state


@kernel()
def _compute_pair_products(data: Observations) -> Array:
    return data.pair_products()


class Runner:
    """Runs kernels in NumPy, in batches sized for the CPU cache.

    Args:
        data: The observations, with a family from `numpy_adapter.wrap_family`.
        stores_products: Whether to compute `data.pair_products()` once for all batches, if they fit in memory.
    """

    is_compiled = False

    def __init__(self, data: Observations, stores_products: bool) -> None:
        self._host_data = data
        self._stores_products = stores_products

    @cached_property
    def batch_size(self) -> int:
        """The maximum number of models in one call."""
        column_count = self._host_data.columns
        matrix_size = column_count**2 if self.is_compiled else min(column_count, MAX_DENSE_COLUMNS) ** 2 // 4
        is_sparse = self.is_compiled and column_count > MAX_DENSE_COLUMNS
        with use_numpy(not self.is_compiled):
            size = round_up_to_power_of_two(_MAX_BATCH_ELEMENTS.element_limit // (len(self._host_data.y) + matrix_size))
            return min(size, _MAX_SPARSE_BATCH_SIZE if is_sparse else _MAX_BATCH_SIZE.value)

    def _transfer_data(self) -> Observations:
        return self._host_data

    @cached_property
    def _data(self) -> Observations:
        data = self._transfer_data()
        with use_numpy(not self.is_compiled):
            fits_in_memory = data.design.size * data.columns // 2 <= _MAX_PRODUCT_ELEMENTS.element_limit
            if self._stores_products and self.batch_size > 2 and fits_in_memory:
                return replace(data, products=_compute_pair_products(data))
        return data

    def split(self, model_count: int) -> list[slice]:
        """Split `model_count` models into batches."""
        return [slice(start, start + self.batch_size) for start in range(0, model_count, self.batch_size)]

    @use_numpy()
    def call(self, function: Callable[..., Any], *batch: Any, shared: tuple[Any, ...] = ()) -> Any:
        """Run one batch. The outputs may be padded and on the device: pass them to `fetch_outputs`, or as `shared`."""
        return function(self._data, *shared, *batch)

    def fetch_outputs(self, outputs: Any, model_count: int) -> Any:
        """Convert outputs of `call` to NumPy arrays of `model_count` rows."""
        return outputs

    def run(self, function: Callable[..., Any], *batch: Any, shared: tuple[Any, ...] = ()) -> Any:
        """Run one batch, and return NumPy arrays."""
        return self.fetch_outputs(self.call(function, *batch, shared=shared), count_models(batch))


class CompiledRunner(Runner):
    """Runs kernels as compiled programs. The observations are copied to the device once."""

    is_compiled = True

    def _transfer_data(self) -> Observations:
        data = replace(self._host_data, family=numpy_adapter.unwrap_family(self._host_data.family))
        return jax.tree.map(lambda leaf: jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf, data)

    @use_numpy(False)
    def call(self, function: Callable[..., Any], *batch: Any, shared: tuple[Any, ...] = ()) -> Any:
        model_count = count_models(batch)
        padded_count = max(self.batch_size, round_up_to_power_of_two(model_count))
        while padded_count // _PADDING_RATIO.value >= model_count:
            padded_count //= _PADDING_RATIO.value
        padded_batch = jax.tree.map(lambda leaf: pad_axis(leaf, padded_count), batch)
        with _program_lock:
            return jax.block_until_ready(function(self._data, *shared, *padded_batch))

    @use_numpy(False)
    def fetch_outputs(self, outputs: Any, model_count: int) -> Any:
        return tree_take(fetch_to_host(outputs), slice(model_count))
