"""Random keys that depend only on a seed and an index, and not on the batch size or the device count."""

import jax
import numpy as np
from jaxtyping import Int, PRNGKeyArray

from jaxsel._core.errors import validate_integer
from jaxsel._runtime.arrays import Array


def create_key(seed: int) -> PRNGKeyArray:
    """Return the key of `jax.random.key(seed)` under JAX's default settings, without compiling a program."""
    key_data = np.array([0, validate_integer("seed", seed, 0, 2**32 - 1)], np.uint32)
    return jax.random.wrap_key_data(jax.device_put(key_data), impl="threefry2x32")


def derive_keys(key: PRNGKeyArray, indices: Int[Array, " count"]) -> PRNGKeyArray:
    """Fold each of `indices`, such as the draw or replicate numbers, into `key`."""
    return jax.vmap(lambda index: jax.random.fold_in(key, index))(indices)
