"""The few fields of each DICOM file that say what it is, what it belongs to and where its slices lie."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.tag import Tag

from medtrain import heartbeat
from medtrain.errors import UserError
from medtrain.imaging.filenames import dicom_among, list_folder, walk_files
from medtrain.imaging.formats.streams import opened
from medtrain.imaging.grid import LPS_TO_RAS
from medtrain.text import some

# Real exports break the standard's rules on lengths and letters all the time, and each warning quotes the value.
pydicom.config.settings.reading_validation_mode = pydicom.config.IGNORE
warnings.filterwarnings("ignore", module="pydicom")

_KEYWORDS = (
    *("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID", "PatientID", "Modality"),
    *("SeriesDescription", "ImageType", "Rows", "Columns", "NumberOfFrames", "SamplesPerPixel", "BitsAllocated"),
    *("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "RescaleSlope", "RescaleIntercept"),
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"),
    *("ReferencedSeriesSequence", "ReferencedFrameOfReferenceSequence"),
)
_TAGS = [Tag(keyword) for keyword in _KEYWORDS]
_REMEMBERED_FILES = 1 << 17
_TRANSFER_SYNTAXES = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


@dataclass(frozen=True, slots=True)
class Plane:
    """One frame of a file. Coordinates are LPS."""

    position: tuple[float, ...]
    orientation: tuple[float, ...]
    """The direction along a row, and then that down a column."""
    spacing: tuple[float, ...]
    """Between rows, and then between columns."""
    slope: float
    intercept: float

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(self.orientation[:3], self.orientation[3:])
        return normal / np.linalg.norm(normal)

    def affine(self, step: np.ndarray) -> np.ndarray:
        """From (column, row, slice) to RAS, for a stack that starts here and goes on by `step`."""
        affine = np.eye(4)
        affine[:3, 0] = np.multiply(self.orientation[:3], self.spacing[1])
        affine[:3, 1] = np.multiply(self.orientation[3:], self.spacing[0])
        affine[:3, 2], affine[:3, 3] = step, self.position
        return LPS_TO_RAS @ affine


@dataclass(frozen=True, slots=True)
class Header:
    path: Path
    sop_class: str
    sop_instance: str
    series: str
    frame_of_reference: str | None
    patient: str
    modality: str
    description: str
    image_type: tuple[str, ...]
    size: tuple[int, int]
    """Columns and rows; zeros if the file is no image."""
    is_colour: bool
    planes: tuple[Plane, ...]
    """One per frame; none if the file does not place them."""
    referenced_series: tuple[str, ...]

    @property
    def has_structures(self) -> bool:
        return self.modality in ("SEG", "RTSTRUCT")

    @property
    def is_image(self) -> bool:
        return all(self.size) and self.modality not in ("SEG", "RTDOSE")


def read_header(path: Path) -> Header | None:
    """None for a DICOMDIR, which only lists other files."""
    try:
        status = path.stat()
    except OSError:
        return _read_header(path, ())
    return _read_header(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))


def headers_under(folder: Path) -> list[Header]:
    """Of the DICOM files in a folder and in those within it."""
    return [header for file in dicom_among(walk_files(folder)) if (header := read_header(file))]


def headers_beside(path: Path) -> list[Header]:
    files = [entry for entry in list_folder(path.parent) if not os.path.isdir(entry)]  # noqa: PTH112 (never raises)
    return [header for file in dicom_among(files) if (header := read_header(file))]


def structure_file(path: Path) -> Header | None:
    """The SEG or RTSTRUCT at a path, or the only one in a folder; None if there is none."""
    headers = headers_under(path) if path.is_dir() else [read_header(path)]
    found = [header for header in headers if header and header.has_structures]
    if len(found) > 1:
        names = some(header.path.relative_to(path) for header in found)
        raise UserError(f"{path} holds several SEG or RTSTRUCT files: {names}. Name the one to use.")
    return found[0] if found else None


def read_dataset(path: Path, **arguments: Any) -> Dataset:
    """`pydicom.dcmread`, also for the files of old planning systems, which have no preamble."""
    with opened(path) as stream, parsing(path):
        dataset = pydicom.dcmread(stream, force=True, **arguments)
        if "TransferSyntaxUID" not in dataset.file_meta:
            is_implicit, is_little_endian = dataset.original_encoding
            dataset.file_meta.TransferSyntaxUID = _TRANSFER_SYNTAXES[bool(is_implicit), bool(is_little_endian)]
    return dataset


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """pydicom parses a value when it is asked for, raises errors of many types, and quotes the value in them."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception:
        raise UserError(f"{path} is damaged or truncated, or is not DICOM. Copy or export it again.") from None


