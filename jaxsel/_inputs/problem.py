"""A least-squares regression, built from a formula and a table, validated and factorised."""

__lazy_modules__ = ["jaxsel.regression.column_moments", "jaxsel.regression.selection.wide_fitter"]

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError
from jaxsel._formula.expansion import MAX_DESIGN_COLUMNS, MAX_WIDE_COLUMNS
from jaxsel._formula.model_matrix import ModelMatrix, build_model_matrix
from jaxsel._formula.parsing import Formula
from jaxsel._inputs.column_checks import (
    check_independent_columns,
    check_nonzero_residual,
    check_varying_terms,
    find_constant_columns,
)
from jaxsel._inputs.options import build_model_space, is_integer, parse_weights, validate_weight_type
from jaxsel._io.cells import format_row
from jaxsel._io.read import to_dataframe
from jaxsel.regression.column_moments import ColumnMoments
from jaxsel.regression.glm.family import Family, Gaussian
from jaxsel.regression.linear.factor import Factor
from jaxsel.regression.selection.fitter import Fitter, RegressionData
from jaxsel.regression.selection.linear_fitter import LinearFitter
from jaxsel.regression.selection.wide_fitter import WideFitter, get_column_moments
from jaxsel.regression.space import ModelSpace

_MAX_EXPANDED_ELEMENTS = 10**8
_MAX_NARROW_COLUMNS = 256
"""Up to this many columns, a factor costs little whatever the number of rows."""


def is_wide(row_count: int, column_count: int) -> bool:
    """Return whether a columns x columns factor of a design would be wasteful or too large."""
    return column_count > min(max(row_count - 1, _MAX_NARROW_COLUMNS), MAX_DESIGN_COLUMNS)


