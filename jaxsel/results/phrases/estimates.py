"""Sentences, tables and figures that describe a table of survey estimates."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import groupby, islice
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._analysis.samples.estimate_table import EstimateOutcome
from jaxsel._inputs.samples.table_request import TableRequest, Variable
from jaxsel.results.charts.figures import Chart
from jaxsel.results.charts.kinds import draw_intervals
from jaxsel.results.document import Block, Figure, Table
from jaxsel.results.phrases.common import (
    capitalize_first,
    format_count,
    format_label,
    format_level,
    format_list,
    include_if,
)
from jaxsel.results.render.rounding import (
    NOT_AVAILABLE,
    choose_estimate_decimals,
    format_column,
    format_interval,
    format_percent,
    format_to_standard_error,
)

_MAX_FIGURE_COUNT = 6
_MAX_DESCRIBED_VARIABLE_COUNT = 3
MAX_RELIABLE_CV = 0.3
"""The coefficient of variation above which statistical offices commonly flag an estimate."""

_HEADINGS = {
    "variable": "Variable",
    "quantile": "Quantile",
    "chi2": "Pearson's chi-squared",
    "df1": "Numerator df",
    "df2": "Denominator df",
}


def describe_condition(request: TableRequest) -> str:
    """Describe the subpopulation's condition, or return "" if there is none. An unnamed array is labelled "where"."""
    return "the provided condition holds" if request.where == "where" else request.where or ""


def describe_reference(request: TableRequest) -> str:
    """Describe the subtraction of the reference domain, or return "" if there is none."""
    return include_if(request.reference is not None, f", minus that for {format_label(request.reference_label)}")


def _get_variable_rows(outcome: EstimateOutcome, start: int, stop: int) -> pd.DataFrame:
    """Get the rows of the variables from `start` to `stop`."""
    row_count = len(outcome.table) // len(outcome.request.variables)
    return outcome.table.iloc[start * row_count : stop * row_count]


def _drop_single_variable(rows: pd.DataFrame) -> pd.DataFrame:
    """Drop the index level of the variable, if `rows` have only one and have other labels."""
    is_redundant = rows.index.nlevels > 1 and rows.index.names[0] == "variable" and len(rows.index.unique(0)) == 1
    return rows.droplevel(0) if is_redundant else rows


def _describe_estimand(statistic: str, variable: str) -> str:
    """Name the estimand, as in "mean of income" or "share with sex = f"."""
    if statistic in ("mean", "total") and variable.endswith("]"):
        name, _, level = variable[:-1].partition("[")
        return f"{'share' if statistic == 'mean' else 'number'} with {name} = {level}"
    return f"{'statistic' if statistic == 'lambda' else statistic} of {variable}"


def _format_row(row: Any, level: str) -> str:
    value = format_to_standard_error(row["estimate"], row["se"])
    if pd.isna(row["lower"]):
        return f"{value} (with no interval)"
    if row["lower"] == row["upper"]:
        return f"{value} (with no sampling error)"
    return f"{value} ({level} interval {format_interval(row['lower'], row['upper'], row['se'])})"


def _describe_range(estimand: str, rows: pd.DataFrame, level: str) -> str:
    # Domains too small for a standard error tend to have extreme estimates, which would distort the range.
    lacks_error = rows["se"].isna()
    omission = ""
    if lacks_error.any() and not lacks_error.all():
        omission = f" That leaves out {lacks_error.sum():,} with no standard error."
        rows = rows[~lacks_error]
    minimum, maximum = (
        f"{_format_row(rows.iloc[index], level)} for {format_label(rows.index[index])}"
        for index in np.argsort(rows["estimate"].to_numpy())[[0, -1]]
    )
    if len(rows) == 1:
        return f"The {estimand} is estimated at {minimum}.{omission}"
    domain_names = format_list(list(rows.index.names))
    return f"By {domain_names}, the estimated {estimand} ranges from {minimum} to {maximum}.{omission}"


