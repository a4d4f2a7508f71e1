"""Which cases train and which validate: from a split file, from a manifest, or by subject."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from medtrain.config.schema import DataConfig
from medtrain.datasets.dataset import Case, Split
from medtrain.datasets.findings import Findings
from medtrain.datasets.records import by_field, clean, pick
from medtrain.datasets.subjects import CaseNames, subjects_by_look
from medtrain.errors import UserError, suggest
from medtrain.files import read_json, write_json
from medtrain.imaging.filenames import name_key
from medtrain.text import counted, some

_MOST_SUGGESTIONS = 10


def write_splits(path: Path, splits: Iterable[Split]) -> None:
    """Write nnU-Net's `splits_final.json`, which `data.split` reads."""
    write_json(path, [{"train": list(split.train), "val": list(split.val)} for split in splits])


def choose_splits(
    cases: Mapping[str, Case], listed: Split | None, config: DataConfig, findings: Findings
) -> tuple[Split, ...]:
    """The folds of `data.split`, else the manifest's `listed` split or its folds, else folds made by subject."""
    has_folds = any(case.fold is not None for case in cases.values())
    if config.split is not None:
        splits, origin = read_splits(Path(config.split), list(cases), findings), config.split
    elif listed is not None:
        splits, origin = (listed,), "the manifest"
        if has_folds:
            findings.warnings.append("The manifest lists validation cases, so its folds are not used.")
    elif has_folds:
        splits, origin = _manifest_folds(cases, findings), "the manifest"
    else:
        splits, origin = _folds_by_subject(cases, config.folds, findings), "the split by subject"
        findings.warnings += _doubts_about_own_split(cases, config.root)

    findings.faults += [
        f"Fold {fold} of {origin} has no cases to train on. Move some out of its validation cases."
        for fold, split in enumerate(splits)
        if not split.train
    ]
    if config.fold == "all":
        # Scoring some of the training cases still shows whether training has worked.
        return (Split(tuple(sorted(cases)), splits[0].val),)
    if config.split_index >= len(splits):
        findings.faults.append(
            f"data.fold is {config.fold}, but {origin} has {counted(len(splits), 'fold')}, counted from 0. "
            f"The nearest is data.fold={len(splits) - 1}."
        )
    elif unused := sorted(set(cases) - {*splits[config.split_index].train, *splits[config.split_index].val}):
        findings.warnings.append(f"Fold {config.fold} of {origin} leaves out {some(unused)}.")
    return splits


def has_split(path: Path, cases: Mapping[str, Case], listed: Split | None, config: DataConfig) -> bool:
    """Whether a run's split file has the folds that these cases would get."""
    with suppress(UserError):
        return read_splits(path, list(cases), Findings()) == choose_splits(cases, listed, config, Findings())
    return False


def read_splits(path: Path, cases: Sequence[str], findings: Findings) -> tuple[Split, ...]:
    content = read_json(path)
    folds = content if isinstance(content, list) else [content]
    if not folds:
        raise UserError(f"{path} has no folds. Add one, or leave data.split unset.")
    names, splits = CaseNames(cases), []
    unknown: dict[str, None] = {}
    for number, fold in enumerate(folds):
        fields = by_field(fold) if isinstance(fold, dict) else {}
        sides = []
        for spellings in (("train", "training"), ("val", "validation", "valid")):
            listed = pick(fields, *spellings)
            written = [clean(name) for name in (listed if isinstance(listed, list) else [listed]) if name is not None]
            found = {name: names.find(name) for name in written if name}
            if not found:
                raise UserError(
                    f"Fold {number} of {path} has no '{spellings[0]}' cases. "
                    'Write the file like [{"train": ["case_1", "case_2"], "val": ["case_3"]}].'
                )
            unknown.update({name: None for name, case in found.items() if case is None})
            sides.append(tuple(sorted({case or name for name, case in found.items()})))
        splits.append(Split(*sides))
    for position, name in enumerate(unknown):
        # Each suggestion compares the name with every case.
        nearest = suggest(name, cases) if position < _MOST_SUGGESTIONS else ""
        findings.faults.append(f"{path} names '{name}', which is no case of this dataset. {nearest or 'Remove it.'}")
    return tuple(splits)


