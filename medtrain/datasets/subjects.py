"""Case names as other files spell them, and whose each case is: by a table, a BIDS name or a DICOM header."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from medtrain.datasets.dataset import Case
from medtrain.datasets.findings import Findings
from medtrain.datasets.locate import split_channel
from medtrain.datasets.records import CASE_COLUMNS, SUBJECT_COLUMNS, clean, find_field, pick, read_table, whole_number
from medtrain.errors import UserError
from medtrain.imaging.filenames import case_name, is_dicom, name_key
from medtrain.text import counted, some

_SUBJECT_IN_NAME = re.compile(r"(?<![^\W_])(sub-[^\W_]+|BraTS-[A-Z]+-\d{5}(?=-\d{3}))")
"""BIDS names, and those of BraTS from 2023 on, which end in the number of a visit."""
_NUMBERED_PREFIX = re.compile(r"\D*\d+(?=[\W_])")
"""`patient012` in `patient012_frame01`."""


class CaseNames:
    """Finds a case by its name, by its file's name or path, or by the number that a spreadsheet made of `007`."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_key = {name_key(name): name for name in names}
        self._by_number: dict[int | None, list[str]] = {}
        for name in self._by_key.values():
            self._by_number.setdefault(whole_number(name), []).append(name)

    def find(self, written: object) -> str | None:
        text = clean(written)
        file = Path(text.replace("\\", "/"))
        stem, channel = split_channel(file)
        for spelling in (text, case_name(file), stem if channel == 0 else text):
            if name_key(spelling) in self._by_key:
                return self._by_key[name_key(spelling)]
        number = whole_number(text)
        same_number = [] if number is None else self._by_number.get(number, [])
        return same_number[0] if len(same_number) == 1 else None


def with_subjects(cases: Mapping[str, Case], path: Path, findings: Findings) -> dict[str, Case]:
    """The cases with the subjects that a CSV file gives them. The file may list other cases too."""
    table = read_table(path, _is_header, "the columns case and subject")
    names = CaseNames(cases)
    subjects: dict[str, str] = {}
    for line, row in table.rows.items():
        name, subject = names.find(pick(row, *CASE_COLUMNS)), pick(row, *SUBJECT_COLUMNS)
        if name and subject and name_key(subjects.setdefault(name, subject)) != name_key(subject):
            findings.faults.append(
                f"{path}, line {line} gives case {name} the subject '{subject}', and an earlier line gives it "
                f"'{subjects[name]}'. Keep one."
            )
    if not subjects:
        raise UserError(f"{path} gives no case of this dataset a subject. The cases are named {some(cases, 3)}.")
    if unlisted := [name for name, case in cases.items() if name not in subjects and case.subject is None]:
        findings.warnings.append(
            f"{path} gives no subject for {counted(len(unlisted), 'case')} ({some(unlisted)}); each counts as its own."
        )
    return {name: replace(case, subject=subjects.get(name, case.subject)) for name, case in cases.items()}


def with_inferred_subjects(cases: Mapping[str, Case], findings: Findings) -> dict[str, Case]:
    """Cases with no subject get the one in their name, or else share one with those of their PatientID."""
    subjects, patients = {}, dict[str, list[str]]()
    for name, case in cases.items():
        if case.subject is not None:
            continue
        if found := _SUBJECT_IN_NAME.search(name):
            subjects[name] = found[0]
        elif patient := _patient_of(case):
            patients.setdefault(patient, []).append(name)
    if len(patients) == 1 and len(cases) > 1 and len(*patients.values()) == len(cases):
        findings.warnings.append(
            "All scans have one PatientID, as after anonymising, so each counts as its own subject. "
            "If a patient has several, set data.subjects."
        )
    else:
        # A patient goes by the name of their first case, so that the ID is in no message and no file.
        subjects |= {name: names[0] for names in patients.values() for name in names}
    return {name: replace(case, subject=subjects.get(name, case.subject)) for name, case in cases.items()}


def subjects_by_look(cases: Iterable[Case]) -> list[list[str]]:
    """Groups of cases that have no subject, and whose names begin alike up to the end of their first number."""
    groups: dict[str, list[str]] = {}
    for case in cases:
        if case.subject is None and (prefix := _NUMBERED_PREFIX.match(case.name)):
            groups.setdefault(name_key(prefix[0]), []).append(case.name)
    # A few large groups are sites or years, as in `site1_017`.
    if any(len(names) >= len(groups) for names in groups.values()):
        return []
    return [names for names in groups.values() if len(names) > 1]


def _patient_of(case: Case) -> str | None:
    if case.images and is_dicom(case.images[0]):
        from medtrain.imaging.formats.dicom.series import only_scan, series_at

        with suppress(UserError):  # Reading the scan will say what is wrong with it.
            return only_scan(case.images[0], series_at(case.images[0])).first.patient
    return None


def _is_header(keys: list[str]) -> bool:
    return bool(find_field(keys, CASE_COLUMNS) and find_field(keys, SUBJECT_COLUMNS))
