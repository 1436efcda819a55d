"""One-stage and two-stage cluster sampling."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsel._runtime.arrays import Array
from jaxsel.survey.designs.base import (
    Design,
    SampleShape,
    get_padded_sample_length,
    get_sample_shape,
    pad_design,
    pad_population_array,
    replace_fields,
)
from jaxsel.survey.designs.floyd import draw_without_replacement
from jaxsel.survey.designs.sample import Sample


class Clustered(Design):
    """One-stage cluster sampling: the sample contains every row of each drawn cluster.

    Args:
        cluster: The zero-based cluster index of each row.
        design: The design that draws the clusters.
    """

    design: Design
    members: Array
    sizes: Array
    starts: Array
    capacity: int = eqx.field(static=True)

    def __init__(self, cluster: np.ndarray, design: Design) -> None:
        self.design = design
        self.members = np.argsort(cluster, kind="stable")
        self.sizes = np.bincount(cluster)
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.capacity = int(np.sort(self.sizes)[-get_sample_shape(design).rows :].sum())

    def draw(self, key: PRNGKeyArray) -> Sample:
        clusters = self.design.draw(key)
        sizes = jnp.where(clusters.weights > 0, jnp.asarray(self.sizes)[clusters.rows], 0)
        row_index = jnp.arange(self.capacity)
        psu = jnp.repeat(jnp.arange(len(sizes)), sizes, total_repeat_length=self.capacity)
        is_real = row_index < sizes.sum()
        member_index = (jnp.asarray(self.starts)[clusters.rows] - (jnp.cumsum(sizes) - sizes))[psu] + row_index
        rows = jnp.asarray(self.members)[jnp.where(is_real, member_index, 0)]
        weights = jnp.where(is_real, jnp.asarray(clusters.weights)[psu], 0)
        first_stage, *later_stages = (
            replace(stage, rows=rows, weights=weights, psu=psu if stage.psu is None else stage.psu[psu], later=())
            for stage in clusters.stages
        )
        return replace(first_stage, later=tuple(later_stages))

    def _get_shape(self) -> SampleShape:
        return SampleShape(self.capacity, get_sample_shape(self.design).psus)

    def _pad(self) -> Design:
        return replace_fields(
            self,
            design=pad_design(self.design),
            members=pad_population_array(self.members),
            sizes=pad_population_array(self.sizes),
            starts=pad_population_array(self.starts),
            capacity=get_padded_sample_length(self.capacity),
        )


class TwoStage(Design):
    """Two-stage sampling: draw clusters, then a simple random sample of units within each.

    Args:
        cluster: The zero-based cluster index of each unit.
        design: The design that draws the clusters.
        per_cluster: The number of units to draw from each cluster. All units of a smaller cluster are drawn.
    """

    design: Design
    members: Array
    sizes: Array
    per_cluster: int = eqx.field(static=True)

    def __init__(self, cluster: np.ndarray, design: Design, per_cluster: int) -> None:
        self.design = design
        self.members = np.argsort(cluster, kind="stable")
        self.sizes = np.bincount(cluster)
        self.per_cluster = min(per_cluster, int(self.sizes.max()))

    def draw(self, key: PRNGKeyArray) -> Sample:
        cluster_key, unit_key = jax.random.split(key)
        clusters = self.design.draw(cluster_key)
        count = len(clusters.rows)
        psu, draw_index = np.divmod(np.arange(count * self.per_cluster, dtype=np.int32), self.per_cluster)
        cluster = jnp.asarray(clusters.rows)[psu]
        weights = jnp.asarray(clusters.weights)[psu]
        size = jnp.asarray(self.sizes, jnp.int32)[cluster]
        draw_count = jnp.minimum(size, self.per_cluster)
        is_real = (draw_index < draw_count) & (weights > 0)
        # The drawn clusters have disjoint index ranges. A padding draw has a range of length 1.
        offset = psu * jnp.max(self.sizes).astype(jnp.int32)
        lower_bounds = offset + jnp.where(is_real, 0, draw_index)
        upper_bounds = offset + draw_index + jnp.where(is_real, size - draw_count, 0)
        unit_index = (
            draw_without_replacement(unit_key, lower_bounds, upper_bounds, jnp.where(is_real, draw_index, 0)) - offset
        )
        rows = jnp.asarray(self.members)[jnp.where(is_real, jnp.cumsum(self.sizes)[cluster] - size + unit_index, 0)]
        probability = draw_count.astype(weights.dtype) / size
        weights = jnp.where(is_real, weights / probability, 0)
        fraction = jnp.where(is_real, 1 - jnp.asarray(clusters.fraction)[psu] * (1 - probability), 1)
        second_stage = Sample(rows, weights, fraction, jnp.where(is_real, psu, count), count)
        return replace(clusters, rows=rows, weights=weights, psu=jnp.asarray(psu), later=(second_stage,))

    def _get_shape(self) -> SampleShape:
        clusters = get_sample_shape(self.design).psus
        return SampleShape(clusters * self.per_cluster, clusters)

    def _pad(self) -> Design:
        return replace_fields(
            self,
            design=pad_design(self.design),
            members=pad_population_array(self.members),
            sizes=pad_population_array(self.sizes),
        )
