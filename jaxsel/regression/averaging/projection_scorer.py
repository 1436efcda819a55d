"""Scores the neighbours of a least-squares model without a columns x columns matrix.

The score of every single-term move depends only on the diagonal blocks and the last row of the swept matrix
(linear/sweep.py). A sweep updates them from the pivot's row, which is the product of the design matrix with one vector:
the residual of an entering column, or the row of the model's pseudo-inverse for a leaving one. Under `vmap`, the
products of all chains are one matrix multiplication.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel._core.errors import InputError
from jaxsel._runtime.array_ops import prevent_fusion
from jaxsel._runtime.array_ops.matrix_vector import combine_rows, multiply_batched_matrix, multiply_shared_matrix
from jaxsel._runtime.arrays import Array, dot, set_at_index, use_numpy, xp
from jaxsel._runtime.control_flow import any_in_batch, while_loop
from jaxsel.regression.averaging.model_weights import WeightFunction
from jaxsel.regression.averaging.transitions import Model, NeighbourScorer
from jaxsel.regression.linear.factor import Factor
from jaxsel.regression.linear.sweep import get_aliasing_tolerance
from jaxsel.regression.search.moves import group_terms_by_width, solve_blocks
from jaxsel.regression.space import ModelSpace

MAX_MODEL_COLUMNS = 1024
"""The limit on the columns of a model that a chain visits."""

_MIN_CAPACITY = 16
_MAX_COLUMNS_AT_MIN_CAPACITY = 4096
"""With more columns, twice the slots add little to a step, and often save a repeated round and a compilation."""


class _TermGroup(NamedTuple):
    """Multi-column terms of similar widths, and their column indices, padded where `is_column` is false."""

    terms: Int[Array, " terms"]
    columns: Int[Array, "terms width"]
    is_column: Bool[Array, "terms width"]


class _Projection(NamedTuple):
    """The state of one chain.

    Attributes:
        slots: The model's columns, padded with the column count.
        pseudo_inverse: The row of the pseudo-inverse for each slot; 0 for padding.
        diagonal: The diagonal of the swept matrix.
        blocks: Its diagonal blocks, for each `_TermGroup`.
        cross: Its row for the response.
        residual: `1 - R^2`.
    """

    slots: Int[Array, " capacity"]
    pseudo_inverse: Float[Array, "capacity rows"]
    diagonal: Float[Array, " columns"]
    blocks: tuple[Array, ...]
    cross: Float[Array, " columns"]
    residual: Float[Array, ""]


class ProjectionScorer(NeighbourScorer):
    """A scorer whose state and step are linear in the number of columns. Build it with `from_columns`.

    Attributes:
        columns: The standardised columns, or any matrix with the same inner products, as columns x rows.
        response: The standardised response, in the same coordinates.
        null_state: The state of the model without columns, with no slots.
        groups: The multi-column terms.
        widths: The number of columns of each term.
        starts: The first column of each term.
        factor: The row count and the response's scale, for `weight_function`.
        weight_function: The weight of a model, for sizes up to `capacity` plus one term.
        capacity: The number of slots.
    """

    columns: Float[Array, "columns rows"]
    response: Float[Array, " rows"]
    null_state: _Projection
    groups: tuple[_TermGroup, ...]
    widths: Int[Array, " terms"]
    starts: Int[Array, " terms"]
    factor: Factor
    weight_function: WeightFunction
    capacity: int = eqx.field(static=True)

    @classmethod
    def from_columns(
        cls, table: np.ndarray, factor: Factor, space: ModelSpace, weight_function: WeightFunction
    ) -> "ProjectionScorer":
        """Build a scorer from `table`, whose rows are the standardised columns and then the response."""
        columns, response = table[:-1], table[-1]
        widths, starts = space.widths.astype(np.int32), space.starts.astype(np.int32)
        groups = []
        for terms in group_terms_by_width(space.term_widths):
            offsets = np.arange(widths[terms].max(), dtype=np.int32)
            indices = starts[terms, None] + np.minimum(offsets, widths[terms, None] - 1)
            groups.append(_TermGroup(terms, indices, offsets < widths[terms, None]))
        null_state = _Projection(
            np.zeros(0, np.int32),
            np.zeros((0, len(response))),
            np.vecdot(columns, columns),
            tuple(columns[group.columns] @ columns[group.columns].mT for group in groups),
            columns @ response,
            np.asarray(response @ response),
        )
        scorer = cls(columns, response, null_state, tuple(groups), widths, starts, factor, weight_function, 0)
        spare_count = _MIN_CAPACITY + 1 if len(columns) > _MAX_COLUMNS_AT_MIN_CAPACITY else 1
        return scorer._reserve_slots(min(int(widths[space.forced_in].sum()) + spare_count, int(space.max_size)))

    @property
    def _tolerance(self) -> float:
        return get_aliasing_tolerance(self.columns)

    @use_numpy()
    def _reserve_slots(self, slot_count: int) -> Self:
        if slot_count > MAX_MODEL_COLUMNS:
            raise InputError(
                f"A sampled model can have at most {MAX_MODEL_COLUMNS:,} columns, and the chains reached that size. "
                "Lower max_size, or use a model_prior that expects fewer terms."
            )
        capacity = max(_MIN_CAPACITY, 1 << (slot_count - 1).bit_length())
        largest_size = min(capacity + int(self.widths.max()), len(self.columns))
        min_residual = np.asarray(self._tolerance / 100)
        weight_function = self.weight_function.for_many_models(self.factor, min_residual, largest_size)
        return replace(self, weight_function=weight_function, capacity=capacity)

    def get_capacity(self, space: ModelSpace) -> int:
        return self.capacity

    def increase_capacity(self) -> Self:
        return self._reserve_slots(self.capacity + 1)

    def estimate_step_cost(self, space: ModelSpace) -> int:
        column_count, row_count = self.columns.shape
        return column_count * (row_count + 300) // 16 + 4 * self.capacity * row_count

    def _toggle_column(self, state: _Projection, column: Array, is_active: Array) -> _Projection:
        """If `is_active`, sweep `column` into or out of the model."""
        slots, pseudo_inverse = state.slots, state.pseudo_inverse
        column_count = len(self.columns)
        is_used = slots < column_count
        is_entering = ~(slots == column).any()
        slot = xp.where(is_entering, is_used.argmin(), (slots == column).argmax())
        source = xp.where(is_entering, self.columns[column], pseudo_inverse[slot])
        model_columns = self.columns[xp.minimum(slots, column_count - 1)]
        loadings = multiply_batched_matrix(pseudo_inverse, source)
        vector = prevent_fusion(source - combine_rows(loadings * is_entering, model_columns))
        # Projecting twice restores the orthogonality that cancellation removes from a near-duplicate's residual.
        corrections = multiply_batched_matrix(pseudo_inverse, vector) * is_entering
        loadings += corrections
        vector = prevent_fusion(vector - combine_rows(corrections, model_columns))
        squared_norm = xp.maximum(dot(vector, vector), self._tolerance / 100)
        sign = xp.where(is_entering, 1, -1).astype(vector.dtype)
        reciprocal = xp.where(is_active, sign / squared_norm, 0)

        is_slot = (np.arange(self.capacity) == slot) & is_active
        row = multiply_shared_matrix(self.columns, vector)
        row = set_at_index(row, slots, sign * loadings, where=is_used, in_place=True)
        # With this entry, the rank-one update also fills in the cleared pivot row and column.
        is_pivot = (np.arange(column_count, dtype=np.int32) == column) & is_active
        row = xp.where(is_pivot, -sign, row)
        response_entry = dot(vector, self.response)

        def update_blocks(blocks: Array, group: _TermGroup) -> Array:
            entries, is_cleared = row[group.columns], is_pivot[group.columns]
            cleared = xp.where(is_cleared[:, None] | is_cleared[..., None], 0, blocks)
            return cleared - reciprocal * entries[:, None] * entries[..., None]

        # Greville's update. The row of a leaving column becomes 0.
        multipliers = xp.where(is_slot, xp.where(is_entering, -1, 0), loadings) * abs(reciprocal)
        return _Projection(
            xp.where(is_slot, xp.where(is_entering, column, column_count), slots).astype(np.int32),
            xp.where(is_slot[:, None], 0, pseudo_inverse) - multipliers[:, None] * vector,
            xp.where(is_pivot, 0, state.diagonal) - reciprocal * row * row,
            tuple(map(update_blocks, state.blocks, self.groups)),
            xp.where(is_pivot, 0, state.cross) - reciprocal * response_entry * row,
            state.residual - reciprocal * response_entry**2,
        )

    def _toggle_columns(self, state: _Projection, first: Array, count: Array, columns: Array | None) -> _Projection:
        """Toggle the `count` columns from index `first`, of `columns` or by default of the design."""

        def toggle_next(carry: tuple[_Projection, Array]) -> tuple[_Projection, Array]:
            state, offset = carry
            index = first + xp.clip(offset, 0, xp.maximum(count - 1, 0))
            return self._toggle_column(state, index if columns is None else columns[index], offset < count), offset + 1

        return while_loop(lambda carry: any_in_batch(carry[1] < count), toggle_next, (state, np.int32(0)))[0]

    def initialise_state(self, model: Model) -> _Projection:
        column_count, row_count = self.columns.shape
        if self.groups:
            is_start = set_at_index(xp.zeros(column_count, np.int32), self.starts, 1)
            model = model[is_start.cumsum() - 1]
        ranks = model.cumsum(dtype=np.int32)
        columns = xp.minimum(xp.searchsorted(ranks, np.arange(1, self.capacity + 1, dtype=np.int32)), column_count - 1)
        empty = self.null_state._replace(
            slots=xp.full(self.capacity, column_count, np.int32),
            pseudo_inverse=xp.zeros((self.capacity, row_count), self.columns.dtype),
        )
        return self._toggle_columns(empty, np.int32(0), ranks[-1], columns.astype(np.int32))

    def flip_term(
        self, state: _Projection, model: Model, term: Int[Array, ""], is_moving: Bool[Array, ""]
    ) -> _Projection:
        if not self.groups:
            return self._toggle_column(state, term, is_moving)
        return self._toggle_columns(state, self.starts[term], self.widths[term] * is_moving, None)

    def compute_log_weights(self, state: _Projection, model: Model) -> tuple[Float[Array, ""], Float[Array, " terms"]]:
        diagonal, cross = state.diagonal, state.cross
        if self.groups:
            diagonal, cross = diagonal[self.starts], cross[self.starts]
        gains = cross * cross / diagonal
        has_full_rank = model | (diagonal > self._tolerance)
        for (terms, columns, is_column), blocks in zip(self.groups, state.blocks, strict=True):
            # A swept block is a negated inverse, so flipping its sign makes it positive definite.
            signs = xp.where(model[terms], -1, 1).astype(blocks.dtype)[:, None]
            min_pivots = xp.where(model[terms], 0, self._tolerance).astype(blocks.dtype)
            block_cross = state.cross[columns]
            steps, is_solved = solve_blocks(signs[..., None] * blocks, signs * block_cross, is_column, min_pivots)
            gains = set_at_index(gains, terms, dot(steps, block_cross))
            has_full_rank = set_at_index(has_full_rank, terms, (is_solved == is_column).all(1))

        size = (state.slots < len(self.columns)).sum(dtype=np.int32)
        sizes = size + xp.where(model, -self.widths, self.widths)
        min_residual = self._tolerance / 100
        residuals = xp.maximum(state.residual - xp.where(has_full_rank, gains, 0), min_residual)
        log_weights = self.weight_function.compute_log_weights(self.factor, sizes, residuals)
        log_weight = self.weight_function(self.factor, size, xp.maximum(state.residual, min_residual)).log_weight
        return log_weight, xp.where(has_full_rank, log_weights, -np.inf)
