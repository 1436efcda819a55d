"""An entry point's results do not depend on the caller's JAX configuration."""

import jax
import pytest
from numpy.testing import assert_allclose

import jaxsel

HALD = jaxsel.datasets.hald()
TOWNS = jaxsel.datasets.mu284()


def run_study(engine):
    options = {"n": 20, "size": "P75", "response": 0.9, "replicates": 3, "variance": "linearized"}
    return jaxsel.simulate("RMT85 ~ P85", TOWNS, engine=engine, **options).replicates.estimate


def run_vote(engine):
    return jaxsel.vote("y ~ .", HALD, draws=50, engine=engine).table.mean_rank


@pytest.mark.usefixtures("low_optimization")
@pytest.mark.parametrize("engine", ["jax", "numpy"])
@pytest.mark.parametrize("run", [run_study, run_vote])
def test_random_stream_and_promotion_settings_change_nothing(run, engine):
    with (
        jax.threefry_partitionable(False),
        jax.default_prng_impl("rbg"),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        actual = run(engine)
        assert not jax.config.jax_threefry_partitionable
    assert_allclose(actual, run(engine), rtol=1e-12)
