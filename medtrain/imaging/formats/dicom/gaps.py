"""Series whose gap changes along the body. Their grid has the finest gap throughout, and so more slices than they."""

import numpy as np
from nibabel.affines import apply_affine

from medtrain.imaging.grid import Grid

THICKEST_SLICE = 10.5
"""In millimetres."""


def position_tolerance(gap: float) -> float:
    """How far a slice may lie from its place in an even stack. Some scanners round positions to 0.1 mm."""
    return max(0.02 * gap, min(0.15 * gap, 0.1))


def sections(gaps: np.ndarray) -> list[np.ndarray]:
    """The runs of equal gaps."""
    changes = np.abs(np.diff(gaps)) > 1.5 * position_tolerance(float(gaps.min()))
    return np.split(gaps, np.flatnonzero(changes) + 1)


def is_by_protocol(gaps: np.ndarray) -> bool:
    """Whether the slices are even sections with at most one odd gap where two meet. A missing slice leaves a wider."""
    runs = sections(gaps)

    def is_junction(index: int) -> bool:
        if not 0 < index < len(runs) - 1:
            return False
        before, after = runs[index - 1], runs[index + 1]
        low, high = sorted([before.mean(), after.mean()])
        return min(len(before), len(after)) > 1 and high > 1.1 * low and runs[index][0] < 1.4 * high

    are_sections = all(len(run) > 1 or is_junction(index) for index, run in enumerate(runs))
    return are_sections and len(runs) > 1 and gaps.max() <= THICKEST_SLICE


def even_levels(gaps: np.ndarray) -> np.ndarray:
    """Where each slice lies in the even stack from the first to the last, counted in that stack's slices."""
    finest = min((run.mean() for run in sections(gaps) if len(run) > 1), default=np.median(gaps))
    heights = np.concatenate([[0], np.cumsum(gaps)])
    return heights / heights[-1] * max(round(heights[-1] / finest), len(gaps))


def interpolated(stack: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """The even stack, each of whose slices is a blend of the two that it lies between."""
    even = np.empty((round(levels[-1]) + 1, *stack.shape[1:]), np.float32)
    for target, place in zip(even, _places(levels), strict=True):
        lower = min(int(place), len(stack) - 2)
        target[...] = (lower + 1 - place) * stack[lower] + (place - lower) * stack[lower + 1]
    return even


def on_acquired_slices(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """A mask in RAS order as the columns, rows and slices of the grid's series."""
    stored, levels = grid.to_stored(mask), grid.stored.slice_levels
    return stored if levels is None else stored[..., np.rint(levels).astype(int)]


class AcquiredSlices:
    """A grid in RAS order with only the slices that its scan has, which are those that structures are drawn on."""

    def __init__(self, grid: Grid) -> None:
        self._grid, self.axis = grid, int(grid.turn[2, 0])
        self._levels = levels = grid.stored.slice_levels
        if levels is not None and grid.turn[2, 1] < 0:
            self._levels = levels[-1] - levels[::-1]
        self.shape = tuple(len(self.heights(axis)) for axis in range(3))

    def heights(self, axis: int) -> np.ndarray:
        """Of the slices across an axis, in millimetres from the first."""
        levels = self._levels if axis == self.axis else None
        return self._grid.spacing[axis] * (np.arange(self._grid.shape[axis]) if levels is None else levels)

    def indices(self, points: np.ndarray) -> np.ndarray:
        """Of points × RAS."""
        indices = apply_affine(np.linalg.inv(self._grid.affine), points)
        if (levels := self._levels) is not None:
            along = indices[:, self.axis]
            below, above = np.minimum(along, 0), np.maximum(along - levels[-1], 0)
            beyond = below / levels[1] + above / (levels[-1] - levels[-2])
            indices[:, self.axis] = np.interp(along, levels, np.arange(len(levels))) + beyond
        return indices

    def on_grid(self, mask: np.ndarray) -> np.ndarray:
        """Each slice of the grid gets the nearest one of the mask."""
        return mask if self._levels is None else mask.take((_places(self._levels) + 0.5).astype(int), self.axis)


def _places(levels: np.ndarray) -> np.ndarray:
    """Where each slice of the even stack lies among the acquired ones."""
    return np.interp(np.arange(round(levels[-1]) + 1), levels, np.arange(len(levels))).round(6)
