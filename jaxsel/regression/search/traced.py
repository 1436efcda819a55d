"""The exact search under the caller's `jit` and `vmap`.

A batching rule merges the axes of every `vmap` into one batch, whose problems share the stack of `search_batch`. The
rare problems that it cannot solve accurately, such as those with aliased columns, are sent to the host.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from jaxsel._core.errors import InputError
from jaxsel._runtime.arrays import Array
from jaxsel._runtime.entry_points import runtime_context
from jaxsel._runtime.trees import tree_take
from jaxsel.regression.criteria import Criterion
from jaxsel.regression.linear.factor import Factor, stack_factors
from jaxsel.regression.search.branch_and_bound.batch import choose_chunk_size, search_groups
from jaxsel.regression.search.limits import build_node_budget_error
from jaxsel.regression.space import ModelSpace

type HostSearch = Callable[[Factor, ModelSpace, Criterion, bool, int, int], np.ndarray]


def _get_result_indices(space: ModelSpace, by_size: bool, n_best: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the group and the rank of each model of the result. The hierarchy is ignored in counting models."""
    if not by_size and n_best == 1:
        return np.zeros(1, int), np.zeros(1, int)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(space)):
        raise InputError("by_size=True and places > 1 require a concrete space. Build it outside jit and vmap.")
    space = jax.device_get(space)
    counts = (np.arange(space.max_size + 1) == space.forced_size).astype(float)
    for width in space.widths[space.free]:
        counts[width:] += counts[: max(len(counts) - width, 0)].copy()
    groups, ranks = np.nonzero(np.arange(n_best) < (counts if by_size else counts.sum(keepdims=True))[:, None])
    return groups, ranks


def _vectorize_over_problems(search: Callable[[Factor, Any], Array]) -> Callable[[Factor, Any], Array]:
    """Give `search(factors, options)` a rule that merges a `vmap` over `factors` into their leading axis."""
    vectorized = jax.custom_batching.custom_vmap(search)

    @vectorized.def_vmap
    def merge_axes(axis_size: int, in_batched: Any, *arguments: Any) -> tuple[Array, bool]:
        def broadcast(leaf: Array, is_batched: bool) -> Array:
            return leaf if is_batched else jnp.broadcast_to(leaf, (axis_size, *leaf.shape))

        if any(jax.tree.leaves(in_batched[1])):
            batch = jax.tree.map(broadcast, arguments, tuple(in_batched))
            return jax.lax.map(lambda item: vectorized(*item), batch), True
        factors = jax.tree.map(broadcast, arguments[0], in_batched[0])
        models = vectorized(jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), factors), arguments[1])
        return models.reshape(axis_size, -1, *models.shape[1:]), True

    return vectorized


def search_traced(
    factor: Factor,
    space: ModelSpace,
    criterion: Criterion,
    by_size: bool,
    n_best: int,
    max_nodes: int,
    search_on_host: HostSearch,
) -> Bool[Array, "models terms"]:
    """Implement `best_subsets` for traced input and a monotone criterion."""
    result_indices = _get_result_indices(space, by_size, n_best)
    options, static_options = eqx.partition((space, criterion), eqx.is_array)

    def complete_on_host(factors: Factor, options: Any, models: Array, is_usable: Array, is_finished: Array) -> Array:
        if not np.all(is_finished):
            raise build_node_budget_error(max_nodes)
        factors = jax.device_get(factors)
        space, criterion = eqx.combine(jax.device_get(options), static_options)
        models = np.array(models)
        with runtime_context("Searching", "numpy"):
            for index in np.flatnonzero(~np.asarray(is_usable)):
                best = search_on_host(tree_take(factors, index), space, criterion, by_size, n_best, max_nodes)
                groups = best @ space.widths * by_size
                models[index] = False
                ranks = np.tril(groups[:, None] == groups, -1).sum(1)
                models[index, groups, ranks] = best
        return models

    def search_chunk(factors: Factor, options: Any) -> Array:
        space, criterion = eqx.combine(options, static_options)
        result = search_groups(factors, space, criterion, by_size, n_best, max_nodes)
        models, is_usable, is_finished = result
        return jax.lax.cond(
            (is_usable & is_finished).all(),
            lambda: models,
            lambda: jax.pure_callback(
                complete_on_host, jax.ShapeDtypeStruct(models.shape, bool), factors, options, *result
            ),
        )

    def search_factors(factors: Factor, options: Any) -> Array:
        count = len(factors.rows)
        chunk_count = -(-count // choose_chunk_size(factors.columns, count))
        indices = np.arange(count + -count % chunk_count).reshape(chunk_count, -1) % count
        models = jax.lax.map(partial(search_chunk, options=options), tree_take(factors, indices))
        return models.reshape(-1, *models.shape[2:])[:count]

    arguments = jax.lax.stop_gradient((stack_factors([factor]), options))
    return _vectorize_over_problems(search_factors)(*arguments)[0][result_indices]
