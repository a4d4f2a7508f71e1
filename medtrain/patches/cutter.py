"""From a batch's random numbers to its patches, as one function of tensors on the training device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from medtrain.patches.intensities import changed
from medtrain.patches.voxels import Voxels, along, resampled


class Draws(NamedTuple):
    """All that is random about a batch. Each tensor has a row for each patch."""

    cases: torch.Tensor
    """Indices into the sorted names of the training cases."""
    boxes: torch.Tensor
    """Where each case's voxels lie in the `Voxels`."""
    warps: torch.Tensor
    amounts: torch.Tensor
    """For each channel, of each change of intensity."""
    noise_starts: torch.Tensor
    positions: torch.Tensor
    """For each position channel, its first value and its rise from voxel to voxel."""


class Patches(NamedTuple):
    cases: torch.Tensor
    images: torch.Tensor
    labels: torch.Tensor


@dataclass(frozen=True, eq=False)
class Cutter:
    voxels: Voxels
    size: Sequence[int]
    augmented_axes: Sequence[int]
    """Those that are warped and blurred. With none, the intensities stay as they are too."""
    noise: torch.Tensor
    position_axes: Sequence[int] = ()
    one_at_a_time: bool = False
    """For exact mode: the order of a GPU's sums depends on the size of the batch."""

    def __call__(self, draws: Draws) -> Patches:
        if not self.one_at_a_time:
            return self._cut(draws)
        singles = [self._cut(Draws(*row)) for row in zip(*(part.split(1) for part in draws), strict=True)]
        return Patches(*map(torch.cat, zip(*singles, strict=True)))

    def _cut(self, draws: Draws) -> Patches:
        images, labels = resampled(self.voxels, draws.boxes, draws.warps, self.size, self.augmented_axes)
        if self.augmented_axes:
            noise = self.noise.unfold(0, math.prod(self.size), 1).index_select(0, draws.noise_starts.flatten())
            images = changed(images, draws.amounts, noise.view(images.shape), self.augmented_axes)
        return Patches(draws.cases, with_positions(images, draws.positions, self.position_axes), labels)


def with_positions(images: torch.Tensor, positions: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    """`images` with a further channel for each of `axes`, as `planning.position` makes them for a window."""
    channels = []
    for axis, (first, rise) in zip(axes, positions.permute(1, 2, 0)[..., None, None], strict=True):
        line = first + rise * torch.arange(images.shape[2 + axis], device=images.device)
        channels.append(along(line, axis).expand(-1, -1, *images.shape[2:]))
    return torch.cat([images, *channels], dim=1) if channels else images
