"""Instance norm by a faster way on a GPU.

torch's own copies a channels-last input to the other layout and back, and gives each channel to a single block of
threads. That takes two thirds of the largest planned network's step.
"""

from functools import partial

import torch
from torch import nn

_FEWEST_VALUES = 2**22
"""Per sample. Below this, a launch for each sample costs more than it saves."""


def use_gpu_kernels(network: nn.Module) -> None:
    """Change how the layers compute, and leave their types and state as they are."""
    for layer in network.modules():
        if type(layer) is nn.InstanceNorm3d and not layer.track_running_stats:
            layer.forward = partial(_instance_norm, layer)  # type: ignore[method-assign]


def _instance_norm(layer: nn.InstanceNorm3d, features: torch.Tensor) -> torch.Tensor:
    if torch.compiler.is_compiling() or features.ndim != 5 or features.shape[1:].numel() < _FEWEST_VALUES:
        return nn.InstanceNorm3d.forward(layer, features)
    # Batch norm of one sample is its instance norm, and has kernels for this layout.
    samples = [
        nn.functional.batch_norm(sample, None, None, layer.weight, layer.bias, training=True, eps=layer.eps)
        for sample in features.split(1)
    ]
    return torch.cat(samples) if len(samples) > 1 else samples[0]
