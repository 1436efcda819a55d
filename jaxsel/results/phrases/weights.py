"""Sentences and tables that describe calibrated weights, for the documents of `Calibrated` and `Estimate`."""

import numpy as np
import pandas as pd

from jaxsel._analysis.samples.estimation import CalibrationOutcome
from jaxsel._analysis.samples.response_models import ResponseClasses
from jaxsel._core.errors import quote_names
from jaxsel.results.document import Block, Table
from jaxsel.results.phrases.common import format_count, format_list, include_if
from jaxsel.results.phrases.survey_methods import MAX_LISTED_TERM_COUNT
from jaxsel.results.render.summary import format_summary_number

G_WEIGHT_CAPTION = "Each row's design weight was multiplied by its g-weight. The dashed line marks 1, or no change."

_HEADINGS = {
    "margin": "Total of",
    "level": "Level",
    "population": "Population",
    "before": "Sample, before",
    "after": "Sample, after",
    "gap": "Gap",
    "weights": "Weights",
    "min": "Minimum",
    "25%": "Lower quartile",
    "median": "Median",
    "75%": "Upper quartile",
    "max": "Maximum",
    "kish_deff": "Kish's design effect",
    "sampled": "Sampled",
    "respondents": "Respondents",
    "response_rate": "Response rate",
    "factor": "Adjustment factor",
    "probability": "Fitted probability",
    "row": "Row",
    "column": "Column",
    "value": "Value",
}


def _describe_tuned_penalties(outcome: CalibrationOutcome) -> str:
    assignments = [
        f"{name} = {', '.join(f'{value:.3g}' for value in np.atleast_1d(outcome.penalties[name]))}"
        for name in outcome.tuned_penalties
    ]
    return include_if(assignments, f" Cross-validation selected {' and '.join(assignments)}.")


def describe_calibration(outcome: CalibrationOutcome, margins: pd.DataFrame) -> str:
    """Describe the terms that were calibrated on, and the range of the weights."""
    if margins.empty:
        consequence = "the design weights are unchanged" if outcome.response is None else "they are not calibrated"
        return f"No totals were provided, so {consequence}."
    terms = format_list(outcome.terms, MAX_LISTED_TERM_COUNT) or "its size"
    if outcome.is_logistic and outcome.terms:
        target = f"The weights are calibrated on the fitted probabilities of a logistic regression on {terms}."
    else:
        target = f"The weighted sample {'approaches' if margins['gap'].any() else 'matches'} the population on {terms}."
    weights, g_weights, negative_count = outcome.weights, outcome.g_weights, (outcome.weights < 0).sum()
    return (
        f"{target}{_describe_tuned_penalties(outcome)} Weights range from {format_summary_number(weights.min())} to "
        f"{format_summary_number(weights.max())} (g-weights {g_weights.min():.3g} to {g_weights.max():.3g}), and "
        f"{negative_count:,} {'is' if negative_count == 1 else 'are'} negative."
    )


def describe_response(outcome: CalibrationOutcome) -> str:
    """Describe the nonresponse adjustment, or return "" if there is none."""
    if (response := outcome.response) is None:
        return ""
    model = response.model
    terms = format_list(model.terms, MAX_LISTED_TERM_COUNT)
    if not terms:
        divisor = "the overall weighted response rate"
    elif isinstance(model, ResponseClasses):
        divisor = f"the weighted response rate within classes of {terms}"
    else:
        terms = include_if(model.selects, "the selected terms ") + terms
        divisor = f"the probability from a weighted logistic regression on {terms}"
    return (
        f"Of {len(response.sampled_weights):,} sampled rows, {len(response.weights):,} responded. Their design weights "
        f"were divided by {divisor}. Standard errors allow for estimating it."
    )


def build_response_blocks(outcome: CalibrationOutcome, table: pd.DataFrame | None) -> list[Block]:
    """Build the description and the table of `Calibrated.response_table`, unless that is None."""
    if table is None:
        return []
    caption = "The response rate is weighted. The factor is the mean multiplier of the respondents' design weights."
    return [describe_response(outcome), Table(table, caption, _HEADINGS, percent_columns=["response_rate"])]


def describe_normalised_weights(outcome: CalibrationOutcome, statistic: str) -> list[str]:
    """Build the note for a total from uncalibrated weights whose mean is at most about 1, unless it is a census."""
    sample, weights = outcome.sample, outcome.weights
    if (
        statistic != "total"
        or sample.weighting.has_margins
        or sample.design.is_population_scale
        or weights.mean() > 1.1
    ):
        return []
    return [
        f"The weights have a mean of {weights.mean():.3g}, so these are not totals for a larger population. Pass its "
        'size as population=, or use statistic="mean".'
    ]


def describe_far_rows(far_rows: pd.DataFrame) -> list[str]:
    """Build the note for population rows far outside the sample's range, if there are any."""
    if far_rows.empty:
        return []
    column, value, minimum, maximum = far_rows.iloc[0]
    return [
        f"The intervals are unreliable: the population rows with the index {quote_names(far_rows.index)} lie far "
        f"outside the sample's range. The first has {column} = {value:,.6g}, and the sample ranges from {minimum:,.6g} "
        f"to {maximum:,.6g}. Treat such units as a separate stratum."
    ]


def list_weight_warnings(negative_count: int, margins: pd.DataFrame) -> list[str]:
    """List the warnings for negative weights and for totals that the weights do not reproduce."""
    gap_count = np.count_nonzero(margins["gap"])
    return [
        include_if(
            negative_count,
            f"With {format_count(negative_count, 'negative weight')}, estimates for small domains can be out of range.",
        ),
        include_if(gap_count, f"The weights miss {gap_count:,} of the population totals, by the gaps in the table."),
    ]


def build_margin_table(margins: pd.DataFrame) -> Table | None:
    """Build the table of `Calibrated.table`, unless it is empty."""
    if margins.empty:
        return None
    caption = "Each known total, with its estimate before and after calibration. The gap is the remaining difference."
    return Table(margins, caption, _HEADINGS, transform=lambda data: data.rename({"N": "Population size"}, level=0))


def build_spread_table(spread: pd.DataFrame) -> Table:
    """Build the table of `Calibrated.spread`."""
    caption = (
        "The distribution of the weights. Kish's design effect is the factor by which their variation alone would "
        "multiply a variance."
    )
    labels = {"design": "Design", "adjusted": "Adjusted for nonresponse", "calibrated": "Calibrated", "g": "g-weights"}
    return Table(spread, caption, _HEADINGS, transform=lambda data: data.rename(labels))


def build_far_row_table(far_rows: pd.DataFrame) -> Table | None:
    """Build the table of `Calibrated.far_rows`, unless it is empty."""
    caption = "Population units far outside the sample's range. No weighting of the sample can represent them."
    return None if far_rows.empty else Table(far_rows.rename_axis("row"), caption, _HEADINGS)
