"""One optimiser step: the trainer's `iteration_update`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from monai.engines import IterationEvents
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from medtrain import console
from medtrain.config.schema import TrainerConfig
from medtrain.errors import RunFailed
from medtrain.handlers.metrics import CaseMetric
from medtrain.nn.targets import Targets
from medtrain.training.gradients import Gradients, Moment, Pass


class EngineOutput(dict):
    """A batch's results. `output[i]` is sample `i`, as MONAI's handlers expect, without paying to decollate."""

    def __missing__(self, key: Any) -> dict[str, Any]:
        if not isinstance(key, int):
            raise KeyError(key)
        return {name: value[key] if getattr(value, "ndim", 0) else value for name, value in self.items()}


@dataclass
class TrainingStep:
    gradients: Gradients
    optimizer: Optimizer
    scheduler: Any
    targets: Targets
    metrics: Mapping[str, CaseMetric]
    settings: TrainerConfig
    skipped_in_a_row: int = 0
    values: dict[str, float] = field(default_factory=dict)
    """The last step's loss, learning rate and metrics, over all ranks."""

    def __call__(self, engine: Any, batch: dict[str, Any]) -> EngineOutput:
        with self.gradients.stopwatch.measuring("compute"):
            return self._run(engine, batch)

    def _run(self, engine: Any, batch: dict[str, Any]) -> EngineOutput:
        gradients, step = self.gradients, engine.state.iteration
        learner, world, scaler = gradients.learner, gradients.world, gradients.scaler
        image, label = (batch[key].to(world.device, non_blocking=True) for key in ("image", "label"))
        target = self.targets.for_loss(label)
        may_skip = scaler.is_enabled() or self.settings.max_skipped_steps > 0
        buffers = {buffer: buffer.clone() for buffer in learner.buffers()} if may_skip else {}
        learner.train()
        self.optimizer.zero_grad()

        losses, measured, last = [], [], None
        for last in gradients(step, image, target):
            losses.append((last.rows, last.loss))
            measured += self._measure(last, label)
        gradients.seed_moment(step, Moment.AFTER_BACKWARD)
        self.values = self._over_all_ranks(batch["slot"], losses, measured)

        rows = last.rows if last else slice(0)
        engine.state.output = EngineOutput(
            image=image[rows], label=target[rows], pred=last and last.logits, loss=self.values["loss"]
        )
        scaler.unscale_(self.optimizer)
        for event in ("FORWARD_COMPLETED", "LOSS_COMPLETED", "BACKWARD_COMPLETED"):
            engine.fire_event(IterationEvents[event])

        parameters = [parameter for parameter in learner.trainable() if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters])  # type: ignore[misc]
        if math.isfinite(self.values["loss"]) and math.isfinite(norm):
            self.skipped_in_a_row = 0
            if self.settings.clip_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(parameters, self.settings.clip_grad_norm, norm)
            scaler.step(self.optimizer)
        else:
            self._skip_or_fail(step, batch, losses)
            for buffer, before in buffers.items():
                buffer.copy_(before)
        scaler.update()
        self.values["lr"] = float(self.optimizer.param_groups[0]["lr"])
        if not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()
        engine.state.metrics.update({name: self.values[name] for name in self.metrics})
        engine.fire_event(IterationEvents.MODEL_COMPLETED)
        return engine.state.output

    def _measure(self, done: Pass, label: torch.Tensor) -> list[list[float]]:
        """For each sample, the value of each training metric."""
        if not self.metrics or done.logits is None:
            return []
        pairs = zip(
            *(tensor.split(1) for tensor in self.targets.for_metrics(done.logits, label[done.rows])), strict=True
        )
        return [[metric(prediction, target) for metric in self.metrics.values()] for prediction, target in pairs]

    def _over_all_ranks(
        self, slots: list[int], losses: list[tuple[slice, torch.Tensor]], measured: list[list[float]]
    ) -> dict[str, float]:
        # One entry per slot, so that the mean is added up in the same order on any number of ranks.
        size = self.gradients.batch_size
        numbers = [0.0] * size
        for rows, loss in losses:
            for slot in slots[rows]:
                numbers[slot] = loss.item()
        for index in range(len(self.metrics)):
            defined = [sample[index] for sample in measured if math.isfinite(sample[index])]
            numbers += [sum(defined), len(defined)]
        with self.gradients.stopwatch.measuring("communication"):
            totals = self.gradients.world.total(numbers)
        sums = zip(self.metrics, totals[size::2], totals[size + 1 :: 2], strict=True)
        return {"loss": sum(totals[:size]) / size} | {name: total / n if n else math.nan for name, total, n in sums}

    def _skip_or_fail(self, step: int, batch: dict[str, Any], losses: list[tuple[slice, torch.Tensor]]) -> None:
        """All ranks get here together, because they have the same loss and the same gradients."""
        scaler, loss_is_finite = self.gradients.scaler, math.isfinite(self.values["loss"])
        if loss_is_finite and scaler.is_enabled() and scaler.get_scale() > 1:
            return  # fp16 overflowed; the scaler now tries a smaller scale.
        what = "gradient" if loss_is_finite else "loss"
        finding = f"The {what} is not finite (NaN or infinite) at step {step}, on {self._suspects(batch, losses)}."
        self.skipped_in_a_row += 1
        if self.skipped_in_a_row > self.settings.max_skipped_steps:
            raise RunFailed(
                f"{finding} The step was not applied. Look at those cases, lower optimizer.lr, "
                "or set trainer.max_skipped_steps to pass over such steps."
            )
        console.warn(f"{finding} The step is skipped.")

    def _suspects(self, batch: dict[str, Any], losses: list[tuple[slice, torch.Tensor]]) -> str:
        """The cases with the most direct evidence against them: their own input, or else their pass's loss."""
        evidence = []
        for rows, loss in losses:
            for name, image in zip(batch["case"][rows], batch["image"][rows], strict=True):
                evidence.append((2 if not image.isfinite().all() else int(not loss.isfinite()), name))
        world = self.gradients.world
        everyone = [(grade, name, rank) for rank, found in enumerate(world.gather(evidence)) for grade, name in found]
        worst = max(grade for grade, _, _ in everyone)
        return ", ".join(dict.fromkeys(f"{name} (rank {rank})" for grade, name, rank in everyone if grade == worst))
