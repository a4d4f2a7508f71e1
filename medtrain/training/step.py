"""One optimiser step: the trainer's `iteration_update`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from monai.engines import IterationEvents
from torch.optim.lr_scheduler import ReduceLROnPlateau

from medtrain import console
from medtrain.config.schema import TrainerConfig
from medtrain.distributed.world import World
from medtrain.errors import RunFailed
from medtrain.handlers.events import RunEvents
from medtrain.handlers.metrics import CaseMetric, channels_of
from medtrain.handlers.output import EngineOutput
from medtrain.handlers.progress import Stopwatch
from medtrain.memory import advising_on_memory
from medtrain.nn.losses.targets import Targets
from medtrain.nn.losses.unknown import UnknownOutputs
from medtrain.nn.schedules import Schedule, Unscheduled
from medtrain.planning.pace import schedule_position
from medtrain.preprocessing.limits import way_to_smaller_steps
from medtrain.training.gradients import Gradients, Pass, Seeder
from medtrain.training.run_ahead import HostCopy, can_skip_on_device, skipping_if
from medtrain.training.state import TrainState

_Buffers = dict[torch.Tensor, torch.Tensor]


@dataclass
class _Record:
    """What a step leaves for the host to read. Each pass has its rows of this rank's batch."""

    step: int
    batch: dict[str, Any]
    rows: list[slice] = field(default_factory=list)
    losses: list[torch.Tensor] = field(default_factory=list)
    terms: list[dict[str, torch.Tensor]] = field(default_factory=list)
    measured: list[list[float]] = field(default_factory=list)
    rates: dict[str, float] = field(default_factory=dict)


