"""Sentences and tables that describe an election. `winners` maps each rule's name to the labels of its winners."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import pandas as pd

from jaxsel._inputs.elections.rules import CONTENDERS_SUFFIX
from jaxsel.results.document import Table
from jaxsel.results.phrases.common import capitalize_first, format_list, include_if

type Winners = Mapping[str, list[Any]]

MAX_DISPLAYED_WINNERS = 4

_RULE_DESCRIPTIONS = {
    "plurality": ("plurality", "Is the first choice of the most voters."),
    "condorcet": ("Condorcet", "Beats every other candidate head to head. Often none does."),
    "copeland": ("Copeland", "Has the most head-to-head wins minus losses."),
    "borda": ("Borda", "Has the best mean rank over all ballots."),
    "stv": (
        "single transferable vote",
        "Remains when the candidate with the fewest votes is repeatedly eliminated and its ballots are transferred.",
    ),
    "minimax": ("minimax", "Has the smallest maximum margin of defeat, head to head."),
    "schulze": (
        "Schulze",
        "Its strongest path of head-to-head wins to each other candidate is no weaker than the reverse.",
    ),
    "ranked_pairs": (
        "ranked pairs",
        "Is undefeated after head-to-head wins are locked by decreasing margin, skipping any that create a cycle.",
    ),
}
_HEADINGS = {
    "candidate": "Candidate",
    "model": "Model",
    "first_share": "First choices",
    "mean_rank": "Mean rank",
    "mean_risk": "Mean risk",
    "copeland": "Wins minus losses",
    "rule": "Rule",
    "lowest": "From penalty",
    "highest": "To penalty",
    "winner": "Winner",
    "close call": "Close call",
    "definition": "What the winner does",
}


def _describe_rule(rule: str) -> tuple[str, str]:
    """Return the title of `rule`, and a sentence that defines its winner."""
    name = rule.removesuffix(CONTENDERS_SUFFIX)
    title, definition = _RULE_DESCRIPTIONS.get(name, (name, ""))
    return title + include_if(name != rule, " among contenders"), definition


def _format_rule_title(rule: str) -> str:
    return capitalize_first(_describe_rule(rule)[0])


def format_rules(rules: Iterable[str]) -> str:
    """List the titles of `rules`, as in "Condorcet, Copeland and Borda"."""
    return format_list([_describe_rule(rule)[0] for rule in rules])


def find_main_winner(winners: Winners, labels: Iterable[Any]) -> Any:
    """Return the label that wins under the most rules. A k-way tie counts 1/k. The order of `labels` breaks ties."""
    scores = [dict.fromkeys(tied, 1 / len(tied)) for tied in winners.values() if tied]
    return max(labels, key=lambda label: sum(score.get(label, 0) for score in scores))


def describe_outcome(winners: Winners, close_rules: Collection[str], main: Any, subject: str, noun: str) -> list[str]:
    """State who wins, and where the rules disagree.

    Args:
        winners: The winners by rule.
        close_rules: The rules whose result is not significant.
        main: The label from `find_main_winner`.
        subject: The phrase for `main` that starts the first sentence.
        noun: "candidate" or "model".
    """
    no_condorcet_winner = include_if(
        winners.get("condorcet") == [], f"No {noun} beats every other head to head, which is a normal result."
    )
    won_rules = [rule for rule, tied in winners.items() if main in tied]
    if not won_rules:
        return [f"No {noun} wins by {format_rules(winners)}.", no_condorcet_winner]
    lost_rules = [rule for rule, tied in winners.items() if tied and main not in tied]
    tied_rules = [rule for rule in won_rules if len(winners[rule]) > 1]
    other_count = len({winner for rule in lost_rules for winner in winners[rule]})
    others_win = f"Other {noun}s win" if other_count > 1 else f"Another {noun} wins"

    def summarize_rules(rules: Collection[str]) -> str:
        return f"all {len(rules)} voting rules" if len(rules) == len(winners) > 2 else format_rules(rules)

    tie_clause = include_if(tied_rules, f", in a tie under {format_rules(tied_rules)}")
    return [
        f"{subject} wins by {summarize_rules(won_rules)}{tie_clause}.",
        include_if(lost_rules, f"{others_win} by {format_rules(lost_rules)}."),
        no_condorcet_winner,
        include_if(close_rules, f"The result by {summarize_rules(close_rules)} is a close call."),
    ]


def _format_winners(labels: list[Any], format_label: Callable[[Any], str]) -> str:
    hidden_count = len(labels) - MAX_DISPLAYED_WINNERS
    text = "; ".join(map(format_label, labels[:MAX_DISPLAYED_WINNERS])) or "none"
    return text + include_if(hidden_count > 0, f"; {hidden_count:,} more")


def build_winners_table(winners: Winners, is_close: Mapping[str, bool], shorten_label: Callable[[Any], str]) -> Table:
    """Tabulate the winners by rule.

    Args:
        winners: The winners by rule.
        is_close: For each rule that has a significance test, whether its result is a close call.
        shorten_label: Maps a label to its text in the report.
    """
    columns = {
        "winner": [_format_winners(labels, str) for labels in winners.values()],
        "close call": [include_if(rule in is_close, "yes" if is_close.get(rule) else "no") for rule in winners],
    }

    def add_definitions(table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(
            winner=[_format_winners(labels, shorten_label) for labels in winners.values()],
            definition=[_describe_rule(rule)[1] for rule in winners],
        ).rename(index=_format_rule_title)

    table = pd.DataFrame(columns, pd.Index(list(winners), name="rule"))
    return Table(table, "All rules count the same ballots.", _HEADINGS, transform=add_definitions)


def build_standings_table(
    table: pd.DataFrame,
    risk_definition: str,
    error_caption: str,
    shorten_label: Callable[[Any], str],
    report_only_columns: Collection[str] = (),
) -> Table:
    """Present `Election.table`, with a caption that defines each column that is not empty."""
    definitions = {
        "first_share": "First choices is the share of voters who rank it first.",
        "mean_rank": "Mean rank is among all candidates, and 1 is best.",
        "mean_risk": f"Mean risk is {risk_definition}, and lower is better.",
        "copeland": "Wins minus losses counts the head-to-head results against all other candidates.",
    }
    sentences = [definition for name, definition in definitions.items() if table[name].notna().any()]
    return Table(
        table.drop(columns=list(report_only_columns)),
        " ".join([*sentences, error_caption]),
        _HEADINGS,
        percent_columns=["first_share"],
        transform=lambda _: table.rename(index=shorten_label, columns=lambda name: name.replace("_se", "_mcse")),
    )


def build_penalty_path_table(path: pd.DataFrame) -> Table:
    """Present the result of `Vote.penalty_path`."""
    caption = "The same voters, with other penalties for each coefficient. A higher penalty favours smaller models."
    return Table(
        path, caption, _HEADINGS, transform=lambda data: data.assign(rule=data["rule"].map(_format_rule_title))
    )
