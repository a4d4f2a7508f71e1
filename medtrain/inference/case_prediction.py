"""One scan, from its files to its mask file. Both `predict` and an exported bundle run this."""

import math
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from medtrain import heartbeat
from medtrain.datasets.dataset import Case
from medtrain.errors import MedtrainError, RunFailed, UserError
from medtrain.files import clear_abandoned
from medtrain.imaging.formats.registry import RESULT_EXTENSIONS, result_format, volume_files
from medtrain.imaging.masks import Legend, read_result
from medtrain.imaging.postprocess import largest_component
from medtrain.imaging.volumes import Grid, ReadOptions, Volume, read_image, write_mask, write_volume
from medtrain.inference.review import Review
from medtrain.inference.screening import Screen
from medtrain.inference.segmenter import Segmenter, segment_together
from medtrain.inference.sharing import GivenUp, Sharing
from medtrain.memory import is_out_of_memory, usable_bytes
from medtrain.planning.grid_mapping import FLOAT_BYTES, GridMapping
from medtrain.planning.limits import oversize
from medtrain.planning.plan import Plan
from medtrain.planning.preprocess import preprocess
from medtrain.screening.measures import structures_of_mask
from medtrain.text import counted, some

PROBABILITY_BYTES_IN_MEMORY = 2**29


@dataclass(frozen=True)
class Outputs:
    """What is written for each case, and where."""

    folder: Path
    largest_component: bool = False
    with_probabilities: bool = False
    option: str = "--out"
    """The option that named the folder, for messages."""
    format: str = "nifti"

    def mask(self, case: Case) -> Path:
        return self.folder / f"{case.name}{RESULT_EXTENSIONS[self.format]}"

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
            for folder in (self.folder, self.folder / "probabilities"):
                clear_abandoned(folder)
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.folder}: {error.strerror}. Choose another {self.option} folder."
            ) from None

    def refuse_to_overwrite(self, cases: Sequence[Case]) -> None:
        """Files are compared and not their names, which links and case-blind file systems can make differ."""
        sources: dict[object, Path] = {}
        for case in cases:
            for volume in case.paths:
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
    warnings: tuple[str, ...] = ()
    millilitres: Mapping[str, float] = field(default_factory=dict)
    error: MedtrainError | None = None

    @property
    def review(self) -> Review:
        failure = (f"Failed: {self.error}",) if self.error else ()
        return Review(self.name, failure + self.warnings, self.millilitres)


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
    warnings: tuple[str, ...]
    images: list[np.ndarray]
    """One per segmenter."""
    mapping: GridMapping
    probabilities: np.ndarray | None
    """Room for them."""


class CasePredictor:
    """With `sharing`, all ranks must predict the same cases, and rank 0 writes them."""

    def __init__(
        self, segmenters: Sequence[Segmenter], reading: ReadOptions, outputs: Outputs, sharing: Sharing | None
    ) -> None:
        self._segmenters = segmenters
        self._reading = reading
        self._outputs = outputs
        self._sharing = sharing
        self._plan = segmenters[0].plan
        self._screen = Screen([segmenter.plan for segmenter in segmenters])
        self._writes = sharing is None or sharing.is_main

    def predict(self, case: Case) -> Outcome:
        """A fault of this case alone is returned; any other is raised."""
        try:
            scan, mask = self._segmented(case)
        except GivenUp as given_up:
            return Outcome(case.name, error=given_up.cause)
        if not self._writes:
            return Outcome(case.name)
        try:
            if self._outputs.largest_component:
                mask = largest_component(mask, self._plan.labels)
            outcome = self._outcome(case, scan.warnings, mask, scan.grid)
            self._write(case, scan, mask)
        except (UserError, MemoryError) as error:
            return Outcome(case.name, scan.warnings, error=_fault_of(case, error))
        return outcome

    def review(self, case: Case) -> Outcome:
        """The outcome for a mask that an earlier command wrote, which was killed before it could record one."""
        try:
            scan = self._read(case)
            warnings = (*scan.notes, *self._screen.scan_warnings(scan.voxels, scan.grid.spacing))
            mask = read_result(self._outputs.mask(case), Legend(self._plan.labels), self._reading, scan.grid)
            if not np.isin(np.unique(mask), self._plan.labels.values).all():
                raise UserError("It has label values that this run does not write.")
            return self._outcome(case, warnings, mask, scan.grid)
        except (UserError, MemoryError) as error:
            return Outcome(case.name, (f"Its mask was kept, but could not be reviewed. {_fault_of(case, error)}",))

    def _segmented(self, case: Case) -> tuple[_Prepared, np.ndarray]:
        """Raises `GivenUp` for a fault of this case, on all the ranks that share it."""
        scan, fault = None, None
        try:
            scan = self._prepared(case)
            if self._sharing:
                self._sharing.go_on_together()
            mask = segment_together(self._segmenters, scan.images, scan.mapping, scan.probabilities)
            scan.images.clear()
        except (MedtrainError, MemoryError, RuntimeError) as error:
            # Once the scan is read, a `UserError` is about the network, and would come again with every case.
            is_unreadable = isinstance(error, UserError) and scan is None
            if not (is_unreadable or isinstance(error, RunFailed) or is_out_of_memory(error)):
                raise
            fault = _fault_of(case, error)
        if self._sharing:
            fault = self._sharing.first_error(fault)
        if fault:
            raise GivenUp(fault)
        assert scan is not None
        return scan, mask

    def _outcome(self, case: Case, warnings: tuple[str, ...], mask: np.ndarray, grid: Grid) -> Outcome:
        labels = self._plan.labels
        structures = structures_of_mask(mask, grid.spacing, labels)
        millilitres = {name: each.millilitres for name, each in zip(labels.structures, structures, strict=True)}
        return Outcome(case.name, (*warnings, *self._screen.mask_warnings(structures)), millilitres)

    def _read(self, case: Case) -> Volume:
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
        return scan

    def _prepared(self, case: Case) -> _Prepared:
        scan = self._read(case)
        grid = scan.grid
        result_format(self._outputs.format).require_writable(grid)
        shape = GridMapping.of(scan.voxels, grid.spacing, self._plan).shape
        if cause := oversize(shape, self._plan, self._reading.max_voxels, "--max-voxels", usable_bytes()):
            raise UserError(f"{case.images[0]} has {grid}, which {cause}")
        warnings = (*scan.notes, *self._screen.scan_warnings(scan.voxels, scan.grid.spacing))
        # The folds of an ensemble may each have CT constants of their own.
        plans = {_treatment(segmenter.plan): segmenter.plan for segmenter in self._segmenters}
        images = {}
        for treatment, each in plans.items():
            images[treatment], mapping = preprocess(scan.voxels, scan.grid.spacing, each)
        return _Prepared(
            scan.grid,
            warnings,
            [images[_treatment(segmenter.plan)] for segmenter in self._segmenters],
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
        write_mask(self._outputs.mask(case), mask, scan.grid, self._plan.labels, self._outputs.format)


def _fault_of(case: Case, error: Exception) -> MedtrainError:
    """A new error, since the traceback of the old one would keep the scan in memory until the end of the job."""
    if isinstance(error, MedtrainError):
        return type(error)(str(error))
    return RunFailed(
        f"There is not enough memory for {some(case.images)}. Check the voxel size in its header, "
        "or try --window-batch 1, fewer processes or a larger machine."
    )


def _treatment(plan: Plan) -> tuple[object, ...]:
    """What may differ in how the members of an ensemble preprocess a scan."""
    return plan.normalization, plan.antialias
