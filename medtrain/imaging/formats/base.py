"""What every file format provides. Nothing outside a format's own module sees its header."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medtrain.config.schema import DataConfig
from medtrain.errors import UserError
from medtrain.imaging.grid import Geometry
from medtrain.text import by


@dataclass(frozen=True)
class ReadOptions:
    affine: str | None = None
    """The transform, "qform" or "sform", to trust in a file whose two disagree."""
    max_voxels: int = DataConfig.max_voxels

    @classmethod
    def of(cls, config: DataConfig) -> "ReadOptions":
        return cls(config.affine, config.max_voxels)


class OpenFile:
    """A file whose header has been read and checked. Opening it reads no voxel."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self.options = path, options
        self.notes: list[str] = []
        """What was repaired or assumed, each a sentence that names the file."""

    def fault(self, text: str) -> UserError:
        return UserError(f"{self.path} {text}")

    def require_within_limit(self, shape: Sequence[int]) -> None:
        if math.prod(shape) > self.options.max_voxels:
            raise self.fault(
                f"claims {by(tuple(shape))} voxels, more than the limit of {self.options.max_voxels:,}. "
                "If the header is right, raise data.max_voxels, or --max-voxels in predict and evaluate."
            )


class VolumeFormat(OpenFile, ABC):
    """A 3D volume of real numbers, in one or more channels. A subclass sets the attributes when it opens a file."""

    geometry: Geometry
    channels = 1
    slope = 1.0
    intercept = 0.0

    @abstractmethod
    def read_stored(self) -> np.ndarray:
        """The voxels before slope and intercept, X×Y×Z×C in the file's own axis order."""

    @property
    def is_scaled(self) -> bool:
        return (self.slope, self.intercept) != (1.0, 0.0)

    def checked_shape(self, shape: Sequence[int]) -> tuple[tuple[int, int, int], int]:
        """The three axes of space, which come first in `shape`, and the number of channels."""
        shape, axes = tuple(shape), len(shape)
        if min(shape, default=0) < 1:
            raise self.fault(f"has a damaged header: {axes} axes of sizes {by(shape)}. Export it again.")
        if axes < 3:
            raise self.fault(f"is a {axes}D image of {by(shape)}, not a 3D volume. Stack the slices into one file.")
        self.require_within_limit(shape)
        if sum(size > 1 for size in shape[3:]) > 1:
            raise self.fault(f"is a {axes}D array of {by(shape)}. Save it as a 3D volume with one axis of channels.")
        return (shape[0], shape[1], shape[2]), math.prod(shape[3:])

    def checked_transform(self, matrix: np.ndarray) -> np.ndarray:
        if not spans_space(matrix):
            raise self.fault("has a damaged affine that gives its voxels no size or place. Export it again.")
        return matrix


def spans_space(matrix: np.ndarray) -> bool:
    if not np.isfinite(matrix).all():
        return False
    axes = matrix[:3, :3]
    return bool(abs(np.linalg.det(axes)) > 1e-3 * np.linalg.norm(axes, axis=0).prod())
