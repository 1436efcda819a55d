"""The result of `elect`."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import pandas as pd

from jaxsel._analysis.election import (
    MAX_UNBINNED_RANKS,
    ElectionOutcome,
    compute_pairwise_shares,
    compute_rank_shares,
    tabulate_stv_rounds,
)
from jaxsel._core.errors import InputError
from jaxsel._runtime.entry_points import entry_point
from jaxsel.results.base import Result
from jaxsel.results.charts import kinds
from jaxsel.results.charts.figures import Chart
from jaxsel.results.document import Block, Document, Figure
from jaxsel.results.phrases import elections
from jaxsel.results.phrases.common import format_count
from jaxsel.results.render.rounding import format_percent

RANKS_FIGURE = Figure("ranks", "The darker a cell, the more voters gave that rank. The best ranks are on the left.")
BALLOT_FIGURES = (
    Figure("pairwise", "Blue shows that most voters prefer the row to the column, and red the reverse."),
    Figure("stv", "Each line ends when its candidate is eliminated. Its votes transfer to the voters' next choices."),
)


class Election(Result):
    """The winners under each rule, and the statistics of the candidates. Errors are Monte Carlo errors over the voters.

    Attributes:
        winners: For each rule, all tied winners. The list is empty where there is no Condorcet winner.
        close_calls: The rules whose result another sample of voters could change, each with the alternative winners.
        table: By candidate: `first_share`, `mean_rank` and `mean_risk`, each with its error, and the `copeland` score.
            A column that no requested rule needs is NaN.
        voters: The number of voters.
        field_size: The number of candidates.
    """

    def __init__(self, outcome: ElectionOutcome) -> None:
        tally, labels = outcome.main_count
        self._election = outcome
        self.voters = tally.voters
        self.field_size = tally.field_size
        self.winners = outcome.winners
        self.close_calls = outcome.close_calls
        self.table = pd.DataFrame(outcome.statistics, labels).iloc[outcome.row_indices]

    @cached_property
    @entry_point("Counting")
    def pairwise(self) -> pd.DataFrame:
        """The share of voters who strictly prefer the row to the column."""
        shares = compute_pairwise_shares(self._election, self.dtype)
        return pd.DataFrame(shares, self.table.index, self.table.index.rename("over"))

    @cached_property
    @entry_point("Counting")
    def ranks(self) -> pd.DataFrame:
        """The share of ballots that give each rank. Over 256 candidates, a column is a bin that ends at its label."""
        shares, last_ranks = compute_rank_shares(self._election, self.dtype)
        return pd.DataFrame(shares, self.table.index, pd.Index(last_ranks, name="rank"))

    @cached_property
    def stv_rounds(self) -> pd.DataFrame:
        """The votes in the last rounds of the transferable vote, winner first. NaN after a candidate's elimination."""
        if self._election.stv_count is None:
            raise InputError('The transferable vote was not counted. Add "stv" to rules.')
        return tabulate_stv_rounds(self._election.stv_count, self._election.top)

    def _build_winner_blocks(self, winners: elections.Winners, shorten_label: Callable[[Any], str]) -> list[Block]:
        is_close = {name: name in self.close_calls for name, rule in self._election.rules.items() if rule.rivals}
        return [
            elections.build_winners_table(winners, is_close, shorten_label),
            "A close call is a result that another sample of voters could change. It reflects Monte Carlo error only.",
        ]

    def build_document(self) -> Document:
        main = elections.find_main_winner(self.winners, self.table.index)
        subject = f"Candidate {main}" if str(main).isdecimal() else str(main)
        voters, candidates = format_count(self.voters, "voter"), format_count(self.field_size, "candidate")
        first_share = self.table["first_share"].iloc[list(self.table.index).index(main)]
        error_caption = "After ± is a standard error, which treats the voters as a random sample."
        standings = elections.build_standings_table(self.table, "the mean of the voters' values", error_caption, str)
        return Document(
            title=f"An election among {candidates}",
            finding=[
                f"{voters} ranked {candidates}.",
                *elections.describe_outcome(self.winners, self.close_calls, main, subject, "candidate"),
                f"{subject} is the first choice of {format_percent(first_share)} of the voters.",
            ],
            figures=[RANKS_FIGURE],
            sections={
                "Winners": self._build_winner_blocks(self.winners, str),
                "Standings": [standings, *BALLOT_FIGURES],
            },
            methods=lambda: [
                f"We counted the ballots of {voters} by {elections.format_rules(self.winners)} (Brandt et al., 2016).",
                "A ballot tied for first place was split equally, and tied candidates shared the mean of their ranks.",
            ],
        )

    def charts(self) -> dict[str, Chart]:
        def draw_ranks(ax: Any) -> None:
            axis_label = "rank" if self.field_size <= MAX_UNBINNED_RANKS else "rank, up to"
            kinds.draw_heatmap(ax, self.ranks, "Where the voters rank each", axis_label)

        def draw_pairwise(ax: Any) -> None:
            kinds.draw_heatmap(ax, self.pairwise, "Who prefers the row to the column", "", True)

        def draw_stv(ax: Any) -> None:
            rounds = self.stv_rounds.iloc[:, :8].dropna(how="all").tail(7)
            row_numbers = self.table.index.union(rounds.columns, sort=False).get_indexer(rounds.columns) + 1
            title = "The last rounds of the transferable vote"
            kinds.draw_lines(ax, rounds, title, "votes", numbers=row_numbers.tolist())

        row_count = min(len(self.table), kinds.MAX_ROW_COUNT)
        charts = {"ranks": Chart(draw_ranks, row_count), "pairwise": Chart(draw_pairwise, row_count)}
        return charts if self._election.stv_count is None else charts | {"stv": Chart(draw_stv, 20)}

    def _get_summary_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("winners", "close_calls", "voters", "field_size")}
