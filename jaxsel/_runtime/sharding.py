"""Sharding of kernels over the devices of all hosts, and transfers between host and device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsel._runtime.arrays import is_using_numpy
from jaxsel._runtime.devices import get_device_count, get_devices, is_compiling_for_cpu
from jaxsel._runtime.dispatch import get_execution
from jaxsel._runtime.kernels import kernel

SUM_OVER_DEVICES = "sum"
"""Marks an output that is summed over the devices."""

PER_DEVICE = "each"
"""Marks an argument or output with a leading axis of one entry per device. The kernel receives it without that axis."""

_MESH_AXIS = "devices"
_MAX_INLINE_ELEMENTS = 2**13
"""An array of up to this size is faster to pass with each call than to copy to the device in advance."""


def _create_mesh() -> Mesh:
    return Mesh(np.array(get_devices()), (_MESH_AXIS,))


def _map_with_axes(function: Callable[[Any, Any], Any], axes: Any, tree: Any) -> Any:
    """Apply `function(leaf, axis)` to each leaf, where `axes` is a prefix of `tree`, as in `jax.vmap`."""

    def map_subtree(axis: Any, subtree: Any) -> Any:
        return jax.tree.map(lambda leaf: function(leaf, axis), subtree)

    return jax.tree.map(map_subtree, axes, tree, is_leaf=lambda axis: axis is None)


def _build_partition_specs(axes: Any) -> Any:
    def build_spec(axis: Any) -> PartitionSpec:
        if axis in (None, SUM_OVER_DEVICES):
            return PartitionSpec()
        return PartitionSpec(*[None] * (0 if axis == PER_DEVICE else axis), _MESH_AXIS)

    return jax.tree.map(build_spec, axes, is_leaf=lambda axis: axis is None)


def sharded_kernel(
    in_axes: tuple[Any, ...], out_axes: Any, donate: int | None = None, one_thread: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Create a `kernel` that shards one axis of its arguments, such as the draws or replicates, over the devices.

    Keyword arguments of the decorated function are static. An axis whose length is not a multiple of the device count
    is padded with zeros, which must contribute nothing to an output marked `SUM_OVER_DEVICES`. Sharded outputs are
    truncated to the unpadded length of the first sharded argument.

    Args:
        in_axes: For each positional argument, the axis to shard, `PER_DEVICE`, or None to replicate it.
        out_axes: The same for the outputs, which may also be `SUM_OVER_DEVICES`.
        donate: As in `kernel`.
        one_thread: As in `kernel`.
    """
    has_device_axis = PER_DEVICE in jax.tree.leaves((in_axes, out_axes))

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @kernel(donate, one_thread)
        @wraps(function)
        def run_sharded(*arguments: Any, **keywords: Any) -> Any:
            device_count = 1 if is_using_numpy() else get_device_count()
            if device_count == 1 and not has_device_axis:
                return function(*arguments, **keywords)
            unpadded_lengths: list[int] = []

            def run_shard(*shards: Any) -> Any:
                shards = _map_with_axes(
                    lambda leaf, axis: leaf.squeeze(0) if axis == PER_DEVICE else leaf, in_axes, shards
                )
                return _map_with_axes(combine_output, out_axes, function(*shards, **keywords))

            def combine_output(leaf: Any, axis: Any) -> Any:
                if axis == PER_DEVICE:
                    return leaf[None]
                return jax.lax.psum(leaf, _MESH_AXIS) if axis == SUM_OVER_DEVICES and device_count > 1 else leaf

            def pad_input(leaf: Any, axis: Any) -> Any:
                if not isinstance(axis, int):
                    return leaf
                unpadded_lengths.append(leaf.shape[axis])
                return jnp.pad(leaf, [(0, -length % device_count * (i == axis)) for i, length in enumerate(leaf.shape)])

            def truncate_output(leaf: Any, axis: Any) -> Any:
                return jax.lax.slice_in_dim(leaf, 0, unpadded_lengths[0], axis=axis) if isinstance(axis, int) else leaf

            if device_count == 1:
                return run_shard(*arguments)
            arrays, constants = eqx.partition(arguments, eqx.is_array)
            run_all_shards = jax.shard_map(
                lambda *shards: run_shard(*eqx.combine(shards, constants)),
                mesh=_create_mesh(),
                in_specs=_build_partition_specs(in_axes),
                out_specs=_build_partition_specs(out_axes),
                check_vma=False,
            )
            outputs = run_all_shards(*_map_with_axes(pad_input, in_axes, arrays))
            return _map_with_axes(truncate_output, out_axes, outputs)

        return run_sharded

    return decorate


def prefer_host() -> AbstractContextManager[Any]:
    """With `engine="auto"`, compile for the host's CPU. An accelerator is slower at many small, sequential steps."""
    platforms = jax.config.jax_platforms
    has_cpu_backend = not platforms or "cpu" in platforms.split(",")
    if is_compiling_for_cpu() or not has_cpu_backend or get_execution().requested_engine != "auto":
        return nullcontext()
    return jax.default_device(jax.local_devices(backend="cpu")[0])


def _identity(array: jax.Array) -> jax.Array:
    return array


def fetch_to_host(tree: Any) -> Any:
    """Convert the arrays of `tree` to NumPy, gathering shards from other hosts. The results may be read-only."""

    def gather_array(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or leaf.is_fully_addressable:
            return leaf
        return jax.jit(_identity, out_shardings=NamedSharding(_create_mesh(), PartitionSpec()))(leaf)

    return tree if is_using_numpy() else jax.device_get(jax.tree.map(gather_array, tree))


def copy_to_device(tree: Any) -> Any:
    """Copy the large arrays of `tree` to the device, so that each kernel call does not transfer them again."""
    if is_using_numpy():
        return tree
    return jax.tree.map(
        lambda leaf: jax.device_put(leaf) if eqx.is_array(leaf) and leaf.size > _MAX_INLINE_ELEMENTS else leaf, tree
    )
