"""List the models whose bias passes a test, by dropping terms from the full model one level at a time.

A node has decided the first terms, and includes all later ones, so its bias is a lower bound for the models below it.
It stores `[[A, B], [B', -C]]` for the undecided columns, where `A = (X'X)^-1`, B holds their slopes for several
responses, and C is the Gram matrix of the responses' biases. Dropping a column eliminates its pivot.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel.regression.inference.regions import WorkLimitError
from jaxsel.regression.linear.factor import Factor
from jaxsel.regression.linear.sweep import eliminate_pivot
from jaxsel.regression.space import ModelSpace

_BATCH_ELEMENT_COUNT = 2**19
_MIN_PRUNED_ELEMENT_COUNT = 2**13
"""A smaller level costs less to keep than to test."""
_NODE_OVERHEAD = 8
"""The cost of a node beyond its matrix, in matrix elements."""


class Nodes(NamedTuple):
    """One level of the tree. The last axis of each array indexes the nodes.

    Attributes:
        matrices: The matrix of each node.
        models: The mask of the decided terms that it includes.
        sizes: The number of their columns.
        counts: The number of nodes that it represents, which exceeds 1 only in a sampled level.
    """

    matrices: Float[np.ndarray, "width width nodes"]
    models: Bool[np.ndarray, "terms nodes"]
    sizes: Int[np.ndarray, " nodes"]
    counts: Float[np.ndarray, " nodes"]

    @classmethod
    def concatenate(cls, parts: Iterable["Nodes"]) -> "Nodes":
        """Join batches of one level."""
        return cls(*(np.concatenate(values, axis=-1) for values in zip(*parts, strict=True)))

    def take(self, indices: np.ndarray) -> "Nodes":
        """Return the nodes at `indices`."""
        return Nodes(*(values.take(indices, -1) for values in self))


type NodeTest = Callable[[Nodes, Bool[np.ndarray, " terms"]], Bool[np.ndarray, " nodes"]]
"""Maps nodes and the mask of decided terms to whether each node may have a model to list."""


def _drop_leading_columns(matrices: np.ndarray, count: int) -> np.ndarray:
    for _ in range(count):
        matrices = eliminate_pivot(matrices[1:, 1:], matrices[0, 1:], matrices[0, 1:] / matrices[0, 0])
    return matrices


class ModelTree:
    """The subset tree of a full-rank regression.

    Args:
        factor: The design.
        space: The models.
        responses: The effects of each response. The first determines the order of the terms.
        leading_terms: The mask of the terms to decide before the other free terms.
    """

    def __init__(
        self,
        factor: Factor,
        space: ModelSpace,
        responses: Float[np.ndarray, "responses columns"],
        leading_terms: np.ndarray,
    ) -> None:
        self._space = space
        augmented_root = np.vstack([factor.root, responses])
        matrix = augmented_root @ augmented_root.T
        matrix[factor.columns :, factor.columns :] = 0
        self._order = self._order_terms(matrix[: factor.columns + 1, : factor.columns + 1], leading_terms)
        self._levels = np.argsort(self._order)
        indices = np.append(space.columns_of(self._order), np.arange(factor.columns, len(matrix)))
        self._matrix = matrix[np.ix_(indices, indices)]
        self._column_count = factor.columns
        self._variance_bounds: dict[int, np.ndarray] = {}

    def _order_terms(self, matrix: np.ndarray, leading_terms: np.ndarray) -> np.ndarray:
        """Reverse the order of backward elimination, so that the costliest drops are pruned first."""
        space, column_terms = self._space, self._space.column_terms
        is_remaining, order = space.free, []
        with np.errstate(all="ignore"):
            while is_remaining.any():
                costs = np.bincount(column_terms, matrix[-1, :-1] ** 2 / matrix.diagonal()[:-1]) / space.widths
                candidates = np.flatnonzero(
                    is_remaining & ~leading_terms if is_remaining[~leading_terms].any() else is_remaining
                )
                order.append(candidates[costs[candidates].argmin()])
                is_remaining[order[-1]] = False
                for column in np.flatnonzero(column_terms == order[-1]):
                    matrix = eliminate_pivot(matrix, matrix[column], matrix[column] / matrix[column, column])
        return np.concatenate([np.flatnonzero(~space.free), np.array(order[::-1], int)])

    def get_variance_bounds(self, undecided_count: int) -> Float[np.ndarray, " undecided"]:
        """Return d such that dropping a set of a node's undecided columns adds a bias of at least `sum B_j^2 / d_j`.

        Any diagonal matrix that dominates the node's A qualifies, and no node's A exceeds that of the full model.
        """
        if undecided_count not in self._variance_bounds:
            undecided = slice(self._column_count - undecided_count, self._column_count)
            covariance = self._matrix[undecided, undecided]
            scales = np.sqrt(covariance.diagonal())
            max_eigenvalue = np.linalg.eigvalsh(covariance / scales / scales[:, None])[-1]
            self._variance_bounds[undecided_count] = max_eigenvalue * scales**2
        return self._variance_bounds[undecided_count]

    def _branch_nodes(self, nodes: Nodes, level: int, may_qualify: NodeTest) -> Nodes:
        """Decide the term at index `level` of the order."""
        space, term = self._space, self._order[level]
        width, is_decided = space.term_widths[term], self._levels <= level
        dropped = nodes._replace(matrices=_drop_leading_columns(nodes.matrices, width))
        models = nodes.models.copy()
        models[term] = True
        kept = Nodes(nodes.matrices[width:, width:], models, nodes.sizes + width, nodes.counts)
        can_drop = np.full(len(nodes.sizes), not space.forced_in[term])
        can_keep = ~space.forced_out[term] & (kept.sizes <= space.max_size)
        if nodes.matrices.size >= _MIN_PRUNED_ELEMENT_COUNT or is_decided.all():
            can_drop &= may_qualify(dropped, is_decided)
            can_keep &= may_qualify(kept, is_decided)
        if space.has_hierarchy:
            can_drop &= ~nodes.models[space.needs[:, term]].any(0)
            can_keep &= nodes.models[space.needs[term] & is_decided].all(0)
        return Nodes.concatenate([dropped.take(np.flatnonzero(can_drop)), kept.take(np.flatnonzero(can_keep))])

    def iterate_leaves(
        self, may_qualify: NodeTest, max_elements: float, rng: np.random.Generator | None = None
    ) -> Iterator[Nodes]:
        """Yield batches of the models that pass `may_qualify`. Their matrices are -C.

        Args:
            may_qualify: The test that prunes nodes.
            max_elements: The limit on the matrix elements of all nodes, over which `WorkLimitError` is raised.
            rng: If it is provided, a level that exceeds one batch is sampled, so there is one batch of leaves.
        """
        root = Nodes(self._matrix[..., None], np.zeros((len(self._order), 1), bool), np.zeros(1, int), np.ones(1))
        stack, element_count, finished_share = [(0, root, 1.0)], 0, 0.0
        while stack:
            level, nodes, share = stack.pop()
            node_count, node_size = len(nodes.sizes), len(nodes.matrices) ** 2 + _NODE_OVERHEAD
            batch_size = max(_BATCH_ELEMENT_COUNT // node_size, 1)
            if level == len(self._order):
                finished_share += share
                yield nodes
            elif node_count <= batch_size:
                element_count += node_count * node_size
                # A pass that is far behind schedule stops early.
                if element_count > max_elements * min(1, 1 / 8 + 2 * finished_share):
                    raise WorkLimitError
                stack.append((level + 1, self._branch_nodes(nodes, level, may_qualify), share))
            elif rng is None:
                stack += [(level, nodes.take(np.arange(start, node_count, 2)), share / 2) for start in range(2)]
            else:
                stack.append((level, _sample_nodes(nodes, batch_size, rng), share))


def _sample_nodes(nodes: Nodes, count: int, rng: np.random.Generator) -> Nodes:
    """Draw `count` nodes without replacement, and raise their counts so that sums over the leaves are unbiased."""
    sample = nodes.take(rng.choice(len(nodes.sizes), count, replace=False))
    return sample._replace(counts=sample.counts * (len(nodes.sizes) / count))
