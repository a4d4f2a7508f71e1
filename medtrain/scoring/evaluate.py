"""Score stored masks against stored labels, and write `cases.csv` and `summary.json`."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from medtrain import console
from medtrain.config.schema import DataConfig
from medtrain.datasets.declarations import declared_labels, discovered_labels
from medtrain.datasets.findings import Findings
from medtrain.datasets.references import name_structures
from medtrain.errors import UserError
from medtrain.files import read_json, write_json, writing_out
from medtrain.imaging.labels import LabelSet
from medtrain.imaging.volumes import Volume
from medtrain.scoring.case_volumes import read_pair
from medtrain.scoring.label_names import find_labels
from medtrain.scoring.metrics import Score, distinct_values, score_case
from medtrain.scoring.pairing import Pair, Selection, pair_cases
from medtrain.scoring.summary import summarize
from medtrain.scoring.table import read_cases, write_cases
from medtrain.text import some

FORMAT = 1
MOST_UNDECLARED_VALUES = 2000


def evaluate(
    predictions: Path,
    labels: Path,
    out: Path,
    *,
    names: Path | None,
    selection: Selection,
    tolerance: float,
    config: DataConfig,
) -> dict[str, Any]:
    """Write both files into `out` and return the summary, or raise one `UserError` that lists every fault."""
    findings = Findings()
    with writing_out(out):
        _require_replaceable(out)
    pairing = pair_cases(predictions, labels, selection, config, findings)
    declared, source = find_labels(names, labels)
    if config.labels:
        declared, source = declared_labels(None, config.labels, config.ignore_label), None
    cases, found = name_structures({pair.case.name: pair.case for pair in pairing.pairs}, declared, config, findings)
    pairs = [Pair(pair.prediction, cases[pair.case.name]) for pair in pairing.pairs if pair.case.name in cases]
    with writing_out(out):
        # Before the scoring, which can take long.
        out.mkdir(parents=True, exist_ok=True)

    scores = _score_pairs(pairs, found, declared is not None, source, tolerance, config, findings)
    findings.raise_faults(predictions)
    if not scores:
        raise UserError(f"The cases in {labels} and their predictions are all background. Check the two paths.")
    for warning in findings.warnings:
        console.warn(warning)

    record = {
        "predictions": str(predictions.absolute()),
        "labels": str(labels.absolute()),
        "names": source and str(source.absolute()),
        "surface_tolerance_mm": tolerance,
        "split": selection.split and str(selection.split.absolute()),
        "fold": selection.split and selection.fold,
        "only_predicted": selection.only_predicted,
        "left_out": pairing.left_out,
        "unlabelled": pairing.unlabelled,
    }
    summary = {"format": FORMAT, **summarize(scores), "evaluation": record}
    with writing_out(out):
        write_cases(out / "cases.csv", scores)
        write_json(out / "summary.json", summary)
    return summary


def _require_replaceable(out: Path) -> None:
    """Only an earlier evaluation may be replaced: not a run's results, nor a manifest that is called cases.csv."""
    fix = f"Give --out a folder of its own, such as {out / 'evaluation'}."
    if (out / "plan.json").exists() and (out / "config.yaml").exists():
        raise UserError(f"{out} is a run folder, which has its own scores. {fix}")
    for name, is_ours in (("summary.json", _is_evaluation), ("cases.csv", read_cases)):
        with suppress(UserError):
            if not os.path.lexists(out / name) or is_ours(out / name):
                continue
        raise UserError(f"{out / name} is not from an earlier evaluation, and would be overwritten. {fix}")


def _is_evaluation(summary: Path) -> bool:
    content = read_json(summary)
    return isinstance(content, dict) and {"format", "evaluation"} <= content.keys()


def _score_pairs(
    pairs: list[Pair],
    labels: LabelSet | None,
    is_declared: bool,
    source: Path | None,
    tolerance: float,
    config: DataConfig,
    findings: Findings,
) -> list[Score]:
    """Read each file once. After the first fault, the rest are only checked."""
    scores: list[Score] = []
    values_found: set[int] = set()
    for pair in console.track(pairs, "Scoring", len(pairs)):
        volumes, own_labels = read_pair(pair, labels, is_declared, config, findings)
        values = [_checked_values(volume, own_labels, source, findings) for volume in volumes]
        values_found.update(*values)
        own_labels = own_labels or discovered_labels(set[int]().union(*values), None)
        if not findings.faults and own_labels.structures:
            reference, prediction = volumes
            name, unknown = pair.case.name, pair.case.unknown
            if config.undrawn == "unknown" and pair.case.legend is None:
                unknown = own_labels.absent_from(values[0])
            scores += score_case(
                name,
                prediction.voxels,
                reference.voxels,
                reference.grid.spacing,
                own_labels,
                tolerance=tolerance,
                unknown=unknown,
            )
    return scores if labels or findings.faults else _with_absent(scores, pairs, discovered_labels(values_found, None))


def _checked_values(volume: Volume, declared: LabelSet | None, source: Path | None, findings: Findings) -> list[int]:
    values, path = distinct_values(volume.voxels), volume.grid.source
    undeclared = sorted(set(values) - ({*declared.values, declared.ignore} if declared else {0}))
    if len(undeclared) > MOST_UNDECLARED_VALUES:
        findings.faults.append(f"{path} has {len(values):,} different values. Check that it is a mask and not a scan.")
    elif declared and undeclared:
        findings.faults.append(
            f"{path} has values that {source or 'data.labels'} does not declare: {some(undeclared)}. "
            "Fix the file, or give --names a file that declares them."
        )
    return values


def _with_absent(scores: list[Score], pairs: Iterable[Pair], labels: LabelSet) -> list[Score]:
    """Each case was scored on the values that it has; this adds those that only other cases have."""
    scored = {(score.case, score.label): score for score in scores}
    return [
        scored.get((pair.case.name, label)) or Score.absent(pair.case.name, label)
        for pair in pairs
        for label in labels.structures
    ]
