"""One scan, from its files to its mask file. Both `predict` and an exported bundle run this."""

import math
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from medtrain import heartbeat
from medtrain.datasets.dataset import Case
from medtrain.errors import MedtrainError, RunFailed, UserError
from medtrain.files import clear_abandoned
from medtrain.imaging.formats.registry import RESULT_EXTENSIONS, holds_result, result_format, volume_files
from medtrain.imaging.masks import Legend, read_result
from medtrain.imaging.volumes import Grid, ReadOptions, Volume, read_image, write_mask, write_volume
from medtrain.inference.review import Findings
from medtrain.inference.scan_prediction import PreparedScan, ScanPredictor
from medtrain.inference.segmenter import Segmenter
from medtrain.inference.sharing import GivenUp, Sharing
from medtrain.memory import is_out_of_memory
from medtrain.preprocessing.grid_mapping import FLOAT_BYTES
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

    def _note(self, case: Case) -> Path:
        return self.folder / f".{case.name}.dice"

    def keep_expected_dice(self, case: Case, mask: np.ndarray, findings: Findings) -> None:
        """Until its row is written. Unlike the rest of a row, it cannot be had from the mask after a kill."""
        with suppress(OSError):  # Writing the mask then tells what is wrong with the folder.
            self._note(case).write_text(f"{findings.expected_dice} {_checksum(mask)}")

    def kept_expected_dice(self, case: Case, mask: np.ndarray) -> float | None:
        with suppress(OSError, ValueError):
            dice, checksum = self._note(case).read_text().split()
            if int(checksum) == _checksum(mask):
                return float(dice)
        return None

    def discard_notes(self, cases: Iterable[Case]) -> None:
        for case in cases:
            with suppress(OSError):
                self._note(case).unlink()

    def files(self, case: Case) -> list[Path]:
        return [self.mask(case), self.probabilities(case)] if self.with_probabilities else [self.mask(case)]

    def is_finished(self, case: Case) -> bool:
        return holds_result(self.mask(case), self.format) and all(file.is_file() for file in self.files(case))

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


def _checksum(mask: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(mask).data)


def _identity(path: Path) -> tuple[int, int] | str:
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


@dataclass(frozen=True)
class Outcome:
    name: str
    findings: Findings = Findings()
    error: MedtrainError | None = None


def rows_for_review(outcomes: Iterable[Outcome]) -> dict[str, Findings]:
    return {
        each.name: Findings((f"Failed: {each.error}", *each.findings.warnings)) if each.error else each.findings
        for each in outcomes
    }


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


class CasePredictor:
    """With `sharing`, all ranks must predict the same cases, and rank 0 writes them."""

    def __init__(
        self, segmenters: Sequence[Segmenter], reading: ReadOptions, outputs: Outputs, sharing: Sharing | None
    ) -> None:
        self._predictor = ScanPredictor(segmenters, reading.max_voxels, outputs.largest_component)
        self._reading = reading
        self._outputs = outputs
        self._sharing = sharing
        self._plan = self._predictor.plan
        self._writes = sharing is None or sharing.is_main

    def predict(self, case: Case) -> Outcome:
        """A fault of this case alone is returned; any other is raised."""
        try:
            scan, mask, probabilities = self._segmented(case)
        except GivenUp as given_up:
            return Outcome(case.name, error=given_up.cause)
        if not self._writes:
            return Outcome(case.name)
        try:
            findings = self._predictor.findings(mask, scan)
            self._outputs.keep_expected_dice(case, mask, findings)
            if probabilities is not None:
                write_volume(self._outputs.probabilities(case), probabilities, scan.grid)
            write_mask(self._outputs.mask(case), mask, scan.grid, self._plan.labels, self._outputs.format)
        except (UserError, MemoryError) as error:
            return Outcome(case.name, Findings(scan.warnings), _fault_of(case, error))
        return Outcome(case.name, findings)

    def review(self, case: Case) -> Outcome:
        """The outcome for a mask that an earlier command wrote, which was killed before it could record one."""
        try:
            scan = self._read(case)
            warnings = self._predictor.scan_warnings(scan)
            mask = read_result(self._outputs.mask(case), Legend(self._plan.labels), self._reading, scan.grid)
            if not np.isin(np.unique(mask), self._plan.labels.values).all():
                raise UserError("It has label values that this run does not write.")
            findings = self._predictor.measure(mask, scan.grid, warnings)
            kept = self._outputs.kept_expected_dice(case, mask.astype(self._plan.labels.mask_dtype))
            return Outcome(case.name, replace(findings, expected_dice=kept))
        except (UserError, MemoryError) as error:
            warning = f"Its mask was kept, but could not be reviewed. {_fault_of(case, error)}"
            return Outcome(case.name, Findings((warning,)))

    def _segmented(self, case: Case) -> tuple[PreparedScan, np.ndarray, np.ndarray | None]:
        """Raises `GivenUp` for a fault of this case, on all the ranks that share it."""
        scan, fault = None, None
        try:
            scan, probabilities = self._prepared(case)
            if self._sharing:
                self._sharing.go_on_together()
            mask = self._predictor.segment(scan, probabilities)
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
        return scan, mask, probabilities

    def _read(self, case: Case) -> Volume:
        if self._outputs.mask(case).parent != self._outputs.folder:
            raise UserError("Its name cannot be a file's name. Rename the case in the manifest.")
        scan = read_image(case.images, self._reading)
        heartbeat.beat()
        return scan

    def _prepared(self, case: Case) -> tuple[PreparedScan, np.ndarray | None]:
        """With room for its probabilities, if they are to be written."""
        scan = self._read(case)
        result_format(self._outputs.format).require_writable(scan.grid)
        needs_room = self._outputs.with_probabilities and self._writes
        return self._predictor.prepare(scan), self._room_for_probabilities(scan.grid) if needs_room else None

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


def _fault_of(case: Case, error: Exception) -> MedtrainError:
    """A new error, since the traceback of the old one would keep the scan in memory until the end of the job."""
    if isinstance(error, MedtrainError):
        return type(error)(str(error))
    return RunFailed(
        f"There is not enough memory for {some(case.images)}. Check the voxel size in its header, "
        "or try --window-batch 1, fewer processes or a larger machine."
    )
