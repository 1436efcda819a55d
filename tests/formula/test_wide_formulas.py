"""Long formulas take shortcuts, which must agree with the general expansion and encoding."""

import formulaic
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from jaxsel import InputError
from jaxsel._formula import numeric_block
from jaxsel._formula.model_matrix import build_model_matrix, encode_table
from jaxsel._formula.parsing import Formula
from jaxsel._inputs.problem import Problem
from jaxsel._inputs.problem_options import ProblemOptions, build_problem

COLUMNS = ["y", "a", "b", "c", "d"]


def make_table(row_count, column_count):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(row_count, column_count))).add_prefix("x")
    return pd.concat([table, pd.DataFrame({"g": np.resize(list("abc"), row_count), "y": table.x0 > 0})], axis=1)


@pytest.mark.parametrize(
    "right",
    [
        ".",
        "d + . - b + c:d",
        ".^2 - b:a",
        "0 + .:(a + b)",
        "-1 + a*b*c",
        "(a + b)/c/d",
        "a %in% b + -a",
        "(a*b + c)**3",
    ],
)
def test_expansion_matches_formulaic(right):
    context = {"__formulaic_variables_available__": COLUMNS}
    expected = list(map(str, formulaic.Formula.from_spec(f"y ~ {right}", context=context).rhs))
    actual = Formula(f"y ~ {right}", COLUMNS)
    assert ["1"] * actual.intercept + actual.labels == expected


@pytest.mark.parametrize("right", [".", "0 + . + g:x3 + I(x9^2) + offset(x70)"])
def test_numeric_block_matches_column_by_column_encoding(right, monkeypatch):
    table = make_table(30, 80).astype({"x4": int, "x5": "Float64"})
    table.loc[[2, 7], "x11"] = np.nan

    def build_matrices():
        matrix = build_model_matrix(Formula(f"y ~ {right}", table.columns), table, allows_offset=True)
        return matrix, encode_table(matrix.encoding, table.iloc[5:, ::-1].astype({"x20": object}))

    actual = build_matrices()
    monkeypatch.setattr(numeric_block, "_MIN_TERM_COUNT", 10**9)
    expected = build_matrices()
    assert actual[0].encoding.is_numeric.sum() > 70
    assert actual[0].most_missing_column == "x11"
    assert actual[0].encoding.term_names == expected[0].encoding.term_names
    assert actual[0].encoding.blocks == expected[0].encoding.blocks
    assert_array_equal(actual[0].encoding.get_prerequisites(True), expected[0].encoding.get_prerequisites(True))
    for actual_matrix, expected_matrix in zip(actual, expected, strict=True):
        assert_array_equal(actual_matrix.x, expected_matrix.x)
        assert_array_equal(actual_matrix.is_used, expected_matrix.is_used)


def test_infinite_value_in_numeric_block_is_named():
    table = make_table(30, 80)
    table.loc[3, "x41"] = np.inf
    with pytest.raises(InputError, match="'x41' is infinite in row 4"):
        Problem("y ~ .", table)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_restricted_wide_problem_equals_the_problem_of_its_terms(family):
    table = make_table(30, 2100).assign(x8=2.0)
    problem = build_problem("y ~ . + g:x3", table, ProblemOptions(family=family, force_in="x1"))
    assert problem.is_wide
    assert np.flatnonzero(problem.space.forced_out).tolist() == [8]
    with pytest.raises(InputError, match="2,104 columns"):
        _ = problem.factor
    terms = problem.space.add_prerequisites(problem.formula.parse_model("x1 + g:x3"))
    actual = problem.take_terms(np.flatnonzero(terms))
    expected = build_problem("y ~ x1 + x3 + g + g:x3", table, ProblemOptions(family=family, force_in="x1"))
    assert actual.coefficient_names == expected.coefficient_names
    assert_array_equal(actual.factor.triangle, expected.factor.triangle)
    assert_array_equal(actual.space.needs, expected.space.needs)
    assert_array_equal(actual.space.forced_in, expected.space.forced_in)
