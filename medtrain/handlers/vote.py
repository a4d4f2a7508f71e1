"""Decisions that one rank may want and all must take together: to stop, to obey a signal, and to save."""

import time
from collections.abc import Sequence
from typing import Any

from ignite.engine import Engine

from medtrain import console
from medtrain.distributed.world import World
from medtrain.errors import UserError
from medtrain.handlers.events import RunEvents
from medtrain.handlers.progress import Progress, Stopwatch


class StopsByVote:
    """A mixin for an engine. It turns `terminate()` into a request, which all ranks honour together after the step."""

    stop_requested = False
    _ending = False

    @property
    def should_terminate(self) -> bool:
        return self._ending

    @should_terminate.setter
    def should_terminate(self, wanted: bool | str) -> None:
        # ignite clears this flag as each run starts.
        self.stop_requested |= bool(wanted)
        self._ending &= bool(wanted)

    def end(self) -> None:
        """Leave the loop now. Only for a decision that all ranks share."""
        self._ending = True

    def terminate_epoch(self, *_: Any, **__: Any) -> None:
        raise UserError("terminate_epoch() would put this rank out of step with the data. Call terminate().")

    def interrupt(self) -> None:
        raise UserError("interrupt() would pause this rank alone. Call terminate(), or send a signal.")


class Vote:
    """One small collective after each validation, and after each step at which the host waits anyway.

    It sets `progress.signal` and `stopped_early`.
    """

    def __init__(
        self,
        engines: Sequence[StopsByVote],
        seconds_between_saves: float,
        progress: Progress,
        world: World,
        stopwatch: Stopwatch,
    ) -> None:
        self._engines = engines
        self._seconds_between_saves = seconds_between_saves
        self._progress = progress
        self._world = world
        self._stopwatch = stopwatch
        self._saved_at = time.monotonic()
        self.is_time_to_save = False

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(RunEvents.RUN_OPENED, self._start)
        trainer.add_event_handler(RunEvents.STEP_ENDED, self._vote_if_due)
        trainer.add_event_handler(RunEvents.VALIDATION_ENDED, self._vote)

    def restart_save_timer(self) -> None:
        self._saved_at = time.monotonic()

    def _start(self) -> None:
        self._world.watchdog.save_on_signal()
        self.restart_save_timer()

    def _vote_if_due(self, trainer: Any) -> None:
        step, self.is_time_to_save = self._progress.step, False
        if step % self._progress.steps_per_wait == 0 or step in getattr(trainer.state, "steps_read", ()):
            self._vote()

    def _vote(self) -> None:
        wants_stop = any(engine.stop_requested for engine in self._engines)
        wants_save = time.monotonic() - self._saved_at >= self._seconds_between_saves
        with self._stopwatch.measuring("communication"):
            stop, signal, save = self._world.vote(wants_stop, self._world.watchdog.stop_signal, wants_save)
        self._progress.signal = signal
        self.is_time_to_save = bool(save)
        if stop and not self._progress.is_over:
            self._progress.stopped_early = True
            console.say(f"A handler asked to stop; all ranks stop after step {self._progress.step}.")
