"""The scans that a prediction is given: files, folders, patterns and manifests."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from medtrain.config.schema import DataConfig
from medtrain.datasets.dataset import Case
from medtrain.datasets.layouts.folders import (
    by_name,
    channel_case,
    channel_groups,
    holds,
    with_chosen_series,
)
from medtrain.datasets.layouts.known import known_scans, proposal
from medtrain.datasets.layouts.manifest import MANIFEST_SUFFIXES, read_manifest
from medtrain.datasets.layouts.patterns import Patterns, pattern_cases, split_pattern
from medtrain.datasets.locate import missing_path, split_channel
from medtrain.datasets.records import field_key
from medtrain.errors import UserError
from medtrain.findings import Code, Finding, Findings, Refused
from medtrain.imaging.archives import is_archive
from medtrain.imaging.filenames import (
    EXTENSIONS,
    case_name,
    holds_dicom,
    is_dicom,
    list_folder,
    list_volumes,
    skipped_images,
    volume_kind,
)
from medtrain.text import counted, some

_UNNAMED = re.compile(r"(channel|image|img)?\d*")


def find_inputs(
    paths: Sequence[Path],
    channels: int,
    channel_names: Sequence[str] = (),
    config: DataConfig | None = None,
    findings: Findings | None = None,
) -> list[Case]:
    """The scans in name order, for a network that takes `channels` channels. What is passed over goes to `findings`.

    A case whose files are broken, too few or too many is returned all the same, so that it fails alone when read.
    A manifest whose columns have the network's `channel_names` may list them in any order. A folder is searched with
    the patterns in `config`, where they fit.
    """
    config, findings = config or DataConfig(), Findings() if findings is None else findings
    channel_names = _told_apart(channel_names, config)
    files: list[Path] = []
    cases: list[Case] = []
    for path in (path.absolute() for path in paths):
        if found := split_pattern(path):
            fitting = pattern_cases(found[0], Patterns({"image": found[1]}), findings)
            if not fitting:
                findings.fault(f"No scan fits {path}. Check the pattern.")
            cases += fitting
        elif not os.path.lexists(path):
            raise missing_path(path, "The input")
        elif path.is_dir():
            in_folder, loose = _in_folder(path, channel_names, config, findings)
            cases += in_folder
            files += loose
        elif path.suffix.lower() in MANIFEST_SUFFIXES:
            cases += _listed_inputs(path, channel_names)
        else:
            files.append(path)
    cases += _series_of(list(filter(is_dicom, files)), channel_names, config)
    cases += _grouped_inputs([file for file in dict.fromkeys(files) if not is_dicom(file)], channels)
    # A single folder with no clear choice of series stays as it is, and fails alone when it is read.
    for index, case in enumerate(cases):
        chosen = with_chosen_series([case], channel_names, config, findings if len(case.images) > 1 else Findings())
        cases[index] = chosen[0] if chosen else case
    named = by_name(dict.fromkeys(cases), findings)
    findings.raise_refusals(accept_by="--accept {}")
    return list(named.values())


def _told_apart(channel_names: Sequence[str], config: DataConfig) -> Sequence[str]:
    """nnU-Net names a channel after its normalisation, so a PET may be a second "CT". Such channels go by order."""
    if len(set(map(field_key, channel_names))) == len(channel_names):
        return channel_names
    given = list(config.series or config.images or ())
    return given if len(given) == len(channel_names) else [f"channel_{number}" for number in range(len(channel_names))]


def _in_folder(
    folder: Path, channel_names: Sequence[str], config: DataConfig, findings: Findings
) -> tuple[list[Case], list[Path]]:
    """The cases that a layout shows, or else the loose files."""
    if config.images and (cases := _by_patterns(folder, _patterns_of(config, channel_names), findings)):
        return cases, []
    zipped = [entry for entry in list_folder(folder) if is_archive(entry) and is_dicom(entry)]
    if zipped and not list_volumes(folder) and not holds_dicom(folder):
        return [], zipped
    for skipped in skipped_images(folder):
        findings.add(Code.FILES_LEFT_OUT, skipped)
    files = [file for file in list_volumes(folder) if not is_dicom(file)]
    # The loose files of a one-channel network are scans in their own right, whatever they are called.
    if not files or len(channel_names) > 1:
        patterns = known_scans(folder, channel_names) or _known_case(folder, channel_names)
        if patterns and (cases := _by_patterns(folder, patterns, findings)):
            return cases, []
    if files:
        if any(is_dicom(entry) and (entry.is_file() or holds_dicom(entry)) for entry in list_folder(folder)):
            message = f"The DICOM files in {folder} are passed over."
            findings.add(Code.FILES_LEFT_OUT, message, "Name their folder to predict them.")
        return [], files
    if holds_dicom(folder):
        from medtrain.datasets.layouts.dicom_export import DicomExport, selectors_for

        return DicomExport(folder, findings).scan_cases(selectors_for(config.series, channel_names)), []
    inner = [entry.name for entry in list_folder(folder) if entry.is_dir()]
    fix = f"Give one of its {counted(len(inner), 'folder')}: {some(inner)}." if inner else "Check the path."
    raise UserError(
        " ".join([f"{folder} holds no {EXTENSIONS} files. {fix}", *skipped_images(folder)]) + proposal(folder)
    )


def _known_case(folder: Path, channel_names: Sequence[str]) -> Patterns | None:
    """The patterns of the collection that a folder is one case of."""
    return known_scans(folder.parent, channel_names, within=folder) if os.access(folder.parent, os.R_OK) else None


def _patterns_of(config: DataConfig, channel_names: Sequence[str]) -> Patterns:
    images = list((config.images or {}).items())
    order = _channel_order("data.images", [name for name, _ in images], channel_names) or range(len(images))
    return Patterns(dict(images[position] for position in order), config.masks)


def _by_patterns(folder: Path, patterns: Patterns, findings: Findings) -> list[Case]:
    """The cases within a folder, which may be the root of the patterns or lie below it, as a case's own does."""
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 (keeps links)
    depth = max(len(Path(pattern).parts) for pattern in patterns.images.values())
    for root in [folder, *folder.parents][:depth]:
        if not os.access(root, os.R_OK):
            break
        found = Findings()
        cases = pattern_cases(root, patterns, found, within=folder)
        cases = [
            case for case in cases if any(image.is_relative_to(folder) and image.exists() for image in case.images)
        ]
        if cases or found.refusals:
            findings.extend(found if root == folder else found.refusals)
            return cases
    return []


