"""A generalised linear model, built from a formula and a table, with a validated response and weights."""

from typing import Any

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError
from jaxsel._formula.expansion import MAX_WIDE_COLUMNS
from jaxsel._formula.model_matrix import ModelMatrix, build_model_matrix
from jaxsel._inputs.aggregation import is_contingency_table, is_frequency_table
from jaxsel._inputs.options import is_integer
from jaxsel._inputs.problem import Problem
from jaxsel._io.cells import format_row
from jaxsel.regression.glm.family import FAMILIES, Binomial, Family, Gaussian, Poisson
from jaxsel.regression.glm.fitter import GlmFitter
from jaxsel.regression.glm.sampling import SamplingDesign
from jaxsel.regression.selection.fitter import RegressionData


class GlmProblem(Problem):
    """A `Problem` whose models are fitted by maximum likelihood. Weights multiply each row's deviance.

    Args:
        family: The family. `Gaussian` requires a `SurveyProblem`.
        formula: A formula with one response, and optionally offsets.
        data: A table or a file path.
        weights: A column name, or a value for each row.
        **options: The keyword arguments of `Problem`.
    """

    fitter: GlmFitter
    design: SamplingDesign | None = None

    def __init__(self, family: Family, formula: str, data: Any, weights: Any = None, **options: Any) -> None:
        self.family = family
        super().__init__(formula, data, weights, **options)

    @property
    def family_name(self) -> str:
        """The option value of a built-in family, or the class name of a custom one."""
        names = {type(family): name for name, family in FAMILIES.items()}
        return names.get(type(self.family), type(self.family).__name__)

    @property
    def scoring_option(self) -> str:
        """The option that caused scoring by deviance, for error messages."""
        return 'weight_type="sampling"' if type(self.family) is Gaussian else f"the {self.family_name} family"

    @property
    def is_binomial(self) -> bool:
        """Whether the response is binary or a proportion of trials, under any link."""
        return self.family.support == Binomial.support

    @property
    def event(self) -> Any:
        """The value of a binary response whose probability is modelled. None for any other response."""
        if self.matrix.response_levels is not None:
            return self.matrix.response_levels[1]
        return 1 if self.is_binomial and self.matrix.trials is None and is_integer(self.matrix.y).all() else None

    def _build_matrix(self, table: pd.DataFrame, rows: np.ndarray | None) -> ModelMatrix:
        response: Any = "binomial" if self.is_binomial else "number"
        return build_model_matrix(
            self.formula, table, response=response, rows=rows, allows_offset=True, max_columns=MAX_WIDE_COLUMNS
        )

    @property
    def _has_proportions(self) -> bool:
        """Whether the response is a proportion, whose trial counts can come only from the weights."""
        return self.is_binomial and self.matrix.trials is None and self.event is None

    def _infer_weight_type(self, table: pd.DataFrame, weights: np.ndarray) -> str:
        """Raise unless the type is unambiguous, because the scale of the weights determines the standard errors."""
        self._check_response(weights)
        is_rate = isinstance(self.family, Poisson) and not is_integer(self.matrix.y).all()
        if is_rate or (weights == 1).all():
            return "precision"
        if is_integer(weights).all() and (
            self._has_proportions or is_frequency_table(table, self.weights_name, self.matrix)
        ):
            return "frequency"
        name = f"The weights '{self.weights_name}'" if self.weights_name else "The weights"
        raise InputError(
            f"{name} need a weight_type in the {self.family_name} family, since it determines the standard errors and "
            'the selected terms. Use weight_type="sampling" for survey weights, "frequency" for counts of identical '
            'rows, or "precision" for weights that divide each row\'s variance, such as exposures.'
        )

    def _set_frequencies(self, weights: np.ndarray) -> None:
        super()._set_frequencies(weights)
        if self._has_proportions:
            # The weights count the trials within a row, and no row is repeated.
            self.frequencies, self.rows = None, len(weights)

    def _count_observations(self, weights: np.ndarray | None) -> np.ndarray | None:
        """Return each row's contribution to the n of a criterion, or None if it is 1. `weights` include trials."""
        if self.weight_type == "sampling":
            return None
        if self.weight_type == "frequency":
            return weights
        matrix = self.matrix
        if not isinstance(self.family, Poisson):
            return matrix.trials
        if self.parent is not None:
            # A subset of the terms may cross-classify the rows by accident.
            return None if self.parent.is_wide else self.parent._count_observations(weights)
        # A table of rates does not classify individuals, so each cell is one observation unless there are few cells.
        has_exposure = matrix.offset is not None or weights is not None
        if (has_exposure and 2 * matrix.x.shape[1] < len(matrix.x)) or not is_contingency_table(matrix):
            return None
        return matrix.y * (1 if weights is None else weights)

    def _repeat_rows(self, rows: np.ndarray) -> GlmFitter:
        cases = self.fitter.cases._replace(weights=self.matrix.trials).take_rows(rows)
        return GlmFitter(cases, self.family, self.formula.intercept, cases.weights)

    @property
    def needs_corrected_penalty(self) -> bool:
        """False for a Poisson model, which estimates no variance, if the full model has residual degrees of freedom."""
        return (
            not isinstance(self.family, Poisson) or self.column_count + self.formula.intercept >= self.observation_count
        )

    def _check_rows(self, is_invalid: np.ndarray, rule: str, hint: str) -> None:
        if is_invalid.any():
            first = int(is_invalid.argmax())
            row = format_row(int(np.flatnonzero(self.matrix.is_used)[first]))
            raise InputError(
                f"{rule}, but '{self.formula.response_label}' is {self.matrix.y[first]:g} in {row}. {hint}"
            )

    def _check_response(self, weights: np.ndarray | None) -> None:
        y = self.matrix.y
        minimum, maximum = self.family.support
        is_outside = (y < minimum) | (y > maximum)
        if y.min() == y.max():
            raise InputError(
                f"The response '{self.formula.response_label}' has one value, {y[0]:g}, so no model can be fitted."
            )
        if self.is_binomial:
            # A proportion requires weights, which give its trial count.
            is_invalid = is_outside | (~is_integer(y) & (weights is None))
            source = self.formula.format_source(self.formula.response)
            hint = (
                f"Name the event, as in I({source} == {y.max():g}). For successes out of trials, write "
                "cbind(successes, failures), or pass the proportion with the trials as weights."
            )
            self._check_rows(is_invalid, "A binomial response is 0 or 1, true or false, or one of two labels", hint)
        elif isinstance(self.family, Poisson):
            self._check_rows(is_outside, "A count cannot be negative", "Leave a missing value empty.")
            exposures = weights if weights is not None and self.weight_type in (None, "precision") else 1
            is_count = is_integer(y) | is_integer(y * exposures)
            hint = "For a rate, use the count as the response and add offset(log(exposure))."
            self._check_rows(~is_count, "A count must be an integer", hint)
        else:
            rule = f"A response of the {self.family_name} family must be from {minimum:g} to {maximum:g}"
            self._check_rows(is_outside, rule, "Correct it, or leave it empty.")

    def _build_fitter(self, weights: np.ndarray | None) -> GlmFitter:
        matrix = self.matrix
        if matrix.trials is not None:
            weights = matrix.trials if weights is None else weights * matrix.trials
        self._check_response(weights)
        cases = RegressionData(matrix.x, matrix.y.copy(), weights, matrix.offset)
        counts = self._count_observations(weights)
        return GlmFitter(cases, self.family, self.formula.intercept, counts, self.design)

    def _check_perfect_fit(self) -> None:
        """Allow a perfect fit if the dispersion is known. Separation is checked after fitting."""
        if type(self.family) is Gaussian:
            super()._check_perfect_fit()
