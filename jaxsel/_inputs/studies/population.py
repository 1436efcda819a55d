"""The population of a study, with the quantities to estimate and their true values."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, quote_names
from jaxsel._formula.model_matrix import build_model_matrix
from jaxsel._formula.parsing import Formula
from jaxsel._formula.responses import build_response_matrix
from jaxsel._inputs.samples.logistic import read_binary_response
from jaxsel._inputs.samples.options import TableOptions
from jaxsel._inputs.samples.table_request import TableRequest, should_exclude_missing
from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.padding import pad_axis
from jaxsel._runtime.precision import get_float64_hint
from jaxsel.regression.linear.factor import factorise, find_independent_columns, fit_standardised
from jaxsel.survey.frame import Frame
from jaxsel.survey.statistics import Domains, Estimand, Mean, Total
from jaxsel.survey.study.outcomes import Targets
from jaxsel.survey.study.summaries import Truth

MAX_VARIABLE_COUNT = 100
MAX_ESTIMATE_COUNT = 10_000

DEFAULT_TABLE_OPTIONS = TableOptions()
"""The total of each response, without domains."""

_MIN_FLOAT32_EIGENVALUE = 3e-4
_MAX_FLOAT32_OFFSET = 1000
_MIN_RESIDUAL = 1e-12
_ZERO_RESIDUAL_TOLERANCE = 1e-26


class Population:
    """A complete table of units, validated and encoded.

    Args:
        formula: The responses and the candidate terms.
        table: One row per unit.
        reserved: The columns that `.` excludes.
        options: The quantities to estimate, and the confidence level.
        is_binomial: Whether the response must be valid for a logistic model.
        calibrates_without_terms: Whether a formula such as "y ~ 1" calibrates to the population size.

    Attributes:
        values: The design matrix, and the first variable on which models are selected.
        keys: All variables on which models are selected, or None if there is one and it has no missing values.
        targets: The quantities to estimate, or None for the total of one variable.
        labels: The labels of the estimates.
        truth: Their true values.
    """

    def __init__(
        self,
        formula: str,
        table: pd.DataFrame,
        reserved: list[str],
        options: TableOptions = DEFAULT_TABLE_OPTIONS,
        is_binomial: bool = False,
        calibrates_without_terms: bool = False,
    ) -> None:
        if len(table) < 2:
            raise InputError(f"The population has {len(table)} rows. A study requires at least 2.")
        self.data = table
        self.options = options
        self.formula = Formula(formula, table.columns, reserved)
        if not self.formula.responses:
            raise InputError(f'Name the variables to estimate, as in "y {formula}".')
        matrix = build_model_matrix(self.formula, table, response=None, missing="error", table_name="population")
        self.encoding = matrix.encoding
        keys = self._read_keys(is_binomial)
        self.values = matrix.x, np.nan_to_num(keys[:, 0])
        intercept = self.formula.intercept and (calibrates_without_terms or bool(self.formula.terms))
        self.frame = Frame.of(*self.values, intercept=intercept).lengthened()
        self.keys = None if keys.shape[1] == 1 and not np.isnan(keys).any() else self.pad_to_frame(keys)
        with use_numpy():
            self._read_targets(TableRequest(self.formula, table, np.ones(len(table), bool), options))

    @property
    def has_margins(self) -> bool:
        """False if the estimates use the design weights alone."""
        return self.frame.intercept or bool(self.formula.terms)

    def pad_to_frame(self, values: np.ndarray) -> np.ndarray:
        """Pad per-unit `values` to the row count of `frame`."""
        return pad_axis(values, len(self.frame.table))

    def _read_keys(self, is_binomial: bool) -> np.ndarray:
        values, labels, _ = responses = build_response_matrix(self.formula, self.data, keeps_missing=True)
        self.variables = list(dict.fromkeys(labels))
        if np.isnan(values).any() and not should_exclude_missing(self.options.missing):
            row, column = np.argwhere(np.isnan(values))[0]
            raise InputError(
                f"'{labels[column]}' is missing in {np.isnan(values[:, column]).sum():,} rows of the population, first "
                f'in row {row + 1:,}. Impute the values, or use missing="exclude" to study the units that have one.'
            )
        if len(labels) > MAX_VARIABLE_COUNT:
            raise InputError(
                f"The responses have {len(labels):,} variables and levels; a study's limit is {MAX_VARIABLE_COUNT}. "
                "Use fewer, or give a factor as by=."
            )
        return read_binary_response(responses) if is_binomial else values

    def _read_targets(self, request: TableRequest) -> None:
        if request.quantiles and request.reference is not None:
            raise InputError("A study does not compare quantiles between domains. Remove versus.")
        self.statistic, self.level = request.statistic, request.level
        self.labels = request.labels
        if len(self.labels) > MAX_ESTIMATE_COUNT:
            raise InputError(
                f"This table has {len(self.labels):,} estimates; a study's limit is {MAX_ESTIMATE_COUNT:,}. Use fewer "
                "domains."
            )
        estimands = [variable.estimand for variable in request.variables]
        is_mean = type(estimands[0].statistic) is Mean and request.reference is None and not request.quantiles
        is_share = np.array([is_mean and variable.is_indicator for variable in request.variables])
        targets = Targets(tuple(estimands), tuple(request.quantiles), self.level, bool(is_share.any()))
        census_weights = np.ones(len(self.data))
        absolute_estimands = tuple(replace(item, values=np.abs(item.values), reference=None) for item in estimands)
        values = targets.in_census(census_weights)
        if not np.isfinite(values).all():
            raise InputError(
                f"The population {self.statistic} is undefined for {quote_names(self.labels[~np.isfinite(values)])}, "
                "so there is no true value to compare with. Exclude those units with where=."
            )
        absolute_values = np.abs(replace(targets, estimands=absolute_estimands).in_census(census_weights))
        repeat_count = len(values) // len(estimands)
        magnitudes = absolute_values.reshape(len(estimands), -1).max(1).repeat(repeat_count)
        self.truth = Truth(
            values, np.fmax(magnitudes, np.abs(values)), is_share.repeat(repeat_count), self._get_term_slopes()
        )
        self.is_one_variable = len(estimands) == 1 and self.keys is None and estimands[0].domains.of_row is None
        is_one_total = self.is_one_variable and type(estimands[0].statistic) is Total
        self.targets = None if is_one_total else replace(targets, estimands=tuple(map(self._pad_estimand, estimands)))

    def _pad_estimand(self, estimand: Estimand) -> Estimand:
        row_domains = estimand.domains.of_row
        domains = Domains(None if row_domains is None else self.pad_to_frame(row_domains), estimand.domains.count)
        return replace(estimand, values=self.pad_to_frame(estimand.values), domains=domains)

    def _get_term_slopes(self) -> np.ndarray | None:
        slopes = self.true_slopes
        return slopes if slopes is not None and len(slopes) == len(self.formula.terms) else None

    def format_formula(self, terms: Any) -> str:
        """Return the formula restricted to the term indices `terms`, with each term written explicitly."""
        formula = self.formula
        right_side = ["0"] * (not formula.intercept) + [formula.format_source(formula.terms[term]) for term in terms]
        return f"{' + '.join(map(formula.format_source, formula.responses))} ~ {' + '.join(right_side) or 1}"

    def check_precision(self, dtype: np.dtype) -> None:
        """Raise `InputError` if `dtype` is too imprecise for this population.

        Sweeps lose digits in proportion to the condition number of the Gram matrix, and a total in proportion to the
        ratio of its magnitude to its error.
        """
        frame = self.frame
        gram = (frame.table.T @ frame.table)[1:, 1:] / len(self.data)
        if dtype == np.float64:
            return self._check_residual_precision(gram)
        is_varying = np.diagonal(gram) > 0
        min_eigenvalue = np.linalg.eigvalsh(gram[np.ix_(is_varying, is_varying)]).min(initial=1)
        max_mean = _MAX_FLOAT32_OFFSET * frame.scale[-1] * max(min_eigenvalue, 0) ** 0.5
        if min_eigenvalue < _MIN_FLOAT32_EIGENVALUE or abs(frame.centre[-1]) > max_mean:
            raise InputError(
                f"float32 is unsafe here: the minimum eigenvalue of the correlation matrix is {min_eigenvalue:.2g} "
                f"(the limit is {_MIN_FLOAT32_EIGENVALUE:g}), or the response's mean is over {_MAX_FLOAT32_OFFSET:,} "
                f"times its residual SD. {get_float64_hint()}, drop a nearly collinear term, or centre the response."
            )

    def _check_residual_precision(self, gram: np.ndarray) -> None:
        """If `gram` shows a small residual, use QR to distinguish an exact fit from a residual lost to rounding."""
        slopes = np.linalg.lstsq(gram[:-1, :-1], gram[:-1, -1])[0]
        if gram[-1, -1] - slopes @ gram[:-1, -1] > 1e3 * _MIN_RESIDUAL:
            return
        factor = factorise(*self.values, intercept=self.frame.intercept)
        residual = fit_standardised(factor, find_independent_columns(factor, np.arange(factor.columns)))[1]
        if _ZERO_RESIDUAL_TOLERANCE < residual < _MIN_RESIDUAL:
            dominant_column = self.encoding.names[int(np.abs(slopes).argmax())]
            raise InputError(
                f"The terms leave only {residual:.1g} of the variance of '{self.variables[0]}', and a study "
                f"cannot compare models below {_MIN_RESIDUAL:g}. Subtract from it the part that '{dominant_column}' "
                "explains, whose total is known."
            )

    @property
    def true_slopes(self) -> np.ndarray | None:
        """The slopes of a synthetic population, if they describe this formula's response and columns."""
        true_slopes = self.data.attrs.get("true_slopes", {}).get(self.variables[0])
        names = self.encoding.names
        if self.keys is not None or true_slopes is None or not names or not true_slopes.keys() >= set(names):
            return None
        return np.array([true_slopes[name] for name in names])
