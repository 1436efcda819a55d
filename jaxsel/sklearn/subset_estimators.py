"""`select` and `vote` as a scikit-learn feature selector and regressor."""

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.validation import check_is_fitted

from jaxsel._api.select import search_problem
from jaxsel._inputs.column_checks import PerfectFitError
from jaxsel._inputs.problem_options import build_problem
from jaxsel._inputs.selection_options import SelectionOptions
from jaxsel._runtime.entry_points import entry_point
from jaxsel.sklearn.linear_estimator import LinearEstimator
from jaxsel.sklearn.training_data import TrainingData, select_independent_columns


class SubsetEstimator(LinearEstimator):
    """The options and the feature selection that the subset estimators share."""

    _family = "gaussian"

    def __init__(
        self,
        search: Any = "auto",
        *,
        criterion: Any = "auto",
        coef_penalty: float = 0.0,
        max_size: int | None = None,
        force_in: Any = None,
        rule: str = "borda",
        penalty: float = 1.0,
        prior: Any = None,
        draws: int = 2000,
        seed: int = 0,
        weight_type: str = "precision",
    ) -> None:
        self.search = search
        self.criterion = criterion
        self.coef_penalty = coef_penalty
        self.max_size = max_size
        self.force_in = force_in
        self.rule = rule
        self.penalty = penalty
        self.prior = prior
        self.draws = draws
        self.seed = seed
        self.weight_type = weight_type

    def _run_search(self, training: TrainingData, search: Any, criterion: Any, coef_penalty: float = 0.0) -> Any:
        forced = training.build_mask(self.force_in)
        options = training.build_options(self.weight_type, forced, family=self._family, max_size=self.max_size)
        problem = build_problem(training.formula, training.table, options)
        seed = self.seed if criterion == "cv" or (search, criterion) == ("lasso", "auto") else 0
        return search_problem(
            problem, SelectionOptions(search=search, criterion=criterion, coef_penalty=coef_penalty, seed=seed)
        )

    def _run_vote(self, training: TrainingData, independent_columns: np.ndarray) -> Any:
        from jaxsel._api.vote import vote

        return vote(
            training.formula,
            training.select_features(independent_columns),
            family=self._family,
            rules=[self.rule],
            draws=self.draws,
            seed=self.seed,
            penalty=self.penalty,
            prior=self.prior,
            weights=training.weights,
            weight_type=None if training.weights is None else self.weight_type,
            force_in=training.get_labels(training.build_mask(self.force_in) & independent_columns),
            max_size=self.max_size,
        )

    def _search_features(self, training: TrainingData, *options: Any) -> tuple[np.ndarray, Any]:
        """Return the mask of the features that `_run_search` selects, and its result unless they fit exactly."""
        try:
            result = self._run_search(training, *options)
        except PerfectFitError as error:
            return training.build_mask(self.force_in) | training.get_mask(error.columns), None
        return training.get_mask(result.terms), result

    def _select_features(self, training: TrainingData) -> tuple[np.ndarray, Any]:
        """Return the mask of selected features, and the result of `select` or `vote` if either ran."""
        forced = training.build_mask(self.force_in)
        candidates, is_constant, is_saturated, exact_support = training.fit_all_features(forced)
        if exact_support is not None:
            # A criterion is undefined for a zero residual, so the support of the exact fit is selected.
            support = forced | exact_support
            if not exact_support.any() or self.max_size is None or support.sum() <= self.max_size:
                return support, None
        if is_saturated:
            training = training.merge_duplicates()
        if self.search != "vote":
            return self._search_features(training, self.search, self.criterion, self.coef_penalty)
        # A vote requires a unique full fit, so a search first decides which aliased features to keep.
        if is_saturated or not (candidates | is_constant).all():
            preferred, result = self._search_features(training, "auto", "auto")
            if result is None:
                return preferred, None
            candidates = forced | preferred if is_saturated else np.ones(len(forced), bool)
            masks = forced[candidates], preferred[candidates], ~forced[candidates]
            candidates[candidates] = select_independent_columns(training.factorise(candidates), *masks)
        result = self._run_vote(training, candidates)
        return forced | training.get_mask(result.fit(self.rule).terms), result

    @entry_point("Searching")
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Select the features, and fit them by least squares.

        Args:
            X: The features: a table, an array, or a sparse matrix, which is made dense.
            y: The response.
            sample_weight: The `weights` of `select`, interpreted by `weight_type`.

        Returns:
            The estimator.
        """
        training = self._build_training_data(X, y, sample_weight)
        self.support_, self.result_ = self._select_features(training)
        self.intercept_, self.coef_ = training.fit_least_squares(self.support_)
        return self


class SubsetSelector(SelectorMixin, SubsetEstimator):
    """Keep the features that `select` or `vote` selects.

    Constant and aliased features are allowed, because a cross-validation fold may have them.

    Args:
        search: A `search` of `select`, or "vote" for the winner of `vote` under `rule`. If there are too few rows
            for the full model, a vote is among the features that the default search selects.
        criterion: As in `select`.
        coef_penalty: As in `select`.
        max_size: The maximum number of features to keep.
        force_in: Features to always keep, by name or index.
        rule: The voting rule.
        penalty: As in `vote`.
        prior: As in `vote`.
        draws: As in `vote`.
        seed: The random seed for the draws of a vote, or for the folds of cross-validation.
        weight_type: The meaning of `sample_weight`, as in `select`.

    Attributes:
        support_: A mask of the selected features.
        coef_: The slopes, with 0 for unselected features.
        intercept_: The intercept.
        result_: The result of `select` or `vote`. None if the response is constant or is fitted exactly.
    """

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        return self.support_


class SubsetRegressor(RegressorMixin, SubsetEstimator):
    """Least squares on the features that `select` or `vote` selects. It has the options of `SubsetSelector`."""

    def predict(self, X: Any) -> np.ndarray:
        """Predict the response.

        Args:
            X: The features.

        Returns:
            The fitted mean of each row.
        """
        return self._compute_linear_predictor(X)
