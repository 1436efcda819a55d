"""Model averaging as a scikit-learn regressor."""

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from jaxsel._api.average import average_problem
from jaxsel._inputs.problem_options import build_problem
from jaxsel._runtime.entry_points import entry_point
from jaxsel.sklearn.linear_estimator import LinearEstimator
from jaxsel.sklearn.training_data import TrainingData


class AveragedRegressor(RegressorMixin, LinearEstimator):
    """Linear regression averaged over the subsets of the features, as in `jaxsel.average`.

    Constant and aliased features are allowed, because a cross-validation fold may have them. No model contains a
    constant feature or an aliased set.

    Args:
        prior: As in `average`.
        criterion: As in `average`.
        model_prior: As in `average`. A list of probabilities follows the order of the features.
        max_size: The maximum number of features in a model.
        force_in: Features to include in every model, by name or index.
        method: As in `average`.
        seed: The random seed, if the models are sampled.
        weight_type: The meaning of `sample_weight`, as in `average`.

    Attributes:
        coef_: The averaged slopes.
        intercept_: The averaged intercept.
        inclusion_: The posterior probability that each feature is in the model.
        result_: The result of `average`. None if the response is constant or is fitted exactly.
    """

    def __init__(
        self,
        prior: Any = "hyper-g/n",
        *,
        criterion: Any = None,
        model_prior: Any = "auto",
        max_size: int | None = None,
        force_in: Any = None,
        method: str = "auto",
        seed: int = 0,
        weight_type: str = "precision",
    ) -> None:
        self.prior = prior
        self.criterion = criterion
        self.model_prior = model_prior
        self.max_size = max_size
        self.force_in = force_in
        self.method = method
        self.seed = seed
        self.weight_type = weight_type

    def _run_average(self, training: TrainingData, is_constant: np.ndarray) -> Any:
        forced = training.build_mask(self.force_in) & ~is_constant
        options = training.build_options(
            self.weight_type, forced, force_out=training.get_labels(is_constant), max_size=self.max_size
        )
        problem = build_problem(training.formula, training.table, options)
        return average_problem(
            problem,
            prior=self.prior,
            criterion=self.criterion,
            model_prior=self.model_prior,
            method=self.method,
            seed=self.seed,
        )

    @entry_point("Averaging")
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Compute the probabilities of the models, and average their coefficients.

        Args:
            X: The features.
            y: The response.
            sample_weight: The `weights` of `average`, interpreted by `weight_type`.

        Returns:
            The estimator.
        """
        training = self._build_training_data(X, y, sample_weight)
        _, is_constant, is_saturated, exact_support = training.fit_all_features(training.build_mask(None))
        if exact_support is not None:
            self.result_, self.inclusion_ = None, exact_support.astype(float)
            self.intercept_, self.coef_ = training.fit_least_squares(exact_support)
            return self
        self.result_ = self._run_average(training.merge_duplicates() if is_saturated else training, is_constant)
        self.inclusion_ = self.result_.inclusion.to_numpy()
        self.intercept_, self.coef_ = float(self.result_.coef.iloc[0]), self.result_.coef.to_numpy()[1:]
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the response.

        Args:
            X: The features.

        Returns:
            The mean of each row, averaged over the models.
        """
        return self._compute_linear_predictor(X)
