"""One NIfTI file as it is stored. Its content decides how it is read, and its header is checked before its voxels.

`nibabel.load` goes by the extension, prefers the sform unasked and skips the gzip checksum, so only nibabel's header
classes are used.
"""

import gzip
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path

import nibabel as nib
import numpy as np

from medtrain.config.schema import DataConfig
from medtrain.errors import UserError
from medtrain.imaging.filenames import volume_files
from medtrain.text import by

_HEADER_CLASSES = {348: nib.Nifti1Header, 540: nib.Nifti2Header}
_CIFTI_INTENTS = range(3000, 3100)
_CHUNK_BYTES = 1 << 22


@dataclass(frozen=True)
class ReadOptions:
    affine: str | None = None
    """The transform, "qform" or "sform", to trust in a file whose two disagree."""
    max_voxels: int = DataConfig.max_voxels

    @classmethod
    def of(cls, config: DataConfig) -> "ReadOptions":
        return cls(config.affine, config.max_voxels)


class NiftiFile:
    """A file whose header describes a 3D volume of real numbers, in one or more channels."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        self.notes: list[str] = []
        self._files = volume_files(path)
        self.header = _read_header(self._files[0])
        self._dtype = self._checked_dtype()
        self.shape = self._checked_shape(options.max_voxels)
        self.channels = self.shape[3]
        self.transform = self._chosen_transform(options.affine)
        slope, intercept = float(self.header["scl_slope"]), float(self.header["scl_inter"])
        is_scaled = math.isfinite(slope) and slope != 0
        self.slope = slope if is_scaled else 1.0
        self.intercept = intercept if is_scaled and math.isfinite(intercept) else 0.0

    @property
    def is_scaled(self) -> bool:
        return (self.slope, self.intercept) != (1.0, 0.0)

    def read_stored(self) -> np.ndarray:
        """The unscaled voxels, X×Y×Z×C in the file's own axis order."""
        offset = float(self.header["vox_offset"])
        if not 0 <= offset < 2**40:
            raise self._fault(f"has a damaged header: its voxels would start at byte {offset:g}. Export it again.")
        # Some writers leave the offset of a single file at 0, which stands for the end of the header.
        start = max(int(offset), self.header.single_vox_offset if len(self._files) == 1 else 0)
        size = math.prod(self.shape) * self._dtype.itemsize
        # Grown as bytes arrive, so a short file with a large header costs no memory.
        content = bytearray()
        with _opened(self._files[-1]) as stream:
            stream.seek(start)
            while len(content) < size:
                chunk = stream.read(min(_CHUNK_BYTES, size - len(content)))
                if not chunk:
                    raise EOFError
                content += chunk
            stream.read(1)  # gzip verifies its checksum only on reaching the end.
        return np.frombuffer(content, self._dtype).reshape(self.shape, order="F")

    def _fault(self, text: str) -> UserError:
        return UserError(f"{self.path} {text}")

    def _checked_dtype(self) -> np.dtype:
        try:
            dtype = self.header.get_data_dtype()
        except KeyError:
            dtype = np.dtype("V")
        if dtype.kind == "c":
            raise self._fault("holds complex numbers. Save their magnitude as a real volume.")
        if dtype.names:
            raise self._fault("holds RGB colours. Save it as a grey volume, or as one channel per colour.")
        if dtype.kind not in "iuf":
            raise self._fault(
                f"has data type {int(self.header['datatype'])}, which cannot be read. Save it as float32."
            )
        return dtype

    def _checked_shape(self, max_voxels: int) -> tuple[int, int, int, int]:
        if int(self.header["intent_code"]) in _CIFTI_INTENTS:
            raise self._fault("is a CIFTI matrix, not a 3D volume. Give the scan itself.")
        axes, *sizes = (int(size) for size in self.header["dim"])
        shape = tuple(sizes[:axes])
        if not 1 <= axes <= 7 or min(shape) < 1:
            raise self._fault(f"has a damaged header: {axes} axes of sizes {by(shape)}. Export it again.")
        if axes < 3:
            raise self._fault(f"is a {axes}D image of {by(shape)}, not a 3D volume. Stack the slices into one file.")
        if math.prod(shape) > max_voxels:
            raise self._fault(
                f"claims {by(shape)} voxels, more than the limit of {max_voxels:,}. "
                "If the header is right, raise data.max_voxels, or --max-voxels in predict and evaluate."
            )
        if sum(size > 1 for size in shape[3:]) > 1:
            raise self._fault(f"is a {axes}D array of {by(shape)}. Save it as a 3D volume with one axis of channels.")
        return shape[0], shape[1], shape[2], math.prod(shape[3:])

    def _chosen_transform(self, choice: str | None) -> np.ndarray:
        declared = [name for name in ("sform", "qform") if self.header[f"{name}_code"] > 0]
        usable = {name: matrix for name in declared if (matrix := _usable_transform(self.header, name)) is not None}
        if len(usable) == 2 and not _agree(usable["qform"], usable["sform"]):
            if choice is None:
                raise self._fault(
                    f"has a qform and an sform that disagree (qform: {_placement(usable['qform'])}; sform: "
                    f"{_placement(usable['sform'])}). Choose with data.affine=qform or data.affine=sform, "
                    "or with --affine in predict and evaluate."
                )
            return usable[choice]
        if usable:
            name = next(iter(usable))
            if len(usable) < len(declared):
                self.notes.append(f"{self.path} has a damaged transform, so its other one, the {name}, is used.")
            return usable[name]
        if declared or not _spans_space(self.header.get_base_affine()):
            raise self._fault("has a damaged affine that gives its voxels no size or place. Export it again.")
        self.notes.append(f"{self.path} has neither qform nor sform, so its axes are taken as LAS.")
        return self.header.get_base_affine()


