"""Boxes of many volumes in two flat tensors, from which one gather cuts, warps and mirrors a whole batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from medtrain import heartbeat


class Voxels(NamedTuple):
    """The boxes lie one after another, each in C order. A row of `boxes` says where one starts, and has its corner
    and its shape in its own volume."""

    images: torch.Tensor
    """Voxels × channels."""
    labels: torch.Tensor
    """The class index of each voxel."""

    @classmethod
    def blank(cls, count: int, channels: int, classes: int, dtype: torch.dtype, device: torch.device) -> "Voxels":
        label_dtype = torch.uint8 if classes <= 2**8 else torch.int32
        return cls(
            torch.empty(count, channels, dtype=dtype, device=device),
            torch.empty(count, dtype=label_dtype, device=device),
        )

    def fill(self, start: int, other: "Voxels") -> None:
        for ours, theirs in zip(self, other, strict=True):
            ours[start : start + len(theirs)].copy_(theirs, non_blocking=True)


def laid_out(corners: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """The rows of boxes that lie one after another: start, corner and shape."""
    sizes = shapes.prod(axis=-1, keepdims=True)
    return np.concatenate([sizes.cumsum(axis=-2) - sizes, corners, shapes], axis=-1)


def boxes_around(warps: np.ndarray, size: Sequence[int], shapes: np.ndarray) -> np.ndarray:
    """The boxes of volumes of `shapes` that patches of `size` reach under `warps`."""
    # One voxel more, since the device rounds otherwise.
    centres, reach = warps[..., 3], np.abs(warps[..., :3]) @ ((np.array(size) - 1) / 2)
    first = np.clip(np.ceil(centres - reach - 1.01), 0, shapes - 1).astype(np.int64)
    last = np.clip(np.floor(centres + reach + 1.01), first, shapes - 1).astype(np.int64)
    return laid_out(first, last - first + 1)


def packed(volumes: Sequence[tuple[np.ndarray, np.ndarray]], boxes: np.ndarray) -> Voxels:
    """A copy of each box from its image (C×X×Y×Z) and label (X×Y×Z)."""
    (first_image, first_label), corners, shapes = volumes[0], boxes[:, 1:4], boxes[:, 4:]
    ends = shapes.prod(axis=1).cumsum()
    images = np.empty((ends[-1], len(first_image)), np.float32)
    labels = np.empty(ends[-1], np.uint8 if first_label.dtype == np.uint8 else np.int32)
    for (image, label), corner, shape, end in zip(volumes, corners, shapes, ends, strict=True):
        inside: Any = (..., *map(slice, corner, corner + shape))
        rows = slice(end - shape.prod(), end)
        images[rows].reshape(*shape, -1)[...] = np.moveaxis(image[inside], 0, -1)
        labels[rows].reshape(shape)[...] = label[inside]
        heartbeat.beat()
    return Voxels(torch.from_numpy(images), torch.from_numpy(labels))


def resampled(
    voxels: Voxels, boxes: torch.Tensor, warps: torch.Tensor, size: Sequence[int], warped_axes: Sequence[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Images (B×C×X×Y×Z) and class indices (B×1×X×Y×Z) as float32. Outside its box, a patch is zero and background.

    A 3×4 warp takes a voxel's offset from the patch's centre to its place in the volume. Along `warped_axes` images are
    interpolated linearly; the other axes may only be shifted by whole voxels, or mirrored.
    """
    start, *numbers = boxes[:, :, None, None, None, None].unbind(1)
    corner, shape = numbers[:3], numbers[3:]
    strides = (shape[1] * shape[2], shape[2], torch.ones_like(start))
    lines = [along(torch.arange(edge, device=warps.device) - (edge - 1) / 2, axis) for axis, edge in enumerate(size)]
    channels = voxels.images.shape[1]

    # Indices into the flat tensors are built up axis by axis, the cheap axes first.
    nearest = lowest = start - sum(edge * stride for edge, stride in zip(corner, strides, strict=True))
    is_inside, shown = torch.ones_like(start, dtype=torch.bool), torch.ones_like(start, dtype=torch.float32)
    neighbours: list[_Neighbours] = []
    for axis in sorted(range(3), key=lambda axis: axis in warped_axes):
        *slopes, place = warps[:, axis, :, None, None, None, None].unbind(1)
        # Sums and no matrix product, which a GPU would round to TF32.
        for other in warped_axes if axis in warped_axes else [axis]:
            place = place + slopes[other] * lines[other]
        first, last = corner[axis].float(), (corner[axis] + shape[axis] - 1).float()
        rounded = place.round()
        index = rounded.maximum(first).minimum(last)
        nearest, is_inside = nearest + index.long() * strides[axis], is_inside & (index == rounded)
        if axis in warped_axes:
            # Both neighbours are kept inside the box. A place outside is then too far from them to give them weight.
            index, has_two = place.floor().minimum(last - 1).maximum(first), shape[axis] > 1
            distance = place - index
            lower, upper = (1 - distance.abs()).relu(), (has_two.float() - (distance - 1).abs()).relu()
            neighbours.append(_Neighbours(strides[axis] * has_two * channels, lower, upper))
        else:
            shown = shown * (index == rounded)
        lowest = lowest + index.long() * strides[axis]

    lowest = lowest * channels + torch.arange(channels, device=warps.device).view(-1, 1, 1, 1)
    images = _interpolated(voxels.images.view(-1), lowest, neighbours) * shown
    return images, (_gathered(voxels.labels, nearest) * is_inside).float()


class _Neighbours(NamedTuple):
    """Along one axis: how far the upper one is from the lower in memory, and the weight of each."""

    step: torch.Tensor
    lower: torch.Tensor
    upper: torch.Tensor


def _interpolated(values: torch.Tensor, lowest: torch.Tensor, axes: Sequence[_Neighbours]) -> torch.Tensor:
    if not axes:
        return _gathered(values, lowest).float()
    (step, lower, upper), *others = axes
    return _interpolated(values, lowest, others) * lower + _interpolated(values, lowest + step, others) * upper


def _gathered(values: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """`values[indices]`, in a quarter of a CPU's time."""
    return values.index_select(0, indices.flatten()).view(indices.shape)


def along(line: torch.Tensor, axis: int) -> torch.Tensor:
    """`line`, whose last dimension runs along `axis`, ready to broadcast against X×Y×Z."""
    return line.view(*line.shape[:-1], *[1] * axis, -1, *[1] * (2 - axis))
