"""The work of augmenting a patch, done on the training device. The loader only draws its numbers and copies a box."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import grid_sample, interpolate, pad

_BLUR_RADIUS = 2
_TINY = 1e-12


class PendingPatch(NamedTuple):
    """All that is needed to make one augmented patch. It is a tuple so that a `DataLoader` pins its tensors."""

    image: torch.Tensor
    """C×X×Y×Z: the patch itself, or with a `warp`, the box of its volume that the warp reaches."""
    label: torch.Tensor
    size: Sequence[int]
    warp: torch.Tensor | None
    """3×4: from a voxel's offset from the patch's centre to its index in the box."""
    flips: list[int]
    changes: Sequence[Sequence[tuple[str, float]]]
    """Per channel, the name and the amount of each change of intensity."""
    noise_seed: int
    positions: Sequence[torch.Tensor] = ()
    """Each position channel, with edges of 1 along the axes on which it is constant."""


def finished(batch: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """`batch` with its pending patches, if it has any, made into `image` and `label`. Nothing waits for the device."""
    if "pending" not in batch:
        return batch
    images, labels = zip(*(finish_patch(patch, device) for patch in batch["pending"]), strict=True)
    return {"image": torch.stack(images), "label": torch.stack(labels), "case": batch["case"], "slot": batch["slot"]}


def finish_patch(patch: PendingPatch, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    image, label = (volume.to(device, non_blocking=True).float() for volume in (patch.image, patch.label))
    if patch.warp is not None:
        image, label = _warped(image, label, patch.warp.to(device, non_blocking=True), patch.size)
    if patch.flips:
        image, label = image.flip(patch.flips), label.flip(patch.flips)
    channels = []
    for index, (channel, changes) in enumerate(zip(image, patch.changes, strict=True)):
        for name, amount in changes:
            channel = _changed(channel, name, amount, patch.noise_seed + index)
        channels.append(channel)
    channels += [line.to(device, non_blocking=True).expand(*patch.size) for line in patch.positions]
    return torch.stack(channels), label


def _warped(
    image: torch.Tensor, label: torch.Tensor, warp: torch.Tensor, size: Sequence[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Both volumes at the same positions. What lies outside the box is zero, and background."""
    # A single slice is resampled in 2D, which is several times faster on a CPU.
    axes = [axis for axis in range(3) if size[axis] > 1 or image.shape[1 + axis] > 1]
    axes = axes if len(axes) == 2 else [0, 1, 2]
    # Sums and no matrix product, which a GPU would round to TF32.
    offsets = [torch.arange(size[axis], device=image.device) - (size[axis] - 1) / 2 for axis in axes]
    offsets = [line.view(-1, *[1] * (len(axes) - 1 - place)) for place, line in enumerate(offsets)]
    coordinates = []
    for axis in reversed(axes):  # grid_sample wants positions from -1 to 1, with the last axis first.
        row, edge = warp[axis], image.shape[1 + axis]
        coordinate = (2 * row[3] + 1) / edge - 1
        for along, line in zip(axes, offsets, strict=True):
            coordinate = coordinate + line * (2 * row[along] / edge)
        coordinates.append(coordinate)
    grid = torch.stack(coordinates, dim=-1)[None]

    def sampled(volume: torch.Tensor, mode: Any) -> torch.Tensor:
        box = volume.view(1, len(volume), *(volume.shape[1 + axis] for axis in axes))
        return grid_sample(box, grid, mode, align_corners=False).view(len(volume), *size)

    return sampled(image, "bilinear"), sampled(label, "nearest")


def _changed(channel: torch.Tensor, name: str, amount: float, seed: int) -> torch.Tensor:
    match name:
        case "noise":
            noise = torch.Generator(channel.device).manual_seed(seed)
            return channel + amount * torch.randn(channel.shape, generator=noise, device=channel.device)
        case "blur":
            return _blurred(channel, amount)
        case "gain":
            return channel * amount
        case "contrast":
            mean = channel.mean()
            return (mean + (channel - mean) * amount).clamp(channel.min(), channel.max())
        case "resolution":
            coarse = interpolate(
                channel[None, None], [math.ceil(edge * amount) for edge in channel.shape], mode="trilinear"
            )
            return interpolate(coarse, channel.shape, mode="trilinear")[0, 0]
        case "inverted gamma":
            return -_gamma(-channel, amount)
        case "gamma":
            return _gamma(channel, amount)
    raise ValueError(f"there is no change of intensity named {name!r}")


def _blurred(channel: torch.Tensor, sigma: float) -> torch.Tensor:
    weights = [math.exp(-0.5 * (offset / sigma) ** 2) for offset in range(-_BLUR_RADIUS, _BLUR_RADIUS + 1)]
    blurred = pad(channel[None], [_BLUR_RADIUS] * 6, mode="replicate")[0]
    for axis, edge in enumerate(channel.shape):
        first, *others = (
            blurred.narrow(axis, start, edge) * (weight / sum(weights)) for start, weight in enumerate(weights)
        )
        blurred = sum(others, start=first)
    return blurred


def _gamma(channel: torch.Tensor, exponent: float) -> torch.Tensor:
    """A gamma curve that keeps the channel's mean and spread."""
    low, high = channel.aminmax()
    curved = ((channel - low) / (high - low).clamp(min=_TINY)) ** exponent
    (spread, mean), (curved_spread, curved_mean) = (torch.std_mean(each, correction=0) for each in (channel, curved))
    return (curved - curved_mean) * (spread / curved_spread.clamp(min=_TINY)) + mean
