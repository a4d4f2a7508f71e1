"""What every supervised child process has in common, be it a rank or a fold: how it starts, and why it ended."""

import signal

from medtrain.distributed.board import Verdict
from medtrain.distributed.signals import STOP_SIGNALS, signal_name

POLL_SECONDS = 0.05
"""How long a parent listens for signals before it looks at its children again."""


def drop_inherited_handlers() -> None:
    """A forked child has its parent's signal handlers, which would swallow the child's signals."""
    signal.set_wakeup_fd(-1)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def stopped_by(number: int) -> Verdict:
    return Verdict(f"Stopped by {signal_name(number)}.", 128 + number)


def cause_of_death(who: str, exit_code: int, advice: str = "") -> Verdict:
    """Explain a child that ended without an answer. A negative `exit_code` is a signal; `advice` follows a kill."""
    if -exit_code in STOP_SIGNALS:
        return stopped_by(-exit_code)
    if exit_code >= 0:
        return Verdict(f"{who} exited with code {exit_code} before its work was done.")
    hint = ", perhaps for lack of memory" if -exit_code == signal.SIGKILL else ""
    return Verdict(f"{who} was killed by {signal_name(-exit_code)}{hint}. {advice}".rstrip())
