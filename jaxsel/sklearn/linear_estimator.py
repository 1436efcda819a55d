"""The input handling that the scikit-learn estimators share."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxsel.sklearn.training_data import TrainingData


class LinearEstimator(BaseEstimator):
    """A supervised estimator of dense or sparse features, whose `fit` sets `coef_` and `intercept_`."""

    def _validate_arrays(self, X: Any, y: Any, y_numeric: bool = True) -> Any:
        return validate_data(
            self, X, y, accept_sparse="csc", dtype=np.float64, y_numeric=y_numeric, ensure_min_samples=2
        )

    def _build_training_data(self, X: Any, y: Any, sample_weight: Any) -> TrainingData:
        X, y = self._validate_arrays(X, y)
        return TrainingData.from_arrays(self, X, y, sample_weight)

    def _compute_linear_predictor(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, accept_sparse="csr", reset=False) @ np.ravel(self.coef_) + self.intercept_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.sparse = True
        return tags
