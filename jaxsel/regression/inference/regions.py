"""Selection regions: the shifts of a contrast, in standard errors, at which the same model is selected."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

MAX_SHIFT = 60.0
"""Selection is evaluated up to this shift, and is taken to be constant beyond it."""

_GRID_SIZE = 65
_GRID_SCALE = 2.0
"""The grid's spacing is 0.26 standard errors at a shift of 0, and an eighth of the shift far from it."""

type SelectionTest = Callable[[Int[np.ndarray, " points"], Float[np.ndarray, " points"]], Bool[np.ndarray, " points"]]
"""Maps contrast indices and shifts to whether the same model is selected."""


class WorkLimitError(Exception):
    """A computation needs more work or memory than its limit."""


class Segments(NamedTuple):
    """A union of disjoint segments of shifts for each contrast, sorted by contrast and position."""

    contrasts: Int[np.ndarray, " segments"]
    starts: Float[np.ndarray, " segments"]
    stops: Float[np.ndarray, " segments"]

    @classmethod
    def from_count(cls, contrast_count: int, max_shift: float = MAX_SHIFT) -> "Segments":
        """Build the region of all shifts up to `max_shift` in magnitude."""
        return cls(np.arange(contrast_count), np.full(contrast_count, -max_shift), np.full(contrast_count, max_shift))

    def subtract(self, contrasts: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> "Segments":
        """Remove the segments with these `contrasts`, `starts` and `stops`, which may overlap."""
        positions = np.concatenate([self.starts, self.stops, starts, stops])
        segment_contrasts = np.concatenate([self.contrasts, self.contrasts, contrasts, contrasts])
        # After sorting, the running sum is 1 inside this region and outside every removed segment.
        steps = np.repeat([1, -1, -1, 1], [len(self.starts)] * 2 + [len(starts)] * 2)
        order = np.lexsort((positions, segment_contrasts))
        positions = positions[order]
        indices = np.flatnonzero((steps[order].cumsum()[:-1] == 1) & (positions[1:] > positions[:-1]))
        return Segments(segment_contrasts[order][indices], positions[indices], positions[indices + 1])

    def contains(self, contrasts: np.ndarray, shifts: np.ndarray) -> Bool[np.ndarray, " points"]:
        """Test whether each shift is in the region of its contrast."""
        is_inside = (self.starts <= shifts[:, None]) & (shifts[:, None] <= self.stops)
        return (is_inside & (self.contrasts == contrasts[:, None])).any(1)

    def pad(self, contrast_count: int) -> Float[np.ndarray, "2 contrasts segments"]:
        """Return the starts and the stops by contrast, with empty segments as padding and unbounded outer segments."""
        ranks = np.arange(len(self.contrasts)) - np.searchsorted(self.contrasts, self.contrasts)
        edges = np.zeros((2, contrast_count, ranks.max(initial=0) + 1))
        edges[:, self.contrasts, ranks] = self.starts, self.stops
        return np.where(np.abs(edges) >= MAX_SHIFT, np.copysign(np.inf, edges), edges)


def build_grid(contrast_count: int, size: int = _GRID_SIZE) -> tuple[np.ndarray, np.ndarray]:
    """Return the contrast index and the shift of each point of a grid. An odd `size` includes a shift of 0."""
    extent = np.arcsinh(MAX_SHIFT / _GRID_SCALE)
    shifts = _GRID_SCALE * np.sinh(extent * (np.arange(size) - size // 2) / (size // 2))
    shifts[[0, -1]] = -MAX_SHIFT, MAX_SHIFT
    return np.repeat(np.arange(contrast_count), size), np.tile(shifts, contrast_count)


def locate_region(is_selected: SelectionTest, contrast_count: int, cell_count: int, round_count: int) -> Segments:
    """Evaluate `is_selected` on a grid, then subdivide each cell whose ends differ `round_count` times."""
    contrasts, shifts = build_grid(contrast_count)
    flags = is_selected(contrasts, shifts)
    fractions = np.arange(1, cell_count) / cell_count
    for _ in range(round_count):
        cells = np.flatnonzero((flags[1:] != flags[:-1]) & (contrasts[1:] == contrasts[:-1]))
        if not len(cells):
            break
        new_contrasts = np.repeat(contrasts[cells], len(fractions))
        new_shifts = (shifts[cells, None] + np.diff(shifts)[cells, None] * fractions).ravel()
        positions = np.repeat(cells + 1, len(fractions))
        flags = np.insert(flags, positions, is_selected(new_contrasts, new_shifts))
        contrasts, shifts = np.insert(contrasts, positions, new_contrasts), np.insert(shifts, positions, new_shifts)
    # A point represents the shifts up to the midpoints on both sides.
    is_same_contrast = contrasts[1:] == contrasts[:-1]
    midpoints = (shifts[1:] + shifts[:-1]) / 2
    starts = np.append(-MAX_SHIFT, np.where(is_same_contrast, midpoints, -MAX_SHIFT))
    stops = np.append(np.where(is_same_contrast, midpoints, MAX_SHIFT), MAX_SHIFT)
    return Segments.from_count(contrast_count).subtract(contrasts[~flags], starts[~flags], stops[~flags])
