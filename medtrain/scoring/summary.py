"""Means over cases, their bootstrap intervals, and the table that shows them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from medtrain import console
from medtrain.scoring.metrics import Outcome, Score

MEASURES = ("dice", "hd95_mm", "surface_dice", "volume_error_ml")
RESAMPLES = 2000
BOOTSTRAP_SEED = 0


def mean_dice(scores: Sequence[Score]) -> dict[str, float | None]:
    """Each label's mean Dice over cases and, as `mean`, the mean of those; `None` where nothing was scored."""
    return _means(scores, _by_case_and_label(scores, "dice"))


def summarize(scores: Sequence[Score]) -> dict[str, Any]:
    """Means, 95% intervals and outcome counts, as strict JSON. The order of the cases does not matter."""
    tables = {measure: _by_case_and_label(scores, measure) for measure in MEASURES}
    # Signed errors cancel in a mean, so their size is given too.
    tables["absolute_volume_error_ml"] = np.abs(tables["volume_error_ml"])
    counts = Counter((score.label, score.outcome) for score in scores)
    has_unknown = any(score.outcome is Outcome.UNKNOWN for score in scores)
    outcomes = [outcome for outcome in Outcome if has_unknown or outcome is not Outcome.UNKNOWN]
    return {
        "cases": len(tables["dice"]),
        **{measure: _means(scores, table) for measure, table in tables.items()},
        "intervals": {measure: _intervals(scores, table) for measure, table in tables.items()},
        "outcomes": {
            _key(label): {outcome.value: counts[label, outcome] for outcome in outcomes} for label in _labels(scores)
        },
    }


def bootstrap_means(table: np.ndarray) -> np.ndarray:
    """For each resample of a case-by-label table, the mean over labels and then each label's mean.

    Tables of one length get the same draws of cases, which is what pairs two of them in a comparison.
    """
    cases = len(table)
    draws = np.random.default_rng(BOOTSTRAP_SEED).integers(cases, size=(RESAMPLES, cases))
    times_drawn = np.array([np.bincount(draw, minlength=cases) for draw in draws], dtype=float)
    return _weighted_means(table, times_drawn)


def percentile_interval(resampled: np.ndarray, scored_cases: int) -> list[float] | None:
    """The middle 95% of the values. One case gets none: it would have no width, which reads as certainty."""
    return np.nanpercentile(resampled, [2.5, 97.5]).tolist() if scored_cases > 1 else None


def print_summary(summary: dict[str, Any]) -> None:
    """Print what `summarize` returned: a row per label, then the mean."""
    shown = (Outcome.MISSED, Outcome.FALSE_POSITIVE, Outcome.ABSENT)
    totals = {outcome: sum(counts[outcome] for counts in summary["outcomes"].values()) for outcome in shown}
    rows = []
    for label, counts in {**summary["outcomes"], "mean": totals}.items():
        interval = summary["intervals"]["dice"][label]
        rows.append(
            [
                label,
                _cell(summary["dice"][label], ".3f"),
                "[{:.3f}, {:.3f}]".format(*interval) if interval else "-",
                _cell(summary["hd95_mm"][label], ".1f"),
                _cell(summary["surface_dice"][label], ".3f"),
                _cell(summary["volume_error_ml"][label], "+.2f"),
                *(str(counts[outcome]) for outcome in shown),
            ]
        )
    header = ["\nLabel", "\nDice", "95%\ninterval", "HD95\nmm", "Surf.\nDice", "Volume\nerr. ml"]
    console.table([*header, "\nMissed", "False\npos.", "\nAbsent"], rows)


def _cell(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _labels(scores: Sequence[Score]) -> list[str]:
    return list(dict.fromkeys(score.label for score in scores))


def _key(label: str) -> str:
    return "mean (label)" if label == "mean" else label


def _keys(scores: Sequence[Score]) -> list[str]:
    return ["mean", *map(_key, _labels(scores))]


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


def _intervals(scores: Sequence[Score], table: np.ndarray) -> dict[str, list[float] | None]:
    """Percentile intervals from resampling whole cases, since the labels of one case are not independent."""
    resampled = bootstrap_means(table)
    is_scored = ~np.isnan(table)
    scored_cases = [is_scored.any(axis=1).sum(), *is_scored.sum(axis=0)]
    return {
        key: percentile_interval(means, count)
        for key, means, count in zip(_keys(scores), resampled.T, scored_cases, strict=True)
    }
