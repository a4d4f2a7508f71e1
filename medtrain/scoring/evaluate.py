"""Score stored masks against stored labels, and write `cases.csv`, `summary.json` and `lesions.csv`."""

import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from medtrain import console
from medtrain.config.data_settings import DESCRIBING, data_description
from medtrain.config.schema import DataConfig
from medtrain.datasets.declarations import declared_labels, discovered_labels
from medtrain.datasets.findings import Findings
from medtrain.datasets.references import name_structures
from medtrain.distributed.placement import usable_cores
from medtrain.errors import UserError
from medtrain.files import json_text, read_json, write_together, writing_out
from medtrain.imaging.labels import LabelSet
from medtrain.imaging.volumes import Volume
from medtrain.scoring.case_volumes import read_pair
from medtrain.scoring.label_names import find_labels, run_config
from medtrain.scoring.lesions import Detection, LesionRule
from medtrain.scoring.metrics import Score, distinct_values, score_case
from medtrain.scoring.outcome import Outcome
from medtrain.scoring.pairing import Pair, Selection, pair_cases
from medtrain.scoring.summary import summarize
from medtrain.scoring.table import is_lesion_table, read_cases, score_tables
from medtrain.text import some
from medtrain.threads import map_in_threads

FORMAT = 1
MOST_UNDECLARED_VALUES = 2000
_MOST_CASES_AT_ONCE = 8
"""Each is held in memory. Further threads divide a case's labels."""

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class _Job:
    labels: LabelSet | None
    """`None` if each case is scored on the values that it has."""
    is_declared: bool
    source: Path | None
    """The file that declares the labels."""
    config: DataConfig
    tolerance: float
    lesions: LesionRule | None


def evaluate(
    predictions: PathLike,
    labels: PathLike,
    out: PathLike | None = None,
    *,
    settings: Sequence[str] = (),
    names: PathLike | None = None,
    split: PathLike | None = None,
    fold: int | None = None,
    only_predicted: bool = False,
    tolerance: float = 1.0,
    lesions: bool = False,
    lesion_iou: float | None = None,
    lesion_min_ml: float | None = None,
    affine: str | None = None,
    max_voxels: int = DataConfig.max_voxels,
    threads: int | None = None,
) -> dict[str, Any]:
    """Score masks against labels, and return the summary. With `out`, write it and the tables into that folder.

    The options are those of `medtrain evaluate`, and `settings` are its `data.KEY=VALUE` arguments. One `UserError`
    lists every fault in the files.
    """
    selection = _selection(split, fold, only_predicted)
    rule = _lesion_rule(lesions, lesion_iou, lesion_min_ml)
    if not 0 < tolerance < math.inf:
        raise UserError(f"--tolerance is {tolerance:g}. Give a distance above 0, in mm.")
    if affine not in (None, "qform", "sform"):
        raise UserError(f"--affine is '{affine}'. Give qform or sform.")
    if threads is not None and threads < 1:
        raise UserError(f"--threads is {threads}. Give a number of at least 1.")
    predictions, labels = Path(predictions), Path(labels)
    out, names = (None if path is None else Path(path) for path in (out, names))
    config = data_description(run_config(names), settings, (*DESCRIBING, "subjects"))
    config = replace(config, affine=affine or config.affine, max_voxels=max_voxels)

    findings = Findings()
    if out is not None:
        with writing_out(out):
            _require_replaceable(out, lesions)
    pairing = pair_cases(predictions, labels, selection, config, findings)
    declared, source = find_labels(names, labels)
    if config.labels:
        declared, source = declared_labels(None, config.labels, config.ignore_label), None
    cases, found = name_structures({pair.case.name: pair.case for pair in pairing.pairs}, declared, config, findings)
    pairs = [Pair(pair.prediction, cases[pair.case.name]) for pair in pairing.pairs if pair.case.name in cases]
    if out is not None:
        with writing_out(out):
            # Before the scoring, which can take long.
            out.mkdir(parents=True, exist_ok=True)

    job = _Job(found, declared is not None, source, config, tolerance, rule)
    scores = _score_pairs(pairs, job, threads or usable_cores(), findings)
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
    if rule:
        summary["lesion_rule"] = rule.to_json()
    if out is not None:
        with writing_out(out):
            tables, stale = score_tables(out, scores)
            # The summary comes first, because it shows whose the tables are.
            write_together({out / "summary.json": json_text(summary)} | tables, stale)
    return summary


def _selection(split: PathLike | None, fold: int | None, only_predicted: bool) -> Selection:
    if fold is not None and split is None:
        raise UserError("--fold picks a fold of a split file. Name that file with --split.")
    if only_predicted and split is not None:
        raise UserError("--split and --only-predicted each choose the cases to score. Give one of them.")
    return Selection(None if split is None else Path(split), fold or 0, only_predicted)


