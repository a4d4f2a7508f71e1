"""Keeping the weights with the best validation Dice."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from monai.engines import SupervisedTrainer
from torch import nn

from medtrain import console
from medtrain.distributed.world import World
from medtrain.findings import Code, warn
from medtrain.handlers.checkpoint import CheckpointWriter
from medtrain.handlers.events import RunEvents
from medtrain.runs.folder import RunDir, writing
from medtrain.runs.weights import Damaged, read_checkpoint, read_weights, snapshot, write_checkpoint


class KeepBest:
    """Every rank follows the best score, and rank 0 writes its weights to `best.pt`."""

    def __init__(self, network: nn.Module, run: RunDir, writer: CheckpointWriter, world: World) -> None:
        self._network = network
        self._run = run
        self._path = run.best
        self._writer = writer
        self._world = world
        self.dice: float | None = None
        self.step: int | None = None

    def attach(self, trainer: SupervisedTrainer) -> None:
        trainer.add_event_handler(RunEvents.RUN_REQUESTED, lambda: self._world.on_main(self._rebuild_if_damaged))
        trainer.add_event_handler(RunEvents.RUN_OPENED, self._forget_what_was_undone)
        trainer.add_event_handler(RunEvents.SCORED, self._compare)

    def state_dict(self) -> dict[str, Any]:
        return {"best_dice": self.dice, "best_step": self.step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.dice = state["best_dice"]
        self.step = state["best_step"]

    def _rebuild_if_damaged(self) -> None:
        """A checkpoint is saved before each validation, and that of the best step may still be there."""
        if self.step is None or not (self._path.exists() and self._run.checkpoint(self.step).exists()):
            return
        try:
            read_checkpoint(self._path)
        except Damaged as error:
            with suppress(Damaged):  # Then there is nothing to rebuild it from.
                weights = read_weights(self._run.checkpoint(self.step))
                write_checkpoint(self._path, {"step": self.step, "dice": self.dice, "network": weights})
                warn(Code.RESUME_DOUBT, f"{error} It is written again from the checkpoint of step {self.step}.")

    def _forget_what_was_undone(self, trainer: SupervisedTrainer) -> None:
        """A run that falls back to an older checkpoint may find weights from the steps after it."""
        if self._world.on_main(lambda: self._remove_unless_from(trainer.state.iteration)):
            self.dice = self.step = None

    def _remove_unless_from(self, last_step: int) -> bool:
        if not self._path.exists():
            return False
        try:
            step = read_checkpoint(self._path)["step"]
            if step <= last_step:
                return False
            cause = f"{self._path} is from step {step}, and the run goes on from step {last_step}."
        except Damaged as error:
            cause = str(error)
        warn(Code.RESUME_DOUBT, f"{cause} It is removed, and the next validation chooses the best weights anew.")
        with writing(self._path):
            self._path.unlink()
        return True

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