def _describe_variable(outcome: EstimateOutcome, index: int) -> str:
    request = outcome.request
    level = format_level(request.level)
    variable = request.variables[index].label
    estimand = _describe_estimand(request.statistic, variable)
    all_rows = _drop_single_variable(_get_variable_rows(outcome, index, index + 1))
    is_missing = all_rows["estimate"].isna()
    rows = all_rows[~is_missing] if is_missing.any() else all_rows
    if rows.empty:
        return f"The {estimand} cannot be estimated."
    if request.reference is not None:
        significant = [format_label(label) for label in rows.index[(rows["lower"] > 0) | (rows["upper"] < 0)]]
        return (
            f"The {estimand} differs clearly from that for {format_label(request.reference_label)} in "
            f"{len(significant):,} of {format_count(len(all_rows), 'comparison')}"
            f"{include_if(significant, f': {format_list(significant)}')}."
        )
    if request.statistic != "quantile":
        if request.domain_names:
            return _describe_range(estimand, rows, level)
        return f"The {estimand} is estimated at {_format_row(rows.iloc[0], level)}."
    if request.domain_names:
        central = min(rows.index.unique("quantile"), key=lambda probability: abs(probability - 0.5))
        return _describe_range(f"{format_level(central)} {estimand}", rows.xs(central, level="quantile"), level)
    quantiles = [f"the {format_level(label)} quantile at {_format_row(row, level)}" for label, row in rows.iterrows()]
    return f"For {variable}, the sample puts {format_list(quantiles)}."


def describe_estimates(outcome: EstimateOutcome) -> list[str]:
    """Describe the estimates of the first few variables, in a sentence for each."""
    described_count = min(len(outcome.request.variables), _MAX_DESCRIBED_VARIABLE_COUNT)
    remaining_count = len(outcome.request.variables) - described_count
    return [
        *(_describe_variable(outcome, index) for index in range(described_count)),
        include_if(remaining_count, f"The table has {format_count(remaining_count, 'more variable')}."),
    ]


def list_missing_value_notes(outcome: EstimateOutcome) -> list[str]:
    """List the notes on excluded rows, and on estimates or standard errors that are NaN."""
    statistic = outcome.request.statistic
    notes = [
        f"'{name}' is missing in {count:,} rows, which are excluded from its estimates."
        for name, count in outcome.request.excluded_counts.items()
    ]
    lacks_estimate, lacks_error = (np.isnan(outcome.table[name].to_numpy()) for name in ("estimate", "se"))
    if lacks_estimate.any():
        notes.append("An estimate is blank if its domain has no values, or if it is undefined, as 1 / 0 is.")
    if (lacks_error & ~lacks_estimate).any():
        quantile_case = include_if(statistic == "quantile", ", or a quantile at the sample maximum,")
        notes.append(f"A domain with one sampling unit{quantile_case} has no standard error for its {statistic}.")
    return notes


def describe_imprecision(outcome: EstimateOutcome) -> str:
    """Build the warning for estimates with a high coefficient of variation, or return "" if there are none."""
    row_count = int((outcome.table["cv"].to_numpy() > MAX_RELIABLE_CV).sum())
    return include_if(
        row_count and outcome.request.reference is None,
        f"The standard error exceeds {format_percent(MAX_RELIABLE_CV)} of the estimate in "
        f"{format_count(row_count, 'row')}.",
    )


def _format_report_columns(table: pd.DataFrame, decimals: int, heading: str, level: str) -> pd.DataFrame:
    intervals = zip(format_column(table["lower"], decimals), format_column(table["upper"], decimals), strict=True)
    columns = {
        heading: format_column(table["estimate"], decimals),
        "Standard error": format_column(table["se"], decimals),
        f"{level} interval": [low if low == NOT_AVAILABLE else f"{low} to {high}" for low, high in intervals],
        "Relative error": [format_percent(cv, 1) for cv in table["cv"]],
        "Rows": table["n"].to_numpy(),
        "Degrees of freedom": format_column(table["df"], int(table["df"].dtype.kind == "f")),
        "Design effect": format_column(table["deff"], 2),
    }
    return pd.DataFrame(columns, table.index)


def _iterate_responses(outcome: EstimateOutcome) -> Iterator[tuple[Variable, pd.DataFrame]]:
    """Yield each response's first variable, and the rows of all of its variables."""
    start = 0
    for _, group in groupby(outcome.request.variables, lambda variable: variable.response):
        variables = list(group)
        yield variables[0], _get_variable_rows(outcome, start, start + len(variables))
        start += len(variables)


