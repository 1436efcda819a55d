"""The rows that samples are drawn from, with the population's totals, on a well-conditioned scale."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from jaxsel._runtime.arrays import Array, get_namespace, matmul, xp
from jaxsel._runtime.padding import get_padded_length, pad_axis

Table = Float[Array, "rows width"]
"""A sample's rows of a frame: `[1, x, y]`."""


class Frame(eqx.Module):
    """Rows and population totals. Columns are `[1, x, y]`, scaled, and centred if the model has an intercept.

    Attributes:
        table: The rows.
        totals: The population totals of `[1, x]`, on the table's scale.
        total: The total of y over the rows, which is the true value if they are the population.
        covariance: The population covariance of x, on the table's scale. Only the naive variance reads it.
        centre: The values subtracted from `[x, y]`.
        scale: The divisors applied after centring.
        intercept: Whether the population size is one of the calibration totals.
        unrolls_products: Whether products over a sample's rows use a loop that is faster in a long study on the CPU.
    """

    table: Float[Array, "units width"]
    totals: Float[Array, " margins"]
    total: Float[Array, ""]
    covariance: Float[Array, "columns columns"]
    centre: Float[Array, " margins"]
    scale: Float[Array, " margins"]
    intercept: bool = eqx.field(static=True)
    unrolls_products: bool = eqx.field(static=True, default=False, metadata={"fingerprinted": False})

    @classmethod
    def of(cls, x: Any, y: Any, totals: Any = None, covariance: Any = None, *, intercept: bool = True) -> "Frame":
        """Centre and scale a table.

        Args:
            x: Rows by auxiliary columns, without a column of ones.
            y: The response.
            totals: The population's size and then the totals of x. By default the rows are the population.
            covariance: The population covariance of x, if `totals` is provided.
            intercept: Whether to calibrate on the population's size.

        Returns:
            The frame, in NumPy if its inputs are.
        """
        array_module = get_namespace(x, y)
        columns = array_module.vstack([array_module.ones_like(y), x.T, y])
        columns = columns.astype(array_module.result_type(columns, array_module.float32), copy=False)
        centre = columns[1:].mean(1) * intercept
        columns -= array_module.append(array_module.zeros(1, columns.dtype), centre)[:, None]
        scale = array_module.sqrt(matmul(columns[1:, None], columns[1:, :, None])[:, 0, 0] / len(y))
        scale = array_module.where(scale > 0, scale, 1)
        columns *= array_module.append(array_module.ones(1, columns.dtype), 1 / scale)[:, None]
        if totals is None:
            totals = columns[:-1].sum(1)
            squares = matmul(columns[1:-1], columns[1:-1].T)
            covariance = (squares - array_module.outer(totals[1:], totals[1:]) / len(y)) / max(len(y) - 1, 1)
        else:
            totals = array_module.append(totals[0], (totals[1:] - totals[0] * centre[:-1]) / scale[:-1])
            scale_products = array_module.outer(scale[:-1], scale[:-1])
            covariance = scale_products * array_module.nan if covariance is None else covariance / scale_products
        return cls(
            columns.T, totals, array_module.asarray(y.sum(), columns.dtype), covariance, centre, scale, intercept
        )

    def lengthened(self) -> "Frame":
        """Pad the table for repeated sampling.

        Returns:
            The frame with padding rows, which no sample indexes, so that tables of similar length share a program.
        """
        return replace(self, table=pad_axis(np.ascontiguousarray(self.table), get_padded_length(len(self.table)), 0))

    def take(self, rows: Int[Array, " rows"]) -> Table:
        """Gather a sample.

        Args:
            rows: Indices into the frame.

        Returns:
            Those rows of the table.
        """
        return xp.take(self.table, rows, axis=0, mode="clip")

    def response(self, rows: Int[Array, " rows"]) -> Float[Array, " rows"]:
        """Read y.

        Args:
            rows: Indices into the frame.

        Returns:
            Their y, in the data's units.
        """
        # Gathering from the last column as a slice would copy that column first, for every batch of samples.
        scaled = xp.take(xp.ravel(self.table), (rows + 1) * self.table.shape[1] - 1, mode="clip")
        return self.centre[-1] + self.scale[-1] * scaled
