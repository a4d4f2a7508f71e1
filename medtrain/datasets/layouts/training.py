"""The labelled cases at `data.root`, in whichever layout it has."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from medtrain.config.schema import DataConfig
from medtrain.datasets.dataset import Case, Split
from medtrain.datasets.declarations import Declaration
from medtrain.datasets.layouts.folders import (
    by_name,
    entry_named,
    folder_pair,
    no_layout,
    paired_cases,
    with_chosen_series,
)
from medtrain.datasets.layouts.known import known_layout, proposal
from medtrain.datasets.layouts.manifest import Manifest, read_manifest
from medtrain.datasets.layouts.patterns import Patterns, pattern_cases
from medtrain.datasets.locate import missing_path
from medtrain.datasets.records import clean, pick, whole_number
from medtrain.errors import UserError
from medtrain.findings import Code, Findings
from medtrain.imaging.filenames import (
    EXTENSIONS,
    case_name,
    holds_dicom,
    list_volumes,
    name_key,
)
from medtrain.text import some


@dataclass(frozen=True)
class Layout:
    """What a dataset says of itself."""

    cases: dict[str, Case]
    channel_names: tuple[str, ...] = ()
    declaration: Declaration | None = None
    split: Split | None = None
    """From a manifest that lists its validation cases."""


def read_layout(root: Path, config: DataConfig, findings: Findings) -> Layout:
    """Faults in single cases go to `findings`; a `UserError` means that there is no dataset to look at."""
    if not os.path.exists(root):  # noqa: PTH110 (Path's raises where a parent cannot be entered)
        raise missing_path(root, "The dataset")
    has_patterns = bool(config.images or config.masks)
    if has_patterns and not root.is_dir():
        raise UserError(f"data.images and data.masks are patterns under a folder, and {root} is a file. Drop one.")
    folder, source = (root, entry_named(root, "dataset.json")) if root.is_dir() else (root.parent, root)
    manifest, description = Manifest({"train": [], "val": []}), dict[str, Any]()
    if source is not None and source != root:
        with findings.collecting():  # The folders can still be checked.
            manifest, description = read_manifest(source, findings)
    elif source is not None:
        manifest, description = read_manifest(source, findings)

    channel_names = _channel_names(description) or manifest.channel_names
    train, val = manifest.sides["train"], manifest.sides["val"]
    if has_patterns:
        (train, channel_names), val = _by_own_patterns(root, config, findings), []
    elif not train and not val and (source is None or name_key(source.name) == "dataset.json"):
        with findings.collecting():
            train, channel_names = _in_folder(folder, channel_names, config, findings)
    elif root.is_dir():
        _warn_of_unlisted(folder, manifest, findings)
    if not train and not val and not findings.refusals:
        cause = f"{root} has no cases to train on. Check the path, and that the scans are {EXTENSIONS} files."
        raise UserError(" ".join([cause, *map(str, findings)]))
    train, val = (with_chosen_series(side, channel_names, config, findings) for side in (train, val))

    labels, order = pick(description, "labels"), pick(description, "regions_class_order")
    # A case that both lists hold is one case on both sides of the split, which the check warns of.
    trained = set(train)
    return Layout(
        by_name([*train, *(case for case in val if case not in trained)], findings),
        channel_names,
        Declaration(str(source), labels, order) if labels else None,
        Split(_names(train), _names(val)) if val else None,
    )


def _by_own_patterns(root: Path, config: DataConfig, findings: Findings) -> tuple[list[Case], tuple[str, ...]]:
    if not (config.images and config.masks):
        missing = "data.masks" if config.images else "data.images"
        raise UserError(f"Patterns must describe both the scans and the masks. Set {missing} too.{proposal(root)}")
    cases = pattern_cases(root, Patterns(config.images, config.masks), findings)
    for channel, (name, pattern) in enumerate(config.images.items()):
        if not findings.refusals and not any(os.path.lexists(case.images[channel]) for case in cases):
            raise UserError(f"Nothing in {root} fits data.images.{name}={pattern}.{proposal(root)}")
    if not findings.refusals and not any(case.mask_files for case in cases):
        raise UserError(f"Nothing in {root} fits data.masks={config.masks}.{proposal(root)}")
    return cases, tuple(config.images)


def _in_folder(
    root: Path, declared: tuple[str, ...], config: DataConfig, findings: Findings
) -> tuple[list[Case], tuple[str, ...]]:
    """The cases and the channel names of a folder that comes with no list of its files."""
    if pair := folder_pair(root):
        return paired_cases(*pair, len(declared), findings), declared
    if patterns := known_layout(root):
        cases = pattern_cases(root, patterns, findings)
        # Collections come with test cases whose masks are withheld.
        if unlabelled := [case.name for case in cases if not case.mask_files]:
            findings.add(Code.FILES_LEFT_OUT, f"Left out, because they have no mask: {some(unlabelled)}.")
        return [case for case in cases if case.mask_files], tuple(patterns.images)
    if holds_dicom(root):
        from medtrain.datasets.layouts.dicom_export import DicomExport

        export = DicomExport(root, findings)
        if export.structures:
            return export.labelled_cases(config.series or {})
    raise no_layout(root)


def _channel_names(description: dict[str, Any]) -> tuple[str, ...]:
    names = pick(description, "channel_names", "modality", "modalities")
    if isinstance(names, dict):
        names = [names[key] for key in sorted(names, key=lambda key: whole_number(key) or 0)]
    return tuple(map(clean, names if isinstance(names, list) else [names] if names else []))


def _names(cases: Iterable[Case]) -> tuple[str, ...]:
    return tuple(sorted({case.name for case in cases}))


def _warn_of_unlisted(folder: Path, manifest: Manifest, findings: Findings) -> None:
    images = entry_named(folder, "imagesTr")
    listed = {name_key(case_name(image)) for side in manifest.sides.values() for case in side for image in case.images}
    files = list_volumes(images) if images and images.is_dir() else []
    if unlisted := [file.name for file in files if name_key(case_name(file)) not in listed]:
        message = f"dataset.json does not list {some(unlisted)} in {images}, so they are not used."
        findings.add(Code.FILES_LEFT_OUT, message)
