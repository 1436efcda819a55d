"""Host-side loops that run branch and bound to completion, for many posterior draws or for one data set."""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsel._core.progress import track_progress
from jaxsel._runtime.array_ops import BufferPool
from jaxsel._runtime.arrays import Array, get_namespace, is_using_numpy, use_numpy
from jaxsel._runtime.devices import ByDevice, get_device_count, get_devices, is_on_cpu
from jaxsel._runtime.dispatch import Stage, dispatch, get_max_numpy_size, should_compile
from jaxsel._runtime.kernels import kernel, use_program_cache
from jaxsel._runtime.padding import round_up_to_power_of_two, split_into_chunks
from jaxsel._runtime.parallel import get_thread_count, map_parallel
from jaxsel._runtime.sharding import PER_DEVICE, copy_to_device, fetch_to_host, prefer_host, sharded_kernel
from jaxsel.regression.search.branch_and_bound.budget import NodeBudget, estimate_node_count
from jaxsel.regression.search.branch_and_bound.objectives import (
    BiasBySizeObjective,
    Incumbents,
    Objective,
    RiskObjective,
)
from jaxsel.regression.search.branch_and_bound.shared_tree import SharedTree
from jaxsel.regression.search.branch_and_bound.stack import Stack
from jaxsel.regression.search.branch_and_bound.tree import SearchState
from jaxsel.regression.search.limits import compute_node_budget
from jaxsel.regression.space import ModelSpace

MAX_NODES = 10**9

_FRONTIER_ELEMENT_COUNT = ByDevice(48_000, 2**24)
_TOTAL_STACK_ELEMENTS = ByDevice(2**27, 2**29)
"""In float64, 1 GiB across all CPU threads, or 4 GiB on an accelerator."""
_MAX_FRONTIER_WIDTH = ByDevice(64, 4096)
_MAX_SINGLE_FRONTIER_WIDTH = ByDevice(16, 512)
_MAX_NUMPY_FRONTIER_WIDTH = 64
_NUMPY_FRONTIER_ELEMENT_COUNT = 2**18
"""A NumPy step has a fixed overhead of about 1 ms, so NumPy uses wider frontiers."""
_DRAW_BATCH_SIZE = ByDevice(256, 2**14)

_MIN_COMPACTION_COLUMNS = 36
_MIN_COMPACTION_DRAWS = 4096
"""Compacting nodes nearly halves the run time of a long search, but doubles its compile time."""

_STEPS_PER_CALL = 2000
_INITIAL_STEP_COUNT = 200

_ESTIMATE_AFTER_SECONDS = 0.5
_MAX_UNESTIMATED_COLUMNS = 64
"""With more columns, a search by size usually exceeds its budget, so it is not compiled before it is estimated."""

_MAX_ONE_SIDED_PENALTY = 3.5
"""Up to this penalty the best models are large, and bounds from the smallest model cost more time than they save."""

_stack_pool = BufferPool()

Stacks = tuple[Stack, Stack | None]
"""The main stack, and an optional stack of compacted nodes."""


class _StackShape(NamedTuple):
    columns: int
    boundary_count: int
    width: int
    dtype: np.dtype
    compact_column_count: int | None = None

    @property
    def max_stack_count(self) -> int:
        """The number of stacks that fit in `_TOTAL_STACK_ELEMENTS`."""
        return _TOTAL_STACK_ELEMENTS.element_limit // (
            self.boundary_count * self.columns**2 * Stack.get_slot_count(self.columns, self.width)
        )

    def allocate(self) -> Stacks:
        """Allocate the stacks: in NumPy on a CPU to avoid a compilation, and on an accelerator to avoid a transfer."""
        with use_numpy(is_on_cpu()):
            return Stack.allocate(*self[:-1]), None if self.compact_column_count is None else Stack.allocate(*self)


