"""Execution of replicates in chunks, over threads, devices and hosts, so that memory use is bounded by the chunk size.

`simulate` and `compare` both use it. A batch of replicates is any pytree whose leading axis indexes them.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Int

from jaxsel._core.progress import track_progress
from jaxsel._runtime.arrays import Array
from jaxsel._runtime.control_flow import map_prefix
from jaxsel._runtime.devices import ByDevice, get_device_count
from jaxsel._runtime.kernels import use_low_optimization
from jaxsel._runtime.padding import round_up_to_power_of_two
from jaxsel._runtime.parallel import get_thread_count, map_parallel
from jaxsel._runtime.sharding import sharded_kernel
from jaxsel._runtime.trees import tree_concatenate
from jaxsel.survey.study.checkpoint import Checkpoint
from jaxsel.survey.study.model_selector import add_batch_axis
from jaxsel.survey.study.outcomes import count_replicates
from jaxsel.survey.study.termination import save_on_sigterm

_BATCH_ELEMENT_COUNT = ByDevice(2**18, 2**28)
_MAX_BATCH_SIZE = ByDevice(256, 2**14)
_BATCHES_PER_CALL = ByDevice(32, 1)
_CHUNKS_PER_THREAD = 4
_HOST_CHUNK_SIZE = 16


def compute_batch_size(element_count: int) -> int:
    """Return the number of replicates in one vectorised batch over all devices, given the elements of one replicate."""
    size = round_up_to_power_of_two(_BATCH_ELEMENT_COUNT.element_limit // element_count + 1)
    return min(size, _MAX_BATCH_SIZE.value) * get_device_count()


def split_replicate_indices(indices: range, batch: int) -> list[range]:
    """Split `indices` into multiples of `batch`. A short range gets smaller chunks, so that every thread has work."""
    batch_count = len(indices) // (_CHUNKS_PER_THREAD * get_thread_count() * batch)
    size = batch * int(np.clip(batch_count, 1, _BATCHES_PER_CALL.value))
    return [indices[first : first + size] for first in range(0, len(indices), size)]


@sharded_kernel((None, 1, None), 1, one_thread=True)
def _run_chunk(run_batch: Partial, indices: Int[Array, "batches batch"], batches: Array) -> Any:
    """Run several batches in one call. They reuse scratch memory, which avoids page faults per batch on a CPU."""
    traced_once = jax.jit(lambda batch: run_batch(batch))
    return add_batch_axis(traced_once(indices[0])) if len(indices) == 1 else map_prefix(traced_once, indices, batches)


def run_compiled_chunks(run_batch: Partial, indices: range, batch: int, low_optimization: bool) -> Iterator[Any]:
    """Yield the replicates at `indices` in order, as NumPy arrays.

    Args:
        run_batch: A traceable function from an array of replicate indices to their results.
        indices: The replicates to run.
        batch: The result of `compute_batch_size`.
        low_optimization: Whether to minimize compile time instead of run time.
    """

    def run_chunk(chunk: range) -> Any:
        batch_indices = np.arange(chunk.start, chunk.start + batch * _BATCHES_PER_CALL.value).reshape(-1, batch)
        with use_low_optimization(low_optimization):
            return _run_chunk(run_batch, batch_indices, np.int32(-(-len(chunk) // batch)))

    def flatten_batches(count: int, leaf: np.ndarray) -> np.ndarray:
        return leaf.reshape(len(leaf) * batch, *leaf.shape[2:])[:count].copy()

    chunks = split_replicate_indices(indices, batch)
    # All hosts must issue collective operations in one order, including any that the caller issues between chunks.
    max_concurrency = 1 if jax.process_count() > 1 else len(chunks) + 1
    outputs = map_parallel(run_chunk, chunks, "Replicates", max_concurrency=max_concurrency)
    for chunk, outcomes in zip(chunks, outputs, strict=True):
        yield jax.tree.map(partial(flatten_batches, len(chunk)), outcomes)


def run_host_chunks[Batch](run_replicate: Callable[[int], Batch], indices: range) -> Iterator[Batch]:
    """Yield the replicates at `indices` in order. `run_replicate` returns a batch of one."""
    with track_progress("Replicates", len(indices)) as report_progress:
        for start in range(0, len(indices), _HOST_CHUNK_SIZE):
            yield tree_concatenate(list(map(run_replicate, indices[start : start + _HOST_CHUNK_SIZE])))
            report_progress(min(start + _HOST_CHUNK_SIZE, len(indices)))


def resume_replicates[Batch](
    run_range: Callable[[range], Iterator[Batch]], replicate_count: int, checkpoint: Checkpoint[Batch] | None
) -> Iterator[Batch]:
    """Yield the replicates that `checkpoint` stores, then compute and store the others."""
    if checkpoint is None:
        yield from run_range(range(replicate_count))
        return
    completed_count = 0
    for outcomes in checkpoint.load(replicate_count, lambda indices: tree_concatenate(list(run_range(indices)))):
        completed_count += count_replicates(outcomes)
        yield outcomes
    try:
        with save_on_sigterm(checkpoint.save):
            for outcomes in run_range(range(completed_count, replicate_count)):
                checkpoint.add(completed_count, outcomes)
                completed_count += count_replicates(outcomes)
                yield outcomes
    finally:
        checkpoint.save()
