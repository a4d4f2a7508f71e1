"""Tidying a predicted mask."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cc3d
import numpy as np

from medtrain.imaging.grid import Box, enclosing
from medtrain.imaging.labels import LabelSet
from medtrain.imaging.resampling import class_boxes

NEAR_MM = 10.0
"""A part this near to a kept one is taken for a piece of it that the network has split off."""


@dataclass(frozen=True)
class PartRule:
    """Which connected parts of one label value a mask keeps."""

    value: int | None
    """`None` for all labels together."""
    most_parts: int | None
    """`None` for a label that may have any number, such as lesions."""
    smallest_ml: float


def most_lenient(rule_sets: Sequence[Sequence[PartRule]]) -> list[PartRule]:
    """Rules that remove only what every one of the sets would remove."""
    merged = []
    for value in (rule.value for rule in rule_sets[0]):
        rules = [rule for rule_set in rule_sets for rule in rule_set if rule.value == value]
        if len(rules) == len(rule_sets):
            limits = [rule.most_parts or 0 for rule in rules]
            smallest_ml = min(rule.smallest_ml for rule in rules)
            merged.append(PartRule(value, max(limits) if all(limits) else None, smallest_ml))
    return merged


def remove_stray_parts(mask: np.ndarray, labels: LabelSet, rules: Sequence[PartRule], spacing: Sequence[float]) -> None:
    """Turn the parts that the rules do not allow into background, in place."""
    boxes = _value_boxes(mask, labels) if rules else {}
    for rule in rules:
        if rule.value is None and boxes:
            region = mask[enclosing(boxes.values())]
            inside = region != 0
        elif rule.value in boxes:
            region = mask[boxes[rule.value]]
            inside = region == rule.value
        else:
            continue
        if inside.any():
            parts = connected_parts(inside)
            region[_stray(parts, rule, spacing)[parts]] = 0


def _stray(parts: np.ndarray, rule: PartRule, spacing: Sequence[float]) -> np.ndarray:
    """Whether to remove each part, by its number. Number 0 is what lies between the parts."""
    sizes = np.bincount(parts[parts > 0].astype(np.int64))
    is_stray = sizes * math.prod(spacing) / 1000 < rule.smallest_ml
    is_stray[0] = False
    by_size = [part for part in np.argsort(-sizes, kind="stable").tolist() if part and not is_stray[part]]
    if rule.most_parts is not None and len(by_size) > rule.most_parts:
        boxes, kept = class_boxes(parts), by_size[: rule.most_parts]
        for part in by_size[rule.most_parts :]:
            is_stray[part] = not any(_are_near(boxes[part], boxes[other], spacing) for other in kept)
    return is_stray


def _are_near(one: Box, other: Box, spacing: Sequence[float]) -> bool:
    """Within `NEAR_MM` along each axis, or one thick slice apart."""
    gaps = [max(a.start - b.stop, b.start - a.stop) for a, b in zip(one, other, strict=True)]
    return all(gap <= 1 or gap * size <= NEAR_MM for gap, size in zip(gaps, spacing, strict=True))


def _value_boxes(mask: np.ndarray, labels: LabelSet) -> dict[int, Box]:
    """Structures are small beside the scan, so each is searched in its own box."""
    return {labels.values[index]: box for index, box in class_boxes(labels.to_indices(mask)).items()}


def connected_parts(mask: np.ndarray) -> np.ndarray:
    """The 26-connected parts of a boolean volume, numbered from 1."""
    # As bytes, because cc3d's own path for booleans fails on some volumes that are one voxel thin.
    return cc3d.connected_components(mask.view(np.uint8), connectivity=26)


def largest_part(mask: np.ndarray) -> np.ndarray:
    """The largest 26-connected part of a boolean volume."""
    parts = connected_parts(mask)
    if parts.max() < 2:
        return mask
    sizes = np.bincount(parts[mask])
    return parts == sizes.argmax()


def largest_component(mask: np.ndarray, labels: LabelSet) -> np.ndarray:
    """A copy of `mask` in which each structure keeps only its largest 26-connected part.

    Voxels that leave a region fall back to the last earlier region that encloses it, or else to background.
    """
    result = mask.copy()
    boxes = _value_boxes(mask, labels)
    earlier: list[tuple[set[int], int]] = []
    for values, painted in zip(labels.structures.values(), labels.painted, strict=True):
        fallback = next((value for region, value in reversed(earlier) if region > set(values)), 0)
        earlier.append((set(values), painted))
        if present := [boxes[value] for value in values if value in boxes]:
            box = enclosing(present)
            inside = np.isin(result[box], values)
            result[box][inside & ~largest_part(inside)] = fallback
    return result
