import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

from jaxsel._core.monte_carlo import compute_monte_carlo_error


@pytest.mark.parametrize("count", [3000, 50_001])
@pytest.mark.parametrize("correlation", [-0.3, 0, 0.9])
def test_error_matches_ar1_formula(count, correlation):
    draws = lfilter([1], [1, -correlation], np.random.default_rng(0).normal(size=(count, 40)), axis=0)
    assert_allclose(compute_monte_carlo_error(draws).mean(), 1 / (1 - correlation) / count**0.5, rtol=0.06)


def test_different_chain_means_increase_the_error():
    draws = np.random.default_rng(0).normal(size=(4, 1000)) + np.array([[-1], [1], [-1], [1]])
    assert compute_monte_carlo_error(draws.ravel()) > 0.3


def test_error_is_zero_for_constant_draws_and_nan_for_one_draw():
    assert compute_monte_carlo_error(np.ones((50, 2), bool)).tolist() == [0, 0]
    assert np.isnan(compute_monte_carlo_error(np.ones((1, 2)))).all()
