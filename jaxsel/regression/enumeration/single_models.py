"""The biases of individually listed models, which share no branch of the lattice.

With `A = (X'X)^-1` and scaled slopes b, the model that drops a set S of columns has the bias `b_S' A_SS^-1 b_S`. Its
cost is quadratic in the size of S, and independent of the width of the design.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel._runtime.array_ops import sum_triangular_squares
from jaxsel._runtime.arrays import Array


class SingleModels(NamedTuple):
    """The maps of a batch of models. They are the same for all draws.

    Attributes:
        columns: Each model's dropped columns, followed by retained columns as padding.
        maps: Map the slopes of `columns` to values whose squares sum to the bias.
    """

    columns: Int[Array, "models capacity"]
    maps: Float[Array, "models capacity capacity"]

    @classmethod
    def from_root(
        cls, root: np.ndarray, dropped: Bool[np.ndarray, "models columns"], capacity: int | None, dtype: np.dtype
    ) -> Self:
        """Build the maps from a root of A, padded to `capacity` dropped columns. None selects the minimum capacity."""
        capacity = int(dropped.sum(1).max()) if capacity is None else capacity
        columns = np.argsort(~dropped, axis=1, kind="stable")[:, :capacity]
        # QR factors `A_SS` without forming it. The maps are lower triangular, so padding does not affect earlier rows.
        maps = np.linalg.inv(np.linalg.qr(root[columns].mT, mode="r")).mT
        is_dropped = np.take_along_axis(dropped, columns, axis=1)
        return cls(columns, (maps * is_dropped[..., None]).astype(dtype, order="C"))

    @property
    def row_count(self) -> int:
        return self.columns.shape[-1]

    def compute_biases(self, slopes: Float[Array, "columns draws"]) -> Float[Array, "models draws"]:
        return sum_triangular_squares(self.maps, slopes.take(self.columns, 0, mode="clip"))
