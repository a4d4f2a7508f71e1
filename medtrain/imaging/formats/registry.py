"""Which format reads a path, and which writes a result. A new format is added here, and its extensions in `filenames`.

A format's library is imported only when a file of that format is met.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from medtrain.errors import UserError
from medtrain.imaging.archives import archive_of, is_archive
from medtrain.imaging.filenames import is_dicom, pair_files, volume_kind
from medtrain.imaging.formats.base import Codes, ReadOptions, ResultFormat, StructureFormat, VolumeFormat
from medtrain.imaging.formats.metaimage import MetaImage
from medtrain.imaging.formats.mgh import Mgh
from medtrain.imaging.formats.nifti import Nifti

RESULT_EXTENSIONS = {"nifti": ".nii.gz", "nrrd": ".nrrd", "seg": ".dcm", "rtstruct": ".dcm"}
_PACKED = re.compile(r"\.(zip|7z|rar|tgz|tar(\.\w+)?)$", re.IGNORECASE)


def open_volume(path: Path, options: ReadOptions) -> VolumeFormat:
    return _volume_format(path)(path, options)


def volume_files(path: Path) -> tuple[Path, ...]:
    """The files that make up a scan or a mask: itself, a header and its voxels, or the slices of a series."""
    if archive := path if is_archive(path) else archive_of(path):
        return (archive,)
    return _volume_format(path).files(path) if path.exists() else pair_files(path)


def open_structures(path: Path, options: ReadOptions) -> StructureFormat | None:
    """The file as a set of named structures, or None if it is a plain volume."""
    if volume_kind(path) in ("nrrd", "nhdr"):
        from medtrain.imaging.formats.slicer import SlicerSegmentation

        return SlicerSegmentation.open(path, options)
    if is_dicom(path):
        from medtrain.imaging.formats.dicom.headers import structure_file
        from medtrain.imaging.formats.dicom.rtstruct import RtStruct
        from medtrain.imaging.formats.dicom.seg import Seg

        if header := structure_file(path):
            return RtStruct(header, options) if header.modality == "RTSTRUCT" else Seg(header, options)
    return None


def result_format(name: str) -> type[ResultFormat]:
    """`name` is a key of `RESULT_EXTENSIONS`."""
    if name == "nifti":
        return Nifti
    if name == "nrrd":
        from medtrain.imaging.formats.slicer import SlicerSegmentation

        return SlicerSegmentation
    from medtrain.imaging.formats.dicom.rtstruct import RtStruct
    from medtrain.imaging.formats.dicom.seg import Seg

    return Seg if name == "seg" else RtStruct


def require_codes(name: str, labels: Iterable[str], codes: Codes) -> None:
    """Refuse a mistake in `data.codes` before the time for a prediction is spent."""
    if codes and RESULT_EXTENSIONS[name] == ".dcm":
        from medtrain.imaging.formats.dicom.codes import meanings

        meanings(labels, codes)


def holds_result(path: Path, name: str) -> bool:
    """Whether a result in this format lies at the path. A SEG and an RTSTRUCT have the same extension."""
    if RESULT_EXTENSIONS[name] != ".dcm":
        return path.is_file()
    from medtrain.imaging.formats.dicom.headers import read_header

    with suppress(UserError):
        header = read_header(path)
        return header is not None and header.modality == name.upper()
    return False


def _volume_format(path: Path) -> type[VolumeFormat]:
    if is_dicom(path):
        from medtrain.imaging.formats.dicom.series import DicomSeries

        return DicomSeries
    if _PACKED.search(path.name) and path.is_file():
        raise UserError(f"{path} is an archive, and only a zip file of DICOM images is read as it is. Unpack it.")
    kind = volume_kind(path)
    if kind in ("nrrd", "nhdr"):
        from medtrain.imaging.formats.nrrd import Nrrd

        return Nrrd
    if kind in ("mha", "mhd"):
        return MetaImage
    return Mgh if kind in ("mgz", "mgh") else Nifti
