"""PrefLib's files of ranked ballots: .soc, .soi, .toc and .toi.

Lines such as `# ALTERNATIVE NAME 2: Elm` name the candidates. A line such as `12: 2,{1,3}` represents twelve voters who
rank candidate 2 first, and candidates 1 and 3 tied second.
"""

import re
from collections import Counter

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError

SUFFIXES = (".soc", ".soi", ".toc", ".toi")
MAX_RANK_COUNT = 10**8
"""The limit on voters x candidates."""

_NAME = re.compile(r"^#\s*ALTERNATIVE NAME (\d+):(.*)$", re.MULTILINE)
_TIE_GROUP = r"(?:\d+|\{\d+(?:,\d+)*\})"
_BALLOT = re.compile(rf"(\d+):((?:{_TIE_GROUP}(?:,{_TIE_GROUP})*)?)")


def is_preflib(text: str) -> bool:
    """Whether a text starts with PrefLib's header."""
    return text.lstrip().startswith("#") and _NAME.search(text, 0, 10_000) is not None


def _parse_ranks(order: str, columns: dict[int, int], line_number: int) -> np.ndarray:
    """Return each candidate's rank in one ballot. Unranked candidates are tied last."""
    ranks = np.zeros(len(columns), int)
    ranked_count = 0
    for tie_group in re.findall(_TIE_GROUP, order):
        tied = [int(number) for number in re.findall(r"\d+", tie_group)]
        for candidate in tied:
            if candidate not in columns or ranks[columns[candidate]]:
                problem = "twice" if candidate in columns else "that the header does not name"
                raise InputError(f"Line {line_number} ranks a candidate {problem}: {candidate}. Correct or remove it.")
            ranks[columns[candidate]] = ranked_count + 1
        ranked_count += len(tied)
    return np.where(ranks > 0, ranks, ranked_count + 1)


def read_preflib(text: str) -> pd.DataFrame:
    """Read ballots.

    Args:
        text: The file's content.

    Returns:
        Ranks from 1, with a row for each voter and a column for each candidate.
    """
    names = {int(number): name.strip() or number for number, name in _NAME.findall(text)}
    data_type = re.search(r"^#\s*DATA TYPE:\s*(\w+)", text, re.MULTILINE)
    if not names or (data_type and f".{data_type[1]}" not in SUFFIXES):
        raise InputError(
            "jaxsel reads only PrefLib's rankings (soc, soi, toc and toi) in the format of 2022 and later, whose "
            "header has lines such as '# ALTERNATIVE NAME 1: Ash'."
        )
    columns = {number: column for column, number in enumerate(names)}
    counts = []
    ballots = []
    for number, line in enumerate(text.splitlines(), 1):
        if not (packed := "".join(line.split())) or packed.startswith("#"):
            continue
        if not (ballot := _BALLOT.fullmatch(packed)):
            raise InputError(f"Line {number} is not a ballot such as '12: 2,1,3': '{line[:60]}'. Correct or remove it.")
        counts.append(int(ballot[1]))
        ballots.append(_parse_ranks(ballot[2], columns, number))
    voter_count = sum(counts)
    declared_count = re.search(r"^#\s*NUMBER VOTERS:\s*(\d+)", text, re.MULTILINE)
    if not voter_count or (declared_count and int(declared_count[1]) != voter_count):
        expected = f", but its header says {int(declared_count[1]):,}" if declared_count else ""
        raise InputError(f"The file holds the ballots of {voter_count:,} voters{expected}. It may be truncated.")
    if voter_count * len(names) > MAX_RANK_COUNT:
        raise InputError(
            f"{voter_count:,} voters rank {len(names):,} candidates; the limit is {MAX_RANK_COUNT:,} ranks in all."
        )
    name_counts = Counter(names.values())
    labels = [name if name_counts[name] == 1 else f"{name} ({number})" for number, name in names.items()]
    return pd.DataFrame(np.repeat(ballots, counts, axis=0), columns=labels, copy=False)
