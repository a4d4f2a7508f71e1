"""One scan's pseudo-label: the teacher's mask, cleaned by what the labelled cases show, and how far it is trusted."""

import zlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from medtrain.datasets.dataset import CaseStats
from medtrain.imaging.labels import LabelSet
from medtrain.patches.cache import PseudoLabel, class_positions
from medtrain.planning.parts import HINT, part_rules
from medtrain.runtime.ensemble import Member, mask_of
from medtrain.runtime.postprocess import remove_stray_parts
from medtrain.runtime.preprocess import GridMapping
from medtrain.runtime.review.confidence import Confidence
from medtrain.runtime.segmenter import Segmenter, strips_for
from medtrain.runtime.steps.step import Frame


class PackedMask(NamedTuple):
    """Class indices on the network's grid, small enough for a checkpoint. `ignore_index` marks the stray parts."""

    shape: tuple[int, ...]
    dtype: str
    content: bytes

    @classmethod
    def of(cls, classes: np.ndarray) -> "PackedMask":
        return cls(classes.shape, classes.dtype.str, zlib.compress(classes.tobytes(), 1))

    def unpacked(self, labels: LabelSet) -> PseudoLabel:
        """Stray parts are background, and get patches like a label, since the network has just taken them for one."""
        classes = np.frombuffer(zlib.decompress(self.content), self.dtype).reshape(self.shape).copy()
        positions = class_positions(classes)
        if labels.ignore_index in positions:
            positions[0] = positions.pop(labels.ignore_index)
            classes[classes == labels.ignore_index] = 0
        return PseudoLabel(classes, positions)

    def stored(self) -> list[Any]:
        return [list(self.shape), self.dtype, torch.frombuffer(bytearray(self.content), dtype=torch.uint8)]

    @classmethod
    def restored(cls, stored: Sequence[Any]) -> "PackedMask":
        shape, dtype, content = stored
        return cls(tuple(shape), dtype, content.numpy().tobytes())


class Rated(NamedTuple):
    trust: float
    """The Dice that the teacher's own mask is expected to have, from 0 to 1."""
    mask: PackedMask


def on_own_grid(segmenter: Segmenter, image: np.ndarray) -> tuple[Member, int]:
    """A preprocessed image's outputs, which stay on the network's grid, and the strips to read them in."""
    mapping = GridMapping((Frame(image.shape[1:], segmenter.spec.spacing),))
    return segmenter.member(image, mapping), strips_for([segmenter], [mapping])


class PseudoLabeller:
    def __init__(
        self, labels: LabelSet, labelled: Sequence[CaseStats], undrawn: Sequence[Collection[str]], removes_parts: bool
    ) -> None:
        """`undrawn` has, for each labelled case, the structures that it says nothing about."""
        self._labels = labels
        self._rules = part_rules(labels, labelled, HINT) if removes_parts else ()
        self._usual = {
            name
            for name, values in labels.structures.items()
            if all(
                name in unknown or any(value in case.label_voxels for value in values)
                for case, unknown in zip(labelled, undrawn, strict=True)
            )
            and any(name not in unknown for unknown in undrawn)
        }

    def __call__(self, segmenter: Segmenter, image: np.ndarray, offsets: torch.Tensor) -> Rated:
        (member, strips), confidence = on_own_grid(segmenter, image), Confidence(segmenter.spec)
        lowered = member.logits.mapped(lambda piece: piece - offsets.to(piece.device))
        mask = mask_of([replace(member, logits=lowered, confidence=confidence)], strips)
        return self.rated(mask, confidence.by_structure(), segmenter.spec.spacing)

    def rated(self, mask: np.ndarray, expected_dice: dict[str, float], spacing: Sequence[float]) -> Rated:
        """`mask` has the user's label values, and is cleaned in place."""
        labels = self._labels
        raw = labels.to_indices(mask)
        remove_stray_parts(mask, labels, self._rules, spacing)
        classes = labels.to_indices(mask)
        members = labels.membership()
        before, after = (members @ np.bincount(each[each > 0], minlength=members.shape[1]) for each in (raw, classes))
        dice = {
            name: expected_dice[name] * 2 * min(found, kept) / (found + kept)
            for name, found, kept in zip(labels.structures, before.tolist(), after.tolist(), strict=True)
            if kept
        }
        # A mask without a structure that the network has yet to learn would teach it that there is none.
        trust = fmean(dice.values()) if dice and self._usual <= dice.keys() else 0.0
        classes[(raw > 0) & (classes == 0)] = labels.ignore_index
        # Rounded, so that the last bits of a sum decide nothing.
        return Rated(round(trust, 3), PackedMask.of(classes))
