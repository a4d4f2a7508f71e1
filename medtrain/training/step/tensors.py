"""The step as one function of tensors: draws in, and new weights and a few numbers out. The host reads nothing.

A CPU calls it as it is, and a GPU replays it as a CUDA graph (`replay.py`).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from medtrain.config.schema import TrainerConfig
from medtrain.distributed.world import World
from medtrain.nn.losses.targets import Targets
from medtrain.patches.cutter import Draws, Patches
from medtrain.training.state import TrainState
from medtrain.training.step.gradients import Gradients, Pass
from medtrain.training.step.update import Stepper, WeightAverage, steps_on_device

Watcher = Callable[[Pass, torch.Tensor, torch.Tensor | None], None]
"""It is given each pass, with the labels and the unknown outputs of this rank's batch."""


class Passes(NamedTuple):
    """What this rank's forward and backward passes leave."""

    patches: Patches
    targets: torch.Tensor
    logits: torch.Tensor | None
    """Of the last pass."""
    losses: list[torch.Tensor]
    terms: list[dict[str, torch.Tensor]]


class Numbers(NamedTuple):
    """All that the host reads of a step, when it has the time."""

    losses: list[torch.Tensor]
    terms: list[dict[str, torch.Tensor]]
    flags: torch.Tensor
    """Whether the step was skipped, the loss scale, and for each patch whether its image is finite."""


@dataclass(eq=False)
class TensorStep:
    state: TrainState
    cut: Callable[[Draws], Patches] | None
    """`None` where the loader brings whole patches."""
    gradients: Gradients
    stepper: Stepper
    average: WeightAverage | None
    targets: Targets
    unknown: torch.Tensor | None
    """For each training case, the outputs that it says nothing about."""
    settings: TrainerConfig
    world: World

    def begin(self, step: int, is_replayed: bool = False) -> None:
        """Send the few numbers that change from step to step, and seed the generators."""
        self.stepper.send_rates()
        if self.average:
            self.average.send_share(step)
        self.gradients.begin(step, is_replayed)

    def __call__(self, batch: Draws | Patches) -> tuple[Passes, Numbers]:
        buffers = self.buffers_to_restore()
        passes = self.backward(batch)
        if not steps_on_device(self.state.optimizer):
            self.gradients.reseed()  # Another optimiser may draw random numbers.
        return passes, self.update(passes, buffers)

    def backward(self, batch: Draws | Patches, watcher: Watcher | None = None) -> Passes:
        """Leaves the whole batch's gradient in `.grad`."""
        patches = self.cut(batch) if self.cut and isinstance(batch, Draws) else Patches._make(batch)
        targets = self.targets.for_loss(patches.labels)
        unknown = None if self.unknown is None else self.unknown[patches.cases]
        self.state.learner.train()
        self.state.optimizer.zero_grad()
        logits, losses, terms = None, [], []  # A rank with no slot of its own has no pass.
        for done in self.gradients(patches.images, targets, *([] if unknown is None else [unknown])):
            losses.append(done.loss)
            terms.append(done.terms)
            if watcher:
                watcher(done, patches.labels, unknown)
            if done.rows == self.gradients.rows[-1]:
                logits = done.logits
            del done  # Its logits would take memory all through the next pass.
        self.state.scaler.unscale_(self.state.optimizer)
        return Passes(patches, targets, logits, losses, terms)

    def update(self, passes: Passes, buffers: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Numbers:
        weights, scaler = self.state.learner.trainable(), self.state.scaler
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None]).float()
        # The ranks have the same gradient, but each its own losses.
        is_bad = self.world.max_((~torch.stack([norm, *passes.losses]).isfinite()).any().float())
        if self.settings.clip_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(weights, self.settings.clip_grad_norm, norm)
        self.stepper.step_unless(is_bad)
        for buffer, before in buffers:
            buffer.copy_(torch.where(is_bad > 0, before, buffer))
        if self.average:
            self.average.update()
        scale = scaler.scale(torch.ones_like(norm))
        scaler.update()
        is_finite = passes.patches.images.sum((1, 2, 3, 4)).isfinite()
        return Numbers(passes.losses, passes.terms, torch.cat([torch.stack([is_bad, scale]), is_finite.float()]))

    def buffers_to_restore(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each buffer with a copy, if the run may outlive a bad step."""
        may_skip = self.state.scaler.is_enabled() or self.settings.max_skipped_steps > 0
        return [(buffer, buffer.clone()) for buffer in self.state.learner.buffers()] if may_skip else []

    def changed_in_place(self) -> list[torch.Tensor]:
        """All that a step changes. The optimiser and the scaler make theirs in the first."""
        state = self.state
        modules = [state.learner] if state.average is None else [state.learner, state.average]
        found = [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]
        kept = [*state.optimizer.state.values(), vars(state.scaler)]
        return found + [value for values in kept for value in values.values() if torch.is_tensor(value)]

    def compiled(self) -> "TensorStep":
        """The same step on the same state, for one rank. The optimiser's few large kernels would gain nothing."""
        learner = torch.compile(self.state.learner, dynamic=False)
        gradients = replace(self.gradients, learner=learner)  # type: ignore[arg-type]
        return replace(self, cut=self.cut and torch.compile(self.cut, dynamic=False), gradients=gradients)
