"""The wrapper that makes any loss right for ignored voxels and for several ranks."""

from collections.abc import Callable

import torch
from monai.losses import FocalLoss
from torch import nn

from medtrain.distributed.whole_batch import sum_over_ranks, whole_batch
from medtrain.nn.losses.dice_cross_entropy import DiceCrossEntropy, VoxelMean
from medtrain.nn.losses.labelled_mean import LEAST_SHARE, MeanOverLabelled
from medtrain.nn.losses.targets import IGNORED

_CERTAIN = 30.0


def needs_whole_batch(loss: Callable) -> bool:
    """Whether the loss is anything but a mean over samples, as far as its attributes tell."""
    keywords = getattr(loss, "keywords", {}) if is_plain_cross_entropy(loss) else {}
    if keywords.get("weight") is not None or keywords.get("reduction") == "sum":
        return True
    for part in loss.modules() if isinstance(loss, nn.Module) else [loss]:
        weighs_classes = isinstance(part, nn.CrossEntropyLoss | nn.NLLLoss) and part.weight is not None
        if getattr(part, "batch", None) is True or getattr(part, "reduction", None) == "sum" or weighs_classes:
            return True
    return False


def is_plain_cross_entropy(loss: Callable) -> bool:
    """torch's own, which takes integer classes with no channel axis."""
    return isinstance(loss, nn.CrossEntropyLoss) or getattr(loss, "func", None) is nn.functional.cross_entropy


def _labelled_share(target: torch.Tensor) -> torch.Tensor:
    """Over the patches of all ranks, so that each labelled voxel counts the same however they are divided."""
    labelled = (target != IGNORED).sum()
    counts = sum_over_ranks(torch.stack([labelled, torch.full_like(labelled, target.numel())]).double())
    return (counts[0] / counts[1]).float()


class Criterion(nn.Module):
    """Any loss, as a function from one head's logits and the target to one number."""

    def __init__(self, loss: Callable, activation: str, has_ignored: bool, sees_whole_batch: bool) -> None:
        super().__init__()
        self.loss = loss
        self.activation, self.has_ignored, self.sees_whole_batch = activation, has_ignored, sees_whole_batch
        self._labelled_share: torch.Tensor | None = None
        for part in self.modules() if has_ignored else ():
            if isinstance(part, VoxelMean | FocalLoss) and getattr(part, "reduction", "mean") == "mean":
                part.register_forward_hook(self._over_labelled_voxels)

    @property
    def mixes_samples(self) -> bool:
        return self.sees_whole_batch or any(getattr(part, "pools_batch", False) for part in self.modules())

    def forward(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        with torch.autocast(logits.device.type, enabled=False):
            if type(self.loss) is not DiceCrossEntropy or self.sees_whole_batch:
                logits = logits.float()  # medtrain's own loss does this a slab at a time.
            if self.has_ignored:
                self._labelled_share = _labelled_share(target)
                logits, target = self._settle_ignored(logits, target)
            if self.sees_whole_batch:
                logits, target = whole_batch(logits), whole_batch(target)
            if is_plain_cross_entropy(self.loss):
                target = target[:, 0].long()
            if self._labelled_share is None or type(self.loss) is DiceCrossEntropy:
                loss = self.loss(logits, target).mean()
            else:
                loss = torch.compiler.disable(self._over_labelled)(logits, target, self._labelled_share)
            self._labelled_share = None
            return loss

    def _over_labelled(self, logits: torch.Tensor, target: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
        with MeanOverLabelled(share):
            return self.loss(logits, target).mean()

    def _over_labelled_voxels(self, part: nn.Module, inputs: object, mean: torch.Tensor) -> torch.Tensor:
        """Ignored voxels add nothing to the sum, and this takes them out of the denominator."""
        return mean if self._labelled_share is None else mean / self._labelled_share.clamp(min=LEAST_SHARE)

    def _settle_ignored(self, logits: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Make ignored voxels background that is predicted with certainty: no loss, no gradient, whatever the loss."""
        background = logits.new_full((1, logits.shape[1], 1, 1, 1), -_CERTAIN)
        if self.activation == "softmax":
            background[:, 0] = _CERTAIN
        return torch.where(target[:, :1] == IGNORED, background, logits), target.clamp(min=0)
