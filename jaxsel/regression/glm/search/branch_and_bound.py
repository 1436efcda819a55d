"""The exact best subsets of a generalised linear model, by branch and bound on exact deviances.

A node represents every model between the term sets `smallest` and `largest`. No such model has a lower deviance than
`largest`, so a lower bound on that deviance (duality.py) and the size of `smallest` bound their scores. With the
undecided terms t1, t2, ... in order of importance, child i keeps t1 ... t(i-1) and drops ti, so each subset is the
`largest` of exactly one node.

One Newton step at a node bounds all of its children, most of which are never fitted. The quadratic approximation only
orders the terms and proposes the initial incumbents. It is not used for pruning.

Sources: Gatu and Kontoghiorghes (2006), "Branch-and-bound algorithms for computing the best-subset regression models";
Lawless and Singhal (1978), "Efficient screening of nonnormal regression models".
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxsel._core.progress import track_progress
from jaxsel._runtime.arrays import Array, use_numpy
from jaxsel._runtime.kernels import kernel
from jaxsel._runtime.parallel import get_thread_count
from jaxsel._runtime.trees import tree_concatenate, tree_take
from jaxsel.regression.criteria import Criterion
from jaxsel.regression.glm.batches import BatchSolver, FitBatch
from jaxsel.regression.glm.duality import compute_deviance_lower_bound, take_step_with_bound
from jaxsel.regression.glm.information import invert_information
from jaxsel.regression.glm.newton import (
    DAMPING,
    Expansion,
    NewtonState,
    create_convergence_error,
    create_initial_state,
    solve_step,
)
from jaxsel.regression.glm.observations import Observations
from jaxsel.regression.glm.runners import Runner
from jaxsel.regression.glm.search.incumbents import Incumbents
from jaxsel.regression.search.branch_and_bound.bounds import check_column_limit
from jaxsel.regression.search.limits import build_node_budget_error
from jaxsel.regression.space import ModelSpace

_BRANCHING_GAP = 0.5
"""A node branches once its estimated deviance is within this distance of its lower bound."""
_MAX_NODE_ITERATIONS = 20
"""A node also branches after this many Newton steps. Neither limit affects the result."""
_BATCHES_PER_ITERATION = 8
_MAX_NODES_PER_ITERATION = 2048
"""A larger value would expand nodes before the incumbents that prune them are found."""
_CHILDREN_PER_NODE = 4
"""A typical number of bounded children, which counts towards the size that selects the engine."""
_ESTIMATE_DIVISOR = 32
_MIN_ESTIMATED_NODES = 100
"""After `max_nodes / _ESTIMATE_DIVISOR` nodes, if that exceeds this count, a search estimates its length. It repeats
the estimate, with better incumbents, whenever its nodes have quadrupled."""
_MAX_ESTIMATE_RATIO = 2
"""A search is abandoned if its estimated length is this multiple of `max_nodes`."""
_SAMPLE_SIZE = 32


class _Nodes(NamedTuple):
    largest: np.ndarray
    smallest: np.ndarray
    lower_bound: np.ndarray
    """A lower bound on the deviance of `largest`."""


class _StepResult(NamedTuple):
    """The result of one Newton step at a batch of nodes."""

    pending: list[tuple[_Nodes, NewtonState]]
    """The nodes that need more steps, and the children of the others."""
    fitted: list[tuple[_Nodes, FitBatch]]
    """The nodes whose `largest` model is competitive, with its converged fit."""


class _ParentOutputs(NamedTuple):
    """The per-row outputs of `take_step_with_bound`, which stay on the device of `runner`."""

    runner: Runner
    expansion: Expansion
    scores: Array

    def map(self, function: Callable[..., Array], indices: np.ndarray, coef_mask: np.ndarray) -> np.ndarray:
        """Run the kernel `function` on each row of `coef_mask`, with the parent at the same entry of `indices`."""
        shared = self.expansion, self.scores
        slices = self.runner.split(len(coef_mask))
        return tree_concatenate(
            [self.runner.run(function, indices[batch], coef_mask[batch], shared=shared) for batch in slices]
        )


@kernel()
def _bound_children(data: Observations, expansion: Expansion, scores: Array, parents: Array, coef_mask: Array) -> Array:
    return compute_deviance_lower_bound(data, tree_take(expansion, parents), coef_mask, scores[parents])


@kernel()
def _compute_child_starts(
    _data: Observations, expansion: Expansion, _scores: Array, parents: Array, coef_mask: Array
) -> Array:
    return expansion.coef[parents] + solve_step(tree_take(expansion, parents), coef_mask, DAMPING)


@kernel()
def _invert_information(
    _data: Observations, expansion: Expansion, _scores: Array, nodes: Array, coef_mask: Array
) -> Array:
    return invert_information(expansion.information[nodes], coef_mask)


class _NodeProcessor:
    """Advances and branches nodes. It does not modify the incumbents, so batches can run in parallel."""

    def __init__(self, solver: BatchSolver, space: ModelSpace, incumbents: Incumbents) -> None:
        self._solver = solver
        self._space = space
        self._incumbents = incumbents
        self._widths = space.widths
        self._column_to_term = space.column_terms
        self._needed_by = space.needs.T.astype(float)

    def _to_coef_mask(self, models: np.ndarray) -> np.ndarray:
        return self._solver.to_coef_mask(models[:, self._column_to_term])

    def _compute_max_added_columns(self, nodes: _Nodes) -> np.ndarray:
        """Compute the maximum column count that a competitive model adds to `smallest`, or -1 if there is none."""
        undecided = nodes.largest & ~nodes.smallest
        added = self._incumbents.sizes - (nodes.smallest @ self._widths)[:, None]
        is_reachable = (added >= 0) & (added <= undecided[:, self._widths == 1].sum(1, keepdims=True))
        for term in np.flatnonzero(self._widths > 1):
            width = self._widths[term]
            is_reachable[:, width:] |= is_reachable[:, :-width] & undecided[:, term, None]
        is_open = is_reachable & self._incumbents.find_open_sizes(nodes.lower_bound, nodes.smallest)
        return np.where(is_open, added, -1).max(1)

    def _drop_terms(self, models: np.ndarray, dropped: np.ndarray) -> np.ndarray:
        """Remove the terms in `dropped`, and the terms that require them."""
        return models & ~dropped & ((dropped @ self._needed_by == 0) if self._space.has_hierarchy else True)

    def _prune_terms(self, nodes: _Nodes) -> tuple[_Nodes, np.ndarray]:
        """Drop the terms that are too wide for any competitive model. Also return a mask of the open nodes."""
        max_added_columns = self._compute_max_added_columns(nodes)
        too_wide = ~nodes.smallest & (self._widths > max_added_columns[:, None])
        return nodes._replace(largest=self._drop_terms(nodes.largest, too_wide)), max_added_columns >= 0

    def _order_terms(self, nodes: _Nodes, state: NewtonState, covariance: np.ndarray) -> np.ndarray:
        """Order each node's undecided terms by decreasing Wald statistic, with prerequisites first."""
        space = self._space
        importance = np.nan_to_num(_compute_wald_statistics((state.coef + state.step)[:, 1:], covariance, space))
        importance = np.where(nodes.largest & ~nodes.smallest, np.maximum(importance, 0), -1)
        if space.has_hierarchy:
            importance = np.maximum(importance, np.where(space.needs, importance[:, :, None], -1).max(1))
        depth = np.broadcast_to(space.needs.sum(1), importance.shape)
        return np.lexsort((depth, -importance, nodes.smallest | ~nodes.largest))

    def _create_children(
        self, nodes: _Nodes, state: NewtonState, indices: np.ndarray, outputs: _ParentOutputs
    ) -> tuple[_Nodes, np.ndarray]:
        """Return the unpruned children and their initial coefficients. `indices` locate `nodes` in `outputs`."""
        undecided = nodes.largest & ~nodes.smallest
        covariance = outputs.map(_invert_information, indices, self._to_coef_mask(nodes.largest))
        rank = self._order_terms(nodes, state, covariance[:, 1:, 1:]).argsort(1)
        parents, child_index = np.nonzero(np.arange(undecided.shape[1]) < undecided.sum(1, keepdims=True))
        rank = rank[parents] - child_index[:, None]
        largest = self._drop_terms(nodes.largest[parents], rank == 0)
        children, is_open = self._prune_terms(
            _Nodes(largest, nodes.smallest[parents] | (rank < 0), nodes.lower_bound[parents])
        )
        to_bound = np.flatnonzero(is_open & self._solver.data.family.has_dual)
        while len(to_bound):
            bounded = tree_take(children, to_bound)
            lower_bounds = outputs.map(_bound_children, indices[parents[to_bound]], self._to_coef_mask(bounded.largest))
            pruned, is_open[to_bound] = self._prune_terms(
                bounded._replace(lower_bound=np.maximum(bounded.lower_bound, lower_bounds))
            )
            children.largest[to_bound] = pruned.largest
            children.lower_bound[to_bound] = pruned.lower_bound
            to_bound = to_bound[is_open[to_bound] & (pruned.largest != bounded.largest).any(1)]
        children = tree_take(children, is_open)
        coef_mask = self._to_coef_mask(children.largest)
        if not len(coef_mask):
            return children, np.zeros(coef_mask.shape)
        return children, outputs.map(_compute_child_starts, indices[parents[is_open]], coef_mask)

    def initialise_nodes(self, nodes: _Nodes, initial_coef: np.ndarray) -> tuple[_Nodes, NewtonState]:
        return nodes, create_initial_state(self._solver.data, initial_coef * self._to_coef_mask(nodes.largest))

    def process_batch(self, nodes: _Nodes, state: NewtonState) -> _StepResult:
        """Take one Newton step at each node, and branch the nodes whose lower bound is tight enough."""
        result = _StepResult([], [])
        nodes, state = tree_take((nodes, state), self._compute_max_added_columns(nodes) >= 0)
        if not len(nodes.lower_bound):
            return result
        runner = self._solver.get_runner(len(nodes.lower_bound) * _CHILDREN_PER_NODE)
        state, expansion, scores, lower_bounds = runner.call(
            take_step_with_bound, self._to_coef_mask(nodes.largest), state
        )
        state, lower_bounds = runner.fetch_outputs((state, lower_bounds), len(nodes.lower_bound))
        nodes = nodes._replace(lower_bound=np.maximum(nodes.lower_bound, lower_bounds))
        is_bound_tight = np.isfinite(state.decrement) & (
            state.deviance - state.decrement < nodes.lower_bound + _BRANCHING_GAP
        )
        needs_steps = state.is_running & ~is_bound_tight & (state.iteration < _MAX_NODE_ITERATIONS)
        is_candidate = ~needs_steps & self._incumbents.is_competitive(nodes.lower_bound, nodes.largest)
        if is_candidate.any():
            candidates, initial_coef = tree_take((nodes, state.coef + state.step), is_candidate)
            result.fitted.append(
                (candidates, self._solver.fit(candidates.largest[:, self._column_to_term], initial_coef))
            )
        is_open = self._compute_max_added_columns(nodes) >= 0
        result.pending.append(tree_take((nodes, state), is_open & needs_steps))
        should_branch = is_open & ~needs_steps & (nodes.largest != nodes.smallest).any(1)
        if should_branch.any():
            outputs = _ParentOutputs(runner, expansion, scores)
            parents, parent_state = tree_take((nodes, state), should_branch)
            children = self._create_children(parents, parent_state, np.flatnonzero(should_branch), outputs)
            result.pending.append(self.initialise_nodes(*children))
        return result

    def process_nodes(self, nodes: _Nodes, state: NewtonState) -> list[_StepResult]:
        """Apply `process_batch` to any number of nodes, in parallel."""
        return list(
            self._solver.map(
                lambda batch: self.process_batch(*tree_take((nodes, state), batch)), len(nodes.lower_bound), None
            )
        )


