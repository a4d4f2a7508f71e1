"""The cases of a dataset or of a prediction's inputs, found where they lie. No voxel is read here."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from medtrain.datasets.dataset import Case, Split
from medtrain.datasets.declarations import Declaration
from medtrain.datasets.findings import Findings
from medtrain.datasets.locate import channel_paths, missing_path, split_channel
from medtrain.datasets.manifest import MANIFEST_SUFFIXES, Manifest, read_csv_manifest, read_datalist
from medtrain.datasets.records import by_field, clean, field_key, pick, whole_number
from medtrain.errors import UserError
from medtrain.files import read_json
from medtrain.imaging.filenames import EXTENSIONS, case_name, list_folder, list_volumes, name_key, volume_kind
from medtrain.imaging.formats.base import ReadOptions
from medtrain.imaging.formats.registry import open_volume
from medtrain.text import counted, some

_FOLDER_PAIRS = (("imagesTr", "labelsTr"), ("images", "labels"))


@dataclass(frozen=True)
class Layout:
    """What a dataset says of itself."""

    cases: dict[str, Case]
    channel_names: tuple[str, ...] = ()
    declaration: Declaration | None = None
    split: Split | None = None
    """From a manifest that lists its validation cases."""


def read_layout(root: Path, findings: Findings) -> Layout:
    """Faults in single cases go to `findings`; a `UserError` means that there is no dataset to look at."""
    if not os.path.exists(root):  # noqa: PTH110 (Path's raises where a parent cannot be entered)
        raise missing_path(root, "The dataset")
    folder, source = (root, _entry_named(root, "dataset.json")) if root.is_dir() else (root.parent, root)
    manifest, description = Manifest({"train": [], "val": []}), dict[str, Any]()
    if source is not None and source != root:
        with findings.collecting():  # The folders can still be checked.
            manifest, description = _read_manifest(source, findings)
    elif source is not None:
        manifest, description = _read_manifest(source, findings)

    channel_names = _channel_names(description) or manifest.channel_names
    train, val = manifest.sides["train"], manifest.sides["val"]
    if not train and not val and (source is None or name_key(source.name) == "dataset.json"):
        with findings.collecting():
            train = _paired_cases(folder, len(channel_names), findings)
    elif root.is_dir():
        _warn_of_unlisted(folder, manifest, findings)
    if not train and not val and not findings.faults:
        raise UserError(f"{root} has no cases to train on. Check the path, and that the scans are {EXTENSIONS} files.")

    labels, order = pick(description, "labels"), pick(description, "regions_class_order")
    # A case that both lists hold is one case on both sides of the split, which the check warns of.
    trained = set(train)
    return Layout(
        _by_name([*train, *(case for case in val if case not in trained)], findings),
        channel_names,
        Declaration(str(source), labels, order) if labels else None,
        Split(_names(train), _names(val)) if val else None,
    )


def find_inputs(paths: Sequence[Path], channels: int, channel_names: Sequence[str] = ()) -> list[Case]:
    """The scans in files, folders and manifests, in name order, for a network that takes `channels` channels.

    A case whose files are broken, too few or too many is returned all the same, so that it fails alone when read.
    A manifest whose columns have the network's `channel_names` may list them in any order.
    """
    findings = Findings()
    files: list[Path] = []
    cases: list[Case] = []
    for path in (path.absolute() for path in paths):
        if not os.path.lexists(path):
            raise missing_path(path, "The input")
        if path.is_dir():
            files += _scans_in(path)
        elif path.suffix.lower() in MANIFEST_SUFFIXES:
            cases += _listed_inputs(path, channel_names)
        else:
            files.append(path)
    named = _by_name(dict.fromkeys(cases + _grouped_inputs(list(dict.fromkeys(files)), channels)), findings)
    if findings.faults:
        raise UserError("\n".join(findings.faults))
    return list(named.values())


def _entry_named(folder: Path, name: str) -> Path | None:
    matches = [entry for entry in list_folder(folder) if name_key(entry.name) == name_key(name)]
    return min(matches, key=lambda entry: entry.name != name, default=None)


def _read_manifest(path: Path, findings: Findings) -> tuple[Manifest, dict[str, Any]]:
    """The cases that a file lists, and its other fields."""
    if path.suffix.lower() not in MANIFEST_SUFFIXES:
        raise UserError(f"{path} is neither a dataset folder nor a manifest. Give a folder, a .csv or a .json file.")
    if path.suffix.lower() != ".json":
        return read_csv_manifest(path, findings), {}
    content = read_json(path)
    return read_datalist(path, content, findings), by_field(content) if isinstance(content, dict) else {}


def _channel_names(description: dict[str, Any]) -> tuple[str, ...]:
    names = pick(description, "channel_names", "modality", "modalities")
    if isinstance(names, dict):
        names = [names[key] for key in sorted(names, key=lambda key: whole_number(key) or 0)]
    return tuple(map(clean, names if isinstance(names, list) else [names] if names else []))


def _names(cases: Iterable[Case]) -> tuple[str, ...]:
    return tuple(sorted({case.name for case in cases}))


def _by_name(cases: Iterable[Case], findings: Findings) -> dict[str, Case]:
    first: dict[str, Case] = {}
    for case in cases:
        other = first.setdefault(name_key(case.name), case)
        if other is not case and other.images == case.images:
            findings.faults.append(f"Case {case.name} ({case.images[0]}) is listed twice. Remove one entry.")
        elif other is not case:
            findings.faults.append(
                f"{other.images[0]} and {case.images[0]} both have the case name '{case.name}'. Rename or remove one."
            )
    return {case.name: case for case in sorted(first.values(), key=lambda case: case.name)}


def _warn_of_unlisted(folder: Path, manifest: Manifest, findings: Findings) -> None:
    images = _entry_named(folder, "imagesTr")
    listed = {name_key(case_name(image)) for side in manifest.sides.values() for case in side for image in case.images}
    files = list_volumes(images) if images and images.is_dir() else []
    if unlisted := [file.name for file in files if name_key(case_name(file)) not in listed]:
        findings.warnings.append(f"dataset.json does not list {some(unlisted)} in {images}, so they are not used.")


def _image_and_label_folders(root: Path) -> tuple[Path, Path]:
    for image_name, label_name in _FOLDER_PAIRS:
        images, labels = _entry_named(root, image_name), _entry_named(root, label_name)
        if images and labels:
            return images, labels
        if images or labels:
            raise missing_path(root / (label_name if images else image_name), "The folder")
    inside = [entry.name for entry in list_folder(root)]
    raise UserError(
        f"{root} has neither imagesTr and labelsTr folders nor images and labels folders; it holds "
        f"{some(inside) or 'nothing'}. Set data.root to the folder that has them, or to a CSV or JSON manifest."
    )


def _paired_cases(root: Path, declared_channels: int, findings: Findings) -> list[Case]:
    image_folder, label_folder = _image_and_label_folders(root)
    images = list_volumes(image_folder)
    label_files = _by_name((Case(case_name(file), (file,)) for file in list_volumes(label_folder)), findings)
    labels = {name_key(name): case.images[0] for name, case in label_files.items()}
    # The labels tell whether scan_0001 is a case, or the second channel of "scan".
    suffixed = [image for image in images if split_channel(image)[1] is not None]
    has_channel_files = any(name_key(split_channel(image)[0]) in labels for image in suffixed)
    channel_files = {image for image in suffixed if has_channel_files and name_key(case_name(image)) not in labels}
    cases = [Case(case_name(image), (image,)) for image in images if image not in channel_files]
    groups = _channel_groups(sorted(channel_files))
    counts = sorted(max(group) + 1 for group in groups)
    cases += [_channel_case(group, declared_channels or counts[len(counts) // 2]) for group in groups]

    cases = [replace(case, label=labels.get(name_key(case.name))) for case in cases]
    findings.faults += [
        f"The label {label} has no image in {image_folder}. Add one of the same name, or remove the label."
        for label in sorted(set(labels.values()) - {case.label for case in cases})
    ]
    return cases


def _channel_groups(files: Iterable[Path]) -> list[dict[int, Path]]:
    """Files by channel, for each case. A channel given twice starts a group of its own, and so a name clash."""
    groups: dict[tuple[Path, str], list[dict[int, Path]]] = {}
    for file in files:
        name, channel = split_channel(file)
        same_name = groups.setdefault((file.parent, name_key(name)), [{}])
        if channel in same_name[0]:
            same_name.append({channel or 0: file})
        else:
            same_name[0][channel or 0] = file
    return [group for same_name in groups.values() for group in same_name]


def _channel_case(group: dict[int, Path], channels: int) -> Case:
    name = split_channel(group[min(group)])[0]
    if list(group) == [0] and _holds(group[0], channels):
        return Case(name, (group[0],))
    return Case(name, channel_paths(group, channels))


def _holds(file: Path, channels: int) -> bool:
    """Whether one file has all the channels by itself."""
    with suppress(UserError):
        return channels == 1 or open_volume(file, ReadOptions("sform", max_voxels=2**63)).channels == channels
    return False


def _listed_inputs(path: Path, channel_names: Sequence[str]) -> list[Case]:
    findings = Findings()
    manifest, _ = _read_manifest(path, findings)
    findings.raise_faults(path)
    cases = manifest.sides["test"] or manifest.sides["train"] + manifest.sides["val"]
    if not cases:
        raise UserError(f"{path} lists no scans. Give the folder that holds them.")
    order = _channel_order(path, manifest.channel_names, channel_names)
    return [
        Case(
            case.name,
            tuple(case.images[i] for i in order) if len(order) == len(case.images) else case.images,
            case.label,
        )
        for case in cases
    ]


def _channel_order(path: Path, listed: Sequence[str], trained: Sequence[str]) -> list[int]:
    """The column of each of the network's channels, or nothing where the columns are to be taken as they come."""
    columns, wanted = ([field_key(name) for name in names] for names in (listed, trained))
    if sorted(set(columns)) == sorted(wanted):
        return [columns.index(name) for name in wanted]
    if any(column != name and column in wanted for column, name in zip(columns, wanted, strict=False)):
        raise UserError(
            f"{path} has the channels {some(listed)}, and the network takes {some(trained)}. "
            "Give the columns those names."
        )
    return []


