"""Refusing a case or a batch that is too large, before any memory is spent on it.

The estimates of memory are lower bounds, so nothing is refused that could have worked.
"""

import math
import statistics
from collections.abc import Mapping

from medtrain.datasets.dataset import CaseStats
from medtrain.errors import UserError
from medtrain.imaging.resampling import Shape, resampled_shape
from medtrain.memory import gigabytes
from medtrain.planning.grid_mapping import FLOAT_BYTES
from medtrain.planning.plan import Plan
from medtrain.text import by, counted

LARGE_CASE_VOXELS = 2**27
MOST_OVER_MEDIAN = 100
"""A large case may have this many times the voxels of the median one."""
_KEPT_MAPS, _KEPT_MAPS_OF_OUTPUT = 4, 3
"""Until the backward pass: maps as wide as the planned network's first level, and copies of the logits."""


def oversize(shape: Shape, plan: Plan, max_voxels: int, setting: str, memory: float = math.inf) -> str | None:
    """The end of a sentence, if a scan of this `shape` on the network's grid is too large."""
    voxels = math.prod(shape)
    size = f"is {by(shape)} at the network's {by(plan.spacing)} mm"
    if plan.in_channels * voxels > max_voxels:
        return (
            f"{size}, more than the limit of {max_voxels:,} voxels. Check the units in its header, or raise {setting}."
        )
    # One channel is held twice while it is resampled.
    needed = (plan.in_channels + 1) * voxels * FLOAT_BYTES
    if needed > memory:
        shortage = f"That needs over {gigabytes(needed)} of memory, and there are {gigabytes(memory)}"
        return f"{size}. {shortage}. Check the units in its header."
    return None


def require_cases_fit(cases: Mapping[str, CaseStats], plan: Plan, max_voxels: int, memory: float = math.inf) -> None:
    shapes = {
        name: resampled_shape(
            case.content_shape if plan.crop else case.shape, case.spacing, plan.spacing, plan.slice_axis
        )
        for name, case in cases.items()
    }
    median = statistics.median_low(map(math.prod, shapes.values()))
    lines = []
    for name, shape in shapes.items():
        cause = oversize(shape, plan, max_voxels, "data.max_voxels", memory)
        if not cause and math.prod(shape) > max(LARGE_CASE_VOXELS, MOST_OVER_MEDIAN * median):
            cause = (
                f"is {by(shape)} at the network's {by(plan.spacing)} mm, over {MOST_OVER_MEDIAN} times the median "
                "case. Check the units in its header."
            )
        if cause:
            lines.append(
                f"  - Case {name} has {by(cases[name].shape)} voxels of {by(cases[name].spacing)} mm, which {cause}"
            )
    if lines:
        headline = f"{counted(len(lines), 'case')} would be too large to resample:"
        raise UserError("\n".join([headline, *lines[:20], "If the headers are right, set a coarser data.spacing."]))


def require_batch_fits(plan: Plan, ranks: int, at_once: int, host_memory: int, device_memory: int) -> None:
    """`at_once` patches go through one rank's network together."""
    voxels = math.prod(plan.patch_size)
    numbers = plan.network_channels + _KEPT_MAPS_OF_OUTPUT * plan.out_channels
    if plan.planned_unet:
        numbers += _KEPT_MAPS * plan.features[0] // math.prod(plan.strides[0])
    # At two bytes each, as in half precision.
    in_network = at_once * voxels * numbers * 2
    loaded = math.ceil(plan.batch_size / ranks) * voxels * plan.network_channels * FLOAT_BYTES
    for needed, memory in ((in_network, device_memory), (loaded, host_memory)):
        if needed > memory:
            raise UserError(
                f"A batch of {plan.batch_size} patches of {by(plan.patch_size)} needs over {gigabytes(needed)} on "
                f"each rank, which has {gigabytes(memory)}. Lower data.patch_size or trainer.batch_size, or raise "
                "trainer.accumulation."
            )
