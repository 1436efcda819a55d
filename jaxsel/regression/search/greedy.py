"""Forward, backward and stepwise search (Efroymson, 1960), as in R's `step`.

Each iteration scores the model that results from adding or dropping each term, and applies the best move if it lowers
the criterion. A move is a sweep of the correlation matrix, so its cost is independent of the number of rows.
"""

from typing import Literal, NamedTuple, get_args

import equinox as eqx
from jaxtyping import Bool, Float, Int

from jaxsel._core.errors import InputError, validate_choice
from jaxsel._runtime.arrays import Array, xp
from jaxsel._runtime.control_flow import any_in_batch, cond, while_loop
from jaxsel._runtime.kernels import kernel
from jaxsel._runtime.modules import Module
from jaxsel.regression.criteria import Criterion, Scalar
from jaxsel.regression.linear.sweep import Correlations, SweepState
from jaxsel.regression.search.moves import Moves, compute_term_moves
from jaxsel.regression.space import ModelSpace

Direction = Literal["forward", "backward", "stepwise"]
DIRECTIONS = get_args(Direction)


class Walk(NamedTuple):
    """The state of a greedy search.

    Attributes:
        terms: A mask of the terms in the current model.
        swept: The fit of the current model. Its `columns` mask excludes aliased columns.
        score: The score of the current model.
        moved: False once no move improves the score.
    """

    terms: Bool[Array, " terms"]
    swept: SweepState
    score: Scalar
    moved: Bool[Array, ""]


