"""Surveys kept on disk, so that each rank and each later run need not read every voxel again."""

import hashlib
import json
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

from medtrain.data.dataset import Case, CaseStats
from medtrain.data.nifti import ReadOptions
from medtrain.data.survey import FailedSurvey, Survey, case_files, survey_case
from medtrain.errors import UserError
from medtrain.files import atomic_write

FORMAT = 1
"""Part of each memo's key. Raise it when reading or surveying a case gives another result."""


def remembered_survey(case: Case, options: ReadOptions, ignore: int | None, folder: Path) -> Survey | FailedSurvey:
    """`survey_case`, from a memo in `folder` if the case's files are untouched since. Faults are never kept."""
    try:
        memo = folder / f"{_key(case, options, ignore)}.memo"
    except (OSError, UserError):  # A file is missing, and the survey has the words for that.
        return survey_case(case, options, ignore)
    survey = _load(memo)
    if survey is not None:
        return survey
    fresh = survey_case(case, options, ignore)
    if isinstance(fresh, Survey):
        with suppress(OSError):  # A full or read-only cache costs only time.
            _store(memo, fresh)
    return fresh


def _key(case: Case, options: ReadOptions, ignore: int | None) -> str:
    # The change time and the inode catch a file replaced by one of the same size and modification time.
    states = [(str(file), file.stat()) for file in case_files(case)]
    files = [(name, state.st_size, state.st_mtime_ns, state.st_ctime_ns, state.st_ino) for name, state in states]
    return _checksum(json.dumps([FORMAT, case.name, len(case.images), files, astuple(options), ignore]).encode())


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _store(memo: Path, survey: Survey) -> None:
    content = json.dumps({"format": FORMAT, **vars(survey), "stats": vars(survey.stats)}).encode()
    memo.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(memo) as stream:
        stream.write(_checksum(content).encode() + b"\n" + content)


def _load(memo: Path) -> Survey | None:
    try:
        checksum, _, content = memo.read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != _checksum(content).encode():
        return None
    stored = json.loads(content)
    stats = stored["stats"]
    return Survey(
        CaseStats(
            stats["digest"],
            tuple(stats["shape"]),
            tuple(stats["spacing"]),
            {int(value): count for value, count in stats["label_voxels"].items()},
            tuple(map(tuple, stats["intensity_range"])),
            tuple(map(tuple, stats["foreground_sample"])),
            {int(value): tuple(centre) for value, centre in stats["label_centres"].items()},
        ),
        stored["scan_digest"],
        tuple(stored["notes"]),
    )
