"""Expressions against R (r_values.R writes the expected values), NumPy and pandas."""

import re
import tracemalloc
from pathlib import Path

import formulaic
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsel
from jaxsel import InputError
from jaxsel._formula.functions import FUNCTIONS
from jaxsel._formula.model_matrix import build_model_matrix, encode_table
from jaxsel._formula.parsing import Formula
from jaxsel._inputs.samples.expressions import read_option_values

DIRECTORY = Path(__file__).parent
DATA = jaxsel.read(DIRECTORY / "r_data.csv")
R_ROWS = [line.split("\t") for line in (DIRECTORY / "r_values.tsv").read_text().splitlines()]
R_VALUES, R_BASES = (
    {text: np.array(values.replace("NA", "nan").split(), float) for kind, text, values in R_ROWS if kind == requested}
    for requested in ("value", "basis")
)
UFUNCS = [name for name in FUNCTIONS if name.startswith("np.") and isinstance(getattr(np, name[3:]), np.ufunc)]
PYTHON_EXPRESSIONS = [
    *(
        f"{name}(x / 10, k - 1)" if getattr(np, name[3:]).nin == 2 else f"{name}(x / 10 + {int('cosh' in name)})"
        for name in UFUNCS
    ),
    *(f"x - np.{name}(x)" for name in ("mean", "median", "sum", "min", "max", "std", "var")),
    *(f"x - a.{name}()" for name in ("mean", "median", "sum", "min", "max", "std", "var")),
    *(f"a.{name}()" for name in ("isna", "isnull", "notna", "notnull", "abs", "rank")),
    *("x - np.quantile(x, 0.3)", "x - a.quantile(0.3)", "a.fillna(0)", "a.fillna(b)", "a.fillna(a.mean())", "a.pow(2)"),
    *(
        "(a + b).fillna(-1).clip(0, 9)",
        "x.clip(upper=3)",
        "np.clip(x, 1, None)",
        "x.round(1)",
        "np.round(x, decimals=1)",
    ),
    *("x.where(k > 1)", "x.mask(k > 1, 0)", "np.where(k > 1, a, b)", "np.nan_to_num(a)", "x.between(1.5, 4.4)"),
    *("k.isin([1, 3])", "np.isin(k, np.array((1, 3)))", "(x > 3).astype(int)", "x.astype('int')", "z.astype(bool)"),
    *("~(x > 3) * x", "2 * k % 3", "2 * x // 3", "g.fillna('b') == 'b'", "x * np.pi + np.e"),
]
FORMULAIC_TERMS = [
    *("center(x)", "standardize(x)", "0 + cr(x, df=4)", "0 + cs(x, df=3)", "0 + cc(x, df=4)"),
    *(f"C(k, {name})" for name in ("Treatment(2)", "Sum", "Helmert", "Poly", "Diff", "[[1, 0], [0, 2], [-1, -1]]")),
    *(f"C(k, contr.{name})" for name in ("treatment(3)", "sum", "helmert", "poly", "SAS", "diff")),
    "C(k, contr.custom({'first': [1, -1, 0], 'second': [0, 1, -1]}))",
]


def build_matrix(terms, data=DATA):
    return build_model_matrix(Formula(f"~ {terms}", data.columns), data, response=None)


def evaluate_term(text, data=DATA):
    matrix = build_matrix(f"I({text})", data)
    return matrix.expand_to_all_rows(matrix.x, np.nan).T.ravel()


def evaluate_option(text, data=DATA):
    return read_option_values(data, "where", text, np.ones(len(data), bool))[1]


@pytest.mark.parametrize("text", R_VALUES)
def test_term_and_option_match_r(text):
    assert_allclose(evaluate_term(text), R_VALUES[text], rtol=1e-10)
    if not text.startswith("cbind"):
        assert_allclose(evaluate_option(text), R_VALUES[text], rtol=1e-10)


def test_displayed_label_parses_to_same_term():
    for text in [*R_VALUES, *R_BASES, *PYTHON_EXPRESSIONS]:
        formula = Formula(f"~ I({text})", DATA.columns)
        assert Formula(f"~ {formula.labels[0]}", DATA.columns).terms == formula.terms
        assert formula.find_terms([f"I({text})"]) == [0]
    labels = ["I((a > 4) & (b > 4))", "is.na(a)", "I(g %in% c('a@b', '(0,1]'))"]
    assert Formula(f"~ {' + '.join(labels)}", DATA.columns).labels == labels


