"""The exact best models of a few columns, among any number of columns. No full model or Gram matrix is needed.

Subsets are enumerated depth first, in ascending column order. A subset stores an orthonormal basis and, for each later
column, its residual norm and its product with the residual response. Adding a column updates both with one matrix
product, and they give the RSS of every subset that has one more column.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel._core.progress import track_progress
from jaxsel._runtime.arrays import use_numpy
from jaxsel.regression.linear.subset_fits import ALIASING_TOLERANCE
from jaxsel.regression.search.limits import SearchLimitError, estimate_node_seconds
from jaxsel.regression.space import ModelSpace

MAX_SECONDS = 1800
"""The limit on the nominal CPU time of an enumeration, whatever `max_nodes` allows."""

_BATCH_ELEMENT_COUNT = 2**16
_MIN_BATCH_SIZE = 64
_MIN_UPDATED_NORM = 1e-6
"""A smaller squared norm has lost too many digits in its updates, and is recomputed by projection."""


class _Subsets(NamedTuple):
    """A batch of subsets of the same size. The `later` axis covers the columns from an index to the last.

    Attributes:
        columns: The column indices, ascending.
        basis: An orthonormal basis, with a row of zeros for each aliased column.
        residual: The response minus its projection on `basis`.
        squared_norms: The squared norm of each later column, after the same projection.
        products: The product of each later column with `residual`.
    """

    columns: Int[np.ndarray, "subsets size"]
    basis: Float[np.ndarray, "subsets size rows"]
    residual: Float[np.ndarray, "subsets rows"]
    squared_norms: Float[np.ndarray, "subsets later"]
    products: Float[np.ndarray, "subsets later"]


def _orthonormalise(vectors: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Project each vector off its `basis` and scale it to norm 1, or to 0 if it is aliased."""
    vectors = vectors - np.vecmat(np.matvec(basis, vectors), basis)
    norms = np.sqrt(np.vecdot(vectors, vectors))[..., None]
    vectors *= np.where(norms > ALIASING_TOLERANCE, 1 / norms, 0)
    # A second projection restores the orthogonality that cancellation removes.
    return vectors - np.vecmat(np.matvec(basis, vectors), basis) if (norms < 0.01).any() else vectors


