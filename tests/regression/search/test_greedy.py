"""Greedy search in NumPy and under `jit` and `vmap`, compared with a loop over `lstsq`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxsel import InputError
from jaxsel._runtime.arrays import use_numpy
from jaxsel.regression import (
    CoefficientPenalty,
    Correlations,
    GreedySearch,
    InformationCriterion,
    ModelSpace,
    factorise,
)
from jaxsel.regression.search.greedy_path import PathEntry, iterate_greedy_path
from jaxsel.regression.search.moves import compute_term_moves

AIC = InformationCriterion(2.0)
WIDTHS = (1, 3, 40, 1, 9)
SPACE = ModelSpace.of(WIDTHS)


def generate_aliased_data(seed):
    """Generate data with linear dependencies among the columns of terms 1, 2 and 4."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((120, sum(WIDTHS)))
    x[:, 6] = x[:, 1] - x[:, 2]
    x[:, 20] = x[:, 5] + x[:, 46]
    x[:, 50] = 0
    return x, x @ (rng.standard_normal(sum(WIDTHS)) * np.repeat([0.2, 1, 0.2, 0, 0.1], WIDTHS)) + rng.normal(size=120)


def fit_with_lstsq(x, y, terms):
    design = np.column_stack([np.ones(len(y)), x[:, np.repeat(terms, WIDTHS)]])
    coef, _, rank, _ = np.linalg.lstsq(design, y)
    return ((y - design @ coef) ** 2).sum(), rank


@pytest.mark.parametrize("seed", range(4))
def test_move_scores_match_refitted_models(seed):
    x, y = generate_aliased_data(seed)
    table = Correlations.of(factorise(x, y))
    search = GreedySearch(SPACE, "stepwise", from_full=True)
    with use_numpy():
        walk = search.start(table)
        for term in np.random.default_rng(seed).integers(5, size=6):
            fits = [fit_with_lstsq(x, y, walk.terms ^ (np.arange(5) == other)) for other in range(5)]
            expected = [120 * np.log(rss / 120) + 2 * rank for rss, rank in fits]
            assert_allclose(search.move_scores(walk, table, AIC, np.float64(1)), expected, atol=1e-7)
            walk = search.moved(walk, term, np.True_, table)


def test_move_slopes_match_refitted_models():
    x = np.random.default_rng(0).standard_normal((120, sum(WIDTHS) + 1))
    table = Correlations.of(factorise(x[:, :-1], x[:, -1]))
    terms = np.array([True, True, False, False, True])
    with use_numpy():
        moves = compute_term_moves(
            table.fitted(np.repeat(terms, WIDTHS)), terms, SPACE, table.tolerance, with_slopes=True
        )
        expected = [table.fitted(np.repeat(terms ^ flip, WIDTHS)).slopes for flip in np.eye(5, dtype=bool)]
    assert_allclose(moves.slopes, expected, atol=1e-10)


def test_compiled_batch_matches_numpy(x64):
    tables = [Correlations.of(factorise(*generate_aliased_data(seed))) for seed in range(4)]
    search, criterion = GreedySearch(SPACE, "stepwise", from_full=True), CoefficientPenalty(AIC, 0.5)
    batch = jax.vmap(lambda table: search(table, criterion))(jax.tree.map(lambda *leaves: np.array(leaves), *tables))
    with use_numpy():
        walks = [search(table, criterion) for table in tables]
    assert (batch.terms == np.array([walk.terms for walk in walks])).all()
    assert_allclose(batch.score, [walk.score for walk in walks])


def test_overridden_criterion_receives_one_model_at_a_time(x64):
    class Lasso(InformationCriterion):
        is_monotone = False

        def __call__(self, fit):
            return fit.n * jnp.log(fit.rss / fit.n) + 2 * fit.rank + self.k * jnp.abs(fit.slopes).sum()

    table = Correlations.of(factorise(*generate_aliased_data(0)))
    with use_numpy():
        custom, built_in = (
            GreedySearch(SPACE)(table, criterion) for criterion in (Lasso(3.0), CoefficientPenalty(AIC, 3))
        )
    assert custom.terms.any()
    assert_allclose(custom.score, built_in.score)


def test_invalid_direction_raises():
    with pytest.raises(InputError, match="Did you mean 'forward'"):
        GreedySearch(SPACE, "foward")
    with pytest.raises(InputError, match="cannot start from the full model"):
        GreedySearch(SPACE, "forward", from_full=True)


@pytest.mark.parametrize("successors", [[1, 2, 2], [1, 2, 0]], ids=["no_move", "cycle"])
def test_path_ends_at_first_repeated_model(successors):
    entries = [PathEntry(mask, mask, index) for index, mask in enumerate(np.eye(3, dtype=bool))]
    path = iterate_greedy_path(entries[0], lambda entry: entries[successors[entry.state]])
    assert [entry.state for entry in path] == [0, 1, 2]
