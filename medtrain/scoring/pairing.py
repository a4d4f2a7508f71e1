"""Which mask is scored against which label."""

import os
from dataclasses import dataclass
from pathlib import Path

from medtrain.config.schema import DataConfig
from medtrain.datasets.dataset import Case
from medtrain.datasets.layouts.folders import pairing_key
from medtrain.datasets.layouts.labelled import find_labelled
from medtrain.datasets.locate import missing_path
from medtrain.datasets.splits.split_file import read_splits
from medtrain.datasets.subjects import with_inferred_subjects, with_subjects
from medtrain.errors import UserError
from medtrain.findings import Code, Findings
from medtrain.imaging.filenames import EXTENSIONS, case_name, list_folder, list_volumes, name_key, skipped_images
from medtrain.text import counted, some


@dataclass(frozen=True)
class Selection:
    """The labelled cases to score: one fold's validation cases, those with a prediction, or else all."""

    split: Path | None = None
    fold: int = 0
    only_predicted: bool = False


@dataclass(frozen=True)
class Pair:
    prediction: Path
    case: Case
    """It has scans only if LABELS names them too."""


@dataclass(frozen=True)
class Pairing:
    pairs: list[Pair]
    left_out: list[str]
    """Labelled cases that the selection passes over."""
    unlabelled: list[str]
    """Predictions that have no label."""


def pair_cases(
    predictions: Path, labels: Path, selection: Selection, config: DataConfig, findings: Findings
) -> Pairing:
    """Pair files by case name. A selected case that lacks its label or its prediction goes to `findings`."""
    masks = _by_key(predictions, "PREDICTIONS", findings)
    cases = find_labelled(labels, config, findings)
    if cases is None:
        cases = [Case(case_name(file), (), file) for file in _by_key(labels, "LABELS", findings).values()]
    references = {name_key(name): case for name, case in _with_subjects(cases, config, findings).items()}
    if not predictions.is_dir() and not labels.is_dir() and len(references) == 1:
        masks = dict.fromkeys(references, predictions)
    masks = _named_like_labels(masks, references)
    names = {key: case.name for key, case in references.items()}
    unlabelled = [case_name(file) for key, file in masks.items() if key not in references]
    if len(unlabelled) == len(masks):
        raise UserError(
            f"No prediction in {predictions} ({some(unlabelled, 3)}) is named like a label in {labels} "
            f"({some(names.values(), 3)}). Check the two paths, and give each prediction its label's name."
        )
    if unlabelled:
        findings.add(Code.NOT_SCORED, f"Not scored, because {labels} has no label of that name: {some(unlabelled)}.")

    if selection.split is not None:
        validated = _validation_cases(selection.split, selection.fold, names, findings)
        names = {key: name for key, name in names.items() if name in validated}
    elif selection.only_predicted:
        names = {key: name for key, name in names.items() if key in masks}
    if missing := [name for key, name in names.items() if key not in masks]:
        findings.fault(
            f"{predictions} has no prediction for {counted(len(missing), 'case')}: {', '.join(missing)}. "
            "Predict them, or score a part of the labels with either --split FILE --fold N or --only-predicted."
        )
    return Pairing(
        pairs=[Pair(masks[key], references[key]) for key in names if key in masks],
        left_out=[case.name for key, case in references.items() if key not in names],
        unlabelled=unlabelled,
    )


def _with_subjects(cases: list[Case], config: DataConfig, findings: Findings) -> dict[str, Case]:
    by_name = {case.name: case for case in cases}
    if config.subjects is not None:
        by_name = with_subjects(by_name, Path(config.subjects), findings)
    return with_inferred_subjects(by_name, findings)


def _named_like_labels(masks: dict[str, Path], references: dict[str, Case]) -> dict[str, Path]:
    """The prediction `case7` goes under the name of the label `case7_seg`, unless that is in doubt."""
    candidates: dict[str, list[str]] = {}
    for key in references.keys() - masks.keys():
        candidates.setdefault(pairing_key(key), []).append(key)
    renamed: dict[str, Path] = {}
    for key, file in masks.items():
        found = [] if key in references else candidates.get(pairing_key(key), [])
        renamed[found[0] if len(found) == 1 and found[0] not in renamed else key] = file
    return renamed


def _by_key(path: Path, role: str, findings: Findings) -> dict[str, Path]:
    if not os.path.lexists(path):
        raise missing_path(path, role)
    for skipped in skipped_images(path) if path.is_dir() else []:
        findings.add(Code.FILES_LEFT_OUT, skipped)
    files: dict[str, Path] = {}
    for file in list_volumes(path) if path.is_dir() else [path]:
        first = files.setdefault(name_key(case_name(file)), file)
        if first != file:
            findings.fault(f"{first} and {file} are the same case. Remove or rename one.")
    if not files:
        subfolders = [entry.name for entry in list_folder(path) if entry.is_dir()]
        fix = f"Name the subfolder with the masks; it has {some(subfolders)}." if subfolders else "Check the path."
        raise UserError(f"{role} {path} has no {EXTENSIONS} files. {fix}")
    return files


def _validation_cases(path: Path, fold: int, names: dict[str, str], findings: Findings) -> set[str]:
    splits = read_splits(path, names.values())
    if not 0 <= fold < len(splits):
        raise UserError(f"--fold is {fold}, but {path} has {counted(len(splits), 'fold')}, counted from 0.")
    validated = set(splits[fold].val)
    if unknown := sorted(validated - set(names.values())):
        findings.fault(
            f"Fold {fold} of {path} validates on cases that have no label: {', '.join(unknown)}. "
            "Add their labels, or check that the split belongs to this dataset."
        )
    return validated
