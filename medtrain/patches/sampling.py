"""Training patches. Each is a pure function of (seed, step, slot in the global batch)."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from medtrain import heartbeat
from medtrain.errors import UserError
from medtrain.patches.augment import Augment
from medtrain.patches.cache import CaseCache
from medtrain.patches.cache_entry import CachedCase
from medtrain.patches.on_device import PendingPatch, finished
from medtrain.patches.patch import PatchSource
from medtrain.patches.seeds import Purpose, generator, seed_globals
from medtrain.planning.plan import Plan
from medtrain.planning.position import position_lines

_POSITION_NOISE = 0.01
"""Of the scan's extent."""


@lru_cache(maxsize=4)
def _case_order(seed: int, cases: int, sweep: int) -> np.ndarray:
    return generator(seed, Purpose.CASE_ORDER, sweep).permutation(cases)


class PatchSampler(Dataset):
    """Item `step` (counted from 1) is the given slots of that step's batch.

    With `leaves_pending`, the default augmentation is drawn and not yet applied: `on_device.finished` does that.
    """

    def __init__(
        self,
        cache: CaseCache,
        names: Sequence[str],
        plan: Plan,
        transform: Callable,
        seed: int,
        slots: Sequence[int],
        leaves_pending: bool = False,
    ) -> None:
        self._cache, self._names, self._plan = cache, sorted(names), plan
        self._labelled = [name for name in self._names if cache.has_foreground(name)]
        self._transform, self._seed, self._slots = transform, seed, list(slots)
        self._leaves_pending = leaves_pending

    def __getitem__(self, step: int) -> dict[str, Any]:
        if self._plan.augments_on_device and type(self._transform) is Augment:
            names, patches = zip(*(self._pending(step, slot, self._transform) for slot in self._slots), strict=True)
            batch = {"pending": list(patches), "case": list(names), "slot": self._slots}
            return batch if self._leaves_pending else finished(batch, torch.device("cpu"))
        names, images, labels = zip(*(self._sample(step, slot) for slot in self._slots), strict=True)
        if len({tensor.shape[1:] for tensor in images + labels}) > 1:
            raise UserError(
                "`transforms` gave images or labels of different sizes, which cannot form a batch. Have it keep the "
                "size of both; a quarter turn needs two equal patch edges."
            )
        # Stacking copies, so nothing that the network gets is a view into the cache.
        return {"image": torch.stack(images), "label": torch.stack(labels), "case": list(names), "slot": self._slots}

    def untransformed(self, step: int) -> list[dict[str, Any]]:
        """What the transform is given for each slot."""
        return [_as_sample(*self._place(step, slot)[:2]) for slot in self._slots]

    def _place(self, step: int, slot: int) -> tuple[str, PatchSource, np.random.Generator]:
        plan = self._plan
        position = (step - 1) * plan.batch_size + slot
        sweep, index = divmod(position, len(self._names))
        name = self._names[_case_order(self._seed, len(self._names), sweep)[index]]
        random = generator(self._seed, Purpose.PATCH, step, slot)
        # Counted out and not drawn, so that every batch is balanced.
        share = plan.foreground_share
        on_foreground = math.floor((position + 1) * share) > math.floor(position * share)
        if on_foreground and plan.foreground_from_labelled and self._labelled and name not in self._labelled:
            name = self._labelled[random.integers(len(self._labelled))]
        case = self._cache.open(name)
        corner = _corner(case, plan, on_foreground, random)
        return name, PatchSource(case.image, case.label, corner, plan.patch_size, plan.spacing, plan.slice_axis), random

    def _pending(self, step: int, slot: int, augment: Augment) -> tuple[str, PendingPatch]:
        name, source, random = self._place(step, slot)
        patch = augment.draw(source, random)
        heartbeat.beat()
        return name, patch._replace(positions=self._positions(source, random))

    def _sample(self, step: int, slot: int) -> tuple[str, torch.Tensor, torch.Tensor]:
        plan = self._plan
        name, source, random = self._place(step, slot)
        image, label = plain_tensors(transformed(self._transform, _as_sample(name, source), random))
        heartbeat.beat()
        # The trial before the first step may have missed a transform that seldom applies.
        if plan.strict_components and type(self._transform) is not Augment and (fault := label_fault(label, plan)):
            raise UserError(f"In step {step}, `transforms` {fault}")
        if positions := self._positions(source, random):
            image = torch.cat([image, *(line.expand(1, *plan.patch_size) for line in positions)])
        return name, image, label

    def _positions(self, source: PatchSource, random: np.random.Generator) -> list[torch.Tensor]:
        # A little off, so that the network does not lean on how exactly the scans are framed.
        shifted = source.corner + random.normal(0, _POSITION_NOISE, 3) * source.label.shape
        lines = position_lines(shifted.tolist(), source.size, source.label.shape, self._plan.position_axes)
        return [torch.from_numpy(line) for line in lines]


