"""`elect`: an election on any matrix of risks."""

from collections.abc import Sequence
from typing import Any

from jaxsel._analysis.election import run_matrix_election
from jaxsel._inputs.elections.risk_matrix import validate_risk_matrix
from jaxsel._inputs.elections.rules import parse_rules
from jaxsel._runtime.entry_points import entry_point
from jaxsel.results.calls import record_call
from jaxsel.results.election import Election
from jaxsel.voting.rules import Rule


@record_call
@entry_point("Counting")
def elect(risks: Any, *, rules: str | Rule | Sequence[str | Rule] | None = None, engine: str = "auto") -> Election:
    """Hold an election on a voters x candidates matrix of risks, in which lower is better.

    Args:
        risks: An array, a table, or a file, which may contain PrefLib ballots. Candidates are labelled by column name,
            or by index. A column of voter numbers, or a first column of voter names, is ignored.
        rules: Any of plurality, condorcet, copeland, borda and stv (the default five), minimax, schulze
            and ranked_pairs, or a `jaxsel.voting.Rule`.
        engine: As in `vote`.

    Returns:
        The winners under each rule, and the statistics of the candidates.
    """
    named_rules = parse_rules(rules)
    values, labels = validate_risk_matrix(risks, named_rules)
    return Election(run_matrix_election(values, labels, named_rules))
