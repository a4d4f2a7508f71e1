"""Post-processing rules, from the connected parts of the training labels. No prediction is looked at."""

import math
from collections.abc import Sequence

import numpy as np

from medtrain.datasets.dataset import CaseStats
from medtrain.imaging.labels import LabelSet
from medtrain.imaging.postprocess import PartRule

FEWEST_CASES = 5
"""Fewer cases do not show what a structure is like."""
MOST_COUNTED_PARTS = 2
USUAL_SHARE = 0.95
SMALLEST_PART_MARGIN = 0.1
"""A predicted part may be this share of a small labelled one."""


def significant_parts(sizes: Sequence[int]) -> np.ndarray:
    """The voxel counts of a label's parts, without the specks that drawing leaves behind."""
    counts = np.array(sizes)
    shares = counts / counts.sum()
    return counts[(shares >= 0.02) | ((shares >= 0.001) & (counts >= 10))]


def part_rules(labels: LabelSet, cases: Sequence[CaseStats]) -> tuple[PartRule, ...]:
    """The rule for all labels together comes first. A false ventricle may be larger than the true one, but a false
    heart is not."""
    values, rules = labels.values[1:], []
    if len(values) > 1:
        complete = [case for case in cases if all(value in case.label_parts for value in values)]
        rules.append(_rule(None, [(case.foreground_parts, case.spacing) for case in complete]))
    # A value of a region, such as a tumour's rim, is cut into pieces by the others, and a removed one would be a hole.
    for value in () if labels.has_regions else values:
        having = [case for case in cases if value in case.label_parts]
        rules.append(_rule(value, [(case.label_parts[value], case.spacing) for case in having]))
    return tuple(filter(None, rules))


def _rule(value: int | None, cases: Sequence[tuple[Sequence[int], Sequence[float]]]) -> PartRule | None:
    """`cases` has the sizes of each case's parts, and its spacing."""
    if len(cases) < FEWEST_CASES:
        return None
    counts = [len(significant_parts(sizes)) for sizes, _ in cases]
    usual = int(np.quantile(counts, USUAL_SHARE, method="higher"))
    millilitres = [size * math.prod(spacing) / 1000 for sizes, spacing in cases for size in sizes]
    smallest = SMALLEST_PART_MARGIN * float(np.quantile(millilitres, 1 - USUAL_SHARE, method="lower"))
    most_parts = usual if 0 < usual <= MOST_COUNTED_PARTS else None
    if value is None:
        # With two parts allowed, a false one could take the place of a small true one. The labels' own rules see to it.
        return PartRule(None, 1, 0.0) if usual == 1 else None
    return PartRule(value, most_parts, float(f"{smallest:.3g}"))
