"""The plan: every choice that was made for a dataset, stored beside the weights. `planner.py` makes it."""

import json
import math
import re
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path
from typing import Any

from medtrain.config.schema import ANATOMICAL_AXES
from medtrain.errors import UserError
from medtrain.files import read_json, require_format, write_text
from medtrain.imaging.labels import LabelSet
from medtrain.imaging.resampling import Shape

FORMAT = 1
SCHEMES = ("zscore", "ct", "minmax", "none")
ACTIVATIONS = ("softmax", "sigmoid")


@dataclass(frozen=True)
class Normalization:
    """How one channel is scaled. Only `ct` has constants; `zscore` and `minmax` measure each scan."""

    scheme: str
    low: float = 0.0
    high: float = 0.0
    mean: float = 0.0
    std: float = 1.0

    def to_json(self) -> dict[str, Any]:
        return asdict(self) if self.scheme == "ct" else {"scheme": self.scheme}


@dataclass(frozen=True)
class Plan:
    """A stored plan must keep its meaning, so a new field gets a default that gives the behaviour from before it."""

    labels: LabelSet
    channel_names: tuple[str, ...]
    activation: str
    spacing: tuple[float, ...]
    normalization: tuple[Normalization, ...]
    patch_size: Shape
    batch_size: int
    features: tuple[int, ...]
    strides: tuple[Shape, ...]
    """One per level of the network. The first is (1, 1, 1), as DynUNet expects."""
    kernels: tuple[Shape, ...]
    foreground_share: float
    mirror_axes: tuple[str, ...]
    augmentation: float
    """From 0, none, to 1, the full range."""
    max_steps: int
    steps_per_epoch: int
    validate_every: int
    """0 means only after the last step."""
    budget: str | None = None
    """The training time that the plan was fitted to, if any."""
    precision: str = "auto"
    """What a time budget chose in place of `trainer.precision=auto`."""
    optimizer: str = "medtrain.Muon"
    learning_rate: float = 0.008
    deep_supervision: bool = False

    @property
    def in_channels(self) -> int:
        return len(self.channel_names)

    @property
    def out_channels(self) -> int:
        return self.labels.channels(self.activation)

    def to_json(self) -> dict[str, Any]:
        stored = {field.name: _nested(list, getattr(self, field.name)) for field in fields(self)}
        stored["labels"] = self.labels.to_json()
        stored["normalization"] = [channel.to_json() for channel in self.normalization]
        return {"format": FORMAT, **stored}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Plan":
        names = [field.name for field in fields(cls) if field.name in stored or field.default is MISSING]
        values = _implied_by_format_1(stored) | {name: _nested(tuple, stored[name]) for name in names}
        values["labels"] = LabelSet.from_json(stored["labels"])
        values["normalization"] = tuple(Normalization(**channel) for channel in stored["normalization"])
        return cls(**values)

    def variables(self) -> dict[str, Any]:
        """What `${plan.NAME}` stands for in a component."""
        stored = self.to_json()
        return stored | {
            "in_channels": self.in_channels,
            "out_channels": self.out_channels,
            "softmax": self.activation == "softmax",
            "sigmoid": self.activation == "sigmoid",
            "downsampling": stored["strides"][1:],
            "deep_heads": min(len(self.strides) - 2, 3),
        }

    def save(self, path: Path) -> None:
        text = json.dumps(self.to_json(), indent=2, ensure_ascii=False, allow_nan=False)
        # A list of numbers reads best on one line.
        text = re.sub(r"\[\n([-+\d.e,\s]+)\]", lambda numbers: f"[{' '.join(numbers[1].split())}]", text)
        write_text(path, text + "\n")

    @classmethod
    def load(cls, path: Path) -> "Plan":
        stored = read_json(path)
        require_format(stored.get("format") if isinstance(stored, dict) else None, FORMAT, path)
        try:
            plan = cls.from_json(stored)
            plan._require_usable()
        except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UserError(f"{path} is damaged: {cause}. Restore the file that training wrote.") from None
        return plan

    def _require_usable(self) -> None:
        """A plan may have been edited by hand, and a wrong value here would give a wrong mask, not an error."""
        usable = {
            "labels": all(isinstance(value, int) for value in self.labels.values + self.labels.painted),
            "activation": self.activation in ACTIVATIONS,
            "spacing": len(self.spacing) == 3 and all(0 < size < math.inf for size in self.spacing),
            "normalization": len(self.normalization) == self.in_channels
            and all(each.scheme in SCHEMES and each.low <= each.high and each.std > 0 for each in self.normalization),
            "patch_size": len(self.patch_size) == 3
            and all(isinstance(edge, int) and edge > 0 for edge in self.patch_size),
            "mirror_axes": set(self.mirror_axes) <= set(ANATOMICAL_AXES),
        }
        for name, is_usable in usable.items():
            if not is_usable:
                raise ValueError(f"'{name}' has a value that no plan can have")


def _implied_by_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """The choices that format 1 did not store, because they followed from the network's width."""
    width = stored["features"][0]
    return {
        "optimizer": "torch.optim.AdamW" if width >= 32 else "medtrain.Muon",
        "learning_rate": round(0.064 / width, 5),
        "deep_supervision": width >= 32,
    }


def _nested(container: type, value: Any) -> Any:
    """`value` with every list or tuple in it turned into `container`."""
    return container(_nested(container, item) for item in value) if isinstance(value, list | tuple) else value
