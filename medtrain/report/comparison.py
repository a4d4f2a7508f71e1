"""How studies differ: in Dice on the cases that they share, and in their settings."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from medtrain.report.studies import CaseScores, Study
from medtrain.scoring.summary import bootstrap_means, number_subjects, percentile_interval

FEWEST_SUBJECTS = 10
"""With fewer, the bootstrap's interval is so much too narrow that it often excludes zero between equal runs."""


@dataclass(frozen=True)
class Difference:
    label: str | None
    """`None` for the mean over labels."""
    baseline: float
    candidate: float
    interval: list[float] | None
    higher: int
    lower: int
    """The numbers of cases where the candidate's Dice is higher, and lower."""
    subjects: int

    @property
    def gain(self) -> float:
        return self.candidate - self.baseline

    @property
    def is_clear(self) -> bool:
        excludes_zero = self.interval is not None and (self.interval[0] > 0 or self.interval[1] < 0)
        return excludes_zero and self.subjects >= FEWEST_SUBJECTS


@dataclass(frozen=True)
class Comparison:
    baseline: Study
    candidate: Study
    cases: int
    relabelled: int
    """Cases that have the same name in both and another reference, and so are left out."""
    differences: list[Difference]

    @property
    def reach(self) -> float:
        """The largest distance from zero that a chart of the differences must show."""
        return max(abs(end) for row in self.differences for end in (row.gain, *(row.interval or ()))) or 1.0


def compare_all(studies: Sequence[Study]) -> list[Comparison]:
    """Each study against the first one before it with which it shares cases."""
    comparisons = []
    for position, candidate in enumerate(studies):
        for baseline in studies[:position]:
            if comparison := compare(baseline, candidate):
                comparisons.append(comparison)
                break
    return comparisons


def compare(baseline: Study, candidate: Study) -> Comparison | None:
    labels = [label for label in baseline.labels if label in candidate.labels]
    theirs = {case.name: case for case in candidate.cases}
    ours = sorted(baseline.cases, key=lambda case: case.name)
    same_name = [(case, theirs[case.name]) for case in ours if case.name in theirs]
    pairs = [pair for pair in same_name if _have_same_reference(*pair, labels)]
    if not pairs or not labels:
        return None
    dice = np.array([[_dice_of(first, labels), _dice_of(second, labels)] for first, second in pairs], dtype=float)
    # The same cases have the same subjects, of which one side may know more.
    subjects = number_subjects(
        first.by_label[labels[0]].subject or second.by_label[labels[0]].subject for first, second in pairs
    )
    differences = _differences(dice, labels, subjects)
    if not differences:
        return None
    return Comparison(baseline, candidate, len(pairs), len(same_name) - len(pairs), differences)


def have_same_cases(one: Study, other: Study) -> bool:
    theirs = {case.name: case for case in other.cases}
    if set(one.labels) != set(other.labels) or {case.name for case in one.cases} != theirs.keys():
        return False
    return all(_have_same_reference(case, theirs[case.name], one.labels) for case in one.cases)


def _dice_of(case: CaseScores, labels: Sequence[str]) -> list[float | None]:
    return [case.by_label[label].dice for label in labels]


def _have_same_reference(first: CaseScores, second: CaseScores, labels: Sequence[str]) -> bool:
    """Unrelated datasets often number their cases alike, and the labelled volumes tell them apart."""
    return all(
        label in first.by_label
        and label in second.by_label
        and math.isclose(first.by_label[label].reference_ml, second.by_label[label].reference_ml, rel_tol=1e-6)
        for label in labels
    )


def _differences(dice: np.ndarray, labels: Sequence[str], subjects: np.ndarray) -> list[Difference]:
    """`dice` is indexed by case, side and label, and is NaN where a label is absent.

    This is a difference of means and not a mean of differences, which would drop a false positive that only one side
    makes. Both sides get the same draw of subjects, which is what pairs them.
    """
    resampled = bootstrap_means(dice[:, 1], subjects) - bootstrap_means(dice[:, 0], subjects)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A mean of no values is NaN, as wanted.
        means = _with_mean(np.nanmean(dice, axis=0))
        per_case = _with_mean(dice)
    gains = per_case[:, 1] - per_case[:, 0]
    differences = []
    for column, label in enumerate([None, *labels]):
        if scored := min(len(set(subjects[~np.isnan(side)])) for side in per_case[:, :, column].T):
            difference = Difference(
                label,
                baseline=float(means[0, column]),
                candidate=float(means[1, column]),
                interval=percentile_interval(resampled[:, column], scored),
                higher=int((gains[:, column] > 0).sum()),
                lower=int((gains[:, column] < 0).sum()),
                subjects=scored,
            )
            differences.append(difference)
    # The mean is shown last.
    return sorted(differences, key=lambda difference: difference.label is None)


def _with_mean(per_label: np.ndarray) -> np.ndarray:
    """The mean over labels and then each label, as `bootstrap_means` orders them."""
    return np.concatenate([np.nanmean(per_label, axis=-1, keepdims=True), per_label], axis=-1)
