"""NRRD (.nrrd, and .nhdr with its voxels beside it), whose header pynrrd reads."""

import bz2
import io
import math
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

import nrrd
import numpy as np
from nrrd.reader import _determine_datatype

from medtrain.errors import UserError
from medtrain.findings import Code
from medtrain.imaging.formats.base import ReadOptions, VolumeFormat
from medtrain.imaging.formats.streams import MOST_SKIPPED, inflating, opened, overlong, read_bytes, read_voxels
from medtrain.imaging.grid import Geometry

_SIGNS_TO_RAS = {
    **dict.fromkeys(("right-anterior-superior", "ras", "rast"), (1, 1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las", "last"), (-1, 1, 1)),
    **dict.fromkeys(("left-posterior-superior", "lps", "lpst"), (-1, -1, 1)),
}
_MILLIMETRES = {"mm": 1.0, "": 1.0, "cm": 10.0, "m": 1000.0, "um": 1e-3, "µm": 1e-3, "micron": 1e-3, "microns": 1e-3}
_SPATIAL_KINDS = ("domain", "space", "???", "none")
_UNPACKERS: dict[str, Any] = {"gzip": inflating, "gz": inflating, "bzip2": bz2.BZ2File, "bz2": bz2.BZ2File}
_LONGEST_LINE = 1 << 22


@dataclass(frozen=True)
class Unit:
    """The `native` part of a NRRD's geometry. ITK ignores it, so a result overlays only in the same unit."""

    name: str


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
            transform[:3, 3] = self._origin(spatial, directions)
        if any("color" in kind for kind in self.fields.get("kinds", [])):
            raise self.fault("holds RGB colours. Save it as a grey volume, or as one channel per colour.")
        to_ras = np.diag([*self._signs(default_space), 1])
        transform, unit = self.checked_transform(to_ras @ transform), self._unit()
        self.geometry = Geometry(path, shape, transform, _MILLIMETRES[unit], native=Unit(unit))

    @staticmethod
    def files(path: Path) -> tuple[Path, ...]:
        fields = read_fields(path)
        name = fields.get("data file", fields.get("datafile"))
        return (path,) if name is None else (path, path.parent / name)

    def read_stored(self) -> np.ndarray:
        file = self.files(self.path)[-1]
        with opened(file) as stream, _explained(file):
            if file == self.path:
                _parsed(stream)
            for _ in range(self.fields.get("line skip", self.fields.get("lineskip", 0))):
                if not stream.readline(_LONGEST_LINE):
                    raise EOFError
            voxels = self._decoded(file, stream)
        return voxels.transpose(self._axes).reshape((*self.geometry.shape, self.channels), order="A")

    def _decoded(self, file: Path, stream: IO[bytes]) -> np.ndarray:
        """pynrrd's reader inflates a whole stream, however little the header describes."""
        sizes, dtype = self.fields["sizes"].tolist(), _determine_datatype(self.fields)
        size, encoding = math.prod(sizes) * dtype.itemsize, self.fields["encoding"].lower()
        skip = self.fields.get("byte skip", self.fields.get("byteskip", 0))
        is_packed = encoding in _UNPACKERS
        if skip < -1 or (is_packed and skip > MOST_SKIPPED):
            raise ValueError(f"a byte skip of {skip}")
        if is_packed:
            stream = _UNPACKERS[encoding](stream)
            if skip == -1:  # The voxels are the last bytes.
                content = read_bytes(stream, size + MOST_SKIPPED)
                if stream.read(1):
                    raise overlong(file)
                stream = io.BytesIO(content[-size:])
            stream.read(max(skip, 0))
        else:
            stream.seek(*((-size, os.SEEK_END) if skip == -1 else (skip, os.SEEK_CUR)))
        if encoding in ("ascii", "text", "txt"):
            return np.fromfile(stream, dtype, sep=" ").reshape(sizes, order="F")
        if not is_packed and encoding != "raw":
            raise self.fault(f"has the encoding {encoding[:20]}, which cannot be read. Save it as raw or gzip.")
        return read_voxels(file, stream, sizes, dtype, most_after=0)

    def _origin(self, spatial: list[int], directions: np.ndarray) -> np.ndarray:
        if "space directions" in self.fields or "axis mins" not in self.fields or len(spatial) < 3:
            return self.fields.get("space origin", np.zeros(3))[:3]
        # An axis starts at the edge of its first voxel, unless its samples are nodes.
        centring = self.fields.get("centers", self.fields.get("centerings", ""))
        is_node = [word == "node" for word in (centring.split() if isinstance(centring, str) else centring)]
        halves = [0.0 if any(is_node[axis : axis + 1]) else 0.5 for axis in spatial]
        return np.nan_to_num(self.fields["axis mins"][spatial] + halves @ directions[spatial])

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

    def _unit(self) -> str:
        units = set(self.fields.get("space units", ["mm"])[:3])
        if len(units) != 1 or not units <= _MILLIMETRES.keys():
            raise self.fault(f"has the units {', '.join(sorted(units))}, which cannot be read. Save it in mm.")
        return units.pop() or "mm"


def read_fields(path: Path) -> dict[str, Any]:
    with opened(path) as stream, _explained(path):
        return _parsed(stream)


def _parsed(stream: IO[bytes]) -> dict[str, Any]:
    """The header, with the stream left at the voxels."""
    # Given bytes, pynrrd would drop every letter outside ASCII from the names of segments.
    lines = (
        line.decode(errors="replace")
        for line in takewhile(bytes.strip, iter(lambda: stream.readline(_LONGEST_LINE), b""))
    )
    fields = dict(nrrd.read_header(lines))
    if "axismins" in fields:
        fields["axis mins"] = fields["axismins"]
    return fields


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (nrrd.NRRDError, zlib.error, OSError, ValueError, OverflowError, LookupError, StopIteration) as error:
        raise UserError(
            f"{path} is damaged or truncated, or is not a NRRD file ({str(error)[:100]}). Copy or export it again."
        ) from None
