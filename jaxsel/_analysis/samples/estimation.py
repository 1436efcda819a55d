"""The computations behind `calibrate` and `estimate`, and their outcomes."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsel._analysis.samples.calibrated_sample import CalibratedSample
from jaxsel._analysis.samples.estimate_table import EstimateOutcome, compute_estimate_table
from jaxsel._analysis.samples.margins import MARGIN_COLUMNS
from jaxsel._analysis.samples.respondents import RespondentDesign
from jaxsel._analysis.samples.sample_variance import SampleVariance
from jaxsel._formula.parsing import Formula
from jaxsel._inputs.samples.options import SampleOptions, TableOptions
from jaxsel._inputs.samples.table_request import TableRequest
from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.precision import compute_context
from jaxsel.survey.calibration import Limited, Linear
from jaxsel.survey.variance.method import VarianceMethod
from jaxsel.survey.working_models.cross_validation import CrossValidated
from jaxsel.survey.working_models.logistic import LogisticModel


class CalibrationOutcome(NamedTuple):
    """A calibration. Its arrays have an entry for each row in `sample.is_used`.

    Attributes:
        sample: The state from which margins, replicates and estimates are computed later.
        variance: The default variance method for those estimates.
        weights: The calibrated weights.
        g_weights: The ratios of the calibrated weights to the design weights.
        terms: The labels of the terms that were calibrated on.
        penalties: The values of "ridge" and "lasso".
        tuned_penalties: The names of the penalties that cross-validation selected.
        estimator: The name of the method.
        is_logistic: Whether the working model is a logistic regression.
    """

    sample: CalibratedSample
    variance: SampleVariance
    weights: np.ndarray
    g_weights: np.ndarray
    terms: list[str]
    penalties: dict[str, Any]
    tuned_penalties: list[str]
    estimator: str
    is_logistic: bool

    @property
    def response(self) -> RespondentDesign | None:
        """The nonresponse adjustment, if there is one."""
        return self.sample.design if isinstance(self.sample.design, RespondentDesign) else None


def _get_estimator_name(sample: CalibratedSample) -> str:
    if not sample.weighting.has_margins:
        return "Nonresponse-adjusted" if isinstance(sample.design, RespondentDesign) else "Horvitz-Thompson"
    calibration = sample.weighting.calibration
    calibration = calibration.method if isinstance(calibration, Limited) else calibration
    method = "GREG" if isinstance(calibration, Linear) else type(calibration).__name__.lower()
    penalties = [name for name, penalty in sample.penalties.items() if np.any(penalty)]
    prefixes = ["elastic net"] if len(penalties) > 1 else penalties
    return " ".join([*prefixes, *["logistic"] * isinstance(sample.model, LogisticModel), method])


def run_calibration(
    formula: str, table: pd.DataFrame, options: SampleOptions, excludes_missing: bool
) -> CalibrationOutcome:
    """Select the working model and calibrate the weights of `table`."""
    with compute_context(), use_numpy():
        sample = CalibratedSample(formula, table, options, excludes_missing)
        model = sample.model
        grids = {"ridge": model.ridges, "lasso": model.lassos} if isinstance(model, CrossValidated) else {}
        return CalibrationOutcome(
            sample=sample,
            variance=SampleVariance(sample, options.variance),
            weights=sample.weighting.weights,
            g_weights=sample.weighting.g_weights,
            terms=[sample.formula.labels[term] for term in sample.terms],
            penalties=sample.penalties,
            tuned_penalties=[name for name, grid in grids.items() if grid is not None],
            estimator=_get_estimator_name(sample),
            is_logistic=isinstance(model, LogisticModel),
        )


def compute_margin_table(calibration: CalibrationOutcome) -> pd.DataFrame:
    """Compute each margin's total under the design weights and the calibrated weights. It is empty if uncalibrated."""
    sample = calibration.sample
    if not sample.weighting.has_margins:
        return pd.DataFrame(columns=MARGIN_COLUMNS, dtype=float)
    return sample.margins.build_table(sample.design.weights, calibration.weights)


def summarize_weights(calibration: CalibrationOutcome) -> pd.DataFrame:
    """Compute the range, the quartiles and Kish's design effect of the design, calibrated and g-weights."""
    weight_sets = {"design": calibration.sample.design.weights}
    if (response := calibration.response) is not None:
        weight_sets = {"design": response.sampled_weights, "adjusted": response.weights}
    weight_sets |= {"calibrated": calibration.weights, "g": calibration.g_weights}
    rows = [
        [*np.quantile(weights, [0, 0.25, 0.5, 0.75, 1]), (weights**2).mean() / weights.mean() ** 2]
        for weights in weight_sets.values()
    ]
    columns = ["min", "25%", "median", "75%", "max", "kish_deff"]
    return pd.DataFrame(rows, pd.Index(weight_sets, name="weights"), columns)


def calibrate_replicates(calibration: CalibrationOutcome) -> pd.DataFrame | None:
    """Calibrate each replicate. Returns None if the variance method has no replicates."""
    with compute_context(), use_numpy():
        replicates = calibration.variance.iterate_calibrated_replicates()
        columns = {name: calibration.sample.expand_to_series(weights, 0) for name, weights in replicates}
    return pd.DataFrame(columns, copy=False) if columns else None


def compute_replicate_scales(calibration: CalibrationOutcome) -> pd.Series | None:
    """Compute the multiplier of each replicate's squared error. Returns None if there are no replicates."""
    with use_numpy():
        scales = {name: scale for name, _, scale in calibration.variance.iterate_replicates()}
    return pd.Series(scales, name="scale").rename_axis("replicate") if scales else None


def run_estimation(
    calibration: CalibrationOutcome,
    options: TableOptions,
    formula: Formula | None = None,
    variance: str | VarianceMethod | None = None,
) -> EstimateOutcome:
    """Estimate the responses of `formula`. It and `variance` default to those of the calibration."""
    sample = calibration.sample
    with compute_context(), use_numpy():
        method = calibration.variance if variance is None else SampleVariance(sample, variance)
        request = TableRequest(formula or sample.formula, sample.table, sample.is_used, options)
        return compute_estimate_table(request, method, calibration.weights)
