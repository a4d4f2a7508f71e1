"""RT Structure Sets: a structure is a set of closed contours in the planes of a scan's slices."""

from functools import cached_property
from typing import IO

import numpy as np
from nibabel.affines import apply_affine
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement

from medtrain import heartbeat
from medtrain.findings import Code
from medtrain.imaging.formats.base import ReadOptions, Segment, colour
from medtrain.imaging.formats.dicom.derived import (
    DerivedObject,
    item,
    new_object,
    save,
    slice_reference,
    source_slices,
    structure_name,
)
from medtrain.imaging.formats.dicom.headers import Header, parsing, read_dataset
from medtrain.imaging.formats.dicom.polygons import fill, outline
from medtrain.imaging.formats.dicom.series import Slice
from medtrain.imaging.grid import LPS_TO_RAS, Grid
from medtrain.imaging.labels import LabelSet

_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
_DETACHED_STUDY = "1.2.840.10008.3.1.2.3.1"
_MOST_DRIFT = 0.2
"""How far a contour may lie from its slice, in slices."""


class RtStruct(DerivedObject):
    def __init__(self, header: Header, options: ReadOptions) -> None:
        super().__init__(header, options)
        dataset = read_dataset(self.path)
        with parsing(self.path):
            stored = dataset.get_item("ROIContourSequence")
            # pydicom returns as much of a cut-off sequence as there is.
            if isinstance(stored, RawDataElement) and len(stored.value or b"") < stored.length:
                raise EOFError
            self._items: dict[int, list[Dataset]] = {}
            for roi in dataset.ROIContourSequence:
                closed = [entry for entry in roi.get("ContourSequence", ()) if entry.ContourGeometricType in _CLOSED]
                self._items.setdefault(int(roi.ReferencedROINumber), []).extend(closed)
            for roi in dataset.StructureSetROISequence:
                number = int(roi.ROINumber)
                # Points and lines enclose nothing, and templates leave names that nobody has drawn.
                if self._items.get(number):
                    name = str(roi.get("ROIName") or "").strip() or f"ROI_{number}"
                    is_generated = roi.get("ROIGenerationAlgorithm") == "AUTOMATIC"
                    is_automatic = is_generated and dataset.get("ApprovalStatus") != "APPROVED"
                    self.segments.append(Segment(number, name, is_automatic=is_automatic))

    def own_geometry(self) -> None:
        return None

    def read_segment(self, segment: Segment, on: Grid) -> np.ndarray:
        self.require_belonging(on)
        contours = self._contours(segment)
        if not contours:
            return np.zeros(on.shape, bool)
        indices = [apply_affine(np.linalg.inv(on.affine), contour) for contour in contours]
        axis = int(np.max([np.ptp(contour, axis=0) for contour in indices], axis=0).argmin())
        if not self._lies_on_slices(indices, axis, on):
            self.require_resampling(on)
            return self.placed(segment, *self._on_own_planes(contours, on), on)
        mask = _filled(indices, axis, on.shape)
        points, levels = np.concatenate(indices), sorted({round(contour[0, axis]) for contour in indices})
        if len(levels) > 2 and np.diff(levels).min() > 1:
            self.note(
                Code.FILE_DOUBT,
                f"has {segment.name} on {len(levels)} slices of which no two are neighbours, and those "
                "between stay empty. If it is one body, interpolate its contours and export it again.",
            )
        if (points < -1).any() or (points > on.shape).any() or levels[0] < 0 or levels[-1] >= on.shape[axis]:
            return self.cut_off(segment, mask, on)
        return mask

    def _contours(self, segment: Segment) -> list[np.ndarray]:
        """Each as points × RAS. A contour that is stored twice would cancel itself."""
        with parsing(self.path):
            # From the stored text: pydicom would make an object of each number.
            texts = dict.fromkeys(entry.get_item("ContourData").value or b"" for entry in self._items[segment.index])
            contours = [np.array(text.strip(b" \0").split(b"\\"), float).reshape(-1, 3) for text in texts if text]
            if not all(np.isfinite(contour).all() for contour in contours):
                raise ValueError
        return [apply_affine(LPS_TO_RAS, contour) for contour in contours if len(contour) > 2]

    def _lies_on_slices(self, indices: list[np.ndarray], axis: int, on: Grid) -> bool:
        if any(np.abs(contour[:, axis] - np.rint(contour[0, axis])).max() > _MOST_DRIFT for contour in indices):
            return False
        if on.stored.series in self.header.referenced_series:
            return True
        # The slices of a thicker series can coincide with every second or third of this one.
        heights = apply_affine(np.linalg.inv(on.affine), self._first_points)[:, axis]
        gaps = np.diff(np.unique(np.rint(heights)))
        return len(gaps) < 2 or gaps.min() == 1

    @cached_property
    def _first_points(self) -> np.ndarray:
        """Of every contour in the file: together they show the planes that were drawn in."""
        return np.array([contour[0] for segment in self.segments for contour in self._contours(segment)])

    def _on_own_planes(self, contours: list[np.ndarray], on: Grid) -> tuple[np.ndarray, np.ndarray]:
        """A mask with a slice for each plane of the contours and finer pixels than the grid's, and its affine."""
        widest = max(contours, key=lambda contour: np.ptp(contour, axis=0).sum())
        # The rows are two directions within the plane, and then its normal.
        axes = np.linalg.svd(widest - widest.mean(axis=0), full_matrices=False)[2]
        gaps = np.diff(np.sort(self._first_points @ axes[2]))
        gaps = gaps[gaps > 0.05]
        if not gaps.size:
            raise self.fault("has contours in one plane only, whose thickness is unknown. Pair it with its own series.")
        gap = gaps[gaps < 1.5 * gaps.min()].mean()
        steps = np.array([min(on.spacing) / 4, min(on.spacing) / 4, gap])
        points = np.concatenate(contours) @ axes.T
        shape = tuple(int(size) + 1 for size in np.rint(np.ptp(points, axis=0) / steps))
        self.require_within_limit(shape)
        affine = np.eye(4)
        affine[:3, :3], affine[:3, 3] = axes.T * steps, points.min(axis=0) @ axes
        indices = [apply_affine(np.linalg.inv(affine), contour) for contour in contours]
        if any(np.abs(contour[:, 2] - np.rint(contour[0, 2])).max() > _MOST_DRIFT for contour in indices):
            raise self.fault("has contours in planes that are not parallel and evenly spaced. Export it again.")
        return _filled(indices, 2, shape), affine

    @staticmethod
    def write_mask(stream: IO[bytes], mask: np.ndarray, grid: Grid, labels: LabelSet) -> None:
        """A hole is a contour within another, as planning systems write it."""
        slices, stored = source_slices(grid), grid.to_stored(mask)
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
        for number, (name, values) in enumerate(labels.structures.items(), start=1):
            dataset.StructureSetROISequence.append(
                item(
                    ROINumber=number,
                    ROIName=structure_name(name),
                    ReferencedFrameOfReferenceUID=dataset.FrameOfReferenceUID,
                    ROIGenerationAlgorithm="AUTOMATIC",
                )
            )
            roi = item(ReferencedROINumber=number, ROIDisplayColor=[round(255 * part) for part in colour(number - 1)])
            if contours := _contour_items(np.isin(stored, values), slices):
                roi.ContourSequence = contours
            dataset.ROIContourSequence.append(roi)
            dataset.RTROIObservationsSequence.append(
                item(
                    ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType=None, ROIInterpreter=None
                )
            )
        # The explicit syntax has only 64 KiB for a contour's points.
        save(stream, dataset, uid.ImplicitVRLittleEndian)