def _compute_wald_statistics(slopes: np.ndarray, covariance: np.ndarray, space: ModelSpace) -> np.ndarray:
    """Compute the increase in deviance from dropping each term, under the quadratic approximation."""
    variances = np.diagonal(covariance, axis1=1, axis2=2)
    statistics = (slopes**2 / variances)[:, space.starts]
    for term in np.flatnonzero(space.widths > 1):
        term_columns = slice(space.starts[term], space.starts[term] + space.widths[term])
        block = covariance[:, term_columns, term_columns] + np.eye(space.widths[term]) * (
            1e-9 * variances[:, None, term_columns] + 1e-300
        )
        statistics[:, term] = (
            slopes[:, term_columns] * np.linalg.solve(block, slopes[:, term_columns, None])[..., 0]
        ).sum(1)
    return statistics


def _estimate_node_count(processor: _NodeProcessor, level: tuple[_Nodes, NewtonState], max_count: float) -> float:
    """Estimate the steps below `level` from a random sample of each level (Knuth, 1975). Stop at `max_count`."""
    rng, node_count, weight = np.random.default_rng(0), 0.0, 1.0
    while (level_size := len(level[0].lower_bound)) and node_count < max_count:
        node_count += weight * level_size
        sample = rng.permutation(level_size)[:_SAMPLE_SIZE]
        weight *= level_size / len(sample)
        parts = [part for result in processor.process_nodes(*tree_take(level, sample)) for part in result.pending]
        level = tree_concatenate(parts or [tree_take(level, slice(0))])
    return node_count