def build_estimate_blocks(outcome: EstimateOutcome) -> list[Block]:
    """Build the table of estimates. The report has a separate table for each number of decimals."""
    level = format_level(outcome.request.level)
    caption = (
        f"Intervals of this kind cover the population value in about {level} of samples. The relative error is the "
        "standard error divided by the estimate. The design effect is the variance divided by that of a simple random "
        "sample of the same size."
    )
    if np.isnan(outcome.table.to_numpy(float)).any():
        caption += f" {NOT_AVAILABLE} marks a value that cannot be estimated from the sample."
    heading = "Estimate" if outcome.request.reference is None else "Difference"

    @cache
    def format_tables() -> list[pd.DataFrame]:
        # Responses in different units cannot share a column.
        groups = defaultdict(list)
        for _, rows in _iterate_responses(outcome):
            groups[choose_estimate_decimals(rows)].append(rows)
        return [_format_report_columns(pd.concat(rows), decimals, heading, level) for decimals, rows in groups.items()]

    return [
        Table(outcome.table, caption, _HEADINGS, transform=lambda _: format_tables()[0]),
        lambda: [Table(table, "", _HEADINGS) for table in format_tables()[1:]],
    ]


def build_association_table(tests: pd.DataFrame, domain_names: list[str]) -> Table:
    """Build the table of `Estimate.association`."""
    caption = (
        f"Each row tests whether a variable is independent of {format_list(domain_names)}. F is Pearson's statistic "
        "after a second-order correction for the design."
    )
    return Table(tests, caption, _HEADINGS, transform=lambda data: data.assign(p=list(map(_format_p_value, data["p"]))))


def _format_p_value(p_value: float) -> str:
    return "<0.001" if p_value < 0.001 else format_column([p_value], 3)[0]


def _describe_response(statistic: str, variable: Variable) -> str:
    """Name the estimands of the response that `variable` belongs to, as in "share at each level of sex"."""
    if not variable.is_indicator or statistic not in ("mean", "total"):
        return _describe_estimand(statistic, variable.response)
    noun = "share" if statistic == "mean" else "number"
    return f"{noun} {'with' if variable.level is None else 'at each level of'} {variable.response}"


def _build_interval_figure(request: TableRequest, variable: Variable, rows: pd.DataFrame) -> Figure:
    def draw_chart(ax: Any) -> None:
        title = capitalize_first(_describe_response(request.statistic, variable)) + describe_reference(request)
        table = rows.set_axis(list(map(format_label, rows.index)))
        draw_intervals(ax, table, title, reference=None if request.reference is None else 0.0)

    lacks_interval = (np.isnan(rows["lower"].to_numpy()) & ~np.isnan(rows["estimate"].to_numpy())).any()
    caption = f"Each dot is an estimate, and each bar its {format_level(request.level)} interval."
    caption += include_if(lacks_interval, " A hollow dot has no standard error.")
    return Figure(Chart(draw_chart, len(rows)), caption)


def build_interval_figures(outcome: EstimateOutcome) -> list[Figure]:
    """Build a figure for each of the first responses, since their units differ. A factor's levels share one."""
    responses = islice(_iterate_responses(outcome), _MAX_FIGURE_COUNT)
    return [_build_interval_figure(outcome.request, first, _drop_single_variable(rows)) for first, rows in responses]


def describe_interval_method(outcome: EstimateOutcome) -> str:
    """Describe the confidence intervals, for a methods section."""
    request = outcome.request
    if request.statistic == "quantile":
        return "Intervals for quantiles invert an interval for the distribution function (Woodruff, 1952)."
    method = "Intervals used Student's t"
    method += include_if(outcome.variance.adjusts_for_skewness, ", extended in the direction of any skew")
    has_shares = request.statistic == "mean" and any(variable.label.endswith("]") for variable in request.variables)
    if has_shares and request.reference is None:
        return f"{method}, but those of shares were restricted to [0, 1] (Korn and Graubard, 1998)."
    return f"{method}."
