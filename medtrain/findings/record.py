"""The findings of a run: whatever is shown while it is open is also kept in its `findings.json`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from medtrain.errors import UserError
from medtrain.findings.codes import Code
from medtrain.findings.finding import Finding, Findings
from medtrain.findings.views import listeners, read_findings, show, write_findings


class Record:
    def __init__(self, accept: Iterable[str] | None) -> None:
        self.accept = accept
        self.is_resumed = False
        self.findings = Findings(accept)
        self._folder: Path | None = None

    def add(self, findings: Iterable[Finding]) -> None:
        known = len(list(self.findings))
        self.findings.extend(findings)
        if self._folder and len(list(self.findings)) > known:
            with suppress(OSError):  # A full disk may cost a warning, but not the run.
                write_findings(self._folder, self.findings)

    def keep_in(self, folder: Path) -> None:
        """Write the findings so far, and again with each new one. A run that resumes keeps its earlier ones."""
        stored = None
        if self.is_resumed:
            so_far, self.findings = self.findings, Findings(self.accept)
            with suppress(UserError):  # A damaged file is written anew.
                stored = read_findings(folder)
                self.findings.extend(each for each in stored if not each.stops)
            self.findings.extend(so_far)
        if stored != list(self.findings):
            write_findings(folder, self.findings)
        self._folder = folder


_open: list[Record] = []


@contextmanager
def recording(accept: Iterable[str] | None) -> Iterator[Record]:
    record = Record(accept)
    _open.append(record)
    listeners.append(record.add)
    try:
        yield record
    finally:
        listeners.remove(record.add)
        _open.remove(record)


def stop(code: Code, message: str, remedy: str = "") -> None:
    """Raise `Refused` at once, unless the open run accepts the code."""
    findings = Findings(_open[-1].accept if _open else None)
    findings.add(code, message, remedy)
    findings.raise_refusals()
    show(findings)


def is_resuming() -> bool:
    return bool(_open) and _open[-1].is_resumed
