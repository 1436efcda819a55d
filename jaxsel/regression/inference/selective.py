"""Choose and run the algorithm that finds the selection region of a procedure."""

from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from jaxtyping import Float

from jaxsel._core.errors import InputError
from jaxsel._core.progress import track_progress
from jaxsel._runtime.trees import tree_concatenate, tree_take
from jaxsel.regression.criteria import CorrectedPenalty
from jaxsel.regression.inference.approximation import NormalApproximation
from jaxsel.regression.inference.exact_region import MAX_CONTRAST_COUNT, ExactRegion
from jaxsel.regression.inference.greedy_region import GreedyTest
from jaxsel.regression.inference.regions import Segments, WorkLimitError, locate_region
from jaxsel.regression.inference.scoring import RelativeScorer
from jaxsel.regression.linear.factor import has_full_rank
from jaxsel.regression.search.greedy import GreedySearch
from jaxsel.regression.selection.cross_validation import CrossValidation
from jaxsel.regression.selection.fitter import Fitter
from jaxsel.regression.selection.linear_fitter import LinearFitter
from jaxsel.regression.selection.procedure import Procedure, SearchResult

_MAX_EXACT_COLUMN_COUNT = 256
_MAX_GREEDY_WORK = 3 * 10**10
"""Estimated floating-point operations, equivalent to a few seconds."""
_MODEL_OVERHEAD = 10**6
"""The cost of the NumPy calls for one model of a greedy search, in floating-point operations."""
_PATH_COUNT = 20
"""The typical number of greedy paths that lead to the selected model along one contrast."""
_MAX_REPEATED_TERM_COUNT = 10
"""By default, a search is repeated at each shift only for least squares with at most this many free terms."""
_MIN_MARGIN = 1e-9

Contrasts = Float[np.ndarray, "contrasts coefficients"]


@dataclass(frozen=True)
class RegionFinder:
    """Finds the shifts of contrasts at which `procedure` selects the same model.

    Attributes:
        approximation: The approximation at the selected model.
        procedure: The selection procedure.
        listed: Its result on the observed data.
    """

    approximation: NormalApproximation
    procedure: Procedure | CrossValidation
    listed: SearchResult

    @property
    def _terms(self) -> np.ndarray:
        return self.listed.terms[self.listed.chosen]

    @cached_property
    def _scorer(self) -> RelativeScorer | None:
        """None unless the selection is one search under a monotone criterion."""
        criterion = self.listed.criterion
        is_second_search = isinstance(criterion, CorrectedPenalty) and getattr(
            self.procedure, "corrects_penalty", False
        )
        if criterion is None or not criterion.is_monotone or is_second_search:
            return None
        fit = self.approximation.fitter.fit_models(self.approximation.columns[None], with_slopes=False)
        return RelativeScorer(self.approximation, criterion, fit)

    def _estimate_greedy_work(self, path_count: float) -> float:
        """Estimate the work for all coefficients, if each adds `path_count` paths."""
        step_count, column_count = len(self.listed.terms), self.approximation.factor.columns
        max_rank = float(self.listed.columns.sum(1).max())
        solve_count = column_count if self.approximation.is_sampled else 1
        model_work = _MODEL_OVERHEAD + max_rank**2 * (column_count + max_rank * solve_count)
        return (float(self.approximation.columns.sum()) + 1) * path_count * step_count * model_work

    @cached_property
    def requires_path(self) -> bool:
        """Whether the region is that of the whole greedy path, because that of its final model is too much work."""
        is_greedy = isinstance(self.procedure, Procedure) and isinstance(self.procedure.search, GreedySearch)
        return is_greedy and self._scorer is not None and self._estimate_greedy_work(_PATH_COUNT) > _MAX_GREEDY_WORK

    def find_region(self, contrasts: Contrasts, standard_errors: np.ndarray, is_required: bool) -> Segments:
        """Find the region, or raise `WorkLimitError`. If `is_required`, slow procedures are also repeated."""
        parts = []
        with track_progress("Selective intervals", len(contrasts)) as report:
            for start in range(0, len(contrasts), MAX_CONTRAST_COUNT):
                batch = slice(start, start + MAX_CONTRAST_COUNT)
                part = self._find_batch_region(contrasts[batch], standard_errors[batch], is_required)
                parts.append(part._replace(contrasts=part.contrasts + start))
                report(min(batch.stop, len(contrasts)))
        region = tree_concatenate(parts)
        # A tie between models, or rounding error, puts the observed data on a boundary.
        is_observed = (region.starts < -_MIN_MARGIN) & (region.stops > _MIN_MARGIN)
        if is_observed.sum() < len(contrasts):
            raise WorkLimitError
        return region

    def _find_batch_region(self, contrasts: Contrasts, standard_errors: np.ndarray, is_required: bool) -> Segments:
        approximation, procedure, scorer = self.approximation, self.procedure, self._scorer
        directions = approximation.compute_directions(contrasts, standard_errors)
        if isinstance(procedure, Procedure) and scorer is not None:
            if isinstance(procedure.search, GreedySearch):
                if self._estimate_greedy_work(1 / MAX_CONTRAST_COUNT) > _MAX_GREEDY_WORK and not is_required:
                    raise WorkLimitError
                is_selected = GreedyTest(scorer, procedure.search, self.listed.terms, directions, self.requires_path)
                return locate_region(is_selected, len(contrasts), cell_count=8, round_count=3)
            factor = approximation.factor
            if procedure.search is None and has_full_rank(factor) and factor.columns <= _MAX_EXACT_COLUMN_COUNT:
                exact = ExactRegion(scorer, procedure.space, self._terms, directions)
                exact.subtract_all_alternatives(may_search=is_required)
                return exact.region
        is_fast = (
            isinstance(procedure, Procedure)
            and approximation.glm is None
            and procedure.space.free.sum() <= _MAX_REPEATED_TERM_COUNT
        )
        if approximation.is_sampled or not (is_fast or is_required):
            raise WorkLimitError
        return locate_region(partial(self._repeat_selection, directions), len(contrasts), cell_count=2, round_count=9)

    def _shift_fitter(self, change: np.ndarray) -> Fitter:
        """Return the regression whose effects are greater by `change`, which is in the span of the selected model."""
        approximation = self.approximation
        fitter, factor, columns = approximation.fitter, approximation.factor, approximation.columns
        if approximation.glm is None and isinstance(self.procedure, Procedure):
            return LinearFitter(tree_take(approximation.shift_effects(change[None]), 0))
        slopes = np.linalg.lstsq(factor.triangle[:-1, :-1][:, columns], change * approximation.sigma)[0]
        predictor = (fitter.cases.x[:, columns] - factor.centre[:-1][columns]) @ (slopes / factor.scale[:-1][columns])
        # Lowering the offset raises the coefficients by the same amount, in every family.
        shifted = copy(fitter)
        shifted.cases = fitter.cases._replace(
            offset=(0 if fitter.cases.offset is None else fitter.cases.offset) - predictor
        )
        return shifted.select_rows(np.arange(len(predictor)))

    def _repeat_selection(self, directions: np.ndarray, contrasts: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        def is_selected(change: np.ndarray) -> bool:
            try:
                result = self.procedure.run(self._shift_fitter(change))
            except InputError:
                return False
            return bool((result.terms[result.chosen] == self._terms).all())

        return np.array([not change.any() or is_selected(change) for change in directions[contrasts] * shifts[:, None]])
