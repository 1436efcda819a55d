"""Splicing: a local search for the model of least deviance of each size.

The search keeps the best model found of each size. It proposes that model's best additions, drops and swaps, and
replaces the model of any size that a proposal improves, until none does. Exchanging terms between the model and the
rest, with warm starts over the sizes, follows Zhu, Wen, Zhu, Zhang and Wang (2020), "A polynomial algorithm for
best-subset selection problem". Moves are restricted to a working set of terms, which products with all columns extend.
The result is a local optimum, and is not proved to be the best subset.
"""

__lazy_modules__ = ["jaxsel.regression.splicing.screening", "jaxsel.regression.splicing.working_set"]

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from jaxsel._core.progress import track_progress
from jaxsel._runtime.arrays import use_numpy
from jaxsel.regression.column_moments import compute_column_moments
from jaxsel.regression.criteria import Criterion
from jaxsel.regression.glm.family import Family, Gaussian
from jaxsel.regression.search.greedy import GreedySearch
from jaxsel.regression.selection.fit_builder import create_fit_builder
from jaxsel.regression.selection.fitter import Fitter, RegressionData
from jaxsel.regression.selection.linear_fitter import LinearFitter
from jaxsel.regression.selection.wide_fitter import get_column_moments
from jaxsel.regression.space import ModelSpace
from jaxsel.regression.splicing.screening import Screener
from jaxsel.regression.splicing.working_set import SubsetFit

_MIN_EXTRA_SIZES = 8
"""A criterion can rise before it falls, so the search continues for at least this many sizes after its minimum."""
_MAX_EXCESS_SIZE = 4
"""The search fits, but does not return, models with up to this many columns over the size limit."""
_MAX_BACKWARD_COLUMNS = 256
_PROPOSAL_MARGIN = 4.0
"""A proposal with an inexact estimate is fitted if it is within this many dispersions of an improvement."""
_MIN_RELATIVE_IMPROVEMENT = 1e-9
_PERFECT_FIT_FRACTION = 1e-24
"""No term is added to a least-squares model whose deviance is below this fraction of that of the smallest model."""
_SEPARATED_DEVIANCE = 1e-6
"""The same limit in other families, as a deviance."""

type Scorer = Callable[[float, int], float]
"""Maps a model's deviance and its number of fitted columns to the score of a criterion."""


def _build_scorer(fitter: Fitter, criterion: Criterion) -> Scorer:
    """Build a scorer that reads neither slopes nor design effects. It only guides the search."""
    build_fit = create_fit_builder(fitter)

    def score_model(deviance: float, column_count: int) -> float:
        fit = build_fit(np.array([deviance]), np.array([column_count]))
        return float(np.nan_to_num(criterion.scores(fit)[0], nan=np.inf))

    return score_model


def _find_seeds(fitter: Fitter, space: ModelSpace, criterion: Criterion, max_size: int) -> np.ndarray:
    """Return the end of a backward path, if it is cheap. It finds terms that matter only together."""
    if not 0 < fitter.cases.x.shape[1] <= min(_MAX_BACKWARD_COLUMNS, fitter.factor.rows / 2):
        return np.zeros((0, len(space.term_widths)), bool)
    search = GreedySearch(replace(space, max_size=np.array(max_size)), "backward")
    models = fitter.compute_greedy_path(search, criterion).terms[-_MIN_EXTRA_SIZES:]
    return models[models @ space.widths <= max_size]


