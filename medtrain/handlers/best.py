"""Keeping the weights with the best validation Dice."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai.engines import SupervisedTrainer
from torch import nn

from medtrain import console
from medtrain.distributed.world import World
from medtrain.handlers.checkpoint import CheckpointWriter
from medtrain.handlers.events import RunEvents
from medtrain.runs.weights import snapshot


class KeepBest:
    """Every rank follows the best score, and rank 0 writes its weights to `path`."""

    def __init__(self, network: nn.Module, path: Path, writer: CheckpointWriter, world: World) -> None:
        self._network = network
        self._path = path
        self._writer = writer
        self._world = world
        self.dice: float | None = None
        self.step: int | None = None

    def attach(self, trainer: SupervisedTrainer) -> None:
        trainer.add_event_handler(RunEvents.SCORED, self._compare)

    def state_dict(self) -> dict[str, Any]:
        return {"best_dice": self.dice, "best_step": self.step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.dice = state["best_dice"]
        self.step = state["best_step"]

    def _compare(self, trainer: SupervisedTrainer) -> None:
        step, dice = trainer.state.iteration, trainer.state.validation.mean_dice
        is_best = self.dice is None or dice > self.dice
        console.say(f"Step {step}: validation Dice {dice:.4f}{', the best so far' if is_best else ''}")
        if not is_best:
            return
        self.dice, self.step = dice, step
        if self._world.is_main:
            weights = snapshot(self._network.state_dict())
            self._writer.write(self._path, {"step": step, "dice": dice, "network": weights})
