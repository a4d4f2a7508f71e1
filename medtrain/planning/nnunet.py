"""How a model from nnU-Net gets from a scan to the network and back, where that differs from medtrain's own way.

Scans stay in RAS order throughout. Where nnU-Net's result depends on the direction of an axis, as it does wherever
something is rounded, the work is done as seen from the axis's other end.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from medtrain.imaging.orientation import is_orientation, reversed_axes
from medtrain.imaging.resampling import Shape


@dataclass(frozen=True)
class NnUNetPipeline:
    """With one in its plan, a model is cropped to non-zero voxels, and its logits are what is averaged and resized."""

    axes: str
    """The sides that the network's axes grow towards. The plan's shapes and spacings follow from it."""
    file_axes: tuple[int, ...] | None = None
    """If nobody knows how the training files lay: the file's axis for each of the network's."""
    trained_on: str | None = None
    """The orientation that the training files showed. Every scan is then turned to `axes`, which follow from it."""
    cubic: bool = True
    """Whether scans are resized with cubic splines, and not linearly."""
    anisotropy: float | None = 3.0
    """An axis whose voxels are over this many times as long as the shortest gets nearest slices."""
    keeps_largest: tuple[tuple[int, ...], ...] = ()
    """The post-processing that nnU-Net chose: sets of label values, each of which keeps only its largest part."""

    def __post_init__(self) -> None:
        # JSON has only lists.
        follows_file = self.file_axes is not None and self.trained_on is None
        object.__setattr__(self, "file_axes", tuple(self.file_axes or ()) if follows_file else None)
        object.__setattr__(self, "keeps_largest", tuple(tuple(map(int, values)) for values in self.keeps_largest))

    @property
    def is_usable(self) -> bool:
        has_orientations = is_orientation(self.axes) and (self.trained_on is None or is_orientation(self.trained_on))
        return has_orientations and (self.file_axes is None or sorted(self.file_axes) == [0, 1, 2])

    def axes_for(self, orientation: str) -> str:
        """The network's axes for a scan that is stored in `orientation`."""
        return self.axes if self.file_axes is None else "".join(orientation[axis] for axis in self.file_axes)

    def nearest_axes(self, spacing: Sequence[float], wanted: Sequence[float]) -> tuple[int, ...]:
        """Per axis, 0 to interpolate, or the direction, 1 or -1, in which to count for the nearest slice."""
        directions = [0, 0, 0]
        for sizes in (list(spacing), list(wanted)):
            if self.anisotropy is not None and max(sizes) / min(sizes) > self.anisotropy:
                if sizes.count(max(sizes)) == 1:
                    axis = sizes.index(max(sizes))
                    directions[axis] = -1 if axis in reversed_axes(self.axes) else 1
                break
        return tuple(directions)


def nnunet_shape(shape: Sequence[int], spacing: Sequence[float], wanted: Sequence[float]) -> Shape:
    sizes = zip(shape, spacing, wanted, strict=True)
    return tuple(max(round(size / target * edge), 1) for edge, size, target in sizes)


def as_in_header(spacing: Sequence[float]) -> list[float]:
    """nnU-Net lets the noise of a NIfTI header's float32 decide a size that ends in one half, or a ratio of just 3."""
    return np.array(spacing, dtype=np.float32).tolist()


def inside_nonzero(voxels: np.ndarray) -> np.ndarray:
    """Where any channel of C×X×Y×Z `voxels` is not 0, with the holes in that region."""
    # One labelling is many times faster than `binary_fill_holes`, which grows the outside voxel by voxel.
    blank, _ = ndimage.label(np.pad(~voxels.any(axis=0), 1, constant_values=True))
    return blank[1:-1, 1:-1, 1:-1] != blank[0, 0, 0]
