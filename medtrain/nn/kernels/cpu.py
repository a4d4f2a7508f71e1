"""The same layers by a faster way, where torch's CPU kernels are slow in the channels-last layout.

Instance norm copies its input to the other layout and back, and PReLU's backward pass is not vectorised. Together they
take about a third of a UNet's step. A convolution of a single small sample misses oneDNN altogether.
"""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable

_LAST = torch.channels_last_3d
_FEWEST_VALUES = 100_000
"""Per sample. Below this, the extra calls cost more than they save."""
_FEWEST_TO_HALVE = 20_000
_SLOW_KERNEL_UP_TO = 20_480
"""Of B·C·X·Y: the limit in torch's choice of a convolution backend."""


def use_cpu_kernels(network: nn.Module) -> None:
    """Change how the layers compute, and leave their types and state as they are."""
    for layer in network.modules():
        if type(layer) is nn.InstanceNorm3d and not layer.track_running_stats:
            layer.forward = partial(_instance_norm, layer)  # type: ignore[method-assign]
        elif type(layer) is nn.PReLU and layer.num_parameters == 1:
            layer.forward = partial(_prelu, layer)  # type: ignore[method-assign]
        elif type(layer) is nn.Conv3d and _can_be_halved(layer):
            layer.forward = partial(_convolution, layer)  # type: ignore[method-assign]


def _can_be_halved(layer: nn.Conv3d) -> bool:
    along_x = (layer.kernel_size[0], layer.padding[0], layer.dilation[0])
    return along_x == (3, 1, 1) and layer.stride[0] <= 2 and layer.padding_mode == "zeros"


def _convolution(layer: nn.Conv3d, features: torch.Tensor) -> torch.Tensor:
    """A sample that torch would give to its slow kernel goes in as a batch of its two halves."""
    is_slow = features.ndim == 5 and len(features) == 1 and features.shape[:4].numel() <= _SLOW_KERNEL_UP_TO
    is_slow = is_slow and not torch.is_autocast_enabled("cpu") and features.shape[2] % 4 == 0
    if not (is_slow and _applies(features, _FEWEST_TO_HALVE)):
        return nn.Conv3d.forward(layer, features)
    half = features.shape[2] // 2
    rows = nn.functional.pad(features[0].movedim(0, -1), (0, 0, 0, 0, 0, 0, 1, 1))
    halves = torch.stack([rows[: half + 2], rows[half:]]).movedim(-1, 1)
    padding = (0, int(layer.padding[1]), int(layer.padding[2]))
    output = nn.functional.conv3d(halves, layer.weight, layer.bias, layer.stride, padding, layer.dilation, layer.groups)
    return output.movedim(1, -1).flatten(0, 1)[None].movedim(-1, 1)


def _applies(features: torch.Tensor, fewest_values: int = _FEWEST_VALUES) -> bool:
    is_plain = type(features) is torch.Tensor and features.dtype in (torch.float32, torch.bfloat16)
    is_large = features.shape[1:].numel() >= fewest_values
    return is_plain and is_large and features.is_cpu and not torch.compiler.is_compiling()


def _instance_norm(layer: nn.InstanceNorm3d, features: torch.Tensor) -> torch.Tensor:
    is_last = features.ndim == 5 and not features.is_contiguous() and features.is_contiguous(memory_format=_LAST)
    if not (is_last and _applies(features)):
        return nn.InstanceNorm3d.forward(layer, features)
    return _InstanceNorm.apply(features, layer.weight, layer.bias, layer.eps)


def _prelu(layer: nn.PReLU, features: torch.Tensor) -> torch.Tensor:
    return _PReLU.apply(features, layer.weight) if _applies(features) else nn.PReLU.forward(layer, features)


def _as_tables(features: torch.Tensor) -> torch.Tensor:
    """B×C×X×Y×Z, stored channels-last, seen as B tables with X·Y rows and Z·C columns.

    Batch norm's kernels are fast on such a table. Its long rows fill the vector units even with few channels, and its
    short columns keep their float32 sums accurate.
    """
    batch, channels, x, y, z = features.shape
    return features.permute(0, 2, 3, 4, 1).view(batch, x * y, z * channels)


def _affine(table: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor, out: torch.Tensor) -> None:
    """`out = table * scale + shift` by column, in one pass and with float32 factors whatever the table's type."""
    zeros, unused = torch.zeros_like(scale), [scale.new_empty(0), scale.new_empty(0)]
    torch.native_batch_norm(table, scale, shift, zeros, zeros + 1, False, 0.0, 0.0, out=(out, *unused))


class _InstanceNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
    ) -> torch.Tensor:
        batch, channels, *_, depth = features.shape
        tables = _as_tables(features)
        # Given float32 running values, the kernel answers in float32 for a bfloat16 table too.
        scratch = torch.zeros(depth * channels)
        moments = [torch.batch_norm_update_stats(table, scratch, scratch, 0.0) for table in tables]
        columns = torch.stack([torch.stack(pair) for pair in moments])
        means, variances = columns.view(batch, 2, depth, channels).unbind(1)
        mean = means.mean(1)
        inverse_spread = ((variances + (means - mean[:, None]).square()).mean(1) + eps).rsqrt()
        scale = inverse_spread if weight is None else inverse_spread * weight
        shift = -mean * scale if bias is None else bias - mean * scale
        output = torch.empty_like(features)
        for arguments in zip(tables, scale.repeat(1, depth), shift.repeat(1, depth), _as_tables(output), strict=True):
            _affine(*arguments)
        ctx.save_for_backward(features, mean, inverse_spread, scale)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        features, mean, inverse_spread, scale = ctx.saved_tensors
        batch, channels, *_, depth = features.shape
        tables, gradients = _as_tables(features), _as_tables(gradient.contiguous(memory_format=_LAST))
        ones, only_sums = torch.ones(depth * channels), [False, True, True]
        sums = [
            torch.ops.aten.native_batch_norm_backward(rows, table, ones, None, None, *moments, True, 0.0, only_sums)[1:]
            for rows, table, *moments in zip(
                gradients, tables, mean.repeat(1, depth), inverse_spread.repeat(1, depth), strict=True
            )
        ]
        along, plain = (
            torch.stack([torch.stack(pair) for pair in sums]).view(batch, 2, depth, channels).sum(2).unbind(1)
        )
        # The gradient, less its mean and its part along the normalised features.
        voxels = features.shape[2:].numel()
        slope = -scale * inverse_spread * along / voxels
        shift = -scale * plain / voxels - slope * mean
        result = torch.empty_like(features)
        for arguments in zip(tables, slope.repeat(1, depth), shift.repeat(1, depth), _as_tables(result), strict=True):
            _affine(*arguments)
        _as_tables(result).addcmul_(gradients, scale.repeat(1, depth)[:, None].to(result.dtype))
        _, wants_weight, wants_bias, _ = ctx.needs_input_grad
        return result, along.sum(0) if wants_weight else None, plain.sum(0) if wants_bias else None, None


class _PReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: torch.Tensor, slope: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(features)
        ctx.slope = slope.item()
        return nn.functional.leaky_relu(features, ctx.slope)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        (features,) = ctx.saved_tensors
        slope_gradient = features.clamp(max=0).mul_(gradient).sum().float().view(1)
        return torch.ops.aten.leaky_relu_backward(gradient, features, ctx.slope, False), slope_gradient
