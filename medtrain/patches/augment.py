"""The default augmentation."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from medtrain.config.schema import ANATOMICAL_AXES
from medtrain.imaging.resampling import resize
from medtrain.patches.on_device import PendingPatch
from medtrain.patches.patch import PatchSource
from medtrain.planning.mirroring import mirror_chances
from medtrain.planning.resolution import THICK_SLICE_RATIO

_WARP_CHANCE = 0.5
_STRETCH = 1.2
"""The most that one axis is zoomed beyond the others, at full strength."""
INTENSITY_CHANGES = {
    "noise": (0.1, 0, 0.2),
    "blur": (0.1, 0.5, 1.0),
    "gain": (0.15, 0.75, 1.25),
    "contrast": (0.15, 0.75, 1.25),
    "resolution": (0.125, 0.5, 1.0),
    "inverted gamma": (0.1, 0.7, 1.5),
    "gamma": (0.3, 0.7, 1.5),
}
"""In the order in which they apply: the chance at full strength, and the least and the most amount."""


class Augment:
    """Rotation, zoom, mirroring, noise, blur, gain, contrast, low resolution and gamma.

    `strength`, from 0 to 1, scales the angles and zooms, and how often the rest applies.

    By itself, it leaves the work to the training device, and also stretches each axis a little. In a `Compose` it is
    called in the loader, and is best first, where a rotation can fill the patch's corners from its volume. The
    arithmetic is then NumPy's, whose sums, unlike torch's, do not change with the number of threads.
    """

    def __init__(
        self, strength: float = 1.0, mirror_axes: Sequence[str] = (), degrees: float = 30.0, zoom: float = 1.4
    ) -> None:
        if not 0 <= strength <= 1:
            raise ValueError(f"strength must be from 0 to 1, but is {strength}")
        if not set(mirror_axes) <= set(ANATOMICAL_AXES):
            raise ValueError(f"mirror_axes must be among {', '.join(ANATOMICAL_AXES)}")
        self.strength, self.degrees, self.zoom = strength, degrees, zoom
        chances = mirror_chances(strength, mirror_axes)
        self.mirrored_axes = tuple(chances)
        self._mirror_chances = {1 + ANATOMICAL_AXES.index(axis): chance for axis, chance in chances.items()}

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        if self.strength == 0:
            return sample
        # The sampler has seeded the global generator for this patch.
        random = np.random.default_rng(np.random.randint(2**32, dtype=np.uint32))
        matrix = self._warp(random, _flat_axis(sample["source"]))
        image, label = sample["image"], sample["label"]
        if matrix is not None:
            image, label = sample["source"].holding(image, label).cut_warped(matrix)
        image = torch.from_numpy(np.stack([self._vary_intensity(channel, random) for channel in np.asarray(image)]))
        if flips := self._flips(random):
            image, label = image.flip(flips), label.flip(flips)
        return {**sample, "image": image, "label": label}

    def draw(self, source: PatchSource, random: np.random.Generator) -> PendingPatch:
        """The numbers of one augmentation, with the voxels that it needs."""
        flat_axis = _flat_axis(source)
        matrix = self._warp(random, flat_axis) if self.strength else None
        if matrix is not None:
            stretches = _STRETCH ** (random.uniform(-1, 1, 3) * self.strength)
            matrix = matrix * np.where(np.arange(3) == flat_axis, 1, stretches)
        image, label, warp = (*source.cut(), None) if matrix is None else source.box_for(matrix)
        changes = [list(self._changes(random)) for _ in image]
        return PendingPatch(image, label, source.size, warp, self._flips(random), changes, int(random.integers(2**32)))

    def _warp(self, random: np.random.Generator, flat_axis: int | None) -> np.ndarray | None:
        if random.random() >= _WARP_CHANCE:
            return None
        angles = random.uniform(-self.degrees, self.degrees, 3) * self.strength
        scales = np.full(3, self.zoom ** (random.uniform(-1, 1) * self.strength))
        if flat_axis is not None:
            angles *= np.arange(3) == flat_axis
            scales[flat_axis] = 1
        return Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * scales

    def _changes(self, random: np.random.Generator) -> Iterator[tuple[str, float]]:
        """One channel's changes of intensity, each drawn only when it is asked for."""
        for name, (chance, least, most) in INTENSITY_CHANGES.items():
            if random.random() < chance * self.strength:
                yield name, random.uniform(least, most)

    def _flips(self, random: np.random.Generator) -> list[int]:
        return [axis for axis, chance in self._mirror_chances.items() if random.random() < chance]

    def _vary_intensity(self, channel: np.ndarray, random: np.random.Generator) -> np.ndarray:
        for name, amount in self._changes(random):
            channel = changed(channel, name, amount, random)
        return channel


def _flat_axis(source: PatchSource) -> int | None:
    """Between thick slices there is nothing to interpolate, so a warp stays in their plane."""
    if source.slice_axis is None and max(source.spacing) >= THICK_SLICE_RATIO * min(source.spacing):
        return int(np.argmax(source.spacing))
    return source.slice_axis


def changed(channel: np.ndarray, name: str, amount: float, random: np.random.Generator) -> np.ndarray:
    """What `on_device` does with torch. Stored runs depend on these very bits."""
    match name:
        case "noise":
            return channel + amount * random.standard_normal(channel.shape, dtype=np.float32)
        case "blur":
            return gaussian_filter(channel, amount)
        case "gain":
            return channel * amount
        case "contrast":
            mean = channel.mean()
            return np.clip(mean + (channel - mean) * amount, channel.min(), channel.max())
        case "resolution":
            coarse = np.ceil(np.multiply(channel.shape, amount)).astype(int).tolist()
            return resize(resize(channel, coarse), channel.shape)
        case "inverted gamma":
            return -_gamma(-channel, amount)
        case "gamma":
            return _gamma(channel, amount)
    raise ValueError(f"there is no change of intensity named {name!r}")


def _gamma(channel: np.ndarray, exponent: float) -> np.ndarray:
    """A gamma curve that keeps the channel's mean and spread."""
    low, span = channel.min(), np.ptp(channel)
    if span == 0:
        return channel
    curved = ((channel - low) / span) ** exponent
    return (curved - curved.mean()) * (channel.std() / curved.std()) + channel.mean()
