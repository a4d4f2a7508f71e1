"""What happens between two steps. Every rank runs the same lines; only rank 0 writes."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import astuple
from typing import Any

from ignite.engine import Events
from torch.optim.lr_scheduler import ReduceLROnPlateau

from medtrain import console
from medtrain.config.settings import seconds
from medtrain.handlers.checkpoints import CheckpointWriter
from medtrain.handlers.history import History
from medtrain.runs.folder import RunDir
from medtrain.runs.weights import snapshot
from medtrain.training.experiment import Experiment
from medtrain.training.factory import Parts
from medtrain.training.gradients import Moment
from medtrain.training.results import Results
from medtrain.training.validation import Report


class Conductor:
    def __init__(
        self,
        experiment: Experiment,
        parts: Parts,
        run: RunDir,
        identity: dict[str, Any],
        resumed: dict[str, Any] | None,
    ) -> None:
        self._config, self._plan, self._run = experiment.config, experiment.plan, run
        self._trainer, self._validation, self.state = parts.trainer, parts.validation, parts.state
        self._identity, self._resumed = identity, resumed
        self._world, self._stopwatch = self.state.step.gradients.world, self.state.step.gradients.stopwatch
        self.results = Results(experiment, parts.state, run, identity)
        self._history: History | None = None
        self._writer: CheckpointWriter | None = None
        self._signal = 0
        self._final_report: Report | None = None
        self._recent_losses: deque[float] = deque(maxlen=10)

    def conduct(self, run_loop: Callable[[], None]) -> None:
        """Run the trainer's loop to its end, and write the results."""
        if self._resumed and self._is_over() and self._world.on_main(self.results.are_written):
            self.results.recall()
            return
        progress = self.state.progress
        if self._resumed:
            console.say(f"Resuming from step {progress.step}.")
            self.state.warn_of_lost_handlers(self._resumed["handlers"])
            self.state.restore_handlers(self._resumed["handlers"])
        with ExitStack() as stack, self._world.watchdog.reporting():
            self._world.on_main(lambda: self._open_files(stack))
            self._world.watchdog.on_failure.append(self.results.record_failure)
            self._world.watchdog.save_on_signal()
            self._saved_at, self._saved = time.monotonic(), astuple(progress)
            self._step_ended_at = self._stopwatch.training_seconds()
            self._attach()
            with self._stopwatch.measuring("handlers"):
                with console.ProgressBar("Step", self._plan.max_steps, progress.step) as self._bar:
                    if not self._is_over():
                        run_loop()
                if self._is_over():
                    self._finish()
                self._save_if_new()
            self._world.on_main(lambda: self._writer.wait() if self._writer else None)
        self.results.record(self._final_report, self._signal)

    def _open_files(self, stack: ExitStack) -> None:
        self.results.withdraw(is_extended="extended_from" in (self._resumed or {}))
        lengths = self._resumed["history"] if self._resumed else {}
        self._history = stack.enter_context(closing(History(self._run, lengths, self._config.logging.tensorboard)))
        writer = CheckpointWriter(self._run, self._config.checkpoint.keep, self._history.sync)
        self._writer = stack.enter_context(closing(writer))

    def _attach(self) -> None:
        """Done last, so that a checkpoint holds what every other handler did in its step."""
        trainer = self._trainer
        trainer.add_event_handler(Events.STARTED, self._take_up)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._after_iteration)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._after_step)

    def _take_up(self) -> None:
        if self._resumed:
            # Again, because handlers often reset themselves, or load first weights, when the engine starts.
            self.state.restore_training(self._resumed)
            self.state.restore_handlers(self._resumed["handlers"])
            self._validate_if_due()
            self._go_on_or_end()

    def _after_iteration(self) -> None:
        step = self._trainer.state.iteration
        if step % self._plan.steps_per_epoch == 0:
            return  # The step ends after the epoch's handlers.
        if step == self._plan.max_steps:
            self._trainer.should_terminate_single_epoch = True  # A short last epoch gets its event too.
        else:
            self._after_step()

    def _after_step(self) -> None:
        step = self.state.progress.step = self._trainer.state.iteration
        self._record_step(step)
        if self._writer:
            self._writer.raise_any_failure()
        is_time = self._vote()
        every_steps = self._config.checkpoint.every_steps
        if is_time or (every_steps and step % every_steps == 0):
            self._save_if_new()
        self._validate_if_due()
        self._go_on_or_end()

    def _vote(self) -> bool:
        """Agree on whether to stop, on any signal, and on whether it is time to save."""
        wants_stop = self._trainer.stop_requested or self._validation.evaluator.stop_requested
        is_time = time.monotonic() - self._saved_at >= seconds(self._config.checkpoint.every)
        with self._stopwatch.measuring("communication"):
            stop, self._signal, save = self._world.vote(wants_stop, self._world.watchdog.stop_signal, is_time)
        progress = self.state.progress
        if stop and not self._is_over():
            progress.stopped_early = True
            console.say(f"A handler asked to stop; all ranks stop after step {progress.step}.")
        return bool(save)

    def _is_over(self) -> bool:
        return self.state.progress.stopped_early or self.state.progress.step >= self._plan.max_steps

    def _go_on_or_end(self) -> None:
        self.state.step.gradients.seed_moment(self.state.progress.step, Moment.BETWEEN_STEPS)
        if self._signal or self.state.progress.stopped_early:
            self._trainer.end()

    def _record_step(self, step: int) -> None:
        values, now = self.state.step.values, self._stopwatch.training_seconds()
        speed, self._step_ended_at = self._plan.batch_size / (now - self._step_ended_at), now
        if self._history and step % self._config.logging.every_steps == 0:
            self._history.record("training", step, {**values, "patches_per_second": speed})
        self._recent_losses.append(values["loss"])
        loss = sum(self._recent_losses) / len(self._recent_losses)
        detail = f"recent loss {loss:.4f}  {step * self._plan.batch_size / now:.1f} patches/s"
        self._bar.update(step, detail, force_line=step in (1, self._plan.max_steps))

    def _validate_if_due(self) -> None:
        progress, every = self.state.progress, self._plan.validate_every
        is_due = every and progress.step % every == 0 and progress.validated_step < progress.step
        if is_due and not self._signal and not self._is_over():
            self._validate(surfaces=False)

    def _finish(self) -> None:
        # Saved first, so that a failure in the last validation costs no training.
        self._save_if_new()
        if not self._signal:
            self._final_report = self._validate(surfaces=True)

    def _validate(self, surfaces: bool) -> Report | None:
        progress = self.state.progress
        with self._stopwatch.measuring("validation"):
            report = self._validation.run(max(self._trainer.state.epoch, 1), surfaces)
        if report and progress.validated_step < progress.step:
            progress.validated_step = progress.step
            self._learn_from(report)
        self._vote()
        return report

    def _learn_from(self, report: Report) -> None:
        progress, settings, dice = self.state.progress, self._config.validation, report.dice["mean"] or 0.0
        if self._history:
            values = {f"dice/{label}": value for label, value in report.dice.items()}
            self._history.record("validation", progress.step, values | report.metrics, report.preview)
        is_best = progress.best_dice is None or dice > progress.best_dice
        console.say(f"Step {progress.step}: validation Dice {dice:.4f}{', the best so far' if is_best else ''}")
        if is_best:
            progress.best_dice, progress.best_step = dice, progress.step
            if self._writer:
                weights = snapshot(self._trainer.network.state_dict())
                self._writer.write(self._run.best, {"step": progress.step, "dice": dice, "network": weights})
        scheduler = self.state.step.scheduler
        if isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step(dice if scheduler.mode == "max" else 1 - dice)
        if progress.dice_to_beat is None or dice > progress.dice_to_beat + settings.min_delta:
            progress.dice_to_beat, progress.stale_validations = dice, 0
        else:
            progress.stale_validations += 1
        if settings.patience and progress.stale_validations >= settings.patience and not self._is_over():
            progress.stopped_early = True
            console.say(f"No gain in {settings.patience} validations; stopping after step {progress.step}.")

    def _save_if_new(self) -> None:
        mark = astuple(self.state.progress)
        if mark == self._saved:
            return
        with self._stopwatch.measuring("saving"):
            handlers = self._world.gather(self.state.handler_states())
            if self._writer and self._history:
                content = self.state.shared_state() | {"handlers": handlers, "history": self._history.lengths()}
                self._writer.write(self._run.checkpoint(self.state.progress.step), content | self._identity)
        self._saved_at, self._saved = time.monotonic(), mark
