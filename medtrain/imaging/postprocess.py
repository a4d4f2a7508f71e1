"""Tidying a predicted mask."""

import cc3d
import numpy as np

from medtrain.imaging.grid import enclosing
from medtrain.imaging.labels import LabelSet
from medtrain.imaging.resampling import class_boxes


def largest_part(mask: np.ndarray) -> np.ndarray:
    """The largest 26-connected part of a boolean volume."""
    parts, count = cc3d.connected_components(mask, connectivity=26, return_N=True)
    if count < 2:
        return mask
    sizes = np.bincount(parts[mask])
    return parts == sizes.argmax()


def largest_component(mask: np.ndarray, labels: LabelSet) -> np.ndarray:
    """A copy of `mask` in which each structure keeps only its largest 26-connected part.

    Voxels that leave a region fall back to the last earlier region that encloses it, or else to background.
    """
    result = mask.copy()
    # Structures are small beside the scan, so each is searched in its own box.
    boxes = {labels.values[index]: box for index, box in class_boxes(labels.to_indices(mask)).items()}
    earlier: list[tuple[set[int], int]] = []
    for values, painted in zip(labels.structures.values(), labels.painted, strict=True):
        fallback = next((value for region, value in reversed(earlier) if region > set(values)), 0)
        earlier.append((set(values), painted))
        if present := [boxes[value] for value in values if value in boxes]:
            box = enclosing(present)
            inside = np.isin(result[box], values)
            result[box][inside & ~largest_part(inside)] = fallback
    return result
