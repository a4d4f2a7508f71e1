"""One scan, from its voxels to its mask and what there is to say of it. No file is read or written here."""

import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import nibabel as nib
import numpy as np
import torch

from medtrain.errors import UserError
from medtrain.findings import Code, Finding, Findings
from medtrain.imaging.formats.provenance import DIGITS, Origin
from medtrain.imaging.postprocess import keep_largest_parts, largest_component, most_lenient, remove_stray_parts
from medtrain.imaging.volumes import Grid, Volume
from medtrain.inference.calibration import doubt_of, expected_dice
from medtrain.inference.confidence import Opinion
from medtrain.inference.ensemble import leading_plan
from medtrain.inference.output.review import Review
from medtrain.inference.screening import Screen
from medtrain.inference.segmenter import Segmenter, segment_together
from medtrain.memory import usable_bytes
from medtrain.planning.nnunet import as_in_header
from medtrain.planning.plan import Plan
from medtrain.preprocessing.grid_mapping import GridMapping
from medtrain.preprocessing.limits import oversize
from medtrain.preprocessing.preprocess import preprocess
from medtrain.screening.measures import structures_of_mask
from medtrain.text import counted, some

ACCEPT_BY = "--accept {}"


@dataclass(frozen=True)
class Choices:
    """What the user has asked of every scan."""

    largest_component: bool = False
    keep_parts: bool = False
    accept: Sequence[str] = ()
    accept_by: str = ACCEPT_BY
    """How the user gives a code, for messages."""

    def __post_init__(self) -> None:
        Findings(self.accept)  # It refuses an unknown code.
        if self.largest_component and self.keep_parts:
            raise UserError("--keep-parts removes no part, and --largest-component all but one. Give one of them.")


def model_hash(networks: Iterable[torch.nn.Module], plans: Iterable[Plan]) -> str:
    """Of the weights and of how a scan reaches them. A copy of a run has its hash, and so does its bundle."""
    members = []
    for network, plan in zip(networks, plans, strict=True):
        scaling = [(each.scheme, each.low, each.high, each.mean, each.std) for each in plan.normalization]
        axes = plan.nnunet and (plan.nnunet.axes, plan.nnunet.file_axes)
        digest = hashlib.sha256(
            json.dumps([list(plan.labels.structures.items()), plan.spacing, scaling, axes]).encode()
        )
        for tensor in filter(torch.is_tensor, network.state_dict().values()):
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        members.append(digest.digest())
    return hashlib.sha256(b"".join(sorted(members))).hexdigest()[:DIGITS]


@dataclass(frozen=True, eq=False)
class PreparedScan:
    grid: Grid
    origin: Origin
    findings: tuple[Finding, ...]
    images: list[np.ndarray]
    """One per segmenter, until they have been segmented."""
    mappings: list[GridMapping]
    opinions: list[Opinion]
    """Blank until then."""


