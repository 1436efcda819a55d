"""The JAX settings that entry points fix, whatever the caller's configuration."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax


@contextmanager
def pin_jax_settings() -> Iterator[None]:
    """Pin the PRNG implementation and the promotion rules. They are thread-local, so each thread must enter this."""
    with (
        jax.threefry_partitionable(True),
        jax.default_prng_impl("threefry2x32"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield
