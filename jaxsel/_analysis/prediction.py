"""Predicted means and intervals for new rows, from one model or from an average of models."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxsel._analysis.intervals import ModelIntervals
from jaxsel._analysis.model_fit import ModelFit
from jaxsel._formula.model_matrix import encode_table
from jaxsel._inputs.prediction_options import PredictionOptions
from jaxsel._inputs.problem import Problem
from jaxsel._inputs.problem_options import is_glm
from jaxsel.regression.inference.intervals import Intervals
from jaxsel.regression.selection.fitter import Fitter

_BATCH_ELEMENT_COUNT = 2**18


class EncodedRows(NamedTuple):
    """The complete rows of a new table.

    Attributes:
        is_complete: The mask of the table's rows that have no missing value.
        x: Their design matrix, with a column for every coefficient. Forced-out columns hold 1.
        offset: Their offsets, or zeros.
    """

    is_complete: np.ndarray
    x: np.ndarray
    offset: np.ndarray


def compute_rate_interval(mean: np.ndarray, variance: np.ndarray, exposures: np.ndarray, level: float) -> np.ndarray:
    """Compute the central interval of `count / exposure` for Poisson counts with uncertain rates.

    Each rate is modelled as gamma distributed with this `mean` and `variance`, so its count is negative binomial.
    """
    from scipy.stats import nbinom

    tail_probabilities = [[(1 - level) / 2], [(1 + level) / 2]]
    with np.errstate(divide="ignore", invalid="ignore"):
        shape = mean**2 / np.maximum(variance, 1e-9 * mean / exposures)
        return nbinom.ppf(tail_probabilities, shape, shape / (shape + mean * exposures)) / exposures


def _compute_response_interval(
    fit: ModelFit, centres: np.ndarray, bounds: np.ndarray, variance: float, options: PredictionOptions
) -> np.ndarray:
    """Widen the `bounds` of the linear predictors `centres` to those of a new response with the error `variance`."""
    from scipy.special import stdtrit

    assert options.weights is not None
    critical_value = stdtrit(fit.inference.df, (1 + options.level) / 2)
    if not is_glm(fit.problem):
        with np.errstate(divide="ignore"):
            margins = np.hypot(bounds - centres, critical_value * np.sqrt(variance / options.weights))
        return centres + margins * [[-1], [1]]
    # The rate is modelled as log-normal, with the spread that its confidence interval implies.
    means, rate_bounds = fit.problem.fitter.mean(centres), fit.problem.fitter.mean(bounds)
    log_variance = (np.abs(np.log(rate_bounds / means)).max(0) / critical_value) ** 2
    rate = means * np.exp(log_variance / 2)
    return compute_rate_interval(rate, rate**2 * np.expm1(log_variance), options.weights, options.level)


def predict_from_model(
    fit: ModelFit, model_intervals: ModelIntervals, table: pd.DataFrame, options: PredictionOptions, method: str
) -> tuple[dict[str, np.ndarray], Intervals | None]:
    """Compute `fit` and, if `options` requests an interval, `lower` and `upper`. An incomplete row gets NaN.

    Also returns the intervals of the linear predictor from which they were derived.
    """
    problem, fitter = fit.problem, fit.problem.fitter
    matrix = encode_table(problem.encoding, table, np.flatnonzero(fit.terms))
    in_model = fit.terms[problem.space.column_terms]
    is_fitted = fit.columns[in_model]
    x = matrix.x[:, is_fitted]
    centres = matrix.expand_to_all_rows(fitter.linear_predictor(x, matrix.offset, fit.inference.coef), np.nan)
    if options.interval is None:
        return {"fit": fitter.mean(centres)}, None
    intervals = model_intervals.compute_for_contrasts(options.level, method, fit.prepend_intercept(x))
    offset = 0 if matrix.offset is None else matrix.offset
    bounds = np.array([matrix.expand_to_all_rows(limits + offset, np.nan) for limits in intervals[:2]])
    if options.weights is None:
        lower, upper = fitter.mean(bounds)
    else:
        variance = fit.inference.dispersion if intervals.method == "naive" else model_intervals.inference.dispersion
        lower, upper = _compute_response_interval(fit, centres, bounds, variance, options)
    return {"fit": fitter.mean(centres), "lower": lower, "upper": upper}, intervals


def encode_complete_rows(problem: Problem, table: pd.DataFrame) -> EncodedRows:
    """Encode `table` for all terms that are not forced out."""
    space = problem.space
    matrix = encode_table(problem.encoding, table, np.flatnonzero(~space.forced_out))
    x = np.ones((len(matrix.x), len(problem.coefficient_names)))
    x[:, int(problem.formula.intercept) :][:, ~space.forced_out[space.column_terms]] = matrix.x
    return EncodedRows(matrix.is_used, x, np.zeros(len(x)) if matrix.offset is None else matrix.offset)


def predict_mixture_means(fitter: Fitter, rows: EncodedRows, coef: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Average the predicted means of the models whose coefficients are the rows of `coef`."""
    means = np.zeros(len(rows.x))
    batch_size = max(1, _BATCH_ELEMENT_COUNT // len(coef))
    for start in range(0, len(means), batch_size):
        batch = slice(start, start + batch_size)
        means[batch] = fitter.mean(rows.x[batch] @ coef.T + rows.offset[batch, None]) @ probabilities
    return means
