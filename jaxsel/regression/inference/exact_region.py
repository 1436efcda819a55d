"""The selection region of an exact search under a monotone criterion.

Along a contrast's direction, an alternative model's bias minus that of the selected model is a quadratic in the shift.
The alternative is preferred where that quadratic is below a limit that depends on its size. The region is the set of
shifts at which none is preferred.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from numpy.lib.stride_tricks import sliding_window_view

from jaxsel._core.errors import InputError
from jaxsel.regression.inference.model_tree import ModelTree, Nodes
from jaxsel.regression.inference.regions import MAX_SHIFT, Segments, WorkLimitError, build_grid
from jaxsel.regression.inference.scoring import RelativeScorer
from jaxsel.regression.space import ModelSpace

MAX_CONTRAST_COUNT = 8
"""The number of contrasts that share one pass over the tree. A leaf's matrix grows with its square."""

_MAX_ELEMENT_COUNT = 2**28
"""The limit on one pass over the tree, equivalent to about two seconds."""
_MAX_SMALL_TERM_COUNT = 12
_SEED_DISTANCE = 2
"""Models that differ from the selected model in this many terms are removed first, so that the full pass prunes."""
_LARGE_PROBLEM_MAX_SHIFT = 10.0
"""With more terms, greater shifts count as unselected. That can only widen an interval, and saves most of the work."""
_MIN_LARGE_PROBLEM_DF = 20
_MIN_SEPARABLE_NODE_COUNT = 200
_FIT_BATCH_SIZE = 16
_MAX_FIT_COUNT = 1024
_SEARCH_GRID_SIZE = 33
_BOUNDARY_MARGIN = 1e-3


class Quadratics(NamedTuple):
    """The functions `constant + 2 * linear * shift + square * shift^2`, for each contrast and model."""

    constant: Float[np.ndarray, " models"]
    linear: Float[np.ndarray, "contrasts models"]
    square: Float[np.ndarray, "contrasts models"]

    def take(self, indices: np.ndarray) -> "Quadratics":
        """Return the functions of the models at `indices`."""
        return Quadratics(*(values[..., indices] for values in self))

    def is_below(self, limits: np.ndarray, region: Segments) -> Bool[np.ndarray, " models"]:
        """Test whether each model's function is below its limit anywhere in `region`."""
        linear, square = self.linear[region.contrasts], self.square[region.contrasts]
        starts, stops = region.starts[:, None], region.stops[:, None]
        # The sign of the slope at the midpoint selects the lower end of a function that is not convex.
        downhill = -np.copysign(np.inf, linear + square * (starts + stops) / 2)
        shifts = np.divide(-linear, square, out=downhill, where=square > 0).clip(starts, stops)
        return ((2 * linear + square * shifts) * shifts).min(0, initial=np.inf) + self.constant < limits

    def subtract_below(self, limits: np.ndarray, region: Segments) -> Segments:
        """Remove from `region` the shifts at which a function is below its limit. None is below it at a shift of 0."""
        margins = (self.constant - limits).clip(min=0)
        discriminants = self.linear**2 - self.square * margins
        contrasts, models = np.nonzero(discriminants > 0)
        linear, square = self.linear[contrasts, models], self.square[contrasts, models]
        pivots = -(linear + np.copysign(np.sqrt(discriminants[contrasts, models]), linear))
        with np.errstate(divide="ignore", over="ignore"):
            near, far = margins[models] / pivots, pivots / square
        # A concave function is below its limit on two rays, and a convex one between its roots.
        is_concave, unbounded = square < 0, np.copysign(np.inf, pivots)
        first_ends = np.append(near, far[is_concave])
        second_ends = np.append(np.where(square > 0, far, unbounded), -unbounded[is_concave])
        starts, stops = np.minimum(first_ends, second_ends), np.maximum(first_ends, second_ends)
        return region.subtract(np.append(contrasts, contrasts[is_concave]), starts, stops)