def _series_of(files: list[Path], channel_names: Sequence[str], config: DataConfig) -> list[Case]:
    """A case for each series that the files belong to: a shell pattern gives every slice."""
    if not files:
        return []
    from medtrain.datasets.layouts.dicom_export import file_cases, selectors_for

    return file_cases(files, selectors_for(config.series, channel_names))


def _listed_inputs(path: Path, channel_names: Sequence[str]) -> list[Case]:
    findings = Findings()
    manifest, _ = read_manifest(path, findings)
    findings.raise_refusals(path)
    cases = manifest.sides["test"] or manifest.sides["train"] + manifest.sides["val"]
    if not cases:
        raise UserError(f"{path} lists no scans. Give the folder that holds them.")
    order = _channel_order(path, manifest.channel_names, channel_names)
    return [
        replace(case, images=tuple(case.images[i] for i in order)) if len(order) == len(case.images) else case
        for case in cases
    ]


def _channel_order(source: object, listed: Sequence[str], trained: Sequence[str]) -> list[int]:
    """Where each of the network's channels is listed, or nothing if they are to be taken as they come.

    That is so only where names can say nothing: there is one channel, or those of either side are mere numbers.
    """
    given, wanted = ([field_key(name) for name in names] for names in (listed, trained))
    if sorted(set(given)) == sorted(wanted):
        return [given.index(name) for name in wanted]
    are_named = all(not all(map(_UNNAMED.fullmatch, names)) and len(names) > 1 for names in (given, wanted))
    if are_named or any(own != name and own in wanted for own, name in zip(given, wanted, strict=False)):
        message = f"{source} has the channels {some(listed)}, and the network takes {some(trained)}."
        finding = Finding(Code.CHANNEL_NAMES, message, "Give them those names.")
        raise Refused(finding.text, [finding])
    return []


def _grouped_inputs(files: list[Path], channels: int) -> list[Case]:
    # A shell pattern gives both halves of a pair.
    headers = {file.with_name(case_name(file)) for file in files if volume_kind(file) == "hdr"}
    files = [file for file in files if volume_kind(file) != "img" or file.with_name(case_name(file)) not in headers]
    cases = [Case(case_name(file), (file,)) for file in files if split_channel(file)[1] is None]
    groups = channel_groups(file for file in files if split_channel(file)[1] is not None)
    # Several names that all have _0000 to _000N have channels, even if the network takes another number of them.
    are_channels = len(groups) > 1 and all(sorted(group) == list(range(len(groups[0]))) for group in groups)
    for group in groups:
        if not are_channels and list(group) != [0] and all(holds(file, channels) for file in group.values()):
            # Each is a whole scan, so the numbers count cases and not channels.
            cases += [Case(case_name(file), (file,)) for file in group.values()]
        else:
            cases.append(channel_case(group, channels))
    return cases
