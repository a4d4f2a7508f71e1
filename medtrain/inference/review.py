"""`review.csv`: a row for each mask in a folder, the worst first, with the reasons to look at it and its volumes."""

import csv
import io
import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from medtrain.files import folder_locked, write_text, writing_out
from medtrain.text import TEXT_MARK, as_cell

FIRST_COLUMNS = ["case", "warnings", "expected_dice"]
VOLUME_SUFFIX = "_ml"

Cells = dict[str, str]


@dataclass(frozen=True)
class Findings:
    """What there is to say of one case."""

    warnings: tuple[str, ...] = ()
    millilitres: Mapping[str, float] = field(default_factory=dict)
    """By label; empty if there is no mask to measure."""
    expected_dice: float | None = None


class ReviewTable:
    """Its rows always describe the masks that lie beside it, whichever commands wrote them and however they ended.

    So a command withdraws the rows of the masks that it is about to replace, and adds theirs when it is done.
    """

    def __init__(self, folder: Path, labels: Iterable[str]) -> None:
        self._folder = folder
        self._volume_columns = {label: as_cell(label + VOLUME_SUFFIX) for label in labels}
        # A table of the user's own that has this name is left alone.
        names = itertools.chain(["review.csv"], (f"review-{number}.csv" for number in itertools.count(2)))
        self.path = next(folder / name for name in names if _read(folder / name) is not None)

    def measured(self) -> dict[str, str]:
        """The warnings of each case that has a row with all its volumes."""
        return {
            case: row["warnings"].removeprefix(TEXT_MARK)
            for case, row in (_read(self.path) or {}).items()
            if all(row.get(column) for column in self._volume_columns.values())
        }

    def withdraw(self, cases: Collection[str]) -> None:
        if self.path.exists():
            self._update(set(map(_as_written, cases)), {})

    def add(self, findings: Mapping[str, Findings]) -> None:
        self._update((), {_as_written(case): self._cells(case, each) for case, each in findings.items()})

    def _cells(self, case: str, findings: Findings) -> Cells:
        volumes = {self._volume_columns[label]: f"{volume:.6g}" for label, volume in findings.millilitres.items()}
        dice = "" if findings.expected_dice is None else f"{findings.expected_dice:.4f}"
        warnings = as_cell(" ".join(findings.warnings))
        return {"case": as_cell(case), "warnings": warnings, "expected_dice": dice, **volumes}

    def _update(self, removed: Collection[str], added: Mapping[str, Cells]) -> None:
        # Jobs of an array may share the folder, each with scans of its own.
        with writing_out(self._folder), folder_locked(self._folder):
            rows = {case: row for case, row in (_read(self.path) or {}).items() if case not in removed} | dict(added)
            in_use = [column for row in rows.values() for column, cell in row.items() if cell]
            text = io.StringIO()
            columns = dict.fromkeys([*FIRST_COLUMNS, *self._volume_columns.values(), *in_use])
            writer = csv.DictWriter(text, list(columns), extrasaction="ignore")
            writer.writeheader()
            writer.writerows(sorted((rows[case] for case in sorted(rows)), key=_expected_dice))
            write_text(self.path, text.getvalue())


def _expected_dice(row: Cells) -> float:
    """A case that has none, such as one that failed, needs a look before all others."""
    try:
        return float(row["expected_dice"])
    except ValueError:
        return -1.0


def _as_written(case: str) -> str:
    """A file's name may hold bytes that are no UTF-8."""
    return case.encode(errors="backslashreplace").decode()


def _read(path: Path) -> dict[str, Cells] | None:
    """The rows by case, or `None` for a file that medtrain did not write."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            header, *lines = list(csv.reader(stream)) or [FIRST_COLUMNS]
    except FileNotFoundError:
        return {}
    except (IsADirectoryError, PermissionError, UnicodeDecodeError, csv.Error):
        return None
    if header[: len(FIRST_COLUMNS)] != FIRST_COLUMNS:
        return None
    whole = [line for line in lines if len(line) == len(header)]
    return {line[0].removeprefix(TEXT_MARK): dict(zip(header, line, strict=True)) for line in whole}
