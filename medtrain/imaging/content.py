"""The part of a scan that holds anything, without the blank border that padding or masking leaves."""

import numpy as np

from medtrain.imaging.grid import Box


def content_box(voxels: np.ndarray) -> Box:
    """The smallest box outside which C×X×Y×Z `voxels` are blank. A scan that is all blank is kept whole.

    Blank is zero, or a channel's lowest value if that is negative, as with a CT's air or padding. Zeros go first, so
    that a border of zeros around any scan leads to the same box of the same voxels.
    """
    outer = nonzero_box(voxels)
    inside = voxels[:, *outer]
    inner = _box_around(inside, np.minimum(inside.min(axis=(1, 2, 3)), 0))
    return tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(outer, inner, strict=True))


def nonzero_box(voxels: np.ndarray) -> Box:
    return _box_around(voxels, np.zeros(len(voxels)))


def _box_around(voxels: np.ndarray, blank_values: np.ndarray) -> Box:
    filled: np.ndarray = np.zeros(voxels.shape[1:], dtype=bool)
    for channel, blank in zip(voxels, blank_values.astype(voxels.dtype), strict=True):
        filled |= channel != blank
    box = []
    for others, edge in zip([(1, 2), (0, 2), (0, 1)], filled.shape, strict=True):
        planes = np.flatnonzero(filled.any(axis=others)).tolist()
        box.append(slice(planes[0], planes[-1] + 1) if planes else slice(0, edge))
    return tuple(box)
