"""A compact representation of the models in a `ModelSpace`, as branches of the subset lattice.

A branch fixes the outer terms, and has a leaf for each subset of the inner terms, so 2^24 models need 2^16 rows.
"""

from dataclasses import replace
from typing import Self

import equinox as eqx
import numpy as np

from jaxsel.regression.enumeration.lattice import INNER_TERM_COUNT, subset_masks
from jaxsel.regression.space import ModelSpace

MAX_MODEL_COUNT = 2**24
MAX_BRANCH_COUNT = 2**20


def _enumerate_branches(
    space: ModelSpace, order: np.ndarray, max_count: int, max_inner_terms: int
) -> tuple[np.ndarray, int] | None:
    """Enumerate the subsets of a prefix of `order`, choosing the prefix with the lowest estimated cost.

    Returns:
        The branches x terms mask and the number of remaining inner terms, or None if there are too many models.
    """
    columns = space.widths.sum()
    models = space.forced_in[None].copy()
    sizes = models @ space.widths
    best: tuple[float, np.ndarray, int] | None = None
    for fixed_count in range(len(order) + 1):
        inner = len(order) - fixed_count
        # These are the approximate costs of a branch and of a leaf. If few subsets are valid models, fewer inner terms
        # are cheaper.
        cost = len(models) * (columns**2 / 100 + 2**inner) if inner <= max_inner_terms else np.inf
        if (
            cost < np.inf
            and len(models) << inner <= min(16 * max_count, 2 * MAX_MODEL_COUNT)
            and (best is None or cost < best[0])
        ):
            best = cost, models, inner
        if not inner:
            break
        term = order[fixed_count]
        can_add = models[:, space.needs[term]].all(1) & (sizes + space.term_widths[term] <= space.max_size)
        if len(models) + can_add.sum() > min(max_count, MAX_BRANCH_COUNT) or (best and can_add.all() and inner == 1):
            break
        with_term = models[can_add]
        with_term[:, term] = True
        models = np.concatenate([with_term, models])
        sizes = np.concatenate([sizes[can_add] + space.term_widths[term], sizes])
    return None if best is None else best[1:]


class Layout(eqx.Module):
    """Models as the leaves of branches. A candidate index is a flat index into `sizes`."""

    space: ModelSpace
    branches: np.ndarray
    inner: np.ndarray
    sizes: np.ndarray
    """The column count of each model, as branches x leaves. It is -1 for a subset that `space` does not allow."""
    max_dropped_columns: int
    """An upper bound on the number of columns that a branch drops."""

    @classmethod
    def from_models(cls, space: ModelSpace, models: np.ndarray) -> Self:
        """Create a single-leaf branch for each row of the models x terms mask `models`."""
        sizes, columns = models @ space.widths, int(space.widths.sum())
        # Rounding up lets other model lists on the same columns reuse a compiled program.
        max_dropped_columns = columns - int(sizes.min()) // (step := max(8, columns // 4)) * step
        return cls(space, models, np.zeros(0, int), sizes[:, None].astype(np.int16), max_dropped_columns)

    @classmethod
    def from_space(
        cls,
        space: ModelSpace,
        max_count: int = MAX_MODEL_COUNT,
        importance: np.ndarray | None = None,
        max_inner_terms: int = INNER_TERM_COUNT,
    ) -> Self | None:
        """Enumerate the models of `space`, or return None if there are more than `max_count`.

        The terms of lowest `importance` become the inner terms, which tightens the lower bound of each branch.
        """
        free = np.flatnonzero(space.free)
        if (
            not space.has_hierarchy
            and space.max_size == space.widths[~space.forced_out].sum()
            and 2 ** len(free) > max_count
        ):
            return None
        order = free[np.lexsort((free if importance is None else -importance[free], space.needs.sum(1)[free]))]
        result = _enumerate_branches(space, order, max_count, max_inner_terms)
        if result is None:
            return None
        branches, inner = result[0], order[len(order) - result[1] :]
        if len(branches) > 1:
            # Consecutive branches share a group's lower bound, so they should have the same important terms.
            branches = branches[np.lexsort(~branches[:, order[::-1]].T)]
        width_order = np.argsort(space.widths[inner], kind="stable")
        inner = inner[width_order]
        leaves = np.zeros((2 ** len(inner), len(space.widths)), bool)
        leaves[:, inner] = subset_masks(len(inner))
        sizes = (branches @ space.widths).astype(np.int16)[:, None] + (leaves @ space.widths).astype(np.int16)
        is_allowed = sizes <= space.max_size
        for prerequisite in np.flatnonzero(space.needs[inner].any(0)):
            is_allowed &= branches[:, prerequisite, None] | (
                leaves[:, prerequisite] | ~leaves[:, space.needs[:, prerequisite]].any(1)
            )
        max_dropped_columns = int(space.widths[~space.forced_in].sum() - space.widths[inner].sum())
        layout = cls(space, branches, inner, np.where(is_allowed, sizes, np.int16(-1)), max_dropped_columns)
        return layout if is_allowed.sum() <= max_count else None

    @property
    def model_count(self) -> int:
        return int((self.sizes >= 0).sum())

    def select_candidates(self, candidate_indices: np.ndarray) -> "Layout":
        """Return a layout of the models at `candidate_indices`."""
        max_dropped_columns = self.max_dropped_columns + int(self.space.widths[self.inner].sum())
        return replace(
            self.from_models(self.space, self.build_term_masks(candidate_indices)),
            max_dropped_columns=max_dropped_columns,
        )

    def build_term_masks(self, candidate_indices: np.ndarray | None = None) -> np.ndarray:
        """Return the models x terms mask of `candidate_indices`, by default of all models."""
        candidate_indices = np.flatnonzero(self.sizes >= 0) if candidate_indices is None else candidate_indices
        branch, leaf = np.divmod(candidate_indices, self.sizes.shape[1])
        models = self.branches[branch]
        models[:, self.inner] = subset_masks(len(self.inner))[leaf]
        return models
