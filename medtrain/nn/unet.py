"""The planned network: a residual U-Net that spends its time where it is cheap."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

NORMS = ("batch", "instance", "none")
_FINE_WIDTHS = (8, 16)
"""Of the one layer at full resolution, with few classes and with many."""
_FIRST_LABEL_LOGIT = -5.0
"""Labels start out rare. From even odds, the first steps would push them down, and small ones would stay there."""

Edges = Sequence[int]


class PlannedUNet(nn.Module):
    """A U-Net with a residual encoder, added skips and a light decoder.

    Level `i` has `widths[i]` channels, is entered with the stride `pooling[i]`, and has `depths[i]` further
    convolutions of size `kernels[i]`. If the first level is entered with a stride, nothing wide runs at full
    resolution: one narrow layer restores the detail from the image itself.

    With a `slice_axis` the network is 2D, and sees each slice along that axis by itself. In training it also returns
    `extra_heads` coarser outputs, for deep supervision.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        widths: Sequence[int],
        pooling: Sequence[Edges],
        kernels: Sequence[Edges],
        depths: Sequence[int],
        norm: str = "batch",
        slice_axis: int | None = None,
        activation: str = "softmax",
        extra_heads: int = 0,
    ) -> None:
        super().__init__()
        if not len(widths) == len(pooling) == len(kernels) == len(depths):
            raise ValueError("widths, pooling, kernels and depths must each have one entry per level")
        if norm not in NORMS:
            raise ValueError(f"norm must be one of {', '.join(NORMS)}, but is {norm!r}")
        self.slice_axis = slice_axis
        self.layout = torch.channels_last_3d
        pooling, kernels = [self._turned(each) for each in pooling], [self._turned(each) for each in kernels]

        # An even kernel lies evenly over the voxels that one stride merges.
        first_kernel = tuple(4 if stride == 2 else edge for stride, edge in zip(pooling[0], kernels[0], strict=True))
        self.encoder = nn.ModuleList()
        for level, (before, width) in enumerate(zip([in_channels, *widths], widths, strict=False)):
            entry = _convolution(before, width, kernels[level] if level else first_kernel, norm, pooling[level])
            pairs, odd = divmod(depths[level], 2)
            blocks = [_ResidualBlock(width, kernels[level], norm, count) for count in [2] * pairs + [1] * odd]
            self.encoder.append(nn.Sequential(entry, nn.ReLU(inplace=True), *blocks))

        self.upsampling, self.decoder = nn.ModuleList(), nn.ModuleList()
        for level, width in enumerate(widths[:-1]):
            self.upsampling.append(_Upsampling(widths[level + 1], width, pooling[level + 1]))
            self.decoder.append(nn.Sequential(_convolution(width, width, kernels[level], norm), nn.ReLU(inplace=True)))

        last_width, self.detail = widths[0], None
        if max(pooling[0]) > 1:
            last_width = _FINE_WIDTHS[out_channels > _FINE_WIDTHS[0]]
            self.detail = _Detail(in_channels, widths[0], last_width, pooling[0])
        head_widths = [last_width, *widths[1:-1]][: 1 + extra_heads]
        self.heads = nn.ModuleList(_Head(width, out_channels, activation) for width in head_widths)

    def use_plain_layers(self) -> None:
        """torch's default layout and its own transposed convolution, for a device on which the fast ones fail."""
        self.layout = torch.contiguous_format
        for layer in self.modules():
            if isinstance(layer, _Upsampling):
                layer.is_plain = True

    def _turned(self, edges: Edges) -> tuple[int, ...]:
        """With the slice axis first, where a kernel of one voxel costs nothing."""
        return tuple(edges[axis] for axis in sorted(range(3), key=lambda axis: axis != self.slice_axis))

    def forward(self, image: torch.Tensor) -> torch.Tensor | list[torch.Tensor]:
        if self.slice_axis is None:
            outputs = self._outputs(image)
        else:
            slices = image.movedim(2 + self.slice_axis, 1).flatten(0, 1).unsqueeze(2)
            outputs = [
                output.squeeze(2).unflatten(0, (image.shape[0], -1)).movedim(1, 2 + self.slice_axis)
                for output in self._outputs(slices)
            ]
        return outputs if len(outputs) > 1 else outputs[0]

    def _outputs(self, image: torch.Tensor) -> list[torch.Tensor]:
        features = image = image.contiguous(memory_format=self.layout)
        skips = []
        for stage in self.encoder:
            features = stage(features)
            skips.append(features)
        coarse: list[torch.Tensor] = []
        for level in reversed(range(len(self.decoder))):
            features = self.decoder[level](self.upsampling[level](features, skips[level]))
            if self.training and 0 < level < len(self.heads):
                coarse.insert(0, self.heads[level](features))
        if self.detail is not None:
            features = self.detail(features, image)
        return [self.heads[0](features), *coarse]


