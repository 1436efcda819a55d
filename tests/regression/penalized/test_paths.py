import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import ElasticNet

from jaxsel._runtime.arrays import use_numpy
from jaxsel.regression.penalized.ridge import compute_ridge_path
from jaxsel.survey import Frame, lasso_path, lasso_slopes
from jaxsel.survey.greg import Moments


def build_correlations(seed, rows, columns, has_copies=False):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns)) + 2 * rng.normal(size=(rows, 1))
    y = x @ (rng.normal(size=columns) * (rng.random(columns) < 0.6)) + rng.normal(size=rows)
    if has_copies:
        x[:, 0] = 1
        x[:, 1] = -3 * x[:, 2]
    frame = Frame.of(x, y)
    with use_numpy():
        return Moments.from_rows(frame, frame.table, np.ones(rows)).correlations, frame.table[:, 1:]


@given(st.integers(0, 10**6), st.integers(5, 30), st.integers(3, 14), st.booleans(), st.sampled_from([0, 0.05]))
def test_lasso_path_satisfies_kkt_conditions(seed, rows, columns, has_copies, ridge):
    table = build_correlations(seed, rows, columns, has_copies)[0]
    lassos = np.array([0.03, 2, 1e-4, 0.3, 0.003])
    factors = np.resize([1, 1, 1, 0, 2], columns)
    with use_numpy():
        path = lasso_path(table, lassos, ridge, factors)
    for lasso, slopes in zip(lassos, path, strict=True):
        negative_gradient = table.matrix[-1, :-1] - table.matrix[:-1, :-1] @ slopes - ridge * slopes
        assert_allclose(negative_gradient[slopes != 0], (lasso * factors * np.sign(slopes))[slopes != 0], atol=1e-8)
        assert (np.abs(negative_gradient) <= lasso * factors + 1e-8).all()


def test_elastic_net_matches_scikit_learn():
    table, values = build_correlations(0, 40, 6)
    expected = ElasticNet(alpha=0.05, l1_ratio=0.4, tol=1e-13, max_iter=10**5).fit(values[:, :-1], values[:, -1]).coef_
    with use_numpy():
        assert_allclose(lasso_slopes(table, 0.02, 0.03), expected, atol=1e-8)


@pytest.mark.usefixtures("x64")
def test_penalty_gradients_match_central_differences():
    table = build_correlations(1, 40, 6)[0]
    penalties = np.array([[0.02, 0.03], [0.2, 0.01]])
    actual = jax.jit(jax.vmap(jax.jacrev(lambda pair: lasso_slopes(table, *pair))))(penalties)
    with use_numpy():
        expected = [
            [
                (lasso_slopes(table, *(pair + step)) - lasso_slopes(table, *(pair - step))) / 2e-7
                for step in np.eye(2) / 1e7
            ]
            for pair in penalties
        ]
    assert_allclose(actual, np.swapaxes(expected, 1, 2), atol=1e-5)


@pytest.mark.parametrize("rows", [8, 40])
def test_ridge_path_matches_direct_solves(rows):
    table = build_correlations(2, rows, 12, has_copies=True)[0]
    columns = np.arange(12) != 5
    ridges = np.array([10, 0.1, 1e-4])
    with use_numpy():
        assert_allclose(
            compute_ridge_path(table, columns, ridges), [table.fitted(columns, r).slopes for r in ridges], atol=2e-3
        )