def _compute_stack_shape(columns: int, boundary_count: int, dtype: np.dtype, max_width: int) -> _StackShape:
    """Choose a frontier width that fits the CPU cache or saturates an accelerator, within the stack memory limit."""
    element_count = _NUMPY_FRONTIER_ELEMENT_COUNT if is_using_numpy() else _FRONTIER_ELEMENT_COUNT.element_limit
    width = min(round_up_to_power_of_two(element_count // (boundary_count * (columns + 1) ** 2) + 1, 2), max_width)
    shape = _StackShape(columns, boundary_count, width, dtype)
    while shape.width > 2 and shape.max_stack_count < get_thread_count():
        shape = shape._replace(width=shape.width // 2)
    return shape


def _compute_tree_stack_shape(tree: SharedTree, max_width: int) -> _StackShape:
    return _compute_stack_shape(len(tree.root), len(tree.matrices), tree.root.dtype, max_width)


def choose_batch_width(columns: int, dtype: np.dtype, problem_count: int) -> int:
    """Return the frontier width for a batch of `problem_count` problems."""
    max_width = max(
        min(2 * round_up_to_power_of_two(problem_count), _MAX_FRONTIER_WIDTH.value), _MAX_SINGLE_FRONTIER_WIDTH.value
    )
    return _compute_stack_shape(columns, 2, dtype, max_width).width


def _get_compact_column_count(columns: int) -> int:
    """Return a multiple of the vector width that covers the undecided columns of about 80% of the nodes."""
    return 8 * round(0.6 * columns / 8)


def _resume_search(
    tree: SharedTree, slopes: Array, stacks: Stacks, incumbents: Incumbents, root_count: Array, steps: Array, width: int
) -> tuple:
    """Push `root_count` root nodes and resume the search.

    Returns the stacks, the incumbents, the visited node count and the pending count.
    """
    stack, compact_stack = stacks
    roots = tree.compute_roots(slopes)
    stack = tree.store_roots(stack._replace(unstarted_count=stack.unstarted_count + root_count), roots)
    state, visited = tree.advance(SearchState(stack, incumbents, compact_stack), roots, steps, width)
    return (state.stack, state.compact_stack), state.incumbents, visited, state.pending_count


_resume_one_search = kernel(donate=2, one_thread=True)(_resume_search)


@sharded_kernel(
    (None, PER_DEVICE, PER_DEVICE, PER_DEVICE, PER_DEVICE, None, None), PER_DEVICE, donate=2, one_thread=True
)
def _resume_sharded_searches(*arguments: Any) -> tuple:
    return _resume_search(*arguments)


def find_min_risk_models(
    root: np.ndarray,
    slopes: np.ndarray,
    space: ModelSpace,
    penalty: float,
    n_best: int = 1,
    max_nodes: int = MAX_NODES,
) -> Incumbents:
    """For each row of `slopes`, find the `n_best` column masks that minimise `bias + penalty * size`."""
    with dispatch(Stage.FIRST_CHOICES, len(slopes)):
        return _search_draws(root, slopes, space, penalty, n_best, NodeBudget(max_nodes))


def _search_draws(
    root: np.ndarray, slopes: np.ndarray, space: ModelSpace, penalty: float, n_best: int, budget: NodeBudget
) -> Incumbents:
    """Search chunks of draws on every thread and device."""
    is_one_sided = 0 < penalty <= _MAX_ONE_SIDED_PENALTY and space.max_size >= space.full_size
    tree = copy_to_device(
        SharedTree.from_root(root, space, RiskObjective(penalty), boundary_count=1 if is_one_sided else 2)
    )
    devices = 1 if is_using_numpy() else get_device_count()
    batch_size = _DRAW_BATCH_SIZE.value
    chunks = split_into_chunks(split_into_chunks(slopes, batch_size), devices)
    chunk_sizes = np.clip(len(slopes) - batch_size * np.arange(len(chunks) * devices, dtype=np.int32), 0, batch_size)
    root_counts = chunk_sizes.reshape(-1, devices)
    shape = _compute_tree_stack_shape(tree, _MAX_FRONTIER_WIDTH.value)
    is_large = len(root) >= _MIN_COMPACTION_COLUMNS and len(slopes) >= _MIN_COMPACTION_DRAWS
    if is_large and tree.can_compact and is_on_cpu() and not is_using_numpy():
        shape = shape._replace(compact_column_count=_get_compact_column_count(len(root)))

    def replicate_on_devices(state: Any) -> Any:
        if devices == 1:
            # NumPy updates its stacks in place, and a broadcast array is read-only.
            return jax.tree.map(lambda leaf: leaf[None], state)
        return jax.tree.map(lambda leaf: get_namespace(leaf).broadcast_to(leaf, (devices, *leaf.shape)), state)

    pool_key = "draws", shape, is_using_numpy() or tuple(get_devices())

    def search_chunk(index: int) -> Incumbents:
        incumbents = replicate_on_devices(Incumbents.create_empty(batch_size, n_best, len(root), root.dtype))
        root_count = root_counts[index]
        stack = _stack_pool.take(pool_key) or replicate_on_devices(shape.allocate())
        pending = 1
        while np.any(pending):
            steps = budget.limit_steps(_STEPS_PER_CALL, tree, shape.width)
            stack, incumbents, *counters = _resume_sharded_searches(
                tree, chunks[index], stack, incumbents, root_count, steps, shape.width
            )
            visited, pending = fetch_to_host(counters)
            budget.add_nodes(int(visited.sum()))
            root_count = 0 * root_count
        _stack_pool.put(pool_key, stack)
        return incumbents

    max_concurrency = max(shape.max_stack_count, 1)
    results = map_parallel(
        search_chunk, range(len(chunks)), "First choices", max_concurrency=max_concurrency, on_exit=budget.cancel
    )
    return jax.tree.map(lambda *parts: np.concatenate(parts).reshape(-1, *parts[0].shape[2:])[: len(slopes)], *results)


@kernel(donate=0)
def _share_branches(stacks: tuple[Stacks, Stacks]) -> tuple[Stacks, Stacks]:
    """Move half of the first stack's branches to the second stack, which must be empty."""
    busy, idle = stacks[0][0].share_with(stacks[1][0])
    return (busy, None), (idle, None)


def _merge_incumbents(incumbents: Incumbents, other: Incumbents) -> Incumbents:
    with use_numpy():
        for entry in range(other.scores.shape[1]):
            incumbents = incumbents.insert(np.arange(len(other.scores)), other.scores[:, entry], other.models[:, entry])
    return incumbents


def _search_compiled(tree: SharedTree, slopes: np.ndarray, incumbents: Incumbents, budget: NodeBudget) -> Incumbents:
    """Run the compiled search, on all cores if the first call does not finish it.

    After each round, the threads merge their incumbents and rebalance their stacks.
    """
    shape = _compute_tree_stack_shape(tree, _MAX_SINGLE_FRONTIER_WIDTH.value)
    pool_key = shape, tuple(get_devices())

    def acquire_stack() -> Stacks:
        return _stack_pool.take(pool_key) or shape.allocate()

    def advance(
        stack: Stacks, incumbents: Incumbents, steps: int, root_count: int = 0
    ) -> tuple[Stacks, Incumbents, float]:
        step_count = budget.limit_steps(steps, tree, shape.width)
        stack, incumbents, visited, pending = _resume_one_search(
            tree, slopes, stack, incumbents, np.int32(root_count), step_count, shape.width
        )
        incumbents, visited, pending = fetch_to_host((incumbents, visited, pending))
        budget.add_nodes(int(visited))
        return stack, incumbents, float(pending)

    stack, incumbents, height = advance(acquire_stack(), incumbents, _INITIAL_STEP_COUNT, root_count=1)
    stacks = [stack] + [
        acquire_stack() for _ in range(min(get_thread_count(), shape.max_stack_count) - 1 if height else 0)
    ]
    heights = [height] + [0.0] * (len(stacks) - 1)
    with track_progress("Exact search, nodes") as report:
        while any(heights):
            for idle in np.flatnonzero(np.equal(heights, 0)):
                busy = int(np.argmax(heights))
                stacks[busy], stacks[idle] = _share_branches((stacks[busy], stacks[idle]))
                # A halved height stays positive, so an empty stack is never selected as `busy`.
                heights[busy] = heights[idle] = heights[busy] / 2
            steps = int(np.clip(budget.node_count // (16 * shape.width), 100, _STEPS_PER_CALL))
            results = map_parallel(partial(advance, incumbents=incumbents, steps=steps), stacks, None, to_host=False)
            stacks, stack_incumbents, heights = map(list, zip(*results, strict=True))
            incumbents = reduce(_merge_incumbents, stack_incumbents)
            if any(heights) and budget.node_count > compute_node_budget(shape.columns, _ESTIMATE_AFTER_SECONDS):
                budget.check_estimate(incumbents)
            report(budget.node_count)
    for stack in stacks:
        _stack_pool.put(pool_key, stack)
    return incumbents


def _search_in_numpy(
    tree: SharedTree, slopes: np.ndarray, incumbents: Incumbents, budget: NodeBudget
) -> tuple[Incumbents, bool]:
    """Take as many steps as the engine policy allows NumPy. Return the incumbents, and whether the search finished."""
    remaining_steps = get_max_numpy_size(Stage.EXACT_SEARCH)
    with use_numpy(), track_progress("Exact search, nodes") as report:
        shape = _compute_tree_stack_shape(tree, _MAX_NUMPY_FRONTIER_WIDTH)
        stacks, root_count = shape.allocate(), 1
        while remaining_steps > 0:
            requested_steps = int(min(remaining_steps, _INITIAL_STEP_COUNT))
            steps = budget.limit_steps(requested_steps, tree, shape.width)
            stacks, incumbents, visited, pending = _resume_search(
                tree, slopes, stacks, incumbents, np.int32(root_count), steps, shape.width
            )
            budget.add_nodes(int(visited))
            if not pending:
                return incumbents, True
            budget.check_estimate(incumbents)
            remaining_steps -= requested_steps
            root_count = 0
            report(budget.node_count)
    return incumbents, False


def _estimate_step_count(objective: Objective, column_count: int) -> float:
    """Estimate the search length: about one step per column for a criterion, and exponential for a search by size."""
    if column_count > _MAX_UNESTIMATED_COLUMNS:
        return _INITIAL_STEP_COUNT
    return 2 ** (column_count / 4.8) if isinstance(objective, BiasBySizeObjective) else column_count


def run_branch_and_bound(
    root: np.ndarray,
    slopes: np.ndarray,
    space: ModelSpace,
    objective: Objective,
    n_best: int = 1,
    max_nodes: int = MAX_NODES,
    is_repeated: bool = False,
    full_residual: float = 0.0,
    incumbents: Incumbents | None = None,
) -> Incumbents:
    """Find the `n_best` best models of each group of `objective`, for one vector of slopes.

    A search that is expected to be short starts in NumPy, and is compiled only if it exceeds the NumPy step limit. With
    `is_repeated`, which indicates many searches of this shape, it is compiled from the start. `full_residual` is as in
    `compute_slack`, and `incumbents` are models that are already known.
    """
    columns = len(root)
    tree = SharedTree.from_root(np.asarray(root), space, objective, full_residual=full_residual)
    slopes = np.asarray(slopes)[None]
    budget = NodeBudget(max_nodes, partial(estimate_node_count, tree, slopes))
    incumbents = incumbents or Incumbents.create_empty(
        columns + 1 if isinstance(objective, BiasBySizeObjective) else 1, n_best, columns, root.dtype
    )
    if not is_repeated and not should_compile(Stage.EXACT_SEARCH, _estimate_step_count(objective, columns)):
        incumbents, is_finished = _search_in_numpy(tree, slopes, incumbents, budget)
        if is_finished:
            return incumbents
    with use_numpy(False), use_program_cache(), prefer_host():
        return _search_compiled(copy_to_device(tree), slopes, incumbents, budget)
