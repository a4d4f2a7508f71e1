"""Everything that a run carries from one step to the next, and its way into a checkpoint and back."""

import io
import pickle
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf

from medtrain import console
from medtrain.errors import UserError
from medtrain.runs.weights import snapshot
from medtrain.training.step import TrainingStep

_TAG = "__medtrain_type__"


@dataclass
class Progress:
    step: int = 0
    validated_step: int = 0
    best_dice: float | None = None
    best_step: int | None = None
    dice_to_beat: float | None = None
    """Patience is renewed by a gain of `validation.min_delta` over this."""
    stale_validations: int = 0
    stopped_early: bool = False


@dataclass
class RunState:
    step: TrainingStep
    handlers: dict[str, Any]
    progress: Progress = field(default_factory=Progress)

    def handler_states(self) -> dict[str, Any]:
        """This rank's."""
        stateful = {name: handler for name, handler in self.handlers.items() if hasattr(handler, "state_dict")}
        return {
            name: _loadable(f"handlers.{name}", _encode(handler.state_dict())) for name, handler in stateful.items()
        }

    def shared_state(self) -> dict[str, Any]:
        """What is the same on every rank."""
        step, learner = self.step, self.step.gradients.learner
        beside_network = {key: value for key, value in learner.state_dict().items() if not key.startswith("network.")}
        return {
            "step": self.progress.step,
            "progress": asdict(self.progress),
            "network": _loadable("model", snapshot(learner.network.state_dict())),
            "loss": _loadable("loss", snapshot(beside_network)),
            "optimizer": _loadable("optimizer", _encode(step.optimizer.state_dict())),
            "scheduler": _loadable("scheduler", _encode(step.scheduler.state_dict())),
            "scaler": step.gradients.scaler.state_dict(),
            "skipped_in_a_row": step.skipped_in_a_row,
            "seconds": dict(step.gradients.stopwatch.seconds),
        }

    def restore(self, stored: Mapping[str, Any]) -> None:
        self.restore_training(stored)
        self.step.skipped_in_a_row = stored["skipped_in_a_row"]
        self.step.gradients.stopwatch.seconds.update(stored["seconds"])
        self.progress = Progress(**stored["progress"])

    def restore_training(self, stored: Mapping[str, Any]) -> None:
        """The parts that a handler can reach."""
        step = self.step
        network = {f"network.{key}": value for key, value in stored["network"].items()}
        try:
            step.gradients.learner.load_state_dict(network | stored["loss"])
        except RuntimeError as error:
            raise UserError(
                f"The checkpoint does not fit the network, so its code must have changed: {error}"
            ) from None
        step.optimizer.load_state_dict(_decode(stored["optimizer"]))
        _lay_out_like_parameters(step.optimizer)
        step.scheduler.load_state_dict(_decode(stored["scheduler"]))
        if stored["scaler"]:
            step.gradients.scaler.load_state_dict(stored["scaler"])

    def restore_handlers(self, by_rank: list[dict[str, Any]]) -> None:
        """On another number of ranks, every rank's handlers go on from rank 0's state."""
        world = self.step.gradients.world
        states = by_rank[world.rank if len(by_rank) == world.size else 0]
        for name, handler in self.handlers.items():
            if name in states and hasattr(handler, "load_state_dict"):
                handler.load_state_dict(_decode(states[name]))

    def warn_of_lost_handlers(self, by_rank: list[dict[str, Any]]) -> None:
        for name in by_rank[0]:
            if not hasattr(self.handlers.get(name), "load_state_dict"):
                console.warn(f"The checkpoint holds state for handlers.{name}, and nothing here can load it.")


def _lay_out_like_parameters(optimizer: torch.optim.Optimizer) -> None:
    """A fused optimiser walks a weight and its moments as flat memory, so their layouts must match."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and value.ndim > 1 and value.shape == parameter.shape:
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _loadable(key: str, state: Any) -> Any:
    """Found out now, because a checkpoint that cannot be loaded is otherwise noticed only when it is needed."""
    trial = io.BytesIO()
    try:
        torch.save(_without_tensors(state), trial)
        torch.load(io.BytesIO(trial.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise UserError(
            f"The state_dict of `{key}` cannot go into a checkpoint. "
            "Keep it to tensors, arrays, numbers and text, in lists and dicts."
        ) from error
    return state


def _without_tensors(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_tensors(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_tensors, value))
    return None if isinstance(value, torch.Tensor) else value


def _encode(value: Any) -> Any:
    """A copy that `weights_only=True` loads, with tags for the common types that it would not."""
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True)
    if isinstance(value, np.ndarray | np.generic):
        return {_TAG: "array", "dtype": value.dtype.str, "shape": value.shape, "items": value.tolist()}
    if isinstance(value, deque):
        return {_TAG: "deque", "items": _encode(list(value)), "maxlen": value.maxlen}
    if isinstance(value, Counter):
        return {_TAG: "counter", "items": dict(value)}
    if isinstance(value, Mapping):
        return {key: _encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_encode, value))
    return set(value) if isinstance(value, set) else snapshot(value)


def _decode(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_decode, value))
    if not isinstance(value, dict):
        return set(value) if isinstance(value, set) else snapshot(value)
    match value.get(_TAG):
        case "array":
            return np.array(value["items"], dtype=value["dtype"]).reshape(value["shape"])[()]
        case "deque":
            return deque(_decode(value["items"]), value["maxlen"])
        case "counter":
            return Counter(value["items"])
    return {key: _decode(item) for key, item in value.items()}
