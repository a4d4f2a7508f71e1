"""What a step reads on the host. A CUDA graph freezes all of it, so a replay is right only while it stays the same."""

from collections import deque
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

_PLAIN = (type(None), bool, int, float, str, np.generic)
_PASSED_OVER = ("training",)
"""Each step sets it anew."""


def attributes(owner: object, device: torch.device) -> Any:
    """Every value on the host and every address on `device` that can be reached from `owner`, in a form to compare."""
    seen: set[int] = set()

    def described(value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, torch.Tensor):
            return id(value), value.requires_grad, value.data_ptr() if value.device == device else value.tolist()
        if isinstance(value, np.ndarray):
            return value.tobytes()
        if id(value) in seen or isinstance(value, type | ModuleType | FunctionType):
            return None
        seen.add(id(value))
        if isinstance(value, Mapping):
            return [described(item) for key, item in value.items() if key not in _PASSED_OVER]
        if isinstance(value, list | tuple | set | deque):
            return list(map(described, value))
        return id(value), described(getattr(value, "__dict__", None))

    return described(owner)


def options(optimizer: Optimizer) -> list[dict[str, Any]]:
    """All but the rates, which go to the device before each step."""
    groups = optimizer.param_groups
    return [{name: value for name, value in group.items() if name not in ("lr", "params")} for group in groups]


def has_hooks(network: nn.Module) -> bool:
    """A replay would not call them."""
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    owners = [*network.modules(), *network.parameters()]
    return any(getattr(owner, kind, None) for owner in owners for kind in (*kinds, "_post_accumulate_grad_hooks"))
