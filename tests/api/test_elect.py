import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsel
from jaxsel.voting import RULES
from tests import references


def test_tables_match_reference_count():
    risks = np.random.default_rng(0).integers(0, 6, (40, 5)).astype(float)
    result = jaxsel.elect(risks)
    expected = references.compute_standings(risks)
    assert result.winners == references.find_winners(risks)
    assert_allclose(result.table.sort_index()[expected.columns], expected)
    assert_allclose(result.pairwise.sort_index().sort_index(axis=1), references.count_pairwise_support(risks) / 40)
    assert_allclose(result.ranks @ result.ranks.columns, result.table.mean_rank)
    assert_allclose(result.ranks[1], result.table.first_share)
    rounds = pd.DataFrame(references.run_stv(risks)[0]).astype(float)
    assert_allclose(result.stv_rounds[rounds.columns], rounds)
    assert json.loads(json.dumps(result.to_dict()))["winners"] == result.winners


def test_engines_agree_on_ballots_with_ties():
    risks = np.random.default_rng(0).integers(0, 6, (41, 7))
    compiled, eager = (jaxsel.elect(risks, rules=list(RULES), engine=engine) for engine in ("jax", "numpy"))
    assert (compiled.engine, eager.engine) == ("jax", "numpy")
    assert compiled.winners == eager.winners
    assert_allclose(compiled.table, eager.table)
    assert_allclose(compiled.pairwise, eager.pairwise)


def test_cycle_has_no_condorcet_winner():
    result = jaxsel.elect(pd.DataFrame([[0, 1, 2], [2, 0, 1], [1, 2, 0]], columns=list("abc")))
    assert result.winners["condorcet"] == []
    assert result.winners["copeland"] == ["a", "b", "c"]
    assert "normal result" in repr(result)


@pytest.mark.parametrize(("risks", "winner"), [([[3.0]], 0), ([[2.0, 1.0, 3.0]], 1), ([[1.0], [2.0]], 0)])
def test_one_voter_or_one_candidate(risks, winner):
    result = jaxsel.elect(risks, rules=jaxsel.voting.RULES)
    assert all(winners == [winner] for winners in result.winners.values())
    assert result.stv_rounds.columns[0] == winner


@pytest.mark.parametrize(("first_vote_count", "is_close"), [(510, True), (600, False)])
def test_close_calls(first_vote_count, is_close):
    result = jaxsel.elect([[0, 1]] * first_vote_count + [[1, 0]] * (1000 - first_vote_count), rules=jaxsel.voting.RULES)
    assert result.close_calls == ({rule: [1] for rule in jaxsel.voting.RULES} if is_close else {})


def test_only_requested_rules_are_counted():
    result = jaxsel.elect(np.eye(3), rules="plurality")
    assert result.table[["mean_rank", "copeland"]].isna().all().all()
    assert_allclose(result.ranks.sum(axis=1), 1)


@pytest.mark.parametrize(
    ("risks", "options", "message"),
    [
        ([[1, np.nan]], {}, "candidate '1' in row 1 is missing"),
        ([[1, 2], [np.inf, 1]], {}, "candidate '0' in row 2 is infinite"),
        ([1, 2], {}, "a row for each voter"),
        (pd.DataFrame({"who": ["ann", "bo"], "a": [1, 2]}), {}, "'who' must hold numbers"),
        ([[1, 2]], {"rules": ["bordo"]}, "Did you mean 'borda'"),
        ([[1, 2]], {"rules": [max]}, "Wrap a function in a Rule"),
        ([[1, 2]], {"rules": max}, "Wrap a function in a Rule"),
        (np.zeros((1, 2000)), {"rules": ["schulze"]}, "at most 1,024"),
        (np.zeros((1, 20_000)), {}, "the limit is 10,000"),
    ],
)
def test_invalid_input_raises(risks, options, message):
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.elect(risks, **options)


def test_voter_name_column_is_ignored():
    result = jaxsel.elect({"name": ["Ann", "Bo", "Cy"], "walk": [1, 2, 2], "bus": [2, 1, 1]})
    assert list(result.table.index) == ["bus", "walk"]


@pytest.mark.parametrize("remarks", [("late", "", "by post"), ("", "", ""), ("2", "", "see 2")])
def test_remarks_column_error_has_name_and_hint(tmp_path, remarks):
    (tmp_path / "risks.csv").write_text("walk,bus,Notes\n1.5,2,{}\n2.5,1,{}\n1.5,3,{}\n".format(*remarks))
    with pytest.raises(jaxsel.InputError, match=r"'Notes'.*remarks, delete it"):
        jaxsel.elect(tmp_path / "risks.csv")


def test_count_column_raises():
    with pytest.raises(jaxsel.InputError, match="'Freq' looks like a count of voters"):
        jaxsel.elect({"walk": [1, 2], "bus": [2, 1], "Freq": [30, 1]})
