"""Penalty tuning by stochastic gradient descent on a smooth risk, with Adam (Kingma and Ba, 2015).

Each penalty is parameterised as `unit * sinh(position)`: linear near 0, which is attainable, and exponential for large
`position`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxsel._core.progress import track_progress
from jaxsel._runtime.arrays import Array
from jaxsel._runtime.kernels import kernel, use_low_optimization
from jaxsel._runtime.padding import round_up_to_power_of_two
from jaxsel._runtime.parallel import get_thread_count, map_parallel
from jaxsel._runtime.sharding import SUM_OVER_DEVICES, copy_to_device, sharded_kernel
from jaxsel.survey.designs.base import get_sample_shape
from jaxsel.survey.study.smooth_risk import Risk

SAMPLES_PER_STEP = 128

_MIN_CHUNK_SIZE = 4
_MAX_LOW_OPTIMIZATION_ELEMENTS = 2e7


def get_chunk_count() -> int:
    """Return the number of equal chunks into which a step's samples are split, so that every thread gets one."""
    return min(round_up_to_power_of_two(get_thread_count()), SAMPLES_PER_STEP // _MIN_CHUNK_SIZE)


@sharded_kernel((None, None, None, None, 0, 0), SUM_OVER_DEVICES, one_thread=True)
def _compute_value_and_gradient(
    risk: Risk, units: Array, position: Array, temperature: Array, sample_weights: Array, indices: Array
) -> tuple[Array, Array]:
    def compute_loss(position: Array) -> Array:
        return risk.summed(risk._build_arguments(units * jnp.sinh(position), temperature), indices, sample_weights)

    return jax.value_and_grad(compute_loss)(position)


@kernel()
def _apply_adam_step(position: Array, gradient: Array, state: Any, steps: Array) -> tuple[Array, Any]:
    """Apply one Adam update, with a learning rate that decays to 0 over `steps`. `state=None` initialises Adam."""
    import optax

    optimiser = optax.adam(lambda step: 0.06 * (1 + jnp.cos(jnp.pi * step / steps)), b1=0.8, eps=1e-6)
    initial_state, structure = jax.tree.flatten(optimiser.init(position))
    update, state = optimiser.update(gradient, jax.tree.unflatten(structure, state or initial_state))
    return jnp.maximum(position + update, 0), jax.tree.leaves(state)


def minimize_risk(
    risk: Risk, start: Sequence[float], units: Sequence[float], scale: float, steps: int
) -> Float[np.ndarray, "steps columns"]:
    """Minimise `risk`, with new samples at every step to avoid overfitting one set of samples.

    Args:
        risk: The objective.
        start: The initial penalties.
        units: For each penalty, the scale below which its parameterisation is linear. A unit of 0 fixes it at 0.
        scale: The approximate magnitude of the risk, by which gradients are divided.
        steps: The number of steps.

    Returns:
        One row per step: the penalties, the temperature and the smooth mean squared error.
    """
    risk = copy_to_device(risk)
    unit_array = np.array(units, float)
    divisors = np.where(unit_array > 0, unit_array, 1)
    position = np.arcsinh(np.asarray(start) / divisors)
    state = None
    path = []
    chunk_count = get_chunk_count()
    sample_weights = np.full(SAMPLES_PER_STEP // chunk_count, 1 / SAMPLES_PER_STEP)
    width = risk.frame.table.shape[1]
    element_count = steps * SAMPLES_PER_STEP * width * (get_sample_shape(risk.design).rows + width**2)
    with (
        track_progress("Tuning", steps) as report_progress,
        use_low_optimization(element_count < _MAX_LOW_OPTIMIZATION_ELEMENTS),
    ):
        for step, temperature in enumerate(np.geomspace(1.0, 0.3, steps)):
            indices = list((step * SAMPLES_PER_STEP + np.arange(SAMPLES_PER_STEP)).reshape(chunk_count, -1))
            evaluate_chunk = partial(
                _compute_value_and_gradient, risk, unit_array, position, np.asarray(temperature), sample_weights
            )
            value, gradient = map(sum, zip(*map_parallel(evaluate_chunk, indices, None), strict=True))
            path.append([*(unit_array * np.sinh(np.asarray(position))), temperature, value])
            position, state = _apply_adam_step(position, np.nan_to_num(gradient / scale), state, np.array(steps))
            report_progress(step)
    return np.array(path)
