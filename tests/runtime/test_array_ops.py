"""Array operations with an implementation for each engine, against plain NumPy."""

from operator import lt

import jax
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_array_equal

from jaxsel._runtime.array_ops import count_rows_where, search_thresholds, sort_rows
from jaxsel._runtime.arrays import use_numpy
from tests.references import seeds


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("gap", [0.0, 1e-14, 0.01])
def test_search_thresholds_is_exact_below_float32_resolution(gap):
    rng = np.random.default_rng(0)
    thresholds = np.sort(rng.uniform(1, 9, (1, 8, 7)))
    values = np.concatenate([thresholds[0].T - gap, thresholds[0].T + gap, np.full((2, 8), np.inf)])
    expected = (thresholds <= values[..., None]).sum(-1)
    assert_array_equal(jax.jit(search_thresholds)(values, thresholds), expected)
    with use_numpy():
        assert_array_equal(search_thresholds(values, thresholds), expected)


@pytest.mark.parametrize("row_count", [5, 128, 600])
def test_count_rows_where(row_count):
    rng = np.random.default_rng(0)
    left, right = rng.integers(0, 9, (row_count, 4), np.int8), np.int8([[0, 3, 8, 9]])
    expected = (left < right).sum(0)
    assert_array_equal(jax.jit(count_rows_where, static_argnums=0)(lt, left, right), expected)
    with use_numpy():
        assert_array_equal(count_rows_where(lt, left, right), expected)


@given(seeds)
def test_sorting_by_packed_keys_orders_values_that_differ_in_their_last_bits(seed):
    rng = np.random.default_rng(seed)
    values = rng.choice([-3.0, -0.0, 0.0, 1.0, np.inf], (4, 50)) * (1 + 2.0**-52 * rng.integers(0, 9, (4, 50)))
    with use_numpy():
        ordered, order = sort_rows(values)
    assert_array_equal(ordered, np.sort(values))
    assert_array_equal(np.sort(order, axis=None), np.arange(values.size))
