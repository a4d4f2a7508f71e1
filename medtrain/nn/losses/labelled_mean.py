"""Taking ignored voxels out of the denominator of torch's cross-entropies, wherever in a loss they are called."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

LEAST_SHARE = 1e-6
_OVER_CLASSES = (functional.cross_entropy, functional.nll_loss)
_PER_CHANNEL = (functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits)


class MeanOverLabelled(TorchFunctionMode):
    """Ignored voxels reach a loss as background with no error, so a mean is too small by the labelled `share`.

    torch's loss modules call these functions too.
    """

    def __init__(self, share: torch.Tensor) -> None:
        super().__init__()
        self._share = share

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in _OVER_CLASSES + _PER_CHANNEL:
            return result
        given = signature(func).bind(*args, **kwargs or {})
        given.apply_defaults()
        arguments = given.arguments
        if arguments["reduction"] != "mean":
            return result
        share, target = self._share, arguments["target"]
        if func in _OVER_CLASSES and not target.is_floating_point():
            share = _share_of_weights(share, target, arguments["weight"], arguments["ignore_index"])
        return result / share.clamp(min=LEAST_SHARE)


def _share_of_weights(
    share: torch.Tensor, classes: torch.Tensor, weight: torch.Tensor | None, left_out: int
) -> torch.Tensor:
    """The denominator is the sum of the voxels' weights, in which the ignored ones count as background."""
    if left_out == 0:
        return torch.ones_like(share)
    if weight is None and left_out < 0:
        return share
    counts = classes != left_out
    background, weights = (1.0, counts) if weight is None else (weight[0], weight[classes * counts] * counts)
    return 1 - (1 - share) * background / weights.float().mean()
