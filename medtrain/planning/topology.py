"""Patch sizes, and the strides and kernels of a U-Net that fits them, in two dimensions or three."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from medtrain.errors import UserError
from medtrain.imaging.resampling import Shape

T = TypeVar("T")

FEWEST_LEVELS = 3
EDGE_MULTIPLE = 8
"""Planned edges divide by this, so that networks with three fixed halvings take them too."""


class Depth(NamedTuple):
    """How far a network may halve its patch."""

    levels: int
    smallest_edge: int = 4


def fit_patch(shape: Sequence[int], spacing: Sequence[float], voxels: int, depth: Depth, cover: bool) -> Shape:
    """A patch of at most `voxels` for volumes of `shape`, as near to a cube in millimetres as they allow.

    Edges are rounded up if the patch should `cover` the volume, and otherwise down, which spends nothing on padding.
    """
    patch = _snapped(shape, spacing, depth, up=cover)
    while math.prod(patch) > voxels and max(patch) > 2 * EDGE_MULTIPLE:
        longest = max(range(len(patch)), key=lambda axis: (patch[axis] > EDGE_MULTIPLE, patch[axis] * spacing[axis]))
        patch[longest] -= 1
        patch = _snapped(patch, spacing, depth, up=False)
    # Three halvings of 8×8×8 leave one voxel, which no norm layer accepts.
    return tuple(patch) if max(patch) > EDGE_MULTIPLE else (2 * EDGE_MULTIPLE,) * len(patch)


def _snapped(edges: Sequence[int], spacing: Sequence[float], depth: Depth, up: bool) -> list[int]:
    """`edges` rounded to what the strides of a network for them divide."""
    strides = _halvings(edges, spacing, depth, even_only=False)
    multiples = np.maximum(np.prod(strides, axis=0), EDGE_MULTIPLE).tolist()
    rounded = math.ceil if up else math.floor
    return [max(rounded(edge / multiple), 1) * multiple for edge, multiple in zip(edges, multiples, strict=True)]


def strides_for(
    patch: Sequence[int], spacing: Sequence[float], depth: Depth, slice_axis: int | None = None
) -> tuple[Shape, ...]:
    """Strides that divide `patch`, with more than one voxel left at the bottom."""
    for allowed in (depth, Depth(FEWEST_LEVELS, smallest_edge=2), Depth(FEWEST_LEVELS, smallest_edge=1)):
        strides = _halvings(patch, spacing, allowed, even_only=True)
        if len(strides) >= FEWEST_LEVELS and math.prod(patch) > np.prod(strides):
            return tuple(strides)
    nearest = [max(4 * round(edge / 4), 4) for edge in patch]
    nearest = nearest if max(nearest) > 4 else [8] * len(patch)
    patch, nearest = with_slice_axis(patch, slice_axis), list(with_slice_axis(nearest, slice_axis))
    raise UserError(
        f"data.patch_size={_listed(patch)} does not suit a U-Net, which must halve it twice and keep more than one "
        f"voxel. The nearest size that works is data.patch_size={_listed(nearest)}."
    )


def in_plane(values: Sequence[T], slice_axis: int | None) -> tuple[T, ...]:
    return tuple(value for axis, value in enumerate(values) if axis != slice_axis)


def with_slice_axis(edges: Sequence[int], slice_axis: int | None) -> Shape:
    """The inverse of `in_plane`, with an edge of one voxel along the slice axis."""
    return tuple(edges) if slice_axis is None else (*edges[:slice_axis], 1, *edges[slice_axis:])


def _listed(edges: Sequence[int]) -> str:
    return f"[{','.join(map(str, edges))}]"


def _halvings(patch: Sequence[int], spacing: Sequence[float], depth: Depth, even_only: bool) -> list[Shape]:
    """Halve the finest axes first, so that a thick-slice axis waits until the others have caught up with it."""
    edges, sizes = np.array(patch, dtype=float), np.array(spacing, dtype=float)
    strides: list[Shape] = [(1,) * len(patch)]
    while len(strides) < depth.levels:
        can_halve = (edges >= 2 * depth.smallest_edge) & ((edges % 2 == 0) | (not even_only))
        if not can_halve.any():
            break
        stride = np.where(can_halve & (sizes < 2 * sizes[can_halve].min()), 2, 1)
        edges, sizes = edges / stride, sizes * stride
        strides.append(tuple(stride.tolist()))
    return strides


def kernels_for(strides: Sequence[Shape], spacing: Sequence[float]) -> tuple[Shape, ...]:
    """3×3×3, but flat along an axis for as long as its voxels are twice as thick as the finest."""
    sizes, full = np.array(spacing, dtype=float), np.zeros(len(spacing), dtype=bool)
    kernels = []
    for stride in strides:
        sizes = sizes * stride
        full |= (sizes < 2 * sizes.min()) | (np.array(stride) > 1)
        kernels.append(tuple(np.where(full, 3, 1).tolist()))
    return tuple(kernels)
