import json
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal
from unittest.mock import create_autospec

import jax
import openpyxl
import pandas as pd
import pytest
import typer
from numpy.testing import assert_allclose

import jaxsel
from jaxsel.cli.application import COMMANDS, build_application
from jaxsel.cli.introspection import Keyword, inspect_entry_point
from jaxsel.cli.options import parse_design, parse_option

MARKUP_COLUMN_NAMES = {"x1": "=1+1", "x2": "<script>alert(1)</script>", "x3": "$a_$"}


def test_json_matches_the_python_result(run_cli):
    status, stdout, stderr = run_cli(
        "vote", "hald", "--draws", "300", "--rules", "borda,stv", "--force-in", "x1", "--json"
    )
    expected = jaxsel.vote("y ~ .", jaxsel.datasets.hald(), draws=300, rules=["borda", "stv"], force_in="x1").to_dict()
    assert (status, json.loads(stdout), stderr) == (0, expected, "")
    assert (expected["devices"], expected["dtype"]) == (jax.device_count(), "float64")


def test_estimate_exports_its_weights(run_cli, tmp_path):
    units = jaxsel.datasets.mu284()
    units[::7].to_csv("sample.csv")
    status, stdout, _ = run_cli(
        "estimate", "sample.csv", "RMT85 ~ P85", "--population", "mu284", "--weights-out", "w.csv", "--plot", "g.svg"
    )
    weights = pd.read_csv("w.csv")
    assert (status, "GREG total" in stdout) == (0, True)
    assert_allclose(weights.calibrated_weight @ weights.P85, units.P85.sum())
    assert b"<svg" in (tmp_path / "g.svg").read_bytes()


def test_simulate_accepts_lists(run_cli, tmp_path):
    status, stdout, _ = run_cli(
        "simulate",
        "mu284",
        "RMT85 ~ P85",
        "--n",
        "30",
        "--criterion",
        "2,bic",
        "--replicates",
        "20",
        "--variance",
        "naive",
        "--engine",
        "numpy",
        "--json",
        "--plot",
        "s.png",
    )
    assert (status, [row["criterion"] for row in json.loads(stdout)["table"]]) == (0, ["k=2", "bic"])
    assert (tmp_path / "s.png").read_bytes().startswith(b"\x89PNG")


def test_column_names_are_escaped_in_every_output(run_cli, tmp_path):
    jaxsel.datasets.hald().rename(columns=MARKUP_COLUMN_NAMES).to_csv("data.csv")
    assert run_cli("vote", "data.csv", "y ~ .", "--draws", "300", "--penalty-path", "1,4", "--report", "r.html")[0] == 0
    page = (tmp_path / "r.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert page.count("data:image/png") == 5
    assert "Winners at other penalties" in page
    assert jax.__version__ in page
    assert run_cli("elect", "data.csv", "--out", "t.csv")[0] == run_cli("elect", "data.csv", "--out", "t.xlsx")[0] == 0
    assert "'=1+1" in pd.read_csv("t.csv").candidate.tolist()
    cells = {cell.value: cell.data_type for cell in openpyxl.load_workbook("t.xlsx").active["A"]}
    assert cells["=1+1"] == "s"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["select", "data.csv", "y ~ .", "--out", "link.csv"], "would overwrite"),
        (["select", "data.csv", "y ~ .", "--out", "nowhere/t.csv"], "directory does not exist"),
        (["select", "data.csv", "y ~ .", "--plot", "t.docx"], "Unknown --plot format '.docx'. Choose"),
        (["select", "data.csv", "y ~ x9"], "Unknown column 'x9'"),
        (["vote", "missing.csv", "y ~ ."], "Cannot read 'missing.csv'"),
        (["calibrate", "unread.sav", "~ x", "--weights-out", "w.sav"], "Unknown --weights-out format '.sav'. Choose"),
        (["vote", "data.csv"], "Give a formula"),
        (["simulate", "mu284", "--n", "1,000"], "thousands separator"),
        (["select", "data.csv", "y ~ .", "--n-best", "two"], "--n-best must be a number"),
        (["tune", "mu284", "--n", "20,40"], "n must be an integer"),
    ],
)
def test_invalid_input_exits_2_with_one_message(run_cli, tmp_path, arguments, message):
    original = jaxsel.datasets.hald().to_csv()
    (tmp_path / "data.csv").write_text(original)
    (tmp_path / "link.csv").symlink_to("data.csv")
    status, stdout, stderr = run_cli(*arguments)
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr
    assert (tmp_path / "data.csv").read_text() == original


@pytest.mark.parametrize(("option", "expected"), [("--help", list(COMMANDS)), ("--version", [jaxsel.__version__])])
def test_global_options_import_no_numerical_library(option, expected):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "jaxsel", option], capture_output=True, text=True, check=True
    )
    imported_modules = {line.split()[-1] for line in process.stderr.splitlines()}
    assert all(word in process.stdout for word in expected)
    assert imported_modules.isdisjoint({"jax", "numpy", "pandas", "matplotlib", "sklearn"})


