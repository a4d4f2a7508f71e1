"""One scan, from its voxels to its mask and what there is to say of it. No file is read or written here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from medtrain.errors import UserError
from medtrain.imaging.postprocess import largest_component, most_lenient, remove_stray_parts
from medtrain.imaging.volumes import Grid, Volume
from medtrain.inference.calibration import expected_dice
from medtrain.inference.confidence import Opinion
from medtrain.inference.ensemble import leading_plan
from medtrain.inference.review import Findings
from medtrain.inference.screening import Screen
from medtrain.inference.segmenter import Segmenter, segment_together
from medtrain.memory import usable_bytes
from medtrain.planning.plan import Plan
from medtrain.preprocessing.grid_mapping import GridMapping
from medtrain.preprocessing.limits import oversize
from medtrain.preprocessing.preprocess import preprocess
from medtrain.screening.measures import structures_of_mask
from medtrain.text import counted, some


@dataclass(frozen=True, eq=False)
class PreparedScan:
    grid: Grid
    warnings: tuple[str, ...]
    images: list[np.ndarray]
    """One per segmenter, until they have been segmented."""
    mappings: list[GridMapping]
    opinions: list[Opinion]
    """Blank until then."""


class ScanPredictor:
    """The steps are apart so that a caller can let go of the scan's voxels once they are prepared."""

    def __init__(self, segmenters: Sequence[Segmenter], max_voxels: int, largest_component: bool) -> None:
        self._segmenters = segmenters
        self._max_voxels = max_voxels
        self._largest_component = largest_component
        self._plans = [segmenter.plan for segmenter in segmenters]
        self.plan = leading_plan(self._plans)
        self._screen = Screen(self._plans)

    def scan_warnings(self, scan: Volume) -> tuple[str, ...]:
        plan = self.plan
        if len(scan.voxels) != plan.in_channels:
            raise UserError(
                f"{scan.grid.source} has {counted(len(scan.voxels), 'channel')}, and the network takes "
                f"{plan.in_channels} ({some(plan.channel_names)}). Give one file per channel, named <case>_0000, "
                "<case>_0001 and so on, or one volume with the channels along its fourth axis."
            )
        turned = self._screen.orientation_warnings(scan.grid.orientation)
        return (*scan.notes, *turned, *self._screen.scan_warnings(scan.voxels, scan.grid.spacing))

    def prepare(self, scan: Volume) -> PreparedScan:
        grid, warnings = scan.grid, self.scan_warnings(scan)
        plans = [plan.for_files(grid.orientation) for plan in self._plans]
        mappings = [GridMapping.of(scan.voxels, grid.spacing, plan) for plan in plans]
        for plan, mapping in zip(plans, mappings, strict=True):
            if cause := oversize(mapping.shape, plan, self._max_voxels, "--max-voxels", usable_bytes()):
                raise UserError(f"{grid.source} has {grid}, which {cause}")
        treatments = [_treatment(plan, mapping) for plan, mapping in zip(plans, mappings, strict=True)]
        images: list[np.ndarray] = []
        for plan, treatment in zip(plans, treatments, strict=True):
            first = treatments.index(treatment)
            images.append(images[first] if first < len(images) else preprocess(scan.voxels, grid.spacing, plan)[0])
        is_ensemble = len(mappings) > 1
        opinions = [Opinion(plan, mapping, is_ensemble) for plan, mapping in zip(self._plans, mappings, strict=True)]
        return PreparedScan(grid, warnings, images, mappings, opinions)

    def segment(self, scan: PreparedScan, probabilities: np.ndarray | None = None) -> np.ndarray:
        """The mask in RAS order. `probabilities` is room for those of the `plan`'s outputs."""
        segmenters = [each.for_files(scan.grid.orientation) for each in self._segmenters]
        mask = segment_together(segmenters, scan.images, scan.mappings, probabilities, scan.opinions)
        scan.images.clear()
        rules = most_lenient([plan.postprocessing for plan in self._plans])
        remove_stray_parts(mask, self.plan.labels, rules, scan.grid.spacing)
        return largest_component(mask, self.plan.labels) if self._largest_component else mask

    def findings(self, mask: np.ndarray, scan: PreparedScan) -> Findings:
        """For the mask that `segment` has made of `scan`."""
        measured = self.measure(mask, scan.grid, scan.warnings)
        found = [name for name, volume in measured.millilitres.items() if volume]
        calibrations = [segmenter.calibration for segmenter in self._segmenters]
        return replace(measured, expected_dice=expected_dice(scan.opinions, calibrations, found))

    def measure(self, mask: np.ndarray, grid: Grid, scan_warnings: Sequence[str]) -> Findings:
        """What a mask tells by itself."""
        labels = self._plans[0].labels
        structures = structures_of_mask(mask, grid.spacing, labels)
        millilitres = {name: each.millilitres for name, each in zip(labels.structures, structures, strict=True)}
        return Findings((*scan_warnings, *self._screen.mask_warnings(structures)), millilitres)


def _treatment(plan: Plan, mapping: GridMapping) -> tuple[object, ...]:
    """Members that agree in this share one image of the scan."""
    return mapping, plan.normalization, plan.antialias, plan.nnunet
