"""Means over cases, their bootstrap intervals over subjects, and the table that shows them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from medtrain import console
from medtrain.datasets.subject_names import subject_key
from medtrain.findings import Code, warn
from medtrain.scoring.metrics import Score
from medtrain.scoring.outcome import Outcome
from medtrain.scoring.table import LESION_MEASURES
from medtrain.text import some

MEASURES = ("dice", "hd95_mm", "surface_dice", "volume_error_ml")
"""Those that a summary of any release has."""
LESION_OUTCOMES = (Outcome.FOUND, Outcome.MISSED, Outcome.FALSE_POSITIVE)
SEEN = "cases_also_trained_on"
"""In a summary whose scores are no test: the number of its cases that trained the model, or whose subjects did."""
LEAKED = "cases_leaked"
"""In a summary: the cases that are not scored for that reason."""
RESAMPLES = 2000
BOOTSTRAP_SEED = 0


def mean_dice(scores: Sequence[Score]) -> dict[str, float | None]:
    """Each label's mean Dice over cases and, as `mean`, the mean of those; `None` where nothing was scored."""
    return _means(scores, _by_case_and_label(scores, "dice"))


def summarize(scores: Sequence[Score]) -> dict[str, Any]:
    """Means, 95% intervals and outcome counts, as strict JSON. The order of the cases does not matter."""
    # Folds that were scored with and without lesions give no lesion scores together.
    has_lesions = {score.detection is not None for score in scores if score.outcome is not Outcome.UNKNOWN} == {True}
    measures = (*MEASURES, "precision", "recall", *(LESION_MEASURES if has_lesions else ()))
    tables = {measure: _by_case_and_label(scores, measure) for measure in measures}
    subjects = number_subjects(subject for _, subject in sorted({s.case: s.subject for s in scores}.items()))
    # Signed errors cancel in a mean, so their size is given too.
    tables["absolute_volume_error_ml"] = np.abs(tables["volume_error_ml"])
    counts = Counter((score.label, score.outcome) for score in scores)
    has_unknown = any(score.outcome is Outcome.UNKNOWN for score in scores)
    outcomes = [outcome for outcome in Outcome if has_unknown or outcome is not Outcome.UNKNOWN]
    return {
        "cases": len(tables["dice"]),
        "subjects": len(set(subjects)),
        **{measure: _means(scores, table) for measure, table in tables.items()},
        "intervals": {measure: _intervals(scores, table, subjects) for measure, table in tables.items()},
        "outcomes": {
            _key(label): {outcome.value: counts[label, outcome] for outcome in outcomes} for label in _labels(scores)
        },
        **({"lesions": _lesion_counts(scores)} if has_lesions else {}),
    }


def number_subjects(subjects: Iterable[str | None]) -> np.ndarray:
    """For each case's subject, a number from 0 on. A case with none is a subject of its own."""
    numbers: dict[str | int, int] = {}
    keys = [subject_key(subject) if subject else position for position, subject in enumerate(subjects)]
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=int)


def bootstrap_means(table: np.ndarray, subjects: np.ndarray) -> np.ndarray:
    """For each resample of a case-by-label table, the mean over labels and then each label's mean.

    Subjects are drawn, and each brings all its cases. Tables with the same `subjects` get the same draws, which is
    what pairs two of them in a comparison.
    """
    count = len(set(subjects))
    draws = np.random.default_rng(BOOTSTRAP_SEED).integers(count, size=(RESAMPLES, count))
    times_drawn = np.array([np.bincount(draw, minlength=count) for draw in draws], dtype=float)
    return _weighted_means(table, times_drawn.take(subjects, axis=1))


def percentile_interval(resampled: np.ndarray, scored_subjects: int) -> list[float] | None:
    """The middle 95% of the values. One subject gets none: it would have no width, which reads as certainty."""
    return np.nanpercentile(resampled, [2.5, 97.5]).tolist() if scored_subjects > 1 else None


def never_found(summary: dict[str, Any]) -> list[str]:
    """The labels that were missed in every case that has them."""
    return [
        label for label, counts in summary["outcomes"].items() if counts[Outcome.MISSED] and not counts[Outcome.FOUND]
    ]


