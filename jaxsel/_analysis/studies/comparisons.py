"""Comparisons of the errors of a study's settings, allowing for Monte Carlo error."""

import numpy as np
import pandas as pd

from jaxsel._analysis.studies.plan import StudyRun
from jaxsel.survey.study.summaries import find_best_settings

Z_THRESHOLD = 2
"""A difference of more than this many Monte Carlo errors is significant."""


def find_best_settings_by_run(runs: list[StudyRun]) -> list[list[int]]:
    """For each run, list the setting with the smallest error, then those that are not significantly worse."""
    settings_by_run = []
    for run_index, run in enumerate(runs):
        rmse = run.statistics["rmse"]
        indices = find_best_settings(run.replicates["estimate"], run.plan.inputs.population.truth.values, rmse)
        settings_by_run.append([run_index * len(rmse) + index for index in indices])
    return settings_by_run


def find_best_unpaired_settings(table: pd.DataFrame, settings: list[int]) -> list[int]:
    """Of `settings` from different runs, list the one with the smallest error, then those not significantly worse.

    `table` is `Simulation.table`. The error of a setting with several estimates is its maximum CV.
    """
    column = "cv" if "truth" in table else "rmse"
    rows = table.loc[settings].sort_values(column, kind="stable")
    worst_rows = rows[~rows.index.duplicated(keep="last")]
    errors = worst_rows[column].fillna(np.inf).to_numpy()
    mcse = worst_rows[f"{column}_mcse"].fillna(0).to_numpy()
    is_worse = errors > errors[0] + Z_THRESHOLD * np.hypot(mcse, mcse[0])
    return worst_rows.index[~is_worse].tolist()


def find_consensus_terms(inclusion: np.ndarray) -> np.ndarray:
    """Return the sorted indices of the most frequently selected terms, as many as the mean term count rounded down."""
    return np.sort(np.argsort(-inclusion, kind="stable")[: int(inclusion.sum() + 1e-9)])
