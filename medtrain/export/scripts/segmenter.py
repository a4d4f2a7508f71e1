"""From voxels in RAS order to a mask on the same grid, with the arithmetic that the network was validated with.

MONAI's `Spacing` samples another grid, and its sliding windows lie elsewhere and have other weights.
"""

import json
import math
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

NORMALIZATIONS = ("zscore", "ct", "minmax", "none")
_MOST_VOXELS = 2**31

Span = tuple[slice, slice, torch.Tensor]
"""A window along one axis: where it lies in the volume, which part of the patch that is, and its weights."""


class Segmenter:
    """Follows `preprocessing.json`. `network` is one network, or a `ModuleList` with one per member of an ensemble."""

    def __init__(self, network: torch.nn.Module, weights: str, preprocessing: str, device: str | torch.device) -> None:
        self._recipe = json.loads(Path(preprocessing).read_text(encoding="utf-8"))
        self._device = torch.device(device)
        network.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
        network.to(self._device).eval()
        self._networks = list(network) if isinstance(network, torch.nn.ModuleList) else [network]

    @property
    def channels(self) -> int:
        return len(self._recipe["channels"])

    @torch.no_grad()
    def __call__(self, voxels: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
        """The mask, in label values, for C×X×Y×Z `voxels` of `spacing` millimetres."""
        if len(voxels) != self.channels:
            raise ValueError(
                f"It has {len(voxels)} channel(s), and the network takes {self._recipe['channels']}. "
                "Give files named <case>_0000, <case>_0001 and so on, or one with the channels on its fourth axis."
            )
        edges = zip(voxels.shape[1:], spacing, self._recipe["spacing"], strict=True)
        grid = [max(round(round(edge * size / wanted, 3)), 1) for edge, size, wanted in edges]
        if self.channels * math.prod(grid) > _MOST_VOXELS:
            raise ValueError(f"It would have {grid} voxels at the network's spacing. Check the units in its header.")
        total = torch.zeros(self._recipe["output_channels"], *grid)
        for network, member in zip(self._networks, self._recipe["members"], strict=True):
            channels = zip(voxels, member["normalization"], strict=True)
            image = torch.stack([resize(normalize(channel, rule), grid) for channel, rule in channels])
            logits = self._blended_logits(self._forward_of(network, member), image)
            if not logits.sum().isfinite():
                raise ValueError("The network's output is NaN or infinite.")
            total += logits.softmax(0) if self._recipe["activation"] == "softmax" else logits.sigmoid_()
        return self._decoded(total.div_(len(self._networks)), voxels.shape[1:])

    def _forward_of(self, network: torch.nn.Module, member: dict[str, Any]) -> Callable[[torch.Tensor], torch.Tensor]:
        # The layout decides the order of a convolution's sums, and so the last bits.
        layout = torch.channels_last_3d if member["channels_last"] else torch.contiguous_format
        for weight in (weight for weight in network.parameters() if weight.ndim == 5):
            weight.data = weight.data.contiguous(memory_format=layout)
        dtype = _autocast_dtype(member["precision"], self._device)

        def forward(batch: torch.Tensor) -> torch.Tensor:
            with torch.autocast(self._device.type, dtype, enabled=dtype is not None):
                output = network(batch.to(self._device, memory_format=layout))
            return (output[0] if isinstance(output, list | tuple) else output).float().cpu()

        return forward

    def _blended_logits(self, forward: Callable[[torch.Tensor], torch.Tensor], image: torch.Tensor) -> torch.Tensor:
        patch, windows = self._recipe["patch_size"], self._recipe["windows"]
        axes = [
            spans(size, edge, windows["overlap"], windows["gaussian_sigma"])
            for size, edge in zip(image.shape[1:], patch, strict=True)
        ]
        placed = list(product(*axes))
        logits = torch.zeros(self._recipe["output_channels"], *image.shape[1:])
        for first in range(0, len(placed), windows["batch"]):
            chosen = [tuple(zip(*window, strict=True)) for window in placed[first : first + windows["batch"]]]
            batch = torch.zeros(len(chosen), len(image), *patch)
            for sample, (in_volume, in_patch, _) in zip(batch, chosen, strict=True):
                sample[:, *in_patch] = image[:, *in_volume]
            for output, (in_volume, in_patch, (x, y, z)) in zip(forward(batch), chosen, strict=True):
                logits[:, *in_volume].addcmul_(output[:, *in_patch], x[:, None, None] * (y[:, None] * z))
        return logits

    def _decoded(self, probabilities: torch.Tensor, shape: Sequence[int]) -> np.ndarray:
        """One channel at a time, because the scan's grid may be much finer than the network's."""
        is_softmax = self._recipe["activation"] == "softmax"
        mask = np.zeros(shape, self._recipe["mask_dtype"])
        to_beat = np.full(shape, -1 if is_softmax else 0.5, np.float32)
        for value, channel in zip(self._recipe["output_values"], probabilities, strict=True):
            probability = resize(channel, shape).numpy()
            mask[probability > to_beat] = value
            if is_softmax:
                np.maximum(to_beat, probability, out=to_beat)
        return mask


def _autocast_dtype(precision: str, device: torch.device) -> torch.dtype | None:
    if device.type != "cuda":
        return None
    if precision == "auto":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)


def normalize(channel: np.ndarray, rule: dict[str, Any]) -> torch.Tensor:
    if rule["scheme"] == "ct":
        channel = channel.clip(rule["low"], rule["high"])
    values = channel.astype(np.float64)
    if rule["scheme"] == "ct":
        centre, scale = rule["mean"], rule["std"]
    elif rule["scheme"] == "minmax":
        centre, scale = values.min(), np.ptp(values)
    elif rule["scheme"] == "zscore":
        centre, scale = values.mean(), values.std()
    else:
        centre, scale = 0, 1
    values -= centre
    values /= scale or 1
    return torch.from_numpy(values.astype(np.float32, order="C"))


def resize(volume: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Linear, as `interpolate(align_corners=False)`, but with exact positions and the shrinking axes first."""
    changed = [axis for axis in (2, 1, 0) if volume.shape[axis] != shape[axis]]
    for axis in sorted(changed, key=lambda axis: shape[axis] / volume.shape[axis]):
        source, target = volume.shape[axis], shape[axis]
        position = ((2 * torch.arange(target) + 1) * source - target).clamp(0, 2 * target * (source - 1))
        lower, remainder = position // (2 * target), position % (2 * target)
        below, above = volume.index_select(axis, lower), volume.index_select(axis, lower + (remainder > 0))
        volume = above.sub_(below).mul_((remainder / (2 * target)).reshape(-1, *[1] * (2 - axis))).add_(below)
    return volume


def spans(size: int, patch: int, overlap: float, sigma: float) -> list[Span]:
    """The fewest evenly spread windows that cover an axis, with Gaussian weights that add up to one everywhere."""
    if size <= patch:
        margin = (patch - size) // 2
        return [(slice(0, size), slice(margin, margin + size), torch.ones(size))]
    gaps = math.ceil((size - patch) / max(int(patch * (1 - overlap)), 1))
    extents = [slice(start, start + patch) for start in (gap * (size - patch) // gaps for gap in range(gaps + 1))]
    gaussian = np.exp(-0.5 * ((np.arange(patch) - (patch - 1) / 2) / (sigma * patch)) ** 2)
    total = np.zeros(size)
    for extent in extents:
        total[extent] += gaussian
    return [(extent, slice(0, patch), torch.from_numpy(gaussian / total[extent]).float()) for extent in extents]
