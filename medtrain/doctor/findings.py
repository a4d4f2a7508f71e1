"""What the doctor found, and how it is shown."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from medtrain import console

_STYLES = {"ok": "green", "note": "yellow", "FAIL": "bold red"}
_LISTED = 4


@dataclass(frozen=True)
class Finding:
    grade: Literal["ok", "note", "FAIL"]
    topic: str
    text: str
    fix: str = ""


def show(findings: Iterable[Finding]) -> None:
    for finding in findings:
        console.say(f"{finding.grade:<5} {finding.topic}: {finding.text}", style=_STYLES[finding.grade])
        if finding.fix:
            console.say(f"      Fix: {finding.fix}")


def some_of(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:_LISTED]) + (f" and {len(listed) - _LISTED} more" if len(listed) > _LISTED else "")
