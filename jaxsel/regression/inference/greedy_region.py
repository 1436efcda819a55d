"""Run a greedy search at many shifts of many contrasts. Shifts that reach the same model share its computation.

At a model, the change in bias from adding or dropping a term is a signed sum of squares over the term's columns. Each
square is of a linear function of the shift, so a model's moves are computed once for all shifts.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxsel._runtime.arrays import use_numpy
from jaxsel.regression.inference.scoring import RelativeScorer
from jaxsel.regression.linear.factor import find_independent_columns
from jaxsel.regression.linear.sweep import get_aliasing_tolerance
from jaxsel.regression.search.greedy import GreedySearch

_CALIBRATED_MOVE_COUNT = 4


class _Moves(NamedTuple):
    """The moves from one model, one for each term.

    Attributes:
        effects: For each response, values whose squares sum over a term's columns to the magnitude of its change.
        sizes: The size that the criterion penalises after each move.
        size: That of the model itself.
        is_allowed: Whether the search may take each move.
        is_redundant: Whether a move drops a term without reducing the rank. A search prefers that to stopping.
        is_oversized: Whether the model exceeds `max_size`, so that the search cannot stop.
        corrections: The error of each change at the observed data, divided by one plus its approximate magnitude.
    """

    effects: Float[np.ndarray, "responses columns"]
    sizes: Float[np.ndarray, " terms"]
    size: float
    is_allowed: Bool[np.ndarray, " terms"]
    is_redundant: Bool[np.ndarray, " terms"]
    is_oversized: bool
    corrections: Float[np.ndarray, " terms"]


class GreedyTest:
    """A `SelectionTest` for a greedy search under a monotone criterion.

    Args:
        scorer: The criterion.
        search: The search.
        path: The models x terms mask of the observed path.
        directions: The direction of each contrast.
        requires_path: Whether to require the same path, and not only the same final model. That is less work, and
            gives wider intervals.
    """

    def __init__(
        self,
        scorer: RelativeScorer,
        search: GreedySearch,
        path: np.ndarray,
        directions: np.ndarray,
        requires_path: bool,
    ) -> None:
        self._scorer, self._search, self._path, self._requires_path = scorer, search, path, requires_path
        self._approximation = approximation = scorer.approximation
        self._column_terms, self._starts, widths = search.space.column_terms, search.space.starts, search.space.widths
        self._blocks = {term: search.space.columns_of(term[None]) for term in np.flatnonzero(widths > 1)}
        design = approximation.factor.triangle[:-1, :-1]
        self._gram = design.T @ design
        responses = np.vstack([approximation.effects, directions])
        self._cross = design.T @ responses.T
        self._tolerance = get_aliasing_tolerance(self._gram)
        first, last = (approximation.compute_bias_gram(responses, self._get_columns(terms)) for terms in path[[0, -1]])
        self._start_gram = first - last
        self._moves: dict[bytes, _Moves] = {}
        if approximation.glm is not None:
            self._calibrate_path()

    def _get_columns(self, terms: np.ndarray) -> np.ndarray:
        return find_independent_columns(self._approximation.fitter.factor, np.flatnonzero(terms[self._column_terms]))

    def _compute_effects(self, terms: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's effects, and whether its term's move toggles it. The model has no aliased `columns`."""
        inverse = np.linalg.inv(self._gram[np.ix_(columns, columns)])
        rows = self._gram[columns]
        slopes = inverse @ rows
        cross = self._cross - slopes.T @ self._cross[columns]
        cross[columns] = inverse @ self._cross[columns]
        pivots = self._gram.diagonal() - np.vecdot(slopes, rows, axis=0)
        pivots[columns] = inverse.diagonal()
        is_toggled = pivots > self._tolerance
        effects = cross * (is_toggled / np.sqrt(pivots.clip(min=self._tolerance)))[:, None]
        for term, block in self._blocks.items():
            matrix = self._gram[np.ix_(block, block)] - rows[:, block].T @ slopes[:, block]
            if terms[term]:
                selector = np.flatnonzero(columns)[:, None] == block
                matrix = selector.T @ inverse @ selector
            values, vectors = np.linalg.eigh(matrix)
            is_toggled[block] = is_positive = values > self._tolerance
            effects[block] = (vectors * is_positive / np.sqrt(values.clip(min=self._tolerance))).T @ cross[block]
        return effects, is_toggled

    def _get_neighbours(self, terms: np.ndarray, moved_terms: np.ndarray) -> np.ndarray:
        """Return the column mask after each move in `moved_terms`."""
        models = terms ^ (np.arange(len(terms)) == moved_terms[:, None])
        return self._approximation.fitter.get_fitted_columns(self._search.space, models).reshape(-1, len(self._gram))

    def _get_moves(self, terms: np.ndarray) -> _Moves:
        if (moves := self._moves.get(terms.tobytes())) is not None:
            return moves
        approximation, space, columns = self._approximation, self._search.space, self._get_columns(terms)
        effects, is_toggled = self._compute_effects(terms, columns)
        if self._search.direction != "forward" and (terms[self._column_terms] & ~columns).any():
            # A drop may make an aliased column estimable, so it is evaluated as the reverse of an addition.
            for term in np.flatnonzero(terms & space.free):
                reduced, block = terms & (np.arange(len(terms)) != term), self._column_terms == term
                reverse_effects, is_added = self._compute_effects(reduced, self._get_columns(reduced))
                effects[block], is_toggled[block] = reverse_effects[block], is_added[block]
        rank = columns.sum()
        ranks = rank + np.where(terms, -1, 1) * np.add.reduceat(is_toggled.astype(int), self._starts)
        max_rank = approximation.factor.rows - approximation.factor.intercept - 1
        with use_numpy():
            is_allowed = self._search.allowed(terms, rank, ranks, max_rank)
        sizes, size = ranks.astype(float), float(rank)
        if approximation.is_sampled:
            sizes[is_allowed] = approximation.compute_sizes(self._get_neighbours(terms, np.flatnonzero(is_allowed)))
            size = approximation.compute_sizes(columns[None])[0]
        moves = _Moves(effects.T, sizes, size, is_allowed, ranks == rank, rank > space.max_size, np.zeros(len(terms)))
        return self._moves.setdefault(terms.tobytes(), moves)

    def _calibrate_path(self) -> None:
        """Fit the best moves from each model of the observed path, so that the approximation reproduces that path."""
        states = [self._get_moves(terms) for terms in self._path]
        magnitudes = [np.add.reduceat(moves.effects[0] ** 2, self._starts) for moves in states]
        fitted_terms, columns = [], []
        for index, (terms, moves) in enumerate(zip(self._path, states, strict=True)):
            scores = self._scorer.compute_scores(np.where(terms, 1, -1) * magnitudes[index], moves.sizes)
            is_taken = terms != self._path[min(index + 1, len(self._path) - 1)]
            order = np.lexsort((scores, ~is_taken))
            fitted_terms.append(order[moves.is_allowed[order]][:_CALIBRATED_MOVE_COUNT])
            columns += [self._get_columns(terms)[None], self._get_neighbours(terms, fitted_terms[-1])]
        ends = np.cumsum([len(moved) + 1 for moved in fitted_terms])
        deviances = np.split(self._scorer.fit_changes(np.concatenate(columns)), ends[:-1])
        for moves, moved, approximate, fitted in zip(states, fitted_terms, magnitudes, deviances, strict=True):
            moves.corrections[moved] = (np.abs(fitted[1:] - fitted[0]) + 1) / (approximate[moved] + 1) - 1

    def _take_step(
        self, models: np.ndarray, contrasts: np.ndarray, shifts: np.ndarray, biases: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each point's best move, whether the search takes it, and the resulting bias."""
        packed = np.packbits(models, axis=1)
        _, first, states = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True)
        fields: list[Any] = [np.array(field) for field in zip(*map(self._get_moves, models[first]), strict=True)]
        moves = _Moves(*fields)
        effects = moves.effects[states, 0] + shifts[:, None] * moves.effects[states, contrasts + 1]
        magnitudes = np.add.reduceat(effects**2, self._starts, axis=1)
        magnitudes += moves.corrections[states] * (magnitudes + 1)
        moved_biases = biases[:, None] + np.where(models, magnitudes, -magnitudes)
        score = self._scorer.compute_scores(biases, np.asarray(moves.size)[states])
        scores = self._scorer.compute_scores(moved_biases, moves.sizes[states])
        scores = np.where(moves.is_redundant[states], np.nextafter(score, -np.inf)[:, None], scores)
        scores = np.where(moves.is_allowed[states] & ~np.isnan(scores), scores, np.inf)
        best, points = scores.argmin(1), np.arange(len(scores))
        is_taken = scores[points, best] < np.where(np.asarray(moves.is_oversized)[states], np.inf, score)
        return best, is_taken, moved_biases[points, best]

    def __call__(self, contrasts: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        selected, gram, rows = self._path[-1], self._start_gram, contrasts + 1
        biases = gram[0, 0] + (2 * gram[0, rows] + gram[rows, rows] * shifts) * shifts
        models = np.tile(self._path[0], (len(shifts), 1))
        points, is_selected = np.arange(len(shifts)), np.zeros(len(shifts), bool)
        # The limit ends a cycle that rounding or calibration causes in a stepwise search.
        for step in range(1, 2 * (len(selected) + len(self._path))):
            best, is_taken, biases = self._take_step(models, contrasts[points], shifts[points], biases)
            is_selected[points] = ~is_taken & (models == selected).all(1)
            models[np.arange(len(best)), best] ^= True
            if self._requires_path:
                is_taken &= (models == self._path[min(step, len(self._path) - 1)]).all(1)
            elif self._search.direction != "stepwise":
                is_taken &= models[np.arange(len(best)), best] == selected[best]
            points, models, biases = points[is_taken], models[is_taken], biases[is_taken]
            if not len(points):
                break
        return is_selected
