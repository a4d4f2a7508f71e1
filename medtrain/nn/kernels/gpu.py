"""Instance norm and flat convolutions by a faster way on a GPU.

cuDNN has more and better kernels for two dimensions than for three.

torch's own instance norm copies a channels-last input to the other layout and back, and gives each channel to a single
block of threads. That takes two thirds of the largest planned network's step.
"""

from functools import partial
from typing import Any

import torch
from torch import nn

_FEWEST_VALUES = 2**22
"""Per sample. Below this, a launch for each sample costs more than it saves."""


def use_gpu_kernels(network: nn.Module) -> None:
    """Change how the layers compute, and leave their types and state as they are."""
    for layer in network.modules():
        if type(layer) is nn.InstanceNorm3d and not layer.track_running_stats:
            layer.forward = partial(_instance_norm, layer)  # type: ignore[method-assign]
        elif type(layer) is nn.Conv3d and _is_flat(layer):
            layer.forward = partial(_flat_convolution, layer)  # type: ignore[method-assign]


def _is_flat(layer: nn.Conv3d) -> bool:
    return layer.kernel_size[0] == 1 and layer.padding[0] == 0 and layer.padding_mode == "zeros"


def _flat_convolution(layer: nn.Conv3d, features: torch.Tensor) -> torch.Tensor:
    if features.ndim != 5 or features.shape[2] != 1:
        return nn.Conv3d.forward(layer, features)
    options: Any = (layer.stride[1:], layer.padding[1:], layer.dilation[1:], layer.groups)
    return _with_depth(nn.functional.conv2d(features.squeeze(2), layer.weight.squeeze(2), layer.bias, *options))


def _with_depth(features: torch.Tensor) -> torch.Tensor:
    """A plain `unsqueeze` gives strides by which the next layer would not know the channels to be last."""
    return features.movedim(1, -1).unsqueeze(1).movedim(-1, 1)


def _instance_norm(layer: nn.InstanceNorm3d, features: torch.Tensor) -> torch.Tensor:
    if torch.compiler.is_compiling() or features.ndim != 5 or features.shape[1:].numel() < _FEWEST_VALUES:
        return nn.InstanceNorm3d.forward(layer, features)
    # Batch norm of one sample is its instance norm, and has kernels for this layout.
    samples = [
        nn.functional.batch_norm(sample, None, None, layer.weight, layer.bias, training=True, eps=layer.eps)
        for sample in features.split(1)
    ]
    return torch.cat(samples) if len(samples) > 1 else samples[0]
