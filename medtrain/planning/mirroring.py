"""Which anatomical axes may be mirrored without making one label look like another."""

import re
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from medtrain.config.components import parts_of
from medtrain.config.schema import ANATOMICAL_AXES
from medtrain.datasets.dataset import CaseStats
from medtrain.errors import UserError
from medtrain.imaging.labels import LabelSet

LEFT, RIGHT = {"left", "l", "lt", "lh"}, {"right", "r", "rt", "rh"}
SIDE_WORDS = (
    LEFT | RIGHT,
    {"anterior", "posterior", "ant", "ventral", "dorsal", "front", "back"},
    {"superior", "inferior", "sup", "inf", "upper", "lower", "cranial", "caudal", "top", "bottom"},
)
"""Per anatomical axis."""

LARGEST_SIZE_RATIO = 3
SMALLEST_OFFSET = 0.05
"""Of the volume's extent."""
CONSISTENT_SHARE = 0.9


def mirror_chances(strength: float, axes: Sequence[str]) -> dict[str, float]:
    """The axes that augmentation of this strength mirrors, and how often.

    Bodies are nearly symmetric, so left-right costs no training and comes first; the rest join above half strength.
    """
    chances = {axis: 0.5 if axis == "left-right" else strength - 0.5 for axis in axes}
    return {axis: chance for axis, chance in chances.items() if strength > 0 and chance > 0}


def words(name: str) -> list[str]:
    """The lower-case words and numbers of a name such as `kidney_left`, `LeftKidney` or `leftkidney`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower()
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<!\bc)left|(?<!\bb)right", r" \g<0> ", spaced))


def safe_mirror_axes(labels: LabelSet, cases: Sequence[CaseStats]) -> tuple[str, ...]:
    """The axes along which no label is told apart by its side, going by names and by positions."""
    named = {word for name in labels.structures for word in words(name)}
    paired = _axes_with_pairs(labels.values[1:], cases)
    return tuple(
        axis
        for axis, side_words, has_pair in zip(ANATOMICAL_AXES, SIDE_WORDS, paired, strict=True)
        if not has_pair and not named & side_words
    )


def checked_mirror_axes(wanted: Sequence[str], labels: LabelSet) -> tuple[str, ...]:
    """The user's axes in array order, unless they would swap a left label with its right one."""
    pairs = left_right_pairs(labels)
    if pairs and ANATOMICAL_AXES[0] in wanted:
        raise UserError(
            f"Mirroring {ANATOMICAL_AXES[0]} would swap the labels '{pairs[0][0]}' and '{pairs[0][1]}'. "
            f"Take {ANATOMICAL_AXES[0]} out of data.mirror_axes."
        )
    return tuple(axis for axis in ANATOMICAL_AXES if axis in wanted)


def left_right_pairs(labels: LabelSet) -> list[tuple[str, str]]:
    lefts, rights = _names_by_stem(labels, LEFT), _names_by_stem(labels, RIGHT)
    return [(name, rights[stem]) for stem, name in lefts.items() if stem in rights]


def trained_mirror_axes(transforms: Any) -> tuple[str, ...]:
    """The axes that a stored `transforms` config flips, each by itself, at whatever depth. Nothing is imported."""
    flipped = set()
    for _, part in parts_of("transforms", transforms):
        match part["_target_"].rpartition(".")[2], {"strength": 1.0, "prob": 0.1} | part:
            case "Augment", {"strength": int(strength) | float(strength), "mirror_axes": [*axes]}:
                flipped |= set(mirror_chances(strength, [axis for axis in ANATOMICAL_AXES if axis in axes]))
            case _, {"prob": 0}:
                pass
            case "RandFlipd" | "RandFlipD" | "RandFlipDict", {"spatial_axis": int(axis) | [int(axis)]}:
                flipped.add(ANATOMICAL_AXES[axis % 3])
            case "RandAxisFlipd" | "RandAxisFlipD" | "RandAxisFlipDict", _:
                flipped |= set(ANATOMICAL_AXES)
    return tuple(axis for axis in ANATOMICAL_AXES if axis in flipped)


def _names_by_stem(labels: LabelSet, side: set[str]) -> dict[tuple[str, ...], str]:
    """The names that mention `side`, keyed by their other words."""
    return {
        tuple(word for word in words(name) if word not in side): name
        for name in labels.structures
        if side & set(words(name))
    }


def _axes_with_pairs(values: Sequence[int], cases: Sequence[CaseStats]) -> np.ndarray:
    """Per axis, whether two labels of like size lie side by side along it, nearly always in the same order."""
    absent = (np.nan,) * 3
    centres = {value: np.array([case.label_centres.get(value, absent) for case in cases]) for value in values}
    present = {value: ~np.isnan(centres[value][:, 0]) for value in values}
    volumes = {
        value: np.median(
            [case.label_voxels[value] * np.prod(case.spacing) for case in cases if value in case.label_centres]
        )
        for value in values
        if present[value].any()
    }
    extent = np.median([np.multiply(case.shape, case.spacing) for case in cases], axis=0)
    paired = np.zeros(3, dtype=bool)
    for one, other in combinations(volumes, 2):
        if not 1 / LARGEST_SIZE_RATIO < volumes[one] / volumes[other] < LARGEST_SIZE_RATIO:
            continue
        if (together := present[one] & present[other]).any():
            offsets = (centres[one] - centres[other])[together]
        else:  # each scan shows one side only
            offsets = centres[one][present[one]] - np.nanmedian(centres[other], axis=0)
        typical = np.median(offsets, axis=0)
        consistent = np.mean(offsets * typical > 0, axis=0) >= CONSISTENT_SHARE
        millimetres = np.abs(typical) * extent
        paired |= consistent & (np.abs(typical) >= SMALLEST_OFFSET) & (millimetres >= millimetres.max() / 2)
    return paired
