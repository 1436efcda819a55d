import pandas as pd
import pytest

import jaxsel

HEADER = "# DATA TYPE: toi\n# NUMBER VOTERS: 6\n" + "".join(
    f"# ALTERNATIVE NAME {number}: {name}\n" for number, name in enumerate(["Ash", "Elm, Dutch", "Oak"], 1)
)
BALLOTS = pd.DataFrame([[1, 2, 3]] * 5 + [[2, 1, 3]] * 5 + [[2, 3, 1]] * 2, columns=["Ash", "Elm", "Oak"])


@pytest.mark.parametrize("name", ["votes.toi", "votes.txt"])
def test_preflib_orders_become_ranks(tmp_path, name):
    (tmp_path / name).write_text(HEADER + "3: 3, 1, 2\n2: {1,2},3\n1: 2\n")
    ranks = jaxsel.read(tmp_path / name)
    assert list(ranks) == ["Ash", "Elm, Dutch", "Oak"]
    assert ranks.to_numpy().tolist() == [[2, 3, 1]] * 3 + [[1, 1, 3]] * 2 + [[2, 1, 2]]
    assert jaxsel.elect(tmp_path / name).winners["plurality"] == ["Oak"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "5: 1,2,3\n", "5 voters, but its header says 6"),
        (HEADER + "6: 1,2,1\n", "Line 6 ranks a candidate twice"),
        (HEADER + "6: 1,4\n", "does not name: 4"),
        (HEADER + "6; 1,2\n", "Line 6 is not a ballot"),
        (HEADER.replace("toi", "cat") + "6: {1},{2,3}\n", "reads only PrefLib's rankings"),
        ("3\n1,Ash\n2,Elm\n3,Oak\n6,6,1\n6,1,2,3\n", "format of 2022"),
        (HEADER.replace("VOTERS", "X") + "99999999999: 1\n", "the limit is"),
    ],
)
def test_invalid_preflib_file_raises(tmp_path, text, message):
    (tmp_path / "votes.soc").write_text(text)
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.read(tmp_path / "votes.soc")


@pytest.mark.parametrize("name", ["VoterID", "id", "respondent_no", "Ballot #"])
def test_voter_id_column_is_dropped(name):
    assert jaxsel.elect(BALLOTS.assign(**{name: range(12)})).table.equals(jaxsel.elect(BALLOTS).table)


@pytest.mark.parametrize("numbers", [range(1, 13), range(12, 0, -1), range(100, 220, 10)])
def test_unnamed_sequence_column_raises(numbers):
    with pytest.raises(jaxsel.InputError, match="'No' runs from"):
        jaxsel.elect(BALLOTS.assign(No=numbers))


def test_candidate_name_is_not_treated_as_id_column():
    cycle = pd.DataFrame([[1, 2, 3], [2, 3, 1], [3, 1, 2]], columns=["David", "Madrid", "No"])
    assert jaxsel.elect(cycle).winners["borda"] == ["David", "Madrid", "No"]