@dataclass
class TrainingStep:
    """It leaves the loss, the metrics and the learning rate, over all ranks, in `engine.state.step_values`.

    While it `runs_ahead`, the device itself skips an update that is not finite, and the host reads a step's values only
    once the next step's passes are queued. The weights and the records are the same either way.
    """

    state: TrainState
    gradients: Gradients
    targets: Targets
    unknown: UnknownOutputs
    metrics: Mapping[str, CaseMetric]
    settings: TrainerConfig
    seeder: Seeder
    world: World
    stopwatch: Stopwatch
    spacing: tuple[float, ...]
    runs_ahead: bool = False
    """The same on all ranks."""
    _unread: tuple[_Record, HostCopy] | None = None
    _has_warned_of_rate: bool = False

    @property
    def may_run_ahead(self) -> bool:
        wanted = self.world.device.type == "cuda" if self.settings.run_ahead is None else self.settings.run_ahead
        waits_anyway = self.settings.exact or self.metrics or self.state.scaler.is_enabled()
        return wanted and not waits_anyway and can_skip_on_device(self.state.optimizer)

    def __call__(self, engine: Any, batch: dict[str, Any]) -> EngineOutput:
        advice = way_to_smaller_steps(self.settings, self.world.size)
        with self.stopwatch.measuring("compute"), advising_on_memory(advice):
            return self._run(engine, batch)

    def _run(self, engine: Any, batch: dict[str, Any]) -> EngineOutput:
        step = engine.state.iteration
        learner, optimizer, scaler = self.state.learner, self.state.optimizer, self.state.scaler
        image = batch["image"].to(self.world.device, non_blocking=True)
        label = batch["label"].to(self.world.device, non_blocking=True)
        target = self.targets.for_loss(label)
        unknown = self.unknown.of(batch["case"], self.world.device)
        inputs = (image, target) if unknown is None else (image, target, unknown)
        may_skip = scaler.is_enabled() or self.settings.max_skipped_steps > 0
        buffers_before = {buffer: buffer.clone() for buffer in learner.buffers()} if may_skip else {}
        learner.train()
        optimizer.zero_grad()

        record = _Record(step, batch)
        rows, logits = slice(0), None  # A rank with no slot of its own has no pass.
        for done in self.gradients(step, *inputs):
            record.rows.append(done.rows)
            record.losses.append(done.loss)
            record.terms.append(done.terms)
            record.measured += self._measure(done, label, unknown)
            if self.gradients.is_last(done):
                rows, logits = done.rows, done.logits
            del done  # Its logits would take memory all through the next pass.
        self.catch_up(engine)
        self.seeder.after_backward(step)

        engine.state.output = EngineOutput(image=image[rows], label=target[rows], pred=logits)
        update = self._update_and_read_later if self.runs_ahead else self._read_and_update
        update(engine, record, buffers_before)
        return engine.state.output

    def _read_and_update(self, engine: Any, record: _Record, buffers_before: _Buffers) -> None:
        values = self._over_all_ranks(record)
        engine.state.output["loss"] = values["loss"]
        scaler, optimizer = self.state.scaler, self.state.optimizer
        scaler.unscale_(optimizer)
        engine.fire_event(IterationEvents.FORWARD_COMPLETED)
        engine.fire_event(IterationEvents.LOSS_COMPLETED)
        engine.fire_event(IterationEvents.BACKWARD_COMPLETED)

        norm = self._gradient_norm()
        if math.isfinite(values["loss"]) and math.isfinite(norm):
            self.state.progress.skipped_in_a_row = 0
            self._clip(norm)
            scaler.step(optimizer)
        else:
            self._skip_or_fail(record, values["loss"])
            for buffer, before in buffers_before.items():
                buffer.copy_(before)
        scaler.update()
        engine.state.step_values = values | self._rates()
        self._advance_schedule(record.step)
        engine.state.metrics.update({name: values[name] for name in self.metrics})
        engine.fire_event(IterationEvents.MODEL_COMPLETED)
        self._announce(engine, record.step)

    def _update_and_read_later(self, _engine: Any, record: _Record, buffers_before: _Buffers) -> None:
        norm = self._gradient_norm()
        # The ranks have the same gradient, but each its own losses.
        is_bad = self.world.max_((~torch.stack([norm.float(), *record.losses]).isfinite()).any().float()).bool()
        self._clip(norm)
        with skipping_if(is_bad, self.state.optimizer):
            self.state.optimizer.step()
        for buffer, before in buffers_before.items():
            buffer.copy_(torch.where(is_bad, before, buffer))
        record.rates = self._rates()
        self._advance_schedule(record.step)
        self._unread = record, HostCopy((is_bad, record.losses, record.terms), self.world.device)

    def catch_up(self, engine: Any) -> None:
        """Read the step that is still unread, if there is one. All ranks call this together."""
        if self._unread is None:
            return
        (record, copy), self._unread = self._unread, None
        with self.stopwatch.measuring("compute"):
            was_skipped, record.losses, record.terms = copy.read()
        values = self._over_all_ranks(record)
        if was_skipped:
            self._skip_or_fail(record, values["loss"])
        else:
            self.state.progress.skipped_in_a_row = 0
        engine.state.step_values = values | record.rates
        if record.step == engine.state.iteration:
            engine.state.output["loss"] = values["loss"]
        self._announce(engine, record.step)

    def _announce(self, engine: Any, step: int) -> None:
        engine.state.step_read = step
        with self.stopwatch.measuring("handlers"):
            engine.fire_event(RunEvents.STEP_READ)

    def _rates(self) -> dict[str, float]:
        groups = self.state.optimizer.param_groups
        named = {f"lr/{group['name']}": float(group["lr"]) for group in groups if "name" in group}
        return {"lr": float(groups[0]["lr"])} | named

    def _advance_schedule(self, step: int) -> None:
        scheduler, pace = self.state.scheduler, self.state.progress.pace
        if isinstance(scheduler, ReduceLROnPlateau):
            return
        if isinstance(scheduler, Schedule) and not isinstance(scheduler, Unscheduled) and not self._has_warned_of_rate:
            self._has_warned_of_rate = scheduler.get_last_lr() != [g["lr"] for g in self.state.optimizer.param_groups]
            if self._has_warned_of_rate:
                console.warn(
                    f"A handler changed the learning rate for step {step}, and the scheduler sets its own again after "
                    "each step. To leave the rate to the handler, set scheduler=none."
                )
        for _ in range(schedule_position(pace, step - 1), schedule_position(pace, step)):
            scheduler.step()

    def _gradient_norm(self) -> torch.Tensor:
        gradients = [parameter.grad for parameter in self.state.learner.trainable() if parameter.grad is not None]
        return torch.nn.utils.get_total_norm(gradients)

    def _clip(self, norm: torch.Tensor) -> None:
        if self.settings.clip_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self.state.learner.trainable(), self.settings.clip_grad_norm, norm)

    def _measure(self, done: Pass, label: torch.Tensor, unknown: torch.Tensor | None) -> list[list[float]]:
        """For each sample, the value of each training metric."""
        if not self.metrics or done.logits is None:
            return []
        predictions, targets = self.targets.for_metrics(done.logits, label[done.rows])
        if unknown is not None:
            predictions, targets = predictions * ~unknown[done.rows], targets * ~unknown[done.rows]
        measured = []
        for prediction, target in zip(predictions.split(1), targets.split(1), strict=True):
            channels = channels_of(prediction, target)
            measured.append([metric(channels, self.spacing).mean for metric in self.metrics.values()])
        return measured

    def _over_all_ranks(self, record: _Record) -> dict[str, float]:
        # One entry per slot, so that the mean is added up in the same order on any number of ranks.
        size = self.gradients.batch_size
        numbers = [0.0] * size
        terms: dict[int, dict[str, float]] = {}
        for rows, loss, its_terms in zip(record.rows, record.losses, record.terms, strict=True):
            slots = record.batch["slot"][rows]
            for slot in slots:
                numbers[slot] = loss.item()
            if its_terms:
                named = {name: term.item() for name, term in its_terms.items()}
                terms |= dict.fromkeys(slots, named)
        # Then a sum and a count for each metric.
        for index in range(len(self.metrics)):
            defined = [sample[index] for sample in record.measured if math.isfinite(sample[index])]
            numbers += [sum(defined), len(defined)]
        with self.stopwatch.measuring("communication"):
            *totals, has_terms = self.world.total([*numbers, len(terms)])
            # Only a rank that has run a sample knows their names.
            shards = self.world.gather(terms) if has_terms else []
        values = {"loss": sum(totals[:size]) / size}
        for _, of_slot in sorted(item for shard in shards for item in shard.items()):
            for name, term in of_slot.items():
                values[f"loss/{name}"] = values.get(f"loss/{name}", 0.0) + term / size
        for name, total, count in zip(self.metrics, totals[size::2], totals[size + 1 :: 2], strict=True):
            values[name] = total / count if count else math.nan
        return values

    def _skip_or_fail(self, record: _Record, loss: float) -> None:
        """All ranks get here together, because they have the same loss and the same gradients."""
        scaler, progress = self.state.scaler, self.state.progress
        if math.isfinite(loss) and scaler.is_enabled() and scaler.get_scale() > 1:
            return  # fp16 overflowed; the scaler now tries a smaller scale.
        what = "gradient" if math.isfinite(loss) else "loss"
        finding = f"The {what} is not finite (NaN or infinite) at step {record.step}, on {self._suspects(record)}."
        progress.skipped_in_a_row += 1
        if progress.skipped_in_a_row > self.settings.max_skipped_steps:
            progress.step = record.step - 1  # A host that runs ahead has counted it as done.
            raise RunFailed(
                f"{finding} The step was not applied. Look at those cases, lower optimizer.lr, "
                "or set trainer.max_skipped_steps to pass over such steps."
            )
        console.warn(f"{finding} The step is skipped.")

    def _suspects(self, record: _Record) -> str:
        """The cases with the most direct evidence against them: their own input, or else their pass's loss."""
        batch, mine = record.batch, []
        for rows, loss in zip(record.rows, record.losses, strict=True):
            for name, image in zip(batch["case"][rows], batch["image"][rows], strict=True):
                if not image.isfinite().all():
                    evidence = 2
                elif not loss.isfinite():
                    evidence = 1
                else:
                    evidence = 0
                mine.append((evidence, f"{name} (rank {self.world.rank})"))
        everyone = [case for cases in self.world.gather(mine) for case in cases]
        strongest = max(evidence for evidence, _ in everyone)
        return ", ".join(dict.fromkeys(case for evidence, case in everyone if evidence == strongest))
