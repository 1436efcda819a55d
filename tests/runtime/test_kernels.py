"""The number of programs that a call compiles."""

import numpy as np
import pytest

import jaxsel
from tests.references import make_regression_data


@pytest.mark.parametrize(
    ("column_count", "candidates", "first_options", "max_first_count", "max_second_count"),
    [(4, "all", {}, 1, 0), (10, "all", {}, 1, 0), (15, "all", {}, 7, 0), (17, "contenders", {"top": 5}, 3, 1)],
)
def test_vote_compiles_few_programs_and_reuses_them_for_other_sizes(
    column_count, candidates, first_options, max_first_count, max_second_count, compilations
):
    jaxsel.vote("y ~ .", make_regression_data(0, 200, column_count), draws=2100, candidates=candidates, **first_options)
    assert len(compilations) <= max_first_count
    compilations.clear()
    options = {"draws": 2500, "seed": 3, "penalty": 1.2, "rules": ["borda", "stv"], "candidates": candidates}
    jaxsel.vote("y ~ .", make_regression_data(1, 150, column_count), **options)
    assert len(compilations) <= max_second_count


def test_a_small_election_compiles_nothing(compilations):
    jaxsel.elect(np.random.default_rng(0).random((500, 20)), rules=jaxsel.voting.RULES)
    assert compilations == []
