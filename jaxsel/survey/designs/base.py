"""The `Design` base class and its helpers. A design is constructed on the host, and draws under `jit` and `vmap`.

A checkpoint identifies a design by its fields and is extended with its samples. Changing the field order or the samples
of a built-in design therefore invalidates stored checkpoints.
"""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsel._runtime.arrays import Array
from jaxsel._runtime.padding import get_padded_length, pad_axis, round_up_to_power_of_two
from jaxsel.survey.designs.sample import Sample

Counts = Sequence[int] | np.ndarray


class SampleShape(NamedTuple):
    """The row count and the PSU count of a sample's arrays."""

    rows: int
    psus: int


def get_padded_sample_length(count: int) -> int:
    """Round `count` up, so that samples of similar size share one compiled program."""
    return round_up_to_power_of_two(count, 64) if count <= 256 else get_padded_length(count)


def pad_population_array(array: np.ndarray) -> np.ndarray:
    """Pad a per-unit array, so that populations of similar size share one compiled program."""
    return pad_axis(array, get_padded_length(len(array))) if len(array) else array


def replace_fields(design: Any, /, **fields: Any) -> Any:
    """Copy `design` with `fields` replaced. `dataclasses.replace` fails because the constructors take other inputs."""
    result = copy.copy(design)
    vars(result).update(fields)
    return result


def draw_uniforms(key: PRNGKeyArray, count: int, dtype: Any) -> Array:
    """Draw `count` uniforms on (0, 1). Element i depends on neither `count` nor, up to rounding, `dtype`."""
    return (jax.random.bits(key, (count,), jnp.uint32).astype(dtype) + 0.5) / 2.0**32


class Design(eqx.Module):
    """Base class of sampling designs. To define a custom design, subclass it and implement `draw`."""

    @abstractmethod
    def draw(self, key: PRNGKeyArray) -> Sample:
        """Draw one sample.

        Args:
            key: A JAX random key.

        Returns:
            The sample, whose arrays have the same shapes for every key.
        """

    def _get_shape(self) -> SampleShape:
        sample = eqx.filter_eval_shape(lambda: self.draw(jax.random.key(0)))
        return SampleShape(len(sample.rows), len(sample.fraction))

    def _pad(self) -> "Design":
        return self


def _is_built_in(design: Design) -> bool:
    """Whether `draw` is jaxsel's. An overriding method need not match the inherited `_get_shape` and `_pad`."""
    return str(type(design).draw.__module__).startswith(f"{__package__}.")


def get_sample_shape(design: Design) -> SampleShape:
    """Return the array lengths of the samples that `design` draws."""
    return design._get_shape() if _is_built_in(design) else Design._get_shape(design)


def pad_design(design: Design) -> Design:
    """Return a design that draws the same samples, padded to a length that designs of similar size share."""
    # Only partitionable Threefry generates the same leading bits for any output length.
    is_stable = jax.config.jax_threefry_partitionable and jax.config.jax_default_prng_impl == "threefry2x32"
    return design._pad() if _is_built_in(design) and is_stable else design
