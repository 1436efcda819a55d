import io
import sys

import numpy as np
import pandas as pd
import polars
import pyarrow
import pyreadstat
import pytest
from pandas.testing import assert_frame_equal

import jaxsel
from jaxsel._io.read import to_dataframe
from tests.references import make_mixed_data

EXPECTED_TABLE = pd.DataFrame({"kind": ["a b", "None", "c"], "x": [1.5, np.nan, -1234.25], "y": [2.0, 3.0, 4.0]})


def read_text(tmp_path, text, **options):
    (tmp_path / "table.csv").write_bytes(text.encode(options.get("encoding", "utf-8")))
    return jaxsel.read(tmp_path / "table.csv", **options)


def assert_expected_table(table):
    assert_frame_equal(table.astype({"kind": object}), EXPECTED_TABLE.astype({"kind": object}), check_dtype=False)


@pytest.mark.parametrize(
    "text",
    [
        "kind,x,y\na b,1.5,2\nNone,,3\nc,-1234.25,4\n",
        "kind;x;y\na b;1,5;2\nNone;NA;3\nc;-1.234,25;4",
        "\ufeffkind\tx\ty\r\na b\t1.5\t2\r\nNone\t#N/A\t3\r\nc\t\u22121234.25\t4\r\n",
        'Cement, 1932\n\nSource: lab,,\nkind,x,y\na b,1.5,2\n,,\n\nNone,.,3\nc,"-1,234.25",4\n,,\n',
        " kind , x , y \n a b , 1.5 , 2 \n None , n/a , 3\n c , -1234.25 , 4\n",
        '"","kind","x","y"\n"1","a b",1.5,2\n"2","None",NA,3\n"3","c",-1234.25,4\n',
        '"kind" "x" "y"\n"1" "a b" 1.5 2\n"2" "None" NA 3\n"3" "c" -1234.25 4\n',
        "kind;x;y\na b;1,500;2\nNone;;3\nc;-1\u202f234,25;4",
        "```csv\nkind,x,y\na b,1.5,2\nNone,,3\nc,-1234.25,4\n```\n",
        "sep=;\nkind;x;y;\na b;1.5;2;\nNone;-;3;\nc;-1234.25;4;\n",
    ],
)
def test_delimited_dialects_give_the_same_table(tmp_path, text):
    assert_expected_table(read_text(tmp_path, text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x;y\n1.234;2\n5.678;3\n", "'1.234' could have a decimal mark or a thousands"),
        ('x,y\n"1,234",2\n"5,678",3\n', "'1,234' could have"),
        ("x,y\n1,2\n3,4,5\n6,7\n", "Line 3 has 3 cells"),
        ("x,y,z\n1,2,3\n3,4\n6,7,8\n", "Line 3 has 2 cells"),
        ("1.5,2\n3,4\n5,6\n", "Add a row of column names"),
        ("0,1,2\n2,0,1\n1,2,0\n", "Add a row of column names"),
        ("x,,z\n1,2,3\n4,5,6\n", "Column 2 has no name"),
        ("who,x\na,1\nb,2\nTotal,3\n", "looks like a summary"),
        ("Details,Values\nname,total\nN,90\na,1\nb,2\n", "second header"),
        ("x,y\n", "no rows"),
        ("", "no table"),
    ],
)
def test_ambiguous_files_name_the_cause(tmp_path, text, message):
    with pytest.raises(jaxsel.InputError, match=message):
        read_text(tmp_path, text)


def test_decimal_and_encoding_options_resolve_ambiguity(tmp_path):
    assert read_text(tmp_path, "x;y\n1.234;2\n", decimal=",").x[0] == 1234
    assert read_text(tmp_path, "x;y\n1.234;2\n", decimal=".").x[0] == 1.234
    assert list(read_text(tmp_path, "größe,y\n1,2\n", encoding="cp1252")) == ["größe", "y"]
    with pytest.raises(jaxsel.InputError, match="--encoding"):
        jaxsel.read(tmp_path / "table.csv")


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.xlsx", lambda path: EXPECTED_TABLE.to_excel(path, startrow=2, startcol=1)),
        ("t.parquet", EXPECTED_TABLE.to_parquet),
        ("t.dta", lambda path: EXPECTED_TABLE.to_stata(path, write_index=False)),
        ("t.sav", lambda path: pyreadstat.write_sav(EXPECTED_TABLE, path)),
        ("t.xpt", lambda path: pyreadstat.write_xport(EXPECTED_TABLE, path)),
    ],
)
def test_binary_formats_are_read_like_csv(tmp_path, name, write):
    write(str(tmp_path / name))
    assert_expected_table(jaxsel.read(tmp_path / name))
    (tmp_path / name).write_bytes(b"damaged")
    with pytest.raises(jaxsel.InputError, match=f"Cannot read .*{name}"):
        jaxsel.read(tmp_path / name)


