"""Products of a sample's tall, narrow matrices, for a long study on the CPU.

XLA's libraries repack both operands of each product, which is slow at these sizes. With a loop that adds the outer
products of a few rows to an accumulator in the L1 cache, a replicate of 500 rows and 30 columns takes a fifth less CPU
time. The loop needs XLA's optimizer, so a short study does not use it.
"""

import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Float

from jaxsel._runtime.array_ops import prevent_fusion
from jaxsel._runtime.arrays import Array, matmul
from jaxsel._runtime.segments import compute_gram
from jaxsel.survey.frame import Frame, Table

UNROLLED_WIDTHS = range(8, 65)
"""The column counts for which the loop is used."""

_ROWS_PER_STEP = 8


@sequential_vmap
def sum_outer_products(
    left: Float[Array, "rows width"], right: Float[Array, "rows width"] | None = None
) -> Float[Array, "width width"]:
    """Return `left.T @ right`, or without `right` the Gram matrix of `left`. Under `vmap` the items run in sequence."""
    width = left.shape[1]

    def split_rows(matrix: Array) -> Array:
        return jnp.pad(matrix, [(0, -len(matrix) % _ROWS_PER_STEP), (0, 0)]).reshape(-1, _ROWS_PER_STEP, width)

    def add_block(total: Array, blocks: list[Array]) -> tuple[Array, None]:
        blocks = list(map(prevent_fusion, blocks))
        return total + sum(blocks[0][row, :, None] * blocks[-1][row] for row in range(_ROWS_PER_STEP)), None

    operands = [split_rows(matrix) for matrix in (left, right) if matrix is not None]
    return lax.scan(add_block, jnp.zeros((width, width), left.dtype), operands)[0]


def compute_cross_products(frame: Frame, left: Array, right: Array) -> Array:
    """Return `left.T @ right`, for matrices with the columns of `frame`."""
    return sum_outer_products(left, right) if frame.unrolls_products else matmul(left.T, right)


def compute_sample_gram(frame: Frame, table: Table, weights: Array) -> Array:
    """Return `table.T @ diag(weights) @ table`, for non-negative `weights`."""
    if frame.unrolls_products:
        return sum_outer_products(table * jnp.sqrt(weights)[:, None])
    return compute_gram(table, weights, is_signed=False)
