"""Three planes through a scan, with the prediction as a tint and the reference as an outline."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageColor
from scipy import ndimage

from medtrain.imaging.labels import LabelSet
from medtrain.report.colours import colour

TILE_PIXELS = 480
_OPACITY = 0.35
_OUTLINE_PIXELS = 3
_PLANES = {"Axial": 2, "Coronal": 1, "Sagittal": 0}
_ENDS = ("RL", "AP", "SI")
"""The high and the low end of each RAS axis. High ends go left and up, which is the radiological convention."""


@dataclass(frozen=True)
class Slice:
    plane: str
    png: bytes
    """A square that is as wide as the scan's longest edge, so the three planes have one scale."""
    marks: dict[str, str]
    """The patient's direction at the `left`, `right`, `top` and `bottom`."""


def three_planes(
    image: np.ndarray,
    reference: np.ndarray,
    prediction: np.ndarray,
    spacing: Sequence[float],
    labels: LabelSet,
    window: tuple[float, float] | None = None,
) -> list[Slice]:
    """Of volumes in RAS order on one grid. Each plane cuts where the reference, else the prediction, is largest."""
    extent = np.multiply(image.shape, spacing)
    pixels = np.maximum(np.round(extent / extent.max() * TILE_PIXELS).astype(int), 1)
    of_interest = np.isin(reference, labels.values[1:])
    if not of_interest.any():
        of_interest = prediction != 0
    low, high = window or np.percentile(image, [0.5, 99.5])
    slices = []
    for plane, axis in _PLANES.items():
        across, down = (other for other in range(3) if other != axis)
        areas = of_interest.sum(axis=(across, down))
        position = int(areas.argmax()) if areas.any() else len(areas) // 2
        size = int(pixels[across]), int(pixels[down])
        scan, outlined, tinted = (
            volume.take(position, axis)[::-1, ::-1].T for volume in (image, reference, prediction)
        )
        grey = np.clip((scan - low) / ((high - low) or 1.0), 0, 1) * 255
        smooth = Image.fromarray(grey.astype(np.uint8)).resize(size, Image.Resampling.BILINEAR)
        picture = _painted(np.asarray(smooth), _nearest(outlined, size), _nearest(tinted, size), labels)
        marks = dict(zip(("left", "right", "top", "bottom"), _ENDS[across] + _ENDS[down], strict=True))
        slices.append(Slice(plane, _on_black_square(picture), marks))
    return slices


def _nearest(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    rows, columns = (
        ((np.arange(count) + 0.5) * edge / count).astype(int)
        for count, edge in zip(size[::-1], mask.shape, strict=True)
    )
    return mask[np.ix_(rows, columns)]


def _painted(grey: np.ndarray, reference: np.ndarray, prediction: np.ndarray, labels: LabelSet) -> np.ndarray:
    picture = np.repeat(grey[..., None], 3, axis=2)
    shades = [np.array(ImageColor.getrgb(colour(index))) for index in range(len(labels.structures))]
    for shade, values in zip(shades, labels.structures.values(), strict=True):
        inside = np.isin(prediction, values)
        picture[inside] = (1 - _OPACITY) * grey[inside, None] + _OPACITY * shade
    for shade, values in zip(shades, labels.structures.values(), strict=True):
        inside = np.isin(reference, values)
        picture[inside & ~ndimage.binary_erosion(inside, iterations=_OUTLINE_PIXELS)] = shade
    return picture


def _on_black_square(picture: np.ndarray) -> bytes:
    tile, png = Image.new("RGB", (TILE_PIXELS, TILE_PIXELS)), io.BytesIO()
    height, width, _ = picture.shape
    tile.paste(Image.fromarray(picture), ((TILE_PIXELS - width) // 2, (TILE_PIXELS - height) // 2))
    tile.save(png, "PNG")
    return png.getvalue()