def _filled(indices: list[np.ndarray], axis: int, shape: tuple[int, ...]) -> np.ndarray:
    """The mask of contours that are given in voxel indices, and lie in slices across `axis`."""
    by_level: dict[int, list[np.ndarray]] = {}
    for contour in indices:
        by_level.setdefault(round(contour[0, axis]), []).append(np.delete(contour, axis, axis=1))
    mask = np.zeros(shape, bool)
    planes = np.moveaxis(mask, axis, 0)
    for level, polygons in by_level.items():
        if 0 <= level < len(planes):
            planes[level] = fill(polygons, planes.shape[1:])
    return mask


def _contour_items(mask: np.ndarray, slices: list[Slice]) -> list[Dataset]:
    items = []
    for level in np.flatnonzero(mask.any(axis=(0, 1))):
        plane = slices[level].plane
        to_patient = LPS_TO_RAS @ plane.affine(plane.normal)
        for polygon in outline(mask[..., level]):
            points = apply_affine(to_patient, np.pad(polygon, ((0, 0), (0, 1))))
            items.append(
                item(
                    ContourImageSequence=[slice_reference(slices[level])],
                    ContourGeometricType="CLOSED_PLANAR",
                    NumberOfContourPoints=len(points),
                    ContourData=[f"{coordinate:.9g}" for coordinate in points.round(5).ravel()],
                )
            )
        heartbeat.beat()
    return items
