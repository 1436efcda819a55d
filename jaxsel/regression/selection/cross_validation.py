"""Selection of the model size by cross-validation, with the search repeated in each fold.

In each fold, the search finds one model of each size on the training rows, and each model is evaluated on the held-out
rows. The size with the lowest mean loss is selected, and the result is the model of that size found on all rows
(Hastie, Tibshirani and Friedman, The Elements of Statistical Learning). A single search on all rows would
leak the held-out rows into the selection.
"""

from dataclasses import dataclass, replace
from itertools import batched
from typing import Any, Self

import numpy as np

from jaxsel._core.errors import InputError
from jaxsel._core.progress import track_progress
from jaxsel.regression.criteria import InformationCriterion
from jaxsel.regression.linear.factor import has_full_rank, stack_factors
from jaxsel.regression.search.batched import find_best_models_batch
from jaxsel.regression.search.greedy import GreedySearch
from jaxsel.regression.selection.fitter import Fitter, RegressionData
from jaxsel.regression.selection.lasso_search import LassoSearch
from jaxsel.regression.selection.linear_fitter import LinearFitter
from jaxsel.regression.selection.procedure import AnySearch, Fallback, Procedure, SearchResult, TooFewRowsError
from jaxsel.regression.splicing.search import SplicingSearch

_STEPWISE_PENALTIES = 2.0 ** np.arange(-2, 12)
"""A stepwise search has no single path through the sizes, so it is run once with each of these penalties."""
_BATCH_ELEMENT_COUNT = 2**21
_INITIAL_SPLICING_SIZE = 20
"""Splicing starts with this many free columns, and doubles them while the best size is in the top quarter."""


def _predict_by_size(training: Fitter, columns: np.ndarray, held_out: RegressionData, sizes: np.ndarray) -> np.ndarray:
    """Return the held-out linear predictors of each size. A size without a model uses the next smaller model."""
    linear_predictors = training.linear_predictor(held_out.x, held_out.offset, training.coefficients(columns))
    return linear_predictors[np.maximum(np.searchsorted(columns.sum(1), sizes, side="right") - 1, 0)]


