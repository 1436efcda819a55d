"""Matrix-vector products that are fast under `vmap`."""

from typing import Any

from jax.custom_batching import custom_vmap

from jaxsel._runtime.array_ops.fusion import is_xla_on_cpu, prevent_fusion
from jaxsel._runtime.array_ops.reductions import sum_rows
from jaxsel._runtime.arrays import Array, matmul, xp

_SLICE_COUNT = 8


@custom_vmap
def _multiply_on_cpu(matrix: Array, vector: Array) -> Array:
    return matmul(matrix, vector)


@_multiply_on_cpu.def_vmap
def _multiply_batch_on_cpu(_axis_size: int, _in_batched: Any, matrix: Array, vectors: Array) -> tuple[Array, bool]:
    # YNNPACK repacks the right operand at every call. The barriers stop XLA from making `matrix` that operand.
    return prevent_fusion(matmul(matrix, prevent_fusion(vectors.T))).T, True


def multiply_shared_matrix(matrix: Array, vector: Array) -> Array:
    """Return `matrix @ vector`. Under `vmap`, only `vector` may be batched."""
    return _multiply_on_cpu(matrix, vector) if is_xla_on_cpu() else matmul(matrix, vector)


def multiply_batched_matrix(matrix: Array, vector: Array) -> Array:
    """Return `matrix @ vector`, if both are batched. XLA vectorizes a sum of slices, but not a batched product."""
    width = len(vector) // _SLICE_COUNT
    if not is_xla_on_cpu() or not width:
        return matmul(matrix, vector)
    end = _SLICE_COUNT * width
    slices = [slice(start, start + width) for start in range(0, end, width)]
    partial_sums = prevent_fusion(sum(matrix[:, part] * vector[part] for part in slices))
    return prevent_fusion(partial_sums.sum(1) + (matrix[:, end:] * vector[end:]).sum(1))


def combine_rows(weights: Array, matrix: Array) -> Array:
    """Return `weights @ matrix`, if both are batched."""
    if not is_xla_on_cpu():
        return matmul(weights, matrix)
    return sum_rows(xp.multiply, prevent_fusion(matrix), prevent_fusion(weights)[:, None])
