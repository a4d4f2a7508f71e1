"""Which lesions a prediction finds. A lesion is one 26-connected part of a structure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import cc3d
import numpy as np
from nibabel.affines import apply_affine

from medtrain import heartbeat
from medtrain.config.schema import ValidationConfig
from medtrain.scoring.outcome import Outcome

_ROUNDING = 1e-6
"""A lesion of just the least size counts, though its volume is a product of rounded spacings."""


@dataclass(frozen=True)
class LesionRule:
    iou: float = ValidationConfig.lesion_iou
    """The least intersection over union of a match. At 0, one shared voxel is enough."""
    min_ml: float = ValidationConfig.lesion_min_ml

    @classmethod
    def of(cls, config: ValidationConfig) -> "LesionRule | None":
        return cls(config.lesion_iou, config.lesion_min_ml) if config.lesions else None

    def to_json(self) -> dict[str, Any]:
        return {"connectivity": 26, "matching": "one to one", **asdict(self)}


class Lesion(NamedTuple):
    """A lesion of the reference with its match if it has one, or a predicted lesion that has none."""

    outcome: Outcome
    dice: float
    iou: float
    reference_ml: float
    predicted_ml: float
    x_mm: float
    y_mm: float
    z_mm: float


@dataclass(frozen=True)
class Detection:
    """The lesions of one structure in one case. A ratio is `None` where it has nothing to count."""

    found: int = 0
    missed: int = 0
    false_positive: int = 0
    lesions: tuple[Lesion, ...] = field(default=(), compare=False)
    """Those of the reference and then the false ones, each from large to small. `cases.csv` has only the counts."""

    @classmethod
    def of(cls, lesions: Sequence[Lesion]) -> "Detection":
        counts = Counter(lesion.outcome for lesion in lesions)
        return cls(counts[Outcome.FOUND], counts[Outcome.MISSED], counts[Outcome.FALSE_POSITIVE], tuple(lesions))

    @property
    def precision(self) -> float | None:
        return share(self.found, self.found + self.false_positive)

    @property
    def recall(self) -> float | None:
        return share(self.found, self.found + self.missed)

    @property
    def f1(self) -> float | None:
        return share(2 * self.found, 2 * self.found + self.missed + self.false_positive)


def share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def detect(
    predicted: np.ndarray,
    expected: np.ndarray,
    structures: Mapping[str, np.ndarray],
    rule: LesionRule,
    voxel_ml: float,
    affine: np.ndarray,
) -> dict[str, Detection]:
    """Match the lesions of two volumes of classes, for structures that are each given by their classes."""
    detections = {}
    # One search finds the parts of all single classes. The classes of a region have to be joined first.
    if single := {name: int(classes[0]) for name, classes in structures.items() if len(classes) == 1}:
        matching = _Matching(predicted, expected, rule, voxel_ml, affine)
        detections = {name: matching.of_class(index) for name, index in single.items()}
    for name, classes in structures.items():
        if name not in single:
            ours, theirs = (np.isin(volume, classes, kind="sort").view(np.uint8) for volume in (predicted, expected))
            detections[name] = _Matching(ours, theirs, rule, voxel_ml, affine).of_class(1)
    return detections


class _Parts:
    """The connected parts of each class in a volume, numbered from 0."""

    def __init__(self, classes: np.ndarray, other: np.ndarray, affine: np.ndarray) -> None:
        heartbeat.beat()
        voxels = np.flatnonzero(classes)
        own = classes.ravel()[voxels]
        parts = cc3d.connected_components(classes, connectivity=26).ravel()[voxels].astype(np.int64) - 1
        self.sizes = np.bincount(parts)
        self.classes = np.zeros(len(self.sizes), classes.dtype)
        self.classes[parts] = own
        sums = [np.bincount(parts, along) for along in np.unravel_index(voxels, classes.shape)]
        self.centres = apply_affine(affine, np.column_stack(sums) / self.sizes[:, None])
        self.at_shared_voxels = parts[own == other.ravel()[voxels]]
        """The part of each voxel that has the same class in the other volume."""

    def largest_first(self, index: int) -> list[int]:
        parts = np.flatnonzero(self.classes == index)
        return parts[np.argsort(-self.sizes[parts], kind="stable")].tolist()


class _Matching:
    """Pairs are taken in falling order of IoU, and each lesion is in at most one.

    Small lesions take part and are dropped afterwards. To drop them first would make a miss or a false positive of
    each pair whose two sizes lie on either side of the limit.
    """

    def __init__(
        self, predicted: np.ndarray, expected: np.ndarray, rule: LesionRule, voxel_ml: float, affine: np.ndarray
    ) -> None:
        self._predicted, self._expected = _Parts(predicted, expected, affine), _Parts(expected, predicted, affine)
        self._voxel_ml, self._least_voxels = voxel_ml, rule.min_ml / voxel_ml * (1 - _ROUNDING)
        self._matches: dict[int, tuple[int, int]] = {}
        """For a part of the reference, the predicted part and the number of voxels that they share."""
        self._taken: set[int] = set()

        count = max(len(self._predicted.sizes), 1)
        keys = self._expected.at_shared_voxels * count + self._predicted.at_shared_voxels
        pairs, shared = np.unique(keys, return_counts=True)
        references, predictions = np.divmod(pairs, count)
        sizes = self._expected.sizes[references]
        iou = shared / (sizes + self._predicted.sizes[predictions] - shared)
        # A lesion that is too small to count must not take the match of one that counts.
        order = np.lexsort((-iou, sizes < self._least_voxels))
        candidates = np.column_stack([references, predictions, shared])[order[iou[order] >= rule.iou]]
        for reference, prediction, voxels in candidates.tolist():
            if reference not in self._matches and prediction not in self._taken:
                self._matches[reference] = prediction, voxels
                self._taken.add(prediction)

    def of_class(self, index: int) -> Detection:
        heartbeat.beat()
        predicted, expected, lesions = self._predicted, self._expected, []
        for part in expected.largest_first(index):
            if expected.sizes[part] >= self._least_voxels:
                match, shared = self._matches.get(part, (None, 0))
                size = 0 if match is None else predicted.sizes[match]
                lesions.append(self._lesion(expected.sizes[part], size, shared, expected.centres[part]))
        for part in predicted.largest_first(index):
            if part not in self._taken and predicted.sizes[part] >= self._least_voxels:
                lesions.append(self._lesion(0, predicted.sizes[part], 0, predicted.centres[part]))
        return Detection.of(lesions)

    def _lesion(self, expected: int, predicted: int, shared: int, centre: np.ndarray) -> Lesion:
        expected, predicted = int(expected), int(predicted)
        return Lesion(
            Outcome.of(predicted, expected),
            2 * shared / (expected + predicted),
            shared / (expected + predicted - shared),
            expected * self._voxel_ml,
            predicted * self._voxel_ml,
            *centre.tolist(),
        )
