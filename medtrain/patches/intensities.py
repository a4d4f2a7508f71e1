"""Changes of intensity. Each applies to every patch, by a neutral amount where it was not drawn, so nothing branches.

A patch gets the same bits in any batch. So means are taken in float64, and no operation is used that a CPU may or may
not fuse, such as `addcmul` or `pow`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from medtrain.patches.seeds import Purpose, generator

NOISE_STARTS = 2**18
"""Each channel of a patch takes its noise from one of this many places in a table."""
_SPACE = (2, 3, 4)
_TINY = 1e-12


class Change(NamedTuple):
    chance: float
    """At full strength."""
    least: float
    most: float
    neutral: float


CHANGES = {
    "noise": Change(0.1, 0, 0.2, neutral=0),
    "blur": Change(0.22, 0.08, 1 / 3, neutral=0),
    "gain": Change(0.15, 0.75, 1.25, neutral=1),
    "contrast": Change(0.15, 0.75, 1.25, neutral=1),
    "gamma": Change(0.4, 0.7, 1.5, neutral=1),
    "gamma's sign": Change(0.25, -1, -1, neutral=1),
}
"""In the order in which they apply."""


def amounts_from(uniforms: np.ndarray, strength: float) -> np.ndarray:
    """An amount for each of the `CHANGES` along the last axis. A number below the chance also says how much."""
    chance, least, most, neutral = np.array(list(CHANGES.values())).T
    share = uniforms / np.maximum(chance * strength, _TINY)
    return np.where(share < 1, least + share * (most - least), neutral)


def noise_table(seed: int, size: Sequence[int]) -> torch.Tensor:
    """The same on any device, which a device's own generator would not be."""
    count = NOISE_STARTS + math.prod(size)
    return torch.from_numpy(generator(seed, Purpose.NOISE).standard_normal(count, dtype=np.float32))


def changed(images: torch.Tensor, amounts: torch.Tensor, noise: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    """For B×C×X×Y×Z `images` and `noise`, and B×C amounts of each change. The blur runs along `axes`."""
    loudness, blur, gain, contrast, gamma, sign = amounts[..., None, None, None].unbind(2)
    images = images + loudness * noise
    for axis in axes:
        images = _blurred(images, blur, 2 + axis)
    images = images * (gain * sign)
    low, high, mean = images.amin(_SPACE, keepdim=True), images.amax(_SPACE, keepdim=True), _mean(images)
    images = (mean + (images - mean) * contrast).maximum(low).minimum(high)
    return _curved(images, gamma) * sign


def _blurred(images: torch.Tensor, weight: torch.Tensor, dimension: int) -> torch.Tensor:
    """Each of a voxel's two neighbours gets `weight`."""
    edge = images.shape[dimension]
    padded = torch.cat([images.narrow(dimension, 0, 1), images, images.narrow(dimension, edge - 1, 1)], dimension)
    return images * (1 - 2 * weight) + (padded.narrow(dimension, 0, edge) + padded.narrow(dimension, 2, edge)) * weight


def _curved(images: torch.Tensor, exponent: torch.Tensor) -> torch.Tensor:
    """A gamma curve that keeps each channel's mean and spread."""
    low, high = images.amin(_SPACE, keepdim=True), images.amax(_SPACE, keepdim=True)
    curved = (((images - low) / (high - low).clamp(min=_TINY)).clamp(min=_TINY).log() * exponent).exp()
    mean, curved = _mean(images), curved - _mean(curved)
    return curved * (_mean((images - mean).square()) / _mean(curved.square()).clamp(min=_TINY)).sqrt() + mean


def _mean(images: torch.Tensor) -> torch.Tensor:
    return images.mean(_SPACE, keepdim=True, dtype=torch.float64).float()
