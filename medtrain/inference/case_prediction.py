"""One scan, from its files to its mask file. Both `predict` and an exported bundle run this."""

import math
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from medtrain import heartbeat
from medtrain.datasets.dataset import Case
from medtrain.errors import MedtrainError, RunFailed, UserError
from medtrain.imaging.filenames import volume_files
from medtrain.imaging.nifti import Grid, ReadOptions, read_image, write_volume
from medtrain.imaging.postprocess import largest_component
from medtrain.imaging.resampling import resampled_shape
from medtrain.inference.segmenter import Segmenter, segment_together
from medtrain.planning.grid_mapping import FLOAT_BYTES, GridMapping
from medtrain.planning.preprocess import preprocess
from medtrain.text import by, counted, some

if TYPE_CHECKING:  # A bundle has one process, and ships nothing of `distributed`.
    from medtrain.distributed.world import World

PROBABILITY_BYTES_IN_MEMORY = 2**29


@dataclass(frozen=True)
class Outputs:
    """What is written for each case, and where."""

    folder: Path
    largest_component: bool = False
    with_probabilities: bool = False
    option: str = "--out"
    """The option that named the folder, for messages."""

    def mask(self, case: Case) -> Path:
        return self.folder / f"{case.name}.nii.gz"

    def probabilities(self, case: Case) -> Path:
        # In a folder of their own, so that the masks can be handed to `evaluate` as they lie.
        return self.folder / "probabilities" / f"{case.name}.nii.gz"

    def files(self, case: Case) -> list[Path]:
        return [self.mask(case), self.probabilities(case)] if self.with_probabilities else [self.mask(case)]

    def is_finished(self, case: Case) -> bool:
        return all(file.is_file() for file in self.files(case))

    def make_folders(self) -> None:
        deepest = self.folder / "probabilities" if self.with_probabilities else self.folder
        try:
            deepest.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.folder}: {error.strerror}. Choose another {self.option} folder."
            ) from None

    def refuse_to_overwrite(self, cases: Sequence[Case]) -> None:
        """Files are compared and not their names, which links and case-blind file systems can make differ."""
        sources: dict[object, Path] = {}
        for case in cases:
            for volume in filter(None, (*case.images, case.label)):
                with suppress(UserError):  # Half of a .hdr/.img pair fails by itself when it is read.
                    sources |= {_identity(file): file for file in volume_files(volume)}
        for case in cases:
            for target in self.files(case):
                if source := sources.get(_identity(target)):
                    raise UserError(
                        f"The result {target} would overwrite the input {source}. Choose another {self.option} folder."
                    )


def _identity(path: Path) -> tuple[int, int] | str:
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


@dataclass(frozen=True)
class Outcome:
    name: str
    notes: tuple[str, ...] = ()
    error: MedtrainError | None = None


def raise_failures(outcomes: Sequence[Outcome]) -> None:
    """Raise one error that names every case that failed, if any did."""
    failed = [outcome for outcome in outcomes if outcome.error]
    if not failed:
        return
    lines = [f"{len(failed)} of {counted(len(outcomes), 'case')} failed:"]
    lines += [f"  - {outcome.name}: {outcome.error}" for outcome in failed]
    if all(isinstance(outcome.error, UserError) for outcome in failed):
        raise UserError("\n".join(lines))
    raise RunFailed("\n".join(lines))


@dataclass(frozen=True, eq=False)
class _Prepared:
    grid: Grid
    notes: tuple[str, ...]
    images: list[np.ndarray]
    """One per segmenter."""
    mapping: GridMapping
    probabilities: np.ndarray | None
    """Room for them."""


