"""Resizing a volume between two grids that cover the same box, as torch does with `align_corners=False`.

The inverse is the same resizing with the two shapes swapped. Only element-wise arithmetic is used, so the number of
threads cannot change a bit of the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage

Shape = tuple[int, ...]
"""One whole number per axis, in RAS order."""
_SPLINE_MARGIN = 12
"""Copies of the edge voxel. What lies beyond that many has no weight that float32 could hold."""


def resampled_shape(
    shape: Sequence[int], spacing: Sequence[float], target: Sequence[float], kept_axis: int | None = None
) -> Shape:
    """The shape at the `target` spacing. The slices along `kept_axis` stay as they are."""
    # The inner rounding keeps a header's float32 noise from deciding a size that ends in one half.
    return tuple(
        edge if axis == kept_axis else max(round(round(edge * size / wanted, 3)), 1)
        for axis, (edge, size, wanted) in enumerate(zip(shape, spacing, target, strict=True))
    )


@dataclass(frozen=True)
class Interpolation:
    """Linear resizing along one axis: output `i` lies `weight[i]` of the way from input `lower[i]` to `upper[i]`."""

    lower: np.ndarray
    upper: np.ndarray
    weight: np.ndarray

    @classmethod
    def between(cls, source: int, target: int) -> "Interpolation":
        """From an axis of `source` voxels to one of `target`. `between(target, source)` is the way back."""
        # Whole numbers, in units of half an output voxel, keep centres that coincide exactly so.
        position = ((2 * np.arange(target) + 1) * source - target).clip(0, 2 * target * (source - 1))
        lower, remainder = np.divmod(position, 2 * target)
        return cls(lower, lower + (remainder > 0), (remainder / (2 * target)).astype(np.float32))

    @classmethod
    def along(cls, source: int, target: int, nearest: int) -> "Interpolation":
        """`between` if `nearest` is 0. Otherwise the nearest input, with a tie going up for 1 and down for -1."""
        if not nearest:
            return cls.between(source, target)
        index = (source / target * (np.arange(target) + 0.5)).astype(int)
        index = index if nearest > 0 else source - 1 - index[::-1]
        return cls(index, index, np.zeros(target, np.float32))

    def part(self, outputs: slice, first_input: int) -> "Interpolation":
        """The same for some of the outputs, from an array that starts at `first_input`."""
        return Interpolation(self.lower[outputs] - first_input, self.upper[outputs] - first_input, self.weight[outputs])

    def inputs_of(self, outputs: slice) -> slice:
        return slice(int(self.lower[outputs.start]), int(self.upper[outputs.stop - 1]) + 1)

    def outputs_touching(self, inputs: slice) -> slice:
        return slice(int(self.upper.searchsorted(inputs.start)), int(self.lower.searchsorted(inputs.stop)))

    def copies(self, inputs: int) -> bool:
        """Whether an axis of this many `inputs` would come out unchanged."""
        return not self.weight.any() and np.array_equal(self.lower, np.arange(inputs))


def resize(volume: Any, shape: Sequence[int]) -> Any:
    """An X×Y×Z float32 array or tensor on another grid over the same box."""
    return interpolate(volume, [Interpolation.between(*edges) for edges in zip(volume.shape, shape, strict=True)])


def resize_by_halves(volume: Any, shape: Sequence[int]) -> Any:
    """`resize` in steps that at most halve an axis. A single step would skip voxels, and not average their noise."""
    while True:
        step = tuple(max(-(-edge // 2), wanted) for edge, wanted in zip(volume.shape, shape, strict=True))
        volume = resize(volume, step)
        if step == tuple(shape):
            return volume


def resize_cubic(volume: np.ndarray, shape: Sequence[int], slice_axis: int | None = None) -> np.ndarray:
    """With cubic splines and within the volume's own range, as scikit-image does with `mode="edge"`, but axis by axis.

    The slices along `slice_axis` stay apart, and each within its own range.
    """
    in_plane = tuple(axis for axis in range(3) if axis != slice_axis)
    low, high = volume.min(in_plane, keepdims=True), volume.max(in_plane, keepdims=True)
    for axis in sorted(in_plane, key=lambda axis: shape[axis] / volume.shape[axis]):
        if shape[axis] != volume.shape[axis]:
            volume = _cubic_along(volume, axis, shape[axis])
    return volume.clip(low, high)


def _cubic_along(volume: np.ndarray, axis: int, target: int) -> np.ndarray:
    margins = [(_SPLINE_MARGIN, _SPLINE_MARGIN) if each == axis else (0, 0) for each in range(3)]
    knots = np.pad(volume, margins, mode="edge")
    ndimage.spline_filter1d(knots, axis=axis, output=knots)
    whole, part = np.divmod((np.arange(target) + 0.5) * volume.shape[axis] / target - 0.5 + _SPLINE_MARGIN, 1)
    result = np.zeros([target if each == axis else edge for each, edge in enumerate(volume.shape)], np.float32)
    for offset in (-1, 0, 1, 2):
        distance = np.abs(part - offset)
        weight = ((2 - distance) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3) / 6
        term = knots.take(whole.astype(int) + offset, axis)
        term *= weight.astype(np.float32).reshape(-1, *[1] * (2 - axis))
        result += term
    return result


def interpolate(volume: Any, axes: Sequence[Interpolation], first_axis: int = 0) -> Any:
    """Resize the three axes from `first_axis` on, of a NumPy array or of a tensor on any device."""
    shape = volume.shape[first_axis : first_axis + 3]
    changed = [axis for axis in (2, 1, 0) if not axes[axis].copies(shape[axis])]
    # The axes that shrink go first, which keeps the arrays in between small.
    for axis in sorted(changed, key=lambda axis: len(axes[axis].weight) / shape[axis]):
        along, position = axes[axis], first_axis + axis
        weight = along.weight.reshape(-1, *[1] * (volume.ndim - position - 1))
        lower, volume = _take(volume, along.lower, position), _take(volume, along.upper, position)
        volume -= lower
        volume *= weight if isinstance(volume, np.ndarray) else volume.new_tensor(weight)
        volume += lower
    return volume


def _take(volume: Any, indices: np.ndarray, axis: int) -> Any:
    if isinstance(volume, np.ndarray):
        return volume.take(indices, axis)
    return volume.index_select(axis, volume.new_tensor(indices, dtype=int))


def resize_classes(classes: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Class indices on another grid. Each voxel gets the class with the largest interpolated share.

    Unlike the nearest neighbour, this leaves no staircase between thick slices. Thin structures are favoured twice:
    background loses ties, and a class that would vanish keeps the voxels that it lay in.
    """
    if classes.shape == tuple(shape):
        return classes
    axes = [Interpolation.between(*edges) for edges in zip(classes.shape, shape, strict=True)]
    resized = np.zeros(shape, dtype=classes.dtype)
    largest_share = interpolate((classes == 0).astype(np.float32), axes)
    boxes = class_boxes(classes)
    for index, box in boxes.items():
        target = tuple(axis.outputs_touching(inputs) for axis, inputs in zip(axes, box, strict=True))
        if any(outputs.start >= outputs.stop for outputs in target):
            continue
        source = tuple(axis.inputs_of(outputs) for axis, outputs in zip(axes, target, strict=True))
        parts = [axis.part(outputs, inputs.start) for axis, outputs, inputs in zip(axes, target, source, strict=True)]
        share = interpolate((classes[source] == index).astype(np.float32), parts)
        resized[target][share >= largest_share[target]] = index
        np.maximum(largest_share[target], share, out=largest_share[target])
    for index in sorted(boxes.keys() - class_boxes(resized).keys()):
        positions = np.argwhere(classes[boxes[index]] == index) + [inputs.start for inputs in boxes[index]]
        resized[tuple(((positions + 0.5) * shape / classes.shape).astype(int).T)] = index
    return resized


def class_boxes(classes: np.ndarray) -> dict[int, tuple[slice, ...]]:
    """The bounding box of each class that occurs, background aside."""
    return {index: box for index, box in enumerate(ndimage.find_objects(classes), start=1) if box is not None}