@dataclass(frozen=True)
class CrossValidation:
    """A procedure whose model size is selected by cross-validation.

    Attributes:
        procedure: The search to run in each fold. Its criterion ranks the moves of a greedy search.
        folds: The number of folds.
        seed: The seed of the random assignment of rows to folds.
    """

    procedure: Procedure
    folds: int
    seed: int

    @property
    def search(self) -> AnySearch:
        """The search of `procedure`."""
        return self.procedure.search

    @property
    def fallback(self) -> Fallback | None:
        """The fallback of `procedure`."""
        return self.procedure.fallback

    def _search_by_size(self, fitter: Fitter) -> SearchResult:
        """Return the best model that the search finds of each size, in order of increasing size."""
        procedure = self.procedure
        if not isinstance(search := procedure.search, GreedySearch):
            return replace(procedure, by_size=True).run(fitter)
        procedure.check_row_count(fitter)
        if search.direction == "stepwise":
            paths = [fitter.compute_greedy_path(search, InformationCriterion(k)) for k in _STEPWISE_PENALTIES]
        else:
            paths = [fitter.compute_greedy_path(search, procedure.criterion, to_the_end=True)]
        terms = np.concatenate([path.terms for path in paths])
        columns = np.concatenate([path.columns for path in paths])
        unique_indices = np.unique(terms, axis=0, return_index=True)[1]
        selected_indices = unique_indices[columns[unique_indices].sum(1) <= procedure.space.max_size]
        return SearchResult.from_models(
            fitter, procedure.criterion, terms[selected_indices], columns[selected_indices]
        ).select_best(by_size=True, n_best=1)

    def _search_training_sets(self, fitters: list[Fitter]) -> list[np.ndarray]:
        """Return the column masks of `_search_by_size` for each fitter. Exact least-squares searches share a batch."""
        procedure = self.procedure
        try:
            if procedure.search is not None or not all(
                isinstance(fitter, LinearFitter) and has_full_rank(fitter.factor) and fitter.factor.residual_df > 0
                for fitter in fitters
            ):
                return [self._search_by_size(fitter).columns for fitter in fitters]
        except TooFewRowsError as error:
            raise TooFewRowsError(f"{error} Cross-validation holds rows out; more folds hold out fewer.") from None
        space = procedure.space
        factors = stack_factors([fitter.factor for fitter in fitters])
        models = find_best_models_batch(factors, space, procedure.criterion, True, procedure.max_nodes, self.folds)
        # A size without a model has an empty mask, which is a model only if no term is forced in.
        is_model = models.any(2) | ((np.arange(models.shape[1]) == 0) & ~space.forced_in.any())
        return [terms[mask][:, space.column_terms] for terms, mask in zip(models, is_model, strict=True)]

    def _predict_folds(
        self, trainings: list[Fitter], held_outs: list[RegressionData], result: SearchResult
    ) -> list[np.ndarray]:
        """Return each fold's held-out linear predictors, for its counterpart of each model of `result`."""
        folds = zip(trainings, held_outs, strict=True)
        if isinstance(search := self.procedure.search, LassoSearch) and result.path is not None:
            search = replace(search, penalties=result.path.penalties[result.path.gammas == 1])
            return [
                search.fit_path(training, self.procedure.space, is_truncated=False).compute_linear_predictors(held_out)
                for training, held_out in folds
            ]
        return [
            _predict_by_size(training, columns, held_out, result.columns.sum(1))
            for (training, held_out), columns in zip(folds, self._search_training_sets(trainings), strict=True)
        ]

    def _compute_unit_losses(self, fitter: Fitter, result: SearchResult) -> tuple[np.ndarray, np.ndarray]:
        """Return the folds x models mean losses, and the weight of each fold."""
        if self.folds > (unit_count := fitter.unit_count):
            units = "rows" if unit_count == len(fitter.cases.y) else "sampling units"
            raise InputError(f"folds={self.folds} exceeds the {unit_count:,} {units}. Use at most folds={unit_count}.")
        row_to_fold = fitter.assign_folds(np.random.default_rng(self.seed), self.folds)
        losses: list[np.ndarray] = []
        batch_size = _BATCH_ELEMENT_COUNT // (fitter.cases.x.size + 1) + 1
        with track_progress("Cross-validation", self.folds) as report:
            for folds in batched(range(self.folds), batch_size):
                trainings = [fitter.select_rows(np.flatnonzero(row_to_fold != fold)) for fold in folds]
                held_outs = [fitter.cases.take_rows(np.flatnonzero(row_to_fold == fold)) for fold in folds]
                for fold, linear in zip(held_outs, self._predict_folds(trainings, held_outs, result), strict=True):
                    losses.append(np.average(fitter.unit_deviance(fold.y, linear), axis=1, weights=fold.weights))
                report(len(losses))
        return np.array(losses), np.bincount(row_to_fold, fitter.cases.weights)

    def _score_models(self, fitter: Fitter) -> SearchResult:
        result = self._search_by_size(fitter)
        losses, weights = self._compute_unit_losses(fitter, result)
        with np.errstate(all="ignore"):
            scores = np.average(losses, axis=0, weights=weights)
            errors = np.sqrt(np.average((losses - scores) ** 2, axis=0, weights=weights) / (len(losses) - 1))
        chosen = int(np.where(np.isnan(scores), np.inf, scores).argmin())
        return result._replace(scores=scores, chosen=chosen, criterion=None, score_errors=errors)

    def replace_search(self, **changes: Any) -> Self:
        """Return the same tuning of a procedure with other values of its fields."""
        return replace(self, procedure=self.procedure.replace_search(**changes))

    def run(self, fitter: Fitter) -> SearchResult:
        """Return one model of each size, or of each penalty, scored by its mean held-out loss."""
        search, space = self.procedure.search, self.procedure.space
        if not isinstance(search, SplicingSearch):
            return self._score_models(fitter)
        forced_size, size_limit = space.forced_size, search.get_size_limit(fitter, space)
        free_size = (
            size_limit if self.procedure.by_size else _INITIAL_SPLICING_SIZE + int(space.widths.max(initial=0)) - 1
        )
        while True:
            limited_search = replace(search, max_size=min(forced_size + free_size, size_limit))
            result = self.replace_search(search=limited_search)._score_models(fitter)
            is_interior = result.columns[result.chosen].sum() - forced_size <= 0.75 * free_size
            if is_interior or limited_search.max_size == size_limit:
                return result
            free_size *= 2


@dataclass(frozen=True)
class Validation(CrossValidation):
    """A procedure whose model size or penalty is selected on a single fold, which is another table.

    Attributes:
        held_out: The rows of that table.
    """

    held_out: RegressionData

    def _compute_unit_losses(self, fitter: Fitter, result: SearchResult) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows x models losses, and the weight of each row."""
        x, y, weights, offset = self.held_out
        if result.path is None:
            linear = fitter.linear_predictor(x, offset, fitter.coefficients(result.columns))
        else:
            linear = result.path.compute_linear_predictors(self.held_out)
        return fitter.unit_deviance(y, linear).T, np.ones(len(y)) if weights is None else weights
