"""A column keeps its meaning across formats, and between the fitted table and another."""

import pickle
from decimal import Decimal
from types import MappingProxyType

import numpy as np
import pandas as pd
import polars
import pyarrow
import pyreadstat
import pytest
from numpy.testing import assert_allclose

import jaxsel
from jaxsel import InputError

SURVEY = pd.DataFrame({"vote": [1.0, 1, 2, 1, 3, 1, 2, 3], "y": [1.0, 2, 7, 3, 9, 2, 8, 12], "w": 10.0})
LABELS = {"vote": {1: "Yes", 2: "No", 3: "Not eligible"}}


def write_table(directory, name, **columns):
    table = pd.DataFrame(columns)
    (table.to_excel if name.endswith("xlsx") else table.to_csv)(directory / name, index=False)
    return directory / name


def fit_all_terms(formula, data, **options):
    return jaxsel.select(formula, data, criterion=0, **options)


def estimate_total(response, data, **options):
    return jaxsel.estimate(f"{response} ~ 1", data, **{"weights": "w"} | options).table.estimate.item()


@pytest.fixture(params=[("t.sav", pyreadstat.write_sav), ("t.dta", pyreadstat.write_dta)], ids=["sav", "dta"])
def labelled_path(request, tmp_path):
    name, write = request.param
    write(SURVEY, str(tmp_path / name), variable_value_labels=LABELS)
    return tmp_path / name


def test_labelled_column_matches_code_and_label(labelled_path):
    derived = pickle.loads(pickle.dumps(jaxsel.read(labelled_path).query("w > 0").assign(extra=1)))
    totals = {"vote == 1": 40, "vote == 'Yes'": 40, "vote != '1'": 40, "vote >= 2": 40, "vote > 'No'": 20}
    for text, expected in (totals | {"vote %in% c(1, 3)": 60, "vote - 1": 60}).items():
        assert estimate_total(f"I({text})", derived) == pytest.approx(expected)
    assert estimate_total("y", labelled_path, where="vote == 2") == pytest.approx(150)
    with pytest.raises(InputError, match=r"'Yes \(code 1\)', 'No \(code 2\)'"):
        estimate_total("I(vote == 4)", labelled_path)


@pytest.mark.parametrize("term", ["vote", "C(vote)", "I(vote == 1)", "I(vote == 'Yes')"])
def test_labelled_fit_predicts_from_codes_or_labels(labelled_path, term):
    model = fit_all_terms(f"y ~ {term}", labelled_path)
    for votes in ([2, 1], ["No", "Yes"]):
        assert_allclose(model.predict({"vote": votes}), model.fitted[[2, 0]])
    assert_allclose(model.predict({"vote": ["No"]}), model.fitted[2])


def test_fit_on_codes_predicts_from_labelled_file(labelled_path):
    for term in ("vote", "C(vote)"):
        model = fit_all_terms(f"y ~ {term}", SURVEY)
        assert_allclose(model.predict(labelled_path), model.fitted)


def test_comparison_in_another_table_must_be_able_to_match():
    model = fit_all_terms("y ~ I(vote == 'Yes')", SURVEY.assign(vote=SURVEY.vote.map(LABELS["vote"])))
    assert_allclose(model.predict({"vote": ["Undecided"]}), 9)
    for votes in (["yes"], [1]):
        with pytest.raises(InputError, match="'Yes'"):
            model.predict({"vote": votes})


def test_quoted_code_matches_text_and_numbers(tmp_path):
    columns = {"state": ["01", "02", "03", "01"], "y": [1, 10, 100, 1000], "w": 1}
    for data in (write_table(tmp_path, "t.csv", **columns), pd.DataFrame(columns)):
        for where in ("state != '01'", "state != 1", "state in ['02', '03']"):
            assert estimate_total("y", data, where=where) == pytest.approx(110)


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_codes_that_are_one_number_stay_distinct(tmp_path, suffix):
    codes = ["1.1", "1.10", "1.2", None] * 2
    path = write_table(tmp_path, f"t.{suffix}", code=codes, y=[1, 5, 9, 0, 3, 7, 11, 0], w=1)
    model = fit_all_terms("y ~ C(code)", path)
    assert_allclose(model.coef[["C(code)[T.1.10]", "C(code)[T.1.2]"]], [4, 8])
    assert_allclose(model.predict(write_table(tmp_path, f"new.{suffix}", code=["1.10", "1.2"])), [6, 10])
    assert estimate_total("y", path, where="code == '1.10'", missing="exclude") == pytest.approx(12)
    assert len(fit_all_terms("y ~ code", path).coef) == 2


def test_table_from_read_keeps_codes_distinct(tmp_path):
    table = jaxsel.read(write_table(tmp_path, "t.csv", code=["1.1", "1.10", "1.2"] * 2, y=[1, 5, 9, 3, 7, 11], w=1))
    for derived in (table, table.sort_values("y").assign(w=2), table[table.y > 1].assign(z=0)):
        model = fit_all_terms("y ~ C(code)", derived)
        assert model.coef["Intercept"] + model.coef["C(code)[T.1.10]"] == pytest.approx(6)
    with pytest.raises(InputError, match="keep the index"):
        fit_all_terms("y ~ C(code)", table.iloc[[1, 0, 2, 4, 3, 5]].reset_index(drop=True))
    with pytest.raises(InputError, match="same number"):
        estimate_total("y", table, cluster="code")
    table.to_parquet(tmp_path / "t.parquet")
    assert b"jaxsel._io" not in pickle.dumps(table)