@pytest.mark.parametrize("name", COMMANDS)
def test_every_keyword_has_resolved_help(run_cli, name):
    keywords = inspect_entry_point(name).keywords
    assert [keyword.name for keyword in keywords if not keyword.help or re.search(r"As in `\w+`\.", keyword.help)] == []
    help_text = run_cli(name, "--help")[1]
    assert f"Example: jaxsel {name}" in help_text
    assert "[default: auto]" in " ".join(help_text.split())


type Penalties = Sequence[float] | None


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        (Penalties, "2", [2]),
        (float | Sequence[float], "2", 2),
        (int | None, "none", None),
        (Literal["1", "2"], "2", "2"),
    ],
)
def test_annotation_determines_parsed_value(annotation, text, expected):
    assert parse_option(Keyword("option", annotation), [text], ()) == expected


MODEL_OPTIONS = "force-in force-out max-size hierarchy no-hierarchy"
STUDY_OPTIONS = f"n strata cluster seed size dtype replicates {MODEL_OPTIONS}"
RELEASED_OPTIONS = {
    "vote": f"draws seed penalty prior top dtype candidates rules penalty-path weights max-nodes {MODEL_OPTIONS}",
    "elect": "rules",
    "select": f"search criterion coef-penalty start by-size no-by-size n-best weights max-nodes {MODEL_OPTIONS}",
    "estimate": "weights statistic by search ridge coef-penalty bounds lonely variance level start strata cluster "
    f"seed population fpc criterion weights-out {MODEL_OPTIONS}",
    "simulate": f"search checkpoint variance level start criterion ridge coef-penalty {STUDY_OPTIONS}",
    "tune": f"steps {STUDY_OPTIONS}",
}


@pytest.mark.parametrize("name", RELEASED_OPTIONS)
def test_every_released_option_remains(name):
    command = typer.main.get_command(build_application([name])).commands[name]
    actual_options = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
    assert {f"--{name}" for name in RELEASED_OPTIONS[name].split()} <= actual_options


@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [
        (["--criterion", "3", "--by-size", "--max-size", "2"], {"criterion": 3, "by_size": True, "max_size": 2}),
        (["--force-in", "poly(x4, 2),2020", "--no-hierarchy"], {"force_in": ["poly(x4, 2)", "2020"]}),
        (["--force-in", "a,b", "--force-in", "x3"], {"force_in": ["a,b", "x3"]}),
        (["--weights", "2020"], {"weights": "2020"}),
    ],
)
def test_options_parse_to_python_values(run_cli, arguments, keywords):
    data = jaxsel.datasets.hald().rename(columns={"x1": "2020", "x2": "a,b"})
    data.to_csv("data.csv", index=False)
    formula = "y ~ `2020` + `a,b` + x3 + poly(x4, 2)"
    status, stdout, stderr = run_cli("select", "data.csv", formula, *arguments, "--json")
    assert (status, stderr) == (0, "")
    assert json.loads(stdout) == jaxsel.select(formula, "data.csv", **keywords).to_dict()


def test_tune_receives_the_parsed_arguments(run_cli, monkeypatch):
    tune = create_autospec(jaxsel.tune)
    tune.__doc__ = jaxsel.tune.__doc__
    tune.return_value.to_dict.return_value = {"ridge": 0.5}
    monkeypatch.setattr(jaxsel, "tune", tune)
    status, stdout, _ = run_cli("tune", "mu284", "RMT85 ~ P85", "--n", "30", "--steps", "3", "--json")
    assert (status, json.loads(stdout)) == (0, {"ridge": 0.5})
    (formula, population), keywords = tune.call_args
    assert (formula, len(population), keywords) == ("RMT85 ~ P85", 284, {"n": 30, "steps": 3})


def test_margins_come_from_several_files_or_sheets(run_cli):
    units = jaxsel.datasets.mu284().assign(large=lambda units: units.P85.gt(20).map({True: "yes", False: "no"}))
    with pd.ExcelWriter("book.xlsx") as workbook:
        units[::4].to_excel(workbook, sheet_name="sample", index=False)
        units.value_counts("REG").reset_index().to_excel(workbook, sheet_name="regions", index=False)
    units.value_counts("large").to_csv("large.csv")
    formula = "RMT85 ~ C(REG) + large"
    files = [
        "--sheet",
        "sample",
        "--population",
        "book.xlsx",
        "--population-sheet",
        "regions",
        "--population",
        "large.csv",
    ]
    status, stdout, stderr = run_cli("estimate", "book.xlsx", formula, *files, "--bounds", "0.2", "3", "--json")
    expected = jaxsel.estimate(formula, units[::4], population=units, bounds=(0.2, 3))
    assert (status, stderr) == (0, "")
    assert_allclose(json.loads(stdout)["table"][0]["estimate"], expected.table.estimate.item())


