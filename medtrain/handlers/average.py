"""A moving average of the network's weights."""

from dataclasses import dataclass

import torch
from ignite.engine import Engine
from torch import nn

from medtrain.handlers.events import RunEvents
from medtrain.handlers.progress import Progress


@dataclass(eq=False)
class AverageWeights:
    """Keeps in `average` the mean of `network` after each step so far, where a step counts `decay` times the next.

    The initial weights have no part in it, so it needs no warm-up. All ranks compute the same without a collective.
    """

    network: nn.Module
    average: nn.Module
    decay: float
    progress: Progress

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(RunEvents.STEP_ENDED, self._update)

    @torch.no_grad()
    def _update(self) -> None:
        share = (1 - self.decay) / (1 - self.decay**self.progress.step)
        for mean, weight in zip(self.average.parameters(), self.network.parameters(), strict=True):
            mean.lerp_(weight, share)
        for kept, buffer in zip(self.average.buffers(), self.network.buffers(), strict=True):
            # A counter has no mean, and nor has an attention mask's infinity.
            if buffer.is_floating_point():
                kept.copy_(torch.where(buffer.isfinite(), kept.lerp(buffer, share), buffer))
            else:
                kept.copy_(buffer)
