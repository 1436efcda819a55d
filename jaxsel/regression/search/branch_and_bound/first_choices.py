"""Candidates for a vote with too many models to enumerate: each draw's best model, and those of lowest mean risk."""

import numpy as np

from jaxsel._core.errors import InputError
from jaxsel.regression.search.branch_and_bound.driver import find_min_risk_models, run_branch_and_bound
from jaxsel.regression.search.branch_and_bound.objectives import RiskObjective
from jaxsel.regression.space import ModelSpace

MEAN_RISK_MODEL_COUNT = 100
_MAX_TIE_COUNT = 256


def find_first_choices(
    root: np.ndarray, slopes: np.ndarray, space: ModelSpace, penalty: float, may_tie: bool, max_nodes: int
) -> np.ndarray:
    """Return the column mask of every model that minimises the risk for some row of `slopes`.

    If `may_tie` is False, as for continuous draws, the result has one model per row of `slopes`, in order.
    """
    model_batches = []
    n_best = 1 + may_tie
    while len(slopes):
        if n_best > _MAX_TIE_COUNT:
            raise InputError(
                f"A draw has {_MAX_TIE_COUNT} or more models tied for first. Use a positive penalty, or list models."
            )
        incumbents = find_min_risk_models(root, slopes, space, penalty, n_best, max_nodes)
        min_scores = np.asarray(incumbents.scores.min(1, keepdims=True))
        is_first = np.asarray(
            incumbents.scores <= min_scores + np.finfo(min_scores.dtype).eps ** 0.5 * np.abs(min_scores)
        )
        model_batches.append(np.asarray(incumbents.models)[is_first])
        # If all `n_best` models of a draw are tied, there may be more ties: repeat with a larger `n_best`.
        slopes = slopes[is_first.all(1) & may_tie]
        n_best = 16 if n_best < 16 else n_best * 16
    return np.concatenate(model_batches)


def find_min_mean_risk_models(
    root: np.ndarray, slopes: np.ndarray, space: ModelSpace, penalty: float, max_nodes: int
) -> np.ndarray:
    """Return the models of lowest expected risk. Under the flat prior, posterior noise adds 1 per dropped column."""
    incumbents = run_branch_and_bound(
        root, slopes.mean(0), space, RiskObjective(penalty - 1), MEAN_RISK_MODEL_COUNT, max_nodes
    )
    return np.asarray(incumbents.models)[np.isfinite(incumbents.scores)]