@pytest.mark.parametrize("text", R_BASES)
def test_basis_matches_r_inside_and_outside_fitted_range(text):
    encoding = build_matrix(f"0 + {text}").encoding
    actual = encode_table(encoding, DATA.assign(x=DATA.x * 1.7 - 1)).x
    assert_allclose(actual.T.ravel(), R_BASES[text], rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("text", PYTHON_EXPRESSIONS)
def test_numpy_functions_and_methods_match_their_libraries(text):
    data = DATA.assign(k=DATA.k + 1) if re.match(r"np\.\w*(divide|mod)", text) else DATA
    assert_allclose(evaluate_term(text, data), np.asarray(eval(text, {"np": np}, dict(data.items())), float))


@pytest.mark.parametrize("terms", FORMULAIC_TERMS)
def test_transforms_and_contrasts_match_formulaic(terms):
    expected = formulaic.model_matrix(terms, DATA).drop(columns="Intercept", errors="ignore")
    assert_allclose(build_matrix(terms).x, expected, atol=1e-12)


def test_every_function_has_a_test():
    tested = " ".join([*R_VALUES, *R_BASES, *PYTHON_EXPRESSIONS, *FORMULAIC_TERMS, "offset() relevel()"])
    patterns = {name: r"(?<![\w.])" * (name[0] != ".") + re.escape(name) + "[()]" for name in FUNCTIONS}
    assert [name for name, pattern in patterns.items() if not re.search(pattern, tested)] == []


@pytest.mark.parametrize("term", ["relevel(factor(k), ref = 2)", "factor(k, c(2, 1, 3))", "C(k, levels=['2', 1, 3])"])
def test_reference_level_can_be_chosen(term):
    assert_allclose(build_matrix(term).x, np.c_[DATA.k == 1, DATA.k == 3])


@pytest.mark.parametrize("name", ["cr", "cs", "cc"])
def test_cubic_spline_is_not_aliased_with_intercept(name):
    design = np.c_[np.ones(len(DATA)), build_matrix(f"{name}(x, df=4)").x]
    full_basis = build_matrix(f"0 + {name}(x, df=4)").x
    assert design.shape[1] == np.linalg.matrix_rank(design) == np.linalg.matrix_rank(np.c_[design, full_basis]) == 4


@pytest.mark.parametrize("term", ["bs(z, df=6)", "ns(z, df=4)"])
def test_spline_of_zero_inflated_column_has_full_rank(term):
    design = np.c_[np.ones(30), build_matrix(term, pd.DataFrame({"z": np.arange(-10.0, 20).clip(0)})).x]
    assert np.linalg.matrix_rank(design) == design.shape[1]


def test_missing_aware_terms_keep_their_rows_in_fit_and_prediction():
    matrix = build_matrix("a.fillna(0) + is.na(a) + g.fillna('unknown') + scale(b.fillna(a))")
    assert matrix.is_used.tolist() == (DATA.a.notna() | DATA.b.notna()).tolist()
    assert "g.fillna('unknown')[T.unknown]" in matrix.encoding.names
    assert_allclose(matrix.x[:, -1].mean(), 0, atol=1e-12)
    assert_allclose(encode_table(matrix.encoding, DATA[2:4]).x, matrix.x[2:4])


def test_undefined_value_is_not_missing():
    with pytest.raises(InputError, match="undefined in row 1"):
        build_matrix("I(sqrt(x - 1) + a.fillna(0))")


def test_ordered_levels_and_dates_compare_by_order():
    data = DATA.assign(
        size=pd.Categorical(["low", "mid", "high", "mid"] * 2, ["low", "mid", "high"], ordered=True),
        day=pd.date_range("2020-01-29", periods=8),
    )
    assert_allclose(evaluate_option("size >= 'mid'", data), data["size"] >= "mid")
    for days in (data.day, data.day.astype(str), data.day.dt.date):
        assert_allclose(evaluate_option("day >= '2020-02-01'", data.assign(day=days)), data.day >= "2020-02-01")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((text, "levels are 'a', 'b', 'c'") for text in ("g == 'A'", "g != 1", "g in ['a', 'd']", "g %in% c('d')")),
        ("k == 'two'", "numbers '1', '2', '3'"),
        ("g > 'a'", "no order"),
        ("g + 1", "Numbers are required"),
        ("g == k", "Numbers are required"),
        ("a == NA", r"is\.na"),
        ("k == c(1, 2)", "%in%"),
        ("k = 1", "write =="),
        ("x >", "cannot be read"),
        ("max(x, 0)", r"max\(\): too many"),
        ("np.sqrt(x, z)", r"np\.sqrt\(\): too many"),
        ("np.exp(x, out=z)", "unexpected keyword"),
        ("x + np.savetxt('marker', [1])", "Unknown function 'np.savetxt'"),
        ("x.to_csv('marker')", "Unknown method 'to_csv'"),
        ("(x + 1).values", "Unknown method 'values'"),
        ("x + np.random.rand(8)", "Unknown function"),
        ("x[0]", r"Unexpected '\['"),
        ("poly(x, 8)", "distinct values"),
        ("ns(x, knots=c(2, 20))", "strictly between"),
    ],
)
def test_invalid_expression_names_its_cause(text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for evaluate in (evaluate_term, evaluate_option):
        with pytest.raises(InputError, match=message):
            evaluate(text)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "term",
    [
        *("poly(x, 100000)", "poly(x, 10^5, raw=TRUE)", "bs(x, degree=100000)", "ns(x, knots=1:5000)"),
        *(f"{name}(x, df=100000)" for name in ("bs", "ns", "cr", "cc")),
    ],
)
def test_width_limit_is_checked_before_allocation(term):
    data = pd.DataFrame({"x": np.arange(1000.0)})
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="limit is 2,000"):
            build_matrix(term, data)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("term", ["I(t)", "t.fillna(0)", "log(t)", "I(t > 2)"])
def test_stray_text_is_reported_inside_a_function(term):
    with pytest.raises(InputError, match="row 8 has '1O'"):
        build_matrix(term, DATA.assign(t=[*"1234567", "1O"]))
