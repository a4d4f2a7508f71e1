"""One case's way from its scan's grid to the network's, and back.

Training, validation, `predict`, the report and the exported bundle all go through here. The scan is in RAS axis order:
its `Grid` turns the axes when the file is read, and turns them back when the mask is written.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from medtrain.imaging.content import content_box, nonzero_box
from medtrain.imaging.grid import Box
from medtrain.imaging.resampling import (
    Interpolation,
    Shape,
    interpolate,
    resampled_shape,
    resize,
    resize_by_halves,
    resize_classes,
    resize_cubic,
)
from medtrain.planning.nnunet import nnunet_shape
from medtrain.planning.plan import Plan

PIECE_BYTES = 2**24
FLOAT_BYTES = 4

ProbabilityRows = Callable[[slice], Iterable[torch.Tensor]]
"""Gives C×X×Y×Z probabilities on the network's grid for some columns (a part of Y), a few rows (of X) at a time."""


@dataclass(frozen=True)
class GridMapping:
    scan_shape: Shape
    scan_spacing: tuple[float, ...]
    crop_start: Shape
    crop_shape: Shape
    """The part of the scan that the network sees. All else is background."""
    shape: Shape
    """Of the network's grid, which covers that part."""
    nearest: tuple[int, ...] = (0, 0, 0)
    nearest_back: tuple[int, ...] = (0, 0, 0)
    """Not 0 for an axis on which a model from nnU-Net takes the nearest slice. See `Interpolation.along`."""

    @classmethod
    def of(cls, voxels: np.ndarray, spacing: Sequence[float], plan: Plan) -> "GridMapping":
        """For a scan's C×X×Y×Z `voxels`, which are `spacing` millimetres apart."""
        box_of = nonzero_box if plan.nnunet else content_box
        box = box_of(voxels) if plan.crop else tuple(slice(0, edge) for edge in voxels.shape[1:])
        start, cropped = tuple(edge.start for edge in box), tuple(edge.stop - edge.start for edge in box)
        if plan.nnunet is None:
            shape = resampled_shape(cropped, spacing, plan.spacing, kept_axis=plan.slice_axis)
            return cls(voxels.shape[1:], tuple(spacing), start, cropped, shape)
        own = list(spacing)
        wanted = [own[axis] if axis == plan.slice_axis else size for axis, size in enumerate(plan.spacing)]
        there, back = plan.nnunet.nearest_axes(own, wanted), plan.nnunet.nearest_axes(wanted, own)
        return cls(voxels.shape[1:], tuple(spacing), start, cropped, nnunet_shape(cropped, own, wanted), there, back)

    @property
    def crop(self) -> Box:
        return tuple(slice(start, start + edge) for start, edge in zip(self.crop_start, self.crop_shape, strict=True))

    def image_forward(
        self,
        channel: np.ndarray,
        normalize: Callable[[np.ndarray], np.ndarray],
        plan: Plan,
        gpu: torch.device | None = None,
    ) -> np.ndarray:
        """Normalising comes after the crop, so that a blank border cannot change it. A `gpu` does the resizing."""
        image = normalize(channel[self.crop])
        if plan.nnunet is None:
            resized = resize_by_halves if plan.antialias else resize
            if gpu is None or image.shape == self.shape:
                return resized(image, self.shape)
            return resized(torch.from_numpy(image).to(gpu), self.shape).cpu().numpy()
        if plan.nnunet.cubic:
            image = resize_cubic(image, self.shape, next((axis for axis in range(3) if self.nearest[axis]), None))
        return interpolate(image, list(map(Interpolation.along, image.shape, self.shape, self.nearest)))

    def classes_forward(self, classes: np.ndarray) -> np.ndarray:
        return resize_classes(classes[self.crop], self.shape)

    def probabilities_back(self, rows_of: ProbabilityRows, strip: slice) -> Iterator[torch.Tensor]:
        """Probabilities on the scan's grid for the columns `strip` of the `crop`, a few rows at a time and in order.

        A value for every class and voxel may not fit in memory, so the volume streams through.
        """
        x, y, z = map(Interpolation.along, self.shape, self.crop_shape, self.nearest_back)
        columns = y.inputs_of(strip)
        return _resized_rows(rows_of(columns), x, y.part(strip, columns.start), z)


def rows_in_a_piece(values_per_row: int) -> int:
    return max(PIECE_BYTES // (values_per_row * FLOAT_BYTES), 1)


def _resized_rows(
    pieces: Iterable[torch.Tensor], x: Interpolation, y: Interpolation, z: Interpolation
) -> Iterator[torch.Tensor]:
    """Resize a stream of rows, and give each new row as soon as both of its neighbours have come."""
    arrived = done = 0
    previous_row = None
    for piece in pieces:
        first, arrived = arrived, arrived + piece.shape[1]
        ready = int(x.upper.searchsorted(arrived))
        if previous_row is not None and done < ready and x.lower[done] < first:
            first, piece = first - 1, _joined(previous_row, piece)
        at_once = rows_in_a_piece(len(piece) * len(y.weight) * len(z.weight))
        for start in range(done, ready, at_once):
            rows = slice(start, min(start + at_once, ready))
            inputs = x.inputs_of(rows)
            needed = piece[:, inputs.start - first : inputs.stop - first]
            yield _resized(needed, (x.part(rows, inputs.start), y, z))
        done, previous_row = ready, piece[:, -1:]


def _has_channels_last(piece: torch.Tensor) -> bool:
    return piece.stride(0) == 1


def _resized(piece: torch.Tensor, axes: Sequence[Interpolation]) -> torch.Tensor:
    if _has_channels_last(piece):
        return interpolate(piece.movedim(0, -1), axes).movedim(-1, 0)
    return interpolate(piece, axes, first_axis=1)


def _joined(earlier: torch.Tensor, later: torch.Tensor) -> torch.Tensor:
    if _has_channels_last(later):
        return torch.cat([earlier.movedim(0, -1), later.movedim(0, -1)]).movedim(-1, 0)
    return torch.cat([earlier, later], dim=1)
