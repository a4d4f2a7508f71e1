"""A cross-validation's own `cases.csv` and `summary.json`, and the same on the console."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from medtrain import console
from medtrain.datasets.dataset import Dataset
from medtrain.runs.folder import RunDir, writing
from medtrain.scoring.summary import print_summary, summarize
from medtrain.scoring.table import read_cases, with_lesions, write_cases, write_lesions
from medtrain.study.fold_plans import Fold
from medtrain.study.folder import StudyDir
from medtrain.study.label_review import review_labels
from medtrain.text import counted, some

_KEPT_OF_A_FOLD = ("step", "train_seconds", "patches_per_second", "dice")


def describe_fold(fold: Fold, dataset: Dataset, status: str) -> dict[str, Any]:
    summary = fold.run.read_summary() or {}
    number = fold.config.data.split_index
    # A summary with another status is left from an earlier command.
    kept = {key: summary.get(key) if summary.get("status") == status else None for key in _KEPT_OF_A_FOLD}
    return {"fold": number, "status": status, "cases": len(dataset.splits[number].val), **kept}


def withdraw_results(folder: StudyDir) -> None:
    """While folds are training there is no table, so one that is stale or partial is never taken for the result."""
    with writing(folder.path):
        folder.summary.unlink(missing_ok=True)
        folder.label_review.unlink(missing_ok=True)
        folder.cases.unlink(missing_ok=True)
        write_lesions(folder.lesions, [])


def record_results(
    folder: StudyDir, dataset: Dataset, folds: Sequence[dict[str, Any]], at_once: int, ending: dict[str, Any]
) -> dict[str, Any]:
    """`ending` has the `status`, and the `signal` or `error` behind it. Only a completed study gets scores."""
    elapsed = sum(fold["train_seconds"] or 0 for fold in folds)
    patches = sum((fold["train_seconds"] or 0) * (fold["patches_per_second"] or 0) for fold in folds)
    validated = {name for split in dataset.splits for name in split.val}
    summary = ending | {
        "step": sum(fold["step"] or 0 for fold in folds),
        "world_size": at_once,
        "train_seconds": round(elapsed, 3),
        "patches_per_second": round(patches / elapsed, 3) if elapsed else 0.0,
        "dice": dict.fromkeys(["mean", *dataset.labels.structures]),
        "cases_in_no_fold": [name for name in dataset.cases if name not in validated],
        "folds": list(folds),
    }
    with writing(folder.path):
        if ending["status"] == "completed":
            summary |= _pool_scores(folder, dataset, [folder.fold(fold["fold"]) for fold in folds])
            summary["most_contradicted"] = review_labels(folder)
        folder.write_summary(summary)
    return summary


def _pool_scores(folder: StudyDir, dataset: Dataset, runs: Sequence[RunDir]) -> dict[str, Any]:
    """Write the folds' tables as one, and summarise it."""
    first, *others = [run.read_summary() or {} for run in runs]
    rule = first.get("lesion_rule")
    if any(other.get("lesion_rule") != rule for other in others):
        console.warn("The folds differ in their validation.lesion settings, so their lesion scores are not pooled.")
        rule = None
    scores = []
    for run in runs:
        own = read_cases(run.cases)
        scores += with_lesions(own, run.lesions) if rule else [replace(score, detection=None) for score in own]
    # A fold that an earlier release finished names no subjects.
    scores = [replace(score, subject=dataset.cases[score.case].subject) for score in scores]
    scores.sort(key=lambda score: score.case)
    write_cases(folder.cases, scores)
    write_lesions(folder.lesions, scores)
    summary = summarize(scores) | {"surface_tolerance_mm": first.get("surface_tolerance_mm")}
    return summary | ({"lesion_rule": rule} if rule else {})


def show_results(folder: StudyDir, summary: dict[str, Any]) -> None:
    console.say("")
    console.table(["Fold", "Cases", "Steps", "Time", "Dice"], map(_row, summary["folds"]))
    console.say(f"\nOut-of-fold scores of the final weights on {counted(summary['cases'], 'case')}", style="bold")
    print_summary(summary)
    if left_out := summary["cases_in_no_fold"]:
        console.warn(
            f"These scores leave out {counted(len(left_out), 'case')} that no fold validates: {some(left_out)}."
        )
    if suspects := summary["most_contradicted"]:
        console.say(f"\nThe out-of-fold masks contradict these cases' labels most: {some(suspects)}.")
    console.say(f"\n  Scores   {folder.cases}\n  Labels   {folder.label_review}\n  Summary  {folder.summary}")


def _row(fold: dict[str, Any]) -> list[str]:
    dice = fold["dice"]["mean"]
    counts = [str(fold[key]) for key in ("fold", "cases", "step")]
    return [*counts, console.clock(fold["train_seconds"]), "-" if dice is None else f"{dice:.3f}"]