class _Enumeration:
    """Records the `n_best` allowed subsets of least RSS for each size and rank.

    Args:
        vectors: The columns, each as a row of norm at most 1.
        required: For each column, the columns that it requires, padded with its own index.
        max_size: The maximum number of columns.
        n_best: The number of subsets to record.
    """

    def __init__(self, vectors: np.ndarray, required: np.ndarray, max_size: int, n_best: int) -> None:
        self.vectors, self.required, self.max_size, self.n_best = vectors, required, max_size, n_best
        self.best: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]] = {}
        self.rss_limits = np.full((max_size + 1, max_size + 1), np.inf)
        self.subset_count = 0

    def _find_missing_column(self, columns: np.ndarray) -> np.ndarray:
        """Return the lowest column that each subset requires and lacks, or the number of columns if there is none."""
        required = self.required[columns].reshape(len(columns), columns.shape[1] * self.required.shape[1])
        is_present = (required[:, :, None] == columns[:, None]).any(2)
        return np.where(is_present, len(self.vectors), required).min(1, initial=len(self.vectors))

    def _record_subsets(self, columns: np.ndarray, ranks: np.ndarray, rss: np.ndarray) -> None:
        size = columns.shape[1]
        is_allowed = self._find_missing_column(columns) == len(self.vectors)
        for rank in np.unique(ranks[is_allowed]).tolist():
            mask = is_allowed & (ranks == rank)
            old_rss, old_columns = self.best.get((size, rank), (rss[:0], columns[:0]))
            all_rss = np.concatenate([old_rss, rss[mask]])
            order = np.argsort(all_rss, kind="stable")[: self.n_best]
            self.best[size, rank] = all_rss[order], np.concatenate([old_columns, columns[mask]])[order]
            if len(order) == self.n_best:
                self.rss_limits[size, rank] = all_rss[order[-1]]

    def _record_extensions(self, subsets: _Subsets, start: int, last: np.ndarray) -> None:
        """Record the subsets that add one column to `subsets`, after their `last` column."""
        size = subsets.columns.shape[1]
        ranks = subsets.basis.any(2).sum(1)
        rss = np.vecdot(subsets.residual, subsets.residual)
        min_gains = np.maximum(rss - self.rss_limits[size + 1, ranks + 1], 0)
        is_inaccurate = subsets.squared_norms < _MIN_UPDATED_NORM
        is_candidate = is_inaccurate | (subsets.products**2 >= min_gains[:, None] * subsets.squared_norms)
        parents, offsets = np.divmod(np.flatnonzero(is_candidate), is_candidate.shape[1])
        is_later = offsets + start > last[parents]
        parents, offsets = parents[is_later], offsets[is_later]
        new_rss = rss[parents] - subsets.products[parents, offsets] ** 2 / subsets.squared_norms[parents, offsets]
        new_ranks = ranks[parents] + 1
        inaccurate = np.flatnonzero(is_inaccurate[parents, offsets])
        for batch in np.array_split(inaccurate, len(inaccurate) * self.vectors.shape[1] // _BATCH_ELEMENT_COUNT + 1):
            directions = _orthonormalise(self.vectors[offsets[batch] + start], subsets.basis[parents[batch]])
            new_rss[batch] = rss[parents[batch]] - np.vecdot(directions, subsets.residual[parents[batch]]) ** 2
            new_ranks[batch] -= ~directions.any(1)
        self._record_subsets(np.column_stack([subsets.columns[parents], offsets + start]), new_ranks, new_rss)

    def _extend_subsets(self, subsets: _Subsets, parents: np.ndarray, columns: np.ndarray) -> _Subsets:
        """Add each of the ascending `columns` to the subset at the same position of `parents`."""
        basis, residual = subsets.basis[parents], subsets.residual[parents]
        directions = _orthonormalise(self.vectors[columns], basis)
        effects = np.vecdot(directions, residual)[:, None]
        loadings = directions @ self.vectors[columns[0] + 1 :].T
        squared_norms = subsets.squared_norms[parents, -loadings.shape[1] :]
        products = subsets.products[parents, -loadings.shape[1] :]
        products -= effects * loadings
        squared_norms -= np.square(loadings, out=loadings)
        return _Subsets(
            np.column_stack([subsets.columns[parents], columns]),
            np.concatenate([basis, directions[:, None]], axis=1),
            residual - effects * directions,
            squared_norms,
            products,
        )

    def visit_supersets(self, subsets: _Subsets, report: Callable[[int], None]) -> None:
        """Record every subset that adds later columns to one of `subsets`."""
        column_count, row_count = self.vectors.shape
        size, start = subsets.columns.shape[1], column_count - subsets.products.shape[1]
        last = subsets.columns.max(1, initial=-1)
        self._record_extensions(subsets, start, last)
        self.subset_count += int((column_count - 1 - last).sum())
        report(self.subset_count)
        if size + 1 == self.max_size:
            return
        later = np.arange(start, column_count - 1)[:, None]
        offsets, parents = np.nonzero((last < later) & (later <= self._find_missing_column(subsets.columns)))
        position = 0
        while position < len(parents):
            element_count = column_count - start - offsets[position] + row_count * (size + 1) // 4
            batch = slice(position, position + max(_BATCH_ELEMENT_COUNT // element_count, _MIN_BATCH_SIZE))
            self.visit_supersets(self._extend_subsets(subsets, parents[batch], offsets[batch] + start), report)
            position = batch.stop


def _list_requirements(space: ModelSpace, max_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the free columns that fit in `max_size` columns with all they require, and the `required` array."""
    widths, is_free = space.widths, space.free
    dependents, prerequisites = space.needs.nonzero()
    is_pair_free = is_free[dependents] & is_free[prerequisites]
    dependents, prerequisites = dependents[is_pair_free], prerequisites[is_pair_free]
    total_widths = widths + np.bincount(dependents, widths[prerequisites], len(widths)).astype(int)
    is_usable = is_free & (total_widths <= max_size)
    columns = np.flatnonzero(is_usable[space.column_terms])
    stops = np.cumsum(widths * is_usable)
    required = np.tile(np.arange(len(columns))[:, None], total_widths[is_usable].max(initial=1))
    for term in np.flatnonzero(is_usable & (total_widths > 1)):
        ranges = [
            np.arange(stops[other] - widths[other], stops[other])
            for other in (term, *prerequisites[dependents == term])
        ]
        required[ranges[0], : total_widths[term]] = np.concatenate(ranges)
    return columns, required


def check_enumeration_work(row_count: int, space: ModelSpace, max_nodes: int) -> int:
    """Return the number of subsets that `find_small_models` visits at most.

    Raises:
        SearchLimitError: If its nominal CPU time exceeds that of `max_nodes` nodes, or `MAX_SECONDS`.
    """
    widths = space.widths
    column_count = int(widths[space.free].sum())
    max_size = int(space.max_size - space.forced_size)
    max_seconds = min(max_nodes * estimate_node_seconds(int(widths.sum())), MAX_SECONDS)
    subset_count, seconds = 0, 0.0
    for size in range(1, max_size + 1):
        subset_count += (count := math.comb(column_count, size))
        seconds += count * (8e-9 + 6e-11 * row_count) + math.comb(column_count, size - 1) * size * row_count * 6e-9
        if seconds > max_seconds:
            hint = f"max_size={int(space.max_size) - max_size + size - 1} or less"
            raise SearchLimitError(
                f"An exact search for up to {int(space.max_size):,} of {int(widths.sum()):,} columns must fit every "
                f"such model, and there are too many. Use {hint}, fewer terms, or a search that is not exact."
            )
    return subset_count


@use_numpy()
def find_small_models(
    vectors: Float[np.ndarray, "columns rows"],
    response: Float[np.ndarray, " rows"],
    space: ModelSpace,
    n_best: int,
    max_nodes: int,
) -> Bool[np.ndarray, "models terms"]:
    """Return the `n_best` models of least RSS of each size and rank. They include the best by any monotone criterion.

    Args:
        vectors: Each column, centred, weighted and scaled to norm 1. A constant column is 0.
        response: The centred and weighted response.
        space: The models to search.
        n_best: The number of models of each size and rank.
        max_nodes: The budget of `check_enumeration_work`.
    """
    subset_count = check_enumeration_work(len(response), space, max_nodes)
    column_to_term = space.column_terms
    forced_vectors = vectors[space.forced_in[column_to_term]]
    max_size = int(space.max_size) - len(forced_vectors)
    columns, required = _list_requirements(space, max_size)
    if not len(columns):
        return np.array([space.forced_in])
    vectors = vectors if len(columns) == len(vectors) else vectors[columns]
    if len(forced_vectors):
        basis = forced_vectors[:0]
        for vector in forced_vectors:
            basis = np.vstack([basis, _orthonormalise(vector, basis)])
        vectors, response = vectors - vectors @ basis.T @ basis, response - basis @ response @ basis
    enumeration = _Enumeration(vectors, required, max_size, n_best)
    squared_norms, products = np.vecdot(vectors, vectors), vectors @ response
    empty = _Subsets(np.zeros((1, 0), int), vectors[None, :0], response[None], squared_norms[None], products[None])
    with track_progress("Exact search, models", subset_count) as report:
        enumeration.visit_supersets(empty, report)
    subsets = [subset for _, (_, best) in sorted(enumeration.best.items()) for subset in best]
    models = np.tile(space.forced_in, (len(subsets) + 1, 1))
    for model, subset in zip(models[1:], subsets, strict=True):
        model[column_to_term[columns[subset]]] = True
    return models
