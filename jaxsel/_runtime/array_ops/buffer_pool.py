"""Reuse of scratch arrays between calls."""

import threading
from typing import Any

import jax

_MAX_POOL_BYTES = 2**27


class BufferPool:
    """A thread-safe pool of scratch arrays. The page faults of a new allocation take longer than a short search."""

    def __init__(self) -> None:
        self._key: object = None
        self._buffers: list[Any] = []
        self._lock = threading.Lock()

    def take(self, key: object) -> Any:
        """Remove and return a pytree of arrays that was stored under `key`, or return None."""
        with self._lock:
            return self._buffers.pop() if self._buffers and key == self._key else None

    def put(self, key: object, arrays: Any) -> None:
        """Store the pytree `arrays` under `key`, and discard the buffers of any other key."""
        byte_count = sum(leaf.nbytes for leaf in jax.tree.leaves(arrays))
        with self._lock:
            self._buffers = [arrays, *(self._buffers if key == self._key else ())][: _MAX_POOL_BYTES // byte_count]
            self._key = key
