"""Cases listed in a CSV file or a JSON datalist, as Decathlon and MONAI write one."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from medtrain.datasets.dataset import Case
from medtrain.datasets.locate import Locator, split_channel
from medtrain.datasets.records import (
    CASE_COLUMNS,
    SUBJECT_COLUMNS,
    by_field,
    clean,
    field_key,
    find_field,
    pick,
    read_table,
    whole_number,
)
from medtrain.errors import UserError, suggest
from medtrain.files import read_json
from medtrain.findings import Code, Findings
from medtrain.imaging.filenames import case_name, is_dicom, name_key, volume_kind
from medtrain.imaging.masks import MaskFile

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", ".json")
SIDES = {
    **dict.fromkeys(("training", "train"), "train"),
    **dict.fromkeys(("validation", "val", "valid"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_LABEL_FIELDS = [
    f"{name}{ending}" for name in ("label", "labels", "segmentation", "seg", "mask") for ending in ("", "path", "file")
]
_IMAGE_TITLE = re.compile(r"(?:image|img|channel)s?(?:[\s_.-]*(?:path|file(?:name)?)s?)?[\s_.-]*(.*)", re.IGNORECASE)
_MASK_WORDS = re.compile("label|mask|seg|truth")
_MASK_TITLE = re.compile(
    r"(?:label|mask|segmentation|seg)[\s_.-]+(.+)|(.+?)[\s_.-]+(?:label|mask|seg\w*)", re.IGNORECASE
)
_NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")


@dataclass(frozen=True)
class Manifest:
    sides: dict[str, list[Case]]
    """The cases under "train", "val" and "test"; those that are given no side train."""
    channel_names: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Entry:
    side: str
    name: str | None
    images: tuple[Path, ...]
    masks: tuple[MaskFile, ...]
    subject: str | None
    fold: int | None


def read_manifest(path: Path, findings: Findings) -> tuple[Manifest, dict[str, Any]]:
    """The cases that a file lists, and its other fields."""
    if path.suffix.lower() not in MANIFEST_SUFFIXES:
        raise UserError(f"{path} is neither a dataset folder nor a manifest. Give a folder, a .csv or a .json file.")
    if path.suffix.lower() != ".json":
        return read_csv_manifest(path, findings), {}
    content = read_json(path)
    return read_datalist(path, content, findings), by_field(content) if isinstance(content, dict) else {}


def read_csv_manifest(path: Path, findings: Findings) -> Manifest:
    table = read_table(path, _is_header, "the columns image and label, and optionally case, subject and fold")
    locator, entries = Locator(path.parent), []
    columns, structures = _file_columns(path, table.titles, list(table.rows.values()), locator, findings)
    for line, row in table.rows.items():
        where = f"{path}, line {line}"
        with findings.collecting():
            images = [file for column in columns for file in _files_in(row[column])]
            entries.append(_entry(where, _side(where, row), images, row, locator, structures))
    is_named = all(name and not name.isdigit() for name in columns.values())
    return Manifest(_named_cases(entries), tuple(columns.values()) if is_named else ())


def read_datalist(path: Path, content: Any, findings: Findings) -> Manifest:
    """The cases in the parsed JSON of `path`; none if it lists none, like the `dataset.json` of nnU-Net v2."""
    locator, entries = Locator(path.parent), []
    for where, side, record in _records(path, content):
        with findings.collecting():
            fields = by_field(record) if isinstance(record, dict) else {"image": record}
            images = pick(fields, "image", "images", "img", "image_path")
            files = [file for cell in (images if isinstance(images, list) else [images]) for file in _files_in(cell)]
            entries.append(_entry(where, side, files, fields, locator, _structure_fields(record)))
    return Manifest(_named_cases(entries))


def _structure_fields(record: Any) -> dict[str, str]:
    if not isinstance(record, dict) or find_field(by_field(record), _LABEL_FIELDS):
        return {}
    with_files = [title for title, cell in record.items() if isinstance(cell, str) and volume_kind(Path(cell))]
    return _structure_titles({field_key(title): title for title in with_files})


def _structure_titles(titles: Mapping[str, str]) -> dict[str, str]:
    """The structure of each field that is titled like `label_liver` or `liver_mask`."""
    return {key: found[1] or found[2] for key, title in titles.items() if (found := _MASK_TITLE.fullmatch(title))}


def _records(path: Path, content: Any) -> Iterator[tuple[str, str, Any]]:
    if not isinstance(content, list | dict):
        raise UserError(f'{path} is not a datalist. Write it like {{"training": [{{"image": ..., "label": ...}}]}}.')
    sections: dict[str, Any] = {"training": content} if isinstance(content, list) else by_field(content)
    if isinstance(sections.get("dataset"), dict):  # nnU-Net v2 can list its files by case name.
        for name, record in sections["dataset"].items():
            yield f"{path}, case {name}", "train", {"case": name, **record} if isinstance(record, dict) else record
    for section, side in SIDES.items():
        records = sections.get(section) or []
        for number, record in enumerate(records if isinstance(records, list) else [records], start=1):
            if record:
                yield f"{path}, {section} entry {number}", side, record


def _is_header(keys: list[str]) -> bool:
    if any(re.search(r"(nii|hdr|nrrd|mh[ad]|mgz)(gz)?$", key) for key in keys):
        return False
    channels = [found[1] for key in keys if (found := _IMAGE_TITLE.fullmatch(key))]
    other_column = find_field(keys, [*_LABEL_FIELDS, *CASE_COLUMNS, *SUBJECT_COLUMNS])
    # One cell that merely starts with "image" may be a title above the table.
    return "" in channels or len(channels) > 1 or (other_column is not None and sum(map(bool, keys)) > 1)


def _file_columns(
    path: Path, titles: Mapping[str, str], rows: list[dict[str, str]], locator: Locator, findings: Findings
) -> tuple[dict[str, str], dict[str, str]]:
    """The name of each channel and of each structure, by column.

    Channels are the columns titled like images, else all that hold scans and not masks.
    """

    def names_files(key: str) -> bool:
        cells = [row[key] for row in rows if _text(row[key])]
        # A column of folders may be there for other reasons than to name DICOM series.
        may_be_series = _IMAGE_TITLE.fullmatch(titles[key]) or _MASK_TITLE.fullmatch(titles[key])
        return any(volume_kind(Path(cell)) or (may_be_series and is_dicom(locator.file(cell))) for cell in cells)

    label, case = find_field(titles, _LABEL_FIELDS), find_field(titles, CASE_COLUMNS)
    with_files = [key for key in titles if key not in (label, case) and names_files(key)]
    masks = [key for key in with_files if _MASK_WORDS.search(key)]
    scans = [key for key in with_files if key not in masks]
    columns = {key: found[1] for key in scans if (found := _IMAGE_TITLE.fullmatch(titles[key]))}
    columns = columns or {key: titles[key] for key in scans} or {key: "" for key in titles if key == "image"}
    if not columns:
        raise UserError(f"{path} has no column of scans. Add one named image, or image_<name> for each channel.")
    structures = {} if label else _structure_titles({key: titles[key] for key in masks})
    for key in with_files:
        if key in masks and key not in structures:
            findings.add(
                Code.COLUMN_UNUSED,
                f"The masks in the column '{titles[key]}' of {path} are not used. Give either one column named "
                "label, or a column label_<name> for each structure.",
            )
        elif key in scans and key not in columns:
            findings.add(
                Code.COLUMN_UNUSED,
                f"The column '{titles[key]}' of {path} is not used. If it holds scans, name it image_{key}; "
                f"if masks, label_{key}.",
            )
    if all(name.isdecimal() for name in columns.values()):
        columns = dict(sorted(columns.items(), key=lambda column: int(column[1])))
    return columns, structures


def _text(value: object) -> str | None:
    return None if clean(value).casefold() in _NO_VALUE else clean(value)


def _files_in(cell: object) -> list[str]:
    text = _text(cell)
    parts = [clean(part) for part in re.split("[;|,]", text or "")]
    return parts if all(volume_kind(Path(part)) for part in parts) else [text] if text else []


def _side(where: str, row: Mapping[str, str]) -> str:
    written = _text(pick(row, "split", "set")) or "train"
    if field_key(written) not in SIDES:
        raise UserError(f"{where} has the split '{written}'. {suggest(written, set(SIDES.values()))}")
    return SIDES[field_key(written)]


def _entry(
    where: str, side: str, images: list[str], fields: Mapping[str, Any], locator: Locator, structures: Mapping[str, str]
) -> _Entry:
    if not images:
        raise UserError(f"{where} names no image. Add its file, or remove the entry.")
    name, label, fold = (_text(pick(fields, *spellings)) for spellings in (CASE_COLUMNS, _LABEL_FIELDS, ["fold"]))
    if fold is not None and whole_number(fold) is None:
        raise UserError(f"{where} has the fold '{fold}'. Give a whole number, or -1 for a case that always trains.")
    if name is not None and re.search(r"^\.|[/\\\x00-\x1f]", name):
        raise UserError(f"{where} has the case name {name!r}, which cannot name a file. Drop slashes and leading dots.")
    cells = {structure: _text(fields[key]) for key, structure in structures.items()}
    masks = [MaskFile(locator.file(cell), structure) for structure, cell in cells.items() if cell]
    return _Entry(
        side,
        name and case_name(Path(name)),
        tuple(file for image in images for file in locator.channels(image)),
        (MaskFile(locator.file(label)),) if label else tuple(masks),
        _text(pick(fields, *SUBJECT_COLUMNS)),
        whole_number(fold),
    )


def _named_cases(entries: list[_Entry]) -> dict[str, list[Case]]:
    sides: dict[str, list[Case]] = {"train": [], "val": [], "test": []}
    # Test scans often reuse the training cases' file names in a folder of their own, so they are named apart.
    for is_test in (False, True):
        group = [entry for entry in entries if (entry.side == "test") == is_test]
        naming = _naming({entry.images for entry in group if entry.name is None})
        for entry in group:
            name = entry.name or naming(entry.images)
            sides[entry.side].append(Case(name, entry.images, None, entry.subject, entry.fold).with_masks(entry.masks))
    return sides


def _naming(scans: set[tuple[Path, ...]]) -> Callable[[tuple[Path, ...]], str]:
    """The plainest way to name cases after their files that tells them all apart."""
    namings: list[Callable[[tuple[Path, ...]], str]] = [
        _shared_name,
        lambda images: case_name(images[0]),
        lambda images: images[0].parent.name,
        lambda images: f"{images[0].parent.name}_{case_name(images[0])}",
        lambda images: f"{images[0].parent.parent.name}_{images[0].parent.name}",
    ]
    return next((name for name in namings if len({name_key(name(s)) for s in scans}) == len(scans)), _shared_name)


def _shared_name(images: tuple[Path, ...]) -> str:
    """`liver` for liver_0000, `brain_7` for brain_7_t1 with brain_7_t2, and the folder for T1 with FLAIR."""
    if len(images) == 1:
        name, channel = split_channel(images[0])
        return name if channel == 0 else case_name(images[0])
    words = zip(*(re.split("([_.-])", case_name(image)) for image in images), strict=False)
    shared = "".join(same[0] for same in takewhile(lambda column: len(set(column)) == 1, words))
    return shared.rstrip("_.-") or images[0].parent.name
