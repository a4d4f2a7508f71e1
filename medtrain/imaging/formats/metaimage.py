"""MetaImage (.mha, and .mhd with its voxels beside it), whose header SimpleITK reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from medtrain.findings import Code
from medtrain.imaging.formats.base import ReadOptions, VolumeFormat
from medtrain.imaging.formats.streams import inflating, opened, read_voxels
from medtrain.imaging.grid import LPS_TO_RAS, Geometry

_MOST_HEADER_BYTES = 1 << 20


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
        stated = _fields(path)[0].keys()
        if stated.isdisjoint(("TransformMatrix", "Rotation", "Orientation")):
            self.note(Code.NO_ORIENTATION, "has no TransformMatrix, so its axes are taken as LPS, as ITK takes them.")
        if stated.isdisjoint(("ElementSpacing", "ElementSize")):
            self.note(Code.NO_SPACING, "gives no voxel size, so 1 mm is assumed.")

    @staticmethod
    def files(path: Path) -> tuple[Path, ...]:
        name = _fields(path)[0].get("ElementDataFile", "LOCAL")
        return (path,) if name.upper() == "LOCAL" else (path, path.parent / name)

    def read_stored(self) -> np.ndarray:
        import SimpleITK

        fields, length = _fields(self.path)
        if _is_true(fields.get("CompressedData", "")):
            pixel = SimpleITK.GetArrayFromImage(SimpleITK.Image([1, 1], self._reader.GetPixelID()))
            return self._inflated(fields, length, pixel.dtype)
        with self._explained():
            voxels = SimpleITK.GetArrayFromImage(self._reader.Execute())
        # ITK's axes run from the slowest to the fastest, and a voxel's components come after them all.
        if self._reader.GetNumberOfComponents() > 1:
            voxels = np.moveaxis(voxels, -1, 0)
        return voxels.T.reshape((*self.geometry.shape, self.channels), order="A")

    def _inflated(self, fields: dict[str, str], header_length: int, dtype: np.dtype) -> np.ndarray:
        """ITK goes on past a damaged stream, and returns whatever is in its memory."""
        if dtype.kind not in "iuf" or "ElementDataFile" not in fields:
            raise self.fault("is damaged, or does not hold real numbers. Export it again.")
        is_big_endian = _is_true(fields.get("BinaryDataByteOrderMSB", fields.get("ElementByteOrderMSB", "")))
        file, skipped = self.files(self.path)[-1], fields.get("HeaderSize", "")
        components = self._reader.GetNumberOfComponents()
        shape = (components, *self.geometry.shape, self.channels // components)
        with opened(file) as stream:
            stream.seek(header_length if file == self.path else int(skipped) if skipped.isdecimal() else 0)
            voxels = read_voxels(file, inflating(stream), shape, dtype.newbyteorder(">" if is_big_endian else "<"), 0)
        return voxels[0] if components == 1 else np.moveaxis(voxels[..., 0], 0, -1)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            raise self.fault("is damaged or truncated, or is not a MetaImage. Copy or export it again.") from None


def _fields(path: Path) -> tuple[dict[str, str], int]:
    """The header, and its length in bytes."""
    fields: dict[str, str] = {}
    with opened(path) as stream:
        while "ElementDataFile" not in fields and (line := stream.readline(_MOST_HEADER_BYTES - stream.tell())):
            name, _, value = line.decode(errors="surrogateescape").partition("=")
            fields[name.strip()] = value.strip()
        return fields, stream.tell()


def _is_true(value: str) -> bool:
    return value.startswith(("T", "t", "1"))
