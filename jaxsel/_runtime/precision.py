"""The floating-point type that an entry point computes in."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
import numpy as np

from jaxsel._core.errors import validate_choice
from jaxsel._runtime.kernels import use_program_cache
from jaxsel._runtime.settings import pin_jax_settings


def resolve_dtype(dtype: Any) -> np.dtype:
    """Validate the `dtype` option. None means float64, or float32 on a TPU, which has no float64 hardware."""
    default = "float32" if jax.default_backend() == "tpu" else "float64"
    name = default if dtype is None else getattr(dtype, "__name__", str(dtype))
    return np.dtype(validate_choice("dtype", name, {"float32", default}))


def get_float64_hint() -> str:
    """Return the instruction for computing in float64, for an error message that rejects float32."""
    return "Run on the CPU, with JAX_PLATFORMS=cpu" if jax.default_backend() == "tpu" else 'Use dtype="float64"'


@contextmanager
def compute_context(dtype: Any = "float64") -> Iterator[None]:
    """Run an entry point's kernels in `dtype`, with cached programs. With a TPU, float64 runs on the host.

    The public array functions must not enter this context, because it is invalid inside a caller's `jax.jit`.
    """
    is_float64 = np.dtype(dtype) == np.float64
    is_on_host = is_float64 and jax.default_backend() == "tpu"
    with (
        jax.enable_x64(is_float64),
        jax.default_device(jax.local_devices(backend="cpu")[0]) if is_on_host else nullcontext(),
        pin_jax_settings(),
        use_program_cache(),
    ):
        yield
