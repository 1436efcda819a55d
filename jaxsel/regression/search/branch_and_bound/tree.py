"""Batched depth-first branch and bound on the subset lattice, after Furnival and Wilson (1974).

Each step pops a frontier of branches from a stack, and builds each child node by dropping or keeping one column of its
parent. The child's new boundary model is compared with the incumbents. The child's two branches are pushed unless the
bounds show that they contain no better model. The preferred branch is pushed last, so that a good incumbent is found
early. The problems of a batch share a stack, which keeps the frontier full.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxsel._runtime.array_ops import count_true, prevent_fusion
from jaxsel._runtime.arrays import Array, set_at_index, xp
from jaxsel._runtime.control_flow import cond, unrolled_while_loop, while_loop
from jaxsel._runtime.modules import Module
from jaxsel.regression.enumeration.lattice import Root, build_swept_matrix
from jaxsel.regression.search.branch_and_bound.bounds import (
    BoundaryModel,
    Split,
    split_by_penalty,
    split_by_size,
)
from jaxsel.regression.search.branch_and_bound.objectives import Incumbents, Objective
from jaxsel.regression.search.branch_and_bound.stack import Frontier, Nodes, Stack
from jaxsel.regression.space import ModelSpace


class Roots(NamedTuple):
    """The root node of each problem.

    Attributes:
        boundaries: The largest model and, in a two-sided search, the smallest model. Problems with the same design
            matrix share one `matrix` and `diagonal`.
        slack: A bound on the rounding error of a bias computed by adding columns. If that error is negligible, a tiny
            negative value, with which a smallest model prunes its own node.
        full_models: For an ill-conditioned design, the root of `(X'X)^-1` and each problem's slopes. Each node is then
            refactored from them, because updating its parent would be inaccurate.
    """

    boundaries: tuple[BoundaryModel, ...]
    slack: Float[Array, " problems"]
    full_models: tuple[Root, Float[Array, "problems columns"]] | None = None


class SearchState(NamedTuple):
    """The state of a batch of problems.

    Attributes:
        stack: The pending branches.
        incumbents: The best models found so far.
        compact_stack: An optional second stack with smaller matrices, for nodes with few undecided columns.
    """

    stack: Stack
    incumbents: Incumbents
    compact_stack: Stack | None = None

    @property
    def pending_count(self) -> Array:
        return self.stack.pending_count + (0 if self.compact_stack is None else self.compact_stack.pending_count)


class _LoopState(NamedTuple):
    """The loop carry of `Tree.advance`. `limits` is None unless the objective `has_expensive_limits`."""

    search: SearchState
    limits: Array | None
    visited_count: Array
    remaining_steps: Array


def compute_slack(column_count: int, inflation: Array, explained: Array, full_residual: Array) -> Array:
    """Return `Roots.slack`.

    Args:
        column_count: The number of columns.
        inflation: The sum of their variance inflation factors.
        explained: The bias of the root's smallest model.
        full_residual: The RSS of the full model, in the units of the bias. With 0, rounding is never negligible.
    """
    eps = float(np.finfo(explained.dtype).eps)
    # The backward error of the sweeps is one rounding per column, which variance inflation amplifies.
    rounding = eps * column_count**2 * (1 + inflation) * explained
    return xp.where(eps**0.5 * inflation < full_residual, -64 * eps * full_residual, rounding)


def build_column_needs(space: ModelSpace) -> Bool[Array, "columns columns"] | None:
    """Return a mask that is True at `[i, j]` if column i requires column j, or None if no column requires another."""
    column_to_term = space.column_terms
    if not space.has_hierarchy and len(column_to_term) == len(space.widths):
        return None
    return space.needs[column_to_term][:, column_to_term] | (column_to_term[:, None] == column_to_term)


class Tree(Module):
    """The search over one model space.

    Attributes:
        space: The allowed models.
        objective: The objective to minimise.
        needs: The result of `build_column_needs`.
    """

    space: ModelSpace
    objective: Objective
    needs: Bool[Array, "columns columns"] | None

    def _score_models(self, biases: Array, sizes: Array, problems: Array, is_model: Array) -> Array:
        scores = self.objective.compute_score(biases, sizes, problems)
        return xp.where(is_model & (sizes <= self.space.max_size), scores, np.inf).astype(biases.dtype)

    def _expand_children(self, nodes: Nodes, frontier: Frontier, roots: Roots) -> Nodes:
        """Build the child nodes. A drop updates the largest model, and a keep updates the smallest model."""
        is_root = frontier.root >= 0
        design_count = len(roots.boundaries[0].matrix)
        root_slot = len(nodes.problem) - 1 - design_count + xp.minimum(frontier.root, design_count - 1)
        parent = xp.where(is_root, root_slot, frontier.parent)
        problem = xp.where(is_root, frontier.root, nodes.problem[parent])
        column = nodes.column[parent]
        column_indices = None if nodes.column_indices is None else nodes.column_indices[parent]
        origin = column if nodes.column_indices is None else nodes.column_indices[parent, column]
        is_dropped = (xp.arange(nodes.retained.shape[1]) == origin[:, None]) & ~(frontier.keeps | is_root)[:, None]
        is_decided = (xp.arange(nodes.local_column_count) == column[:, None]) & ~is_root[:, None]
        retained = nodes.retained[parent] & ~is_dropped
        undecided = nodes.undecided[parent] & ~is_decided

        def update_boundary(boundary: BoundaryModel, root: BoundaryModel, is_smallest: bool) -> BoundaryModel:
            pivot = boundary.diagonal[parent, column]
            # In an ill-conditioned design, rounding can leave a pivot with the wrong sign.
            scale = prevent_fusion(xp.where((frontier.keeps == is_smallest) & ~is_root & (pivot > 0), pivot**-0.5, 0))
            row = prevent_fusion(boundary.matrix[parent, column] * scale[:, None])
            effect = boundary.cross[parent, column] * scale
            matrix = boundary.matrix[parent]
            matrix -= row[..., None] * row[:, None]
            cross, bias = boundary.cross[parent], boundary.bias[parent]
            if column_indices is None:
                cross = xp.where(is_root[:, None], root.cross[problem], cross)
                bias = xp.where(is_root, root.bias[problem], bias)
            cross = cross - row * effect[:, None]
            bias = bias + (-1 if is_smallest else 1) * effect**2
            return BoundaryModel(
                prevent_fusion(matrix), prevent_fusion(cross), prevent_fusion(boundary.diagonal[parent] - row**2), bias
            )

        boundaries = tuple(map(update_boundary, nodes.boundaries, roots.boundaries, (False, True)))
        if roots.full_models is not None:
            root, slopes = roots.full_models
            swept = build_swept_matrix(root, slopes[problem], ~retained)
            matrix = -swept[:, :-1, :-1]
            boundaries = (
                BoundaryModel(matrix, swept[:, -1, :-1], xp.diagonal(matrix, axis1=1, axis2=2), swept[:, -1, -1]),
                *boundaries[1:],
            )
        return Nodes(boundaries, problem, retained, undecided, column, column_indices)

    def _compute_bias_limits(self, incumbents: Incumbents, problems: Array) -> Array:
        sizes = xp.arange(incumbents.models.shape[-1] + 1, dtype=np.int32)
        return xp.where(
            sizes <= self.space.max_size,
            self.objective.compute_bias_limits(incumbents.scores.max(1), problems, sizes),
            -np.inf,
        )

    def _split_nodes(
        self, nodes: Nodes, required: Array | None, incumbents: Incumbents, limits: Array | None, slack: Array
    ) -> Split:
        largest, *others = nodes.boundaries
        size = count_true(nodes.retained)
        if not others:
            scores = self.objective.compute_score(largest.bias, size, nodes.problem)
            penalty = self.objective.compute_score(xp.zeros((), scores.dtype), xp.ones(()), nodes.problem)
            margins = incumbents.scores[nodes.problem].max(1) - scores
            return split_by_penalty(largest, nodes.undecided, required, margins, penalty)
        if limits is None:
            limits = self._compute_bias_limits(incumbents, nodes.problem)
        elif len(limits) > 1:
            limits = limits[nodes.problem]
        limits = xp.broadcast_to(limits, (len(size), limits.shape[1]))
        smallest = others[0]._replace(bias=others[0].bias - slack)
        marginal_penalty = self.objective.estimate_marginal_penalty(limits, size)
        return split_by_size(largest, smallest, nodes.undecided, required, limits, size, marginal_penalty)

    def _step(self, state: _LoopState, roots: Roots, width: int) -> _LoopState:
        search, limits, visited_count, remaining_steps = state
        compact_stack = search.compact_stack
        is_paused = compact_stack is not None and compact_stack.height >= width
        frontier, stack = search.stack.pop(width, is_paused, len(roots.boundaries[0].matrix) > 1)
        nodes = self._expand_children(stack.nodes, frontier, roots)
        required = None
        may_drop = may_keep = is_model = frontier.is_valid
        if self.needs is not None:
            must_drop = nodes.undecided & (self.needs & ~nodes.retained[:, None]).any(2)
            must_keep = nodes.undecided & (self.needs.T & nodes.included[:, None]).any(2)
            required = must_drop | must_keep
            may_drop = may_drop & ~must_keep.any(1)
            may_keep = may_keep & ~must_drop.any(1)
            is_model = is_model & ~required.any(1)

        # Each child's new boundary model is a candidate. The bias of a smallest model is increased by a positive
        # `slack`, so that it cannot prune its own node. The search later reaches the same model as a largest model,
        # whose more accurate bias replaces this one.
        models = nodes.retained
        biases = nodes.boundaries[0].bias
        slack = roots.slack[nodes.problem]
        if len(nodes.boundaries) > 1:
            models = xp.where(frontier.keeps[:, None], nodes.included, models)
            biases = xp.where(frontier.keeps, xp.maximum(nodes.boundaries[1].bias, 0) + xp.maximum(slack, 0), biases)
        sizes = count_true(models)
        groups = self.objective.get_group(nodes.problem, sizes, models.shape[1] + 1)
        incumbents = search.incumbents.insert(
            groups, self._score_models(biases, sizes, nodes.problem, is_model), models
        )
        # The limits of several problems are updated only by the next call of `advance`. Outdated limits prune less.
        if limits is not None and len(limits) == 1:
            has_changed = (incumbents.scores.max(1) != search.incumbents.scores.max(1)).any()
            limits = cond(has_changed, lambda: self._compute_bias_limits(incumbents, nodes.problem), lambda: limits)

        split = self._split_nodes(nodes, required, incumbents, limits, slack)
        split = split._replace(may_drop=may_drop & split.may_drop, may_keep=may_keep & split.may_keep)
        nodes = nodes._replace(column=split.column, undecided=split.undecided)
        interleaves_problems = len(roots.slack) > 1
        if compact_stack is not None:
            local_column_count = compact_stack.nodes.local_column_count
            is_compactable = count_true(nodes.undecided) <= local_column_count
            compact_stack = compact_stack.push(
                nodes.compact(local_column_count), split.mask_nodes(is_compactable), width, interleaves_problems
            )
            split = split.mask_nodes(~is_compactable)
        search = SearchState(stack.push(nodes, split, width, interleaves_problems), incumbents, compact_stack)
        return _LoopState(search, limits, visited_count + frontier.is_valid.sum(dtype=np.int32), remaining_steps - 1)

    def store_roots(self, stack: Stack, roots: Roots) -> Stack:
        """Return `stack` with the matrices and masks of `roots` in their slots."""
        column_to_term = self.space.column_terms
        nodes = stack.nodes
        slots = slice(-1 - len(roots.boundaries[0].matrix), -1)

        def set_root_slots(stacked: Array, values: Array) -> Array:
            return set_at_index(stacked, slots, values, in_place=True)

        nodes = nodes._replace(
            boundaries=tuple(
                boundary._replace(
                    matrix=set_root_slots(boundary.matrix, root.matrix),
                    diagonal=set_root_slots(boundary.diagonal, root.diagonal),
                )
                for boundary, root in zip(nodes.boundaries, roots.boundaries, strict=True)
            ),
            retained=set_root_slots(nodes.retained, ~self.space.forced_out[column_to_term]),
            undecided=set_root_slots(nodes.undecided, self.space.free[column_to_term]),
        )
        return stack._replace(nodes=nodes)

    def advance(self, search: SearchState, roots: Roots, steps: Array, width: int) -> tuple[SearchState, Array]:
        """Run about `steps` steps of `width` branches, or until the stack is empty. Also return the node count.

        The stack must hold `roots`: see `store_roots`.
        """

        def step(state: _LoopState) -> _LoopState:
            return self._step(state, roots, width)

        def step_on_both_stacks(state: _LoopState) -> _LoopState:
            """Compacted nodes are the deepest, so process them first whenever they fill a frontier."""
            state = step(state)
            stack, incumbents, compact_stack = state.search
            assert compact_stack is not None
            min_pending = xp.where(stack.pending_count > 0, width, 1)
            state = state._replace(search=SearchState(compact_stack, incumbents))
            state = while_loop(
                lambda state: (state.search.pending_count >= min_pending) & (state.remaining_steps > 0), step, state
            )
            return state._replace(search=SearchState(stack, state.search.incumbents, state.search.stack))

        def should_continue(state: _LoopState) -> Array:
            return (state.search.pending_count > 0) & (state.remaining_steps > 0)

        problems = xp.arange(len(roots.slack))
        limits = self._compute_bias_limits(search.incumbents, problems) if self.objective.has_expensive_limits else None
        start = _LoopState(search, limits, np.int32(0), steps)
        final = unrolled_while_loop(
            should_continue, step if search.compact_stack is None else step_on_both_stacks, start, 32
        )
        return final.search, final.visited_count
