"""Tables with a row for each case, which medtrain writes again and people add to in a spreadsheet."""

import csv
import io
import itertools
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from medtrain.errors import UserError
from medtrain.files import read_text
from medtrain.text import TEXT_MARK

CASE = "case"
_DELIMITERS = ",;\t"

Cells = dict[str, str]
"""By column."""


@dataclass(frozen=True)
class CaseTable:
    """What the file holds now."""

    path: Path
    columns: list[str] = field(default_factory=list)
    rows: list[Cells] = field(default_factory=list)
    """Lines above the header are among them, as rows of no case."""

    @classmethod
    def open(cls, path: Path, columns: Sequence[str]) -> "CaseTable":
        """A file that lacks one of `columns` is someone else's and is left alone: the table is then `NAME-2.csv`."""
        paths = itertools.chain([path], (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2)))
        return next(table for each in paths if (table := _read(each, columns)))

    def by_case(self) -> dict[str, Cells]:
        """By `case_key`."""
        return {case_key(row[CASE]): row for row in reversed(self.rows) if row[CASE].strip()}

    def rewritten(self, columns: Sequence[str], rows: Iterable[Mapping[str, str]]) -> str:
        """The text of a table with medtrain's new `columns` and `rows`, and with all that people have added.

        Added cells stay with their case. If that has no row any more, they go to the end.
        """
        added_columns = [column for column in self.columns if column not in columns]
        added: dict[str, list[Cells]] = {}
        without_case = []
        for row in self.rows:
            cells = {column: row[column] for column in added_columns}
            if not row[CASE].strip():
                without_case.append(row)
            elif any(cells.values()):
                added.setdefault(case_key(row[CASE]), []).append({CASE: row[CASE], **cells})
        text = io.StringIO()
        writer = csv.DictWriter(text, [*columns, *added_columns])
        writer.writeheader()
        for new in rows:
            # Two readers may each have given the case a row.
            writer.writerows({**cells, **new} for cells in added.pop(case_key(new[CASE]), [{}]))
        writer.writerows([*itertools.chain.from_iterable(added.values()), *without_case])
        return text.getvalue()


def case_key(name: str) -> str:
    """What a case's name shares with its cell, after any spreadsheet has saved that."""
    written = name.encode(errors="backslashreplace").decode()
    return unicodedata.normalize("NFC", written).strip().lstrip(TEXT_MARK)


def _read(path: Path, columns: Sequence[str]) -> CaseTable | None:
    if not path.exists():
        return CaseTable(path)
    try:
        text = read_text(path)
    except UserError:
        return None
    if not text.strip():
        return CaseTable(path)
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):
            lines = list(csv.reader(io.StringIO(text.removeprefix(f"sep={delimiter}\n")), delimiter=delimiter))
            for position, line in enumerate(lines):
                if {CASE, *columns} <= {title.strip() for title in line}:
                    return _table(path, line, lines[:position], lines[position + 1 :])
    return None


def _table(path: Path, header: list[str], above: list[list[str]], below: list[list[str]]) -> CaseTable:
    """A column with no title, or with that of another, gets one of its own."""
    width = max(map(len, [header, *below]))
    titles: list[str] = []
    for number, title in enumerate(header + [""] * (width - len(header)), start=1):
        title = title.strip()
        while not title or title in titles:
            title = f"{title or 'column'} {number}"
        titles.append(title)
    rows = [dict(itertools.zip_longest(titles, line, fillvalue="")) for line in below if any(line)]
    for line in filter(any, above):
        last = next(title for title in reversed(titles) if title != CASE)
        rows.append(dict.fromkeys(titles, "") | {last: " ".join(filter(None, line))})
    return CaseTable(path, titles, rows)
