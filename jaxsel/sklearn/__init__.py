"""jaxsel as scikit-learn estimators."""

from jaxsel._core.extras import import_extra

import_extra("sklearn", "sklearn", "jaxsel.sklearn")

from jaxsel.sklearn.averaged_regressor import AveragedRegressor  # noqa: E402
from jaxsel.sklearn.subset_classifier import SubsetClassifier  # noqa: E402
from jaxsel.sklearn.subset_estimators import SubsetRegressor, SubsetSelector  # noqa: E402

__all__ = ["AveragedRegressor", "SubsetClassifier", "SubsetRegressor", "SubsetSelector"]
