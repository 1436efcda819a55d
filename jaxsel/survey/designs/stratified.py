"""Simple random sampling without replacement, within strata or from the whole population."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsel._runtime.arrays import Array
from jaxsel._runtime.padding import pad_axis
from jaxsel.survey.designs.base import (
    Counts,
    Design,
    SampleShape,
    get_padded_sample_length,
    pad_population_array,
    replace_fields,
)
from jaxsel.survey.designs.floyd import draw_without_replacement
from jaxsel.survey.designs.sample import Sample


class Stratified(Design):
    """Simple random sampling without replacement within strata.

    Args:
        strata: The zero-based stratum index of each unit.
        n: The sample size of each stratum.
    """

    units: Array
    lower_bounds: Array
    upper_bounds: Array
    draw_indices: Array
    template: Sample

    def __init__(self, strata: np.ndarray, n: Counts) -> None:
        n = np.asarray(n)
        sizes = np.bincount(strata)
        stratum = np.repeat(np.arange(len(n), dtype=np.int32), n)
        self.units = np.argsort(strata, kind="stable").astype(np.int32)
        self.draw_indices = (np.arange(n.sum()) - (np.cumsum(n) - n)[stratum]).astype(np.int32)
        self.lower_bounds = (np.cumsum(sizes) - sizes)[stratum].astype(np.int32)
        self.upper_bounds = (self.lower_bounds + (sizes - n)[stratum] + self.draw_indices).astype(np.int32)
        fraction = (n / sizes)[stratum]
        self.template = Sample(self.draw_indices, 1 / fraction, fraction, stratum if len(n) > 1 else None, len(n))

    def draw(self, key: PRNGKeyArray) -> Sample:
        drawn = draw_without_replacement(
            key, *map(jnp.asarray, (self.lower_bounds, self.upper_bounds, self.draw_indices))
        )
        return eqx.tree_at(lambda sample: sample.rows, self.template, jnp.take(self.units, drawn, mode="clip"))

    def _get_shape(self) -> SampleShape:
        return SampleShape(len(self.draw_indices), len(self.draw_indices))

    def _pad(self) -> Design:
        length = get_padded_sample_length(len(self.draw_indices))
        # Each padding draw has a range of length 1, at an index beyond the population.
        padding_units = len(self.units) + np.arange(length - len(self.draw_indices), dtype=np.int32)
        return replace_fields(
            self,
            units=pad_population_array(self.units),
            lower_bounds=np.append(self.lower_bounds, padding_units),
            upper_bounds=np.append(self.upper_bounds, padding_units),
            draw_indices=pad_axis(self.draw_indices, length, 0),
            template=self.template.lengthened(length, length),
        )


class SimpleRandom(Stratified):
    """Simple random sampling without replacement.

    Args:
        population_size: The number of units.
        n: The sample size.
    """

    def __init__(self, population_size: int, n: int) -> None:
        super().__init__(np.zeros(population_size, np.int32), [n])
