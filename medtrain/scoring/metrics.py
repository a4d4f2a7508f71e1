"""One case's scores, in millimetres on its original grid. `docs/scores.md` gives the conventions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np
from scipy import ndimage

from medtrain import heartbeat
from medtrain.imaging.grid import enclosing
from medtrain.imaging.labels import LabelSet
from medtrain.scoring.surfaces import compare_surfaces

CHUNK_VOXELS = 2**18
"""Searching and counting take eight bytes per voxel, so a volume goes through them in pieces."""


class Outcome(StrEnum):
    FOUND = "found"
    """In both the reference and the prediction, whether or not the two overlap."""
    MISSED = "missed"
    FALSE_POSITIVE = "false_positive"
    ABSENT = "absent"
    UNKNOWN = "unknown"
    """Not drawn in the reference, so nothing can be said of the prediction."""


@dataclass(frozen=True)
class Score:
    """How one structure of one case was predicted. A measure is `None` where it is undefined or was not asked for."""

    case: str
    label: str
    outcome: Outcome
    dice: float | None
    hd95_mm: float | None
    surface_dice: float | None
    volume_error_ml: float | None
    """Predicted minus reference."""
    reference_ml: float
    predicted_ml: float
    metrics: dict[str, float | None] = field(default_factory=dict, hash=False)
    """The user's own, by name."""

    @classmethod
    def absent(cls, case: str, label: str) -> "Score":
        return cls(case, label, Outcome.ABSENT, None, None, None, None, 0.0, 0.0)


def score_case(
    name: str,
    prediction: np.ndarray,
    reference: np.ndarray,
    spacing: Sequence[float],
    labels: LabelSet,
    surfaces: bool = True,
    tolerance: float = 1.0,
    unknown: Sequence[str] = (),
) -> list[Score]:
    """Score each structure of two volumes in the user's label values. `surfaces=False` skips HD95 and surface Dice."""
    if prediction.shape != reference.shape:
        raise ValueError(f"{name}: the prediction has shape {prediction.shape} and the reference {reference.shape}.")
    spacing = [float(step) for step in spacing]
    values = sorted({value for members in labels.structures.values() for value in members})
    predicted, expected, confusion = _classify(prediction, reference, values, labels.ignore)
    boxes = [ndimage.find_objects(volume, len(values)) for volume in (predicted, expected)] if surfaces else []
    diagonal_mm = math.hypot(*(edge * step for edge, step in zip(reference.shape, spacing, strict=True)))

    scores = []
    for label, members in labels.structures.items():
        heartbeat.beat()
        classes = np.searchsorted(values, np.unique(members)) + 1
        score = _score_overlap(name, label, confusion, classes, voxel_ml=math.prod(spacing) / 1000)
        if label in unknown:
            score = replace(Score.absent(name, label), outcome=Outcome.UNKNOWN, predicted_ml=score.predicted_ml)
        elif surfaces and score.outcome is Outcome.FOUND:
            box = enclosing([of_volume[index - 1] for of_volume in boxes for index in classes])
            masks = _select(predicted[box], classes), _select(expected[box], classes)
            hd95_mm, surface_dice = compare_surfaces(*masks, spacing, tolerance)
            score = replace(score, hd95_mm=hd95_mm, surface_dice=surface_dice)
        elif surfaces and score.outcome is not Outcome.ABSENT:
            # Finite, yet worse than any distance within the scan, so that giving up never improves a mean.
            score = replace(score, hd95_mm=diagonal_mm, surface_dice=0.0)
        scores.append(score)
    return scores


def distinct_values(volume: np.ndarray) -> list[int]:
    voxels = volume.ravel(order="K")
    return np.unique(voxels[_run_starts(voxels)]).tolist()


def _classify(
    prediction: np.ndarray, reference: np.ndarray, values: list[int], ignore: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both volumes as classes, and the voxel count of each pair of classes (predicted, expected).

    A voxel's class is its value's place in `values`, counted from 1; it is 0 for ignored voxels and other values.
    """
    known, count = np.array(values), len(values) + 1
    predicted, expected = (np.empty_like(reference, dtype=np.min_scalar_type(count)) for _ in range(2))
    confusion = np.zeros(count * count, dtype=np.int64)
    with np.nditer(
        [prediction, reference, predicted, expected],
        flags=["external_loop", "buffered"],
        op_flags=[["readonly"], ["readonly"], ["writeonly"], ["writeonly"]],
        buffersize=CHUNK_VOXELS,
    ) as chunks:
        for predicted_values, expected_values, predicted_classes, expected_classes in chunks:
            rows, columns = _classes_of(predicted_values, known), _classes_of(expected_values, known)
            if ignore is not None:
                rows[expected_values == ignore] = 0
            predicted_classes[...], expected_classes[...] = rows, columns
            confusion += np.bincount(rows * count + columns, minlength=count * count)
    return predicted, expected, confusion.reshape(count, count)


def _run_starts(voxels: np.ndarray) -> np.ndarray:
    """Labels come in long runs of one value, and looking at each run once is several times quicker."""
    return np.flatnonzero(np.concatenate([[True], voxels[1:] != voxels[:-1]]))


def _classes_of(voxels: np.ndarray, known: np.ndarray) -> np.ndarray:
    starts = _run_starts(voxels)
    classes = np.searchsorted(known, voxels[starts], side="right")
    classes[known[classes - 1] != voxels[starts]] = 0
    return np.repeat(classes, np.diff(starts, append=len(voxels)))


def _score_overlap(case: str, label: str, confusion: np.ndarray, classes: np.ndarray, voxel_ml: float) -> Score:
    predicted, expected = int(confusion[classes].sum()), int(confusion[:, classes].sum())
    if not predicted and not expected:
        return Score.absent(case, label)
    outcome = Outcome.FOUND if predicted and expected else Outcome.MISSED if expected else Outcome.FALSE_POSITIVE
    shared = int(confusion[np.ix_(classes, classes)].sum())
    return Score(
        case,
        label,
        outcome,
        dice=2 * shared / (predicted + expected),
        hd95_mm=None,
        surface_dice=None,
        volume_error_ml=(predicted - expected) * voxel_ml,
        reference_ml=expected * voxel_ml,
        predicted_ml=predicted * voxel_ml,
    )


def _select(volume: np.ndarray, classes: np.ndarray) -> np.ndarray:
    mask = np.zeros_like(volume, dtype=bool)
    for index in classes.tolist():
        mask |= volume == index
    return mask
