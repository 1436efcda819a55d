"""The model space: the subsets of a regression's terms that are valid models."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Int
from scipy.sparse import csr_array

from jaxsel._runtime.arrays import Array
from jaxsel._runtime.modules import Module


@lru_cache(16)  # For 20,000 terms, the conversion takes five times as long as a lookup.
def _build_width_array(term_widths: tuple[int, ...]) -> np.ndarray:
    return np.array(term_widths, int)


class ModelSpace(Module):
    """The set of candidate models. Build it with `ModelSpace.of`.

    Each term is a block of consecutive columns that are added or dropped together.

    Attributes:
        term_widths: The number of columns of each term.
        has_hierarchy: Whether any entry of `needs` is True.
        needs: True at `[i, j]` if a model that includes term i must include term j. Transitive, and False on the
            diagonal. It is a SciPy sparse array for more than 2,000 terms.
        forced_in: A mask of the terms included in every model.
        forced_out: A mask of the terms excluded from every model.
        max_size: The maximum number of columns in a model, excluding the intercept.
    """

    term_widths: tuple[int, ...] = eqx.field(static=True)
    has_hierarchy: bool = eqx.field(static=True)
    needs: Any
    forced_in: Bool[Array, " terms"]
    forced_out: Bool[Array, " terms"]
    max_size: Int[Array, ""]

    @classmethod
    def of(
        cls,
        widths: int | Sequence[int] | np.ndarray,
        *,
        needs: np.ndarray | csr_array | None = None,
        force_in: Sequence[int] | np.ndarray = (),
        force_out: Sequence[int] | np.ndarray = (),
        max_size: int | None = None,
    ) -> "ModelSpace":
        """Build a model space.

        Args:
            widths: The number of columns of each term, or the number of single-column terms.
            needs: A terms x terms mask, True at `[i, j]` if a model that includes term i must include term j.
            force_in: The indices of the terms included in every model. Their prerequisites are also included.
            force_out: The indices of the terms excluded from every model. Terms that require them are also excluded.
            max_size: The maximum number of columns in a model, excluding the intercept.

        Returns:
            The model space.
        """
        sizes = np.ones(widths, int) if isinstance(widths, int) else np.asarray(widths, int)
        needs = np.zeros((len(sizes),) * 2, bool) if needs is None else needs
        has_hierarchy = bool(needs.count_nonzero() if isinstance(needs, csr_array) else needs.any())
        forced_in, forced_out = (
            np.isin(np.arange(len(sizes)), terms) if np.size(terms) else np.zeros(len(sizes), bool)
            for terms in (force_in, force_out)
        )
        if has_hierarchy:
            forced_in |= forced_in @ needs
            forced_out |= needs @ forced_out
        allowed_column_count = int(sizes[~forced_out].sum())
        size_limit = np.array(allowed_column_count if max_size is None else min(max_size, allowed_column_count))
        return cls(tuple(sizes.tolist()), has_hierarchy, needs, forced_in, forced_out, size_limit)

    @property
    def widths(self) -> np.ndarray:
        """The number of columns of each term."""
        return _build_width_array(self.term_widths).copy()

    @property
    def starts(self) -> np.ndarray:
        """The index of the first column of each term."""
        return np.cumsum(self.widths) - self.widths

    @property
    def column_terms(self) -> np.ndarray:
        """The term index of each column."""
        return np.arange(len(self.term_widths)).repeat(_build_width_array(self.term_widths))

    @property
    def forced_size(self) -> int:
        """The number of columns of the terms that are forced in."""
        return int(self.widths[self.forced_in].sum())

    @property
    def full_size(self) -> int:
        """The number of columns of the terms that are not forced out."""
        return int(self.widths[~self.forced_out].sum())

    @property
    def free(self) -> Bool[Array, " terms"]:
        """A mask of the terms that are neither forced in nor forced out."""
        return ~(self.forced_in | self.forced_out)

    def has_over(self, count: int) -> bool:
        """Test a lower bound on the number of models, without enumerating them.

        Args:
            count: The threshold.

        Returns:
            True if the free terms without free prerequisites alone form more than `count` models.
        """
        max_added_columns = int(self.max_size) - self.forced_size
        count_by_size = np.append(1, np.zeros(max(max_added_columns, 0)))
        for width in self.widths[self.free & ~(self.needs @ self.free)]:
            count_by_size[width:] += count_by_size[: max(len(count_by_size) - width, 0)].copy()
            if count_by_size.sum() > count:
                return True
        return False

    def terms_with(self, columns: Array) -> Array:
        """Convert a column mask to a mask of the terms that contain any of those columns.

        Args:
            columns: A column mask, or a batch of column masks.

        Returns:
            A term mask for each column mask.
        """
        if columns.shape[-1] == len(self.term_widths):
            return columns
        cumulative_counts = columns.cumsum(-1)
        return (
            cumulative_counts[..., self.starts + self.widths - 1]
            - cumulative_counts[..., self.starts]
            + columns[..., self.starts]
            > 0
        )

    def columns_of(self, terms: np.ndarray) -> np.ndarray:
        """Return the column indices of the given terms.

        Args:
            terms: Term indices.

        Returns:
            The column indices, in the order of `terms`.
        """
        starts = self.starts
        return np.array([starts[term] + i for term in terms for i in range(self.term_widths[term])], int)

    def add_prerequisites(self, models: np.ndarray) -> np.ndarray:
        """Add to each model the terms that its terms require.

        Args:
            models: A term mask, or a batch of term masks.

        Returns:
            The completed masks.
        """
        return models | (models @ self.needs) if self.has_hierarchy else models

    def take_terms(self, terms: np.ndarray) -> "ModelSpace":
        """Restrict the space to some of its terms.

        Args:
            terms: Ascending term indices, which include their prerequisites and the terms that are forced in.

        Returns:
            The space of the models that have no other terms.
        """
        needs = self.needs[terms][:, terms] if self.has_hierarchy else None
        return ModelSpace.of(
            [self.term_widths[term] for term in terms],
            needs=needs.toarray() if isinstance(needs, csr_array) else needs,
            force_in=np.flatnonzero(self.forced_in[terms]),
            force_out=np.flatnonzero(self.forced_out[terms]),
            max_size=int(self.max_size),
        )

    def allows(self, models: Bool[Array, "models terms"]) -> Bool[Array, " models"]:
        """Test which subsets of the terms are valid models.

        Args:
            models: A term mask for each subset.

        Returns:
            True for each subset that satisfies `forced_in`, `forced_out`, `needs` and `max_size`.
        """
        required = self.forced_in
        if self.has_hierarchy:
            required = required | (models.astype(np.float32) @ self.needs.astype(np.float32) > 0)
        is_violated = (models & self.forced_out) | (~models & required)
        return ~is_violated.any(1) & (models @ self.widths <= self.max_size)
