"""The default loss, and the wrapper that makes any loss right for ignored voxels and for several ranks."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from medtrain.distributed.whole_batch import sum_over_ranks, whole_batch

IGNORED = -1
"""The value of an ignored voxel in a target."""
_CERTAIN = 30.0
_SPACE = (2, 3, 4)


class DiceCrossEntropy(nn.Module):
    """Soft Dice of the foreground, plus cross-entropy.

    MONAI's `DiceCELoss` takes a softmax across sigmoid channels, which is wrong for regions that overlap. With
    `batch`, Dice is taken over all ranks' patches together, and only its sums travel.
    """

    def __init__(
        self,
        activation: str = "softmax",
        batch: bool = False,
        dice_weight: float = 1.0,
        cross_entropy_weight: float = 1.0,
        smooth: float = 1e-5,
    ) -> None:
        super().__init__()
        if activation not in ("softmax", "sigmoid"):
            raise ValueError(f"activation must be softmax or sigmoid, but is {activation!r}")
        self.activation, self.pools_batch, self.smooth = activation, batch, smooth
        self.dice_weight, self.cross_entropy_weight = dice_weight, cross_entropy_weight

    def forward(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        # Sums over space are several times faster when each channel lies in one piece.
        logits = logits.contiguous()
        if self.activation == "softmax":
            classes = torch.arange(logits.shape[1], device=logits.device).view(1, -1, 1, 1, 1)
            log_probability, target = logits.log_softmax(1), (target == classes).to(logits.dtype)
            cross_entropy = -(log_probability * target).mean() * logits.shape[1]
            probability, target = log_probability[:, 1:].exp(), target[:, 1:]
        else:
            cross_entropy, probability = binary_cross_entropy_with_logits(logits, target), logits.sigmoid()
        sums = torch.stack([(probability * target).sum(_SPACE), probability.sum(_SPACE) + target.sum(_SPACE)])
        overlap, sizes = sum_over_ranks(sums.sum(1)) if self.pools_batch else sums
        dice = (2 * overlap + self.smooth) / (sizes + self.smooth)
        return self.dice_weight * (1 - dice.mean()) + self.cross_entropy_weight * cross_entropy


def needs_whole_batch(loss: Callable) -> bool:
    """Whether the loss is anything but a mean over samples, as far as its attributes tell."""
    for part in loss.modules() if isinstance(loss, nn.Module) else [loss]:
        weighs_classes = isinstance(part, nn.CrossEntropyLoss | nn.NLLLoss) and part.weight is not None
        if getattr(part, "batch", None) is True or getattr(part, "reduction", None) == "sum" or weighs_classes:
            return True
    return False


class Criterion(nn.Module):
    """Any loss, as a function from one head's logits and the target to one number."""

    def __init__(self, loss: Callable, activation: str, has_ignored: bool, sees_whole_batch: bool) -> None:
        super().__init__()
        self.loss = loss
        self.activation, self.has_ignored, self.sees_whole_batch = activation, has_ignored, sees_whole_batch

    @property
    def mixes_samples(self) -> bool:
        return self.sees_whole_batch or any(getattr(part, "pools_batch", False) for part in self.modules())

    def forward(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        with torch.autocast(logits.device.type, enabled=False):
            logits = logits.float()
            if self.has_ignored:
                logits, target = self._settle_ignored(logits, target)
            if self.sees_whole_batch:
                logits, target = whole_batch(logits), whole_batch(target)
            if isinstance(self.loss, nn.CrossEntropyLoss):
                target = target[:, 0].long()
            return self.loss(logits, target).mean()

    def _settle_ignored(self, logits: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Make ignored voxels background that is predicted with certainty: no loss, no gradient, whatever the loss."""
        background = logits.new_full((1, logits.shape[1], 1, 1, 1), -_CERTAIN)
        if self.activation == "softmax":
            background[:, 0] = _CERTAIN
        return torch.where(target[:, :1] == IGNORED, background, logits), target.clamp(min=0)
