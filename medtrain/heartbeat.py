"""This process's sign of progress. Long loops call `beat`, so the watchdog can tell slow from stuck."""

import time

_last_beat = time.monotonic()


def beat() -> None:
    global _last_beat
    _last_beat = time.monotonic()


def quiet_seconds() -> float:
    return time.monotonic() - _last_beat
