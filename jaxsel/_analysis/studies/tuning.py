"""Penalty tuning: a grid search, gradient descent on the smooth risk, and an evaluation on new samples."""

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxsel._analysis.studies.plan import StudyRun
from jaxsel._analysis.studies.trials import (
    DESCENT_STREAM,
    EVALUATION_STREAM,
    GRID_STREAM,
    PENALTY_RANGES,
    Penalties,
    TrialRunner,
)
from jaxsel.survey.study.descent import minimize_risk
from jaxsel.survey.study.smooth_risk import LassoRisk, SmoothRisk

PENALTIES_BY_METHOD = {
    "forward": ("criterion", "ridge", "coef_penalty"),
    "lasso": ("lasso",),
    "elastic-net": ("lasso", "ridge"),
}

_STRATEGY_INDICES = {"tuned": 0, "aic": 3, "bic": 5, "full model": 7}
"""The setting index of each strategy in `TrialRunner.build_comparison_plan`."""


class TuningOutcome(NamedTuple):
    """The results of `tune_penalties`.

    Attributes:
        penalties: The tuned values.
        comparison: The error of each strategy on new samples.
        path: The penalties and smooth RMSE at each descent step. None for a logistic model.
        kept_start: Whether the descent failed to improve on the best grid point, which `penalties` then is.
        replicate_count: The number of samples behind `comparison`.
        dtype: The name of the floating-point type used.
    """

    penalties: Penalties
    comparison: pd.DataFrame
    path: pd.DataFrame | None
    kept_start: bool
    replicate_count: int
    dtype: str


def _search_grid(trials: TrialRunner, penalties: Penalties, *varied: str) -> tuple[float, Penalties]:
    return min(trials.evaluate_grid(penalties, *varied), key=itemgetter(0))


def _tune_by_grid_search(trials: TrialRunner, names: Sequence[str]) -> Penalties:
    """Search one penalty at a time, because logistic fits share no computation and have no smooth risk."""
    penalties: Penalties = dict.fromkeys(names, 0.0)
    for name in names:
        penalties = _search_grid(trials, penalties, name)[1]
    return penalties


def _tune_by_descent(trials: TrialRunner, names: Sequence[str], steps: int) -> tuple[Penalties, pd.DataFrame, bool]:
    """Return the best penalties, the path of the descent, and whether the best penalties are its starting point."""
    # The risk has plateaus and several local minima, so a coarse grid determines the starting point.
    start_rmse, start = _search_grid(trials, dict.fromkeys(names, 0.0), *names[:2])
    study = trials.build_plan([{names[0]: start[names[0]]}], [0.0]).study
    is_lasso = "lasso" in names
    risk_class, risk_names = (LassoRisk, PENALTIES_BY_METHOD["elastic-net"]) if is_lasso else (SmoothRisk, names)
    risk = risk_class(study.frame, study.design, study.search.space, trials.get_stream_key(DESCENT_STREAM))
    units = [PENALTY_RANGES[name].unit * (name in names) for name in risk_names]
    history = minimize_risk(risk, [start.get(name, 0.0) for name in risk_names], units, start_rmse**2 or 1.0, steps)
    path = pd.DataFrame(history[:, :-1], columns=[*risk_names, "temperature"]).rename_axis("step")
    path = path[[*names] if is_lasso else [*names, "temperature"]].assign(rmse=np.sqrt(history[:, -1]))
    end = {name: float(f"{max(path[name].iloc[-1], PENALTY_RANGES[name].min_value):.4g}") for name in names}
    end_rmse = trials.run(GRID_STREAM, trials.build_comparison_plan(end)).statistics["rmse"][0, 0]
    kept_start = bool(end_rmse >= start_rmse * (1 - 1e-9))
    return start if kept_start else end, path, kept_start


def _compare_strategies(run: StudyRun) -> pd.DataFrame:
    """Tabulate each strategy's statistics, and the ratio of its RMSE to the tuned one."""
    settings = list(_STRATEGY_INDICES.values())[: 3 + run.plan.has_full_model]
    table = pd.DataFrame(
        {name: run.statistics[name][settings, -1] for name in ("rmse", "rmse_mcse", "bias", "bias_mcse", "mean_size")},
        pd.Index(list(_STRATEGY_INDICES)[: len(settings)], name="strategy"),
    )
    squared_errors = (run.replicates["estimate"][settings, -1] - run.plan.inputs.population.truth.values[-1]) ** 2
    normalized = squared_errors / np.where(squared_errors.any(1), np.nanmean(squared_errors, 1), 1)[:, None]
    ratio = table["rmse"] / (table["rmse"].iloc[0] or np.nan)
    # The strategies share their samples, so the error of the ratio comes from paired differences.
    ratio_mcse = ratio * np.nanstd(normalized - normalized[0], 1, ddof=1) / (2 * squared_errors.shape[1] ** 0.5)
    return table.assign(ratio=ratio, ratio_mcse=ratio_mcse)


def tune_penalties(trials: TrialRunner, names: Sequence[str], steps: int) -> TuningOutcome:
    """Tune the penalties `names`, and compare the result with AIC, BIC and the full model on new samples."""
    if trials.family == "binomial":
        penalties, path, kept_start = _tune_by_grid_search(trials, names[:2]), None, False
    else:
        penalties, path, kept_start = _tune_by_descent(trials, names, steps)
    run = trials.run(EVALUATION_STREAM, trials.build_comparison_plan(penalties))
    estimates = run.replicates["estimate"]
    return TuningOutcome(
        penalties, _compare_strategies(run), path, kept_start, estimates.shape[-1], estimates.dtype.name
    )


def compute_profiles(trials: TrialRunner, penalties: Penalties) -> pd.DataFrame:
    """Tabulate the RMSE over each penalty's grid, with the others fixed at `penalties`."""
    rows = [(name, point[name], rmse) for name in penalties for rmse, point in trials.evaluate_grid(penalties, name)]
    return pd.DataFrame(rows, columns=["penalty", "value", "rmse"])
