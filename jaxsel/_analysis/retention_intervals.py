"""Selective intervals for splicing, which need neither a full model nor a repeated search.

A term stays in the model only while its estimate is outside a range, in which dropping it or swapping it for one other
term would improve the model. Moving the response along one coefficient's contrast moves every estimate linearly, so
those ranges give that contrast's selection region, as in Lee, Sun, Sun and Taylor (2016).
"""

from functools import cached_property

import numpy as np

from jaxsel._analysis.intervals import ModelIntervals
from jaxsel._analysis.model_fit import ModelFit
from jaxsel._analysis.selection import SelectionOutcome
from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.precision import compute_context
from jaxsel.regression.criteria import CorrectedPenalty, extended_bic
from jaxsel.regression.inference.hybrid import Edges, compute_hybrid_limits, compute_hybrid_p_values
from jaxsel.regression.inference.intervals import Intervals
from jaxsel.regression.inference.multipliers import MaxTBound
from jaxsel.regression.inference.regions import MAX_SHIFT, Segments
from jaxsel.regression.inference.roots import find_first_root
from jaxsel.regression.splicing.retention import compute_swap_limits
from jaxsel.regression.splicing.search import SplicingSearch

_MAX_LIMIT = 1 - 1e-6
"""A range must exclude the estimate itself, although an approximation may put it inside."""
_RANGE_FACTOR = 1.1
"""An allowance for the models that are more than one swap away."""
_MAX_WEAK_TERM_COUNT = 4
"""With more terms than this beyond the strict model, distant models compete, and the intervals are simultaneous."""


def _find_exclusion_shifts(
    coef: np.ndarray, covariance: np.ndarray, block: np.ndarray, limits: np.ndarray
) -> np.ndarray:
    """Return the first and last shift of each coefficient at which the estimates `block` are within `limits`."""
    directions = covariance[block] / np.sqrt(covariance.diagonal())
    precision = np.linalg.pinv(covariance[np.ix_(block, block)], hermitian=True)
    precision /= coef[block] @ precision @ coef[block]
    # As a multiple of its observed value, the estimate along itself is 1 + rate * shift.
    rates = coef[block] @ precision @ directions
    with np.errstate(all="ignore"):
        if len(block) == 1:
            ends = (limits[:, None] - 1) / rates
        else:
            squares = np.vecdot(directions, precision @ directions, axis=0)
            discriminants = rates**2 - squares * (1 - limits[1] ** 2)
            roots = np.sqrt(discriminants)
            ends = (np.stack([-roots, roots]) - rates) / squares
    return np.nan_to_num(np.sort(ends, axis=0), nan=MAX_SHIFT).clip(-MAX_SHIFT, MAX_SHIFT)