class Problem:
    """The models of one formula on one table. Rows with a missing value or a weight of 0 are dropped for all models.

    Args:
        formula: A formula with one response, and optionally offsets.
        data: A table or a file path.
        weights: A column name, or a value for each row.
        weight_type: One of `WEIGHT_TYPES`, or None for the default. "sampling" requires a `GlmProblem`.
        reserved_columns: Columns that `.` excludes, in addition to the response and the weights.
        **constraints: The keyword arguments of `build_model_space`.

    Attributes:
        formula: The parsed formula.
        matrix: The design matrix, the response and the offset.
        encoding: The names and terms of the design columns.
        space: The allowed models.
        hierarchy: As passed.
        family: The family of the response.
        is_wide: Whether `fitter` and `factor`, which hold a columns x columns matrix, are built only on demand.
        parent: The problem whose `take_terms` returned this one, or None.
        parent_terms: The indices of the terms in `parent`, or None.
        rows: The number of rows in use, each multiplied by its frequency weight.
        observation_count: The n of a criterion. It equals `rows` unless rows are grouped trials or table cells.
        n_dropped: The number of dropped rows.
        index: The index labels of the rows in use.
        weight_type: One of `WEIGHT_TYPES`, or None without weights.
        frequencies: The frequency weight of each row in use, or None.
        weights_name: The column name of the weights, or None if they were passed as values.
    """

    family: Family = Gaussian()
    parent: Self | None = None
    parent_terms: np.ndarray | None = None

    def __init__(
        self,
        formula: str,
        data: Any,
        weights: Any = None,
        *,
        weight_type: str | None = None,
        reserved_columns: Sequence[str] = (),
        **constraints: Any,
    ) -> None:
        self.weight_type = validate_weight_type(weight_type, weights)
        table = to_dataframe(data)
        self.weights_name = weights if isinstance(weights, str) else None
        self.formula = Formula(formula, table.columns, [self.weights_name, *reserved_columns])
        row_weights = None if weights is None else parse_weights(table, weights)
        self.matrix = self._build_matrix(table, None if row_weights is None else row_weights > 0)
        self.encoding = self.matrix.encoding
        self.rows = self.observation_count = len(self.matrix.x)
        self.n_dropped = len(table) - self.rows
        self.index = table.index[self.matrix.is_used] if self.n_dropped else table.index
        self.require_rows(self.formula.intercept + 1, "Any model")
        self.space = build_model_space(self.encoding, **constraints)
        self.hierarchy: bool = constraints.get("hierarchy", True)
        self.frequencies: np.ndarray | None = None
        if row_weights is not None:
            row_weights = row_weights[self.matrix.is_used]
            self.weight_type = self.weight_type or self._infer_weight_type(table, row_weights)
            if self.weight_type == "frequency":
                self._set_frequencies(row_weights)
        self._row_weights = row_weights
        self.is_wide = is_wide(len(self.index), self.column_count) and self.weight_type != "sampling"
        self.observation_count = int(self.scalable_fitter.factor.rows)
        if self.is_wide:
            self._exclude_constant_terms()

    @property
    def column_count(self) -> int:
        """The number of design columns, without the intercept."""
        return len(self.encoding.names)

    @property
    def has_small_full_model(self) -> bool:
        """Whether the full model has a residual degree of freedom, and few enough columns for an exact search."""
        return self.column_count <= min(self.observation_count - self.formula.intercept - 1, _MAX_NARROW_COLUMNS)

    @property
    def has_size_limit(self) -> bool:
        """Whether `max_size` excludes some models, and leaves a residual degree of freedom in the others."""
        space = self.space
        return bool(space.max_size < min(self.column_count, self.observation_count - self.formula.intercept))

    @property
    def may_allow_exact_search(self) -> bool:
        """False if the shape of the problem excludes an exact search, whatever its values."""
        return self.has_small_full_model or self.has_size_limit

    @property
    def is_least_squares(self) -> bool:
        """Whether models are scored by their residual sum of squares, with an unknown variance."""
        return type(self.family) is Gaussian and self.weight_type != "sampling"

    @cached_property
    def fitter(self) -> Fitter:
        """The object that fits and searches the models."""
        if self.column_count > MAX_DESIGN_COLUMNS:
            raise InputError(
                f"The formula makes {self.column_count:,} columns, and the limit for these options is "
                f"{MAX_DESIGN_COLUMNS:,}. Use fewer terms, or the default search or method without survey weights."
            )
        return self._build_fitter(self._row_weights)

    @cached_property
    def factor(self) -> Factor:
        """The QR factor of the design columns and of the response minus its offset."""
        return self.fitter.factor

    @cached_property
    def scalable_fitter(self) -> Fitter:
        """A fitter for any number of columns: a `WideFitter` if the problem is wide, and otherwise `fitter`."""
        if not self.is_wide:
            return self.fitter
        # The copy has no cached fitter, so no reference cycle keeps the design matrix in memory.
        return WideFitter(self.matrix.x, self.space, copy(self)._create_subset_fitter)

    def _create_subset_fitter(self, terms: np.ndarray, repeated_rows: np.ndarray | None = None) -> Fitter:
        problem = self.take_terms(terms)
        return problem.fitter if repeated_rows is None else problem._repeat_rows(repeated_rows)

    @property
    def cases(self) -> RegressionData:
        """The design matrix, the response, the weights and the offset."""
        return self.scalable_fitter.cases

    @cached_property
    def moments(self) -> ColumnMoments:
        """The centre and scale of each design column."""
        return get_column_moments(self.scalable_fitter)

    def _exclude_constant_terms(self) -> None:
        """Force out constant terms. A wide table often has too many of them to remove by name."""
        space = self.space
        if not self.moments.is_varying.all():
            self.space = ModelSpace.of(
                space.widths,
                needs=space.needs,
                force_in=np.flatnonzero(space.forced_in),
                force_out=np.flatnonzero(space.forced_out | (space.free & ~space.terms_with(self.moments.is_varying))),
                max_size=int(space.max_size),
            )

    def take_terms(self, terms: np.ndarray) -> Self:
        """Return the problem of the same rows with only some terms. Its columns may be aliased.

        Args:
            terms: Ascending term indices, which include their prerequisites.
        """
        problem = copy(self)
        for name in list(vars(problem)):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(problem, name)
        problem.parent, problem.parent_terms, problem.is_wide = self, terms, False
        problem.encoding = self.encoding.take_terms(terms)
        problem.formula = problem.encoding.formula
        x = self.matrix.x.T[self.space.columns_of(terms)].T
        problem.matrix = self.matrix._replace(encoding=problem.encoding, x=x)
        problem.space = self.space.take_terms(terms)
        return problem

    def _infer_weight_type(self, table: pd.DataFrame, weights: np.ndarray) -> str:
        """Return the default `weight_type` for the `weights` of the rows in use."""
        return "precision"

    def _set_frequencies(self, weights: np.ndarray) -> None:
        if not (is_valid := is_integer(weights)).all():
            first = int(is_valid.argmin())
            raise InputError(
                f'weight_type="frequency" needs integer weights, but the weight is {weights[first]:g} in '
                f"{format_row(int(np.flatnonzero(self.matrix.is_used)[first]))}. For survey weights, use "
                'weight_type="sampling".'
            )
        self.frequencies = weights.round()
        self.rows = int(self.frequencies.sum())

    def expand_frequencies(self) -> Self:
        """Return a copy with each row repeated by its frequency weight, for computations on individual rows."""
        if self.frequencies is None:
            return self
        if self.rows * (self.column_count + 1) > _MAX_EXPANDED_ELEMENTS:
            raise InputError(
                f"This operation expands the frequency weights to {self.rows:,} rows, and the limit is "
                f"{_MAX_EXPANDED_ELEMENTS:,} rows times columns. If they are survey weights, use "
                'weight_type="sampling".'
            )
        rows = np.repeat(np.arange(len(self.frequencies)), self.frequencies.astype(int))
        expanded = copy(self)
        expanded.frequencies = None
        expanded.index = self.index[rows]
        if self.column_count <= MAX_DESIGN_COLUMNS:
            expanded.fitter = expanded.scalable_fitter = self._repeat_rows(rows)
        if self.is_wide:
            x = self.matrix.x.T.take(rows, axis=1).T
            expanded.scalable_fitter = WideFitter(
                x, self.space, partial(self._create_subset_fitter, repeated_rows=rows)
            )
        return expanded

    def _repeat_rows(self, rows: np.ndarray) -> Fitter:
        """Build a fitter for the row indices in `rows`, without frequency weights."""
        return LinearFitter.from_data(self.fitter.cases._replace(weights=None).take_rows(rows), self.formula.intercept)

    @property
    def needs_corrected_penalty(self) -> bool:
        """Whether a model with nearly as many coefficients as observations can fit noise under any fixed penalty."""
        return True

    def _build_matrix(self, table: pd.DataFrame, rows: np.ndarray | None) -> ModelMatrix:
        """Build the design matrix and the response. `rows` is the mask of positive weights, or None."""
        return build_model_matrix(self.formula, table, rows=rows, allows_offset=True, max_columns=MAX_WIDE_COLUMNS)

    def _build_fitter(self, weights: np.ndarray | None) -> Fitter:
        """Build the fitter, with the `weights` of the rows in use."""
        matrix = self.matrix
        # The response may be a view of the caller's table, and results read it lazily.
        fitter = LinearFitter.from_data(
            RegressionData(matrix.x, matrix.y.copy(), weights, matrix.offset), self.formula.intercept
        )
        if find_constant_columns(fitter.factor)[-1]:
            response = f"'{self.formula.response_label}'" + " minus its offset" * (matrix.offset is not None)
            raise InputError(f"The response {response} is constant, so no model can be fitted.")
        return LinearFitter(replace(fitter.factor, rows=np.asarray(float(self.rows))), fitter.cases)

    @property
    def coefficient_names(self) -> list[str]:
        """The names of the intercept, if any, and of the design columns."""
        return ["Intercept"] * self.formula.intercept + self.encoding.names

    def require_rows(self, minimum: int, subject: str, hint: str = "") -> None:
        """Raise if there are fewer than `minimum` observations. The message names `subject` and any dropped rows."""
        if self.observation_count < minimum:
            column = self.matrix.most_missing_column
            cause = f"; '{column}' has the most missing values" if column else " for a weight of 0"
            dropped = f" ({self.n_dropped:,} more were dropped{cause})"
            raise InputError(
                f"Too few rows. {subject} needs at least {minimum:,}, but there are {self.observation_count:,}"
                f"{dropped if self.n_dropped else ''}. {hint}".strip()
            )

    def require_full_model(self, hint: str = "Use fewer terms.") -> None:
        """Raise unless the full model has a unique least-squares fit and a nonzero residual."""
        count = self.column_count + self.formula.intercept
        self.require_rows(count + 1, f"The full model, with {count:,} coefficients,", hint)
        check_independent_columns(self.factor, self.encoding)
        self._check_perfect_fit()

    def require_searchable(self) -> None:
        """Raise for too few rows, a constant term or a perfect fit. Aliased columns are allowed."""
        space = self.space
        self.require_rows(int(space.widths[space.forced_in].sum()) + self.formula.intercept + 1, "force_in")
        if self.is_wide:
            return
        check_varying_terms(self.factor, self.encoding, space)
        self._check_perfect_fit()

    def check_perfect_model(self, terms: np.ndarray) -> None:
        """Raise if the model with the term mask `terms` has no residual. Without a full model, no earlier check can."""
        self.take_terms(np.flatnonzero(terms))._check_perfect_fit()

    def _check_perfect_fit(self) -> None:
        check_nonzero_residual(self.factor, self.encoding)