@dataclass(frozen=True)
class SplicingSearch:
    """The splicing search.

    Attributes:
        family: The family of the response.
        max_size: A limit on the number of columns, in addition to that of the model space.
    """

    family: Family
    max_size: int | None = None

    def get_size_limit(self, fitter: Fitter, space: ModelSpace) -> int:
        """Return the size limit of `space`. If that allows a saturated model, use half of the free rows instead."""
        row_count, limit = int(fitter.factor.rows), int(space.max_size)
        if limit >= row_count - fitter.factor.intercept:
            limit = (row_count + int(space.widths[space.forced_in].sum())) // 2
        return limit if self.max_size is None else min(limit, self.max_size)

    def create_screener(self, fitter: Fitter, space: ModelSpace) -> Screener:
        """Create the screener of `fitter`. A tall least-squares problem is replaced by its factor."""
        factor = fitter.factor
        if not isinstance(fitter, LinearFitter) or len(fitter.cases.y) <= 2 * factor.columns:
            return Screener(fitter.cases, get_column_moments(fitter), self.family, factor.intercept, space)
        x = np.asfortranarray(factor.triangle[:, :-1])
        cases = RegressionData(x, factor.triangle[:, -1] * factor.scale[-1])
        return Screener(cases, compute_column_moments(x, None, False), self.family, False, space)

    @use_numpy()
    def find_models(self, fitter: Fitter, space: ModelSpace, criterion: Criterion, by_size: bool) -> np.ndarray:
        """Return the term mask of the best model found of each size.

        Args:
            fitter: The regression.
            space: Its models.
            criterion: Every move from its best model is considered, among all columns.
            by_size: Whether to search every size. Otherwise those far above the best model's are omitted.
        """
        max_size = self.get_size_limit(fitter, space)
        screener, seeds = self.create_screener(fitter, space), _find_seeds(fitter, space, criterion, max_size)
        # The best model of a size is often reached only by drops from a larger one.
        search_limit = max(max_size, min(max_size + min(max_size, _MAX_EXCESS_SIZE), int(fitter.factor.rows) // 2))
        limits = max_size, search_limit
        fits = self._improve_models(screener, space, seeds, limits, _build_scorer(fitter, criterion), by_size)
        models = np.zeros((len(fits), len(space.term_widths)), bool)
        for model, size in zip(models, sorted(fits), strict=True):
            model[fits[size].terms] = True
        return models

    def _improve_models(
        self,
        screener: Screener,
        space: ModelSpace,
        seeds: np.ndarray,
        limits: tuple[int, int],
        score: Scorer,
        by_size: bool,
    ) -> dict[int, SubsetFit]:
        """`limits` are the sizes of the largest model to return, and of the largest to fit."""
        max_size, search_limit = limits
        start = screener.working_set.fit_model(np.flatnonzero(space.forced_in))
        is_gaussian = type(self.family) is Gaussian
        perfect_deviance = _PERFECT_FIT_FRACTION * start.deviance if is_gaussian else _SEPARATED_DEVIANCE
        next_screened_size = int(space.widths[start.terms].sum())
        fits = {next_screened_size: start}
        if len(seeds):
            screener.include_terms(np.flatnonzero(~space.forced_out))
            fits |= {int(seed @ space.widths): screener.working_set.fit_model(np.flatnonzero(seed)) for seed in seeds}
        scores = {size: score(fit.deviance, len(fit.columns)) for size, fit in fits.items()}
        pending, visited, verified = set(fits), {fit.terms.tobytes() for fit in fits.values()}, set()
        with track_progress("Splicing", None) as report:
            while True:
                best_size = min(sorted(size for size in scores if size <= max_size), key=scores.__getitem__)
                size = min(pending, default=search_limit + 1)
                if size > min(
                    search_limit, search_limit if by_size else best_size + max(_MIN_EXTRA_SIZES, best_size // 3)
                ):
                    if screener.is_complete or (key := fits[best_size].terms.tobytes()) in verified:
                        return {size: fit for size, fit in fits.items() if size <= max_size}
                    verified.add(key)
                    size = best_size
                    screener.screen_by_moves(fits[size])
                elif size >= next_screened_size and not screener.is_complete:
                    screener.screen_by_residual(fits[size])
                    next_screened_size = size + 2 + size // 4
                pending.discard(size)
                fit, working_set = fits[size], screener.working_set
                dispersion = fit.deviance / working_set.row_count if is_gaussian else 1
                margin = 0 if working_set.is_exact else _PROPOSAL_MARGIN * dispersion
                size_limit = size - 1 if fit.deviance <= perfect_deviance else search_limit
                for proposal in working_set.propose_moves(fit, size_limit):
                    incumbent = fits.get(proposal.size)
                    limit = incumbent.deviance * (1 - _MIN_RELATIVE_IMPROVEMENT) if incumbent else np.inf
                    if proposal.deviance >= limit + margin or (key := proposal.terms.tobytes()) in visited:
                        continue
                    visited.add(key)
                    if (new_fit := working_set.fit_model(proposal.terms, fit)).deviance < limit:
                        fits[proposal.size] = new_fit
                        scores[proposal.size] = score(new_fit.deviance, len(new_fit.columns))
                        pending.add(proposal.size)
                report(len(visited))
