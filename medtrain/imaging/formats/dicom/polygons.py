"""From closed polygons to the pixels of a plane and back. Coordinates are indices, so a pixel's centre is whole."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from contourpy import LineType, contour_generator


def fill(polygons: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """The pixels whose centre lies inside an odd number of the polygons, so that one within another is a hole."""
    # Rounded, so that the last digit of a coordinate does not decide a centre that lies on an edge.
    starts = np.concatenate(polygons).round(3)
    ends = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons]).round(3)
    # The two sides of a keyhole's channel must cross each row at the very same place.
    falls = starts[:, :1] > ends[:, :1]
    low, high = np.where(falls, ends, starts), np.where(falls, starts, ends)

    first, stop = (np.ceil(end[:, 0]).clip(0, shape[0]).astype(int) for end in (low, high))
    counts = stop - first
    edges = np.repeat(np.arange(len(counts)), counts)
    rows = first[edges] + np.arange(len(edges)) - np.repeat(np.cumsum(counts) - counts, counts)
    run = (high - low)[edges]
    crossings = low[edges, 1] + (rows - low[edges, 0]) * run[:, 1] / run[:, 0]

    # Each crossing of an edge with a row flips the pixels after it.
    flips = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(flips, (rows, np.ceil(crossings).clip(0, shape[1]).astype(int)), True)
    return np.logical_xor.accumulate(flips, axis=1)[:, :-1]


def outline(plane: np.ndarray) -> list[np.ndarray]:
    """The polygons halfway between the centres inside and outside, which `fill` turns back into the same pixels."""
    generator = contour_generator(z=np.pad(plane, 1).T.astype(float), line_type=LineType.Separate)
    polygons = []
    for line in cast(list[np.ndarray], generator.lines(0.5)):
        points = line[:-1] - 1
        before, after = points - np.roll(points, 1, axis=0), np.roll(points, -1, axis=0) - points
        polygons.append(points[before[:, 0] * after[:, 1] != before[:, 1] * after[:, 0]])
    return polygons
