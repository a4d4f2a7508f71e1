"""From a gradient to new weights: clipping, the skip of a bad step, the optimiser and the weight average."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Adam, AdamW, Optimizer

from medtrain.nn.muon import Muon


def steps_on_device(optimizer: Optimizer) -> bool:
    """Whether it takes its rate from a tensor, and skips a step by itself.

    Fused SGD takes the flag too, but a skipped first step leaves it with a momentum of undefined values.
    """
    if type(optimizer) is Muon:
        return bool(optimizer.defaults["fused"])
    return type(optimizer) in (Adam, AdamW) and all(group["fused"] for group in optimizer.param_groups)


class Stepper:
    """Steps an optimiser. Schedulers and handlers still find plain numbers in its groups."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self.optimizer = optimizer
        self._device = device
        self._rates: list[torch.Tensor] = []

    def send_rates(self) -> None:
        groups = self.optimizer.param_groups
        # A handler may have added a group.
        self._rates += [torch.zeros((), device=self._device) for _ in groups[len(self._rates) :]]
        for rate, group in zip(self._rates, groups, strict=True):
            rate.fill_(group["lr"])

    def step_unless(self, is_bad: torch.Tensor) -> None:
        if steps_on_device(self.optimizer):
            with self._told_by_tensors(is_bad):
                self.optimizer.step()
        elif not is_bad:
            self.optimizer.step()

    @contextmanager
    def _told_by_tensors(self, is_bad: torch.Tensor) -> Iterator[None]:
        optimizer: Any = self.optimizer
        as_given = [(group["lr"], group.get("capturable", False)) for group in optimizer.param_groups]
        optimizer.found_inf = is_bad.float()  # This is how torch's loss scaler tells a fused optimiser.
        # torch refuses a capture without this option, and warns of the option without a capture.
        is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        for group, rate in zip(optimizer.param_groups, self._rates, strict=True):
            group.update(lr=rate, capturable=is_captured)
        try:
            yield
        finally:
            del optimizer.found_inf
            for group, (lr, capturable) in zip(optimizer.param_groups, as_given, strict=True):
                group.update(lr=lr, capturable=capturable)


class WeightAverage:
    """Keeps in `average` the mean of `network` after each step so far, where a step counts `decay` times the next.

    The initial weights have no part in it, so it needs no warm-up. All ranks compute the same without a collective.
    """

    def __init__(self, network: nn.Module, average: nn.Module, decay: float, device: torch.device) -> None:
        self._network, self._average, self._decay = network, average, decay
        self._share = torch.zeros((), device=device)
        # A counter has no mean, and nor has an attention mask's infinity.
        self._has_mean = [each.is_floating_point() and bool(each.isfinite().all()) for each in _tensors(network)]

    def send_share(self, step: int) -> None:
        self._share.fill_((1 - self._decay) / (1 - self._decay**step))

    @torch.no_grad()
    def update(self) -> None:
        pairs = list(zip(_tensors(self._average), _tensors(self._network), self._has_mean, strict=True))
        means, values = zip(*((mean, value) for mean, value, has_mean in pairs if has_mean), strict=True)
        torch._foreach_lerp_(means, values, [self._share] * len(means))
        if others := [(kept, value) for kept, value, has_mean in pairs if not has_mean]:
            kept, values = zip(*others, strict=True)
            torch._foreach_copy_(kept, values)


def _tensors(network: nn.Module) -> Sequence[torch.Tensor]:
    return [*network.parameters(), *network.buffers()]
