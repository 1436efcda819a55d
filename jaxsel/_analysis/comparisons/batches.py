"""Draw, fit and evaluate a batch of a comparison's replicates."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsel._runtime.arrays import Array, use_numpy, xp
from jaxsel._runtime.control_flow import vmap
from jaxsel._runtime.kernels import kernel
from jaxsel.regression.simulation.data_sets import DataSet, Simulator
from jaxsel.regression.simulation.fitters import BatchFitter


class Outcomes(NamedTuple):
    """A batch of replicates. Checkpoints store the fields by name.

    Attributes:
        losses: Replicates x methods x the result of `Simulator.compute_losses`. NaN for a failure.
        columns: Replicates x methods x the packed mask of the nonzero slopes.
        true_columns: Replicates x the packed mask of the nonzero true slopes.
        interval_counts: Replicates x methods x the result of `count_covering_intervals`, or 0 without coverage.
    """

    losses: Any
    columns: Any
    true_columns: Any
    interval_counts: Any


def evaluate_coefficients(simulator: Simulator, data: DataSet, coef: Array) -> Outcomes:
    """Evaluate methods x coefficients on one data set. Infinite coefficients give an infinite loss."""
    data, start = simulator.add_fixed_arrays(data), int(simulator.intercept)
    losses = xp.where(xp.isinf(coef).any(1, keepdims=True), np.inf, simulator.compute_losses(data, coef))
    columns, true_columns = (xp.packbits(values[..., start:] != 0, axis=-1) for values in (coef, data.coef))
    return Outcomes(losses, columns, true_columns, xp.zeros((len(coef), 3), np.uint16))


def _fit_batch(simulator: Simulator, fitters: list[BatchFitter], batch: DataSet) -> Array:
    """Return replicates x outputs x coefficients, with a last output of NaN."""
    outputs = [fitter(simulator, batch) for fitter in fitters]
    return xp.concatenate([*outputs, xp.full_like(batch.coef[:, None], np.nan)], axis=1)


def run_batch(
    simulator: Simulator, fitters: list[BatchFitter], order: Array, key: PRNGKeyArray, indices: Array
) -> Outcomes:
    """`order` indexes the result of `_fit_batch` for each method."""
    batch = simulator.draw_batch(key, indices)
    return vmap(partial(evaluate_coefficients, simulator))(batch, _fit_batch(simulator, fitters, batch)[:, order])


def start_batch(
    simulator: Simulator, fitters: list[BatchFitter], key: PRNGKeyArray, indices: Array
) -> tuple[DataSet, Array]:
    """Return the data sets and the fits that `finish_batch` needs."""
    batch = simulator.draw_batch(key, indices)
    return batch._replace(key=None), _fit_batch(simulator, fitters, batch)


@use_numpy()
def finish_batch(
    simulator: Simulator, fitters: list[BatchFitter], order: Array, started: tuple[DataSet, Array]
) -> Outcomes:
    """Run the remaining `fitters` in NumPy. `order` indexes all the outputs, as in `run_batch`."""
    batch, coef = started
    coef = np.concatenate([coef[:, :-1], _fit_batch(simulator, fitters, batch)], axis=1)
    return vmap(partial(evaluate_coefficients, simulator))(batch._replace(factor=None), coef[:, order])


@kernel()
def draw_data_set(simulator: Simulator, key: PRNGKeyArray, index: Array) -> DataSet:
    return simulator.draw(key, index)._replace(key=None)


@kernel()
def draw_data_sets(simulator: Simulator, key: PRNGKeyArray, indices: Array) -> DataSet:
    return jax.vmap(simulator.add_fixed_arrays)(simulator.draw_batch(key, indices))
