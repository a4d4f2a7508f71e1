"""Three planes through a scan, with the prediction as a tint and the reference as a dashed outline.

The report shows `three_planes`, and TensorBoard shows `overlay`. All volumes are in RAS axis order.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageColor
from scipy import ndimage

from medtrain.imaging.colours import colour
from medtrain.imaging.labels import LabelSet

TILE_PIXELS = 480
_SMALL_TILE_PIXELS = 192
_OUTLINES_PER_TILE = 160
"""An outline is this many times thinner than its tile is wide."""
_DASH_LENGTH = 2
"""In thicknesses of the outline."""
_OPACITY = 0.4
_WINDOW_PERCENTILES = (0.5, 99.5)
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


@dataclass(frozen=True, eq=False)
class _Cut:
    """One plane of the scan and of both masks, in the pixels of a picture."""

    plane: str
    marks: dict[str, str]
    grey: np.ndarray
    reference: np.ndarray
    prediction: np.ndarray


def three_planes(
    image: np.ndarray,
    reference: np.ndarray,
    prediction: np.ndarray,
    spacing: Sequence[float],
    labels: LabelSet,
    window: tuple[float, float] | None = None,
) -> list[Slice]:
    """A picture of each plane with both masks on it. `window` is the range of intensities from black to white."""
    window = window or _window_of(image)
    slices = []
    for cut in _cuts(image, reference, prediction, spacing, labels, window, TILE_PIXELS):
        png = io.BytesIO()
        _tile(cut.grey, cut.reference, cut.prediction, labels, TILE_PIXELS).save(png, "PNG")
        slices.append(Slice(cut.plane, png.getvalue(), cut.marks))
    return slices


def overlay(
    image: np.ndarray, reference: np.ndarray, mask: np.ndarray, spacing: Sequence[float], labels: LabelSet
) -> np.ndarray:
    """One RGB picture with a row for each plane: the image, then with its label, then with the prediction."""
    rows = []
    for cut in _cuts(image, reference, mask, spacing, labels, None, _SMALL_TILE_PIXELS):
        nothing = np.zeros_like(cut.reference)
        columns = [(nothing, nothing), (cut.reference, nothing), (nothing, cut.prediction)]
        tiles = [_tile(cut.grey, outlined, tinted, labels, _SMALL_TILE_PIXELS) for outlined, tinted in columns]
        rows.append(np.hstack([np.asarray(tile) for tile in tiles]))
    return np.vstack(rows)


def _cuts(
    image: np.ndarray,
    reference: np.ndarray,
    prediction: np.ndarray,
    spacing: Sequence[float],
    labels: LabelSet,
    window: tuple[float, float] | None,
    tile_pixels: int,
) -> Iterator[_Cut]:
    """Each plane cuts where the reference, else the prediction, is largest, and keeps its aspect in millimetres.

    `spacing` is that of the masks; `image` may be on a coarser or finer grid. With no window, each plane gets its own.
    """
    extent = np.multiply(reference.shape, spacing)
    pixels = np.maximum(np.round(extent / extent.max() * tile_pixels).astype(int), 1)
    of_interest = np.isin(reference, labels.values[1:])
    if not of_interest.any():
        of_interest = prediction != 0
    for plane, axis in _PLANES.items():
        across, down = (other for other in range(3) if other != axis)
        areas = of_interest.sum(axis=(across, down))
        position = int(areas.argmax()) if areas.any() else len(areas) // 2
        depth = (position + 0.5) / len(areas)
        size = int(pixels[across]), int(pixels[down])

        scan = _plane_at(image, axis, depth)
        low, high = window or _window_of(scan)
        grey = np.clip((scan - low) / ((high - low) or 1.0), 0, 1) * 255
        smooth = Image.fromarray(grey.astype(np.uint8)).resize(size, Image.Resampling.BILINEAR)
        yield _Cut(
            plane,
            marks=dict(zip(("left", "right", "top", "bottom"), _ENDS[across] + _ENDS[down], strict=True)),
            grey=np.asarray(smooth),
            reference=_resized_mask(_plane_at(reference, axis, depth), size),
            prediction=_resized_mask(_plane_at(prediction, axis, depth), size),
        )


def _window_of(voxels: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(voxels, _WINDOW_PERCENTILES)
    return low, high


def _plane_at(volume: np.ndarray, axis: int, depth: float) -> np.ndarray:
    """The plane at `depth`, from 0 to 1 along `axis`, as the rows and columns of a picture."""
    return volume.take(int(depth * volume.shape[axis]), axis)[::-1, ::-1].T


def _resized_mask(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    width, height = size
    rows = (np.arange(height) + 0.5) * mask.shape[0] / height
    columns = (np.arange(width) + 0.5) * mask.shape[1] / width
    return mask[np.ix_(rows.astype(int), columns.astype(int))]


def _tile(grey: np.ndarray, outlined: np.ndarray, tinted: np.ndarray, labels: LabelSet, pixels: int) -> Image.Image:
    """The painted plane, in the middle of a black square."""
    picture = np.repeat(grey[..., None], 3, axis=2)
    shades = [np.array(ImageColor.getrgb(colour(index))) for index in range(len(labels.structures))]
    for shade, values in zip(shades, labels.structures.values(), strict=True):
        inside = np.isin(tinted, values)
        picture[inside] = (1 - _OPACITY) * grey[inside, None] + _OPACITY * shade
    # No tint is black or white, so the outline shows on any of them. Its other dashes tell which label it is.
    thickness = max(pixels // _OUTLINES_PER_TILE, 1)
    is_white = (np.indices(grey.shape) // (_DASH_LENGTH * thickness)).sum(axis=0) % 2 == 0
    for shade, values in zip(shades, labels.structures.values(), strict=True):
        inside = np.isin(outlined, values)
        interior = ndimage.binary_erosion(inside, iterations=thickness)
        outline = inside & ~interior
        picture[interior & ~ndimage.binary_erosion(interior)] = 0
        picture[outline] = np.where(is_white[outline, None], 255, shade)

    tile = Image.new("RGB", (pixels, pixels))
    height, width = grey.shape
    tile.paste(Image.fromarray(picture), ((pixels - width) // 2, (pixels - height) // 2))
    return tile