def _as_sample(name: str, source: PatchSource) -> dict[str, Any]:
    image, label = source.cut()
    return {"image": image, "label": label, "case": name, "source": source}


def _corner(case: CachedCase, plan: Plan, on_foreground: bool, random: np.random.Generator) -> np.ndarray:
    patch = np.array(plan.patch_size)
    spare = case.label.shape - patch
    lowest, highest = np.minimum(spare, 0), np.maximum(spare, 0)
    corner = random.integers(lowest, highest, endpoint=True)
    if on_foreground and case.foreground:
        # First a class and then one of its voxels, so that small structures are seen as often as large ones.
        classes = sorted(case.foreground)
        voxels = case.foreground[classes[random.integers(len(classes))]]
        if plan.slice_axis is not None:
            voxels = _in_one_slice(voxels, plan.slice_axis, random)
        corner = voxels[random.integers(len(voxels))].astype(np.int64) - patch // 2
        if plan.foreground_jitter:
            # Or the network would learn that labels lie in the middle of a window.
            corner += np.round(random.uniform(-1, 1, 3) * plan.foreground_jitter * patch).astype(int)
    elif plan.foreground_jitter:
        # By its centre: a corner drawn evenly would hardly ever show the scan's edges, and errors there would stay.
        corner = random.integers(0, case.label.shape) - patch // 2
    return np.clip(corner, lowest, highest)


def _in_one_slice(voxels: np.ndarray, axis: int, random: np.random.Generator) -> np.ndarray:
    """A structure's voxels in one slice, drawn evenly from its own and the two just past its ends.

    A 2D network errs mostly at the ends, which have few voxels and would otherwise seldom be seen.
    """
    along = voxels[:, axis].astype(np.int64)
    drawn = random.choice([along.min() - 1, *np.unique(along), along.max() + 1])
    chosen = voxels[along == np.clip(drawn, along.min(), along.max())].astype(np.int64)
    chosen[:, axis] = drawn
    return chosen


def transformed(transform: Callable, sample: dict[str, Any], random: np.random.Generator) -> Any:
    seed_globals(random)
    if hasattr(transform, "set_random_state"):
        transform.set_random_state(seed=int(random.integers(2**32)))
    return transform(sample)


def label_fault(label: torch.Tensor, plan: Plan) -> str | None:
    """What a transform has done wrong to a label, as the rest of a sentence."""
    if len(label) > 1:
        is_one_hot = len(label) == plan.out_channels and label.min() >= 0 and label.sum(0).max() < 1.001
        if is_one_hot and plan.activation == "softmax" and plan.labels.ignore is None:
            return None  # For a loss that takes it so.
        return (
            f"gives the label {len(label)} channels, and must leave it as class indices. Give an intensity transform "
            "only the key image. For regions, list their values, as in data.labels={whole: [1,2,3], core: [2,3]}."
        )
    if not torch.equal(label, label.round()):
        return (
            "leaves fractional class indices in the label. Give a spatial transform mode=[bilinear,nearest] for its "
            "keys [image,label], and give an intensity transform only the key image."
        )
    highest = plan.labels.ignore_index - (plan.labels.ignore is None)
    if label.min() < 0 or label.max() > highest:
        return f"leaves values in the label that are no class index from 0 to {highest}. Take label out of its keys."
    return None


def plain_tensors(sample: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if isinstance(sample, list) and len(sample) > 1:
        raise UserError(
            f"`transforms` returned {len(sample)} crops of one patch (num_samples), and must return one. "
            "Remove the crop, and set data.patch_size and trainer.batch_size."
        )
    if isinstance(sample, list) and sample:
        sample = sample[0]
    if not isinstance(sample, dict) or not {"image", "label"} <= sample.keys():
        raise UserError(
            f"`transforms` returned a {type(sample).__name__}, but must return one dict with 'image' and 'label'. "
            "It is given a patch that is already cropped; use MONAI's dictionary transforms, whose names end in d."
        )
    return _plain(sample["image"]), _plain(sample["label"])


def _plain(values: Any) -> torch.Tensor:
    """A `MetaTensor` would make every output a view, which in-place activations may not change."""
    if isinstance(values, torch.Tensor):
        return values.as_subclass(torch.Tensor).float()
    return torch.from_numpy(np.ascontiguousarray(values, dtype=np.float32))
