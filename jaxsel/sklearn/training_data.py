"""Convert scikit-learn's arrays to the formula and table of a regression, keeping the feature names."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from jaxsel._core.errors import InputError, build_unknown_name_error, validate_integer
from jaxsel._formula.encoding import check_design_size
from jaxsel._formula.expansion import MAX_WIDE_COLUMNS
from jaxsel._formula.parsing import Formula
from jaxsel._inputs.column_checks import find_constant_columns
from jaxsel._inputs.problem import is_wide
from jaxsel._inputs.problem_options import ProblemOptions
from jaxsel._runtime.compat import validate_sample_weight
from jaxsel.regression.linear.factor import Factor, find_independent_columns, fit_standardised, least_squares
from jaxsel.regression.selection.fitter import RegressionData
from jaxsel.regression.selection.linear_fitter import LinearFitter

_EXACT_FIT_TOLERANCE = 1e-24
"""A residual below this fraction of the response's variance is rounding error."""
_ZERO_SLOPE_TOLERANCE = 1e-9
"""In an exact fit, a standardised slope below this magnitude is rounding error."""


def select_independent_columns(factor: Factor, *masks: np.ndarray) -> np.ndarray:
    """Return a mask of linearly independent columns from `masks`. Earlier masks have priority."""
    order = np.concatenate([np.flatnonzero(mask) for mask in masks])
    return find_independent_columns(factor, np.array(list(dict.fromkeys(order)), int))


class FullFit(NamedTuple):
    """The least-squares fit of all features.

    Attributes:
        is_independent: A mask of a largest set of linearly independent features.
        is_constant: A mask of the constant features.
        is_saturated: Whether those features would interpolate any response.
        exact_support: If they fit the response exactly and are not saturated, the mask of the nonzero slopes.
    """

    is_independent: np.ndarray
    is_constant: np.ndarray
    is_saturated: bool
    exact_support: np.ndarray | None


