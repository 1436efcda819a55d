"""Sentences, table blocks and figures that describe a simulation study. They take the tables of a `Simulation`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._analysis.studies.comparisons import Z_THRESHOLD, find_best_unpaired_settings
from jaxsel._core.errors import quote_names
from jaxsel.results.charts.figures import Chart
from jaxsel.results.charts.kinds import draw_intervals
from jaxsel.results.document import Figure, Table
from jaxsel.results.phrases.common import format_count, format_level, include_if
from jaxsel.results.phrases.regressions import describe_criterion
from jaxsel.results.render.rounding import format_percent, format_small_percent, format_to_monte_carlo_error

HEADINGS = {
    "setting": "Setting",
    "baseline": "Estimator",
    "strategy": "Strategy",
    "design": "Design",
    "n": "Sample size",
    "criterion": "Criterion",
    "ridge": "Ridge",
    "lasso": "Lasso",
    "coef_penalty": "Coefficient penalty",
    "family": "Family",
    "variable": "Variable",
    "quantile": "Quantile",
    "term": "Term",
    "truth": "True value",
    "bias": "Bias",
    "rmse": "RMSE",
    "cv": "Relative RMSE",
    "mean_se": "Mean standard error",
    "coverage": "Coverage",
    "mean_size": "Slopes selected",
    "bias_removed": "Bias removed",
    "failed": "Failed",
    "undefined": "Undefined",
    "ratio": "RMSE / tuned RMSE",
}
PERCENT_COLUMNS = ("cv", "coverage", "bias_removed")
RMSE_DEFINITION = "RMSE, the root mean squared error, is the typical distance of an estimate from the true value."

_COVERAGE_TOLERANCE = 0.02
_MAX_DISPLAYED_SETTINGS = 8
_SUMMARY_STATISTICS = (
    *("truth", "bias", "bias_mcse", "bias_removed", "sd", "rmse", "rmse_mcse", "mean_se", "coverage", "mean_size"),
    *("slope_error", "true_selected", "false_selected"),
)
_REPORT_STATISTICS = ("truth", "bias", "bias_removed", "rmse", "cv", "mean_se", "coverage", "mean_size")
_FAILURE_CAUSES = {"failed": "the calibration failed", "undefined": "the sample had too few rows for an estimate"}


def _get_label_columns(table: pd.DataFrame, first_statistic: str = "bias") -> list[str]:
    """Return the non-constant label columns of `table`, which precede `first_statistic`."""
    leading = table.columns[: table.columns.get_loc(first_statistic)]
    return [name for name in leading if name != "truth" and table[name].astype(str).nunique() > 1]


def _describe_setting(name: str, value: Any) -> str:
    if name == "criterion":
        return "no selection" if value == "none" else value if "=" in value else describe_criterion(value)
    if name == "n":
        return f"n = {value:,.0f}"
    return {"design": f'"{value}"', "variable": value, "family": value}.get(name, f"{name} {value}")


def _describe_row(row: pd.Series, columns: Sequence[str]) -> str:
    return ", ".join(_describe_setting(name, row[name]) for name in columns)


def _describe_rows(table: pd.DataFrame, first_statistic: str = "bias") -> list[tuple[Any, str]]:
    """Return each row's index and a description of the labels that distinguish it, which may be empty."""
    columns = _get_label_columns(table, first_statistic)
    return [(index, _describe_row(row, columns)) for index, row in table.iterrows()]


def build_error_figure(
    table: pd.DataFrame, column: str, title: str, list_labels: Callable[[], list[str]], reference: float | None = None
) -> Figure:
    """Build a figure of `table[column]` with Monte Carlo error bars. `list_labels` runs only when it is drawn."""

    def draw_bars(ax: Any) -> None:
        values = table[column].to_numpy(float, na_value=np.nan)
        margins = Z_THRESHOLD * table[f"{column}_mcse"].to_numpy(float)
        bars = pd.DataFrame({"estimate": values, "lower": values - margins, "upper": values + margins}, list_labels())
        draw_intervals(ax, bars, title=title, reference=reference, x=HEADINGS[column])

    caption = f"Lower is better. A bar spans {Z_THRESHOLD} Monte Carlo errors on each side."
    return Figure(Chart(draw_bars, len(table)), caption)


