"""An adapter that makes a custom family, written with `jax.numpy`, callable from the NumPy engine."""

from typing import Any

import jax
import numpy as np

from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.kernels import kernel
from jaxsel._runtime.padding import split_into_chunks
from jaxsel.regression.glm.family import FAMILIES, Family

_CHUNK_SIZE = 2**13


@kernel(one_thread=True)
def _call_method(family: Family, method: str, *arrays: Any) -> Any:
    return getattr(family, method)(*arrays)


class NumpyFamilyAdapter(Family):
    """Compiles each method of `family` for one shape, and applies it to NumPy arrays in fixed-size chunks."""

    family: Family

    def _call_in_chunks(self, method: str, *arrays: Any) -> Any:
        arrays = tuple(np.broadcast_arrays(*arrays))
        shape = arrays[0].shape
        chunks = [split_into_chunks(array.ravel() if array.size else np.zeros(1), _CHUNK_SIZE) for array in arrays]
        with use_numpy(False):
            parts = [_call_method(self.family, method, *chunk) for chunk in zip(*chunks, strict=True)]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[: arrays[0].size].reshape(shape), *parts)

    @property
    def support(self) -> tuple[float, float]:  # type: ignore[override]
        return self.family.support

    @property
    def has_dual(self) -> bool:
        return self.family.has_dual

    def mean(self, eta: Any) -> Any:
        return self._call_in_chunks("mean", eta)

    def link(self, mean: Any) -> Any:
        return self._call_in_chunks("link", mean)

    def unit_deviance(self, y: Any, eta: Any) -> Any:
        return self._call_in_chunks("unit_deviance", y, eta)

    def derivatives(self, y: Any, eta: Any) -> Any:
        score, curvature = self._call_in_chunks("derivatives", y, eta)
        # Rounding error can give a convex deviance a slightly negative curvature.
        return score, np.maximum(curvature, 0)

    def dual_deviance(self, y: Any, score: Any) -> Any:
        return self._call_in_chunks("dual_deviance", y, score)


def wrap_family(family: Family) -> Family:
    """Return `family` in a form that accepts NumPy arrays. The built-in families need no adapter."""
    supports_numpy = isinstance(family, NumpyFamilyAdapter) or type(family) in map(type, FAMILIES.values())
    return family if supports_numpy else NumpyFamilyAdapter(family)


def unwrap_family(family: Family) -> Family:
    """Remove the adapter of `wrap_family`, for use in a compiled program."""
    return family.family if isinstance(family, NumpyFamilyAdapter) else family
