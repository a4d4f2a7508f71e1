"""A picture of one validation case, for TensorBoard."""

import colorsys
from collections.abc import Sequence

import numpy as np

from medtrain.imaging.labels import LabelSet

_TILE = 192
_OPACITY = 0.45
_GOLDEN_RATIO = 0.618


def overlay(
    image: np.ndarray, reference: np.ndarray, mask: np.ndarray, spacing: Sequence[float], labels: LabelSet
) -> np.ndarray:
    """RGB rows of sagittal, coronal and axial slices: the image, then with its label, then with the prediction.

    `image` may be on a coarser or finer grid than the two masks. Slices keep their aspect in millimetres.
    """
    hues = [colorsys.hsv_to_rgb(index * _GOLDEN_RATIO % 1, 0.85, 1) for index in range(labels.ignore_index + 1)]
    extent = np.multiply(reference.shape, spacing)
    pixels = np.maximum(np.round(extent / extent.max() * _TILE).astype(int), 1)
    picture = np.zeros((3, _TILE, 3, _TILE, 3), dtype=np.float32)
    labelled = np.isin(reference, labels.values[1:])
    for axis in range(3):
        areas = labelled.sum(axis=tuple({0, 1, 2} - {axis}))
        positions = [(np.arange(count) + 0.5) / count for count in pixels]
        positions[axis] = np.array([(areas.argmax() + 0.5) / len(areas) if areas.any() else 0.5])
        plane = _slice(image, positions, axis)
        low, high = np.percentile(plane, [0.5, 99.5])
        grey = np.clip((plane - low) / max(high - low, 1e-6), 0, 1)[..., None]
        tiles = picture[axis, : plane.shape[0], :, : plane.shape[1]]
        tiles[:, 0] = grey
        for column, volume in enumerate((reference, mask), start=1):
            classes = labels.to_indices(_slice(volume, positions, axis))
            tinted = (1 - _OPACITY) * grey + _OPACITY * np.array(hues)[classes]
            tiles[:, column] = np.where(
                (classes[..., None] > 0) & (classes[..., None] < labels.ignore_index), tinted, grey
            )
    return (picture.reshape(3 * _TILE, 3 * _TILE, 3) * 255).astype(np.uint8)


def _slice(volume: np.ndarray, positions: Sequence[np.ndarray], axis: int) -> np.ndarray:
    voxels = [(position * edge).astype(int) for position, edge in zip(positions, volume.shape, strict=True)]
    return np.rot90(volume[np.ix_(*voxels)].squeeze(axis))
