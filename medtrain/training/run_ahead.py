"""What lets the host queue the next step while the device still works on this one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Adam, AdamW, Optimizer
from torch.utils._pytree import tree_map_only

from medtrain.nn.muon import Muon


class HostCopy:
    """Tensors on their way to the host. Reading them waits for the work that made them, and for none queued since."""

    def __init__(self, tensors: Any, device: torch.device) -> None:
        self._copies = tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", non_blocking=True), tensors)
        self._arrival = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def read(self) -> Any:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copies


def can_skip_on_device(optimizer: Optimizer) -> bool:
    """Fused SGD takes the flag too, but a skipped first step leaves it with a momentum of undefined values."""
    if type(optimizer) is Muon:
        return bool(optimizer.defaults["fused"])
    return type(optimizer) in (Adam, AdamW) and all(group["fused"] for group in optimizer.param_groups)


@contextmanager
def skipping_if(is_bad: torch.Tensor, optimizer: Any) -> Iterator[None]:
    """A step in this block changes nothing if `is_bad`. This is how torch's loss scaler tells a fused optimiser."""
    optimizer.found_inf = is_bad.float()
    try:
        yield
    finally:
        del optimizer.found_inf
