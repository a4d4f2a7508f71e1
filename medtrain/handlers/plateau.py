"""Advancing a scheduler that follows the validation score."""

from typing import Any

from monai.engines import SupervisedTrainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from medtrain.handlers.events import RunEvents


class ReduceOnPlateau:
    """Gives `ReduceLROnPlateau` each mean Dice. Any other scheduler is left to the training step."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def attach(self, trainer: SupervisedTrainer) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau):
            trainer.add_event_handler(RunEvents.SCORED, self._advance)

    def _advance(self, trainer: SupervisedTrainer) -> None:
        dice = trainer.state.validation.mean_dice
        self._scheduler.step(dice if self._scheduler.mode == "max" else 1 - dice)
