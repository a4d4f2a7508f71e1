"""One optimiser step: the trainer's `iteration_update`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from monai.engines import IterationEvents
from torch.optim.lr_scheduler import ReduceLROnPlateau

from medtrain import console
from medtrain.config.schema import TrainerConfig
from medtrain.distributed.world import World
from medtrain.errors import RunFailed
from medtrain.handlers.metrics import CaseMetric, channels_of
from medtrain.handlers.output import EngineOutput
from medtrain.handlers.progress import Stopwatch
from medtrain.nn.schedules import Schedule, Unscheduled
from medtrain.nn.targets import Targets
from medtrain.nn.unknown import UnknownOutputs
from medtrain.planning.pace import schedule_position
from medtrain.training.gradients import Gradients, Pass, Seeder
from medtrain.training.state import TrainState


@dataclass
class TrainingStep:
    """It leaves the loss, the metrics and the learning rate, over all ranks, in `engine.state.step_values`."""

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
    _has_warned_of_rate: bool = False

    def __call__(self, engine: Any, batch: dict[str, Any]) -> EngineOutput:
        with self.stopwatch.measuring("compute"):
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

        losses: list[tuple[slice, torch.Tensor]] = []
        measured: list[list[float]] = []
        terms: dict[int, dict[str, float]] = {}
        rows, logits = slice(0), None  # A rank with no slot of its own has no pass.
        for done in self.gradients(step, *inputs):
            rows, logits = done.rows, done.logits
            losses.append((rows, done.loss))
            measured += self._measure(done, label, unknown)
            if done.terms:
                named = {name: term.item() for name, term in done.terms.items()}
                terms |= dict.fromkeys(batch["slot"][rows], named)
        self.seeder.after_backward(step)
        values = self._over_all_ranks(batch["slot"], losses, measured, terms)

        engine.state.output = EngineOutput(image=image[rows], label=target[rows], pred=logits, loss=values["loss"])
        scaler.unscale_(optimizer)
        engine.fire_event(IterationEvents.FORWARD_COMPLETED)
        engine.fire_event(IterationEvents.LOSS_COMPLETED)
        engine.fire_event(IterationEvents.BACKWARD_COMPLETED)

        if not self._update_if_finite(values["loss"]):
            self._skip_or_fail(step, values["loss"], batch, losses)
            for buffer, before in buffers_before.items():
                buffer.copy_(before)
        scaler.update()
        values["lr"] = float(optimizer.param_groups[0]["lr"])
        values |= {f"lr/{group['name']}": float(group["lr"]) for group in optimizer.param_groups if "name" in group}
        self._advance_schedule(step)
        engine.state.step_values = values
        engine.state.metrics.update({name: values[name] for name in self.metrics})
        engine.fire_event(IterationEvents.MODEL_COMPLETED)
        return engine.state.output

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

    def _update_if_finite(self, loss: float) -> bool:
        state = self.state
        parameters = [parameter for parameter in state.learner.trainable() if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters])  # type: ignore[misc]
        if not (math.isfinite(loss) and math.isfinite(norm)):
            return False
        state.progress.skipped_in_a_row = 0
        if self.settings.clip_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(parameters, self.settings.clip_grad_norm, norm)
        state.scaler.step(state.optimizer)
        return True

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

    def _over_all_ranks(
        self,
        slots: list[int],
        losses: list[tuple[slice, torch.Tensor]],
        measured: list[list[float]],
        terms: dict[int, dict[str, float]],
    ) -> dict[str, float]:
        # One entry per slot, so that the mean is added up in the same order on any number of ranks.
        size = self.gradients.batch_size
        numbers = [0.0] * size
        for rows, loss in losses:
            for slot in slots[rows]:
                numbers[slot] = loss.item()
        # Then a sum and a count for each metric.
        for index in range(len(self.metrics)):
            defined = [sample[index] for sample in measured if math.isfinite(sample[index])]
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

    def _skip_or_fail(
        self, step: int, loss: float, batch: dict[str, Any], losses: list[tuple[slice, torch.Tensor]]
    ) -> None:
        """All ranks get here together, because they have the same loss and the same gradients."""
        scaler, progress = self.state.scaler, self.state.progress
        if math.isfinite(loss) and scaler.is_enabled() and scaler.get_scale() > 1:
            return  # fp16 overflowed; the scaler now tries a smaller scale.
        what = "gradient" if math.isfinite(loss) else "loss"
        finding = f"The {what} is not finite (NaN or infinite) at step {step}, on {self._suspects(batch, losses)}."
        progress.skipped_in_a_row += 1
        if progress.skipped_in_a_row > self.settings.max_skipped_steps:
            raise RunFailed(
                f"{finding} The step was not applied. Look at those cases, lower optimizer.lr, "
                "or set trainer.max_skipped_steps to pass over such steps."
            )
        console.warn(f"{finding} The step is skipped.")

    def _suspects(self, batch: dict[str, Any], losses: list[tuple[slice, torch.Tensor]]) -> str:
        """The cases with the most direct evidence against them: their own input, or else their pass's loss."""
        mine = []
        for rows, loss in losses:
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
