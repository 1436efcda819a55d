import numpy as np
import pandas as pd
import pyreadstat
import pytest

import jaxsel

CODES = pd.DataFrame(
    {
        "years": [8.0, 12, 16, 12],
        "level": [3.0, 1, 2, 1],
        "village": [1.0, 2, 3, 3],
        "area": ["east", "", " ", "west"],
    }
)
LABELS = {
    "years": {8: "primary only", 99: "not stated"},
    "level": {1: "low", 2: "middle", 3: "high", 9: "refused"},
    "village": {1: "Hill", 2: "Ford", 3: "Hill"},
}


@pytest.mark.parametrize(("name", "write"), [("t.dta", pyreadstat.write_dta), ("t.sav", pyreadstat.write_sav)])
def test_a_column_is_a_factor_only_if_every_value_has_a_label(tmp_path, name, write):
    write(CODES, str(tmp_path / name), variable_value_labels=LABELS)
    table = jaxsel.read(tmp_path / name)
    assert table.years.tolist() == [8, 12, 16, 12]
    assert table.level.tolist() == ["high", "low", "middle", "low"]
    assert table.level.cat.categories.tolist() == ["low", "middle", "high"]
    assert table.village.tolist() == ["Hill (1)", "Ford", "Hill (3)", "Hill (3)"]
    assert table.area.isna().tolist() == [False, True, True, False]
    assert jaxsel.read(tmp_path / name, labels=False).level.tolist() == [3, 1, 2, 1]


def test_codes_declared_missing_are_missing(tmp_path):
    ranges = {"years": [{"lo": 16, "hi": 99}], "level": [3], "area": ["west"]}
    pyreadstat.write_sav(CODES, str(tmp_path / "t.sav"), variable_value_labels=LABELS, missing_ranges=ranges)
    table = jaxsel.read(tmp_path / "t.sav")
    assert table.isna().sum().to_dict() == {"years": 1, "level": 1, "village": 0, "area": 3}
    assert table.level.cat.categories.tolist() == ["low", "middle"]
    stata = pd.DataFrame({"years": pd.Series([8, "a", 12], dtype=object)})
    labels = {"variable_value_labels": {"years": {"a": "refused"}}, "missing_user_values": {"years": ["a"]}}
    pyreadstat.write_dta(stata, str(tmp_path / "t.dta"), **labels)
    np.testing.assert_array_equal(jaxsel.read(tmp_path / "t.dta").years, [8, np.nan, 12])


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.dta", lambda table, path: table.to_stata(path, write_index=False, version=114)),
        ("t.dta", pyreadstat.write_dta),
        ("t.sav", pyreadstat.write_sav),
        ("t.xpt", pyreadstat.write_xport),
    ],
)
def test_encoding_option_applies_to_every_format(tmp_path, name, write):
    path = tmp_path / name
    write(pd.DataFrame({"city": ["QQQQ", "Oslo"]}), str(path))
    path.write_bytes(path.read_bytes().replace(b"QQQQ", "Łódź".encode("cp1250")))
    assert jaxsel.read(path, encoding="cp1250").city.tolist() == ["Łódź", "Oslo"]
    with pytest.raises(jaxsel.InputError, match="--encoding"):
        jaxsel.read(path, encoding="utf-8")
