"""Two ways to the gradient of a global batch: DDP's, and one that gives the same bits on any number of ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from medtrain import heartbeat
from medtrain.distributed.exact_sum import set_mean_gradient
from medtrain.distributed.whole_batch import batch_norms, sharing_batch
from medtrain.distributed.world import World
from medtrain.distributed.wrapping import replicate
from medtrain.errors import UserError
from medtrain.handlers.progress import Stopwatch
from medtrain.nn.losses.criterion import Criterion
from medtrain.nn.losses.unknown import MarginalLoss
from medtrain.patches.seeds import Purpose, keyed_seed, seed_globals, seed_torch
from medtrain.training.step.waiting import Waiting, WaitingOnGpu


@dataclass(frozen=True)
class Seeder:
    """Seeds the global generators from the step, so that a draw is the same on any number of ranks and after a resume.

    What handlers and optimisers draw is keyed by the three slots beyond the batch.
    """

    seed: int
    batch_size: int
    device: torch.device

    def for_slot(self, step: int, slot: int, only_torch: bool = False) -> None:
        (seed_torch if only_torch else seed_globals)(keyed_seed(self.seed, Purpose.FORWARD, step, slot), self.device)

    def after_backward(self, step: int) -> None:
        self.for_slot(step, self.batch_size)

    def before_step(self, step: int) -> None:
        self.for_slot(step, self.batch_size + 1)

    def between_steps(self, step: int) -> None:
        self.for_slot(step, self.batch_size + 2)


@dataclass(frozen=True)
class MicroBatch:
    """The slots that go through the network together. A batch has `trainer.accumulation` micro-batches."""

    all_slots: range
    """Over all ranks."""
    slots: range
    """This rank's."""

    @property
    def slots_to_run(self) -> range:
        """A rank with no slot of its own runs a stand-in, so that it enters the same collectives as the others."""
        return self.slots or self.all_slots[:1]


def split_batch(batch_size: int, accumulation: int, rank: int, world_size: int) -> list[MicroBatch]:
    """Micro-batches are cut first and then divided among the ranks, so a batch norm sees the same on any number."""
    if accumulation > batch_size:
        raise UserError(
            f"A batch of {batch_size} cannot be cut into trainer.accumulation={accumulation} parts. "
            "trainer.batch_size counts all parts together: raise it, or lower the accumulation."
        )
    parts = [_chunk(range(batch_size), accumulation, index) for index in range(accumulation)]
    return [MicroBatch(part, _chunk(part, world_size, rank)) for part in parts]


def _chunk(whole: range, chunks: int, index: int) -> range:
    """The `index`th of `chunks` consecutive runs, the longer ones first."""
    length, longer = divmod(len(whole), chunks)
    start = index * length + min(index, longer)
    stop = (index + 1) * length + min(index + 1, longer)
    return whole[start:stop]


class Forward(NamedTuple):
    loss: torch.Tensor
    logits: torch.Tensor | None
    terms: dict[str, torch.Tensor]
    """The parts of the loss that the objective has named."""


class Learner(nn.Module):
    """The network with its objective. DDP wraps this, so it sees one forward however often the network is called."""

    def __init__(
        self,
        network: nn.Module,
        criterion: Criterion,
        objective: Callable,
        autocast_dtype: torch.dtype | None,
        channels_last: bool,
        frozen_layers: Sequence[nn.Module] = (),
    ) -> None:
        super().__init__()
        self.network = network
        self.criterion = criterion
        self.objective = objective
        self.autocast_dtype = autocast_dtype
        self.frozen_layers = tuple(frozen_layers)
        self._layout = torch.channels_last_3d if channels_last else torch.contiguous_format

    def train(self, mode: bool = True) -> "Learner":
        super().train(mode)
        for layer in self.frozen_layers:
            layer.training = False
        return self

    def forward(self, image: torch.Tensor, target: torch.Tensor, unknown: torch.Tensor | None = None) -> Forward:
        # Copies, because a network may write into its input.
        image, target = image.clone(memory_format=self._layout), target.clone()
        marginal = None if unknown is None else MarginalLoss(self.criterion, unknown, self.criterion.activation)
        with torch.autocast(image.device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None):
            result = self.objective(self.network, marginal or self.criterion, image, target)
        if marginal:
            marginal.require_called()
        loss, logits = result if isinstance(result, tuple) else (result, None)
        terms = {}
        if isinstance(loss, Mapping):
            terms = {
                str(name): torch.as_tensor(term, device=image.device).float().mean() for name, term in loss.items()
            }
            loss = terms.pop("loss") if "loss" in terms else sum(terms.values())
        # Detached, or DDP would wait for gradients of whatever only the logits depend on.
        terms = {name: term.detach() for name, term in terms.items()}
        return Forward(loss.float().mean(), None if logits is None else logits.detach(), terms)

    def trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]


@dataclass(frozen=True)
class Pass:
    """One call of the learner on samples that count."""

    rows: slice
    """Of this rank's batch."""
    loss: torch.Tensor
    logits: torch.Tensor | None
    terms: dict[str, torch.Tensor]