def _scans_in(folder: Path) -> list[Path]:
    files = list_volumes(folder)
    if not files:
        inner = [entry.name for entry in list_folder(folder) if entry.is_dir()]
        fix = f"Give one of its {counted(len(inner), 'folder')}: {some(inner)}." if inner else "Check the path."
        raise UserError(f"{folder} holds no {EXTENSIONS} files. {fix}")
    return files


def _grouped_inputs(files: list[Path], channels: int) -> list[Case]:
    # A shell pattern gives both halves of a pair.
    headers = {file.with_name(case_name(file)) for file in files if volume_kind(file) == "hdr"}
    files = [file for file in files if volume_kind(file) != "img" or file.with_name(case_name(file)) not in headers]
    cases = [Case(case_name(file), (file,)) for file in files if split_channel(file)[1] is None]
    groups = _channel_groups(file for file in files if split_channel(file)[1] is not None)
    # Several names that all have _0000 to _000N have channels, even if the network takes another number of them.
    are_channels = len(groups) > 1 and all(sorted(group) == list(range(len(groups[0]))) for group in groups)
    for group in groups:
        if not are_channels and list(group) != [0] and all(_holds(file, channels) for file in group.values()):
            # Each is a whole scan, so the numbers count cases and not channels.
            cases += [Case(case_name(file), (file,)) for file in group.values()]
        else:
            cases.append(_channel_case(group, channels))
    return cases
