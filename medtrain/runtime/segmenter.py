"""Running a network over a preprocessed image, window by window and in bounded memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain, combinations
from typing import Any

import numpy as np
import torch

from medtrain import heartbeat
from medtrain.config.schema import ANATOMICAL_AXES
from medtrain.errors import RunFailed, UserError
from medtrain.runtime.ensemble import Member, mask_of
from medtrain.runtime.heads import main_head, mark_main_output
from medtrain.runtime.layout import is_channels_last
from medtrain.runtime.postprocess import postprocess
from medtrain.runtime.preprocess import GridMapping
from medtrain.runtime.review.calibration import Calibration
from medtrain.runtime.review.confidence import Confidence
from medtrain.runtime.spec import ModelSpec
from medtrain.runtime.streams import FLOAT_BYTES, Stream, rows_in_a_piece
from medtrain.runtime.windows import Window, blend, cut, windows_over
from medtrain.screening.profile import Profile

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
        spec: ModelSpec,
        device: torch.device | str,
        overlap: float = 0.5,
        window_batch: int = 2,
        mirror: bool = False,
        autocast_dtype: torch.dtype | None = None,
        map_batches: MapBatches | None = None,
        calibration: Calibration | None = None,
        profile: Profile | None = None,
    ) -> None:
        mark_main_output(network, spec)  # A bundle builds the network by itself.
        self.spec, self.device = spec, torch.device(device)
        self.calibration, self.profile = calibration, profile
        self._network, self._overlap, self._autocast_dtype = network, overlap, autocast_dtype
        self._map_batches: MapBatches = map_batches or map
        self._window_batch, self._mirror = window_batch, mirror or spec.always_mirrors
        self._memory_format = torch.channels_last_3d if is_channels_last(network) else torch.contiguous_format
        # Ranks that share windows must cut the same strips, whatever their GPUs.
        self.slab_bytes = slab_bytes_on(self.device) if map_batches is None else SLAB_BYTES

    @property
    def _flips(self) -> list[tuple[int, ...]]:
        axes = map(ANATOMICAL_AXES.index, self.spec.mirror_axes if self._mirror else ())
        mirrored = [2 + axis for axis in axes if axis != self.spec.slice_axis]  # Slices are segmented one by one.
        return [dims for count in range(1, len(mirrored) + 1) for dims in combinations(mirrored, count)]

    def segment(self, image: np.ndarray, mapping: GridMapping, confidence: Confidence | None = None) -> np.ndarray:
        """The mask, in the user's label values, of a preprocessed C×X×Y×Z `image`, on its scan's own grid."""
        mask = mask_of([self.member(image, mapping, confidence)], strips_for([self], [mapping]))
        postprocess(mask, [self.spec], mapping.scan.spacing)
        return mask

    def member(self, image: np.ndarray, mapping: GridMapping, confidence: Confidence | None = None) -> Member:
        logits = Stream.over(mapping.shape, partial(self._blended, image))
        return Member(self.spec, mapping, logits, self.device, confidence)

    def window_size(self, shape: Sequence[int]) -> tuple[int, ...]:
        return self.spec.windows.size(shape, self.spec, self._overlap)

    def _blended(self, image: np.ndarray, columns: slice) -> Iterator[torch.Tensor]:
        spec = self.spec
        size = self.window_size(image.shape[1:])
        windows = windows_over(spec.windows.spans(image.shape[1:], spec, self._overlap, self.device), columns)
        at_once = max(min(self._window_batch, BATCH_BYTES // (spec.out_channels * math.prod(size) * FLOAT_BYTES)), 1)
        batches = [windows[first : first + at_once] for first in range(0, len(windows), at_once)]
        outputs = chain.from_iterable(map(_beating, self._map_batches(partial(self._logits, image, size), batches)))
        rows = rows_in_a_piece(spec.out_channels * (columns.stop - columns.start) * image.shape[3])
        for logits in blend(windows, outputs, spec.out_channels, columns, rows):
            # Checked after blending, where every rank that shares the windows sees the same values.
            if not logits.sum().isfinite():
                raise RunFailed(
                    "The network's output is NaN or infinite. Its weights may have diverged in training, "
                    "or fp16 may have overflowed."
                )
            yield logits

    @torch.no_grad()
    def _logits(self, image: np.ndarray, size: Sequence[int], windows: Sequence[Window]) -> torch.Tensor:
        batch = cut(image, windows, size, self.spec).to(self.device, memory_format=self._memory_format)
        if not self._flips:
            return self._forward(batch)
        total = self._forward(batch.clone()).clone()
        for dims in self._flips:
            total += self._forward(batch.flip(dims)).flip(dims)
        return total.div_(len(self._flips) + 1)

    def _forward(self, batch: torch.Tensor) -> torch.Tensor:
        expected = (len(batch), self.spec.out_channels, *batch.shape[2:])
        with (
            torch.autocast(self.device.type, self._autocast_dtype, enabled=self._autocast_dtype is not None),
            _untuned() if self.spec.windows.most_voxels else nullcontext(),
        ):
            output = self._network(batch)
        heartbeat.beat()
        logits = main_head(output, self._network)
        if logits.shape != expected:
            found = f"shape {tuple(logits.shape)}"
            raise UserError(
                f"In eval mode the network returned {found}, and must return logits of shape {expected}. "
                "Check the model's output channels, and that it keeps the size of its input."
            )
        return logits.as_subclass(torch.Tensor).float()


def strips_for(segmenters: Sequence[Segmenter], mappings: Sequence[GridMapping]) -> int:
    """Into how many strips a scan is cut, to leave room for a slab of windows from each segmenter."""
    slab_values = sum(
        each.spec.out_channels * min(each.window_size(grid)[0], grid[0]) * math.prod(grid[1:])
        for each, grid in zip(segmenters, (mapping.shape for mapping in mappings), strict=True)
    )
    return math.ceil(slab_values * FLOAT_BYTES / segmenters[0].slab_bytes)


@contextmanager
def _untuned() -> Iterator[None]:
    """cuDNN would time its kernels anew for each shape, and a window that is fitted to its scan seldom repeats one."""
    was_tuning, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_tuning


def _beating(batch: torch.Tensor) -> torch.Tensor:
    """A batch that another rank computed is progress too."""
    heartbeat.beat()
    return batch
