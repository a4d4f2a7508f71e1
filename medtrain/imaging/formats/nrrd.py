"""NRRD (.nrrd, and .nhdr with its voxels beside it), through pynrrd."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

import nrrd
import numpy as np

from medtrain.errors import UserError
from medtrain.findings import Code
from medtrain.imaging.formats.base import ReadOptions, VolumeFormat
from medtrain.imaging.formats.streams import opened
from medtrain.imaging.grid import Geometry

_SIGNS_TO_RAS = {
    **dict.fromkeys(("right-anterior-superior", "ras", "rast"), (1, 1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las", "last"), (-1, 1, 1)),
    **dict.fromkeys(("left-posterior-superior", "lps", "lpst"), (-1, -1, 1)),
}
_MILLIMETRES = {"mm": 1.0, "": 1.0, "cm": 10.0, "m": 1000.0, "um": 1e-3, "µm": 1e-3, "micron": 1e-3, "microns": 1e-3}
_SPATIAL_KINDS = ("domain", "space", "???", "none")


class Nrrd(VolumeFormat):
    def __init__(self, path: Path, options: ReadOptions, default_space: str | None = None) -> None:
        """`default_space` is for files whose writer is known to leave out the `space` field."""
        super().__init__(path, options)
        self.fields = read_fields(path)
        self.require_files(self.files(path))
        with _explained(path):
            sizes = self.fields["sizes"].tolist()
            directions = self._directions(len(sizes))
            spatial = [axis for axis, direction in enumerate(directions) if direction.any()][:3]
            self._axes = spatial + [axis for axis in range(len(sizes)) if axis not in spatial]
            shape, self.channels = self.checked_shape([sizes[axis] for axis in self._axes])
            transform = np.eye(4)
            transform[:3, : len(spatial)] = directions[spatial].T if len(spatial) == 3 else 0
            transform[:3, 3] = self.fields.get("space origin", np.zeros(3))[:3]
        if any("color" in kind for kind in self.fields.get("kinds", [])):
            raise self.fault("holds RGB colours. Save it as a grey volume, or as one channel per colour.")
        to_ras = np.diag([*self._signs(default_space), 1])
        self.geometry = Geometry(path, shape, self.checked_transform(to_ras @ transform), self._unit())

    @staticmethod
    def files(path: Path) -> tuple[Path, ...]:
        fields = read_fields(path)
        name = fields.get("data file", fields.get("datafile"))
        return (path,) if name is None else (path, path.parent / name)

    def read_stored(self) -> np.ndarray:
        with opened(self.path) as stream, _explained(self.path):
            voxels = nrrd.read_data(_parsed(stream), stream, str(self.path))
        return voxels.transpose(self._axes).reshape((*self.geometry.shape, self.channels), order="A")

    def _directions(self, axes: int) -> np.ndarray:
        """A row per axis: its step in space, or zeros for an axis of channels."""
        if "space directions" in self.fields:
            return np.nan_to_num(self.fields["space directions"]).reshape(axes, -1)[:, :3]
        kinds = self.fields.get("kinds", ["domain"] * axes)
        spatial = [axis for axis in range(axes) if kinds[axis] in _SPATIAL_KINDS][:3]
        if "spacings" not in self.fields:
            self.note(Code.NO_SPACING, "gives no voxel size, so 1 mm is assumed.")
        directions = np.zeros((axes, 3))
        directions[spatial, range(len(spatial))] = self.fields.get("spacings", np.ones(axes))[spatial]
        return np.nan_to_num(directions)

    def _signs(self, default_space: str | None) -> tuple[int, int, int]:
        space = self.fields.get("space", default_space or "").lower().removesuffix("-time")
        if space not in _SIGNS_TO_RAS:
            self.note(Code.NO_ORIENTATION, "names no anatomical space, so it is taken as LPS, as ITK takes it.")
        return _SIGNS_TO_RAS.get(space, _SIGNS_TO_RAS["lps"])

    def _unit(self) -> float:
        units = set(self.fields.get("space units", ["mm"])[:3])
        if len(units) != 1 or not units <= _MILLIMETRES.keys():
            raise self.fault(f"has the units {', '.join(sorted(units))}, which cannot be read. Save it in mm.")
        return _MILLIMETRES[units.pop()]


def read_fields(path: Path) -> dict[str, Any]:
    with opened(path) as stream, _explained(path):
        return _parsed(stream)


def _parsed(stream: IO[bytes]) -> dict[str, Any]:
    """The header, with the stream left at the voxels."""
    # Given bytes, pynrrd would drop every letter outside ASCII from the names of segments.
    lines = (line.decode(errors="replace") for line in takewhile(bytes.strip, stream))
    return dict(nrrd.read_header(lines))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (nrrd.NRRDError, zlib.error, OSError, ValueError, LookupError, StopIteration) as error:
        raise UserError(
            f"{path} is damaged or truncated, or is not a NRRD file ({str(error)[:100]}). Copy or export it again."
        ) from None
