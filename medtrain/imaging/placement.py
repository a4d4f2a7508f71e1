"""Bringing an array from its own place onto a scan's grid: copied if its voxels line up, and else resampled."""

import numpy as np
from nibabel import orientations
from scipy import ndimage

from medtrain.imaging.grid import Grid, corners

_MOST_DRIFT = 0.25
"""In voxels. DICOM stores positions and directions as decimal text, often with few digits."""


def voxel_mapping(shape: tuple[int, ...], affine: np.ndarray, on: Grid) -> np.ndarray | None:
    """The whole-number affine from an array's indices to the grid's, if each of its voxels is one of the grid's.

    The array may be turned, cropped or larger. A single plane may have any thickness.
    """
    exact = np.linalg.solve(on.affine, affine)
    if shape[2] == 1:
        exact[:3, 2] = np.rint(np.cross(exact[:3, 0], exact[:3, 1]))
    whole = np.rint(exact)
    turns_axes = np.array_equal(whole[:3, :3] @ whole[:3, :3].T, np.eye(3))
    return whole if turns_axes and np.abs((exact - whole) @ corners(shape)).max() < _MOST_DRIFT else None


def paste(mask: np.ndarray, mapping: np.ndarray, target: np.ndarray) -> bool:
    """Add a mask to `target` at a `voxel_mapping`, and say whether all of it fitted."""
    turn = orientations.io_orientation(mapping)
    starts = np.rint((mapping @ orientations.inv_ornt_aff(turn, mask.shape))[:3, 3]).astype(int)
    turned = orientations.apply_orientation(mask, turn)
    lower, upper = np.clip([starts, starts + turned.shape], 0, target.shape)
    if (lower == upper).any():
        return not mask.any()
    part = turned[tuple(map(slice, lower - starts, upper - starts))]
    target[tuple(map(slice, lower, upper))] |= part
    return part.size == mask.size or np.count_nonzero(part) == np.count_nonzero(mask)


def resample_mask(mask: np.ndarray, affine: np.ndarray, on: Grid) -> np.ndarray:
    """Each voxel of the grid gets the value at its centre, or 0 if that lies outside the mask's array."""
    matrix = np.linalg.solve(affine, on.affine)
    return ndimage.affine_transform(mask, matrix, output_shape=on.shape, order=0, mode="grid-constant")


def covered(shape: tuple[int, ...], affine: np.ndarray, on: Grid) -> np.ndarray:
    """Which voxels of the grid have their centre within an array."""
    return resample_mask(np.ones(shape, bool), affine, on)


def resample_channel(channel: np.ndarray, affine: np.ndarray, on: Grid) -> np.ndarray:
    """Linear interpolation. Outside the channel's array, its edge is repeated."""
    matrix = np.linalg.solve(affine, on.affine)
    return ndimage.affine_transform(channel, matrix, output_shape=on.shape, order=1, mode="nearest")