class CasePredictor:
    """With `sharing`, all of that world's ranks must predict the same cases, and rank 0 writes them."""

    def __init__(
        self, segmenters: Sequence[Segmenter], reading: ReadOptions, outputs: Outputs, sharing: "World | None"
    ) -> None:
        self._segmenters = segmenters
        self._reading = reading
        self._outputs = outputs
        self._sharing = sharing
        self._plan = segmenters[0].plan
        self._writes = sharing is None or sharing.is_main

    def predict(self, case: Case) -> Outcome:
        """A fault of this case alone is returned; any other is raised."""
        error: MedtrainError | None = None
        try:
            scan = self._prepared(case)
        except UserError as fault:
            error = fault
        except MemoryError:
            error = RunFailed(f"There is not enough memory to read {some(case.images)}.")
        if self._sharing:
            error = next(filter(None, self._sharing.gather(error)), None)
        if error:
            # The traceback would keep the scan in memory until the end of the job.
            return Outcome(case.name, error=type(error)(str(error)))
        try:
            mask = segment_together(self._segmenters, scan.images, scan.mapping, scan.probabilities)
        except RunFailed as failure:
            return Outcome(case.name, scan.notes, RunFailed(str(failure)))
        scan.images.clear()
        try:
            if self._writes:
                self._write(case, scan, mask)
        except UserError as fault:
            return Outcome(case.name, scan.notes, UserError(str(fault)))
        return Outcome(case.name, scan.notes)

    def _prepared(self, case: Case) -> _Prepared:
        if self._outputs.mask(case).parent != self._outputs.folder:
            raise UserError("Its name cannot be a file's name. Rename the case in the manifest.")
        plan = self._plan
        scan = read_image(case.images, self._reading)
        heartbeat.beat()
        if len(scan.voxels) != plan.in_channels:
            raise UserError(
                f"{some(case.images)} has {counted(len(scan.voxels), 'channel')}, and the network takes "
                f"{plan.in_channels} ({some(plan.channel_names)}). Give one file per channel, named <case>_0000, "
                "<case>_0001 and so on, or one file with the channels along its fourth axis."
            )
        shape = resampled_shape(scan.grid.shape, scan.grid.spacing, plan.spacing)
        if plan.in_channels * math.prod(shape) > self._reading.max_voxels:
            raise UserError(
                f"{case.images[0]} has {scan.grid}, which is {by(shape)} at the network's {by(plan.spacing)} mm. "
                "Check the units in its header, or raise --max-voxels."
            )
        # The folds of an ensemble may each have CT constants of their own.
        plans = {segmenter.plan.normalization: segmenter.plan for segmenter in self._segmenters}
        images = {}
        for normalization, each in plans.items():
            images[normalization], mapping = preprocess(scan.voxels, scan.grid.spacing, each)
        return _Prepared(
            scan.grid,
            scan.notes,
            [images[segmenter.plan.normalization] for segmenter in self._segmenters],
            mapping,
            self._room_for_probabilities(scan.grid) if self._outputs.with_probabilities and self._writes else None,
        )

    def _room_for_probabilities(self, grid: Grid) -> np.ndarray:
        shape = (self._plan.out_channels, *grid.shape)
        folder = self._outputs.folder
        size = math.prod(shape) * FLOAT_BYTES
        if size <= PROBABILITY_BYTES_IN_MEMORY:
            return np.empty(shape, dtype=np.float32)
        if size > shutil.disk_usage(folder).free:
            raise UserError(
                f"Its probabilities need {size / 1e9:.1f} GB in {folder}. Make room, or choose another --out."
            )
        # Not in the temporary folder, which is often held in memory.
        with tempfile.TemporaryFile(dir=folder) as stream:
            return np.memmap(stream, dtype=np.float32, mode="w+", shape=shape)

    def _write(self, case: Case, scan: _Prepared, mask: np.ndarray) -> None:
        if scan.probabilities is not None:
            write_volume(self._outputs.probabilities(case), scan.probabilities, scan.grid)
        if self._outputs.largest_component:
            mask = largest_component(mask, self._plan.labels)
        write_volume(self._outputs.mask(case), mask, scan.grid)
