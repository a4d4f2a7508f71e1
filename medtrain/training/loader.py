"""The trainer's data."""

from collections.abc import Iterator
from typing import Any

from medtrain.config.schema import Config
from medtrain.distributed.world import World
from medtrain.distributed.wrapping import step_loader
from medtrain.errors import RunFailed
from medtrain.patches.sampling import PatchSampler
from medtrain.training.gradients import Gradients, Moment

_MOST_WORKERS = 12


def loader_workers(config: Config, world: World) -> int:
    if config.data.workers is not None:
        return config.data.workers
    # On a CPU, a worker would only take a core from the network.
    return min(max(world.cores - 1, 1), _MOST_WORKERS) if world.device.type == "cuda" else 0


class Feed:
    """The trainer's data: the batches from its next step on. Workers start with the first batch that is asked for."""

    state: Any

    def __init__(self, batches: PatchSampler, max_steps: int, workers: int, gradients: Gradients) -> None:
        self._batches, self._max_steps, self._workers = batches, max_steps, workers
        self._gradients, self._world, self._stopwatch = gradients, gradients.world, gradients.stopwatch

    def __iter__(self) -> Iterator[dict[str, Any]]:
        steps = range(self.state.iteration + 1, self._max_steps + 1)
        with self._stopwatch.measuring("data"):
            loader = step_loader(self._batches, steps, self._workers, self._world)
        for step in steps:
            with self._stopwatch.measuring("data"):
                batch = self._next(loader)
            self._gradients.seed_moment(step, Moment.BEFORE_STEP)
            yield batch

    def _next(self, loader: Iterator[dict[str, Any]]) -> dict[str, Any]:
        try:
            return next(loader)
        except (ConnectionError, EOFError) as error:
            # A worker that dies while it hands over a batch shows only as a broken connection.
            if self._workers and "DataLoader worker" not in str(error):
                raise RunFailed("A DataLoader worker died, perhaps for lack of memory. Lower data.workers.") from None
            raise