class GreedySearch(Module):
    """Apply the best single-term move until none improves the criterion. The lowest term index wins a tie.

    Args:
        space: The models to search.
        direction: "forward", "backward" or "stepwise".
        from_full: Whether a stepwise search starts from the full model. A backward search always does.
    """

    space: ModelSpace
    direction: str = eqx.field(static=True, default="forward")
    from_full: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        if validate_choice("direction", self.direction, DIRECTIONS) == "forward" and self.from_full:
            raise InputError('A forward search cannot start from the full model. Use direction="stepwise".')

    @property
    def starts_full(self) -> bool:
        """Whether the initial model includes every allowed term."""
        return self.direction == "backward" or self.from_full

    def start(self, table: Correlations, full: bool | None = None) -> Walk:
        """Fit the initial model, skipping aliased columns.

        Args:
            table: The correlations of the data.
            full: Whether to include every allowed term. Defaults to `starts_full`.

        Returns:
            The initial state, not yet scored.
        """
        space = self.space
        swept = table.fitted(space.forced_in[space.column_terms])
        terms = xp.asarray(space.forced_in)
        if self.starts_full if full is None else full:
            swept = swept.toggle_columns(space.free[space.column_terms], table.tolerance)
            terms = terms | space.terms_with(swept.columns)
        return Walk(terms, swept, xp.zeros((), table.matrix.dtype), xp.array(True))

    def allowed(
        self, terms: Bool[Array, " terms"], size: Array, sizes: Int[Array, " terms"], room: Array | float
    ) -> Array:
        """Test which moves the direction and the model space permit.

        Args:
            terms: The term mask of the current model.
            size: The number of fitted columns of the current model.
            sizes: The number of fitted columns after each term's move.
            room: The maximum number of columns that the row count permits.

        Returns:
            A mask of the terms that may be added or dropped.
        """
        space = self.space
        can_add = ~terms & (sizes > size) & (sizes <= xp.minimum(space.max_size, room)) & (self.direction != "backward")
        can_drop = terms & (self.direction != "forward")
        if space.has_hierarchy:
            can_add &= ~(space.needs & ~terms).any(1)
            can_drop &= ~(space.needs & terms[:, None]).any(0)
        return (can_add | can_drop) & space.free

    def _can_unalias_columns(self, walk: Walk) -> bool:
        """Return whether dropping a term could make an aliased column of another term estimable."""
        return self.direction != "forward" and len(walk.terms) < len(walk.swept.columns)

    def _compute_moves(self, walk: Walk, table: Correlations, with_slopes: bool) -> Moves:
        """Compute each term's move. A drop that makes an aliased column estimable is evaluated by sweeping."""
        space, (matrix, is_included) = self.space, walk.swept
        moves = compute_term_moves(
            walk.swept, walk.terms, space, table.tolerance, with_slopes, self.direction != "forward"
        )
        if not self._can_unalias_columns(walk):
            return moves

        def evaluate_next_drop(carry: tuple[Moves, Array]) -> tuple[Moves, Array]:
            moves, pending = carry
            term = pending.argmax()
            swept = self.moved(walk, term, pending.any(), table).swept
            exact_move = Moves(swept.matrix[-1, -1], swept.columns.sum(), swept.slopes)
            pairs = zip(exact_move, moves, strict=True)
            exact_move = Moves(*(xp.where(pending.any(), new, old[term % len(old)]) for new, old in pairs))
            return moves.replace_terms(term, exact_move, with_slopes), pending & (xp.arange(len(pending)) != term)

        is_aliased = walk.terms[space.column_terms] & ~is_included
        is_aliasing = is_included & (is_aliased[:, None] & (matrix[:-1, :-1] ** 2 > table.tolerance)).any(0)
        return while_loop(
            lambda carry: any_in_batch(carry[1].any()), evaluate_next_drop, (moves, space.terms_with(is_aliasing))
        )[0]

    def move_scores(
        self, walk: Walk, table: Correlations, criterion: Criterion, full_variance: Scalar
    ) -> Float[Array, " terms"]:
        """Score the model that results from each term's move.

        Args:
            walk: The current state.
            table: The correlations of the data.
            criterion: The criterion that scores a model.
            full_variance: The residual variance of the full model.

        Returns:
            The score of each move; infinite if the move is not allowed.
        """

        def compute_scores(with_slopes: bool) -> Array:
            moves = self._compute_moves(walk, table, with_slopes)
            move_scores = criterion.scores(table.fit(*moves, full_variance)).astype(table.matrix.dtype)
            size = walk.swept.columns.sum()
            if self._can_unalias_columns(walk):
                # Drop a redundant term, even though that leaves the score unchanged.
                move_scores = xp.where(moves.size == size, xp.nextafter(walk.score, -xp.inf), move_scores)
            # Reserve one residual degree of freedom, because a saturated fit minimises every criterion.
            allowed = self.allowed(walk.terms, size, moves.size, table.rows - table.intercept - 1)
            return xp.where(allowed & ~xp.isnan(move_scores), move_scores, xp.inf)

        return cond(criterion.reads_slopes(), lambda: compute_scores(True), lambda: compute_scores(False))

    def scored(self, walk: Walk, table: Correlations, criterion: Criterion, full_variance: Scalar) -> Walk:
        """Recompute the score of the current model.

        Args:
            walk: The current state.
            table: The correlations of the data.
            criterion: The criterion that scores a model.
            full_variance: The residual variance of the full model.

        Returns:
            The state with the new score and `moved` set to True.
        """
        swept = walk.swept
        score = criterion.scores(table.fit(swept.matrix[-1, -1], swept.columns.sum(), swept.slopes, full_variance))
        return walk._replace(score=score.astype(walk.score.dtype), moved=xp.array(True))

    def moved(self, walk: Walk, term: Int[Array, ""], active: Array, table: Correlations) -> Walk:
        """Add or drop one term.

        Args:
            walk: The current state.
            term: The index of the term.
            active: If False, the model is unchanged.
            table: The correlations of the data.

        Returns:
            The state after the move. Its score is not updated.
        """
        is_toggled = (xp.arange(len(walk.terms)) == term) & active
        terms = walk.terms ^ is_toggled
        swept = walk.swept
        if len(terms) == len(swept.columns):
            swept = swept.toggle_column(term, active & (swept.columns[term] == walk.terms[term]), table.tolerance)
        else:
            column_to_term = self.space.column_terms
            swept = swept.toggle_columns(active & (swept.columns != terms[column_to_term]), table.tolerance)
        return Walk(terms, swept, walk.score, active)

    def step(self, walk: Walk, table: Correlations, criterion: Criterion, full_variance: Scalar) -> Walk:
        """Apply the best move if it improves the score, or if the model exceeds `max_size`.

        Args:
            walk: The current state.
            table: The correlations of the data.
            criterion: The criterion that scores a model.
            full_variance: The residual variance of the full model.

        Returns:
            The next state. Its `moved` is True if a move was applied.
        """
        if not len(walk.terms):
            return walk._replace(moved=xp.array(False))
        scores = self.move_scores(walk, table, criterion, full_variance)
        term = scores.argmin()
        score_limit = xp.where(walk.swept.columns.sum() > self.space.max_size, xp.inf, walk.score)
        improves = walk.moved & (scores[term] < score_limit)
        return self.moved(walk, term, improves, table)._replace(score=xp.where(improves, scores[term], walk.score))

    def ran_out_of_rows(self, walk: Walk, table: Correlations) -> Bool[Array, ""]:
        """Test whether the row count, rather than the criterion, stopped the search.

        Args:
            walk: The final state.
            table: The correlations of the data.

        Returns:
            True if the model uses over half of the available degrees of freedom, and every remaining term has too many
            columns to add. Such a model nearly interpolates the data.
        """
        size = walk.swept.columns.sum()
        max_size = table.rows - table.intercept - 1
        sizes = compute_term_moves(walk.swept, walk.terms, self.space, table.tolerance, with_slopes=False).size
        could_add = self.allowed(walk.terms, size, sizes, xp.inf) & ~walk.terms
        return could_add.any() & ~(could_add & (sizes <= max_size)).any() & (2 * size > max_size)

    def __call__(self, table: Correlations, criterion: Criterion, start: Walk | None = None) -> Walk:
        """Run the search to completion. It can be batched with `vmap`.

        Args:
            table: The correlations of the data.
            criterion: The criterion that scores a model.
            start: A state to resume from, instead of the initial model.

        Returns:
            The final state.
        """
        return _run_search(self, table, criterion, start)


@kernel()
def _run_search(search: GreedySearch, table: Correlations, criterion: Criterion, start: Walk | None) -> Walk:
    # A user-defined criterion may read `full_variance` without setting `needs_full_model`.
    fits_full_model = criterion.needs_full_model or not criterion.broadcasts
    full_variance = table.residual_variance(table.fitted(True)) if fits_full_model else xp.nan * table.total_squares
    walk = search.scored(search.start(table) if start is None else start, table, criterion, full_variance)
    return while_loop(
        lambda walk: any_in_batch(walk.moved), lambda walk: search.step(walk, table, criterion, full_variance), walk
    )
