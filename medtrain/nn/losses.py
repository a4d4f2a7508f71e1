"""The default loss, and the wrapper that makes any loss right for ignored voxels and for several ranks."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from medtrain.distributed.whole_batch import sum_over_ranks, whole_batch

IGNORED = -1
"""The value of an ignored voxel in a target."""
_CERTAIN = 30.0
_MANY_CLASSES = 8
_SPACE = (2, 3, 4)
_DICE_FLOOR = 0.05
"""Added under the logarithm, so that a sliver of a label at a patch's edge cannot take over the gradient."""


class DiceCrossEntropy(nn.Module):
    """Soft Dice of the foreground, plus cross-entropy.

    MONAI's `DiceCELoss` takes a softmax across sigmoid channels, which is wrong for regions that overlap. With
    `batch`, Dice is taken over all ranks' patches together, and only its sums travel.

    With `logarithmic`, the Dice term is `-log(Dice)` over the labels that occur, and not `1 - Dice` over all. A label
    that the network still misses then pulls as hard as any other, where plain Dice has next to no gradient for it.
    """

    def __init__(
        self,
        activation: str = "softmax",
        batch: bool = False,
        dice_weight: float = 1.0,
        cross_entropy_weight: float = 1.0,
        smooth: float = 1e-5,
        logarithmic: bool = False,
    ) -> None:
        super().__init__()
        if activation not in ("softmax", "sigmoid"):
            raise ValueError(f"activation must be softmax or sigmoid, but is {activation!r}")
        self.activation, self.pools_batch, self.smooth = activation, batch, smooth
        self.dice_weight, self.cross_entropy_weight = dice_weight, cross_entropy_weight
        self.logarithmic = logarithmic

    def forward(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        # Many classes are done a voxel at a time, with no one-hot target; few are faster a channel at a time.
        is_lean = self.logarithmic and self.activation == "softmax" and logits.shape[1] >= _MANY_CLASSES
        cross_entropy, sums = _sums_by_voxel(logits, target) if is_lean else self._sums_by_channel(logits, target)
        overlap, sizes, labelled = sum_over_ranks(sums.sum(1, keepdim=True)) if self.pools_batch else sums
        dice = (2 * overlap + self.smooth) / (sizes + self.smooth)
        if self.logarithmic:
            occurs = labelled > 0
            errors = -((dice + _DICE_FLOOR) / (1 + _DICE_FLOOR)).log() * occurs
            dice_loss = (errors.sum(1) / occurs.sum(1).clamp(min=1)).mean()
        else:
            dice_loss = 1 - dice.mean()
        return self.dice_weight * dice_loss + self.cross_entropy_weight * cross_entropy

    def _sums_by_channel(self, logits: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The cross-entropy, and per sample and label: the overlap, both sizes together, and the target's size."""
        logits = logits.contiguous()
        if self.activation == "softmax":
            classes = torch.arange(logits.shape[1], device=logits.device).view(1, -1, 1, 1, 1)
            log_probability, target = logits.log_softmax(1), (target == classes).to(logits.dtype)
            cross_entropy = -(log_probability * target).mean() * logits.shape[1]
            probability, target = log_probability[:, 1:].exp(), target[:, 1:]
        else:
            cross_entropy, probability = binary_cross_entropy_with_logits(logits, target), logits.sigmoid()
        labelled = target.sum(_SPACE)
        sums = [(probability * target).sum(_SPACE), probability.sum(_SPACE) + labelled, labelled]
        return cross_entropy, torch.stack(sums)


def _sums_by_voxel(logits: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """What `_sums_by_channel` gives under softmax, from a single array of the logits' size."""
    probability = logits.movedim(1, -1).flatten(2, 3).softmax(-1)
    classes = target[:, 0].flatten(2).long()
    own = probability.gather(-1, classes[..., None])[..., 0]
    # A plane at a time, so that no float32 sum grows long enough to lose its accuracy.
    zeros = own.new_zeros(*own.shape[:2], logits.shape[1])
    overlap, labelled = (zeros.scatter_add(2, classes, values).sum(1) for values in (own, torch.ones_like(own)))
    sums = torch.stack([overlap, probability.sum((1, 2)) + labelled, labelled])
    return -own.clamp(min=1e-30).log().mean(), sums[..., 1:]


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
