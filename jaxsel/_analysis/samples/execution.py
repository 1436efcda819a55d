"""Runs the calibration of one sample on the requested engine, and returns NumPy arrays."""

from typing import Any

import jax
import numpy as np

from jaxsel._core.errors import InputError
from jaxsel._runtime.arrays import is_using_numpy
from jaxsel._runtime.dispatch import Stage, dispatch, should_compile
from jaxsel._runtime.kernels import kernel
from jaxsel.survey.calibration import Calibration
from jaxsel.survey.designs.sample import Lonely
from jaxsel.survey.estimator import build_training, weigh
from jaxsel.survey.folds import Rows, Split, Training
from jaxsel.survey.logistic_greg import PopulationUnits
from jaxsel.survey.weighting import Weighting
from jaxsel.survey.working_models.choice import Choice, GreedyModel, WorkingModel, merge_choices, take_first
from jaxsel.survey.working_models.cross_validation import CrossValidated
from jaxsel.survey.working_models.logistic import LogisticModel
from jaxsel.survey.working_models.searched import SearchedModel

_compute_weighting = kernel()(weigh)


class _StoredChoices(WorkingModel):
    """The precomputed result of a host-controlled search, which cannot be traced."""

    choices: Choice

    def choose(self, training: Training) -> Choice:
        return self.choices


def _is_host_controlled(model: Any) -> bool:
    return isinstance(model.model if isinstance(model, CrossValidated) else model, SearchedModel)


def run_weighting(
    model: WorkingModel | LogisticModel,
    rows: Rows,
    split: Split | None,
    calibration: Calibration,
    lonely: Lonely = "remove",
    keys: list[np.ndarray] | None = None,
    population: PopulationUnits | None = None,
) -> Weighting:
    """Select the model and calibrate. The arguments are those of `weigh`."""
    if isinstance(model, WorkingModel) and _is_host_controlled(model) and should_compile(Stage.CALIBRATION):
        trainings = [build_training(rows, split, key) for key in keys or [None]]
        model, keys = _StoredChoices(merge_choices(list(map(model.choose, trainings)))), None
    with dispatch(Stage.CALIBRATION):
        weighting = _compute_weighting(model, rows, split, calibration, lonely, keys=keys, population=population)
        return weighting if is_using_numpy() else jax.device_get(weighting)


@kernel()
def _cross_validate(model: CrossValidated, rows: Rows, key: np.ndarray) -> dict[str, Any]:
    return model.penalties(build_training(rows, None, key))


def run_cross_validation(model: CrossValidated, rows: Rows, key: np.ndarray) -> dict[str, np.ndarray]:
    """Compute the penalties that cross-validation selects for one key variable."""
    if _is_host_controlled(model):
        return _cross_validate(model, rows, key)
    with dispatch(Stage.CALIBRATION):
        return jax.device_get(_cross_validate(model, rows, key))


def check_search_not_saturated(model: GreedyModel, rows: Rows, key: np.ndarray) -> None:
    """Raise if a greedy search of the full sample stops only because no residual degrees of freedom remain."""
    table = take_first(build_training(rows, None, key).moments.correlations)
    walk = model.search(table, model.criterion)
    if model.search.ran_out_of_rows(walk, table):
        raise InputError(
            f"The search selected {walk.swept.columns.sum():,} columns for {int(table.rows):,} rows and stopped only "
            'because no residual degrees of freedom remain. Use a stricter criterion, such as "ebic".'
        )
