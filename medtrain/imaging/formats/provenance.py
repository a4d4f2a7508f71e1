"""The stamp in each result, which says which model made it from which scan, and shows whether it has been edited.

It lies in the file itself, so it survives a copy or a new name: in NIfTI's `descrip`, in the NRRD field `medtrain`, or
as a value of DICOM's SoftwareVersions. Its checksum covers a NIfTI's voxels and affine, and every byte of the others.
"""

import hashlib
import io
import math
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import nibabel as nib
import numpy as np

from medtrain import heartbeat
from medtrain.errors import UserError
from medtrain.files import read_json, write_json
from medtrain.imaging.formats.base import Codes
from medtrain.imaging.formats.nifti import Nifti, header_for, write_voxels
from medtrain.imaging.formats.registry import result_format
from medtrain.imaging.formats.streams import opened, unpacked
from medtrain.imaging.grid import Grid
from medtrain.imaging.labels import LabelSet

DIGITS = 12
"""Of a hash. The whole stamp must fit the 64 characters of a DICOM string."""
_STAMP = re.compile(rb"medtrain model=([0-9a-f]{12}) scan=([0-9a-f]{16}) check=([0-9a-f]{8})")
_HEAD_BYTES = 2**16
_CHUNK_BYTES = 2**22
_NIFTI_HEADERS = {348: nib.Nifti1Header, 540: nib.Nifti2Header}


@dataclass(frozen=True)
class Origin:
    """Two hashes, which name neither a patient nor a path."""

    model: str
    scan: str
    """The first `DIGITS` are of its voxels alone."""

    @classmethod
    def of(cls, model: str, voxels: np.ndarray, grid: Grid) -> "Origin":
        """For a scan's voxels as `read_image` gives them."""
        place = grid.affine.astype("<f4").tobytes() + (grid.stored.series or "").encode()
        return cls(model, hashlib.sha256(voxels.data).hexdigest()[:DIGITS] + hashlib.sha256(place).hexdigest()[:4])

    def stamp(self, checksum: int) -> str:
        return f"medtrain model={self.model} scan={self.scan} check={checksum:08x}"


@dataclass(frozen=True)
class Provenance:
    origin: Origin
    is_edited: bool


@dataclass(frozen=True)
class ModelRecord:
    """What a model's hash stands for. It lies in a hidden file beside the model's results."""

    runs: tuple[Path, ...]
    """Each fold of an ensemble. A bundle has none."""
    labels: LabelSet
    training_scans: tuple[str, ...] = ()
    """Hashes of their voxels, for when the results have been copied to where the runs are not."""

    def save(self, folder: Path, model: str) -> None:
        stored = {"runs": list(map(str, self.runs)), "labels": self.labels.to_json(), "scans": self.training_scans}
        write_json(_record_path(folder, model), stored)

    @classmethod
    def load(cls, folder: Path, model: str) -> "ModelRecord | None":
        with suppress(UserError, LookupError, TypeError, ValueError, AttributeError):
            stored = read_json(_record_path(folder, model))
            labels = LabelSet.from_json(stored["labels"])
            return cls(tuple(map(Path, stored["runs"])), labels, tuple(map(str, stored["scans"])))
        return None


def _record_path(folder: Path, model: str) -> Path:
    return folder / f".model-{model}.json"


def read_provenance(path: Path) -> Provenance | None:
    """`None` for anything that has no stamp or cannot be read."""
    if not path.is_file():
        return None
    with suppress(UserError, ValueError, KeyError, OverflowError), unpacked(path) as stream:
        head = stream.read(_HEAD_BYTES)
        if found := _STAMP.search(head):
            origin, stated = Origin(found[1].decode(), found[2].decode()), int(found[3], 16)
            kind = _NIFTI_HEADERS.get(int.from_bytes(head[:4], "little"))
            if kind:
                actual = _nifti_checksum(stream, kind(head[: kind.sizeof_hdr], check=False))
            else:
                actual = _file_checksum(path, found.span(3))
            return Provenance(origin, is_edited=actual != stated)
    return None


def is_unedited_result(path: Path) -> bool:
    found = read_provenance(path)
    return found is not None and not found.is_edited


def write_result(
    stream: IO[bytes],
    mask: np.ndarray,
    grid: Grid,
    labels: LabelSet,
    format_name: str,
    origin: Origin,
    codes: Codes = None,
) -> None:
    """Write a mask in RAS order so that it overlays the grid's source."""
    if format_name == "nifti":
        write_nifti(stream, mask, grid, origin)
        return
    plain, blank = io.BytesIO(), origin.stamp(0)
    result_format(format_name).write_mask(plain, mask, grid, labels, codes)
    if format_name == "nrrd":
        content = plain.getvalue().replace(b"\n", f"\nmedtrain:={blank}\n".encode(), 1)
    else:
        content = _with_software_version(plain, blank)
    stream.write(content.replace(blank.encode(), origin.stamp(zlib.crc32(content)).encode(), 1))


def write_nifti(stream: IO[bytes], voxels: np.ndarray, grid: Grid, origin: Origin) -> None:
    """For a mask (X×Y×Z) or probabilities (C×X×Y×Z) in RAS order."""
    Nifti.write(stream, voxels, grid, _nifti_stamp(voxels, grid, origin))


def stamped_image(voxels: np.ndarray, grid: Grid, origin: Origin) -> nib.Nifti1Image:
    """What nibabel would load from the file that `write_nifti` makes."""
    image = Nifti.image(voxels, grid)
    image.header["descrip"] = _nifti_stamp(voxels, grid, origin)
    return image


class _Checksum:
    """A stream that keeps nothing else of what is written to it."""

    def __init__(self, header: nib.Nifti1Header) -> None:
        self.value = zlib.crc32(header.get_best_affine().astype("<f4").tobytes())

    def write(self, content: bytes) -> None:
        self.value = zlib.crc32(content, self.value)


def _nifti_stamp(voxels: np.ndarray, grid: Grid, origin: Origin) -> str:
    header = header_for(voxels, grid)
    checksum = _Checksum(header)
    write_voxels(checksum, header, voxels, grid)
    return origin.stamp(checksum.value)


def _nifti_checksum(stream: io.BufferedIOBase, header: nib.Nifti1Header) -> int:
    checksum = _Checksum(header)
    left = math.prod(header.get_data_shape()) * header.get_data_dtype().itemsize
    # A result has no extensions, so there is no need to follow a large offset.
    stream.seek(min(max(header.get_data_offset(), header.single_vox_offset), _HEAD_BYTES))
    while left > 0 and (chunk := stream.read(min(left, _CHUNK_BYTES))):
        checksum.write(chunk)
        left -= len(chunk)
        heartbeat.beat()
    return checksum.value


def _file_checksum(path: Path, digits: tuple[int, int]) -> int:
    """With zeros in place of the checksum's own digits."""
    with opened(path) as stream:
        checksum = zlib.crc32(stream.read(digits[0]) + b"0" * (digits[1] - digits[0]))
        stream.seek(digits[1])
        while chunk := stream.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _with_software_version(written: io.BytesIO, version: str) -> bytes:
    from pydicom import dcmread

    from medtrain.imaging.formats.dicom.files import lenient

    written.seek(0)
    with lenient:
        dataset, stamped = dcmread(written), io.BytesIO()
        # First, and so near the start of the file, whatever else is listed.
        dataset.SoftwareVersions = [version, *np.atleast_1d(dataset.get("SoftwareVersions") or []).tolist()]
        dataset.save_as(cast(Any, stamped))
    return stamped.getvalue()
