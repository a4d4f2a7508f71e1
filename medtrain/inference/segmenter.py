"""From a preprocessed image to a mask on the scan's own grid, in bounded memory.

Logits are blended, turned into probabilities, resized and decoded a few rows at a time, so that no step holds a value
for every class and every voxel. When even one slab of windows is too large, the volume is done in strips.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain, combinations, pairwise
from typing import Any

import numpy as np
import torch

from medtrain import heartbeat
from medtrain.config.schema import ANATOMICAL_AXES
from medtrain.errors import RunFailed, UserError
from medtrain.imaging.grid import enclosing
from medtrain.imaging.postprocess import remove_stray_parts
from medtrain.inference.calibration import Calibration
from medtrain.inference.confidence import Opinion
from medtrain.inference.ensemble import Member, activated, background, leading_plan, mean_probabilities
from medtrain.inference.windows import Window, blend, cut, spans_of_axes, window_size, windows_over
from medtrain.nn.heads import main_head, mark_main_output
from medtrain.nn.layout import is_channels_last
from medtrain.planning.plan import Plan
from medtrain.preprocessing.grid_mapping import FLOAT_BYTES, GridMapping, rows_in_a_piece

MapBatches = Callable[[Callable[[Any], torch.Tensor], Sequence[Any]], Iterator[torch.Tensor]]
"""Like `map`. One that shares the items among ranks must yield every result, in order, on every rank."""

SLAB_BYTES = 2 * 2**30
BATCH_BYTES = 2**29


def slab_bytes_on(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory // 4 if device.type == "cuda" else SLAB_BYTES


class Segmenter:
    """Gaussian sliding-window inference with a network that is already on `device` and in eval mode."""

    def __init__(
        self,
        network: torch.nn.Module,
        plan: Plan,
        device: torch.device | str,
        overlap: float = 0.5,
        window_batch: int = 2,
        mirror: bool = False,
        autocast_dtype: torch.dtype | None = None,
        map_batches: MapBatches | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        mark_main_output(network, plan)  # A bundle builds the network by itself.
        self.plan, self.device = plan, torch.device(device)
        self.calibration = calibration
        self._network, self._overlap, self._autocast_dtype = network, overlap, autocast_dtype
        self._map_batches: MapBatches = map_batches or map
        self._window_batch, self._mirror = window_batch, mirror or plan.always_mirrors
        self._memory_format = torch.channels_last_3d if is_channels_last(network) else torch.contiguous_format
        # Ranks that share windows must cut the same strips, whatever their GPUs.
        self.slab_bytes = slab_bytes_on(self.device) if map_batches is None else SLAB_BYTES

    def for_files(self, orientation: str) -> "Segmenter":
        """For scans that are stored in `orientation`, which matters only to a model from nnU-Net."""
        turned = copy(self)
        turned.plan = self.plan.for_files(orientation)
        return turned

    @property
    def _flips(self) -> list[tuple[int, ...]]:
        axes = map(ANATOMICAL_AXES.index, self.plan.mirror_axes if self._mirror else ())
        mirrored = [2 + axis for axis in axes if axis != self.plan.slice_axis]  # Slices are segmented one by one.
        return [dims for count in range(1, len(mirrored) + 1) for dims in combinations(mirrored, count)]

    def segment(self, image: np.ndarray, mapping: GridMapping, opinion: Opinion | None = None) -> np.ndarray:
        """The mask, in the user's label values, of a preprocessed C×X×Y×Z `image`, on its scan's own grid."""
        mask = segment_together([self], [image], [mapping], opinions=[opinion] if opinion else ())
        remove_stray_parts(mask, self.plan.labels, self.plan.postprocessing, mapping.scan_spacing)
        return mask

    def window_size(self, shape: Sequence[int]) -> tuple[int, ...]:
        return window_size(shape, self.plan, self._overlap)

    def probability_rows(self, image: np.ndarray, columns: slice) -> Iterator[torch.Tensor]:
        """Probabilities on the network's grid for `columns` of the second axis, a few rows at a time.

        A model from nnU-Net gives its logits.
        """
        plan = self.plan
        size = self.window_size(image.shape[1:])
        windows = windows_over(spans_of_axes(image.shape[1:], plan, self._overlap, self.device), columns)
        at_once = max(min(self._window_batch, BATCH_BYTES // (plan.out_channels * math.prod(size) * FLOAT_BYTES)), 1)
        batches = [windows[first : first + at_once] for first in range(0, len(windows), at_once)]
        outputs = chain.from_iterable(map(_beating, self._map_batches(partial(self._logits, image, size), batches)))
        rows = rows_in_a_piece(plan.out_channels * (columns.stop - columns.start) * image.shape[3])
        for logits in blend(windows, outputs, plan.out_channels, columns, rows):
            # Checked after blending, where every rank that shares the windows sees the same values.
            if not logits.sum().isfinite():
                raise RunFailed(
                    "The network's output is NaN or infinite. Its weights may have diverged in training, "
                    "or fp16 may have overflowed."
                )
            # `blend` reuses the memory of its pieces.
            yield logits.clone() if plan.nnunet else activated(logits, plan)

    @torch.no_grad()
    def _logits(self, image: np.ndarray, size: Sequence[int], windows: Sequence[Window]) -> torch.Tensor:
        batch = cut(image, windows, size, self.plan).to(self.device, memory_format=self._memory_format)
        if not self._flips:
            return self._forward(batch)
        total = self._forward(batch.clone()).clone()
        for dims in self._flips:
            total += self._forward(batch.flip(dims)).flip(dims)
        return total.div_(len(self._flips) + 1)

    def _forward(self, batch: torch.Tensor) -> torch.Tensor:
        expected = (len(batch), self.plan.out_channels, *batch.shape[2:])
        with torch.autocast(self.device.type, self._autocast_dtype, enabled=self._autocast_dtype is not None):
            output = self._network(batch, self.plan.nnunet.axes) if self.plan.nnunet else self._network(batch)
        heartbeat.beat()
        logits = main_head(output, self._network)
        if logits.shape != expected:
            found = f"shape {tuple(logits.shape)}"
            raise UserError(
                f"In eval mode the network returned {found}, and the plan needs logits of shape {expected}. "
                "Check the model's output channels, and that it keeps the size of its input."
            )
        return logits.as_subclass(torch.Tensor).float()


@torch.no_grad()
def segment_together(
    segmenters: Sequence[Segmenter],
    images: Sequence[np.ndarray],
    mappings: Sequence[GridMapping],
    probabilities: np.ndarray | None = None,
    opinions: Sequence[Opinion] = (),
) -> np.ndarray:
    """The mask from the mean probabilities of segmenters, each given its own image of the scan and its way back.

    That mean is also written to `probabilities`, which may be a file mapped into memory. `opinions`, one for each
    segmenter, are filled in on the way. Post-processing is left to the caller.
    """
    members = [
        Member(each.plan, mapping, partial(each.probability_rows, image), each.device)
        for each, image, mapping in zip(segmenters, images, mappings, strict=True)
    ]
    for number, opinion in enumerate(opinions):
        members[number] = replace(members[number], rows_of=opinion.listening_to(members[number].rows_of))
    plan, box = leading_plan([each.plan for each in segmenters]), enclosing(each.crop for each in mappings)
    mask = np.zeros(mappings[0].scan_shape, dtype=plan.labels.mask_dtype)
    if probabilities is not None and mask[box].shape != mask.shape:
        probabilities[...] = background(plan)
    for strip in _strips(segmenters, mappings, width=mask[box].shape[1]):
        rows = slice(0, 0)
        for piece in mean_probabilities(members, box, strip):
            rows = slice(rows.stop, rows.stop + piece.shape[1])
            mask[box][rows, strip] = _decoded(piece, plan)
            if probabilities is not None:
                probabilities[:, *box][:, rows, strip] = piece.cpu().numpy()
            heartbeat.beat()
    return mask


def _strips(segmenters: Sequence[Segmenter], mappings: Sequence[GridMapping], width: int) -> list[slice]:
    """As few as leave room for a slab of windows from each segmenter."""
    slab_values = sum(
        each.plan.out_channels * min(each.window_size(grid)[0], grid[0]) * math.prod(grid[1:])
        for each, grid in zip(segmenters, (mapping.shape for mapping in mappings), strict=True)
    )
    count = min(math.ceil(slab_values * FLOAT_BYTES / segmenters[0].slab_bytes), width)
    return [slice(start, stop) for start, stop in pairwise(strip * width // count for strip in range(count + 1))]


def _decoded(probabilities: torch.Tensor, plan: Plan) -> np.ndarray:
    """From a GPU, one number for each voxel crosses to the host, or under sigmoid one byte for each output."""
    if not probabilities.is_cuda:
        return plan.labels.decode(probabilities.numpy(), plan.activation)
    if plan.activation == "softmax":
        return np.array(plan.labels.values, dtype=plan.labels.mask_dtype)[probabilities.argmax(0).int().cpu().numpy()]
    return plan.labels.decode((probabilities > 0.5).cpu().numpy(), plan.activation)


def _beating(batch: torch.Tensor) -> torch.Tensor:
    """A batch that another rank computed is progress too."""
    heartbeat.beat()
    return batch
