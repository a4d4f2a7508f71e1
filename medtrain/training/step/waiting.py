"""Timing the wait for other ranks, which on a GPU is the device's and not the host's."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from medtrain.handlers.progress import Stopwatch


class Waiting:
    """Gives the time from `start` to `stop` to communication, and the rest of a step to compute."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._is_on = False

    def start(self) -> None:
        if not self._is_on:
            self._is_on = True
            self._begin()

    def stop(self) -> None:
        if self._is_on:
            self._is_on = False
            self._end()

    @contextmanager
    def measuring(self) -> Iterator[None]:
        was_on = self._is_on
        self.start()
        yield
        if not was_on:
            self.stop()

    def _begin(self) -> None:
        self._stopwatch.switch("communication")

    def _end(self) -> None:
        self._stopwatch.switch("compute")


class WaitingOnGpu(Waiting):
    """NCCL's calls return at once and hold up the device's queue. So two marks go into that queue, to be read later."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        super().__init__(stopwatch)
        self._spans: deque[tuple[Any, Any]] = deque()

    def _begin(self) -> None:
        self._began = self._mark()

    def _end(self) -> None:
        self._spans.append((self._began, self._mark()))
        while self._spans and self._spans[0][1].query():
            began, ended = self._spans.popleft()
            self._stopwatch.reassign(began.elapsed_time(ended) / 1000, "compute", "communication")

    def _mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
