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
    values = labels.values[1:]
    rules = [PartRule(None, 1, 0.0)] if len(values) > 1 and _form_one_body(values, cases) else []
    # A value of a region, such as a tumour's rim, is cut into pieces by the others.
    for value in () if labels.has_regions else values:
        having = [case for case in cases if value in case.label_parts]
        if len(having) >= FEWEST_CASES:
            rules.append(_rule(value, having))
    return tuple(rules)


def _form_one_body(values: Sequence[int], cases: Sequence[CaseStats]) -> bool:
    """Whether each label, however small or rare, is nearly always joined to all the others."""
    if sum(all(value in case.label_parts for value in values) for case in cases) < FEWEST_CASES:
        return False
    return all(
        np.mean([_is_one_body(case, values) for case in cases if value in case.label_parts]) >= USUAL_SHARE
        for value in values
    )


def _is_one_body(case: CaseStats, values: Sequence[int]) -> bool:
    parts = [significant_parts(case.label_parts[value]) for value in values if value in case.label_parts]
    second_largest = max(case.foreground_parts[1:], default=0)
    return all(len(sizes) and second_largest < sizes.min() for sizes in parts)


def _rule(value: int, cases: Sequence[CaseStats]) -> PartRule:
    counts = [len(significant_parts(case.label_parts[value])) for case in cases]
    usual = int(np.quantile(counts, USUAL_SHARE, method="higher"))
    millilitres = [size * math.prod(case.spacing) / 1000 for case in cases for size in case.label_parts[value]]
    smallest = SMALLEST_PART_MARGIN * float(np.quantile(millilitres, 1 - USUAL_SHARE, method="lower"))
    return PartRule(value, usual if 0 < usual <= MOST_COUNTED_PARTS else None, float(f"{smallest:.3g}"))
