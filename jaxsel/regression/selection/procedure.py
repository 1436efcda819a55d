"""A selection procedure: a search, a criterion and the models to return. It can be repeated on resampled rows."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from jaxsel._core.errors import InputError
from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.trees import tree_take
from jaxsel.regression.criteria import CoefficientPenalty, CorrectedPenalty, Criterion, Fit, InformationCriterion
from jaxsel.regression.linear.factor import Factor, drop_aliased_columns
from jaxsel.regression.search.branch_and_bound.driver import MAX_NODES
from jaxsel.regression.search.custom import Search, run_custom_search
from jaxsel.regression.search.exhaustive import rank_models
from jaxsel.regression.search.greedy import GreedySearch
from jaxsel.regression.selection.fit_builder import create_fit_builder
from jaxsel.regression.selection.fitter import Fitter
from jaxsel.regression.selection.lasso_search import LassoSearch, PenalisedModels
from jaxsel.regression.selection.linear_fitter import LinearFitter
from jaxsel.regression.space import ModelSpace
from jaxsel.regression.splicing.search import SplicingSearch

type AnySearch = GreedySearch | SplicingSearch | LassoSearch | Search | None
"""None is the exact search."""


class TooFewRowsError(InputError):
    """There are too few rows for a search to start, or for its criterion to stop it."""


class SearchResult(NamedTuple):
    """The models returned by a search, in order, and the index of the selected one.

    Attributes:
        terms: A models x terms mask.
        columns: A models x columns mask that excludes aliased columns.
        fits: The statistics of each model.
        scores: The score of each model. Lower is better.
        chosen: The index of the selected model.
        criterion: The criterion that computed `scores`; None for cross-validation.
        score_errors: The standard errors of cross-validated scores.
        path: The coefficients of penalised models, whose `columns` are the nonzero ones and may be aliased.
    """

    terms: np.ndarray
    columns: np.ndarray
    fits: Fit
    scores: np.ndarray
    chosen: int
    criterion: Criterion | None
    score_errors: np.ndarray | None = None
    path: PenalisedModels | None = None

    @classmethod
    def from_models(
        cls, fitter: Fitter, criterion: Criterion, terms: np.ndarray, columns: np.ndarray
    ) -> "SearchResult":
        """Fit and score the given models, and mark the last one as selected."""
        fits = fitter.fit_models(columns, with_slopes=not criterion.is_monotone)
        with use_numpy():
            return cls(terms, columns, fits, criterion.scores(fits), len(terms) - 1, criterion)

    def take_terms(self, terms: np.ndarray, columns: np.ndarray) -> "SearchResult":
        """Return the result for a design of only the indices `terms` and `columns`, which every model is within."""
        fits = self.fits._replace(slopes=self.fits.slopes[..., columns], slope_units=self.fits.slope_units[columns])
        path = self.path and self.path._replace(columns=np.searchsorted(columns, self.path.columns))
        return self._replace(terms=self.terms[:, terms], columns=self.columns[:, columns], fits=fits, path=path)

    def select_best(self, by_size: bool, n_best: int) -> "SearchResult":
        """Keep the `n_best` best models, overall or of each size, and select the best. The smaller model wins a tie."""
        if len(self.terms) == 1:
            return self
        scores = np.where(np.isnan(self.scores), np.inf, self.scores)
        indices = rank_models(scores, self.columns.sum(1), by_size, n_best)
        by_model = {name: getattr(self.fits, name) for name in ("rss", "rank", "slopes", "deviance")}
        fits = self.fits._replace(**tree_take(by_model, indices))
        terms, columns = self.terms[indices], self.columns[indices]
        return SearchResult(terms, columns, fits, self.scores[indices], int(scores[indices].argmin()), self.criterion)


class Fallback(NamedTuple):
    """A `search` to use if the exact search needs more than `max_nodes` nodes."""

    search: SplicingSearch
    max_nodes: int


@dataclass(frozen=True)
class Procedure:
    """The configuration of a model selection.

    Attributes:
        space: The candidate models.
        criterion: The criterion that scores a model.
        search: The search.
        by_size: Whether to return the best models of each size.
        n_best: The number of models to return, overall or of each size.
        max_nodes: The node budget of an exact search.
        corrects_penalty: Whether to repeat the search with `CorrectedPenalty` if the rank of the selected model exceeds
            half the number of rows.
        fallback: What replaces an exact search that is not feasible on the observed data.
    """

    space: ModelSpace
    criterion: Criterion
    search: AnySearch = None
    by_size: bool = False
    n_best: int = 1
    max_nodes: int = MAX_NODES
    corrects_penalty: bool = False
    fallback: Fallback | None = None

    @property
    def lists_sizes(self) -> bool:
        """Whether the listed models are a path or the best of each size, and not the best overall."""
        return self.by_size or isinstance(self.search, GreedySearch | SplicingSearch | LassoSearch)

    @property
    def fits_full_model(self) -> bool:
        """Whether the search or the criterion requires the full model to have a residual degree of freedom."""
        starts_full = isinstance(self.search, GreedySearch) and self.search.starts_full
        return self.search is None or starts_full or self.criterion.needs_full_model

    def replace_search(self, **changes: Any) -> Self:
        """Return the procedure with other values of its fields."""
        return replace(self, **changes)

    def check_row_count(self, fitter: Fitter) -> None:
        """Raise `TooFewRowsError` if the full model is required and has no residual degree of freedom."""
        factor = fitter.factor
        has_small_models = self.space.max_size + factor.intercept < factor.rows
        if self.search is None and has_small_models and not self.criterion.needs_full_model:
            return
        if self.fits_full_model and factor.residual_df < 1 and drop_aliased_columns(factor).residual_df < 1:
            raise TooFewRowsError(
                f"Too few rows. This search fits the full model, whose {factor.columns + factor.intercept:,} "
                f"coefficients need more than the {int(factor.rows):,} rows available. Use fewer terms, or "
                'search="splicing" with criterion="ebic".'
            )

    def _run_custom_search(self, fitter: Fitter, criterion: Criterion, search: Search) -> np.ndarray:
        def score_models(models: np.ndarray) -> np.ndarray:
            result = SearchResult.from_models(fitter, criterion, models, fitter.get_fitted_columns(self.space, models))
            return np.where(result.fits.rank < result.fits.n, result.scores, np.inf)

        return run_custom_search(search, self.space, score_models)

    def _run_splicing(self, fitter: Fitter, criterion: Criterion, search: SplicingSearch) -> tuple[SearchResult, bool]:
        models = search.find_models(fitter, self.space, criterion, self.by_size)
        result = SearchResult.from_models(fitter, criterion, models, fitter.get_fitted_columns(self.space, models))
        result = result.select_best(by_size=True, n_best=1)
        size_limit = search.get_size_limit(fitter, self.space)
        is_row_limit = search.max_size is None and size_limit < self.space.max_size
        # A search that the rows limit overfits from some size on, so its best model is at or near that limit.
        margin = (size_limit - self.space.forced_size) // 10
        return result, bool(is_row_limit and result.columns[result.chosen].sum() >= size_limit - margin)

    def _run_lasso(self, fitter: Fitter, criterion: Criterion, search: LassoSearch) -> SearchResult:
        """Score each penalised fit, with its number of nonzero coefficients as its rank."""
        path, cases = search.fit_path(fitter, self.space), fitter.cases
        if not len(path.penalties):
            raise InputError("The lasso exceeds max_size at every penalty. Raise max_size, or use larger penalties.")
        columns = path.get_column_masks(cases.x.shape[1])
        deviances = fitter.unit_deviance(cases.y, path.compute_linear_predictors(cases))
        deviances = deviances.sum(1) if cases.weights is None else deviances @ cases.weights
        fits = create_fit_builder(fitter)(deviances, columns.sum(1))
        with use_numpy():
            scores = criterion.scores(fits)
        chosen = int(np.where(np.isnan(scores) | (fits.rank >= fits.n), np.inf, scores).argmin())
        terms = self.space.terms_with(columns) | self.space.forced_in
        return SearchResult(terms, columns, fits, scores, chosen, criterion, path=path)

    def _run_search(self, fitter: Fitter, criterion: Criterion) -> tuple[SearchResult, bool]:
        """Return the search result, and whether the row count rather than the criterion stopped the search."""
        if isinstance(self.search, GreedySearch):
            path = fitter.compute_greedy_path(self.search, criterion)
            return SearchResult.from_models(fitter, criterion, path.terms, path.columns), path.ran_out_of_rows
        if isinstance(self.search, LassoSearch):
            return self._run_lasso(fitter, criterion, self.search), False
        if isinstance(self.search, SplicingSearch):
            return self._run_splicing(fitter, criterion, self.search)
        if self.search is None:
            models = fitter.find_best_models(self.space, criterion, self.by_size, self.n_best, self.max_nodes)
        else:
            models = self._run_custom_search(fitter, criterion, self.search)
        result = SearchResult.from_models(fitter, criterion, models, fitter.get_fitted_columns(self.space, models))
        result = result.select_best(self.by_size, self.n_best)
        return result, bool(result.fits.rank[result.chosen] >= result.fits.n)

    def run(self, fitter: Fitter) -> SearchResult:
        """Run the search on the data of `fitter`."""
        self.check_row_count(fitter)
        result, is_row_limited = self._run_search(fitter, self.criterion)
        if self.corrects_penalty and (is_row_limited or 2 * result.fits.rank[result.chosen] > result.fits.n):
            result, is_row_limited = self._run_search(fitter, _correct_penalty(self.criterion))
        if is_row_limited:
            raise TooFewRowsError(
                f"Too few rows. The search selected {result.columns[result.chosen].sum():,} columns for "
                f"{int(result.fits.n):,} rows and stopped only because the rows ran out, so its model would overfit. "
                'Use a stricter criterion, such as "ebic" or "auto", or set max_size.'
            )
        return result


def _correct_penalty(criterion: Criterion) -> Criterion:
    if isinstance(criterion, CoefficientPenalty):
        return CoefficientPenalty(_correct_penalty(criterion.base), criterion.weight)
    return CorrectedPenalty(criterion) if isinstance(criterion, InformationCriterion) else criterion


def run_column_selection(
    factor: Factor, space: ModelSpace, criterion: Criterion, search: GreedySearch | Search | None
) -> np.ndarray:
    """Return a mask of the columns selected by least squares. `search=None` requests the exact search."""
    result = Procedure(space, criterion, search).run(LinearFitter(factor))
    return result.columns[result.chosen]
