"""A finding, and their collection in one pass, so that nobody has to fix a dataset one run at a time."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from medtrain.errors import UserError
from medtrain.findings.codes import Code, Outcome, accepted_codes
from medtrain.text import counted

_SEVERITIES = {Outcome.FAULT: "error", Outcome.REFUSED: "error", Outcome.WARNED: "warning", Outcome.PUT_RIGHT: "info"}


@dataclass(frozen=True)
class Finding:
    code: Code
    message: str
    """What was seen, with the evidence, in whole sentences."""
    remedy: str = ""
    case: str | None = None
    accepted: bool = False
    """Whether it would stop the work, and the user has said to go on."""

    @property
    def severity(self) -> str:
        return "accepted" if self.accepted else _SEVERITIES[self.code.outcome]

    @property
    def stops(self) -> bool:
        return self.severity == "error"

    @property
    def text(self) -> str:
        """Without the case, for a place that shows it already."""
        return f"{self.message} {self.remedy}".strip()

    def __str__(self) -> str:
        if self.case is None:
            return self.text
        # As a case or in a path, since a short name may also be a word or a number of the sentence.
        is_named = re.search(rf"(?:[Cc]ase |/){re.escape(self.case)}(?![^\W_])", self.message)
        return self.text if is_named else f"Case {self.case}: {self.text}"


class Refused(UserError):
    """Findings have stopped the work. It carries all that were made, so that they can be stored."""

    def __init__(self, message: str, findings: Iterable[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = tuple(findings)


class Findings:
    """Each finding once, in the order in which they were made. Those with a code in `accept` stop nothing."""

    def __init__(self, accept: Iterable[str] | None = None) -> None:
        self._accept = accepted_codes(accept)
        self._made: dict[Finding, None] = {}

    def __iter__(self) -> Iterator[Finding]:
        return iter(self._made)

    def add(self, code: Code, message: str, remedy: str = "", case: str | None = None) -> None:
        self.extend([Finding(code, message, remedy, case)])

    def fault(self, message: str, case: str | None = None) -> None:
        """For input that the work cannot go on with. The message names the cause and the fix."""
        self.add(Code.BAD_INPUT, message, case=case)

    def extend(self, findings: Iterable[Finding], case: str | None = None) -> None:
        """`case` is given to those that have none."""
        for finding in findings:
            accepted = finding.accepted or (finding.code in self._accept and finding.code.outcome is Outcome.REFUSED)
            self._made[replace(finding, case=finding.case or case, accepted=accepted)] = None

    @contextmanager
    def collecting(self, case: str | None = None) -> Iterator[None]:
        """Record a `UserError` as a finding, and go on after the block."""
        try:
            yield
        except Refused as error:
            self.extend(error.findings, case)
        except UserError as error:
            self.fault(str(error), case)

    @property
    def refusals(self) -> list[Finding]:
        return [finding for finding in self if finding.stops]

    def raise_refusals(self, source: object = None, accept_by: str = "data.accept=[{}]") -> None:
        """Raise `Refused` if any finding stops the work. `accept_by` is how this command takes codes."""
        refusals = list(dict.fromkeys(map(str, self.refusals)))
        if not refusals:
            return
        lines = refusals
        if source is not None:
            lines = [f"Found {counted(len(refusals), 'fault')} in {source}:", *(f"  - {each}" for each in refusals)]
            lines += [f"Warning: {each}" for each in self if each.severity == "warning"]
        if codes := sorted({str(each.code) for each in self if each.code.outcome is Outcome.REFUSED}):
            lines.append(f"If this is as you mean it, go on with {accept_by.format(','.join(codes))}.")
        raise Refused("\n".join(lines), self)
