"""A result as an unapproved RT Structure Set."""

from collections.abc import Mapping
from typing import IO

import numpy as np
from nibabel.affines import apply_affine
from pydicom import Dataset, uid
from pydicom.sr.coding import Code

from medtrain import heartbeat
from medtrain.imaging.formats.base import colour
from medtrain.imaging.formats.dicom.codes import UNKNOWN, Meaning
from medtrain.imaging.formats.dicom.derived import item, new_object, save, short_names, slice_reference, source_slices
from medtrain.imaging.formats.dicom.gaps import on_acquired_slices
from medtrain.imaging.formats.dicom.polygons import outline
from medtrain.imaging.formats.dicom.series import Slice
from medtrain.imaging.grid import LPS_TO_RAS, Grid
from medtrain.imaging.labels import LabelSet

_DETACHED_STUDY = "1.2.840.10008.3.1.2.3.1"


def write_rtstruct(
    stream: IO[bytes], mask: np.ndarray, grid: Grid, labels: LabelSet, known: Mapping[str, Meaning]
) -> None:
    """A hole is a contour within another, as planning systems write it."""
    slices, stored = source_slices(grid), on_acquired_slices(mask, grid)
    dataset = new_object(uid.RTStructureSetStorage, "RTSTRUCT", grid)
    series = item(SeriesInstanceUID=grid.stored.series, ContourImageSequence=list(map(slice_reference, slices)))
    study = item(
        ReferencedSOPClassUID=_DETACHED_STUDY,
        ReferencedSOPInstanceUID=dataset.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    dataset.ReferencedFrameOfReferenceSequence = [
        item(FrameOfReferenceUID=dataset.FrameOfReferenceUID, RTReferencedStudySequence=[study])
    ]
    dataset.StructureSetLabel, dataset.ApprovalStatus, dataset.OperatorsName = "AUTOMATIC", "UNAPPROVED", None
    dataset.StructureSetDate, dataset.StructureSetTime = dataset.SeriesDate, dataset.SeriesTime
    dataset.StructureSetROISequence, dataset.ROIContourSequence, dataset.RTROIObservationsSequence = [], [], []
    for number, (name, short_name) in enumerate(short_names(labels.structures).items(), start=1):
        dataset.StructureSetROISequence.append(
            item(
                ROINumber=number,
                ROIName=short_name,
                ReferencedFrameOfReferenceUID=dataset.FrameOfReferenceUID,
                ROIGenerationAlgorithm="AUTOMATIC",
                **({} if name == short_name else {"ROIDescription": name}),
            )
        )
        roi = item(ReferencedROINumber=number, ROIDisplayColor=[round(255 * part) for part in colour(number - 1)])
        if contours := _contour_items(np.isin(stored, labels.structures[name]), slices):
            roi.ContourSequence = contours
        dataset.ROIContourSequence.append(roi)
        dataset.RTROIObservationsSequence.append(_observation(number, known[name]))
    # The explicit syntax has only 64 KiB for a contour's points.
    save(stream, dataset, uid.ImplicitVRLittleEndian)


def _observation(number: int, meaning: Meaning) -> Dataset:
    observation = item(
        ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType=meaning.rt_type, ROIInterpreter=None
    )
    if meaning.kind != UNKNOWN.kind:
        kind = _code(meaning.kind)
        if meaning.side:
            kind.SegmentedPropertyTypeModifierCodeSequence = [_code(meaning.side)]
        observation.SegmentedPropertyCategoryCodeSequence = [_code(meaning.category)]
        observation.RTROIIdentificationCodeSequence = [kind]
    return observation


def _code(code: Code) -> Dataset:
    value = {"CodeValue" if len(code.value) <= 16 else "LongCodeValue": code.value}
    return item(**value, CodingSchemeDesignator=code.scheme_designator, CodeMeaning=code.meaning)


def _contour_items(mask: np.ndarray, slices: list[Slice]) -> list[Dataset]:
    items = []
    for level in np.flatnonzero(mask.any(axis=(0, 1))):
        plane = slices[level].plane
        to_patient = LPS_TO_RAS @ plane.affine(plane.normal)
        for polygon in outline(mask[..., level]):
            points = apply_affine(to_patient, np.pad(polygon, ((0, 0), (0, 1))))
            contour = item(
                ContourImageSequence=[slice_reference(slices[level])],
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(points),
            )
            # As bytes, since pydicom would make an object of each number. The implicit syntax does not store the VR.
            text = "\\".join(f"{coordinate:.9g}" for coordinate in points.round(5).ravel().tolist())
            contour.add_new("ContourData", "OB", (text + " " * (len(text) % 2)).encode())
            items.append(contour)
        heartbeat.beat()
    return items
