"""A fixed-capacity stack of search nodes, from which a batch of branches (the frontier) is popped at each step."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxsel._runtime.array_ops import count_true, count_true_cumulative, prevent_fusion
from jaxsel._runtime.arrays import Array, is_using_numpy, set_at_index, xp
from jaxsel._runtime.control_flow import fori_loop
from jaxsel.regression.search.branch_and_bound.bounds import BoundaryModel, Split


class Nodes(NamedTuple):
    """A batch of nodes. Each is a set of models, to be split by dropping or keeping one column.

    Attributes:
        boundaries: The largest model and, in a two-sided search, the smallest model.
        problem: The index of the problem that the node belongs to.
        retained: A mask of the design columns in the largest model.
        undecided: A mask of the local columns that are in the largest model but not in the smallest.
        column: The local index of the column to branch on.
        column_indices: The design index of each local column of a compacted node. None if the local columns are the
            design columns.
    """

    boundaries: tuple[BoundaryModel, ...]
    problem: Int[Array, " nodes"]
    retained: Bool[Array, "nodes columns"]
    undecided: Bool[Array, "nodes own"]
    column: Int[Array, " nodes"]
    column_indices: Int[Array, "nodes own"] | None = None

    @property
    def local_column_count(self) -> int:
        return self.undecided.shape[1]

    @property
    def included(self) -> Bool[Array, "nodes columns"]:
        """A mask of the columns of the smallest model. Valid only for nodes that are not compacted."""
        return self.retained & ~self.undecided

    def compact(self, local_column_count: int) -> "Nodes":
        """Gather the undecided columns into smaller matrices. Valid for nodes with at most `local_column_count`."""
        nodes = xp.arange(len(self.retained))[:, None]
        counts = prevent_fusion(count_true_cumulative(self.undecided))
        local_indices = xp.arange(local_column_count, dtype=np.int32)
        column_indices = prevent_fusion(count_true(counts[:, None, :-1] <= local_indices[:, None]))

        def compact_boundary(boundary: BoundaryModel) -> BoundaryModel:
            matrix = boundary.matrix[nodes[..., None], column_indices[..., None], column_indices[:, None]]
            return BoundaryModel(
                matrix, boundary.cross[nodes, column_indices], boundary.diagonal[nodes, column_indices], boundary.bias
            )

        column = counts[nodes[:, 0], self.column] - 1
        boundaries = tuple(map(compact_boundary, self.boundaries))
        return Nodes(boundaries, self.problem, self.retained, local_indices < counts[:, -1:], column, column_indices)


class Frontier(NamedTuple):
    """The branches visited in one step. Under JAX the batch is padded to a fixed width.

    Attributes:
        parent: The slot of each branch's parent node; arbitrary for a root.
        keeps: Whether the branch keeps the parent's branching column.
        root: The index of the problem that the branch starts, or -1.
        is_valid: False for padding.
    """

    parent: Int[Array, " nodes"]
    keeps: Bool[Array, " nodes"]
    root: Int[Array, " nodes"]
    is_valid: Bool[Array, " nodes"]


class Stack(NamedTuple):
    """The pending branches and their parent nodes.

    Attributes:
        nodes: The node storage. The last slot is scratch space, and the slots before it hold the root nodes.
        branches: Each branch, encoded as `2 * parent_slot + keeps`.
        height: The number of pending branches.
        unstarted_count: The problems with indices below this have not been started.
    """

    nodes: Nodes
    branches: Int[Array, " entries"]
    height: Int[Array, ""]
    unstarted_count: Int[Array, ""]

    @staticmethod
    def get_slot_count(columns: int, width: int) -> int:
        """Return a capacity that cannot overflow.

        Each frontier's nodes have more decided columns than the shallowest node of the frontier below it.
        """
        return 2 + (columns + 1) * width

    @classmethod
    def allocate(
        cls,
        columns: int,
        boundary_count: int,
        width: int,
        dtype: Any,
        local_column_count: int | None = None,
        design_count: int = 1,
    ) -> "Stack":
        """Allocate a stack for frontiers of `width` branches; for compacted nodes if `local_column_count` is set."""
        # Compacted nodes are pushed onto up to `width` older branches, each of which may pin the slots of one frontier.
        slots = cls.get_slot_count(columns if local_column_count is None else local_column_count + width, width)
        slots += design_count - 1
        matrix_size = local_column_count or columns

        def allocate_zeros(element_type: Any, *shape: int) -> Array:
            return xp.zeros((slots, *shape), element_type)

        def allocate_boundary() -> BoundaryModel:
            shapes = (matrix_size, matrix_size), (matrix_size,), (matrix_size,), ()
            return BoundaryModel(*(allocate_zeros(dtype, *shape) for shape in shapes))

        masks = allocate_zeros(bool, columns), allocate_zeros(bool, matrix_size)
        column_indices = None if local_column_count is None else allocate_zeros(np.int32, local_column_count)
        boundaries = tuple(allocate_boundary() for _ in range(boundary_count))
        nodes = Nodes(boundaries, allocate_zeros(np.int32), *masks, allocate_zeros(np.int32), column_indices)
        return cls(nodes, xp.zeros(2 * slots, np.int32), xp.zeros((), np.int32), xp.zeros((), np.int32))

    @property
    def pending_count(self) -> Array:
        """The number of pending branches and unstarted problems."""
        return self.height + self.unstarted_count

    def pop(
        self, width: int, is_paused: Array | bool = False, has_incumbents: bool = False
    ) -> tuple[Frontier, "Stack"]:
        """Pop up to `width` branches, and fill the frontier with new roots if the stack is nearly empty.

        Unless the problems have incumbents, roots start together, so that each problem has about one lane and finds a
        good incumbent before its search widens.
        """
        requested_count = xp.where(is_paused, np.int32(0), np.int32(width))
        popped_count = xp.minimum(self.height, requested_count)
        started_count = xp.where(
            self.height <= (width if has_incumbents else width // 8),
            xp.minimum(self.unstarted_count, requested_count - popped_count),
            0,
        )
        height = self.height - popped_count
        unstarted = self.unstarted_count - started_count
        lanes = xp.arange(popped_count + started_count if is_using_numpy() else width, dtype=np.int32)
        branches = xp.where(lanes < popped_count, self.branches[height + lanes], 0)
        is_valid = lanes < popped_count + started_count
        root = xp.where(is_valid & (lanes >= popped_count), unstarted + lanes - popped_count, -1)
        frontier = Frontier(branches >> 1, branches & 1 == 1, root, is_valid)
        return frontier, self._replace(height=height, unstarted_count=unstarted)

    def push(self, nodes: Nodes, split: Split, width: int, interleaves_problems: bool) -> "Stack":
        """Push the unpruned branches of `nodes`, with each node's preferred branch above its other branch.

        With `interleaves_problems`, all preferred branches are placed above all others, so that many problems advance
        in parallel.
        """
        count = len(split.column)
        is_open = prevent_fusion(xp.concatenate([split.may_drop & split.may_keep, split.may_drop | split.may_keep]))
        counts = count_true_cumulative(is_open)
        # Slot indices increase with each push, so the highest slot in use is among the top `2 * width` branches.
        top_indices = self.height - 1 - xp.arange(2 * width, dtype=np.int32)
        top_slot = xp.where(top_indices >= 0, self.branches[xp.maximum(top_indices, 0)], -1).max() >> 1
        # Pruned nodes are written to the scratch slot. A masked write is many times slower when the stack ends at a
        # page boundary.
        slots = xp.where(is_open[count:], top_slot + counts[count:] - counts[count - 1], len(self.nodes.problem) - 1)
        updated_nodes = jax.tree.map(lambda old, new: set_at_index(old, slots, new, in_place=True), self.nodes, nodes)
        keeps_first = split.may_keep & (split.keeps_first | ~split.may_drop)
        branches = xp.concatenate([2 * slots + ~keeps_first, 2 * slots + keeps_first])
        up_to_node = counts[:count] + counts[count:] - counts[count - 1]
        indices = counts if interleaves_problems else xp.concatenate([up_to_node - 1, up_to_node])
        updated_branches = set_at_index(
            self.branches, self.height + indices - 1, branches, where=is_open, in_place=True
        )
        return Stack(updated_nodes, updated_branches, self.height + counts[-1], self.unstarted_count)

    def share_with(self, empty_stack: "Stack") -> tuple["Stack", "Stack"]:
        """Move every second branch to `empty_stack`, and copy the slots in use."""

        def copy_slot(slot: Array, nodes: Nodes) -> Nodes:
            return jax.tree.map(lambda source, target: target.at[slot].set(source[slot]), self.nodes, nodes)

        def take_alternate_branches(parity: int, nodes: Nodes) -> Stack:
            branches, height = xp.tile(self.branches[parity::2], 2), (self.height + 1 - parity) // 2
            return Stack(nodes, branches, height, empty_stack.unstarted_count)

        top_slot = xp.where(xp.arange(len(self.branches)) < self.height, self.branches, 0).max() >> 1
        copied_nodes = fori_loop(np.int32(0), top_slot + 1, copy_slot, empty_stack.nodes)
        return take_alternate_branches(0, self.nodes), take_alternate_branches(1, copied_nodes)
