"""The record of how a budgeted run followed the clock, and the learning-rate schedule's position under it."""

from collections.abc import Sequence
from itertools import pairwise

from medtrain.errors import UserError

Pace = tuple[tuple[int, int], ...]
"""After each `(step, last)`, the run was set to end at step `last`. The first, at step 0, is the plan's estimate."""


def schedule_position(pace: Pace, step: int) -> int:
    """How often the scheduler has advanced after `step` steps.

    The scheduler is laid out over the estimate. Whenever the end moves, what is left of the schedule is spread over the
    steps that are left, so any scheduler ends with the run.
    """
    if not pace:
        return step
    left = 1.0
    ends = [start for start, _ in pace[1:]] + [step]
    for (start, last), end in zip(pace, ends, strict=True):
        if start < step:
            left *= (last - min(end, step)) / (last - start)
    return round((1 - left) * pace[0][1])


def as_setting(pace: Pace) -> list[int] | None:
    return [number for pair in pace for number in pair] or None


def from_setting(numbers: Sequence[int] | None, max_steps: int | None) -> Pace:
    """`trainer.pace` holds only for the number of steps that it ended at."""
    if not numbers or numbers[-1] != max_steps:
        return ()
    pace = tuple(zip(numbers[::2], numbers[1::2], strict=False))
    is_in_order = all(start < later < last for (start, last), (later, _) in pairwise(pace))
    if len(numbers) % 2 or numbers[0] != 0 or not is_in_order or pace[-1][0] >= pace[-1][1]:
        raise UserError("trainer.pace is not as a run with a budget wrote it. Restore it, or set trainer.pace=null.")
    return pace
