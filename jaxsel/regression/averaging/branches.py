"""The partition of a model space into branches, and the prior probability of each branch."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel._runtime.arrays import Array, matmul, use_numpy, xp
from jaxsel._runtime.control_flow import map_sequentially
from jaxsel._runtime.devices import ByDevice
from jaxsel._runtime.padding import round_up_to_power_of_two, split_into_chunks
from jaxsel.regression.averaging.branch_sums import WeightedLattice
from jaxsel.regression.enumeration.layout import MAX_BRANCH_COUNT, Layout
from jaxsel.regression.linear.factor import Factor
from jaxsel.regression.space import ModelSpace

_INNER_TERM_COUNT = 12
_LARGE_SPACE_TERMS = 24
_EXTRA_INNER_TERMS = ByDevice(0, 2)
"""Added above `_LARGE_SPACE_TERMS` free terms, where the host's time per branch would exceed an accelerator's."""
_MAX_INNER_COLUMNS = 24
_MAX_VARIANCE_INFLATION = 1e9
"""Sweeps lose about log10(VIF) digits, so a term with a larger variance inflation factor is an outer term."""
_BATCH_ELEMENT_COUNT = ByDevice(2**19, 2**28)
"""The approximate number of array elements in one batch of branches."""


def _select_inner_terms(space: ModelSpace, factor: Factor | None) -> np.ndarray:
    """Select the least important terms, which concentrates the posterior in few branches.

    Wide terms are ordered first, where the tree has few nodes.
    """
    can_be_inner = space.free & ~space.needs[~space.forced_out].any(0)
    importance: np.ndarray = np.zeros(len(space.widths))
    if factor is not None:
        inflation = (factor.root**2).sum(1)
        can_be_inner &= ~space.terms_with(inflation > _MAX_VARIANCE_INFLATION)
        # The sum of each term's squared t statistics in the full model, up to a constant.
        importance = np.bincount(space.column_terms, factor.slopes**2 / inflation, len(space.widths))
    order = np.lexsort((importance, space.widths))
    inner_count = _INNER_TERM_COUNT + _EXTRA_INNER_TERMS.compiled_value * int(space.free.sum() > _LARGE_SPACE_TERMS)
    inner = order[can_be_inner[order]][:inner_count]
    return inner[np.cumsum(space.widths[inner]) <= _MAX_INNER_COLUMNS][::-1]


class Branches(NamedTuple):
    """Branches of the subset lattice that together contain every model of a space.

    Attributes:
        outer_masks: A mask of the outer terms included in each branch.
        inner: The terms whose subsets each branch enumerates.
        element_count: The approximate number of array elements needed to sum over one branch.
        seconds: The approximate single-core time per branch, excluding compilation.
    """

    outer_masks: Bool[np.ndarray, "branches terms"]
    inner: Int[np.ndarray, " inner"]
    element_count: int
    seconds: float

    @classmethod
    def from_space(
        cls, space: ModelSpace, factor: Factor | None = None, max_count: int = MAX_BRANCH_COUNT
    ) -> "Branches | None":
        """Return None above `max_count` branches. A full-rank `factor` guides the choice of inner terms."""
        inner = _select_inner_terms(space, factor)
        excluded = space.forced_out | np.isin(np.arange(len(space.widths)), inner)
        max_size = np.minimum(space.max_size, space.widths[~excluded].sum())
        outer = replace(space, forced_out=excluded, max_size=max_size)
        if outer.has_over(max_count) or (layout := Layout.from_space(outer, max_count)) is None:
            return None
        column_count = int(space.widths.sum())
        undecided = np.cumsum(space.widths[inner][::-1])[::-1]
        sweep_cost = int(2 ** np.arange(len(inner)) @ (space.widths[inner] * (undecided + 2) ** 2))
        droppable_count = int(space.widths[~space.forced_in].sum() - space.widths[inner].sum())
        return cls(
            layout.build_term_masks(),
            inner,
            sweep_cost + 2 * column_count**2 + 1,
            2e-9 * (sweep_cost + (droppable_count + 2) * column_count**2),
        )

    @property
    def subset_count(self) -> int:
        return len(self.outer_masks) << len(self.inner)

    @property
    @use_numpy(False)
    def _batch_size(self) -> int:
        return min(
            round_up_to_power_of_two(len(self.outer_masks)),
            round_up_to_power_of_two(_BATCH_ELEMENT_COUNT.element_limit // self.element_count + 1) // 2 or 1,
        )

    @property
    def batch_count(self) -> int:
        """The number of batches needed for all branches."""
        return -(-len(self.outer_masks) // self._batch_size)

    def split_into_batches(self, branches: np.ndarray, uses_numpy: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Split branch indices into padded batches. Also return a mask that is False for padding.

        Unless `uses_numpy`, the batch size is fixed, so that all calls share one compiled program.
        """
        batch_size = self._batch_size
        if uses_numpy:
            batch_size = min(len(branches), _BATCH_ELEMENT_COUNT.cpu // self.element_count or 1)
        return split_into_chunks(branches, batch_size), split_into_chunks(
            np.ones(len(branches), bool), batch_size, False
        )

    def group_by_prior(self, space: ModelSpace) -> tuple[np.ndarray, np.ndarray]:
        """Return one representative branch per group, in batches, and the group index of each branch.

        The branches of a group have the same number of terms and allow the same subsets of the inner terms.
        """
        max_added_columns = np.minimum(
            space.max_size - np.einsum("bt,t->b", self.outer_masks, space.widths), _MAX_INNER_COLUMNS
        )
        keys = self.outer_masks.sum(1) * (_MAX_INNER_COLUMNS + 1) + max_added_columns
        for prerequisites in space.needs[self.inner]:
            keys = 2 * keys + self.outer_masks[:, prerequisites].all(1) if prerequisites.any() else keys
        _, first_indices, group_indices = np.unique(keys, return_index=True, return_inverse=True)
        return self.outer_masks[self.split_into_batches(first_indices, uses_numpy=True)[0]], group_indices


def compute_branch_priors(
    lattice: WeightedLattice,
    outer_masks: Bool[Array, "branches terms"],
    representatives: Array,
    group_indices: Int[Array, " branches"],
) -> tuple[Float[Array, " branches"], Int[Array, " branches"]]:
    """Return each branch's log prior probability and model count, given the result of `Branches.group_by_prior`."""
    by_term = xp.asarray(lattice.prior.by_term, lattice.root.dtype)

    def sum_priors(representatives: Array) -> tuple[Array, Array]:
        log_prior = lattice.compute_log_prior(representatives)
        max_log_weight = log_prior.max(1)
        log_total = max_log_weight + xp.log(xp.exp(log_prior - max_log_weight[:, None]).sum(1))
        return log_total - matmul(representatives.astype(by_term.dtype), by_term), (log_prior > -np.inf).sum(1)

    log_totals, counts = (part.ravel()[group_indices] for part in map_sequentially(sum_priors, representatives))
    return log_totals + xp.einsum("bt,t->b", outer_masks, by_term), counts
