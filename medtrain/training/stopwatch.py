"""Where a run's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

ACTIVITIES = ("data", "compute", "communication", "validation", "saving", "handlers")


class Stopwatch:
    """Gives each moment to exactly one activity: the innermost one that is being measured."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float, dict.fromkeys(ACTIVITIES, 0.0))
        self._activity: str | None = None
        self._since = 0.0

    def switch(self, activity: str | None) -> str | None:
        now, previous = time.perf_counter(), self._activity
        if previous is not None:
            self.seconds[previous] += now - self._since
        self._activity, self._since = activity, now
        return previous

    @contextmanager
    def measuring(self, activity: str) -> Iterator[None]:
        outer = self.switch(activity)
        try:
            yield
        finally:
            self.switch(outer)

    def training_seconds(self) -> float:
        self.switch(self._activity)
        return sum(self.seconds.values()) - self.seconds["validation"]
