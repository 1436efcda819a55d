"""Operations on pytrees whose leaves share a leading batch axis."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxsel._runtime.arrays import xp


def tree_concatenate(batches: Sequence[Any]) -> Any:
    """Concatenate pytrees of the same structure along the leading axis. NumPy leaves stay on the host."""
    if len(batches) == 1:
        return batches[0]
    array_module: Any = np if isinstance(jax.tree.leaves(batches[0])[0], np.ndarray) else xp
    return jax.tree.map(lambda *leaves: array_module.concatenate(leaves), *batches)


def tree_take(batch: Any, index: Any) -> Any:
    """Apply `index` to every leaf of `batch`."""
    return jax.tree.map(lambda leaf: leaf[index], batch)
