"""Ranks that work on one case together, and give it up together when any of them cannot go on."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from medtrain.errors import MedtrainError

if TYPE_CHECKING:  # A bundle has one process, and ships nothing of `distributed`.
    from medtrain.distributed.world import World


class GivenUp(Exception):
    """Another rank has failed on this case, and all ranks know it."""

    def __init__(self, cause: MedtrainError) -> None:
        self.cause = cause


class Sharing:
    """A rank that fails, as one that runs out of memory can at any line, calls `first_error` once.

    Wherever the others are, their next collective is `first_error` too, so none is left waiting.
    """

    def __init__(self, world: "World") -> None:
        self._world = world
        self.is_main = world.is_main

    def first_error(self, own: MedtrainError | None) -> MedtrainError | None:
        return next(filter(None, self._world.gather(own)), None)

    def go_on_together(self) -> None:
        if error := self.first_error(None):
            raise GivenUp(error)

    def map_batches(self, function: Callable[[Any], torch.Tensor], items: Sequence[Any]) -> Iterator[torch.Tensor]:
        world = self._world
        for start in range(0, len(items), world.size):
            turn = items[start : start + world.size]
            own = {world.rank: function(turn[world.rank])} if world.rank < len(turn) else {}
            self.go_on_together()
            yield from world.map_shared(own.__getitem__, range(len(turn)))
