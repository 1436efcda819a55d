"""Convert the `risks` argument of `elect` to a validated voters x candidates matrix."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError
from jaxsel._inputs.elections.rules import Rules, check_candidate_limit
from jaxsel._io.cells import format_row, is_text, to_numeric_array
from jaxsel._io.read import to_dataframe

MAX_CANDIDATE_COUNT = 10_000

_NON_CANDIDATE_HINT = " If the column is not a candidate, such as a column of remarks, delete it."
_COUNT_COLUMN_NAMES = ("count", "freq", "frequency", "votes", "voters", "weight")
_VOTER_ID_PATTERN = re.compile(r"(?<![a-z])(id|(voter|ballot|respondent)(id)?)(?![a-z])|^(row|index|draw|nr|#)$")


def _is_ranking_matrix(values: np.ndarray) -> bool:
    """Return whether every row is a permutation of consecutive ranks that start at 0, or at 1."""
    offsets = np.sort(values, axis=1) - np.arange(values.shape[1])
    return values.shape[1] > 1 and bool((offsets == 0).all() or (offsets == 1).all())


def _is_voter_id_column(name: str, values: np.ndarray, column: int) -> bool:
    """Return whether `column` contains voter IDs. An ambiguous column raises, since a guess could change the winner."""
    numbers = np.sort(values[:, column])
    voter_count, column_count = values.shape
    if voter_count < 3 or column_count < 2 or (numbers != numbers.round()).any() or (np.diff(numbers) == 0).any():
        return False
    words = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    if _VOTER_ID_PATTERN.search(words):
        return True
    indicators = [(np.diff(numbers) == 1).all(), _is_ranking_matrix(np.delete(values, column, axis=1)), voter_count > 7]
    if voter_count > column_count and sum(map(bool, indicators)) >= 2:
        raise InputError(
            f"Column '{name}' runs from {numbers[0]:.0f} to {numbers[-1]:.0f}, so it looks like the voters' numbers. "
            "Rename it to id, or remove it. If it is a candidate, add 0.5 to every risk, or in Python pass an array."
        )
    return False


def _is_voter_name_column(column: pd.Series) -> bool:
    """Return whether the cells are distinct strings that start with a letter."""
    return is_text(column) and column.is_unique and all(isinstance(cell, str) and cell[:1].isalpha() for cell in column)


def _read_table(risks: Any) -> tuple[np.ndarray, list[Any]]:
    """Return the values and the labels of the candidate columns, without columns that identify the voters."""
    frame = to_dataframe(risks)
    labels = list((risks if isinstance(risks, pd.DataFrame) else frame).columns)
    if len(frame.columns) > 2 and _is_voter_name_column(frame.iloc[:, 0]):
        frame, labels = frame.iloc[:, 1:], labels[1:]
    values = np.array([to_numeric_array(name, column, _NON_CANDIDATE_HINT) for name, column in frame.items()]).T
    # Risks are rarely integers, so the first row alone excludes most columns from the checks below.
    integer_columns = np.flatnonzero(values[0] == values[0].round()).tolist() if values.size else []
    for name in frame.columns[integer_columns]:
        if name.lower() in _COUNT_COLUMN_NAMES:
            raise InputError(
                f"Column '{name}' looks like a count of voters. Provide a row for each voter, or a PrefLib file. "
                "If it is a candidate, rename it."
            )
    id_columns = [column for column in integer_columns if _is_voter_id_column(frame.columns[column], values, column)]
    candidate_columns = [column for column in range(len(labels)) if column not in id_columns]
    return values[:, candidate_columns] if id_columns else values, [labels[column] for column in candidate_columns]


def _read_array(risks: Any) -> tuple[np.ndarray, list[Any]]:
    try:
        values = np.asarray(risks, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"risks must be a voters x candidates matrix of numbers: {error}") from error
    return values, list(range(values.shape[-1] if values.ndim else 0))


def validate_risk_matrix(risks: Any, rules: Rules) -> tuple[np.ndarray, list[Any]]:
    """Return `risks` as a finite matrix that is within the limits of `rules`, and the labels of its candidates."""
    is_table = isinstance(risks, str | os.PathLike | Mapping | pd.DataFrame) or hasattr(risks, "to_pandas")
    values, labels = _read_table(risks) if is_table else _read_array(risks)
    if values.ndim != 2 or values.size == 0:
        raise InputError(
            f"risks must have a row for each voter and a column for each candidate, not shape {values.shape}."
        )
    if len(labels) > MAX_CANDIDATE_COUNT:
        raise InputError(
            f"There are {len(labels):,} candidates; the limit is {MAX_CANDIDATE_COUNT:,}. Are voters in rows?"
        )
    check_candidate_limit([name for name, rule in rules.items() if rule.reads == "support"], len(labels))
    if not np.isfinite(values).all():
        voter, candidate = np.argwhere(~np.isfinite(values))[0]
        kind = "missing (NaN)" if np.isnan(values[voter, candidate]) else "infinite"
        raise InputError(
            f"The risk of candidate '{labels[candidate]}' in {format_row(voter)} is {kind}. "
            f"Provide a finite value, or remove that voter.{_NON_CANDIDATE_HINT}"
        )
    return values, labels
