"""Validation of the options of a regression result's `predict`."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, validate_choice, validate_proportion
from jaxsel._inputs.options import parse_weights
from jaxsel._inputs.problem import Problem
from jaxsel._inputs.problem_options import is_glm
from jaxsel.regression.glm.family import Poisson


class PredictionOptions(NamedTuple):
    """The validated options of `predict`.

    Attributes:
        interval: "confidence", "prediction" or None.
        level: The coverage of the interval.
        weights: The precision weight of each new row. None unless `interval` is "prediction".
    """

    interval: str | None
    level: float
    weights: np.ndarray | None


def _parse_new_weights(problem: Problem, table: pd.DataFrame, weights: Any) -> np.ndarray:
    if weights is None and problem.weight_type != "precision":
        weights = 1.0
    if weights is None and problem.weights_name in table.columns:
        weights = problem.weights_name
    if weights is None:
        raise InputError(
            "The fit is weighted, so a prediction interval needs each new row's weight. Pass them as weights=."
        )
    return parse_weights(table, np.full(len(table), weights) if isinstance(weights, int | float) else weights)


def build_prediction_options(
    problem: Problem, table: pd.DataFrame, interval: str | None, level: float | None, weights: Any, default_level: float
) -> PredictionOptions:
    """Validate the options of `predict` for the new rows in `table`. A `level` of None means `default_level`."""
    if weights is not None and interval != "prediction":
        raise InputError('weights applies only to interval="prediction". Add that option, or remove weights.')
    if interval is None:
        if level is not None:
            raise InputError('level applies only to an interval. Add interval="confidence" or interval="prediction".')
        return PredictionOptions(None, default_level, None)
    level = default_level if level is None else validate_proportion("level", level)
    if validate_choice("interval", interval, ("confidence", "prediction")) == "confidence":
        return PredictionOptions(interval, level, None)
    if is_glm(problem) and not isinstance(problem.family, Poisson):
        raise InputError(
            f'interval="prediction" supports only least squares and the Poisson family, not {problem.scoring_option}. '
            'Use interval="confidence" for an interval of the probability or the mean.'
        )
    return PredictionOptions(interval, level, _parse_new_weights(problem, table, weights))