def _lesion_rule(lesions: bool, iou: float | None, min_ml: float | None) -> LesionRule | None:
    if not lesions:
        if (iou, min_ml) != (None, None):
            raise UserError("--lesion-iou and --lesion-min-ml say how lesions are scored. Add --lesions.")
        return None
    rule = LesionRule(LesionRule.iou if iou is None else iou, LesionRule.min_ml if min_ml is None else min_ml)
    if not 0 <= rule.iou <= 1:
        raise UserError(f"--lesion-iou is {rule.iou:g}. Give a number from 0 to 1.")
    if not 0 <= rule.min_ml < math.inf:
        raise UserError(f"--lesion-min-ml is {rule.min_ml:g}. Give a volume of 0 or more, in ml.")
    return rule


def _require_replaceable(out: Path, lesions: bool) -> None:
    """Only an earlier evaluation may be replaced: not a run's results, nor a manifest that is called cases.csv."""
    fix = f"Give --out a folder of its own, such as {out / 'evaluation'}."
    if (out / "plan.json").exists() and (out / "config.yaml").exists():
        raise UserError(f"{out} is a run folder, which has its own scores. {fix}")
    written = [("summary.json", _is_evaluation), ("cases.csv", read_cases)]
    for name, is_ours in [*written, ("lesions.csv", is_lesion_table)] if lesions else written:
        with suppress(UserError):
            if not os.path.lexists(out / name) or is_ours(out / name):
                continue
        raise UserError(f"{out / name} is not from an earlier evaluation, and would be overwritten. {fix}")


def _is_evaluation(summary: Path) -> bool:
    content = read_json(summary)
    return isinstance(content, dict) and {"format", "evaluation"} <= content.keys()


def _score_pairs(pairs: list[Pair], job: _Job, threads: int, findings: Findings) -> list[Score]:
    """Read each file once. After the first fault, the rest are only checked."""
    at_once = max(min(threads, len(pairs), _MOST_CASES_AT_ONCE), 1)
    score_pair = partial(_score_pair, job=job, threads=math.ceil(threads / at_once), so_far=findings)
    scores: list[Score] = []
    values_found: set[int] = set()
    # Findings are joined here, so that their order is that of the cases on any number of threads.
    for own_scores, values, own in console.track(map_in_threads(score_pair, pairs, at_once), "Scoring", len(pairs)):
        scores += own_scores
        values_found |= values
        findings.faults += own.faults
        findings.warnings += [warning for warning in own.warnings if warning not in findings.warnings]
    if job.labels or findings.faults:
        return scores
    return _with_absent(scores, pairs, discovered_labels(values_found, None), job)


def _score_pair(pair: Pair, job: _Job, threads: int, so_far: Findings) -> tuple[list[Score], set[int], Findings]:
    """One case's scores, the label values in its two files, and what was found wrong with them."""
    case, findings = pair.case, Findings()
    volumes, labels = read_pair(pair, job.labels, job.is_declared, job.config, findings)
    values = [_checked_values(volume, labels, job, findings) for volume in volumes]
    all_values = set[int]().union(*values)
    labels = labels or discovered_labels(all_values, None)
    if so_far.faults or findings.faults or not labels.structures:
        return [], all_values, findings
    reference, prediction = volumes
    scores = score_case(
        case.name,
        prediction.voxels,
        reference.voxels,
        reference.grid.spacing,
        labels,
        tolerance=job.tolerance,
        unknown=labels.absent_from(values[0]) if job.config.undrawn == "unknown" and not case.legend else case.unknown,
        subject=case.subject,
        lesions=job.lesions,
        affine=reference.grid.affine,
        threads=threads,
    )
    return scores, all_values, findings


def _checked_values(volume: Volume, declared: LabelSet | None, job: _Job, findings: Findings) -> list[int]:
    values, path = distinct_values(volume.voxels), volume.grid.source
    undeclared = sorted(set(values) - ({*declared.values, declared.ignore} if declared else {0}))
    if len(undeclared) > MOST_UNDECLARED_VALUES:
        findings.faults.append(f"{path} has {len(values):,} different values. Check that it is a mask and not a scan.")
    elif declared and undeclared:
        source = job.source or ("data.labels" if job.is_declared else "the references' list of structures")
        findings.faults.append(
            f"{path} has values that {source} does not declare: {some(undeclared)}. "
            "Fix the file, or give --names a file that declares them."
        )
    return values


def _with_absent(scores: list[Score], pairs: Iterable[Pair], labels: LabelSet, job: _Job) -> list[Score]:
    """Each case was scored on the values that it has; this adds those that only other cases have."""
    scored = {(score.case, score.label): score for score in scores}
    absent = replace(Score.absent("", ""), detection=Detection() if job.lesions else None)
    if job.config.undrawn == "unknown":
        absent = replace(absent, outcome=Outcome.UNKNOWN, detection=None)
    return [
        scored.get((case.name, label)) or replace(absent, case=case.name, label=label, subject=case.subject)
        for case in (pair.case for pair in pairs)
        for label in labels.structures
    ]