def test_standard_input_polars_and_arrow_are_read(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(EXPECTED_TABLE.to_csv().encode())))
    for table in ("-", polars.from_pandas(EXPECTED_TABLE), pyarrow.Table.from_pandas(EXPECTED_TABLE)):
        assert_expected_table(to_dataframe(table))


def test_missing_extra_error_names_install_command(tmp_path, monkeypatch):
    EXPECTED_TABLE.to_excel(tmp_path / "t.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(jaxsel.InputError, match="pip install openpyxl"):
        jaxsel.read(tmp_path / "t.xlsx")


DATA = make_mixed_data(0)


@pytest.mark.parametrize(
    ("data", "formula", "message"),
    [
        (
            DATA.assign(x1=DATA.x1.astype(object).mask(DATA.index == 4, "1O.5")),
            "y ~ .",
            "'x1' holds numbers, but row 5 has '1O.5'",
        ),
        (DATA.assign(x1=[f"{i % 3} kg" for i in range(60)]), "y ~ .", r"row 1 has '0 kg'.*C\(x1\)"),
        (DATA.assign(x1=[f"{i}.5-" for i in range(60)]), "y ~ .", "row 1 has '0.5-'"),
        (DATA.assign(name=[f"plot-{i}" for i in range(60)]), "y ~ .", r'looks like an identifier.*"y ~ \. - name"'),
        (DATA.rename(columns={"x1": "body mass"}), "y ~ body mass", "in backticks: `body mass`"),
        (DATA.assign(day=pd.Timestamp("2020-01-01")), "y ~ day", "'day' must hold numbers"),
        (DATA, "g ~ x0", "response 'g' must hold numbers"),
        (DATA.rename(columns={"x1": "x0"}), "y ~ .", "More than one column is named 'x0'"),
    ],
)
def test_invalid_column_raises(tmp_path, data, formula, message):
    data.to_csv(tmp_path / "table.csv", index=False)
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.select(formula, data if "day" in data else tmp_path / "table.csv")


def test_column_name_is_not_executed(tmp_path):
    name = f"open({str(tmp_path / 'ran')!r}, 'w')"
    data = DATA[["x0", "x1", "y"]].set_axis([name, "lambda", "y"], axis=1)
    assert len(jaxsel.select("y ~ . + exp(lambda)", data, criterion=0).terms) == 3
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("rows", [["1,2", "1,2,3,4"], ['"a,b",2', "1,2,"], ['1,5" x,3', "1,2", '1,7" x,3']])
def test_short_row_is_detected_when_separators_total_correctly(tmp_path, rows):
    (path := tmp_path / "t.csv").write_text("\n".join(["a,b,c", *["1,2,3"] * 5, *rows]))
    with pytest.raises(jaxsel.InputError, match="has 2 cells"):
        jaxsel.read(path)


@pytest.mark.parametrize("typo", ["SÜD", "süd.", "\uff53üd", "su\u0308d"])
def test_misspelled_label_does_not_add_a_level(tmp_path, typo):
    rows = [f"{i * i % 7},{label}" for i, label in enumerate([typo, *["nord", "süd"] * 5])]
    (path := tmp_path / "t.csv").write_text("\n".join(["y,g", *rows]), encoding="utf-8")
    if "\u0308" in typo:
        assert jaxsel.read(path).g.nunique() == 2
    else:
        with pytest.raises(jaxsel.InputError, match="Spell them alike"):
            jaxsel.select("y ~ g", path)
        assert len(jaxsel.select("y ~ C(g)", path, force_in="C(g)").coef) == 3
        assert (
            jaxsel.select("y ~ g", jaxsel.read(path).astype({"g": "category"}), force_in="g").predict(path).nunique()
            == 3
        )


def test_extra_columns_in_totals_table_are_ignored():
    sample = jaxsel.datasets.mu284().head(30)
    totals = pd.DataFrame({"source": "census", "Name": ["N", "P85"], "Total": [284, 8339]})
    sample = sample.assign(source="survey")
    results = [
        jaxsel.estimate("RMT85 ~ P85", sample, population=population)
        for population in (totals, {"N": 284, "P85": 8339})
    ]
    assert results[0].table.equals(results[1].table)


@pytest.mark.parametrize("first", [10**17, 10**19, 10**24])
@pytest.mark.parametrize("incomplete_row", [",", ",5", "NA,5", ".,5"])
def test_long_integers_stay_exact_with_missing_values(tmp_path, first, incomplete_row):
    table = read_text(tmp_path, f"home,y\n{first},1\n{incomplete_row}\n{first + 1},2\n")
    assert table.home.dropna().tolist() == [first, first + 1]


def test_long_arrow_integers_stay_exact_with_nulls(tmp_path):
    homes = polars.DataFrame({"home": [10**17, None, 10**17 + 1]})
    homes.write_parquet(tmp_path / "t.parquet")
    for table in (homes, homes.to_arrow(), tmp_path / "t.parquet"):
        assert to_dataframe(table).home.dropna().tolist() == [10**17, 10**17 + 1]


def test_an_empty_row_changes_no_type(tmp_path):
    assert_frame_equal(read_text(tmp_path, "a,b\n1,2.5\n,\n3,4\n"), read_text(tmp_path, "a,b\n1,2.5\n3,4\n"))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("# of rooms,price\n3,100\n4,120\n", ["# of rooms", "price"]),
        ("# made in May, by hand\n# of rooms;price\n3;100\n4;120\n", ["# of rooms", "price"]),
        ("# of rooms,area\nfew,east\nfew,west\n", ["# of rooms", "area"]),
        ("# made in May, by hand\nrooms,price\n3,100\n4,120\n", ["rooms", "price"]),
        ("# rooms price\n3 100\n4 120\n", ["rooms", "price"]),
        ("# census, both, years\nband,2023,2024\nyoung,1904,1910\nold,1998,2031\n", ["band", "2023", "2024"]),
        ("band,2020\nyoung,1204\nold,998\n", ["band", "2020"]),
        ("1990,2000,2010\n5,6,7\n8,9,9\n", ["1990", "2000", "2010"]),
    ],
)
def test_header_may_have_a_number_sign_or_years(tmp_path, text, names):
    table = read_text(tmp_path, text)
    assert (list(table), len(table)) == (names, 2)


