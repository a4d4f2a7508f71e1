"""From a scan's voxels to the image that the network sees.

Only element-wise NumPy and sums in a fixed order are used, so the number of threads cannot change a bit.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from medtrain.planning.nnunet import inside_nonzero
from medtrain.planning.plan import Normalization, Plan
from medtrain.preprocessing.grid_mapping import GridMapping


def preprocess(
    voxels: np.ndarray, spacing: Sequence[float], plan: Plan, gpu: torch.device | None = None
) -> tuple[np.ndarray, GridMapping]:
    """C×X×Y×Z voxels, normalised and on the network's grid, and the mapping that leads there and back."""
    mapping = GridMapping.of(voxels, spacing, plan)
    image = np.empty((len(voxels), *mapping.shape), dtype=np.float32)
    is_masked = plan.nnunet and any(each.nonzero for each in plan.normalization)
    inside = inside_nonzero(voxels[:, *mapping.crop]) if is_masked else None
    for result, channel, normalization in zip(image, voxels, plan.normalization, strict=True):
        result[...] = mapping.image_forward(
            channel, partial(normalize, normalization=normalization, inside=inside), plan, gpu
        )
    return image, mapping


def normalize(channel: np.ndarray, normalization: Normalization, inside: np.ndarray | None = None) -> np.ndarray:
    """`inside` takes the place of the channel's own non-zero voxels."""
    # Sums follow memory order, which would otherwise depend on how the file was oriented.
    channel = np.ascontiguousarray(channel, dtype=np.float32)
    if normalization.nonzero:
        is_inside, result = channel != 0 if inside is None else inside, np.zeros_like(channel)
        if is_inside.any():
            result[is_inside] = normalize(channel[is_inside][None], replace(normalization, nonzero=False))[0]
        return result
    if normalization.percentiles:
        channel = channel.clip(*np.percentile(channel, normalization.percentiles).astype(np.float32))
    if normalization.scheme == "none":
        return channel
    if normalization.scheme == "ct":
        channel = channel.clip(normalization.low, normalization.high)
        centre, scale = normalization.mean, normalization.std
    elif normalization.scheme == "minmax":
        centre = float(channel.min())
        scale = float(channel.max()) - centre
    else:
        centre = float(channel.mean(dtype=np.float64))
        scale = math.sqrt(sum(np.square(plane.astype(np.float64) - centre).sum() for plane in channel) / channel.size)
    result = np.empty_like(channel)
    # Plane by plane, float64 costs no memory and no range of intensities overflows.
    for target, plane in zip(result, channel, strict=True):
        target[...] = (plane.astype(np.float64) - centre) / (scale or 1.0)
    return np.arcsinh(result, out=result) if normalization.compress else result
