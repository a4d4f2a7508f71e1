"""A result as a binary DICOM Segmentation, which highdicom puts together."""

from collections.abc import Mapping
from typing import IO

import highdicom
import numpy as np
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes
from pydicom.valuerep import format_number_as_ds

from medtrain import __version__, heartbeat
from medtrain.imaging.formats.base import ALGORITHM, colour
from medtrain.imaging.formats.dicom.codes import Meaning
from medtrain.imaging.formats.dicom.derived import (
    instance_reference,
    item,
    new_object,
    save,
    short_names,
    slice_reference,
    source_slices,
)
from medtrain.imaging.formats.dicom.files import read_dataset
from medtrain.imaging.formats.dicom.gaps import on_acquired_slices
from medtrain.imaging.formats.dicom.series import Slice
from medtrain.imaging.grid import LPS_TO_RAS, Grid
from medtrain.imaging.labels import LabelSet


def write_seg(stream: IO[bytes], mask: np.ndarray, grid: Grid, labels: LabelSet, known: Mapping[str, Meaning]) -> None:
    """With a frame for each structure and slice where it occurs. The standard asks for at least one."""
    slices, planes = source_slices(grid), on_acquired_slices(mask, grid).T
    levels = np.flatnonzero(planes.any(axis=(1, 2))).tolist() or [0]
    identity = new_object(uid.SegmentationStorage, "SEG", grid)
    gap = abs(float((LPS_TO_RAS @ grid.stored_affine)[:3, 2] @ slices[0].plane.normal))
    seg = highdicom.seg.Segmentation(
        source_images=[_stand_in(slices, level, identity, gap) for level in levels],
        pixel_array=_segment_numbers(planes, levels, labels),
        segmentation_type="BINARY",
        segment_descriptions=[
            _segment(number, name, short, known[name])
            for number, (name, short) in enumerate(short_names(labels.structures).items(), start=1)
        ],
        series_instance_uid=identity.SeriesInstanceUID,
        series_number=identity.SeriesNumber,
        sop_instance_uid=identity.SOPInstanceUID,
        instance_number=identity.InstanceNumber,
        manufacturer=ALGORITHM,
        manufacturer_model_name=ALGORITHM,
        software_versions=__version__,
        device_serial_number=identity.DeviceSerialNumber,
        content_label="AUTOMATIC",
        content_description=identity.SeriesDescription,
    )
    heartbeat.beat()
    seg.update(identity)
    _refer_to_sources(seg, slices)
    _count_segments_from_one(seg)
    measures = seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    if grid.stored.slice_levels is None:
        measures.SpacingBetweenSlices = measures.SliceThickness
    else:
        measures.pop("SpacingBetweenSlices", None)
    save(stream, seg, uid.ExplicitVRLittleEndian)


def _stand_in(slices: list[Slice], level: int, identity: Dataset, gap: float) -> Dataset:
    """A slice as a plain image that holds only its place, and has its level for a UID.

    highdicom refuses real files with a missing or invalid field, frames that share a file with others of another kind,
    and SPECT. It would also copy more of the patient's fields than an archive needs.
    """
    first = slices[0]
    blank = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID")
    return item(
        **dict.fromkeys((*blank, "StudyDate", "StudyTime")),
        SOPClassUID=uid.CTImageStorage,
        SOPInstanceUID=str(level),
        Modality="CT",
        StudyInstanceUID=identity.StudyInstanceUID,
        SeriesInstanceUID=first.header.series,
        FrameOfReferenceUID=identity.FrameOfReferenceUID,
        Columns=first.header.size[0],
        Rows=first.header.size[1],
        ImagePositionPatient=list(map(format_number_as_ds, slices[level].plane.position)),
        ImageOrientationPatient=list(map(format_number_as_ds, first.plane.orientation)),
        PixelSpacing=list(map(format_number_as_ds, first.plane.spacing)),
        SliceThickness=format_number_as_ds(gap),
    )


def _segment_numbers(planes: np.ndarray, levels: list[int], labels: LabelSet) -> np.ndarray:
    """Slices × rows × columns; as regions overlap, with a last axis that has a channel for each."""
    regions = list(labels.structures.values())
    if labels.has_regions:
        pixels = np.empty((len(levels), *planes.shape[1:], len(regions)), np.uint8)
    else:
        pixels = np.empty((len(levels), *planes.shape[1:]), np.min_scalar_type(len(regions)))
    membership = labels.membership().T
    table = membership if labels.has_regions else membership @ np.arange(1, len(regions) + 1)
    for target, level in zip(pixels, levels, strict=True):
        target[...] = table[labels.to_indices(planes[level][None])[0]]
        heartbeat.beat()
    return pixels


def _segment(number: int, name: str, short_name: str, meaning: Meaning) -> highdicom.seg.SegmentDescription:
    segment = highdicom.seg.SegmentDescription(
        number,
        short_name,
        meaning.category,
        meaning.kind,
        "AUTOMATIC",
        highdicom.AlgorithmIdentificationSequence(ALGORITHM, codes.DCM.ArtificialIntelligence, __version__),
        display_color=highdicom.color.CIELabColor.from_rgb(*(round(255 * part) for part in colour(number - 1))),
    )
    if meaning.side:
        [kind] = segment.SegmentedPropertyTypeCodeSequence
        kind.SegmentedPropertyTypeModifierCodeSequence = [highdicom.sr.CodedConcept.from_code(meaning.side)]
    if name != short_name:
        segment.SegmentDescription = name
    return segment


def _refer_to_sources(seg: Dataset, slices: list[Slice]) -> None:
    """In place of their stand-ins."""
    for frame in seg.PerFrameFunctionalGroupsSequence:
        [derivation] = frame.DerivationImageSequence
        [stand_in] = derivation.SourceImageSequence
        # The frames of several segments share the stand-in's item, so each gets a new one.
        reference = item(**{element.keyword: element.value for element in stand_in})
        reference.update(slice_reference(slices[int(stand_in.ReferencedSOPInstanceUID)]))
        derivation.SourceImageSequence = [reference]
    headers = list({piece.header.path: piece.header for piece in slices}.values())
    seg.SourceImageSequence = list(map(instance_reference, headers))
    seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence = list(map(instance_reference, headers))
    if lossy := next((header for header in headers if header.is_lossy), None):
        seg.LossyImageCompression, source = "01", read_dataset(lossy.path, stop_before_pixels=True)
        for keyword in ("LossyImageCompressionRatio", "LossyImageCompressionMethod"):
            if source.get(keyword):
                seg[keyword] = source[keyword]


def _count_segments_from_one(seg: Dataset) -> None:
    """Index values count 1, 2, 3 (PS3.3 C.7.6.17.1), and highdicom skips that of a segment with no frame."""
    contents = [frame.FrameContentSequence[0] for frame in seg.PerFrameFunctionalGroupsSequence]
    present = sorted({content.DimensionIndexValues[0] for content in contents})
    for content in contents:
        segment, position = content.DimensionIndexValues
        content.DimensionIndexValues = [present.index(segment) + 1, position]
