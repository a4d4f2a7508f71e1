"""Findings on the console and in `findings.json`."""

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from medtrain.errors import UserError
from medtrain.files import read_json, write_json
from medtrain.findings.codes import Code
from medtrain.findings.finding import Finding
from medtrain.text import counted

FILE_NAME = "findings.json"
MOST_SHOWN = 20
"""Of one code."""
_TITLES = {"error": "Refused", "accepted": "Accepted", "warning": "Warning", "info": "Note"}
listeners: list[Callable[[list[Finding]], None]] = []
"""Each gets all that is given to `show`."""


def show(findings: Iterable[Finding]) -> None:
    # Imported here, so that an exported bundle does not need the console's library.
    from medtrain import console

    findings = list(findings)
    for listener in listeners:
        listener(findings)
    counts: Counter[Code] = Counter()
    for finding in findings:
        counts[finding.code] += 1
        if counts[finding.code] <= MOST_SHOWN:
            style = None if finding.severity == "info" else "yellow"
            console.say(f"{_TITLES[finding.severity]}: {finding} [{finding.code}]", style=style)
    for code, count in counts.items():
        if count > MOST_SHOWN:
            console.say(f"Not shown: {counted(count - MOST_SHOWN, 'more finding')} with the code {code}.")


def warn(code: Code, message: str, remedy: str = "", case: str | None = None) -> None:
    """Show one finding at once."""
    show([Finding(code, message, remedy, case)])


def to_json(finding: Finding) -> dict[str, Any]:
    return {
        "code": str(finding.code),
        "severity": finding.severity,
        "case": finding.case,
        "message": finding.message,
        "remedy": finding.remedy,
    }


def from_json(stored: dict[str, Any]) -> Finding:
    code, accepted = Code[stored["code"].upper()], stored["severity"] == "accepted"
    return Finding(code, stored["message"], stored["remedy"], stored["case"], accepted)


def write_findings(folder: Path, findings: Iterable[Finding]) -> None:
    write_json(folder / FILE_NAME, [to_json(finding) for finding in findings])


def read_findings(folder: Path) -> list[Finding]:
    """None for a folder that has no such file, as that of an earlier release."""
    path = folder / FILE_NAME
    if not path.exists():
        return []
    try:
        return [from_json(stored) for stored in read_json(path)]
    except (AttributeError, KeyError, TypeError):
        raise UserError(f"{path} is not a list of findings that this medtrain knows. Move it away.") from None
