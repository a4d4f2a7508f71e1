"""The user's label values, and their way to network channels and back."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

Combination = frozenset[str]
"""The structures that one voxel belongs to."""


@dataclass(frozen=True)
class LabelSet:
    """The structures to segment. Value 0 is background.

    A structure is one label value, or several that make a region. Regions may overlap; a later one is painted
    over an earlier one, unless it holds all of that one.
    """

    structures: dict[str, tuple[int, ...]]
    painted: tuple[int, ...]
    """The value that a mask gets for each structure."""
    ignore: int | None = None
    overlaps: tuple[int, ...] = ()
    """Values that no structure is painted with. A mask gets one where just the structures that have it are found."""

    @property
    def values(self) -> tuple[int, ...]:
        """Every label value by class index: background, then the others in rising order."""
        return (0, *sorted({value for values in self.structures.values() for value in values} - {0}))

    @property
    def ignore_index(self) -> int:
        return len(self.values)

    @property
    def has_regions(self) -> bool:
        return any(len(values) > 1 for values in self.structures.values())

    @property
    def mask_dtype(self) -> np.dtype:
        """The smallest integer type that holds every value."""
        return np.result_type(*(np.min_scalar_type(value) for value in self.values))

    def channels(self, activation: str) -> int:
        """Network outputs: one per class under softmax, one per structure under sigmoid."""
        return len(self.values) if activation == "softmax" else len(self.structures)

    def to_indices(self, label: np.ndarray) -> np.ndarray:
        """Class indices for a label volume of the user's values; ignored voxels get `ignore_index`."""
        index_of = {value: index for index, value in enumerate(self.values)}
        if self.ignore is not None:
            index_of[self.ignore] = self.ignore_index
        known = np.array(sorted(index_of))
        indices = np.array([index_of[value] for value in known], dtype=np.min_scalar_type(self.ignore_index))
        # Slice by slice, because the search makes eight bytes per voxel.
        return np.stack([indices[np.searchsorted(known, plane)] for plane in label])

    def membership(self) -> np.ndarray:
        """Whether each class index (columns, `ignore_index` last) belongs to each structure (rows)."""
        return np.array([[value in values for value in self.values] + [False] for values in self.structures.values()])

    def decode(self, probabilities: np.ndarray, activation: str) -> np.ndarray:
        """A mask in the user's values from probabilities whose first axis is the network's channels."""
        if activation == "softmax":
            return np.array(self.values, dtype=self.mask_dtype)[probabilities.argmax(axis=0)]
        mask = np.zeros(probabilities.shape[1:], dtype=self.mask_dtype)
        for output in self.painting_order():
            mask[probabilities[output] > 0.5] = self.painted[output]
        if combined := self._unpainted_values():
            found = probabilities > 0.5
            count = found.sum(axis=0, dtype=np.uint16)
            for value in combined:
                members = [value in values for values in self.structures.values()]
                mask[(count == sum(members)) & found[members].all(axis=0)] = value
        return mask

    def painting_order(self) -> list[int]:
        """The structures' positions as they are declared, but with each before any that it would paint out."""
        regions = [set(values) for values in self.structures.values()]
        order: list[int] = []
        for position, region in enumerate(regions):
            inner = [place for place, earlier in enumerate(order) if regions[earlier] < region]
            order.insert(min(inner, default=len(order)), position)
        return order

    def _unpainted_values(self) -> list[int]:
        """One value for each combination of structures that painting them in order does not give."""
        value_of = self.value_of_combination()
        names, order = list(self.structures), self.painting_order()
        return [
            value
            for members, value in value_of.items()
            if value != next(self.painted[output] for output in reversed(order) if names[output] in members)
        ]

    def absent_from(self, values: Iterable[int]) -> tuple[str, ...]:
        """The structures that have none of these label values."""
        present = set(values)
        return tuple(name for name, own in self.structures.items() if present.isdisjoint(own))

    def value_of_combination(self) -> dict[Combination, int]:
        """Of several values that belong to the same structures, the one that masks are painted with."""
        return {
            frozenset(name for name, values in self.structures.items() if value in values): value
            for value in (*self.values[1:], *self.painted)
        }

    def with_combinations(self, combinations: Iterable[Combination]) -> "LabelSet":
        """With a new value for each combination of structures that has none."""
        new = sorted(set(combinations) - self.value_of_combination().keys(), key=lambda each: (len(each), sorted(each)))
        added = dict(enumerate(new, start=max(*self.values, self.ignore or 0, 0) + 1))
        structures = {
            name: (*values, *(value for value, members in added.items() if name in members))
            for name, values in self.structures.items()
        }
        return LabelSet(structures, self.painted, self.ignore, (*self.overlaps, *added))

    def to_json(self) -> dict[str, Any]:
        structures = [
            {"name": name, "values": list(values), "painted": painted}
            for (name, values), painted in zip(self.structures.items(), self.painted, strict=True)
        ]
        # A run's fingerprint has this text, so it stays as it is for labels with no overlaps.
        overlaps = {"overlaps": list(self.overlaps)} if self.overlaps else {}
        return {"structures": structures, "ignore": self.ignore, **overlaps}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "LabelSet":
        structures = stored["structures"]
        return cls(
            {entry["name"]: tuple(entry["values"]) for entry in structures},
            tuple(entry["painted"] for entry in structures),
            stored["ignore"],
            tuple(stored.get("overlaps", ())),
        )
