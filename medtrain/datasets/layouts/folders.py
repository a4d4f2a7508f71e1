"""A folder of scans beside a folder of labels, and the names that pair them."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from medtrain.config.schema import DataConfig
from medtrain.datasets.dataset import Case
from medtrain.datasets.layouts.known import proposal
from medtrain.datasets.locate import channel_paths, missing_path, split_channel
from medtrain.errors import UserError
from medtrain.findings import Code, Findings
from medtrain.imaging.filenames import (
    case_name,
    holds_dicom,
    is_folder,
    list_folder,
    list_volumes,
    name_key,
    skipped_images,
)
from medtrain.imaging.formats.base import ReadOptions
from medtrain.imaging.formats.registry import open_volume
from medtrain.text import some

_FOLDER_PAIRS = (("imagesTr", "labelsTr"), ("images", "labels"))
_ROLE = "seg|segmentation|masks?|labels?|lbl|gt|img|image|vol|volume"
_ROLE_AFFIX = re.compile(rf"^(?:{_ROLE})[_.-]|[_.-](?:{_ROLE})$")


def pairing_key(name: str) -> str:
    """What `case7`, `case7_seg` and `image-case7` have in common."""
    return _ROLE_AFFIX.sub("", name_key(name))


def entry_named(folder: Path, name: str) -> Path | None:
    matches = [entry for entry in list_folder(folder) if name_key(entry.name) == name_key(name)]
    return min(matches, key=lambda entry: entry.name != name, default=None)


def by_name(cases: Iterable[Case], findings: Findings) -> dict[str, Case]:
    first: dict[str, Case] = {}
    for case in cases:
        other = first.setdefault(name_key(case.name), case)
        if other is not case and other.images == case.images:
            findings.fault(f"Case {case.name} ({case.paths[0]}) is listed twice. Remove one entry.")
        elif other is not case:
            findings.fault(
                f"{other.paths[0]} and {case.paths[0]} both have the case name '{case.name}'. Rename or remove one."
            )
    return {case.name: case for case in sorted(first.values(), key=lambda case: case.name)}


def with_chosen_series(
    cases: Iterable[Case], channel_names: Sequence[str], config: DataConfig, findings: Findings
) -> list[Case]:
    """Where a DICOM folder holds several series, the one for its channel. A case with no clear choice is a fault."""
    chosen = []
    for case in cases:
        with findings.collecting():
            if any(map(is_folder, case.images)):
                from medtrain.datasets.layouts.dicom_export import choose_series

                case = choose_series(case, channel_names, config.series or {})
            chosen.append(case)
    return chosen


def folder_pair(root: Path) -> tuple[Path, Path] | None:
    """The folders of scans and of labels."""
    for image_name, label_name in _FOLDER_PAIRS:
        images, labels = entry_named(root, image_name), entry_named(root, label_name)
        if images and labels:
            return images, labels
    return None


def no_layout(root: Path) -> UserError:
    for names in _FOLDER_PAIRS:
        for present, absent in (names, names[::-1]):
            if entry_named(root, present):
                return UserError(f"{missing_path(root / absent, 'The folder')}{proposal(root)}")
    inside = [entry.name for entry in list_folder(root)]
    return UserError(
        f"{root} has neither imagesTr and labelsTr folders nor images and labels folders; it holds "
        f"{some(inside) or 'nothing'}. Set data.root to the folder that has them, or to a CSV or JSON manifest, or "
        f"describe the files with data.images and data.masks.{proposal(root)}"
    )


def paired_cases(image_folder: Path, label_folder: Path, declared_channels: int, findings: Findings) -> list[Case]:
    for skipped in (*skipped_images(image_folder), *skipped_images(label_folder)):
        findings.add(Code.FILES_LEFT_OUT, skipped)
    label_files = by_name((Case(case_name(file), (file,)) for file in list_volumes(label_folder)), findings)
    labels = {name_key(name): case.images[0] for name, case in label_files.items()}
    images = list_volumes(image_folder)
    taken = {name_key(case_name(image)) for image in images}
    series = [entry for entry in list_folder(image_folder) if entry.is_dir() and name_key(entry.name) not in taken]
    images += [folder for folder in series if (not taken or name_key(folder.name) in labels) and holds_dicom(folder)]
    labels = _named_like_images(labels, images)
    # The labels tell whether scan_0001 is a case, or the second channel of "scan".
    suffixed = [image for image in images if split_channel(image)[1] is not None]
    has_channel_files = any(name_key(split_channel(image)[0]) in labels for image in suffixed)
    channel_files = {image for image in suffixed if has_channel_files and name_key(case_name(image)) not in labels}
    cases = [Case(case_name(image), (image,)) for image in images if image not in channel_files]
    groups = channel_groups(sorted(channel_files))
    counts = sorted(max(group) + 1 for group in groups)
    cases += [channel_case(group, declared_channels or counts[len(counts) // 2]) for group in groups]

    cases = [replace(case, label=labels.get(name_key(case.name))) for case in cases]
    for label in sorted(set(labels.values()) - {case.label for case in cases}):
        findings.fault(
            f"The label {label} has no image in {image_folder}. Add one of the same name, or remove the label."
        )
    return cases


def _named_like_images(labels: dict[str, Path], images: list[Path]) -> dict[str, Path]:
    """A label such as `case7_seg` goes under the name of its scan, unless that is in doubt."""
    names = {name_key(name) for image in images for name in (case_name(image), split_channel(image)[0])}
    candidates: dict[str, list[str]] = {}
    for name in sorted(names - labels.keys()):
        candidates.setdefault(pairing_key(name), []).append(name)
    renamed: dict[str, Path] = {}
    for name, file in labels.items():
        found = [] if name in names else candidates.get(pairing_key(name), [])
        renamed[found[0] if len(found) == 1 and found[0] not in renamed else name] = file
    return renamed


def channel_groups(files: Iterable[Path]) -> list[dict[int, Path]]:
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


def channel_case(group: dict[int, Path], channels: int) -> Case:
    name = split_channel(group[min(group)])[0]
    if list(group) == [0] and holds(group[0], channels):
        return Case(name, (group[0],))
    return Case(name, channel_paths(group, channels))


def holds(file: Path, channels: int) -> bool:
    """Whether one file has all the channels by itself."""
    with suppress(UserError):
        return channels == 1 or open_volume(file, ReadOptions("sform", max_voxels=2**63)).channels == channels
    return False
