"""What it costs to run the network over a scan, in voxels of a training step. Unlike a clock, all ranks agree on it."""

import math
from collections.abc import Sequence
from statistics import fmean

import torch

from medtrain.config.schema import ANATOMICAL_AXES
from medtrain.runtime.spec import ModelSpec

_INFERENCE_OVER_TRAINING = 0.4
"""The network's time per voxel of a window, against a step's time per voxel."""
_HOST_SECONDS_PER_SCAN, _HOST_SECONDS_PER_VOXEL = 0.02, 3e-8
_VOXELS_A_SECOND_ON_A_GPU = 5e7
"""Of training steps, on a fast card."""


def inference_cost(shape: Sequence[int], spec: ModelSpec, overlap: float) -> float:
    """A scan that is a little larger than a window takes two along each axis, so it is the windows that count."""
    windows = math.prod(map(len, spec.windows.spans(shape, spec, overlap, torch.device("cpu"))))
    flips = sum(ANATOMICAL_AXES.index(axis) != spec.slice_axis for axis in spec.mirror_axes) * spec.always_mirrors
    return 2**flips * windows * math.prod(spec.windows.size(shape, spec, overlap)) * _INFERENCE_OVER_TRAINING


def host_seconds(shape: Sequence[int]) -> float:
    """For all that follows the network, such as post-processing and scoring. Beside a GPU this is most of the time."""
    return _HOST_SECONDS_PER_SCAN + math.prod(shape) * _HOST_SECONDS_PER_VOXEL


def mean_cost(shapes: Sequence[Sequence[int]], spec: ModelSpec, overlap: float, gpu_waits: bool) -> float:
    """Of segmenting one such scan. If a GPU waits for the host, the steps that it could have taken count too."""
    lost_a_second = _VOXELS_A_SECOND_ON_A_GPU if gpu_waits else 0
    return fmean(inference_cost(shape, spec, overlap) + lost_a_second * host_seconds(shape) for shape in shapes)