class TrainingData(NamedTuple):
    """The arguments of an estimator's `fit`.

    Attributes:
        formula: The regression of the response on every feature.
        table: The features and the response.
        weights: The sample weights, or None.
        names: The feature names. Unnamed features are x0, x1 and so on.
        labels: The term label of each feature: its name, quoted if necessary.
    """

    formula: str
    table: pd.DataFrame
    weights: np.ndarray | None
    names: list[str]
    labels: list[str]

    @classmethod
    def from_arrays(cls, estimator: Any, x: Any, y: np.ndarray, sample_weight: Any) -> "TrainingData":
        """Convert the arrays that `validate_data(estimator, ...)` returned. A sparse `x` is made dense."""
        check_design_size(x.shape[0], x.shape[1], MAX_WIDE_COLUMNS)
        names = list(getattr(estimator, "feature_names_in_", [f"x{j}" for j in range(x.shape[1])]))
        response = "y"
        while response in names:
            response += "_"
        values = np.zeros((len(y), len(names) + 1), order="F")
        if issparse(x):
            x.toarray(out=values[:, :-1])
        else:
            values[:, :-1] = x
        values[:, -1] = y
        table = pd.DataFrame(values, columns=[*names, response], copy=False)
        weights = None if sample_weight is None else validate_sample_weight(sample_weight, x)
        if weights is not None and not weights.any():
            raise InputError("sample_weight is zero in every row. Give some rows a positive weight.")
        formula = f"{response} ~ ."
        return cls(formula, table, weights, names, Formula(formula, table.columns).labels)

    @property
    def arrays(self) -> RegressionData:
        """The features, the response and the weights as arrays."""
        values = self.table.to_numpy()
        return RegressionData(values[:, :-1], values[:, -1], self.weights)

    @property
    def row_count(self) -> int:
        """The number of rows of positive weight."""
        return len(self.table) if self.weights is None else int(np.count_nonzero(self.weights))

    def take_features(self, mask: np.ndarray) -> RegressionData:
        """Return `arrays` with only the features in `mask`."""
        arrays = self.arrays
        return arrays if mask.all() else arrays._replace(x=arrays.x[:, mask])

    def factorise(self, mask: np.ndarray) -> Factor:
        """Factorise the regression on the features in `mask`."""
        return LinearFitter.from_data(self.take_features(mask), intercept=True).factor

    def fit_all_features(self, forced: np.ndarray) -> FullFit:
        """Fit the full model, with priority for the features in `forced`. A wide table is taken to be saturated."""
        no_features = np.zeros_like(forced)
        if find_constant_columns(self.factorise(no_features))[-1]:
            return FullFit(no_features, no_features, False, no_features)
        if is_wide(self.row_count, len(self.names)):
            return FullFit(no_features, no_features, True, None)
        factor = self.factorise(~no_features)
        is_independent = select_independent_columns(factor, forced, ~forced)
        slopes, residual = fit_standardised(factor, is_independent)
        is_exact = bool(residual < _EXACT_FIT_TOLERANCE)
        is_saturated = is_exact and self.merge_duplicates().row_count <= int(is_independent.sum()) + 1
        support = np.abs(slopes) > _ZERO_SLOPE_TOLERANCE if is_exact and not is_saturated else None
        return FullFit(is_independent, find_constant_columns(factor)[:-1], is_saturated, support)

    def fit_least_squares(self, mask: np.ndarray) -> tuple[float, np.ndarray]:
        """Fit the features in `mask`. Returns the intercept, and the slopes of all features."""
        factor = self.factorise(mask)
        is_independent = find_independent_columns(factor, np.arange(factor.columns))
        coefficients, _ = least_squares(factor, is_independent, with_zeros=True)
        slopes = np.zeros(len(mask))
        slopes[mask] = coefficients[1:]
        return float(coefficients[0]), slopes

    def build_options(self, weight_type: str, forced: np.ndarray, **options: Any) -> ProblemOptions:
        """Add the weights, and the features in the mask `forced`, to other `options` of a regression."""
        used_weight_type = None if self.weights is None else weight_type
        return ProblemOptions(
            weights=self.weights, weight_type=used_weight_type, force_in=self.get_labels(forced), **options
        )

    def merge_duplicates(self) -> "TrainingData":
        """Merge identical rows, and sum their weights."""
        weights = np.ones(len(self.table)) if self.weights is None else self.weights
        # Adding 0 normalises the sign of zero, so that equal rows have equal bytes.
        values = np.add(self.table.to_numpy()[weights > 0], 0, order="C")
        keys = values.view(f"V{values.strides[0]}")[:, 0]
        _, first_rows, rows = np.unique(keys, return_index=True, return_inverse=True)
        if len(first_rows) == len(rows):
            return self
        table = pd.DataFrame(values[first_rows], columns=self.table.columns)
        return self._replace(table=table, weights=np.bincount(rows, weights[weights > 0]))

    def build_mask(self, features: str | int | Sequence[str | int] | None) -> np.ndarray:
        """Build the mask of `features`, which are names or indices."""
        mask = np.zeros(len(self.names), bool)
        for feature in [] if features is None else np.ravel(np.array(features, object)):
            if isinstance(feature, str) and feature not in self.names:
                raise build_unknown_name_error("feature", feature, self.names)
            index = self.names.index(feature) if isinstance(feature, str) else feature
            mask[validate_integer("A feature index", index, 0, len(mask) - 1)] = True
        return mask

    def get_labels(self, mask: np.ndarray) -> list[str]:
        """Return the term labels of the features in `mask`."""
        return [self.labels[index] for index in np.flatnonzero(mask)]

    def get_mask(self, labels: Iterable[str]) -> np.ndarray:
        """Return the mask of the features with the term labels `labels`."""
        return pd.Index(self.labels).isin(labels)

    def select_features(self, mask: np.ndarray) -> pd.DataFrame:
        """Return the table of the features in `mask` and the response."""
        return self.table.loc[:, np.append(mask, True)]
