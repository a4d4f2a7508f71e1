"""Each case is preprocessed once, into a file named after its source's bytes and the settings, so none is stale.

No job waits for another. Entries appear whole, jobs that build the same one write the same bytes, and the first stays.
"""

import errno
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from medtrain import console
from medtrain.datasets.dataset import Case, Dataset
from medtrain.datasets.references import read_reference
from medtrain.datasets.sources import as_checked
from medtrain.errors import RunFailed, UserError
from medtrain.files import clear_abandoned
from medtrain.imaging.resampling import class_boxes
from medtrain.imaging.volumes import ReadOptions, read_image
from medtrain.patches.cache_entry import FORMAT, CachedCase, is_intact, map_entry, write_entry
from medtrain.patches.cache_folder import ELSEWHERE, cache_root, list_entries
from medtrain.planning.orientation import training_turn
from medtrain.runtime.preprocess import preprocess
from medtrain.runtime.spec import ModelSpec
from medtrain.runtime.steps.orient import AlignSlices
from medtrain.runtime.stored import as_json
from medtrain.runtime.views import turns_for
from medtrain.text import by
from medtrain.threads import in_own_order

__all__ = ["CachedCase", "CaseCache", "CaseList", "cache_root"]

POSITIONS_PER_CLASS = 2000
OPEN_CASES = 32
"""Each holds a file descriptor and page tables. Mapping one again takes a tenth of a millisecond."""
MOST_THREADS = 8
"""Each thread holds a whole case in memory."""
_CLEARED = (errno.ENOENT, errno.ESTALE)
"""The cache was cleared during the run, on this host or on another."""

_mapped = lru_cache(maxsize=OPEN_CASES)(map_entry)


class CaseCache:
    """A dataset's cases as a spec preprocesses them. It holds no open file, so it can be pickled or forked."""

    def __init__(self, dataset: Dataset, spec: ModelSpec, root: Path, options: ReadOptions) -> None:
        self._cases, self._spec, self._root, self._options = dict[str, Case](), spec, root, options
        self._settings = {
            "format": FORMAT,
            "affine": options.affine,
            "steps": list(map(as_json, spec.steps)),
            "units": spec.units,
            "values": spec.labels.values,
            "ignore": spec.labels.ignore,
        }
        self._entries, self._digests = dict[str, Path](), dict[str, str]()
        self._stats, self._source = dataset.stats, dataset.root
        for name, stats in dataset.stats.items():
            self.add(name, dataset.cases[name], stats.digest)

    def add(self, name: str, case: Case, digest: str) -> None:
        """`digest` is that of its files. A case that the dataset has no statistics of is unlabelled."""
        key = hashlib.sha256(json.dumps([digest, self._settings]).encode()).hexdigest()[:32]
        self._cases[name], self._digests[name] = case, digest
        self._entries[name] = self._root / "cases" / key[:2] / f"{key}.case"

    def tidy(self) -> None:
        """Clear what killed jobs have left, and list the entries by dataset for `medtrain cache`."""
        for folder in {entry.parent for entry in self._entries.values()}:
            clear_abandoned(folder)
        list_entries(self._root, self._source, self._entries.values())

    def fill(self, names: Iterable[str], threads: int) -> None:
        """Build every entry that is missing or damaged."""
        self.tidy()
        one_name_per_entry = {self._entries[name]: name for name in names}
        pool = ThreadPoolExecutor(min(threads, MOST_THREADS))
        try:
            jobs = [pool.submit(self.ensure, name) for name in in_own_order(one_name_per_entry.values())]
            for job in console.track(as_completed(jobs), "Preprocessing", len(jobs)):
                job.result()
        finally:
            pool.shutdown(cancel_futures=True)
            _mapped.cache_clear()

    def open(self, name: str) -> CachedCase:
        try:
            return _mapped(self._entries[name])
        except OSError as error:
            if error.errno not in _CLEARED:
                raise
            self.ensure(name)
            return _mapped(self._entries[name])

    def ensure(self, name: str) -> None:
        entry = self._entries[name]
        # In this order, an entry that another job adds meanwhile is never taken for a damaged one.
        was_there = entry.exists()
        if is_intact(entry):
            return
        try:
            # The entry is named after the bytes that were checked, so no others may get into it.
            with as_checked(self._cases[name], self._digests[name]):
                case = self._preprocessed(name)
        except MemoryError:
            raise RunFailed(
                f"There is not enough memory to resample case {name} to {by(self._spec.spacing)} mm. "
                "Check the voxel size in its header, or raise data.spacing."
            ) from None
        if is_intact(entry):  # Another job was quicker.
            return
        try:
            write_entry(entry, case, replace=was_there)
        except OSError as error:
            raise UserError(f"Cannot write to the cache {self._root}: {error.strerror}. {ELSEWHERE}") from None

    def _preprocessed(self, name: str) -> CachedCase:
        case = self._cases[name]
        scan = read_image(case.images, self._options).in_units(self._spec.units)
        grid, stats = scan.grid, self._stats.get(name)
        turn = training_turn(stats, self._spec.step(AlignSlices)) if stats else turns_for(self._spec, grid)[0]
        image, mapping = preprocess(scan.voxels, grid, self._spec.steps, turn)
        del scan
        labels = self._spec.labels
        if stats is None:
            return CachedCase(image, np.zeros(mapping.shape, np.min_scalar_type(labels.ignore_index)), {}, mapping)
        label = mapping.forward_labels(labels.to_indices(read_reference(case, self._options, on=grid).voxels))
        return CachedCase(image, label, class_positions(label, leaving=labels.ignore_index), mapping)


class PseudoLabel(NamedTuple):
    """What takes the place of an unlabelled case's blank label."""

    label: np.ndarray
    foreground: dict[int, np.ndarray]


@dataclass(frozen=True)
class CaseList(Sequence[CachedCase]):
    """Some cases of a cache, each opened when it is asked for."""

    cache: CaseCache
    names: Sequence[str]
    pseudo_labels: Mapping[str, PseudoLabel] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: Any) -> Any:
        case, pseudo_label = self.cache.open(self.names[index]), self.pseudo_labels.get(self.names[index])
        return replace(case, **pseudo_label._asdict()) if pseudo_label else case


def class_positions(label: np.ndarray, leaving: int | None = None) -> dict[int, np.ndarray]:
    # Steps of the golden ratio spread evenly, and never fall in with the length of a row as equal steps can.
    fractions = np.sort(np.arange(POSITIONS_PER_CLASS) * (5**0.5 - 1) / 2 % 1)
    positions = {}
    for index, box in class_boxes(label).items():
        if index == leaving:
            continue
        found = np.flatnonzero(label[box] == index)
        if len(found) > POSITIONS_PER_CLASS:
            found = found[(fractions * len(found)).astype(int)]
        corner = [edge.start for edge in box]
        positions[index] = np.stack(np.unravel_index(found, label[box].shape), axis=1) + corner
    return positions