def print_summary(summary: dict[str, Any]) -> None:
    """Print what `summarize` returned: a row per label, then the mean."""
    shown = (Outcome.MISSED, Outcome.FALSE_POSITIVE, Outcome.ABSENT)
    totals = {outcome: sum(counts[outcome] for counts in summary["outcomes"].values()) for outcome in shown}
    rows = []
    for label, counts in {**summary["outcomes"], "mean": totals}.items():
        rows.append(
            [
                label,
                _cell(summary["dice"][label], ".3f"),
                _interval_cell(summary["intervals"]["dice"][label]),
                _cell(summary["hd95_mm"][label], ".1f"),
                _cell(summary["surface_dice"][label], ".3f"),
                _cell(summary["volume_error_ml"][label], "+.2f"),
                *(str(counts[outcome]) for outcome in shown),
            ]
        )
    tolerance = summary.get("evaluation", summary).get("surface_tolerance_mm")
    header = [
        "\nLabel",
        "\nDice",
        "95%\ninterval",
        "HD95\nmm",
        f"Surf. Dice\nat {tolerance:g} mm" if tolerance else "Surf.\nDice",
        "Volume\nerr. ml",
    ]
    console.table([*header, "\nMissed", "False\npos.", "\nAbsent"], rows)
    if leaked := summary.get(LEAKED):
        console.say(f"Not scored, because they or their subjects trained the model: {some(leaked)}.")
    if seen := summary.get(SEEN):
        warn(Code.NO_TEST, f"The network has trained on {seen} of these cases or their subjects, so this is no test.")
    if "lesions" in summary:
        _print_lesions(summary)


def _print_lesions(summary: dict[str, Any]) -> None:
    rule = summary["lesion_rule"]
    overlap = f"an IoU of {rule['iou']:g} or more" if rule["iou"] else "any overlap"
    size = f"{rule['min_ml']:g} ml or more" if rule["min_ml"] else "any size"
    console.say(f"\nLesions of {size}, matched one to one at {overlap}")
    totals = {outcome: sum(counts[outcome] for counts in summary["lesions"].values()) for outcome in LESION_OUTCOMES}
    rows = [
        [
            label,
            _cell(summary["lesion_f1"][label], ".3f"),
            _interval_cell(summary["intervals"]["lesion_f1"][label]),
            _cell(summary["lesion_precision"][label], ".3f"),
            _cell(summary["lesion_recall"][label], ".3f"),
            *(str(counts[outcome]) for outcome in LESION_OUTCOMES),
        ]
        for label, counts in {**summary["lesions"], "mean": totals}.items()
    ]
    console.table(["Label", "F1", "95% interval", "Precision", "Recall", "Found", "Missed", "False pos."], rows)


def _interval_cell(interval: list[float] | None) -> str:
    return "[{:.3f}, {:.3f}]".format(*interval) if interval else "-"


def _cell(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _labels(scores: Sequence[Score]) -> list[str]:
    return list(dict.fromkeys(score.label for score in scores))


def _key(label: str) -> str:
    return "mean (label)" if label == "mean" else label


def _keys(scores: Sequence[Score]) -> list[str]:
    return ["mean", *map(_key, _labels(scores))]


def _lesion_counts(scores: Sequence[Score]) -> dict[str, dict[str, int]]:
    counts = {_key(label): {outcome.value: 0 for outcome in LESION_OUTCOMES} for label in _labels(scores)}
    for score in scores:
        for outcome in LESION_OUTCOMES:
            counts[_key(score.label)][outcome] += getattr(score.detection, outcome, 0)
    return counts


def _by_case_and_label(scores: Sequence[Score], measure: str) -> np.ndarray:
    """A row per case, in order of name, and a column per label; NaN where the measure is undefined."""
    values = {(score.case, score.label): getattr(score, measure) for score in scores}
    if len(values) < len(scores):
        [((case, label), _)] = Counter((score.case, score.label) for score in scores).most_common(1)
        raise ValueError(f"Label '{label}' of case '{case}' was scored more than once.")
    cases = sorted({score.case for score in scores})
    labels = _labels(scores)
    table = np.array([[values.get((case, label)) for label in labels] for case in cases], dtype=float)
    return table.reshape(len(cases), len(labels))


def _weighted_means(table: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row of case weights, the mean over labels and then each label's mean; NaN where there is none."""
    # einsum adds in one order on any number of threads, which a matrix product does not promise.
    sums = np.einsum("wc,cl->wl", weights, np.nan_to_num(table))
    counts = np.einsum("wc,cl->wl", weights, 1.0 - np.isnan(table))
    with np.errstate(invalid="ignore"):
        per_label = sums / counts
        overall = np.nansum(per_label, axis=1) / np.count_nonzero(counts, axis=1)
    return np.column_stack([overall, per_label])


def _means(scores: Sequence[Score], table: np.ndarray) -> dict[str, float | None]:
    [means] = _weighted_means(table, np.ones((1, len(table))))
    return {key: None if np.isnan(mean) else float(mean) for key, mean in zip(_keys(scores), means, strict=True)}


def _intervals(scores: Sequence[Score], table: np.ndarray, subjects: np.ndarray) -> dict[str, list[float] | None]:
    """Whole subjects are resampled, since neither their cases nor the labels of one case are independent."""
    resampled = bootstrap_means(table, subjects)
    is_scored = ~np.isnan(table)
    return {
        key: percentile_interval(means, len(set(subjects[cases])))
        for key, means, cases in zip(_keys(scores), resampled.T, [is_scored.any(axis=1), *is_scored.T], strict=True)
    }