def test_year_above_column_of_years_is_not_a_header(tmp_path):
    with pytest.raises(jaxsel.InputError, match="Add a row of column names"):
        read_text(tmp_path, "ann,1999\nbo,2001\ncy,1987\n")


@pytest.mark.parametrize(
    "labels",
    [["1. White", "2. Black", "3. Asian"], ["1 Male", "2 Female"], ["<25", "25-29", ">29"], ["0", "1", "2", "3+"]],
)
def test_numbered_labels_and_ranges_are_factors(labels):
    data = DATA.assign(g=np.resize(labels, len(DATA)))
    assert len(jaxsel.select("y ~ g", data, force_in="g").coef) == len(labels)


def test_single_interval_among_numbers_raises():
    with pytest.raises(jaxsel.InputError, match="row 1 has '3-4'"):
        jaxsel.select("y ~ g", DATA.assign(g=["3-4", *np.resize(["1", "2", "3"], len(DATA) - 1)]))


def test_one_column_of_phrases_is_not_split(tmp_path):
    assert read_text(tmp_path, "answer\nnot sure\nyes\nnot at all\nnot sure\n").shape == (4, 1)


def test_workbook_with_notes_and_decimal_commas_is_read(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as workbook:
        pd.DataFrame({"About": ["Made by hand", "In May"]}).to_excel(workbook, sheet_name="Read me", index=False)
        EXPECTED_TABLE.assign(x=["1,5", None, -1234.25]).to_excel(workbook, index=False)
    assert_expected_table(jaxsel.read(tmp_path / "t.xlsx"))
