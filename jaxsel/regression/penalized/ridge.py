"""Ridge regression at many penalties, by batched conjugate gradients (Hestenes and Stiefel, 1952)."""

from typing import NamedTuple

from jaxtyping import Float

from jaxsel._runtime.arrays import Array, dot, matmul, xp
from jaxsel._runtime.control_flow import any_in_batch, while_loop
from jaxsel.regression.linear.sweep import Correlations

_TOLERANCE = 1e-5
_MAX_ITERATIONS_PER_COLUMN = 4


class _ConjugateGradientState(NamedTuple):
    slopes: Array
    residual: Array
    direction: Array
    squared_norm: Array
    iteration: Array


def compute_ridge_path(table: Correlations, columns: Array, ridges: Array) -> Float[Array, "penalties columns"]:
    """Compute the standardised slopes of the masked `columns` at each of `ridges`, which must be positive."""
    matrix = table.matrix[:-1, :-1] * columns
    rhs = xp.broadcast_to(table.matrix[-1, :-1] * columns, (len(ridges), len(matrix)))
    ridges = xp.asarray(ridges, matrix.dtype)

    def is_active(squared_norm: Array) -> Array:
        return squared_norm > _TOLERANCE**2 * ridges

    def take_step(state: _ConjugateGradientState) -> _ConjugateGradientState:
        slopes, residual, direction, squared_norm, iteration = state
        product = matmul(direction, matrix) + ridges[:, None] * direction
        length = xp.where(is_active(squared_norm), squared_norm / dot(direction, product), 0)[:, None]
        residual = residual - length * product
        next_norm = dot(residual, residual)
        next_direction = residual + xp.where(is_active(squared_norm), next_norm / squared_norm, 0)[:, None] * direction
        return _ConjugateGradientState(slopes + length * direction, residual, next_direction, next_norm, iteration + 1)

    def should_continue(state: _ConjugateGradientState) -> Array:
        is_within_limit = state.iteration < _MAX_ITERATIONS_PER_COLUMN * len(matrix)
        return any_in_batch(is_active(state.squared_norm).any()) & is_within_limit

    initial_state = _ConjugateGradientState(xp.zeros_like(rhs), rhs, rhs, dot(rhs, rhs), xp.int32(0))
    return while_loop(should_continue, take_step, initial_state).slopes