class RetentionIntervals:
    """The `IntervalMethod` of the model that `search` selected."""

    name = "selective"
    description = (
        "Intervals and p-values allow for the selection: they are conditional on no drop or swap of one term "
        "improving this model (Lee et al., 2016). Standard errors treat the model as fixed in advance."
    )

    def __init__(self, outcome: SelectionOutcome, search: SplicingSearch) -> None:
        self._outcome, self._fit, self._search = outcome, outcome.fit, search

    @cached_property
    @use_numpy()
    def _strict_index(self) -> int:
        """The index of the listed model that is best by a criterion that rarely selects noise."""
        column_count = (self._fit.problem.parent or self._fit.problem).column_count
        return int(CorrectedPenalty(extended_bic(column_count)).scores(self._outcome.listed.fits).argmin())

    @cached_property
    def _root(self) -> np.ndarray:
        """A root of the covariance. Selected noise lowers the residual variance, so the strict model may replace it."""
        fits, index = self._outcome.listed.fits, self._strict_index
        _, root, dispersion, _ = self._fit.inference
        if not self._fit.problem.is_least_squares:
            return root
        return root * np.sqrt(max(fits.rss[index] / (fits.n - fits.rank[index]) / dispersion, 1))

    @use_numpy()
    def _compute_drop_limits(self, terms: np.ndarray) -> np.ndarray:
        """Compute the multiple of each term's estimate below which the criterion would drop it."""
        fit, listed = self._fit, self._outcome.listed
        reduced_columns = fit.columns & (fit.problem.space.column_terms != terms[:, None])
        reduced = fit.problem.fitter.fit_models(reduced_columns, with_slopes=True)
        rss = listed.fits.rss[listed.chosen]
        losses = np.maximum(reduced.rss - rss, np.finfo(float).tiny)
        if (criterion := listed.criterion) is None:
            # Held-out loss selects the size. The least significant term is taken to be at the threshold.
            losses_per_column = losses / (fit.columns.sum() - reduced_columns.sum(1)).clip(min=1)
            return np.sqrt(losses_per_column.min() / losses_per_column)

        def compute_margins(multiples: np.ndarray) -> np.ndarray:
            shifted_rss = (rss + losses[:, None] * multiples**2).T
            deviance = None if reduced.deviance is None else shifted_rss / reduced.full_variance
            scores = criterion.scores(reduced._replace(rss=shifted_rss, deviance=deviance))
            return scores.T - listed.scores[listed.chosen]

        return find_first_root(compute_margins, np.zeros(len(terms)), 1.0)

    def _compute_limits(self) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the slope indices of each term that could be lost, and the limits of `compute_swap_limits`."""
        fit, problem = self._fit, self._fit.problem
        space, searched, terms = problem.space, problem.parent or problem, np.flatnonzero(fit.terms)
        is_removable = (space.free & ~(fit.terms @ space.needs) & space.terms_with(fit.columns))[terms]
        if not is_removable.any():
            return [], np.zeros((2, 0))
        searched_terms = terms if problem.parent_terms is None else problem.parent_terms[terms]
        limits = compute_swap_limits(self._search, searched.scalable_fitter, searched.space, searched_terms)
        drop_limits = self._compute_drop_limits(terms[is_removable])
        blocks = [np.flatnonzero(space.column_terms[fit.columns] == term) for term in terms[is_removable]]
        lower, upper = limits[:, is_removable]
        return blocks, np.array([np.minimum(lower, -drop_limits), np.maximum(upper, drop_limits)])

    @cached_property
    def _regions(self) -> tuple[Edges, Edges]:
        """The shifts of each coefficient, in standard errors, that retain every term, and that retain its own term."""
        coef, root = self._fit.inference.coef, self._root
        with compute_context():
            blocks, limits = self._compute_limits()
        blocks = [block + self._fit.problem.formula.intercept for block in blocks]
        covariance, contrasts = root @ root.T, np.arange(len(coef))
        joint = own = Segments.from_count(len(coef))
        for block, term_limits in zip(blocks, limits.T, strict=True):
            if term_limits[1] < _MAX_LIMIT:
                joint = joint.subtract(contrasts, *_find_exclusion_shifts(coef, covariance, block, term_limits))
            widened = np.minimum(term_limits * _RANGE_FACTOR, _MAX_LIMIT)
            own = own.subtract(block, *_find_exclusion_shifts(coef, covariance, block, widened)[:, block])
        return joint.pad(len(coef)), own.pad(len(coef))

    def _is_separated(self) -> bool:
        problem = self._fit.problem
        if problem.is_least_squares:
            return False
        from jaxsel._analysis.glm_diagnostics import find_separated_models

        return bool(find_separated_models(problem, self._fit.columns[None])[0])  # type: ignore[arg-type]

    def __call__(self, fit: ModelFit, level: float) -> Intervals:
        built_in = ModelIntervals(self._outcome)
        if not len(fit.inference.coef) or not built_in.inference.has_choice:
            return built_in.compute_for_coefficients(level, "auto")
        weak_count = fit.terms.sum() - self._outcome.listed.terms[self._strict_index].sum()
        if weak_count > _MAX_WEAK_TERM_COUNT or self._is_separated():
            return built_in.compute_for_coefficients(level, "simultaneous")
        coef, _, _, df = fit.inference
        space, standard_errors = fit.problem.space, np.linalg.norm(self._root, axis=1)
        searched_space = (fit.problem.parent or fit.problem).space
        bound = MaxTBound.from_model_size(
            int(searched_space.free.sum()), int((fit.terms & space.free).sum()), len(coef), df
        )
        naive = built_in.compute_for_coefficients(level, "naive")
        lower, upper, p = naive[:3]
        # The ranges are approximate, and an error in either direction would narrow one of these intervals.
        for edges in self._regions:
            limits = coef + standard_errors * compute_hybrid_limits(edges, bound, level)
            lower, upper = np.minimum(lower, limits[0]), np.maximum(upper, limits[1])
            p = np.maximum(p, compute_hybrid_p_values(edges, bound, coef / standard_errors))
        return Intervals(lower, upper, p, self.name)
