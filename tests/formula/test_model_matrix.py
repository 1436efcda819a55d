import itertools

import formulaic
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxsel import InputError
from jaxsel._formula.model_matrix import build_model_matrix, encode_table
from jaxsel._formula.parsing import Formula
from jaxsel._formula.responses import build_response_matrix

RNG = np.random.default_rng(0)
DATA = pd.DataFrame(RNG.normal(size=(120, 3)), columns=["y", "x", "z"]).assign(
    g=RNG.choice(list("abc"), 120), h=RNG.choice(list("uv"), 120), k=RNG.integers(1, 4, 120), t=RNG.uniform(1, 2, 120)
)


def build_matrix(text, data=DATA, **options):
    return build_model_matrix(Formula(text, data.columns), data, **options)


@pytest.mark.parametrize(
    "terms",
    [
        *("x + g + C(k)", "0 + g + h", "g * h * x", "g:h", "0 + g:h", "g:h:C(k)", "g + g:h", "g:x + h:x", "h + x:g:h"),
        *("poly(x, 2) * g", "bs(x, df=4) + scale(z)", "bs(x, df=5, include_intercept=True)", "I(x > 0) + log(t):z"),
        *("C(g, contr.sum) * x", "C(g, contr.treatment('b'))", "0 + C(g, contr.helmert)", "C(g, contr.poly):h + h"),
        *("C(g, levels=['c', 'a', 'b'])", "C(x > 0)", "cr(x, df=3, constraints='center')", "g / h"),
    ],
)
def test_columns_and_names_match_formulaic_on_fitted_and_new_tables(terms):
    expected = formulaic.model_matrix(terms, DATA).drop(columns="Intercept", errors="ignore")
    actual = build_matrix(f"y ~ {terms}")
    assert actual.encoding.names == list(expected.columns)
    assert_allclose(actual.x, expected.to_numpy(float), atol=1e-12)
    assert_allclose(encode_table(actual.encoding, DATA[:2]).x, actual.x[:2], atol=1e-12)


@pytest.mark.parametrize("hierarchy", [True, False])
@pytest.mark.parametrize("terms", ["g * h * x", "g + g:h + x:z", "0 + g + g:h + x", "x + g:x + h:x", "g:h + g:h:x"])
def test_every_allowed_model_spans_the_columns_of_its_own_formula(terms, hierarchy):
    full = build_matrix(f"y ~ {terms}")
    encoding, formula = full.encoding, full.encoding.formula
    prerequisites, empty_mask = encoding.get_prerequisites(hierarchy), np.zeros(len(formula.terms), bool)
    encoding.check_shared_margins(empty_mask, empty_mask)
    for model in map(np.array, itertools.product([False, True], repeat=len(empty_mask))):
        closure = model | prerequisites[model].any(0)
        if hierarchy and (closure != model).any():
            continue
        standalone = build_matrix(f"y ~ {int(formula.intercept)} + {formula.format_model(model)}").x
        columns = full.x[:, np.repeat(closure, encoding.widths)]
        combined = np.c_[standalone, columns, np.ones(120) * formula.intercept]
        assert standalone.shape == columns.shape
        assert np.linalg.matrix_rank(combined) == standalone.shape[1] + formula.intercept


@pytest.mark.parametrize(
    ("terms", "margin"),
    [("g:x + h:x", "margin 'x'"), ("g:h + g:C(k)", "intercept|margin 'g'"), ("0 + g + h", "interc")],
)
def test_shared_missing_margin_raises_unless_first_term_is_forced_in(terms, margin):
    encoding = build_matrix(f"y ~ {terms}").encoding
    with pytest.raises(InputError, match=margin):
        encoding.check_shared_margins(np.array([False, False]), np.array([False, False]))
    encoding.check_shared_margins(np.array([True, False]), np.array([False, False]))


def test_power_requires_its_lower_powers():
    encoding = build_matrix(
        "y ~ x + I(x^2) + np.power(x, 3) + I(z*z) + log(t) + I(log(t)^2) + I(t^0.5) + I(x^2):g"
    ).encoding
    actual = [np.flatnonzero(row).tolist() for row in encoding.get_prerequisites(hierarchy=True)]
    assert actual == [[], [0], [0, 1], [], [], [4], [], [0, 1]]


