"""From a scan in RAS order to the network's grid, and the way back.

Resizing is linear, between grids that cover the same box (torch's `align_corners=False`), so its inverse is the same
resizing with the two shapes swapped. Normalising needs no inverse, because a mask holds no intensities. Only
element-wise NumPy and sums in a fixed order are used, so the number of threads cannot change a bit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from medtrain.data.plan import Normalization, Plan, Shape


def preprocess_image(voxels: np.ndarray, spacing: Sequence[float], plan: Plan) -> np.ndarray:
    """C×X×Y×Z voxels, normalised and at the plan's spacing."""
    shape = resampled_shape(voxels.shape[1:], spacing, plan.spacing)
    image = np.empty((len(voxels), *shape), dtype=np.float32)
    for result, channel, normalization in zip(image, voxels, plan.normalization, strict=True):
        result[...] = resize(normalize(channel, normalization), shape)
    return image


def preprocess_label(label: np.ndarray, spacing: Sequence[float], plan: Plan) -> np.ndarray:
    """An X×Y×Z volume of the user's values, as class indices at the plan's spacing."""
    return resize_classes(plan.labels.to_indices(label), resampled_shape(label.shape, spacing, plan.spacing))


def normalize(channel: np.ndarray, normalization: Normalization) -> np.ndarray:
    # Sums follow memory order, which would otherwise depend on how the file was oriented.
    channel = np.ascontiguousarray(channel, dtype=np.float32)
    if normalization.scheme == "none":
        return channel
    if normalization.scheme == "ct":
        channel = channel.clip(normalization.low, normalization.high)
        centre, scale = normalization.mean, normalization.std
    elif normalization.scheme == "minmax":
        centre = float(channel.min())
        scale = float(channel.max()) - centre
    else:
        centre = float(channel.mean(dtype=np.float64))
        scale = math.sqrt(sum(np.square(plane.astype(np.float64) - centre).sum() for plane in channel) / channel.size)
    result = np.empty_like(channel)
    # Plane by plane, float64 costs no memory and no range of intensities overflows.
    for target, plane in zip(result, channel, strict=True):
        target[...] = (plane.astype(np.float64) - centre) / (scale or 1.0)
    return result


def resampled_shape(shape: Sequence[int], spacing: Sequence[float], target: Sequence[float]) -> Shape:
    # The inner rounding keeps a header's float32 noise from deciding a size that ends in one half.
    return tuple(
        max(round(round(edge * size / wanted, 3)), 1) for edge, size, wanted in zip(shape, spacing, target, strict=True)
    )


@dataclass(frozen=True)
class Taps:
    """Linear resizing along one axis: output `i` lies `weight[i]` of the way from input `lower[i]` to `upper[i]`."""

    lower: np.ndarray
    upper: np.ndarray
    weight: np.ndarray

    @classmethod
    def between(cls, source: int, target: int) -> "Taps":
        """From an axis of `source` voxels to one of `target`. `between(target, source)` is the way back."""
        # Whole numbers, in units of half an output voxel, keep centres that coincide exactly so.
        position = ((2 * np.arange(target) + 1) * source - target).clip(0, 2 * target * (source - 1))
        lower, remainder = np.divmod(position, 2 * target)
        return cls(lower, lower + (remainder > 0), (remainder / (2 * target)).astype(np.float32))

    def part(self, outputs: slice, first_input: int) -> "Taps":
        """The taps of some outputs, for an array that starts at `first_input`."""
        return Taps(self.lower[outputs] - first_input, self.upper[outputs] - first_input, self.weight[outputs])

    def inputs_of(self, outputs: slice) -> slice:
        return slice(int(self.lower[outputs.start]), int(self.upper[outputs.stop - 1]) + 1)

    def outputs_touching(self, inputs: slice) -> slice:
        return slice(int(self.upper.searchsorted(inputs.start)), int(self.lower.searchsorted(inputs.stop)))

    def copies(self, inputs: int) -> bool:
        """Whether an axis of this many `inputs` would come out unchanged."""
        return not self.weight.any() and np.array_equal(self.lower, np.arange(inputs))


def shrinking_axes_first(shape: Sequence[int], taps: Sequence[Taps]) -> list[int]:
    """The axes that `taps` change, in the order that keeps the arrays in between smallest."""
    changed = [axis for axis in (2, 1, 0) if not taps[axis].copies(shape[axis])]
    return sorted(changed, key=lambda axis: len(taps[axis].weight) / shape[axis])


def resize(volume: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """An X×Y×Z float32 volume on another grid over the same box."""
    return _interpolate(volume, [Taps.between(*edges) for edges in zip(volume.shape, shape, strict=True)])


def _interpolate(volume: np.ndarray, taps: Sequence[Taps]) -> np.ndarray:
    for axis in shrinking_axes_first(volume.shape, taps):
        lower, volume = volume.take(taps[axis].lower, axis), volume.take(taps[axis].upper, axis)
        volume -= lower
        volume *= taps[axis].weight.reshape(-1, *[1] * (2 - axis))
        volume += lower
    return volume


def resize_classes(classes: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Class indices on another grid. Each voxel gets the class with the largest interpolated share.

    Unlike the nearest neighbour, this leaves no staircase between thick slices. Thin structures are favoured twice:
    background loses ties, and a class that would vanish keeps the voxels that it lay in.
    """
    if classes.shape == tuple(shape):
        return classes
    taps = [Taps.between(*edges) for edges in zip(classes.shape, shape, strict=True)]
    resized = np.zeros(shape, dtype=classes.dtype)
    largest_share = _interpolate((classes == 0).astype(np.float32), taps)
    boxes = class_boxes(classes)
    for index, box in boxes.items():
        target = tuple(axis.outputs_touching(inputs) for axis, inputs in zip(taps, box, strict=True))
        if any(outputs.start >= outputs.stop for outputs in target):
            continue
        source = tuple(axis.inputs_of(outputs) for axis, outputs in zip(taps, target, strict=True))
        parts = [axis.part(outputs, inputs.start) for axis, outputs, inputs in zip(taps, target, source, strict=True)]
        share = _interpolate((classes[source] == index).astype(np.float32), parts)
        resized[target][share >= largest_share[target]] = index
        np.maximum(largest_share[target], share, out=largest_share[target])
    for index in sorted(boxes.keys() - class_boxes(resized).keys()):
        positions = np.argwhere(classes[boxes[index]] == index) + [inputs.start for inputs in boxes[index]]
        resized[tuple(((positions + 0.5) * shape / classes.shape).astype(int).T)] = index
    return resized


def class_boxes(classes: np.ndarray) -> dict[int, tuple[slice, ...]]:
    """The bounding box of each class that occurs, background aside."""
    return {index: box for index, box in enumerate(ndimage.find_objects(classes), start=1) if box is not None}