def build_main_figure(table: pd.DataFrame, baselines: pd.DataFrame, sample_sizes: pd.DataFrame | None) -> Figure:
    """Build the figure of the required sample sizes if they were searched, and otherwise of the errors."""
    if sample_sizes is not None:
        return build_error_figure(
            sample_sizes,
            "n",
            "The sample size that meets the target",
            lambda: [text or f"setting {setting}" for setting, text in _describe_rows(sample_sizes, "n")],
        )

    def list_setting_labels() -> list[str]:
        return [text or "this plan" for _, text in _describe_rows(table)]

    def list_all_labels() -> list[str]:
        return list_setting_labels() + [", ".join(filter(None, parts)) for parts in _describe_rows(baselines)]

    if "truth" in table:
        return build_error_figure(table, "cv", "RMSE as a fraction of the true value", list_setting_labels)
    errors = pd.concat([part[["rmse", "rmse_mcse"]] for part in (table, baselines)])
    return build_error_figure(errors, "rmse", "RMSE of the estimate", list_all_labels)


def describe_best_setting(
    table: pd.DataFrame, baselines: pd.DataFrame, best: pd.DataFrame, subject: str, level: float
) -> list[str]:
    """Describe the error and coverage of the setting with the smallest error over all designs."""
    best_by_run = [settings[0] for settings in best["contenders"]]
    setting, *tied_settings = find_best_unpaired_settings(table, best_by_run)
    run_index = best_by_run.index(setting)
    rows = table.loc[[setting]]
    row = rows.iloc[int(rows["cv"].fillna(0).to_numpy().argmax())]
    if np.isnan(row["rmse"]):
        return []
    settings = table[~table.index.duplicated()]
    columns = _get_label_columns(settings)
    description = _describe_row(row, columns)
    opening = f"The error is smallest with {description}: it" if description else f"With n = {row['n']:,}, the plan"
    relative_error = f"{format_small_percent(row['cv'])} of the true value"
    if len(rows) > 1:
        error = f"at most {relative_error}"
    else:
        baseline = baselines.loc[["Horvitz-Thompson"]].iloc[run_index]
        rmse, baseline_rmse = (format_to_monte_carlo_error(item["rmse"], item["rmse_mcse"]) for item in (row, baseline))
        error = rmse + include_if(np.isfinite(row["cv"]), f" ({relative_error})")
        error += f", against {baseline_rmse} from the design weights alone"
    tie_count = len(best["contenders"][run_index]) - 1
    tied_designs = [_describe_row(settings.loc[other], columns) for other in tied_settings]
    return [
        f"{opening} estimates the {subject} with an RMSE of {error}.",
        include_if(tie_count, f"It does not differ significantly from {format_count(tie_count, 'other setting')}."),
        include_if(tied_designs, f"These are within Monte Carlo error of it: {'; '.join(tied_designs)}."),
        f"Its {format_level(level)} intervals covered the true value in {include_if(len(rows) > 1, 'at least ')}"
        f"{format_percent(rows['coverage'].min())} of samples.",
    ]


def describe_sample_sizes(sample_sizes: pd.DataFrame, target_cv: float, subject: str) -> list[str]:
    """Describe the smallest and the largest sample size that meet `target_cv`."""
    feasible = sample_sizes.dropna(subset="n")
    row = feasible.iloc[int(feasible["n"].to_numpy(int).argmin())]
    description = _describe_row(row, _get_label_columns(sample_sizes, "n"))
    has_several_sizes = feasible["n"].nunique() > 1
    infeasible_count = len(sample_sizes) - len(feasible)
    return [
        f"A sample of about {int(row['n']):,} estimates the {subject} with an RMSE of at most "
        f"{format_level(target_cv)} of the true value{include_if(has_several_sizes, f', with {description}')}.",
        include_if(has_several_sizes, f"Other settings require up to {int(feasible['n'].max()):,}."),
        include_if(infeasible_count, f"With {format_count(infeasible_count, 'setting')}, no size meets the target."),
    ]


