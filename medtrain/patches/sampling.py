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
from medtrain.patches.cache import CaseCache
from medtrain.patches.cache_entry import CachedCase
from medtrain.patches.patch import PatchSource
from medtrain.patches.seeds import Purpose, generator, seed_globals
from medtrain.planning.plan import Plan


@lru_cache(maxsize=4)
def _case_order(seed: int, cases: int, sweep: int) -> np.ndarray:
    return generator(seed, Purpose.CASE_ORDER, sweep).permutation(cases)


class PatchSampler(Dataset):
    """Item `step` (counted from 1) is the given slots of that step's batch."""

    def __init__(
        self, cache: CaseCache, names: Sequence[str], plan: Plan, transform: Callable, seed: int, slots: Sequence[int]
    ) -> None:
        self._cache, self._names, self._plan = cache, sorted(names), plan
        self._transform, self._seed, self._slots = transform, seed, list(slots)

    def __getitem__(self, step: int) -> dict[str, Any]:
        names, images, labels = zip(*(self._sample(step, slot) for slot in self._slots), strict=True)
        # Stacking copies, so nothing that the network gets is a view into the cache.
        return {"image": torch.stack(images), "label": torch.stack(labels), "case": list(names), "slot": self._slots}

    def _sample(self, step: int, slot: int) -> tuple[str, torch.Tensor, torch.Tensor]:
        plan = self._plan
        position = (step - 1) * plan.batch_size + slot
        sweep, index = divmod(position, len(self._names))
        name = self._names[_case_order(self._seed, len(self._names), sweep)[index]]
        case = self._cache.open(name)
        random = generator(self._seed, Purpose.PATCH, step, slot)
        # Counted out and not drawn, so that every batch is balanced.
        on_foreground = math.floor((position + 1) * plan.foreground_share) > math.floor(
            position * plan.foreground_share
        )
        corner = _corner(case, plan.patch_size, on_foreground, random)
        source = PatchSource(case.image, case.label, corner, plan.patch_size, plan.spacing)
        image, label = source.cut()

        seed_globals(random)
        if hasattr(self._transform, "set_random_state"):
            self._transform.set_random_state(seed=int(random.integers(2**32)))
        sample = self._transform({"image": image, "label": label, "case": name, "source": source})
        heartbeat.beat()
        return name, *_plain_tensors(sample)


def _corner(case: CachedCase, patch: Sequence[int], on_foreground: bool, random: np.random.Generator) -> np.ndarray:
    spare = np.subtract(case.label.shape, patch)
    lowest, highest = np.minimum(spare, 0), np.maximum(spare, 0)
    anywhere = random.integers(lowest, highest, endpoint=True)
    if not on_foreground or not case.foreground:
        return anywhere
    # First a class and then one of its voxels, so that small structures are seen as often as large ones.
    classes = sorted(case.foreground)
    voxels = case.foreground[classes[random.integers(len(classes))]]
    centre = voxels[random.integers(len(voxels))].astype(np.int64)
    return np.clip(centre - np.floor_divide(patch, 2), lowest, highest)


def _plain_tensors(sample: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if isinstance(sample, list) and len(sample) == 1:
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
