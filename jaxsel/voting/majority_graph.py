"""Paths in the graph of pairwise margins, for the rules of Schulze (2011) and Tideman (1987)."""

import numpy as np
from jaxtyping import Bool, Int

from jaxsel._runtime.array_ops import prevent_fusion
from jaxsel._runtime.arrays import Array, xp
from jaxsel._runtime.control_flow import fori_loop, while_loop
from jaxsel._runtime.kernels import kernel

Margins = Int[Array, "candidates candidates"]

_EDGE_BATCH_SIZE = 256


@kernel()
def compute_path_strengths(margins: Margins) -> Margins:
    """Compute the maximum, over paths of wins from row to column, of the path's minimum margin (Floyd-Warshall)."""

    def relax_paths(intermediate: Array, strength: Margins) -> Margins:
        return xp.maximum(strength, xp.minimum(strength[:, intermediate, None], strength[None, intermediate]))

    return fori_loop(0, len(margins), relax_paths, xp.maximum(margins, 0))


@kernel()
def find_ranked_pairs_winners(margins: Margins) -> Bool[Array, " candidates"]:
    """Lock the wins by decreasing margin and then by index, skipping any that would create a cycle.

    Returns:
        A mask of the candidates that have no locked defeat.
    """
    candidate_count = len(margins)
    identity = xp.eye(candidate_count, dtype=bool)
    is_reachable = (compute_path_strengths(margins) > 0) | identity
    # An edge on no cycle is always locked. Other edges matter only within a strongly connected component that contains
    # an undefeated candidate.
    is_same_component = is_reachable & is_reachable.T
    is_undefeated = ~((margins > 0) & ~is_same_component).any(0)
    edge_margins = xp.where(is_same_component & (is_same_component & is_undefeated).any(1), margins, 0).ravel()
    edge_order = xp.argsort(-edge_margins, stable=True)
    edge_count = (edge_margins > 0).sum()
    State = tuple[Array, Array, Array]

    def lock_next_edge(state: State) -> State:
        closure, is_undefeated, edge_index = state
        batch = edge_index + xp.arange(_EDGE_BATCH_SIZE)
        winners, losers = xp.divmod(xp.take(edge_order, batch, mode="clip"), candidate_count)
        is_new = (batch < edge_count) & ~closure[winners, losers] & ~closure[losers, winners]
        first = is_new.argmax()
        has_new_edge = is_new.any()
        ancestors, descendants = prevent_fusion(
            xp.stack([closure[:, winners[first]] & has_new_edge, closure[losers[first]]]).astype(np.int8)
        )
        edge_index = xp.where(has_new_edge, batch[first], batch[-1]) + 1
        return (
            closure | ((ancestors[:, None] & descendants) > 0),
            is_undefeated & ~((descendants > 0) & has_new_edge),
            edge_index,
        )

    def should_continue(state: State) -> Array:
        """The locked edges are acyclic, so the last undefeated candidate remains undefeated."""
        _, is_undefeated, edge_index = state
        return (is_undefeated.sum() > 1) & (edge_index < edge_count)

    return while_loop(should_continue, lock_next_edge, (identity, is_undefeated, xp.zeros_like(edge_count)))[1]
