"""Distances between the surfaces of two masks."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from medtrain import heartbeat

QUERY_POINTS = 2**15
SPACING_ROUNDING = 1e-5
"""Headers hold single precision, and a step of 1.0000001 mm must count as within 1 mm."""


def compare_surfaces(
    first: np.ndarray, second: np.ndarray, spacing: Sequence[float], tolerance: float
) -> tuple[float, float]:
    """HD95 in mm and surface Dice of two boolean masks, neither of them empty."""
    first_points, second_points = (np.argwhere(_surface(mask)) * np.array(spacing) for mask in (first, second))
    directions = _distances(first_points, second_points), _distances(second_points, first_points)
    hd95 = max(float(np.percentile(distances, 95)) for distances in directions)
    return hd95, float(np.mean(np.concatenate(directions) <= tolerance * (1 + SPACING_ROUNDING)))


def _surface(mask: np.ndarray) -> np.ndarray:
    """The voxels of the mask with a face on the background or on the array's edge."""
    surface = mask.copy(order="K")
    inner = (slice(1, -1),) * mask.ndim
    enclosed = mask[inner].copy(order="K")
    for axis in range(mask.ndim):
        for neighbour in (slice(None, -2), slice(2, None)):
            enclosed &= mask[(*inner[:axis], neighbour, *inner[axis + 1 :])]
    surface[inner] ^= enclosed
    return surface


def _distances(points: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """From each point to the nearest target."""
    # Not a distance transform: one stray voxel stretches the box over the scan, which would then cost gigabytes.
    tree = KDTree(targets, leafsize=32, balanced_tree=False, compact_nodes=False)
    distances = np.empty(len(points))
    for start in range(0, len(points), QUERY_POINTS):
        distances[start : start + QUERY_POINTS] = tree.query(points[start : start + QUERY_POINTS])[0]
        heartbeat.beat()
    return distances