def test_labels_that_resemble_aliases_are_unchanged():
    data = DATA.assign(g=DATA.g.map({"a": "_v0_", "b": "_v99_", "c": "z_v2_blue"}))
    names = build_matrix("y ~ g * x + I(g == '_v0_'):z", data).encoding.names
    assert names[:2] == ["g[T._v99_]", "g[T.z_v2_blue]"]
    assert names[-1] == "I(g == '_v0_'):z"


def test_excluded_rows_need_no_values_and_add_no_levels():
    is_requested = (DATA.g != "a").to_numpy()
    actual = build_matrix(
        "y ~ g + log(t)", DATA.assign(t=DATA.t.where(is_requested)), rows=is_requested, missing="error"
    )
    assert actual.encoding.names == ["g[T.c]", "log(t)"]
    assert_allclose(actual.expand_to_all_rows(actual.x)[:, 1], np.log(DATA.t) * is_requested)


def test_several_responses_keep_their_own_missing_values():
    data = DATA.assign(y=DATA.y.mask(DATA.index == 0), g=DATA.g.mask(DATA.index == 1))
    formula = Formula("I(y > 0) + g + x ~ z", data.columns)
    actual = build_response_matrix(formula, data, keeps_missing=True)
    assert actual.labels == ["I(y > 0)", "g", "g", "g", "x"]
    assert actual.levels == [None, "a", "b", "c", None]
    assert np.argwhere(np.isnan(actual.values)).tolist() == [[0, 0], [1, 1], [1, 2], [1, 3]]
    assert_allclose(actual.values[2:], np.c_[DATA.y > 0, pd.get_dummies(DATA.g), DATA.x][2:])
    with pytest.raises(InputError, match=r'row 1.*missing="exclude"'):
        build_response_matrix(formula, data)


def test_dates_may_be_declared_a_factor():
    actual = build_matrix("y ~ C(day)", DATA.assign(day=pd.Timestamp("2020") + pd.to_timedelta(DATA.k, "D")))
    assert_array_equal(actual.x, build_matrix("y ~ C(k)").x)


def test_a_formula_may_have_no_response():
    assert build_matrix("~ x + h", response=None).encoding.names == ["x", "h[T.v]"]
    with pytest.raises(InputError, match="must have a response"):
        build_matrix("~ x")


def test_binomial_response_accepts_labels_and_counts():
    labels = build_matrix("h ~ x", response="binomial")
    assert labels.response_levels == ("u", "v")
    assert_array_equal(labels.y, DATA.h == "v")
    assert build_matrix("b ~ x", DATA.assign(b=DATA.y > 0), response="binomial").response_levels == (False, True)
    counts = build_matrix("cbind(k - 1, 2 * k - 2) ~ x", response="binomial")
    assert_array_equal(counts.is_used, DATA.k > 1)
    assert_allclose(counts.y, 1 / 3)
    assert_array_equal(counts.trials, 3 * DATA.k[DATA.k > 1] - 3)
    for text, message in {"g ~ x": "has 3", "cbind(k, 2 - k) ~ x": "3 and -1"}.items():
        with pytest.raises(InputError, match=message):
            build_matrix(text, response="binomial")


def test_offsets_are_summed_and_are_not_terms():
    actual = build_matrix("y ~ x + offset(log(t)) + offset(z)", allows_offset=True)
    assert actual.encoding.names == ["x"]
    assert_allclose(actual.offset, np.log(DATA.t) + DATA.z)
    assert_allclose(encode_table(actual.encoding, DATA[["t", "z"]][:3], []).offset, actual.offset[:3])
    with pytest.raises(InputError, match="no meaning here"):
        build_matrix("y ~ x + offset(z)")


def test_encoding_error_reports_dropped_rows():
    with pytest.raises(InputError, match=r"'h' is constant.*of the 120 rows are in use; 'z' has the most missing"):
        build_matrix("y ~ h + z", DATA.assign(z=DATA.z.where(DATA.h == "u")))