def compare_settings(best: pd.DataFrame) -> list[str]:
    """State for each row of `best` which setting has the smallest error, or which ones are tied."""
    sentences = []
    for row in best.to_dict("records"):
        design = f"design {row['design']} and " if "design" in row else ""
        setting, *tied_settings = row["contenders"]
        comparison = (
            f"no setting is significantly better: {', '.join(map(str, sorted(row['contenders'])))} are within Monte "
            "Carlo error of the best"
            if tied_settings
            else f"setting {setting} has the smallest error, by more than Monte Carlo error"
        )
        sentences.append(f"With {design}n = {row['n']:,}, {comparison}.")
    return sentences


def compare_designs(table: pd.DataFrame, best: pd.DataFrame) -> list[str]:
    """State for each sample size which design has the smallest error, each at its best setting."""
    sentences = []
    for n, runs in best.groupby("n"):
        if len(runs) > 1:
            designs = dict(zip(runs["contenders"].str[0], runs["design"], strict=True))
            names = [designs[setting] for setting in find_best_unpaired_settings(table, list(designs))]
            comparison = (
                f"no design is significantly better: {quote_names(names)} are within Monte Carlo error of the best"
                if len(names) > 1
                else f"design '{names[0]}' has the smallest error, by more than Monte Carlo error"
            )
            sentences.append(f"With n = {n:,}, {comparison}.")
    return sentences


def list_warnings(table: pd.DataFrame, replicate_count: int, level: float) -> list[str]:
    """List warnings about significant undercoverage, and about replicates without an estimate."""
    warnings = [
        f"In up to {table[name].max():,} of the {replicate_count:,} replicates {cause}. They are counted under "
        f"'{name}' and excluded from the other statistics, which may therefore be optimistic."
        for name, cause in _FAILURE_CAUSES.items()
        if table[name].any()
    ]
    undercovers = table["coverage"] + Z_THRESHOLD * table["coverage_mcse"] < level - _COVERAGE_TOLERANCE
    if undercovers.any():
        warnings.append(
            f"Intervals are too narrow in {undercovers.sum():,} of the table's {format_count(len(table), 'row')}: the "
            f"minimum coverage is {format_percent(table['coverage'].min())}."
        )
    return warnings


def build_statistics_table(table: pd.DataFrame, label_columns: list[str], includes_cv: bool, caption: str) -> Table:
    """Build the block for `table`. The report shows fewer statistics than the summary, each with its error."""
    failure_columns = [name for name in _FAILURE_CAUSES if table[name].any()]
    summary_columns = [name for name in _SUMMARY_STATISTICS if name in table] + ["cv"] * includes_cv

    def select_report_columns(_summary: pd.DataFrame) -> pd.DataFrame:
        names = [name for name in _REPORT_STATISTICS if name != "mean_size" or table[name].nunique() > 1]
        columns = [name + suffix for name in names for suffix in ("", "_mcse") if name + suffix in table]
        return table[[*dict.fromkeys([*_get_label_columns(table), "n"]), *columns, *failure_columns]]

    summary = table[[*label_columns, *summary_columns, *failure_columns]]
    return Table(summary, caption, HEADINGS, percent_columns=PERCENT_COLUMNS, transform=select_report_columns)


def build_inclusion_table(inclusion: pd.DataFrame, setting: int, replicate_count: int) -> Table:
    """Tabulate the selection frequencies: of `setting` in the summary, and of the first settings in the report."""
    settings = sorted({*inclusion.index[:_MAX_DISPLAYED_SETTINGS], setting})
    columns = [f"Setting {index}" for index in settings]

    def tabulate_settings(_summary: pd.DataFrame) -> pd.DataFrame:
        shares = inclusion.loc[settings].T.set_axis(columns, axis=1)
        return shares.join(np.sqrt(shares * (1 - shares) / replicate_count).add_suffix("_mcse"))

    caption = include_if(len(settings) < len(inclusion), f"{len(settings)} of {len(inclusion):,} settings are shown.")
    summary = inclusion.loc[setting].sort_values(ascending=False, kind="stable").to_frame("share")
    return Table(summary, caption, HEADINGS, percent_columns=columns, transform=tabulate_settings)
