import csv
import io
import json
import os
import sys
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow
import pyarrow.parquet
import pyreadstat
import pytest

import jaxsel
from jaxsel.cli import serialization

HEADER = ["link", "country", "item", "code", "note", "y", "w"]
ROWS = [
    ["", "NA", "1.10", "007", "=1+1", "-1", "10"],
    ["100000000000000001", "ZA", "1.1", "+44", " padded ", "2.5", "10"],
    ["100000000000000002", "null", "1e3", "-", "TRUE", "3", "10"],
]
WEIGHTS_OUT_ARGUMENTS = ("y ~ 1", "--weights", "w", "--weights-out")


def read_cells(path):
    """Read the rows of `path` as strings, without the two weight columns."""
    if path.endswith(".xlsx"):
        rows = list(openpyxl.load_workbook(path).active.values)[1:]
    elif path.endswith(".parquet"):
        rows = [list(row.values()) for row in pyarrow.parquet.read_table(path).to_pylist()]
    elif path.endswith(".json"):
        rows = [list(row.values()) for row in json.loads(Path(path).read_text())]
    else:
        rows = list(csv.reader(Path(path).read_text().splitlines(), delimiter="\t" if "tsv" in path else ","))[1:]
    return [["" if cell is None else str(cell) for cell in row[:-2]] for row in rows]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet", ".json"])
def test_weights_output_preserves_raw_text_columns(run_cli, suffix):
    Path("s.csv").write_text("\n".join(map(",".join, [HEADER, ROWS[0], [""] * 7, *ROWS[1:]])))
    assert run_cli("estimate", "s.csv", *WEIGHTS_OUT_ARGUMENTS, f"w{suffix}")[0] == 0
    actual = read_cells(f"w{suffix}")
    assert [row[:5] for row in actual] == [row[:5] for row in ROWS]
    assert [float(row[5]) for row in actual] == [-1, 2.5, 3]


def test_weights_output_preserves_separator_decimal_mark_and_row_names(run_cli):
    lines = [";y;w;calibrated_weight", "a;1,50;2,5;x", "b;2;2,5;y"]
    Path("s.csv").write_text("\n".join(lines))
    assert run_cli("estimate", "s.csv", *WEIGHTS_OUT_ARGUMENTS, "w.csv")[0] == 0
    assert Path("w.csv").read_text().splitlines() == [
        ";y;w;given_calibrated_weight;calibrated_weight;g_weight",
        *(f"{line};2,5;1,0" for line in lines[1:]),
    ]


def write_parquet(table, path):
    pyarrow.parquet.write_table(pyarrow.table(table | {"id": [10**17 + 1, None, 7]}), path)


def write_workbook(table, path):
    pd.DataFrame(table | {"id": [str(10**17 + 1), None, 7]}).to_excel(path, index=False)


def write_spss(table, path):
    labelled = {"variable_value_labels": {"id": {7: "seven", 99: "refused"}}, "missing_ranges": {"id": [99]}}
    pyreadstat.write_sav(pd.DataFrame(table | {"id": [99, None, 7]}), path, **labelled)


def write_stata(table, path):
    frame = pd.DataFrame(table | {"id": pd.Series(["a", None, 7], dtype=object)})
    pyreadstat.write_dta(frame, path, missing_user_values={"id": ["a"]})


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet", ".json"])
@pytest.mark.parametrize(
    ("name", "write", "expected_first_id"),
    [
        ("s.parquet", write_parquet, str(10**17 + 1)),
        ("s.xlsx", write_workbook, str(10**17 + 1)),
        ("s.sav", write_spss, "99"),
        ("s.dta", write_stata, ".a"),
    ],
)
def test_weights_output_preserves_columns_of_binary_formats(run_cli, name, write, expected_first_id, suffix):
    write({"code": ["NA", "007", "-1.10"], "y": [1.5, 2.5, 3.5], "w": [10, 10, 10]}, name)
    assert run_cli("estimate", name, *WEIGHTS_OUT_ARGUMENTS, f"w{suffix}")[0] == 0
    assert read_cells(f"w{suffix}") == [
        ["NA", "1.5", "10", expected_first_id],
        ["007", "2.5", "10", ""],
        ["-1.10", "3.5", "10", "7"],
    ]


def test_text_from_another_format_does_not_become_a_formula(run_cli):
    formulas, numbers = ["=1+1", "-SUM(A1)", "-2+3", "+A1", "@A1", " -2*3", "\t1"], ["-5", "+44", "-1.5e3", "-"]
    pd.DataFrame({"note": formulas + numbers, "y": range(11), "w": 2}).to_parquet("s.parquet")
    run_cli("estimate", "s.parquet", *WEIGHTS_OUT_ARGUMENTS, "w.csv")
    assert [row[0] for row in read_cells("w.csv")] == [f"'{text}" for text in formulas] + numbers


def test_workbook_escapes_characters_that_xml_cannot_hold(run_cli):
    notes = ["a\ufffeb", "\uffff", "\x01"]
    pd.DataFrame({"note\ufffe": notes, "y": [1, 2, 3], "w": 2}).to_parquet("s.parquet")
    assert run_cli("estimate", "s.parquet", *WEIGHTS_OUT_ARGUMENTS, "w.xlsx")[0] == 0
    assert [row[0] for row in read_cells("w.xlsx")] == ["a_xFFFE_b", "_xFFFF_", "_x0001_"]


def test_a_workbook_has_a_sheet_for_each_table(run_cli):
    assert run_cli("vote", "hald", "--draws", "300", "--penalty-path", "1,2", "--out", "t.xlsx")[0] == 0
    expected = [*jaxsel.vote("y ~ .", jaxsel.datasets.hald(), draws=300).tables(), "penalty_path"]
    assert openpyxl.load_workbook("t.xlsx").sheetnames == expected


def test_files_are_written_when_stdout_is_a_closed_pipe(run_cli, monkeypatch):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert run_cli("select", "hald", "--out", "t.csv") == (0, "", "")
    assert pd.read_csv("t.csv").model.tolist() == ["x1 + x2"]


def test_failure_of_one_output_does_not_prevent_the_others(run_cli, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(serialization, "serialize_result", raise_disk_full)
    status, stdout, stderr = run_cli("select", "hald", "--out", "t.csv", "--plot", "p.svg")
    assert (status, stderr) == (2, "jaxsel: Cannot write 't.csv': No space left on device\n")
    assert "x1 + x2" in stdout
    assert os.listdir() == ["p.svg"]


def test_unencodable_characters_are_escaped_on_stdout(run_cli, monkeypatch):
    jaxsel.datasets.hald().rename(columns={"x1": "größe"}).to_csv("data.csv", index=False)
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        assert run_cli("select", "data.csv", "y ~ .")[0] == 0
    assert rb"gr\xf6\xdfe + x2" in terminal.buffer.getvalue()


@pytest.mark.parametrize(
    ("path", "message"), [("directory.csv", "not a regular file"), ("t.xlsx", "pip install openpyxl")]
)
def test_outputs_are_checked_before_the_input_is_read(run_cli, monkeypatch, path, message):
    Path("directory.csv").mkdir()
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    assert message in run_cli("select", "absent.csv", "y ~ .", "--out", path)[2]
