"""The training loop: MONAI's trainer with medtrain's events, and the loader that gives it each step's batch."""

import gc
import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ignite.engine import Engine, Events
from monai.engines import IterationEvents, SupervisedTrainer

from medtrain.config.schema import Config
from medtrain.distributed.world import World
from medtrain.distributed.wrapping import step_loader
from medtrain.errors import RunFailed
from medtrain.handlers.events import RunEvents
from medtrain.handlers.progress import Progress, Stopwatch
from medtrain.handlers.stock.failures import naming_stock_failures
from medtrain.handlers.vote import StopsByVote
from medtrain.patches.on_device import finished
from medtrain.patches.sampling import PatchSampler
from medtrain.training.gradients import Seeder
from medtrain.training.state import TrainState
from medtrain.training.step import TrainingStep
from medtrain.training.validation import Evaluator

_MOST_WORKERS = 12
_EVENTS_OF_EACH_STEP = (
    *(Events.GET_BATCH_STARTED, Events.GET_BATCH_COMPLETED, Events.ITERATION_STARTED, Events.ITERATION_COMPLETED),
    *IterationEvents,
)

# The watchdog reports a job's first error; ignite would have every rank report its own.
for _name in ("Trainer", "Evaluator"):
    logging.getLogger(f"{Engine.__module__}.{_name}").addFilter(
        lambda record: "is terminating due to exception" not in record.getMessage()
    )


class Trainer(StopsByVote, SupervisedTrainer):  # type: ignore[misc]
    """Runs steps until `progress` says that the run is over, and fires `RunEvents` for the handlers to do the rest.

    `network` is the bare network, and `state.iteration` is the optimiser step.
    """

    def __init__(
        self,
        train_state: TrainState,
        loader: "StepLoader",
        step: TrainingStep,
        evaluator: Evaluator,
        steps_per_epoch: int,
        seeder: Seeder,
        world: World,
        stopwatch: Stopwatch,
    ) -> None:
        super().__init__(
            device=world.device,
            max_epochs=math.ceil(train_state.progress.last_step / steps_per_epoch),
            epoch_length=steps_per_epoch,
            train_data_loader=loader,
            network=train_state.network,
            optimizer=train_state.optimizer,
            loss_function=train_state.learner.criterion.loss,
            iteration_update=step,
            decollate=False,
            event_names=[RunEvents],
        )
        self.train_state = train_state
        self.training_step = step
        self.scheduler = train_state.scheduler
        self.evaluator = evaluator
        self.resources = ExitStack()
        self.configured_handlers: dict[str, Any] = {}
        self._progress = train_state.progress
        self._seeder = seeder
        self._world = world
        self._stopwatch = stopwatch

    def run(self) -> None:  # type: ignore[override]
        """Train to the end, and write the results."""
        self.fire_event(RunEvents.RUN_REQUESTED)
        if self._progress.finished_before:
            return
        by_name = naming_stock_failures(self.configured_handlers, self.evaluator)
        with self.resources, self._world.watchdog.reporting(), by_name:
            self.fire_event(RunEvents.RUN_OPENED)
            with self._stopwatch.measuring("handlers"):
                if not self._progress.is_over:
                    self._run_steps()
                self.fire_event(RunEvents.LOOP_ENDED)
            self.fire_event(RunEvents.RUN_CLOSING)

    def catch_up(self) -> None:
        self.training_step.catch_up(self)

    def end(self) -> None:
        self.catch_up()
        super().end()

    def _run_steps(self) -> None:
        """ignite's loop: take a batch from the loader, give it to the training step, and fire the events."""
        # A user's handler of each step expects that step's loss, and may be on one rank alone.
        is_watched = any(self._event_handlers.get(event) for event in _EVENTS_OF_EACH_STEP)
        self.training_step.runs_ahead = not self._world.vote(is_watched or not self.training_step.may_run_ahead)[0]
        # Added only now, so that they follow every handler that a user has attached since the trainer was built.
        # A step's checkpoint then holds all that those handlers did in the step.
        self.add_event_handler(Events.STARTED, self._after_start)
        self.add_event_handler(Events.ITERATION_COMPLETED, self._after_iteration)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._after_epoch)
        self._count_epochs()
        super().run()

    def _after_start(self) -> None:
        if self._progress.step > 0:
            self.fire_event(RunEvents.RESUMED)
            self._go_on_or_end()

    def _after_iteration(self) -> None:
        step = self.state.iteration
        if step % self.state.epoch_length == 0:
            self.catch_up()
            return  # The step ends after the epoch's handlers.
        if step >= self._progress.last_step:
            self.catch_up()
            self.should_terminate_single_epoch = True  # A short last epoch gets its event too.
            return
        self._end_step()
        if self._progress.is_over:
            self.end()  # ignite would finish the epoch.

    def _after_epoch(self) -> None:
        self._end_step()
        epochs_done, steps_into_epoch = divmod(self._progress.step, self.state.epoch_length)
        if steps_into_epoch and not self._progress.is_over:
            # This was to be the short last epoch, and the last step has moved. Take it up again, as a resume would.
            self.state.epoch = epochs_done
            self._init_iter = steps_into_epoch

    def _end_step(self) -> None:
        self._progress.step = self.state.iteration
        self.fire_event(RunEvents.STEP_ENDED)
        self._go_on_or_end()

    def _go_on_or_end(self) -> None:
        self._seeder.between_steps(self._progress.step)
        self._count_epochs()
        if self._progress.signal or self._progress.stopped_early:
            self.end()

    def _count_epochs(self) -> None:
        """ignite ends its loop by epochs, so their number follows the last step."""
        self.state.max_epochs = math.ceil(self._progress.last_step / self.state.epoch_length)


@dataclass
class StepLoader:
    """This rank's part of each batch, from the next step to the last. Workers start with the first batch."""

    sampler: PatchSampler
    workers: int
    progress: Progress
    seeder: Seeder
    world: World
    stopwatch: Stopwatch

    def __iter__(self) -> Iterator[dict[str, Any]]:
        step = self.progress.step + 1
        steps = range(0)
        while step <= self.progress.last_step:
            with self.stopwatch.measuring("data"):
                if step not in steps:
                    # This happens again only if the last step has moved beyond those that the workers were given.
                    steps = range(step, self.progress.last_step + 1)
                    if self.workers:
                        # A forked worker would inherit the networks that were only tried, and crash in freeing their
                        # GPU tensors.
                        gc.collect()
                    batches = step_loader(self.sampler, steps, self.workers, self.world)
                batch = finished(self._next(batches), self.world.device)
            self.seeder.before_step(step)
            yield batch
            step += 1

    def _next(self, batches: Iterator[dict[str, Any]]) -> dict[str, Any]:
        try:
            return next(batches)
        except (ConnectionError, EOFError) as error:
            # A worker that dies while it hands over a batch shows only as a broken connection.
            if self.workers and "DataLoader worker" not in str(error):
                raise RunFailed("A DataLoader worker died, perhaps for lack of memory. Lower data.workers.") from None
            raise


def loader_workers(config: Config, world: World) -> int:
    if config.data.workers is not None:
        return config.data.workers
    if world.device.type != "cuda":
        return 0  # A worker would only take a core from the network.
    return min(max(world.cores - 1, 1), _MOST_WORKERS)
