"""Why a mask should not be trusted: its scan is unlike the training data, or it is unlike the training labels."""

from collections.abc import Iterator, Sequence

import numpy as np

from medtrain.findings import Code, Finding, Findings
from medtrain.imaging.content import content_box
from medtrain.imaging.volumes import Volume
from medtrain.planning.plan import Normalization, Plan
from medtrain.screening.comparison import content_oddities, geometry_oddities, intensity_oddities, structure_oddities
from medtrain.screening.measures import Intensities, ScanMeasures, StructureMeasures, neighbour_correlation
from medtrain.screening.profile import merged, number
from medtrain.text import by

TRAINING = "the training cases"
NOISE_CORRELATION = 0.03
SMALLEST_SHARE_OF_PATCH = 1 / 8
COARSEST_OVER_PLAN = 3
NARROWEST_SHARE_OF_WINDOW = 0.05


class Screen:
    """For one plan, or those of an ensemble. If none has a profile, only the checks that need none are made."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        self._plan = plans[0]
        self._trained_on = sorted({plan.nnunet.trained_on for plan in plans if plan.nnunet and plan.nnunet.trained_on})
        # A profile lists the structures in the order of its own plan.
        alike = [plan for plan in plans if list(plan.labels.structures) == list(plans[0].labels.structures)]
        profiles = [plan.profile for plan in alike if plan.profile]
        self._profile = merged(profiles) if profiles else None

    def scan_findings(self, scan: Volume) -> list[Finding]:
        """What reading the scan has shown, and how it is unlike the training cases."""
        found = Findings()
        found.extend(scan.notes)
        texts = self.scan_warnings(scan.voxels, scan.grid.spacing)
        return [*found, *(Finding(Code.ODD_INTENSITIES, text) for text in texts)]

    def mask_findings(self, structures: Sequence[StructureMeasures]) -> list[Finding]:
        return [Finding(Code.ODD_MASK, text) for text in self.mask_warnings(structures)]

    def scan_warnings(self, voxels: np.ndarray, spacing: Sequence[float]) -> list[str]:
        """For C×X×Y×Z voxels as they were read."""
        plan, profile = self._plan, self._profile
        scan = ScanMeasures.of_voxels(voxels, spacing, plan.labels)
        warnings = [oddity.text for oddity in content_oddities(scan, profile, plan.channel_names)]
        warnings += self._noise(voxels, scan)
        if profile is None:
            return [*warnings, *self._size_against_plan(scan), *self._intensities_against_plan(scan)]
        units_matter = [each.scheme in ("ct", "none") for each in plan.normalization]
        oddities = [
            *geometry_oddities(scan, profile, TRAINING),
            *intensity_oddities(scan, profile, plan.channel_names, units_matter, TRAINING),
        ]
        return warnings + [oddity.text for oddity in oddities]

    def orientation_warnings(self, orientation: str) -> list[str]:
        return [
            f"It is stored as {orientation}, and the model was trained on {wanted} files and does not turn scans, so "
            f"sides may be swapped. Import the model with --orientation {wanted}."
            for wanted in self._trained_on
            if wanted != orientation
        ]

    def mask_warnings(self, structures: Sequence[StructureMeasures]) -> list[str]:
        if self._profile is None:
            return []
        names = list(self._plan.labels.structures)
        return [oddity.text for oddity in structure_oddities(structures, self._profile, names, TRAINING)]

    def _noise(self, voxels: np.ndarray, scan: ScanMeasures) -> Iterator[str]:
        content = voxels[:, *content_box(voxels)]
        images = [channel for channel, measures in zip(content, scan.channels, strict=True) if measures.is_image]
        # One noisy channel, such as a phase image, is normal.
        if images and all(neighbour_correlation(channel) < NOISE_CORRELATION for channel in images):
            yield "It looks like noise: neighbouring voxels have nothing in common."

    def _size_against_plan(self, scan: ScanMeasures) -> Iterator[str]:
        plan = self._plan
        share_of_patch = np.divide(scan.extent, np.multiply(plan.patch_size, plan.spacing))
        is_tiny = all(share_of_patch[np.array(plan.patch_size) > 1] < SMALLEST_SHARE_OF_PATCH)
        if is_tiny or all(np.divide(scan.spacing, plan.spacing) > COARSEST_OVER_PLAN):
            yield (
                f"Its voxels of {by(scan.spacing)} mm make it {by(scan.extent)} mm large, and the network works at "
                f"{by(plan.spacing)} mm. The spacing in its header is probably wrong, or in other units."
            )

    def _intensities_against_plan(self, scan: ScanMeasures) -> Iterator[str]:
        plan = self._plan
        for name, channel, window in zip(plan.channel_names, scan.channels, plan.normalization, strict=True):
            if window.scheme == "ct" and channel.is_image and _misses(channel, window):
                yield (
                    f"The intensities of channel {name} run from {number(channel.lowest)} to "
                    f"{number(channel.highest)}, and the network looks at {number(window.low)} to "
                    f"{number(window.high)}. They are probably not in Hounsfield units."
                )


def _misses(channel: Intensities, window: Normalization) -> bool:
    """The window holds the labelled tissues of the training cases, and any scan of them reaches well into it."""
    is_narrow = channel.highest - channel.lowest < NARROWEST_SHARE_OF_WINDOW * (window.high - window.low)
    is_outside = channel.highest < window.low or channel.percentiles[0] > window.high
    return is_narrow or is_outside or window.low < 0 <= channel.lowest
