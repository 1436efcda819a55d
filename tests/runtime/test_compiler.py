import jax
import numpy as np
import pytest

from jaxsel._runtime.compiler import get_compiler_options

LOWERED = jax.jit(lambda values: values @ values).lower(np.ones(3))


@pytest.mark.parametrize("one_thread", [False, True])
@pytest.mark.parametrize("low_optimization", [False, True])
def test_xla_accepts_every_option(one_thread, low_optimization):
    with jax.enable_x64(True):
        options = get_compiler_options(one_thread, low_optimization)
    assert LOWERED.compile(options)(np.ones(3)) == 3


def test_rejected_option_raises():
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_unknown_option"):
        LOWERED.compile({"xla_unknown_option": True})