@dataclass
class Gradients:
    """Calling one runs this rank's samples, yields each pass, and leaves the whole batch's gradient in `.grad`."""

    learner: Learner
    micro_batches: list[MicroBatch]
    seeder: Seeder
    world: World
    scaler: torch.amp.GradScaler
    stopwatch: Stopwatch

    def __post_init__(self) -> None:
        self._waiting = (WaitingOnGpu if self.world.device.type == "cuda" else Waiting)(self.stopwatch)
        self._step = 0
        self.slots = [slot for micro_batch in self.micro_batches for slot in micro_batch.slots_to_run]
        self.rows = [rows for micro_batch, rows in self._rows() if micro_batch.slots]
        """Of each pass that counts, in this rank's batch."""

    @property
    def batch_size(self) -> int:
        return self.micro_batches[-1].all_slots.stop

    def begin(self, step: int, is_replayed: bool) -> None:
        """A replay runs no Python that could draw from another generator than torch's."""
        self._step = step
        self.seeder.for_slot(step, self.slots[0], only_torch=is_replayed)

    def reseed(self) -> None:
        """After the passes, so that all ranks draw alike again."""
        self.seeder.after_backward(self._step)

    def __call__(self, *batch: torch.Tensor) -> Iterator[Pass]:
        """`batch` has the learner's arguments, each with a row per sample."""
        raise NotImplementedError

    def _rows(self) -> Iterator[tuple[MicroBatch, slice]]:
        start = 0
        for micro_batch in self.micro_batches:
            stop = start + len(micro_batch.slots_to_run)
            yield micro_batch, slice(start, stop)
            start = stop


@dataclass
class AveragedGradients(Gradients):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._replica = replicate(self.learner, self.world)
        if self.world.size > 1:
            # The first parameter gets its gradient last; the rest of the backward pass is the wait for other ranks.
            self.learner.trainable()[0].register_post_accumulate_grad_hook(lambda _: self._waiting.start())

    def __call__(self, *batch: torch.Tensor) -> Iterator[Pass]:
        for micro_batch, rows in self._rows():
            first = micro_batch.slots_to_run[0]
            is_last = micro_batch is self.micro_batches[-1]
            offset, total = first - micro_batch.all_slots.start, len(micro_batch.all_slots)
            with (
                self._holding_back(more_to_come=not is_last),
                sharing_batch(self.world, offset, total, counts=bool(micro_batch.slots), timed=self._waiting.measuring),
            ):
                loss, logits, terms = self._replica(*(part[rows] for part in batch))
                # DDP averages over ranks, and the batch's mean is over samples.
                weight = self.world.size * len(micro_batch.slots) / self.batch_size
                self.scaler.scale(loss * weight).backward()
            self._waiting.stop()
            heartbeat.beat()
            if micro_batch.slots:
                yield Pass(rows, loss.detach(), logits, terms)
            del logits  # Or they would outlive the next pass.

    def _holding_back(self, more_to_come: bool) -> Any:
        if more_to_come and isinstance(self._replica, DistributedDataParallel):
            return self._replica.no_sync()
        return nullcontext()


class ExactGradients(Gradients):
    """Each sample runs alone, with its own randomness and from the same buffers, so its rank does not matter."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rows = [slice(row, row + 1) for rows in self.rows for row in range(rows.start, rows.stop)]

    def __call__(self, *batch: torch.Tensor) -> Iterator[Pass]:
        parameters = self.learner.trainable()
        buffers_before = buffers_after = self._copy_buffers()
        samples = []
        for micro_batch, rows in self._rows():
            for row, slot in enumerate(micro_batch.slots, start=rows.start):
                self._set_buffers(buffers_before)
                self.seeder.for_slot(self._step, slot)
                loss, logits, terms = self.learner(*(part[row : row + 1] for part in batch))
                self.scaler.scale(loss).backward()
                samples.append([parameter.grad for parameter in parameters])
                self.learner.zero_grad()
                if slot == 0:
                    buffers_after = self._copy_buffers()
                heartbeat.beat()
                yield Pass(slice(row, row + 1), loss.detach(), logits, terms)
                del logits
        self._set_buffers(buffers_after)
        self.scaler.scale(batch[0].new_zeros(()))  # A rank with no sample must start its scaler too.
        with self._waiting.measuring():
            self.world.copy_from_main_(list(self.learner.buffers()))
            set_mean_gradient(parameters, samples, self.batch_size, self.world)

    def _copy_buffers(self) -> list[torch.Tensor]:
        return [buffer.detach().clone() for buffer in self.learner.buffers()]

    def _set_buffers(self, values: list[torch.Tensor]) -> None:
        for buffer, value in zip(self.learner.buffers(), values, strict=True):
            buffer.detach().copy_(value)


def refuse_inexact(learner: Learner, compiled: bool | None) -> None:
    obstacles = []
    frozen = [layer for layer in learner.frozen_layers if getattr(layer, "track_running_stats", False)]
    if layers := [name for name, layer in batch_norms(learner).items() if layer not in frozen]:
        obstacles.append(f"batch norm (first in '{layers[0]}') mixes samples: use instance or group norm")
    if learner.criterion.mixes_samples:
        obstacles.append(
            "the loss mixes samples (batch Dice, a sum or class weights): set loss.batch=false, use a mean"
        )
    if compiled:
        obstacles.append("trainer.compile picks kernels by timing them: set it to false")
    if obstacles:
        raise UserError("trainer.exact=true cannot be kept, because " + "; and ".join(obstacles) + ".")
