"""MetaImage (.mha, and .mhd with its voxels beside it), through SimpleITK."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from medtrain.imaging.formats.base import ReadOptions, VolumeFormat
from medtrain.imaging.formats.streams import opened
from medtrain.imaging.grid import LPS_TO_RAS, Geometry

_MOST_HEADER_BYTES = 1 << 16


class MetaImage(VolumeFormat):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        self.require_files(self.files(path))
        try:
            import SimpleITK
        except ImportError:
            raise self.fault("is a MetaImage. To read it, run: pip install 'medtrain[metaimage]'") from None
        self._reader = reader = SimpleITK.ImageFileReader()
        reader.SetImageIO("MetaImageIO")
        reader.SetFileName(str(path))
        with self._explained():
            reader.ReadImageInformation()
        axes, components = reader.GetDimension(), reader.GetNumberOfComponents()
        shape, self.channels = self.checked_shape([*reader.GetSize(), *([components] if components > 1 else [])])
        transform = np.eye(4)
        transform[:3, :3] = (np.reshape(reader.GetDirection(), (axes, axes)) * reader.GetSpacing())[:3, :3]
        transform[:3, 3] = reader.GetOrigin()[:3]
        self.geometry = Geometry(path, shape, self.checked_transform(LPS_TO_RAS @ transform))

    @staticmethod
    def files(path: Path) -> tuple[Path, ...]:
        with opened(path) as stream:
            found = re.search(rb"^\s*ElementDataFile\s*=(.*)$", stream.read(_MOST_HEADER_BYTES), re.MULTILINE)
        name = found[1].strip().decode(errors="surrogateescape") if found else "LOCAL"
        return (path,) if name.upper() == "LOCAL" else (path, path.parent / name)

    def read_stored(self) -> np.ndarray:
        import SimpleITK

        with self._explained():
            voxels = SimpleITK.GetArrayFromImage(self._reader.Execute())
        # ITK's axes run from the slowest to the fastest, and a voxel's components come after them all.
        if self._reader.GetNumberOfComponents() > 1:
            voxels = np.moveaxis(voxels, -1, 0)
        return voxels.T.reshape((*self.geometry.shape, self.channels), order="A")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            raise self.fault("is damaged or truncated, or is not a MetaImage. Copy or export it again.") from None