def test_short_labels_that_differ_by_case_are_an_error_unless_genotypes():
    y = [1, 5, 9, 3, 7, 11]
    for labels in (["No", "no", "Yes"], ["MW", "MW.", "E"], ["m", "M", "F"]):
        with pytest.raises(InputError, match="Spell them alike"):
            fit_all_terms("y ~ g", {"g": labels * 2, "y": y})
    assert len(fit_all_terms("y ~ g", {"g": ["AA", "Aa", "aa"] * 2, "y": y}).coef) == 3


@pytest.mark.parametrize(
    "levels", [["01", "02", "A3"], ["1", "None", "many"], ["TRUE", "FALSE", "unsure"], ["1.1", "1.10", "other"]]
)
def test_prediction_file_takes_fitted_types(tmp_path, levels):
    train = pd.DataFrame({"g": levels * 2, "y": [1, 5, 9, 3, 7, 11]}).astype({"g": "category"})
    path = write_table(tmp_path, "new.csv", g=[levels[1], levels[0], None], row=[1, 2, 3])
    assert_allclose(fit_all_terms("y ~ g", train).predict(path), [6, 2, np.nan])


def test_prediction_accepts_a_rare_text_level(tmp_path):
    model = fit_all_terms("y ~ g", {"g": ["1", "2", "3+"] * 2, "y": [1, 5, 9, 3, 7, 11]})
    assert_allclose(model.predict(write_table(tmp_path, "new.csv", g=["1", "2", "3+"])), [2, 6, 10])
    with pytest.raises(InputError, match="level '4'"):
        model.predict(write_table(tmp_path, "new.csv", g=[1, 4]))


def test_dictionary_levels_do_not_depend_on_row_order(tmp_path):
    columns = {"answer": ["yes", "no", "yes", "no", "yes", "no"], "x": [3.0, 1, 2, 2.5, 4, 0]}
    expected = fit_all_terms("answer ~ x", columns, family="binomial").coef
    table = polars.DataFrame(columns).cast({"answer": polars.Categorical})
    table.write_parquet(tmp_path / "t.parquet")
    arrow = pyarrow.table(columns | {"answer": pyarrow.array(columns["answer"]).dictionary_encode()})
    for data in (table, table.to_dict(), tmp_path / "t.parquet", arrow, arrow.to_pandas(types_mapper=pd.ArrowDtype)):
        assert_allclose(fit_all_terms("answer ~ x", data, family="binomial").coef, expected)
    declared = polars.DataFrame(columns).cast({"answer": polars.Enum(["yes", "no"])})
    assert_allclose(fit_all_terms("answer ~ x", declared, family="binomial").coef, -expected)


def test_arrow_arrays_decimals_and_read_only_mappings(tmp_path):
    expected = fit_all_terms("y ~ C(vote)", SURVEY, weights="w").coef
    decimals = {name: [Decimal(f"{value:.2f}") for value in column] for name, column in SURVEY.items()}
    table = pyarrow.table(decimals)
    pd.DataFrame(decimals).to_parquet(tmp_path / "t.parquet")
    for data in (
        MappingProxyType(decimals),
        {name: table[name] for name in decimals},
        table,
        table.to_pandas(types_mapper=pd.ArrowDtype),
        polars.from_arrow(table),
        tmp_path / "t.parquet",
    ):
        pd.testing.assert_series_equal(fit_all_terms("y ~ C(vote)", data, weights="w").coef, expected)
    for weights in (table["w"], pyarrow.array(SURVEY.w), polars.Series(SURVEY.w), decimals["w"]):
        assert estimate_total("y", SURVEY, weights=weights) == pytest.approx(440)


def test_named_parquet_index_is_a_column(tmp_path):
    SURVEY.set_index("vote").to_parquet(tmp_path / "t.parquet")
    pd.testing.assert_frame_equal(jaxsel.read(tmp_path / "t.parquet"), SURVEY)
    SURVEY[SURVEY.vote > 1].to_parquet(tmp_path / "t.parquet")
    assert list(jaxsel.read(tmp_path / "t.parquet")) == list(SURVEY)


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_spreadsheet_error_raises_if_its_column_is_used(tmp_path, suffix):
    columns = {"x": [1, "#DIV/0!", 3, 4], "g": ["a", "b", "#REF!", "a"], "z": [1, "#N/A", 2, 4], "y": [1, 2, 4, 5]}
    path = write_table(tmp_path, f"t.{suffix}", **columns, w=1)
    assert fit_all_terms("y ~ z", path).n_dropped == 1
    for term in ("x", "C(x)", "g"):
        with pytest.raises(InputError, match=r"'#DIV/0!' in row 2|'#REF!' in row 3"):
            fit_all_terms(f"y ~ {term}", path)
    with pytest.raises(InputError, match="'#REF!' in row 3"):
        estimate_total("y", path, by="g")


@pytest.mark.parametrize("term", ["g.fillna('unknown')", "C(is.na(g))"])
def test_population_factor_can_use_missing_values(term):
    population = pd.DataFrame({"g": ["a", "b", None, "a"] * 10}).assign(y=lambda table: 1.0 * table.g.isna())
    table = jaxsel.estimate(f"y ~ {term}", population[::3], population=population, fpc=40).table
    assert table.estimate.item() == pytest.approx(10)


def test_elect_accepts_read_only_mapping():
    risks = {"a": [1, 2, 1.5], "b": [2, 1, 3.5]}
    pd.testing.assert_frame_equal(jaxsel.elect(MappingProxyType(risks)).table, jaxsel.elect(risks).table)