def test_where_is_not_split_and_population_accepts_literal_totals(run_cli):
    sample = jaxsel.datasets.mu284()[::4]
    sample.to_csv("s.csv")
    arguments = ["--population", "N=284,P85=8.339e3", "--where", "CS82 >= 6", "--json"]
    expected = jaxsel.estimate("RMT85 ~ P85", sample, population={"N": 284, "P85": 8339}, where="CS82 >= 6")
    assert json.loads(run_cli("estimate", "s.csv", "RMT85 ~ P85", *arguments)[1]) == expected.to_dict()


def test_calibrate_writes_weights_that_match_the_totals(run_cli):
    jaxsel.datasets.mu284()[::4].to_csv("s.csv")
    assert run_cli("calibrate", "s.csv", "~ P85", "--population", "mu284", "--weights-out", "w.csv")[0] == 0
    weights = pd.read_csv("w.csv")
    assert_allclose([weights.calibrated_weight.sum(), weights.calibrated_weight @ weights.P85], [284, 8339])


def test_average_matches_the_python_result(run_cli):
    status, stdout, _ = run_cli(
        "average", "hald", "--prior", "g:10", "--model-prior", "x1=.9,x2=.5,x3=.1,x4=.5", "--json"
    )
    probabilities = {"x1": 0.9, "x2": 0.5, "x3": 0.1, "x4": 0.5}
    expected = jaxsel.average("y ~ .", jaxsel.datasets.hald(), prior="g:10", model_prior=probabilities)
    assert (status, json.loads(stdout)) == (0, expected.to_dict())


def test_design_text_parses_to_keyword_overrides():
    keywords = inspect_entry_point("simulate").keywords
    text = "by region: strata=REG; n=1=4,2=6; take-all=P85 > 200"
    assert parse_design(text, keywords, ["REG"]) == (
        "by region",
        {"strata": "REG", "n": {"1": 4, "2": 6}, "take_all": "P85 > 200"},
    )
    assert parse_design("simple", keywords, []) == ("simple", {})
    with pytest.raises(jaxsel.InputError, match="Did you mean 'strata'"):
        parse_design("a: stratum=REG", keywords, [])


def test_posterior_average_receives_the_weight_type(run_cli):
    data = jaxsel.datasets.hald().assign(count=3)
    data.to_csv("data.csv", index=False)
    formula, weighting = "y ~ x1 + x2", {"weights": "count", "weight_type": "frequency"}
    posterior = jaxsel.average(formula, data, **weighting)
    expected = jaxsel.vote(formula, data, draws=300, posterior=posterior, **weighting)
    options = ["--draws", "300", "--posterior", "average", "--weights", "count", "--weight-type", "frequency"]
    assert json.loads(run_cli("vote", "data.csv", formula, *options, "--json")[1]) == expected.to_dict()


def test_identifier_columns_are_not_converted_to_numbers(run_cli):
    Path("s.csv").write_text("id,psu,w,y\n01,1.1,2,5\n02,1.10,2,7\n003,1.2,2,4\n")
    assert run_cli("estimate", "s.csv", "y ~ 1", "--weights", "w", "--weights-out", "w.csv")[0] == 0
    assert [line.split(",")[0] for line in Path("w.csv").read_text(encoding="utf-8-sig").splitlines()] == [
        "id",
        "01",
        "02",
        "003",
    ]
    status, _, message = run_cli("estimate", "s.csv", "y ~ 1", "--weights", "w", "--cluster", "psu")
    assert (status, "'1.1', '1.10'" in message) == (2, True)
    with pytest.raises(jaxsel.InputError, match="same number"):
        jaxsel.estimate("y ~ 1", "s.csv", weights="w", cluster="psu")


def test_compare_draws_a_count_of_predictors(run_cli):
    arguments = ["--n", "20", "--coef", "x0=1,x2=0.5", "--coef", "x1=2", "--methods", "3,forward:aic"]
    status, stdout, _ = run_cli("compare", "3", "y ~ .", *arguments, "--replicates", "2", "--json")
    options = {"coef": [{"x0": 1, "x2": 0.5}, {"x1": 2}], "methods": [3, "forward:aic"], "replicates": 2}
    assert (status, json.loads(stdout)) == (0, jaxsel.compare("y ~ .", 3, n=20, **options).to_dict())


def test_validation_table_is_an_input_file(run_cli):
    content = jaxsel.datasets.hald().rename(columns={"x1": "é"}).to_csv(index=False).encode("cp1252")
    for name in ("train.csv", "a,b.csv"):
        Path(name).write_bytes(content)
    arguments = ["select", "train.csv", "y ~ .", "--encoding", "cp1252", "--validation", "a,b.csv"]
    assert run_cli(*arguments)[0] == 0
    assert "would overwrite" in run_cli(*arguments, "--out", "a,b.csv")[2]


def test_posterior_average_receives_the_survey_design(run_cli):
    arguments = ["RMT85 ~ P85", "--strata", "REG", "--weights", "S82", "--draws", "50", "--posterior", "average"]
    assert run_cli("vote", "mu284", *arguments)[0] == 0
