"""The ranks of a job, and the collectives that medtrain itself runs among them."""

import socket
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from medtrain.distributed.placement import Placement, cores_per_rank
from medtrain.distributed.watchdog import Watchdog
from medtrain.errors import MedtrainError

T = TypeVar("T")

NEVER = timedelta(days=7)
"""A backend's own timeout cannot tell a slow rank from a stuck one, so that is left to the watchdog."""


class World:
    """With one rank there is no process group, and each collective returns what it was given.

    Each kind of traffic has a group of its own and none uses the default one. gloo pairs any two collectives of equal
    size, so on a shared group a user's stray `all_reduce` would be added into the gradients.
    """

    def __init__(self, placement: Placement, device: torch.device, watchdog: Watchdog) -> None:
        self.launcher, self.rank, self.size = placement.launcher, placement.rank, placement.size
        self.device, self.watchdog = device, watchdog
        self.backend = None if self.size == 1 else "nccl" if device.type == "cuda" else "gloo"
        self._control = self._new_group("gloo", "medtrain control")
        self.gradient_group = self._new_group(self.backend, "medtrain gradients")
        # Apart from the gradients, whose buckets leave at different moments on ranks that used different parameters.
        self._tensors = self._new_group(self.backend, "medtrain tensors")
        self.hosts = self.gather(socket.gethostname())
        self.leads_host = placement.local_rank == 0
        self.ranks_on_host = self.hosts.count(self.hosts[self.rank])
        self.cores = cores_per_rank(placement, self.ranks_on_host)

    def _new_group(self, backend: str | None, purpose: str) -> Any:
        return dist.new_group(backend=backend, timeout=NEVER, group_desc=purpose) if self.size > 1 else None

    def __deepcopy__(self, _memo: dict) -> "World":
        """A copy of a network, as for a moving average, stays in the same job."""
        return self

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(group=self._control)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._control)
        return values

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone. Every rank gets its result, or raises its error."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = action()
            except MedtrainError as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, src=0, group=self._control)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def host_leader_first(self, action: Callable[[], T]) -> T:
        """Run `action` on one rank per host and then on the rest, which find its results cached."""
        if self.leads_host:
            result = action()
        self.barrier()
        return result if self.leads_host else action()

    def vote(self, *ballots: int) -> list[int]:
        """The highest value of each ballot over all ranks."""
        return self._reduce_numbers(ballots, torch.int64, dist.ReduceOp.MAX)

    def total(self, numbers: Sequence[float]) -> list[float]:
        return self._reduce_numbers(numbers, torch.float64, dist.ReduceOp.SUM)

    def _reduce_numbers(self, numbers: Sequence[float], dtype: torch.dtype, operation: Any) -> list[Any]:
        if self.size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=dtype, device="cpu")
        dist.all_reduce(tensor, operation, group=self._control)
        return tensor.tolist()

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, group=self._tensors)
        return tensor

    def max_(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._tensors)
        return tensor

    def copy_from_main_(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            received = tensor.detach().contiguous()
            dist.broadcast(received, src=0, group=self._tensors)
            tensor.detach().copy_(received)

    def map_shared(self, function: Callable[[T], torch.Tensor], items: Sequence[T]) -> Iterator[torch.Tensor]:
        """Divide `items` among the ranks, and yield every result on every rank, in order."""
        for start in range(0, len(items), self.size):
            turn = items[start : start + self.size]
            mine = function(turn[self.rank]).contiguous() if self.rank < len(turn) else None
            layouts = self.gather(None if mine is None else (tuple(mine.shape), mine.dtype))
            results = []
            for owner, (shape, dtype) in enumerate(filter(None, layouts)):
                result = mine if owner == self.rank else None
                results.append(torch.empty(shape, dtype=dtype, device=self.device) if result is None else result)
                dist.broadcast(results[-1], src=owner, group=self._tensors)
            yield from results

    def close(self) -> None:
        for group in (self._tensors, self.gradient_group, self._control) if self.size > 1 else ():
            dist.destroy_process_group(group)
