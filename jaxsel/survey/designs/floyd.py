"""Floyd's algorithm for sampling without replacement (Bentley and Floyd, 1987), vectorised. Cost is O(sample size).

Two steps have a CPU and an accelerator implementation, with equal results. On a CPU, a loop with an early exit is
fastest. On an accelerator each iteration of such a loop synchronises with the host, so the step count is fixed.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Int, PRNGKeyArray

from jaxsel._runtime.arrays import Array
from jaxsel._runtime.control_flow import any_in_batch
from jaxsel._runtime.devices import is_on_cpu
from jaxsel._runtime.padding import round_up_to_power_of_two

Indices = Int[Array, " n"]

_MAX_PAIRWISE_LENGTH = 1024
"""Up to this many draws an accelerator compares all pairs, in one fused reduction, instead of sorting."""


def _draw_uniform_integers(key: PRNGKeyArray, spans: Indices) -> Indices:
    """Draw exactly uniform integers in `[0, spans)`, using rejection sampling to avoid modulo bias."""
    spans = spans.astype(jnp.uint32)
    rejection_threshold = -spans % spans

    def redraw_rejected(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        bits, pending, attempt = carry
        bits = jnp.where(pending, jax.random.bits(jax.random.fold_in(key, attempt), spans.shape, jnp.uint32), bits)
        return bits, bits < rejection_threshold, attempt + 1

    initial_carry = jnp.zeros_like(spans), jnp.ones(spans.shape, bool), jnp.uint32(0)
    bits = lax.while_loop(lambda carry: any_in_batch(carry[1].any()), redraw_rejected, initial_carry)[0]
    return (bits % spans).astype(jnp.int32)


def _mark_duplicates(values: Indices) -> Array:
    """Mark each value that equals an earlier one. On a CPU, hash collisions are retried with another multiplier."""
    if not is_on_cpu() and len(values) <= _MAX_PAIRWISE_LENGTH:
        return ((values[:, None] == values) & jnp.tri(len(values), k=-1, dtype=bool)).any(1)
    if not is_on_cpu():
        order = jnp.argsort(values, stable=True)
        return jnp.zeros(len(values), bool).at[order[1:]].set(jnp.diff(values[order]) == 0)
    count = len(values)
    bucket_count = 4 * round_up_to_power_of_two(count)
    indices = jnp.arange(count, dtype=jnp.int32)

    def resolve_bucket(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        is_duplicate, pending, multiplier = carry
        bucket = (values.astype(jnp.uint32) * multiplier >> (33 - bucket_count.bit_length())).astype(jnp.int32)
        table = jnp.full(bucket_count, count - 1, jnp.int32)
        table = table.at[bucket].min(jnp.where(pending, indices, count), mode="promise_in_bounds")
        first = table.at[bucket].get(mode="promise_in_bounds")
        is_resolved = pending & (values.at[first].get(mode="promise_in_bounds") == values)
        is_duplicate |= is_resolved & (first < indices)
        return is_duplicate, pending & ~is_resolved, multiplier * jnp.uint32(0x2C9277B5)

    initial_carry = jnp.zeros(count, bool), jnp.ones(count, bool), jnp.uint32(0x9E3779B1)
    return lax.while_loop(lambda carry: any_in_batch(carry[1].any()), resolve_bucket, initial_carry)[0]


def _propagate_marks(marks: Array, predecessors: Indices) -> Array:
    """Mark each entry from which a marked entry is reachable through `predecessors`."""
    if not is_on_cpu():
        for _ in range(len(marks).bit_length()):
            marks |= marks[predecessors]
            predecessors = predecessors[predecessors]
        return marks

    def propagate_once(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        marks = carry[0] | carry[0].at[predecessors].get(mode="promise_in_bounds")
        return marks, (marks != carry[0]).any()

    return lax.while_loop(lambda carry: any_in_batch(carry[1]), propagate_once, (marks, jnp.array(True)))[0]


def draw_without_replacement(
    key: PRNGKeyArray, lower_bounds: Indices, upper_bounds: Indices, draw_indices: Indices
) -> Indices:
    """Draw element i uniformly from `lower_bounds[i]..upper_bounds[i]`, replacing a duplicate by `upper_bounds[i]`.

    Within a stratum, `upper_bounds` increases by 1 per draw up to the last unit, and `draw_indices` counts from 0.
    """
    drawn = lower_bounds + _draw_uniform_integers(key, upper_bounds - lower_bounds + 1)
    # A unit is a duplicate if an earlier draw returned it, or if it is the upper bound of an earlier replaced draw.
    distance = upper_bounds - drawn
    predecessors = jnp.arange(len(drawn), dtype=drawn.dtype) - jnp.where(distance <= draw_indices, distance, 0)
    return jnp.where(_propagate_marks(_mark_duplicates(drawn), predecessors), upper_bounds, drawn)
