"""What a person sees. Only one rank of a job speaks, and users' text is never read as markup."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from medtrain import heartbeat

T = TypeVar("T")
PLAIN_LINE_SECONDS = 10

terminal = Console(markup=False, emoji=False, highlight=False)
if not terminal.is_terminal:
    terminal.width = 200  # A log file has no width to fit, so its rows are not folded.
log = logging.getLogger("medtrain")
log.setLevel(logging.INFO)
log.propagate = False
log.addHandler(logging.NullHandler())

_reports_errors: bool | None = None


def say(message: str, style: str | None = None) -> None:
    log.info(message)
    terminal.print(message, style=style, soft_wrap=True)


def warn(message: str) -> None:
    say(f"Warning: {message}", style="yellow")


@contextmanager
def silenced(silent: bool = True) -> Iterator[None]:
    was_silent = terminal.quiet
    terminal.quiet = was_silent or silent
    try:
        yield
    finally:
        terminal.quiet = was_silent


def claim_error(ours: bool) -> None:
    """Record whether this process, of all in the job, is the one to print why the job failed."""
    global _reports_errors
    _reports_errors = ours


def error_is_claimed() -> bool:
    return _reports_errors is not None


def report_error(message: str) -> None:
    stop_display()
    if _reports_errors is not False:
        # One write, so that another process's output cannot land in the middle.
        sys.stderr.write(f"medtrain: {message.rstrip()}\n")
        sys.stderr.flush()


def close() -> None:
    """Leave the terminal in order before an exit that skips Python's own clean-up."""
    stop_display()
    sys.stdout.flush()
    sys.stderr.flush()


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print rows under a header, the first column to the left and the rest to the right."""
    grid = Table(box=None, header_style="bold", pad_edge=False)
    for position, title in enumerate(header):
        grid.add_column(title, justify="right" if position else "left", overflow="fold")
    for row in rows:
        grid.add_row(*row)
    terminal.print(grid)


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"


class ProgressBar:
    """A live bar on a terminal, and a plain line every few seconds anywhere else."""

    _active: Progress | None = None

    def __init__(self, title: str, total: int, done: int = 0) -> None:
        self._title, self._done_at_start = title, done
        self.total = total  # It may be changed while the bar is open.
        self._started = self._last_line = time.monotonic()
        self._owns_display = False

    def __enter__(self) -> "ProgressBar":
        if terminal.is_terminal and not terminal.quiet:
            # A terminal takes one live display, so a bar opened inside another joins it.
            self._owns_display = ProgressBar._active is None
            ProgressBar._active = ProgressBar._active or _start_display()
            self._task = ProgressBar._active.add_task(
                self._title, total=self.total, completed=self._done_at_start, detail=""
            )
        return self

    def update(self, done: int, detail: str = "", force_line: bool = False) -> None:
        heartbeat.beat()
        now = time.monotonic()
        if ProgressBar._active is not None:
            ProgressBar._active.update(self._task, completed=done, total=self.total, detail=detail)
        elif force_line or now - self._last_line >= PLAIN_LINE_SECONDS:
            self._last_line = now
            parts = [f"{self._title} {done}/{self.total}", detail]
            if done > self._done_at_start:
                left = (now - self._started) / (done - self._done_at_start) * (self.total - done)
                parts.append(f"{clock(left)} left")
            terminal.print("  ".join(filter(None, parts)), soft_wrap=True)

    def __exit__(self, *_: object) -> None:
        if ProgressBar._active is not None:
            ProgressBar._active.remove_task(self._task)
        if self._owns_display:
            stop_display()


def _start_display() -> Progress:
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        TimeRemainingColumn(),
        console=terminal,
        transient=True,
        refresh_per_second=4,
    )
    display.start()
    return display


def stop_display() -> None:
    """Take down any live bar and give the cursor back."""
    display, ProgressBar._active = ProgressBar._active, None
    if display is not None:
        display.stop()


def track(items: Iterable[T], title: str, total: int) -> Iterator[T]:
    """Yield `items` under a progress bar; each one counts as progress for the watchdog."""
    with ProgressBar(title, total) as bar:
        for done, item in enumerate(items, start=1):
            yield item
            bar.update(done)
