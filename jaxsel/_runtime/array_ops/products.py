"""Products of small matrices, unrolled so that XLA fuses them with their consumers."""

from jaxsel._runtime.array_ops.fusion import is_xla_on_cpu, prevent_fusion
from jaxsel._runtime.array_ops.reductions import sum_rows, sum_squares
from jaxsel._runtime.arrays import Array, is_using_numpy, matmul

_MAX_UNROLLED_COLUMNS = 16
_MAX_UNROLLED_TRIANGLE_SIZE = 12


def multiply_thin_matrix(matrix: Array, rows: Array) -> Array:
    """Return `matrix @ rows`, for a `matrix` with few columns."""
    if not is_xla_on_cpu() or matrix.shape[-1] > _MAX_UNROLLED_COLUMNS:
        return matmul(matrix, rows)
    first, *others = (matrix[..., column, None] * rows[..., column, None, :] for column in range(matrix.shape[-1]))
    return sum(others, first)


def sum_positive_products(matrix: Array, left: Array, right: Array) -> Array:
    """For each j, sum `max(left[j] * matrix[j, k] * right[k], 0)` over k. `matrix` must be symmetric."""
    if is_using_numpy():
        signed, unsigned = (matrix @ right[..., None])[..., 0], (abs(matrix) @ abs(right[..., None]))[..., 0]
        return (left * signed + abs(left) * unsigned) / 2

    def double_positive_part(rows: Array, factors: Array) -> Array:
        products = rows * factors * left[..., None, :]
        # `maximum` is slower because it propagates NaN, and `where` may compile to a branch.
        return products + abs(products)

    return sum_rows(double_positive_part, matrix, right[..., None]) / 2


def sum_triangular_squares(triangle: Array, rows: Array) -> Array:
    """Return `sum_squares(triangle @ rows)`, for a lower triangular matrix `triangle`."""
    size = triangle.shape[-1]
    if not is_xla_on_cpu() or not 0 < size <= _MAX_UNROLLED_TRIANGLE_SIZE:
        return sum_squares(matmul(triangle, rows))
    rows = prevent_fusion(rows)
    first, *others = (
        multiply_thin_matrix(triangle[..., end - 1 : end, :end], rows[..., :end, :]) ** 2 for end in range(1, size + 1)
    )
    return sum(others, first)[..., 0, :]
