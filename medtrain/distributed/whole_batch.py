"""Differentiable access to the whole batch, for layers and losses that mix its samples."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from medtrain.distributed.world import World
from medtrain.errors import UserError


@dataclass(frozen=True)
class _Share:
    world: World
    offset: int
    total: int
    weight: float
    timed: Callable[[], AbstractContextManager]

    def sum(self, local: torch.Tensor) -> torch.Tensor:
        copy = local.clone(memory_format=torch.contiguous_format)
        with self.timed():
            return self.world.sum_(copy)


_share: _Share | None = None


@contextmanager
def sharing_batch(
    world: World, offset: int, total: int, counts: bool, timed: Callable[[], AbstractContextManager]
) -> Iterator[None]:
    """Within this block, this rank holds the samples from `offset` on of a batch of `total`.

    A rank that has no sample runs a stand-in to keep in step; it passes `counts=False` and adds nothing. Outside the
    block the functions below stay local, so a handler on one rank may call the network freely. Each
    collective runs inside `timed()`.
    """
    global _share
    _share = _Share(world, offset, total, float(counts), timed) if world.size > 1 else None
    try:
        yield
    finally:
        _share = None


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, share: _Share) -> torch.Tensor:
        ctx.share = share
        return share.sum(local)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.share.sum(gradient), None


def sum_over_ranks(local: torch.Tensor) -> torch.Tensor:
    return local if _share is None else _SumOverRanks.apply(local * _share.weight, _share)


def whole_batch(local: torch.Tensor) -> torch.Tensor:
    """All ranks' samples, in slot order."""
    if _share is None:
        return local
    before = local.new_zeros((_share.offset, *local.shape[1:]))
    after = local.new_zeros((_share.total - _share.offset - len(local), *local.shape[1:]))
    return sum_over_ranks(torch.cat([before, local, after]))


def batch_norms(module: nn.Module) -> dict[str, _BatchNorm]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, _BatchNorm)}


def synchronise_batch_norms(module: nn.Module) -> None:
    """Make each batch norm use the whole batch's statistics, on any backend. torch's own refuses the CPU."""
    for name, layer in batch_norms(module).items():
        if type(layer).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
            raise UserError(
                f"The layer '{name}' is a batch norm with its own forward ({type(layer).__name__}), so its statistics "
                "cannot be shared among ranks. Hold a plain BatchNorm3d inside it, or use instance or group norm."
            )
        layer.forward = partial(_batch_norm, layer)  # type: ignore[method-assign]


def _batch_norm(layer: Any, features: torch.Tensor) -> torch.Tensor:
    if _share is None or not (layer.training or layer.running_mean is None):
        return _BatchNorm.forward(layer, features)
    values = features.to(torch.promote_types(features.dtype, torch.float32))
    variance, mean = (part.double() for part in torch.var_mean(values, [0, *range(2, values.ndim)], correction=0))
    # In float64, because the variance is about to be the difference of two large numbers.
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * (values.numel() // values.shape[1])
    count, total, squares = sum_over_ranks(moments)
    mean = total / count
    variance = (squares / count - mean**2).clamp(min=0)
    if layer.training and layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked += 1
            momentum = 1 / layer.num_batches_tracked.item() if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean.to(layer.running_mean.dtype), momentum)
            layer.running_var.lerp_((variance * count / (count - 1)).to(layer.running_var.dtype), momentum)
    per_channel = (1, -1, *[1] * (values.ndim - 2))
    scale = torch.rsqrt(variance + layer.eps).to(values.dtype) * (1 if layer.weight is None else layer.weight)
    normalised = (values - mean.to(values.dtype).view(per_channel)) * scale.view(per_channel)
    return (normalised if layer.bias is None else normalised + layer.bias.view(per_channel)).to(features.dtype)
