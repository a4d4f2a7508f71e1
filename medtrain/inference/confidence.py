"""Signs of how good a mask is that need no label: how sure each network is, and how well the networks agree."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

import numpy as np
import torch

from medtrain.inference.ensemble import activated
from medtrain.planning.plan import Plan
from medtrain.preprocessing.grid_mapping import GridMapping, ProbabilityRows

ByStructure = dict[str, float]

NEGLIGIBLE = 0.01
"""Voxels with less probability of any label are left out, or a wide field of view would outweigh a small organ."""


class Opinion:
    """What one network makes of one scan, gathered on its own grid as its probabilities stream past."""

    def __init__(self, plan: Plan, mapping: GridMapping, keeps_classes: bool = False) -> None:
        self.plan, self.mapping = plan, mapping
        self._outputs = list(plan.outputs_of_structures.values())
        self._overlap, self._sizes = np.zeros((2, len(self._outputs)))
        index_type = np.min_scalar_type(plan.labels.ignore_index)
        self._classes = np.zeros(mapping.shape, index_type) if keeps_classes else None

    def listening_to(self, rows_of: ProbabilityRows) -> Callable[[slice], Iterator[torch.Tensor]]:
        def passing_on(columns: slice) -> Iterator[torch.Tensor]:
            rows = slice(0, 0)
            for piece in rows_of(columns):
                rows = slice(rows.stop, rows.stop + piece.shape[1])
                self._add(activated(piece, self.plan) if self.plan.nnunet else piece, rows, columns)
                yield piece

        return passing_on

    def _add(self, piece: torch.Tensor, rows: slice, columns: slice) -> None:
        labels = self.plan.labels
        matters = piece[0] < 1 - NEGLIGIBLE if self.plan.activation == "softmax" else piece.amax(0) > NEGLIGIBLE
        # In NumPy, whose sums do not depend on the number of threads.
        by_output = piece[:, matters].cpu().numpy()
        by_structure = np.stack([by_output[outputs].sum(0) for outputs in self._outputs])
        is_inside = by_structure > 0.5
        self._overlap += (by_structure * is_inside).sum(1, dtype=np.float64)
        self._sizes += is_inside.sum(1) + by_structure.sum(1, dtype=np.float64)
        if self._classes is not None:
            mask = labels.decode(by_output, self.plan.activation)
            self._classes[rows, columns][matters.cpu().numpy()] = labels.to_indices(mask[None])[0]

    def confidence(self) -> ByStructure:
        """The Dice that its mask would have if its probabilities were right; 0 for what it does not find."""
        dice = 2 * self._overlap / np.maximum(self._sizes, 1)
        return dict(zip(self.plan.labels.structures, dice.tolist(), strict=True))

    def classes(self, on_scan: bool) -> np.ndarray:
        """Its own mask, as class indices, to compare with those of other networks."""
        assert self._classes is not None
        if not on_scan:
            return self._classes
        mapping = self.mapping
        edges = zip(mapping.shape, mapping.crop_shape, strict=True)
        nearest = [(2 * np.arange(target) + 1) * source // (2 * target) for source, target in edges]
        resized = np.zeros(mapping.scan_shape, self._classes.dtype)
        resized[mapping.crop] = self._classes[np.ix_(*nearest)]
        return resized


def agreement(opinions: Sequence[Opinion]) -> ByStructure:
    """The mean Dice between the masks of any two networks, of which at least one finds the structure."""
    labels = opinions[0].plan.labels
    grids_differ = any(each.mapping != opinions[0].mapping for each in opinions)
    masks = [each.classes(on_scan=grids_differ) for each in opinions]
    belongs = labels.membership().astype(np.int64)
    total, pairs = np.zeros((2, len(belongs)))
    for one, other in combinations(masks, 2):
        counts = _confusion(one, other, belongs.shape[1])
        sizes = belongs @ (counts.sum(0) + counts.sum(1))
        total += 2 * (belongs @ counts * belongs).sum(1) / np.maximum(sizes, 1)
        pairs += sizes > 0
    return dict(zip(labels.structures, (total / np.maximum(pairs, 1)).tolist(), strict=True))


def _confusion(one: np.ndarray, other: np.ndarray, classes: int) -> np.ndarray:
    """How many voxels have each pair of classes, apart from those that are background in both masks."""
    either = (one | other) > 0
    pairs = one[either].astype(np.int64) * classes + other[either]
    return np.bincount(pairs, minlength=classes**2).reshape(classes, classes)
