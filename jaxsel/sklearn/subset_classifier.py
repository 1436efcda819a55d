"""Logistic regression on the features that `select` or `vote` selects."""

import warnings
from itertools import compress
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.multiclass import check_classification_targets

from jaxsel._analysis.glm_diagnostics import CompleteSeparationError
from jaxsel._core.errors import InputError
from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.entry_points import entry_point
from jaxsel._runtime.precision import compute_context
from jaxsel.regression.glm.family import Binomial
from jaxsel.regression.glm.fitter import GlmFitter
from jaxsel.regression.glm.separation import find_separation
from jaxsel.regression.linear.factor import find_independent_columns
from jaxsel.sklearn.subset_estimators import SubsetEstimator
from jaxsel.sklearn.training_data import TrainingData


class SubsetClassifier(ClassifierMixin, SubsetEstimator):
    """Logistic regression for two classes, on the features that `select` or `vote` selects.

    It has the options of `SubsetSelector`. If the selected features separate the classes, no maximum-likelihood
    estimate exists. A cross-validation fold must still predict, so `fit` issues a warning that names those features,
    and uses Firth's penalised estimate.

    Attributes:
        classes_: The two labels. The second is the event.
        support_: A mask of the selected features.
        coef_: The log odds ratios, with 0 for unselected features. Its shape is (1, n_features).
        intercept_: The intercept. Its shape is (1,).
        separated_: Whether the selected features separate the classes.
        result_: The result of `select` or `vote`. None under complete separation with more rows than features.
    """

    _family = "binomial"

    @entry_point("Searching")
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Select the features, and fit them by maximum likelihood.

        Args:
            X: The features.
            y: The labels, of two classes.
            sample_weight: The `weights` of `select`, interpreted by `weight_type`.

        Returns:
            The estimator.
        """
        X, y = self._validate_arrays(X, y, y_numeric=False)
        check_classification_targets(y)
        self.classes_, events = np.unique(y, return_inverse=True)
        if len(self.classes_) > 2:
            raise InputError(
                f"Only binary classification is supported. y has {len(self.classes_):,} classes: merge some, or wrap "
                "this in OneVsRestClassifier."
            )
        training = TrainingData.from_arrays(self, X, events.astype(float), sample_weight)
        arrays = training.arrays
        if not 0 < np.average(arrays.y, weights=arrays.weights) < 1:
            raise InputError("y has one class among the rows of positive weight, so no model can be fitted.")
        try:
            self.support_, self.result_ = self._select_features(training)
        except CompleteSeparationError as error:
            if self.search == "vote":
                raise
            self.support_, self.result_ = training.get_mask(error.terms), None
        self._fit_coefficients(training)
        return self

    def _fit_coefficients(self, training: TrainingData) -> None:
        fitter = GlmFitter(training.take_features(self.support_), Binomial(), intercept=True)
        columns = find_independent_columns(fitter.factor, np.arange(fitter.factor.columns))
        with compute_context():
            separation = find_separation(fitter.solver, columns)
        self.separated_ = separation is not None
        if separation is not None:
            features = ", ".join(compress(compress(training.names, self.support_), separation.columns))
            message = f"Separation: {separation.rows:,} rows are predicted perfectly by {features}. The fit is Firth's."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        coef = fitter.solver.to_data_units @ fitter.estimate_coefficients(columns)
        self.intercept_ = coef[:1]
        self.coef_ = np.zeros((1, len(self.support_)))
        self.coef_[0, self.support_] = coef[1:]

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the linear predictor.

        Args:
            X: The features.

        Returns:
            Each row's log odds of the second class.
        """
        return self._compute_linear_predictor(X)

    @use_numpy()
    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the probabilities of the classes.

        Args:
            X: The features.

        Returns:
            A column for each of `classes_`.
        """
        return Binomial().mean(np.outer(self.decision_function(X), [-1, 1]))

    def predict(self, X: Any) -> np.ndarray:
        """Predict the class.

        Args:
            X: The features.

        Returns:
            The more probable label for each row.
        """
        is_event = self.decision_function(X) > 0
        return self.classes_[is_event.astype(int)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags
