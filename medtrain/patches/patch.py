"""Cutting a patch out of a cached case, straight or under a rotation and zoom."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch.nn.functional import grid_sample


@dataclass(frozen=True, eq=False)
class PatchSource:
    """Where a patch comes from. Whatever lies outside the volume is zero, and background."""

    image: np.ndarray
    label: np.ndarray
    corner: np.ndarray
    size: Sequence[int]
    spacing: Sequence[float]
    slice_axis: int | None = None

    def cut(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The image (C×X×Y×Z) and the class indices (1×X×Y×Z), as float32 copies."""
        return self._box(self.corner, self.size)

    def holding(self, image: Any, label: Any) -> "PatchSource":
        """This source, or one that holds only the given patch if an earlier transform has changed it."""
        image, label = np.asarray(image), np.asarray(label)
        if all(map(np.array_equal, (image, label), self.cut())):
            return self
        return replace(self, image=image, label=label[0], corner=np.zeros(3, dtype=int), size=label.shape[1:])

    def cut_warped(self, matrix: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """The patch with `matrix` applied to its axes, about its centre and in millimetres.

        Warping a patch that is already cut would fill its corners with nothing; this fills them from the volume.
        """
        in_voxels, half = self._in_voxels(matrix), (np.array(self.size) - 1) / 2
        centre = self.corner + half
        corner, extent = self._reach(in_voxels)
        offsets = np.ix_(*(np.arange(edge) - middle for edge, middle in zip(self.size, half, strict=True)))
        grid = np.empty((1, *self.size, 3), dtype=np.float32)
        for axis, row in enumerate(in_voxels):
            # grid_sample wants positions from -1 to 1, with the last axis first.
            x, y, z = (step * offset * 2 / extent[axis] for step, offset in zip(row, offsets, strict=True))
            grid[0, ..., 2 - axis] = (x + (2 * (centre[axis] - corner[axis]) + 1) / extent[axis] - 1 + y) + z

        def sample(volume: torch.Tensor, mode: Literal["bilinear", "nearest"]) -> torch.Tensor:
            return grid_sample(volume[None], torch.from_numpy(grid), mode, align_corners=False)[0]

        image, label = self._box(corner, extent.tolist())
        return sample(image, "bilinear"), sample(label, "nearest")

    def box_for(self, matrix: np.ndarray) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The part of both volumes that `cut_warped` would read, and the 3×4 warp into it, for a device to apply."""
        in_voxels = self._in_voxels(matrix)
        corner, extent = self._reach(in_voxels)
        start, stop = np.maximum(corner, 0), np.minimum(corner + extent, self.label.shape)
        inside: Any = (..., *map(slice, start, stop))
        warp = np.column_stack([in_voxels, self.corner + (np.array(self.size) - 1) / 2 - start])
        image, label = (torch.from_numpy(np.array(volume[inside], order="C")) for volume in (self.image, self.label))
        return image, label[None], torch.from_numpy(warp).float()

    def _in_voxels(self, matrix: np.ndarray) -> np.ndarray:
        spacing = np.array(self.spacing)
        return matrix * spacing[None, :] / spacing[:, None]

    def _reach(self, in_voxels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The corner and the extent of the box around the warped patch."""
        half = (np.array(self.size) - 1) / 2
        centre, reach = self.corner + half, (np.abs(in_voxels) * half).sum(axis=1)
        corner = np.floor(centre - reach).astype(int)
        return corner, np.ceil(centre + reach).astype(int) - corner + 1

    def _box(self, corner: np.ndarray, size: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
        start, stop = np.maximum(corner, 0), np.minimum(corner + size, self.label.shape)
        inside: Any = (..., *map(slice, start, stop))
        placed: Any = (..., *map(slice, start - corner, stop - corner))
        image = np.zeros((len(self.image), *size), dtype=np.float32)
        label = np.zeros((1, *size), dtype=np.float32)
        image[placed], label[placed] = self.image[inside], self.label[inside]
        return torch.from_numpy(image), torch.from_numpy(label)
