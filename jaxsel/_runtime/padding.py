"""Padding of shapes to a few sizes, so that calls with similar shapes share a compiled program."""

from typing import Any

import numpy as np


def round_up_to_power_of_two(count: int, minimum: int = 1) -> int:
    """Return the smallest power of two that is at least `count`, or `minimum` if that is greater."""
    return max(minimum, 1 << (count - 1).bit_length())


def get_padded_length(count: int) -> int:
    """Round `count` up to one of a few lengths. The result is at least 256, and beyond that at most `1.25 * count`."""
    return max(256, count + -count % max(1, round_up_to_power_of_two(count) // 8))


def pad_axis(array: Any, length: int, fill: Any = None, axis: int = 0) -> Any:
    """Extend `axis` to `length` with `fill`, or with copies of the last entry if `fill` is None."""
    if array.shape[axis] == length:
        return array
    if fill is not None:
        padded = np.full((*array.shape[:axis], length, *array.shape[axis + 1 :]), fill, array.dtype)
        padded.swapaxes(0, axis)[: array.shape[axis]] = array.swapaxes(0, axis)
        return padded
    return array.take(np.arange(length), axis, mode="clip")


def split_into_chunks(array: np.ndarray, chunk_size: int, fill: Any = None) -> np.ndarray:
    """Reshape the first axis to (chunks, `chunk_size`), padding the last chunk as `pad_axis` does."""
    chunk_count = -(-len(array) // chunk_size)
    return pad_axis(array, chunk_count * chunk_size, fill).reshape(chunk_count, chunk_size, *array.shape[1:])