@use_numpy()
def run_branch_and_bound(
    solver: BatchSolver, space: ModelSpace, criterion: Criterion, by_size: bool, top_k: int, max_nodes: int
) -> np.ndarray:
    """Return the term masks of the best `top_k` models by a monotone `criterion`, overall or at each size."""
    check_column_limit(solver.data.columns)
    incumbents = Incumbents(solver, space, criterion, by_size, top_k)
    processor = _NodeProcessor(solver, space, incumbents)
    root = _Nodes(~space.forced_out[None], space.forced_in[None], np.zeros(1))
    full_fit = solver.fit(root.largest[:, space.column_terms])
    incumbents.seed(solver.data.start if full_fit.separated[0] else full_fit.coef[0])

    initial_nodes = processor.initialise_nodes(root, full_fit.coef)
    stack, estimate_at = [initial_nodes], max_nodes // _ESTIMATE_DIVISOR
    not_converged = []
    visited_count = 0
    batch_size = solver.get_runner(_MAX_NODES_PER_ITERATION).batch_size
    pop_count = min(batch_size * max(_BATCHES_PER_ITERATION, 2 * get_thread_count()), _MAX_NODES_PER_ITERATION)
    with track_progress("Exact search") as report:
        while stack:
            top = _pop_nodes(stack, pop_count)
            visited_count += len(top[0].lower_bound)
            if visited_count > max_nodes:
                raise build_node_budget_error(max_nodes)
            if visited_count > estimate_at > _MIN_ESTIMATED_NODES:
                estimate_at, max_count = 4 * estimate_at, _MAX_ESTIMATE_RATIO * max_nodes
                if _estimate_node_count(processor, initial_nodes, max_count) >= max_count:
                    raise build_node_budget_error(max_nodes, is_estimate=True)
            for result in processor.process_nodes(*top):
                stack += [pending for pending in result.pending if len(pending[0].lower_bound)]
                for nodes, fits in result.fitted:
                    incumbents.insert(nodes.largest[fits.converged], fits.deviance[fits.converged])
                    not_converged += [] if fits.converged.all() else [tree_take(nodes, ~fits.converged)]
            report(visited_count)
    for nodes in not_converged:
        if incumbents.is_competitive(nodes.lower_bound, nodes.largest).any():
            raise create_convergence_error()
    return incumbents.models


def _pop_nodes(stack: list[tuple[_Nodes, NewtonState]], max_count: int) -> tuple[_Nodes, NewtonState]:
    """Pop at most `max_count` nodes. The depth-first order keeps the stack small."""
    parts = []
    while stack and max_count:
        top = stack.pop()
        if len(top[0].lower_bound) > max_count:
            stack.append(tree_take(top, slice(-max_count)))
            top = tree_take(top, slice(-max_count, None))
        parts.append(top)
        max_count -= len(top[0].lower_bound)
    return tree_concatenate(parts)
