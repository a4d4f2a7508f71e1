"""What the doctor found, and how it is shown."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from medtrain import console

_STYLES = {"ok": "green", "note": "yellow", "FAIL": "bold red"}
_LISTED = 4


@dataclass(frozen=True)
class Verdict:
    grade: Literal["ok", "note", "FAIL"]
    topic: str
    text: str
    fix: str = ""


def show(verdicts: Iterable[Verdict]) -> None:
    for verdict in verdicts:
        console.say(f"{verdict.grade:<5} {verdict.topic}: {verdict.text}", style=_STYLES[verdict.grade])
        if verdict.fix:
            console.say(f"      Fix: {verdict.fix}")


def some_of(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:_LISTED]) + (f" and {len(listed) - _LISTED} more" if len(listed) > _LISTED else "")