class ExactRegion:
    """Subtracts alternative models from the selection region of up to `MAX_CONTRAST_COUNT` contrasts.

    Args:
        scorer: The criterion.
        space: The models that were searched.
        terms: The selected model.
        directions: The direction of each contrast.

    Attributes:
        region: The shifts at which no alternative so far is preferred.
    """

    def __init__(self, scorer: RelativeScorer, space: ModelSpace, terms: np.ndarray, directions: np.ndarray) -> None:
        self._scorer, self._space, self._terms = scorer, space, terms
        self._approximation = approximation = scorer.approximation
        self._responses = np.vstack([approximation.effects, directions])
        self._selected_gram = self._compute_bias_grams(terms[None])
        self._tree = ModelTree(approximation.factor, space, self._responses, terms)
        self._size_limits = scorer.compute_limits(np.arange(space.widths.sum() + 1) * approximation.min_column_size)
        self._processed = {terms.tobytes()}
        self._is_small = space.free.sum() <= _MAX_SMALL_TERM_COUNT
        has_heavy_tails = approximation.df < _MIN_LARGE_PROBLEM_DF
        max_shift = MAX_SHIFT if self._is_small or has_heavy_tails else _LARGE_PROBLEM_MAX_SHIFT
        self.region = Segments.from_count(len(directions), max_shift)

    def _compute_bias_grams(self, models: np.ndarray) -> Float[np.ndarray, "responses responses models"]:
        compute_gram = partial(self._approximation.compute_bias_gram, self._responses)
        return np.stack(list(map(compute_gram, models[:, self._space.column_terms])), axis=-1)

    def _to_quadratics(self, first_row: np.ndarray, diagonal: np.ndarray) -> Quadratics:
        """Subtract the selected model's bias from the first row and the diagonal of bias Gram matrices."""
        changes = first_row - self._selected_gram[0]
        return Quadratics(changes[0], changes[1:], diagonal[1:] - self._selected_gram.diagonal().T[1:])

    def _read_quadratics(self, nodes: Nodes) -> Quadratics:
        block = nodes.matrices[-len(self._responses) :, -len(self._responses) :]
        return self._to_quadratics(-block[0], -block.diagonal().T)

    def _passes_separable_bound(self, nodes: Nodes, undecided_count: int) -> np.ndarray:
        """Test whether a node may have a preferred model. Each undecided column adds its bias or its penalty."""
        quadratics, (contrasts, starts, stops) = self._read_quadratics(nodes), self.region
        margins = quadratics.constant - self._size_limits[nodes.sizes]
        linear, square = quadratics.linear[contrasts], quadratics.square[contrasts].clip(min=np.finfo(float).eps)
        radii = np.sqrt((linear**2 - square * margins).clip(min=0))
        # Only the shifts at which the node's largest model is below the limit remain to be tested.
        lows = np.maximum((-linear - radii) / square, starts[:, None])
        highs = np.minimum((-linear + radii) / square, stops[:, None])
        segments, indices = pairs = np.nonzero(lows < highs)
        lows, highs, linear, square = lows[pairs], highs[pairs], linear[pairs], square[pairs]
        shifts = (-linear / square).clip(lows, highs)
        slopes = nodes.matrices[:undecided_count, undecided_count, indices]
        rates = nodes.matrices[:undecided_count, undecided_count + 1 + contrasts[segments], indices]
        min_slopes = (np.abs(slopes + rates * (lows + highs) / 2) - np.abs(rates) * (highs - lows) / 2).clip(min=0)
        penalties = sliding_window_view(-np.diff(self._size_limits), undecided_count).min(1)[nodes.sizes[indices]]
        costs = np.minimum(min_slopes**2 / self._tree.get_variance_bounds(undecided_count)[:, None], penalties)
        is_below = margins[indices] + (2 * linear + square * shifts) * shifts + costs.sum(0) < 0
        return np.bincount(indices[is_below], minlength=len(margins)) > 0

    def _subtract_tree_alternatives(self, max_distance: float = np.inf) -> None:
        """Remove every alternative that differs from the selected model in at most `max_distance` terms."""

        def may_be_preferred(nodes: Nodes, is_decided: np.ndarray) -> np.ndarray:
            is_candidate = self._read_quadratics(nodes).is_below(self._size_limits[nodes.sizes], self.region)
            if max_distance < np.inf:
                is_candidate &= (nodes.models != self._terms[:, None])[is_decided].sum(0) <= max_distance
            if self._approximation.is_sampled:
                return is_candidate
            if is_decided[self._terms].all():
                # A direction is in the span of the selected model, so it does not change the bias of a superset.
                is_candidate &= ~nodes.models[self._terms].all(0)
            undecided_count = len(nodes.matrices) - len(self._responses)
            if undecided_count and len(candidates := np.flatnonzero(is_candidate)) >= _MIN_SEPARABLE_NODE_COUNT:
                is_candidate[candidates] = self._passes_separable_bound(nodes.take(candidates), undecided_count)
            return is_candidate

        for leaves in self._tree.iterate_leaves(may_be_preferred, _MAX_ELEMENT_COUNT):
            if len(leaves.sizes):
                self._subtract_models(leaves.models.T, self._read_quadratics(leaves))

    def _subtract_models(self, models: np.ndarray, quadratics: Quadratics) -> None:
        columns = models[:, self._space.column_terms]
        if self._approximation.glm is None:
            indices = np.flatnonzero((models != self._terms).any(1))
            sizes = columns[indices].sum(1)
            self.region = quadratics.take(indices).subtract_below(self._size_limits[sizes], self.region)
            return
        limits = self._scorer.compute_limits(self._approximation.compute_sizes(columns))
        pending = np.argsort(quadratics.constant - limits)
        pending = pending[[model.tobytes() not in self._processed for model in models[pending]]]
        while len(pending := pending[quadratics.take(pending).is_below(limits[pending], self.region)]):
            if len(self._processed) > _MAX_FIT_COUNT:
                raise WorkLimitError
            batch, pending = np.split(pending, [_FIT_BATCH_SIZE])
            self._processed.update(model.tobytes() for model in models[batch])
            alternatives, true_changes = quadratics.take(batch), self._scorer.fit_changes(columns[batch])
            self.region = alternatives.subtract_below(
                _calibrate_limits(limits[batch], alternatives.constant, true_changes), self.region
            )

    def _subtract_searched_alternatives(self) -> None:
        """Remove the best model at each point of a grid, and inside each boundary until no boundary moves.

        An alternative that is preferred only between two points of the grid can be missed.
        """
        from jaxsel.regression.search.batched import find_best_models_batch

        contrasts, shifts = build_grid(len(self._responses) - 1, _SEARCH_GRID_SIZE)
        boundaries = np.zeros(0)
        while True:
            segment_contrasts, starts, stops = self.region
            edges = np.append(starts, stops)
            is_new = ~np.isin(edges, boundaries)
            contrasts = np.append(contrasts, np.tile(segment_contrasts, 2)[is_new])
            shifts = np.append(shifts, np.append(starts + _BOUNDARY_MARGIN, stops - _BOUNDARY_MARGIN)[is_new])
            is_untested = self.region.contains(contrasts, shifts) & (shifts != 0)
            if not is_untested.any():
                return
            factors = self._approximation.shift_effects((self._responses[contrasts + 1] * shifts[:, None])[is_untested])
            criterion = self._scorer.least_squares_criterion
            try:
                models = find_best_models_batch(factors, self._space, criterion)
            except InputError:
                raise WorkLimitError from None
            models = np.unique(models, axis=0)
            grams = self._compute_bias_grams(models)
            self._subtract_models(models, self._to_quadratics(grams[0], grams.diagonal().T))
            contrasts, shifts, boundaries = contrasts[:0], shifts[:0], np.append(boundaries, edges)

    def subtract_all_alternatives(self, may_search: bool) -> None:
        """Remove every alternative. If the tree is too large, raise or, with `may_search`, search at each shift."""
        try:
            if not self._is_small:
                self._subtract_tree_alternatives(_SEED_DISTANCE)
            self._subtract_tree_alternatives()
        except WorkLimitError:
            if self._approximation.is_sampled or not may_search:
                raise
            self._subtract_searched_alternatives()


def _calibrate_limits(limits: np.ndarray, approximate_changes: np.ndarray, true_changes: np.ndarray) -> np.ndarray:
    """Convert limits on true changes in deviance to limits on their quadratic approximations.

    The error at the observed data is taken to be constant near the limit, and proportional to the change far from it.
    """
    errors = true_changes - approximate_changes
    proportional = limits - errors * np.minimum(1, (np.abs(limits) + 1) / (np.abs(true_changes) + 1))
    return np.where(proportional < approximate_changes, proportional, limits - errors)
