"""Formatting of `Selection.table` for the summary and for the report."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

REPORT_HEADINGS = {
    "model": "Model",
    "step": "Step",
    "size": "Slopes",
    "rss": "Residual sum of squares",
    "deviance": "Deviance",
    "score": "Score",
    "score_se": "Its standard error",
    "delta": "Behind the best",
    "weight": "Weight",
    "separated": "Separated",
}


def format_distinct_values(values: np.ndarray) -> list[str]:
    """Format `values` with common decimals: five significant digits, or as many as distinguish unequal values."""
    finite = values[np.isfinite(values)]
    max_magnitude = np.abs(finite).max(initial=0)
    if not 1e-4 < max_magnitude < 1e15:
        return ["" if np.isnan(value) else f"{value:.8g}" for value in values]
    integer_digit_count = int(np.floor(np.log10(max_magnitude))) + 1
    gaps = np.diff(np.sort(finite))
    min_gap = gaps[gaps > 1e-9 * max_magnitude].min(initial=max_magnitude)
    decimals = max(0, 5 - integer_digit_count, int(np.ceil(-np.log10(min_gap))))
    return ["" if np.isnan(value) else f"{value:z.{decimals}f}" for value in values]


def _format_scores(scores: pd.Series) -> list[str]:
    """Format `scores` with enough decimals to show three significant digits of their range."""
    score_range = np.ptp(scores[np.isfinite(scores)]) if len(scores) > 1 else 0
    decimals = max(1, 2 - int(np.floor(np.log10(score_range or 1))))
    return [f"{score:z,.{decimals}f}" for score in scores]


def _drop_comparison_columns(table: pd.DataFrame) -> pd.DataFrame:
    return table.drop(columns=["delta", "weight"]) if len(table) == 1 else table


def describe_moves(path: np.ndarray, labels: list[str]) -> pd.Index:
    """Label each model of a greedy `path`, a models x terms mask, by the move that reached it."""
    steps, terms = np.nonzero(path[1:] != path[:-1])
    moves = zip(path[steps + 1, terms], terms, strict=True)
    descriptions = [f"{'add' if is_added else 'drop'} {labels[term]}" for is_added, term in moves]
    return pd.Index(["start", *descriptions], name="step")


def format_summary_table(table: pd.DataFrame, moves: pd.Index | None) -> pd.DataFrame:
    """Format every non-empty column of `table`, with rows labelled by `moves` or else by model."""
    table = _drop_comparison_columns(table).dropna(axis=1, how="all")
    cells = {name: format_distinct_values(column.to_numpy(float)) for name, column in table.items()}
    cells["size"] = list(map(str, table["size"]))
    if "weight" in table:
        cells["weight"] = [f"{weight:.3f}" for weight in table["weight"]]
    if "separated" in table:
        cells["separated"] = ["yes" if is_separated else "" for is_separated in table["separated"]]
    return pd.DataFrame(cells | {"model": list(table.index)}) if moves is None else pd.DataFrame(cells, moves)


def format_report_table(table: pd.DataFrame, moves: pd.Index | None, model_names: Mapping[str, str]) -> pd.DataFrame:
    """Select the columns in `REPORT_HEADINGS`, with rows labelled by `moves` or else by `model_names`."""
    table = table.filter(REPORT_HEADINGS)
    table = table.assign(score=_format_scores(table["score"]), delta=_format_scores(table["delta"]))
    table = _drop_comparison_columns(table)
    return table.rename(index=model_names) if moves is None else table.set_axis(moves)