@contextmanager
def _opened(path: Path) -> Iterator[BufferedIOBase]:
    try:
        with path.open("rb") as stream:
            if stream.peek(2)[:2] == b"\x1f\x8b":
                with gzip.GzipFile(fileobj=stream) as unpacked:
                    yield unpacked
            else:
                yield stream
    except EOFError:
        raise UserError(f"{path} is truncated: it ends early. Copy or download it again.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from None
    except FileNotFoundError:
        cause = "is a link to a file that does not exist" if path.is_symlink() else "does not exist"
        raise UserError(f"{path} {cause}. Check the path.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None


def _read_header(path: Path) -> nib.Nifti1Header:
    with _opened(path) as stream:
        start = stream.read(max(_HEADER_CLASSES))
        if not start:
            raise UserError(f"{path} is empty. Copy or download it again.")
        if start.startswith(b"version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer, not the volume. Run `git lfs pull`.")
        sizes = {int.from_bytes(start[:4], "little"): "<", int.from_bytes(start[:4], "big"): ">"}
        size = next((size for size in sizes if size in _HEADER_CLASSES), None)
        if size is None:
            raise UserError(f"{path} is not a NIfTI file. Convert it to NIfTI, or copy it again if it was one.")
        if len(start) < size:
            raise EOFError
    header = _HEADER_CLASSES[size](start[:size], sizes[size], check=False)
    if header["magic"].item() not in (header.single_magic, header.pair_magic):
        raise UserError(f"{path} is Analyze 7.5 or damaged, and does not tell left from right. Convert it to NIfTI.")
    # The standard reads any qfac but -1 as 1, and some writers put a sign on the voxel sizes.
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    header["pixdim"][1:4] = np.abs(header["pixdim"][1:4])
    return header


def _usable_transform(header: nib.Nifti1Header, name: str) -> np.ndarray | None:
    with suppress(ValueError), np.errstate(all="ignore"):  # A quaternion longer than 1 is no rotation.
        matrix = header.get_sform() if name == "sform" else header.get_qform()
        if _spans_space(matrix):
            return matrix
    return None


def _spans_space(matrix: np.ndarray) -> bool:
    if not np.isfinite(matrix).all():
        return False
    axes = matrix[:3, :3]
    return bool(abs(np.linalg.det(axes)) > 1e-3 * np.linalg.norm(axes, axis=0).prod())


def _agree(qform: np.ndarray, sform: np.ndarray) -> bool:
    spacing = np.linalg.norm(sform[:3, :3], axis=0)
    directions = sform[:3, :3] / spacing
    # A qform cannot express shear, so it may differ by as much as the sform has.
    shear = np.abs(directions.T @ directions - np.eye(3)).max()
    same_axes = np.abs(qform[:3, :3] / spacing - directions).max() < 0.01 + 1.5 * shear
    return bool(same_axes and np.linalg.norm(qform[:3, 3] - sform[:3, 3]) < spacing.min() / 2)


def _placement(matrix: np.ndarray) -> str:
    origin = ", ".join(f"{position:.4g}" for position in matrix[:3, 3])
    spacing = by(tuple(np.linalg.norm(matrix[:3, :3], axis=0)))
    return f"{''.join(nib.aff2axcodes(matrix))}, voxels of {spacing}, origin at {origin}"
