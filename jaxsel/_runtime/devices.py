"""The devices in use, and sizes that depend on their platform."""

from typing import Any, NamedTuple

import jax

from jaxsel._runtime.arrays import is_using_numpy


def is_on_cpu() -> bool:
    """Whether the current code runs on the CPU, either through NumPy or compiled."""
    return is_using_numpy() or is_compiling_for_cpu()


def is_compiling_for_cpu() -> bool:
    """Whether compiled kernels run on the CPU, because there is no accelerator or the host is the default device."""
    return get_platform() == "cpu"


def get_platform() -> str:
    """Return the platform of the device that compiled kernels run on, such as "cpu" or "gpu"."""
    default = jax.config.jax_default_device
    return jax.default_backend() if default is None else str(getattr(default, "platform", default))


def get_devices() -> list[Any]:
    """Return the devices that kernels are sharded over: the one in `jax.default_device`, or all of a platform.

    Unlike `jax.devices()`, this returns the host's CPU when `jax.default_device` selects it over an accelerator.
    """
    default = jax.config.jax_default_device
    return [default] if isinstance(default, jax.Device) else jax.devices(default)


def get_device_count() -> int:
    """Return the length of `get_devices()`."""
    return len(get_devices())


class ByDevice(NamedTuple):
    """A size for each kind of device: one that fits the CPU's cache, and one that saturates an accelerator."""

    cpu: int
    accelerator: int

    @property
    def value(self) -> int:
        """The size for the current engine and device. NumPy uses `cpu`."""
        return self.cpu if is_on_cpu() else self.accelerator

    @property
    def compiled_value(self) -> int:
        """The size for the device that compiled kernels run on, even inside `use_numpy()`."""
        return self.cpu if is_compiling_for_cpu() else self.accelerator

    @property
    def element_limit(self) -> int:
        """`value` as a number of array elements, capped on an accelerator at one for each 256 bytes of its memory."""
        if is_on_cpu():
            return self.cpu
        device = next(device for device in get_devices() if device.process_index == jax.process_index())
        memory_bytes = (device.memory_stats() or {}).get("bytes_limit")
        return self.accelerator if memory_bytes is None else min(self.accelerator, memory_bytes // 256)