def leaks(splits: Sequence[Split], cases: Mapping[str, Case], duplicates: Sequence[Sequence[str]]) -> list[str]:
    """A warning for each way in which a fold validates on what it has trained on."""
    if len(cases) == 1:
        return [
            "THE SCORE IS NO TEST: the dataset has one case, so the network is validated on the case it trained on. "
            "Add cases to learn how it does on new scans."
        ]
    if len(splits) == 1 and len(splits[0].train) == len(cases):
        return [
            f"THE SCORE IS NO TEST: the network trains on all {len(cases)} cases, and is validated on "
            f"{len(splits[0].val)} of them. Take the score to report from a run with cases held out."
        ]
    subjects = {str(cases[names[0]].subject): names for names in _by_subject(cases).values() if len(names) > 1}
    kinds: dict[str, Mapping[str, Sequence[str]]] = {
        "case": {name: [name] for name in cases},
        "subject": subjects,
        "duplicate scan": {" = ".join(names): names for names in duplicates},
    }
    warnings = []
    for fold, split in enumerate(splits):
        train, val = set(split.train), set(split.val)
        for kind, groups in kinds.items():
            across = [title for title, names in groups.items() if train.intersection(names) and val.intersection(names)]
            if across:
                warnings.append(
                    f"Fold {fold} leaks: it has {counted(len(across), kind)} on both sides of the split "
                    f"({some(across)}), so its score will be too high."
                )
    return warnings


def _manifest_folds(cases: Mapping[str, Case], findings: Findings) -> tuple[Split, ...]:
    if without := [name for name, case in cases.items() if case.fold is None]:
        raise UserError(
            f"The manifest gives no fold for {some(without)}. Give every case one, or -1 if it should always train."
        )
    numbers = sorted({case.fold for case in cases.values() if case.fold is not None and case.fold >= 0})
    if not numbers:
        raise UserError("Every fold in the manifest is negative, so no case validates. Number the folds from 0.")
    if numbers != list(range(len(numbers))):
        findings.warnings.append(
            f"The manifest's folds are {some(numbers)}, and data.fold counts them from 0: "
            f"data.fold={len(numbers) - 1} is its fold {numbers[-1]}."
        )
    return _holding_out([[name for name, case in cases.items() if case.fold == number] for number in numbers], cases)


def _folds_by_subject(cases: Mapping[str, Case], folds: int, findings: Findings) -> tuple[Split, ...]:
    if len(cases) == 1:
        return (Split(tuple(cases), tuple(cases)),)
    groups = _by_subject(cases)
    if len(groups) == 1:  # No split can keep the only subject on one side; `leaks` says so.
        groups = {name_key(name): [name] for name in cases}
    if len(groups) < folds:
        findings.warnings.append(f"There are too few subjects for {folds} folds, so there are {len(groups)}.")
    held_out: list[list[str]] = [[] for _ in range(min(folds, len(groups)))]
    # Largest first evens out the folds; the hash shuffles in a way that no seed or library version changes.
    for key in sorted(groups, key=lambda key: (-len(groups[key]), _hashed(key))):
        min(held_out, key=len).extend(groups[key])
    return _holding_out(held_out, cases)


def _doubts_about_own_split(cases: Mapping[str, Case], root: str | None) -> list[str]:
    """Warnings only, since a guess must not decide a split."""
    warnings = []
    if root is not None and (unused := Path(root) / "splits_final.json").is_file():
        warnings.append(f"{unused} is not used: medtrain makes its own folds. To use it, set data.split to that path.")
    if alike := subjects_by_look(cases.values()):
        warnings.append(
            f"The names suggest several scans of {counted(len(alike), 'subject')}, such as {some(alike[0], 3)}. Each "
            "scan counts as a subject of its own, so the score may be too high. Say whose each is with data.subjects."
        )
    return warnings


def _hashed(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogateescape")).digest()


def _by_subject(cases: Mapping[str, Case]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name, case in cases.items():
        # No case name has a slash, so a case without a subject cannot join a subject of its name.
        groups.setdefault(f"/{name_key(case.subject)}" if case.subject else name_key(name), []).append(name)
    return groups


def _holding_out(folds: Iterable[list[str]], cases: Iterable[str]) -> tuple[Split, ...]:
    return tuple(Split(tuple(sorted(set(cases) - set(val))), tuple(sorted(val))) for val in folds)