def _convolution(before: int, after: int, kernel: Any, norm: str, stride: Any = 1) -> nn.Sequential:
    padding: Any = tuple((edge - 1) // 2 for edge in kernel)
    layer = nn.Conv3d(before, after, kernel, stride, padding, bias=norm == "none")
    nn.init.kaiming_normal_(layer.weight)
    if norm == "none":
        return nn.Sequential(layer)
    return nn.Sequential(layer, nn.BatchNorm3d(after) if norm == "batch" else nn.InstanceNorm3d(after, affine=True))


class _Upsampling(nn.ConvTranspose3d):
    """A transposed convolution whose kernel is its stride, added to the features that are already at the finer level.

    It is computed as a matrix product, because on a CPU torch's own hands its gradient back with the channels first,
    which slows every layer before it.
    """

    def __init__(self, before: int, after: int, stride: Any) -> None:
        super().__init__(before, after, stride, stride)
        self.is_plain = False

    def forward(self, coarse: torch.Tensor, fine: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        if self.is_plain:
            return super().forward(coarse) + fine
        bias: Any = self.bias
        weight = self.weight.movedim(1, -1).flatten(1)
        blocks = nn.functional.linear(coarse.movedim(1, -1), weight.T, bias.repeat(math.prod(self.stride)))
        # From a block of fine voxels per coarse voxel, to each axis of the blocks beside its axis of the volume.
        blocks = blocks.unflatten(-1, (*self.stride, -1)).permute(0, 1, 4, 2, 5, 3, 6, 7)
        fine = fine.movedim(1, -1)
        return (fine.reshape(blocks.shape) + blocks).reshape(fine.shape).movedim(-1, 1)


class _ResidualBlock(nn.Module):
    def __init__(self, width: int, kernel: Edges, norm: str, convolutions: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(_convolution(width, width, kernel, norm))
        for _ in range(convolutions - 1):
            self.branch.extend([nn.ReLU(inplace=True), _convolution(width, width, kernel, norm)])
        # A branch that starts weak keeps a deep network trainable, also without a norm.
        last_layer = list(self.branch.modules())[-1]
        with torch.no_grad():
            last_layer.get_parameter("weight").mul_(0.5)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return (features + self.branch(features)).relu_()


class _Detail(nn.Module):
    """Brings the first level's features to full resolution, and adds the edges that the image shows there."""

    def __init__(self, in_channels: int, coarse_width: int, width: int, stride: Edges) -> None:
        super().__init__()
        self.upsampling = _Upsampling(coarse_width, width, stride)
        kernel: Any = tuple(3 if step > 1 else 1 for step in stride)
        self.edges = nn.Conv3d(in_channels, width, kernel, padding=tuple(edge // 2 for edge in kernel), bias=False)

    def forward(self, features: torch.Tensor, image: torch.Tensor) -> torch.Tensor:
        return self.upsampling(features, self.edges(image)).relu()


class _Head(nn.Linear):
    """A 1×1×1 convolution, as the matrix product that it is on features whose channels are stored last."""

    def __init__(self, width: int, out_channels: int, activation: str) -> None:
        super().__init__(width, out_channels)
        with torch.no_grad():
            self.bias.fill_(_FIRST_LABEL_LOGIT)
            if activation == "softmax":
                self.bias[0] = 0

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return super().forward(features.movedim(1, -1)).movedim(-1, 1)
