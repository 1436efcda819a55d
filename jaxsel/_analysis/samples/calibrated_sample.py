"""The calibration of one sample, from its table and options."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import pandas as pd

from jaxsel._analysis.samples.execution import check_search_not_saturated, run_cross_validation, run_weighting
from jaxsel._analysis.samples.margins import DenseMargins, build_convergence_error, check_aliased_totals, find_far_rows
from jaxsel._analysis.samples.prepared_sample import PreparedSample
from jaxsel._analysis.samples.sparse_margins import SparseMargins, build_sparse_margins
from jaxsel._analysis.samples.splits import build_random_split, read_split
from jaxsel._core.errors import InputError
from jaxsel._formula.model_matrix import build_model_matrix
from jaxsel._formula.parsing import Formula
from jaxsel._formula.responses import build_response_matrix
from jaxsel._inputs.samples.logistic import (
    build_population_units,
    check_no_calibration_options,
    check_no_separation,
    read_binary_response,
)
from jaxsel._inputs.samples.models import (
    build_calibration,
    build_working_model,
    build_working_space,
    check_model_options,
    supports_sparse,
)
from jaxsel._inputs.samples.options import ModelOptions, SampleOptions
from jaxsel._inputs.samples.weight_limits import apply_weight_limits
from jaxsel.survey.estimator import replace_response
from jaxsel.survey.folds import Folds, Rows, Split
from jaxsel.survey.frame import Frame
from jaxsel.survey.variance.reselected import Reselected
from jaxsel.survey.weighting import Weighting, calibrate_replicate
from jaxsel.survey.working_models.choice import FixedModel, GreedyModel, WorkingModel
from jaxsel.survey.working_models.cross_validation import CrossValidated
from jaxsel.survey.working_models.logistic import LogisticModel


class CalibratedSample(PreparedSample):
    """A sample with its calibrated weights, and the state that estimates and variances need.

    Attributes:
        sparse: The margins, if the design matrix is too large to be dense. `weighting` is then a `SparseWeighting`.
        model: The working model.
        weighting: The calibration, without folds.
        terms: The indices of the terms that were calibrated on.
        far_rows: The population's rows that lie far outside the sample's range, or None if its rows are unknown.
    """

    weighting: Any

    def __init__(
        self, formula: str, table: pd.DataFrame, options: SampleOptions, excludes_missing: bool, is_dense: bool = False
    ) -> None:
        calibration, model = options.calibration, options.model
        check_model_options(model, model.criterion is not None)
        self._calibration = build_calibration(calibration.calibration, calibration.bounds)
        self._excludes_missing = excludes_missing
        self._build_dense = partial(CalibratedSample, formula, table, options, excludes_missing, is_dense=True)
        super().__init__(formula, table, options)
        self.sparse = None
        if not is_dense and options.population is not None and supports_sparse(calibration, model):
            self.sparse = build_sparse_margins(self.formula, table, self.is_used, self._read_totals)
        if self.sparse is not None:
            self._calibrate_sparse(self.sparse)
        elif self._response is not None and self._response.uses_main_formula:
            self._calibrate_dense(Formula("~ 1", table.columns), ModelOptions())
        else:
            self._calibrate_dense(self.formula, model)

    def _apply_limits(self) -> None:
        size = self._known.size if self._has_intercept else None
        self._calibration = apply_weight_limits(self._calibration, self._options.limits, self.design.weights, size)

    def _calibrate_sparse(self, margins: SparseMargins) -> None:
        self._prepare_design(margins.known)
        self.far_rows = find_far_rows(margins.numeric_values, margins.numeric_names, self._known)
        self.model: WorkingModel | LogisticModel = FixedModel(np.ones(len(self._known.totals), bool))
        self.terms = np.arange(len(self.formula.terms))
        self._apply_limits()
        self.weighting = margins.calibrate(self.design.build_sample(as_declared=True), self._calibration, self._lonely)
        if failure := margins.find_error(self.weighting):
            raise self._add_notes(failure)

    def _add_notes(self, error: InputError) -> InputError:
        return InputError(" ".join([*self.design.notes, str(error)]))

    def _calibrate_dense(self, formula: Formula, model: ModelOptions) -> None:
        calibration = self._options.calibration
        matrix = build_model_matrix(
            formula, self.table, response=None, rows=self.is_used, missing="error", table_name="sample"
        )
        if self._options.population is None:
            self._check_no_population_required(formula, model)
        self._prepare_design(self._read_totals(matrix))
        self._encoding = matrix.encoding
        self.far_rows = find_far_rows(matrix.x, self._encoding.names, self._known)
        x = self._apply_households(matrix.x, calibration)
        self._apply_limits()
        self._space = build_working_space(model, self._encoding, selects=model.criterion is not None)
        self.model = build_working_model(model, self._space, len(x), self._has_intercept)
        self._population_units = None
        self._key_values = self._read_key_values()
        totals = np.append(self._known.size or self.design.weights.sum(), self._known.totals)
        self._frame = Frame.of(x, np.nan_to_num(self._key_values[:, 0]), totals, intercept=self._has_intercept)
        if isinstance(self.model, LogisticModel):
            check_no_calibration_options(calibration.list_non_default() + self._options.limits.list_non_default())
            self._population_units = build_population_units(self._known, self._frame)
        self._rows = Rows(self._frame, self._frame.table, self.design.build_sample(as_declared=True), self._dispersion)
        self.weighting = self._run_weighting(self._rows)
        # A term counts as selected even if its columns are aliased with those of other terms.
        is_selected = self.model.columns if isinstance(self.model, FixedModel) else self.weighting.columns
        self.terms = np.unique(self._space.column_terms[is_selected])
        self._check_calibration(is_selected)
        if (weights := self._provided.values) is not None and (weights < 0).any():
            # Design weights cannot be negative, so the signs of final weights act as g-weights.
            self.weighting = replace(self.weighting, g_weights=np.where(weights < 0, -1.0, 1.0)[self.is_used])

    @cached_property
    def dense(self) -> "CalibratedSample":
        """The same calibration with a dense design matrix, for a variance method that reads one."""
        return self if self.sparse is None else self._build_dense()

    def _check_no_population_required(self, formula: Formula, model: ModelOptions) -> None:
        options = self._options
        if formula.terms:
            raise InputError(f"Calibrating on {formula.labels[0]} needs its population total. Pass population=.")
        unused = options.calibration.list_non_default() + options.limits.list_non_default()
        unused += options.list_non_default("population_weights")
        if unused := unused + model.list_non_default("ridge", "lasso", "family", "criterion", "model"):
            raise InputError(f"{unused[0]} acts only through calibration. Pass population=, or omit it.")

    def _read_key_values(self) -> np.ndarray:
        """Read the key variables on which the model is selected, with NaN for missing values."""
        if not self.model.selects:
            return np.zeros((self.is_used.sum(), 1))
        if not self.formula.responses:
            raise InputError(f'Terms are selected for a key variable. Name one or more, as in "y {self.formula.text}".')
        responses = build_response_matrix(
            self.formula, self.table, rows=self.is_used, keeps_missing=self._excludes_missing
        )
        values = read_binary_response(responses) if isinstance(self.model, LogisticModel) else responses.values
        return values[self.is_used]

    def _run_weighting(self, rows: Rows, split: Split | None = None) -> Weighting:
        # The frame's y is the first key variable. It suffices if there is no other and it has no missing values.
        uses_frame = self._key_values.shape[1] == 1 and not np.isnan(self._key_values).any()
        keys = None if uses_frame else list(self._key_values.T)
        return run_weighting(self.model, rows, split, self._calibration, self._lonely, keys, self._population_units)

    def _check_calibration(self, is_selected: np.ndarray) -> None:
        weighting = self.weighting
        if isinstance(self.model, GreedyModel):
            for key in self._key_values.T:
                if len(is_selected) + 2 > (~np.isnan(key)).sum():
                    check_search_not_saturated(self.model, self._rows, key)
        row_count = len(self.design.weights)
        is_penalised = any(np.any(penalty) for penalty in self.penalties.values())
        if weighting.columns.sum() + self._frame.intercept >= row_count and is_selected.any() and not is_penalised:
            raise InputError(
                f"The model has {is_selected.sum() + self._frame.intercept:,} coefficients and the sample "
                f"{row_count:,} rows, which leaves no residual for a standard error. Use fewer terms, a stricter "
                "criterion, or a ridge."
            )
        if not weighting.is_met:
            raise self._add_notes(cast(DenseMargins, self.margins).build_error(weighting))
        if isinstance(self.model, LogisticModel):
            check_no_separation(weighting.rows.table, self._key_values[:, 0])
        if not self.model.selects:
            check_aliased_totals(weighting, is_selected, self._encoding.names, self._known)

    @cached_property
    def penalties(self) -> dict[str, Any]:
        """The ridge and lasso penalties. One that cross-validation selected for several key variables is a list."""
        base_model = self.model.model if isinstance(self.model, LogisticModel | CrossValidated) else self.model
        penalties = {
            "ridge": base_model.ridge if hasattr(base_model, "ridge") else self.weighting.ridge,
            "lasso": getattr(base_model, "lasso", 0.0),
        }
        if isinstance(self.model, CrossValidated):
            selected = [run_cross_validation(self.model, self._rows, key) for key in self._key_values.T]
            penalties |= {name: np.squeeze([values[name] for values in selected]) for name in selected[0]}
        return {name: np.asarray(value).tolist() if np.any(value) else 0.0 for name, value in penalties.items()}

    @cached_property
    def margins(self) -> DenseMargins | SparseMargins:
        """The totals that were calibrated on."""
        return self.sparse or DenseMargins(self._encoding, self.terms, self._frame, self._known)

    @cached_property
    def fold_weighting(self) -> Weighting:
        """The calibration, with the model selected again without each fold."""
        if not self.model.selects:
            return self.weighting
        reads_rows = isinstance(self.model, LogisticModel | CrossValidated)
        folds = self._options.model.folds
        if isinstance(folds, Folds | None):
            table = self._frame.table
            if isinstance(self.model, LogisticModel):
                # A row's influence on a logistic fit is proportional to its residual.
                table = table * np.diff(self.weighting.rows.table[:, 1:])
            split = build_random_split(folds, self._rows.sample, table, self._seed, reads_rows)
        else:
            split = read_split(folds, self._rows.sample, self.table, self.is_used)
        fold_weighting = self._run_weighting(self._rows, split)
        # Reuse the full sample's selection, which rounding error could change if it were recomputed.
        inverses = np.concatenate([self.weighting.inverses, fold_weighting.inverses[1:]])
        return replace(
            self.weighting, split=fold_weighting.split, inverses=inverses, held_out_table=fold_weighting.held_out_table
        )

    @cached_property
    def reselected(self) -> Reselected | None:
        """The replicate weights, each calibrated on its own selected terms; None without replicates or selection."""
        base_model = self.model.model if isinstance(self.model, LogisticModel) else self.model
        if self.replicates is None or not base_model.selects:
            return None
        return Reselected.from_replicates(
            self.replicates, self.weighting, lambda weights: self._run_weighting(self._replace_weights(weights))
        )

    def _replace_weights(self, weights: np.ndarray) -> Rows:
        return self._rows._replace(sample=replace(self._rows.sample, weights=weights))

    def _calibrate_with_fixed_terms(self, rows: Rows) -> Weighting:
        return run_weighting(FixedModel(self.weighting.columns, self.weighting.ridge), rows, None, self._calibration)

    def build_naive_weighting(self, y: np.ndarray) -> Weighting:
        """Build the calibration with the fit of the response `y`, and with the population covariance."""
        covariance = self._known.compute_covariance()
        is_linear = self._population_units is None and not np.ndim(self._dispersion)
        if covariance is None or not (self.design.is_simple and is_linear):
            raise InputError(
                "The naive variance applies only to a simple random sample and a linear model, with the population as "
                'a table of units. Use variance="linearized".'
            )
        rows = replace_response(self._rows, y)
        scale = rows.frame.scale[:-1]
        frame = replace(rows.frame, covariance=covariance / np.outer(scale, scale))
        return self._calibrate_with_fixed_terms(rows._replace(frame=frame))

    def check_replicate_converges(self, name: str, weights: np.ndarray) -> None:
        """Raise if a replicate's design weights cannot be calibrated."""
        if np.isnan(calibrate_replicate(self.weighting, weights)).any():
            subject = f" of replicate '{name}'"
            if isinstance(margins := self.margins, DenseMargins):
                raise margins.build_error(self._calibrate_with_fixed_terms(self._replace_weights(weights)), subject)
            raise build_convergence_error(self._calibration, subject, "its weights cannot reproduce the margins")
