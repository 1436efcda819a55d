"""The charts of a simulation study."""

from functools import partial

import numpy as np
import pandas as pd

from jaxsel.results.charts import kinds
from jaxsel.results.charts.figures import Chart

_CONTINUOUS_SETTINGS = ("n", "ridge", "coef_penalty", "lasso")


def _pivot_by_setting(table: pd.DataFrame, labels: list[str], column: str) -> pd.DataFrame:
    """Pivot `column` on the label with the most distinct values, with a column for each combination of the others."""
    value_counts = table[labels].nunique()
    x = value_counts.idxmax()
    series_columns = [name for name in labels if name != x and value_counts[name] > 1]
    lines = table.apply(lambda row: ", ".join(f"{name} {row[name]}" for name in series_columns), axis=1)
    is_continuous = x in _CONTINUOUS_SETTINGS and table[x].dtype.kind in "if"
    positions = table[x] if is_continuous else table[x].astype(str)
    long_table = pd.DataFrame({x: positions, "line": lines, column: table[column]})
    return long_table.pivot_table(column, x, "line", sort=is_continuous)


def build_study_charts(
    table: pd.DataFrame,
    labels: list[str],
    setting: int,
    estimates: np.ndarray,
    truth: float,
    inclusion: pd.Series,
    level: float,
) -> dict[str, Chart]:
    """Build the charts of a study.

    Args:
        table: The study's summary.
        labels: The columns that identify the rows of `table`.
        setting: The index of the setting that is shown in detail.
        estimates: That setting's replicates of the first estimand.
        truth: The true value of that estimand.
        inclusion: The proportion of replicates in which that setting selected each term.
        level: The confidence level of the intervals.

    Returns:
        The charts by name.
    """
    title = f"Estimates in setting {setting}, with a normal curve and the true value"
    finite_estimates = estimates[np.isfinite(estimates)].astype(float)
    charts = {}
    if len(finite_estimates):
        charts["distribution"] = Chart(
            lambda ax: kinds.draw_histogram(ax, finite_estimates, title, "estimate", truth, with_normal=True)
        )
    if len(table) > 1:
        pivot = partial(_pivot_by_setting, table.reset_index(drop=True), labels)
        # Errors of different estimands are comparable only relative to their true values.
        error, name = ("cv", "RMSE / true value") if "truth" in table else ("rmse", "RMSE")
        charts["rmse"] = Chart(lambda ax: kinds.draw_lines(ax, pivot(error), "Root mean squared error", name))
        charts["coverage"] = Chart(
            lambda ax: kinds.draw_lines(ax, pivot("coverage"), "Coverage of the intervals", "share", reference=level)
        )
    if len(inclusion):
        charts["inclusion"] = Chart(
            lambda ax: kinds.draw_shares(ax, inclusion, f"How often setting {setting} chose each term"), len(inclusion)
        )
    return charts
