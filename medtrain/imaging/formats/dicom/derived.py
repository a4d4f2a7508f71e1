"""What a SEG and an RTSTRUCT share: each belongs to a series of images, when it is read and when it is written."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import IO, Any, cast

import numpy as np
from pydicom import DataElement, Dataset, FileMetaDataset, config, dcmwrite, uid
from pydicom.multival import MultiValue
from pydicom.valuerep import validate_value

from medtrain import __version__
from medtrain.errors import UserError
from medtrain.findings import Code
from medtrain.imaging.formats.base import ALGORITHM, ReadOptions, ResultFormat, Segment, StructureFormat
from medtrain.imaging.formats.dicom.files import parsing, read_dataset
from medtrain.imaging.formats.dicom.headers import Header
from medtrain.imaging.formats.dicom.series import Slice
from medtrain.imaging.formats.dicom.skipped import fill_skipped
from medtrain.imaging.grid import Grid
from medtrain.imaging.structure_names import LONGEST_NAME
from medtrain.text import counted, some

# An archive files a result with its patient and study by these. The first must be present, if only empty.
_ALWAYS_COPIED = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID", "StudyDate", "StudyTime"),
    *("StudyID", "AccessionNumber", "ReferringPhysicianName", "FrameOfReferenceUID", "PositionReferenceIndicator"),
)
_COPIED_IF_PRESENT = ("IssuerOfPatientID", "StudyDescription", "PatientAge", "PatientSize", "PatientWeight")
_IDENTIFIERS = (
    *("PatientName", "PatientID", "IssuerOfPatientID", "PatientBirthDate"),
    *("AccessionNumber", "StudyInstanceUID", "FrameOfReferenceUID"),
)
"""Copied even if they break the standard. Any other such value is left out, so that the result does not."""


class DerivedObject(StructureFormat, ResultFormat):
    def __init__(self, header: Header, options: ReadOptions) -> None:
        super().__init__(header.path, options)
        self.header = header
        self.spaces = {header.frame_of_reference}
        """The frames of reference that its structures lie in."""
        self.generated: set[int] = set()
        """The segments that a machine has drawn."""

    def require_belonging(self, on: Grid) -> None:
        """A scan in another format has no UIDs, so there only the geometry can tell."""
        scan, header = on.stored, self.header
        if scan.series is None or scan.series in header.referenced_series:
            return
        if scan.space is None or scan.space not in self.spaces:
            self.note(
                Code.STRUCTURE_OF_OTHER_SCAN,
                f"was drawn on another scan than {on.source}: it names neither that series nor its frame of reference.",
                "Pair it with its own series. If an anonymiser has changed the UIDs, its coordinates still hold.",
            )
        elif header.referenced_series:
            self.note(Code.FILE_DOUBT, f"was drawn on another series in the frame of reference of {on.source}.")

    def interpolate(self, segment: Segment, planes: np.ndarray, heights: np.ndarray, pixel: Sequence[float]) -> None:
        """Fill in the slices that were skipped. A machine skips none."""
        if segment.index in self.generated:
            return
        count, doubtful = fill_skipped(planes, heights, pixel)
        if count:
            self.note(Code.SKIPPED_SLICES, f"skips {counted(count, 'slice')} of {segment.name}, now interpolated.")
        if doubtful:
            widths = some(high - low - 1 for low, high in doubtful)
            self.note(
                Code.FILE_DOUBT,
                f"breaks {segment.name} off for {widths} slices, which stay empty.",
                "If it is one body, interpolate its contours and export it again.",
            )

    @classmethod
    def require_writable(cls, grid: Grid) -> None:
        if grid.stored.series is None:
            raise UserError(
                f"{grid.source} is not DICOM, so there is no series for a DICOM result to refer to. "
                "Give the original series, or use --format nifti or nrrd."
            )


def source_slices(grid: Grid) -> list[Slice]:
    return cast(list[Slice], grid.stored.native)


def item(**fields: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in fields.items():
        setattr(dataset, keyword, value)
    return dataset


def instance_reference(header: Header) -> Dataset:
    return item(ReferencedSOPClassUID=header.sop_class, ReferencedSOPInstanceUID=header.sop_instance)


def slice_reference(piece: Slice) -> Dataset:
    reference = instance_reference(piece.header)
    if len(piece.header.planes) > 1:
        reference.ReferencedFrameNumber = piece.frame + 1
    return reference


def short_names(names: Iterable[str]) -> dict[str, str]:
    """For each label, a name of its own that DICOM can hold. Where they differ, the description has the label."""
    short: dict[str, str] = {}
    for number, name in enumerate(names, start=1):
        fitting = _fitting(name)
        short[name] = f"{_fitting(name, 56)}~{number}" if fitting in short.values() else fitting
    return short


def full_name(name: object, description: object) -> str:
    """The name of a structure in a file, or its description if the name was shortened from that."""
    text = _text("\\".join(map(str, name)) if isinstance(name, MultiValue) else name)
    whole = _text(description)
    is_shortened = text == _fitting(whole) or text.rpartition("~")[0] == _fitting(whole, 56)
    return whole if whole and is_shortened else text


def _text(value: object) -> str:
    """Some programs write UTF-8 and declare no character set, so that pydicom takes it for Latin-1."""
    text = str(value or "")
    with suppress(UnicodeError):
        text = text.encode("latin-1").decode()
    return text.strip()


def _fitting(name: str, most_bytes: int = LONGEST_NAME) -> str:
    """A backslash separates values. Many programs count a name's bytes and not its letters."""
    return " ".join(name.replace("\\", "/").split()).encode()[:most_bytes].decode(errors="ignore").strip()


def new_object(sop_class: str, modality: str, grid: Grid) -> Dataset:
    """A new series of one object, in the study and the frame of reference of the grid's source."""
    now = datetime.now()
    date, time = now.strftime("%Y%m%d"), now.strftime("%H%M%S")
    dataset = item(
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=sop_class,
        SOPInstanceUID=uid.generate_uid(prefix=None),
        InstanceCreationDate=date,
        InstanceCreationTime=time,
        InstanceNumber=1,
        Modality=modality,
        SeriesInstanceUID=uid.generate_uid(prefix=None),
        SeriesNumber=1000,
        SeriesDate=date,
        SeriesTime=time,
        SeriesDescription=f"Automatic segmentation by {ALGORITHM}",
        Manufacturer=ALGORITHM,
        ManufacturerModelName=ALGORITHM,
        DeviceSerialNumber="0",
        SoftwareVersions=__version__,
    )
    path = source_slices(grid)[0].header.path
    source = read_dataset(path, stop_before_pixels=True)
    with parsing(path):
        source.decode()
        for keyword in (*_ALWAYS_COPIED, *_COPIED_IF_PRESENT):
            if keyword in source and (keyword in _IDENTIFIERS or _is_valid(source[keyword])):
                dataset[keyword] = source[keyword]
            elif keyword in _ALWAYS_COPIED:
                setattr(dataset, keyword, None)
    # Some anonymisers remove these. The references to the slices still tie the result to them.
    for keyword in ("StudyInstanceUID", "FrameOfReferenceUID"):
        if not dataset.get(keyword):
            setattr(dataset, keyword, uid.generate_uid(prefix=None))
    return dataset


def _is_valid(element: DataElement) -> bool:
    try:
        validate_value(element.VR, "" if element.is_empty else str(element.value), config.RAISE)
    except ValueError:
        return False
    return True


def save(stream: IO[bytes], dataset: Dataset, syntax: uid.UID) -> None:
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    dcmwrite(cast(Any, stream), dataset, enforce_file_format=True)