class ScanPredictor:
    """The steps are apart so that a caller can let go of the scan's voxels once they are prepared."""

    def __init__(self, segmenters: Sequence[Segmenter], model: str, max_voxels: int, choices: Choices) -> None:
        self._segmenters = segmenters
        self.model = model
        self._max_voxels = max_voxels
        self._choices = choices
        self._plans = [segmenter.plan for segmenter in segmenters]
        self.plan = leading_plan(self._plans)
        self._screen = Screen(self._plans)

    def origin(self, scan: Volume) -> Origin:
        return Origin.of(self.model, scan.voxels, scan.grid)

    def scan_findings(self, scan: Volume) -> Findings:
        plan = self.plan
        if len(scan.voxels) != plan.in_channels:
            raise UserError(
                f"{scan.grid.source} has {counted(len(scan.voxels), 'channel')}, and the network takes "
                f"{plan.in_channels} ({some(plan.channel_names)}). Give one file per channel, named <case>_0000, "
                "<case>_0001 and so on, or one volume with the channels along its fourth axis."
            )
        findings = Findings(self._choices.accept)
        findings.extend(self._screen.scan_findings(scan))
        return findings

    def prepare(self, scan: Volume) -> PreparedScan:
        """Raises `Refused` for a scan that is certainly a mistake."""
        grid, findings = scan.grid, self.scan_findings(scan)
        findings.raise_refusals(accept_by=self._choices.accept_by)
        plans = [plan.for_files(grid.orientation) for plan in self._plans]
        mappings = [GridMapping.of(scan.voxels, _spacing(grid, plan), plan) for plan in plans]
        for plan, mapping in zip(plans, mappings, strict=True):
            if cause := oversize(mapping.shape, plan, self._max_voxels, "--max-voxels", usable_bytes()):
                raise UserError(f"{grid.source} has {grid}, which {cause}")
        treatments = [_treatment(plan, mapping) for plan, mapping in zip(plans, mappings, strict=True)]
        images: list[np.ndarray] = []
        gpu = next((each.device for each in self._segmenters if each.device.type == "cuda"), None)
        for plan, treatment in zip(plans, treatments, strict=True):
            first = treatments.index(treatment)
            is_new = first == len(images)
            images.append(preprocess(scan.voxels, _spacing(grid, plan), plan, gpu)[0] if is_new else images[first])
        is_ensemble = len(mappings) > 1
        opinions = [Opinion(plan, mapping, is_ensemble) for plan, mapping in zip(self._plans, mappings, strict=True)]
        return PreparedScan(grid, self.origin(scan), tuple(findings), images, mappings, opinions)

    def segment(self, scan: PreparedScan, probabilities: np.ndarray | None = None) -> tuple[np.ndarray, float]:
        """The mask in RAS order, and the millilitres that post-processing has taken from their labels.

        `probabilities` is room for those of the `plan`'s outputs.
        """
        segmenters = [each.for_files(scan.grid.orientation) for each in self._segmenters]
        raw = segment_together(segmenters, scan.images, scan.mappings, probabilities, scan.opinions)
        scan.images.clear()
        mask = raw if self._choices.keep_parts else self._postprocessed(raw.copy(), scan.grid)
        return mask, np.count_nonzero(mask != raw) * math.prod(scan.grid.spacing) / 1000

    def _postprocessed(self, mask: np.ndarray, grid: Grid) -> np.ndarray:
        """An ensemble removes only what all of its members would."""
        labels = self.plan.labels
        remove_stray_parts(mask, labels, most_lenient([plan.postprocessing for plan in self._plans]), grid.spacing)
        recorded = {plan.nnunet.keeps_largest if plan.nnunet else () for plan in self._plans}
        if len(recorded) == 1:
            keep_largest_parts(mask, recorded.pop())
        return largest_component(mask, labels) if self._choices.largest_component else mask

    def review(self, mask: np.ndarray, removed_ml: float, scan: PreparedScan) -> Review:
        """For what `segment` has made of `scan`."""
        removal = Finding(Code.PARTS_REMOVED, f"Post-processing removed {removed_ml:.3g} ml of stray parts.")
        measured = self.measure(mask, scan.grid, (*scan.findings, *[removal] * bool(removed_ml)))
        found = [name for name, volume in measured.millilitres.items() if volume]
        calibrations = [segmenter.calibration for segmenter in self._segmenters]
        estimate = expected_dice(scan.opinions, calibrations, found)
        shown = estimate if all(calibrations) else None
        return replace(measured, removed_ml=removed_ml, expected_dice=shown, doubt=doubt_of(estimate))

    def measure(self, mask: np.ndarray, grid: Grid, findings: Iterable[Finding]) -> Review:
        """What a mask tells by itself."""
        labels = self._plans[0].labels
        structures = structures_of_mask(mask, grid.spacing, labels)
        millilitres = {name: each.millilitres for name, each in zip(labels.structures, structures, strict=True)}
        return Review((*findings, *self._screen.mask_findings(structures)), millilitres)


def _spacing(grid: Grid, plan: Plan) -> Sequence[float]:
    is_nifti = isinstance(grid.stored.native, nib.Nifti1Header)
    return as_in_header(grid.spacing) if plan.nnunet and is_nifti else grid.spacing


def _treatment(plan: Plan, mapping: GridMapping) -> tuple[object, ...]:
    """Members that agree in this share one image of the scan."""
    return mapping, plan.normalization, plan.antialias, plan.nnunet