def frame_fields(dataset: Dataset, frame: Dataset, group: str) -> Dataset:
    """A functional group of one frame: its own, else the shared one, else the file's top level."""
    for holder in (frame, *dataset.get("SharedFunctionalGroupsSequence", ())):
        if holder.get(group):
            return holder[group][0]
    return dataset


@lru_cache(maxsize=_REMEMBERED_FILES)
def _read_header(path: Path, version: tuple[int, ...]) -> Header | None:
    """Finding, checking and reading a case each need its headers. `version` keeps a changed file out of the cache."""
    heartbeat.beat()
    dataset = read_dataset(path, stop_before_pixels=True, specific_tags=_TAGS)
    with parsing(path):
        if (
            "SeriesInstanceUID" not in dataset
            and dataset.file_meta.MediaStorageSOPClassUID == uid.MediaStorageDirectoryStorage
        ):
            return None
        sop_class = uid.UID(dataset.get("SOPClassUID", ""))
        # An image that ends early must not pass for a report or a screenshot, and be left out of its series.
        # A spectrum has rows and columns too, but no pixels.
        has_pixels = ("Rows" in dataset and sop_class != uid.MRSpectroscopyStorage) or "Image Storage" in sop_class.name
        if has_pixels and not dataset.get("BitsAllocated"):
            raise EOFError
        image_type = dataset.get("ImageType") or ()
        frames = dataset.get("ReferencedFrameOfReferenceSequence", ())
        spaces = [holder.FrameOfReferenceUID for holder in (*frames, dataset) if holder.get("FrameOfReferenceUID")]
        return Header(
            path,
            str(sop_class),
            str(dataset.get("SOPInstanceUID", "")),
            str(dataset.SeriesInstanceUID),
            str(spaces[0]) if spaces else None,
            str(dataset.get("PatientID") or "").strip(),
            str(dataset.get("Modality") or ""),
            str(dataset.get("SeriesDescription") or ""),
            (image_type,) if isinstance(image_type, str) else tuple(image_type),
            (int(dataset.Columns), int(dataset.Rows)) if has_pixels else (0, 0),
            dataset.get("SamplesPerPixel", 1) != 1,
            _planes(dataset) if has_pixels else (),
            _referenced_series(dataset, frames),
        )


def _planes(dataset: Dataset) -> tuple[Plane, ...]:
    frames = dataset.get("PerFrameFunctionalGroupsSequence")
    if int(dataset.get("NumberOfFrames") or 1) != (len(frames) if frames else 1):
        return ()
    planes = []
    for frame in frames or [None]:
        position, orientation, measures, rescale = (
            dataset if frame is None else frame_fields(dataset, frame, f"{group}Sequence")
            for group in ("PlanePosition", "PlaneOrientation", "PixelMeasures", "PixelValueTransformation")
        )
        place = position.get("ImagePositionPatient"), orientation.get("ImageOrientationPatient")
        spacing = measures.get("PixelSpacing")
        if not all((*place, spacing)):
            return ()
        slope, intercept = float(rescale.get("RescaleSlope") or 1), float(rescale.get("RescaleIntercept") or 0)
        plane = Plane(_numbers(place[0], 3), _numbers(place[1], 6), _numbers(spacing, 2), slope, intercept)
        if not (any(plane.orientation[:3]) and any(plane.orientation[3:]) and all(plane.spacing)):
            return ()
        planes.append(plane)
    return tuple(planes)


def _numbers(values: Any, count: int) -> tuple[float, ...]:
    numbers = tuple(map(float, values))
    if len(numbers) != count or not np.isfinite(sum(numbers)):
        raise ValueError
    return numbers


def _referenced_series(dataset: Dataset, frames: Sequence[Dataset]) -> tuple[str, ...]:
    studies = [study for frame in frames for study in frame.get("RTReferencedStudySequence", ())]
    series = [series for study in studies for series in study.get("RTReferencedSeriesSequence", ())]
    series += dataset.get("ReferencedSeriesSequence", ())
    return tuple(dict.fromkeys(str(entry.SeriesInstanceUID) for entry in series if entry.get("SeriesInstanceUID")))
