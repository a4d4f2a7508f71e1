"""The plan: every choice that was made for a dataset, stored beside the weights. `planner.py` makes it."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import MISSING, Field, asdict, dataclass, field, fields, replace
from itertools import compress
from pathlib import Path
from typing import Any

from medtrain.config.schema import ANATOMICAL_AXES
from medtrain.errors import UserError
from medtrain.files import read_json, require_format, write_text
from medtrain.imaging.labels import LabelSet
from medtrain.imaging.orientation import ras_axes
from medtrain.imaging.postprocess import PartRule
from medtrain.imaging.resampling import Shape
from medtrain.planning.nnunet import NnUNetPipeline
from medtrain.planning.pace import Pace
from medtrain.screening.profile import Profile

FORMAT = 3
SCHEMES = ("zscore", "ct", "minmax", "none")
ACTIVATIONS = ("softmax", "sigmoid")
UNCLIPPED = 1e38
"""The `high` of a scaling with no window. JSON has no infinity."""


@dataclass(frozen=True)
class Normalization:
    """How one channel is scaled. Only `ct` has constants; `zscore` and `minmax` measure each scan."""

    scheme: str
    low: float = 0.0
    high: float = 0.0
    mean: float = 0.0
    std: float = 1.0
    compress: bool = False
    """Whether `ct` then applies asinh, which keeps the contrast near `mean` and still tells air from fat from bone."""
    percentiles: Sequence[float] = ()
    """Each scan is first clipped to these two of its own."""
    nonzero: bool = False
    """Whether voxels of 0 are left out of what is measured, and stay 0."""

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self)
        options = {name: value for name in ("percentiles", "nonzero") if (value := stored.pop(name))}
        return (stored if self.scheme == "ct" else {"scheme": self.scheme}) | options

    def display_window(self) -> tuple[float, float] | None:
        """The intensities to show from black to white, if they are the same for every scan."""
        if self.scheme != "ct":
            return None
        if self.compress or self.high >= UNCLIPPED:
            return self.mean - 3 * self.std, self.mean + 3 * self.std
        return self.low, self.high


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
    """One per level of the network. Only for the planned U-Net may the first be other than (1, 1, 1)."""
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
    weight_decay: float = 0.05
    deep_supervision: bool = False

    crop: bool = False
    """Whether a scan's blank border is left out."""
    antialias: bool = False
    slice_axis: int | None = None
    """For a 2D network: the axis whose slices are not resampled, and are segmented one by one."""
    position_axes: tuple[str, ...] = ()
    """The network gets a further input channel with each voxel's position along each of these."""
    nnunet: NnUNetPipeline | None = None
    """For an imported model, which takes nnU-Net's way from a scan to its mask."""

    planned_unet: bool = False
    """Whether the network is `medtrain.PlannedUNet`, which `depths` and `norm` are for."""
    depths: tuple[int, ...] = ()
    norm: str = "instance"
    batch_dice: bool = False
    logarithmic_dice: bool = False

    foreground_jitter: float = 0.0
    """How far a patch's centre may lie from its labelled voxel, as a share of the patch's edge."""

    window_voxels: int | None = None
    """The largest window of inference, for a network that does not care about its input's size. `None`: the patch."""
    always_mirrors: bool = False
    """Whether validation and prediction average over mirror images without being asked."""
    postprocessing: tuple[PartRule, ...] = ()

    profile: Profile | None = field(default=None, compare=False)
    """What the training cases were like. It changes no mask, and only tells when to warn."""
    strict_components: bool = False
    """Whether a component that would spoil the model is refused. A run from before those checks gets warnings."""
    inherited_model: dict[str, Any] | None = field(default=None, hash=False)
    """The `model` of the run that this one was started from, which takes the place of the default one."""

    pace: Pace = ()
    reasons: dict[str, str] = field(default_factory=dict, compare=False)
    """Why the planner chose as it did, by topic."""

    @property
    def in_channels(self) -> int:
        return len(self.channel_names)

    @property
    def network_channels(self) -> int:
        return self.in_channels + len(self.position_axes)

    @property
    def out_channels(self) -> int:
        return self.labels.channels(self.activation)

    @property
    def output_names(self) -> tuple[str, ...]:
        structures = self.labels.structures
        if self.activation == "sigmoid":
            return tuple(structures)
        name_of = {value: name for name, values in reversed(structures.items()) for value in values}
        return ("background", *(name_of[value] for value in self.labels.values[1:]))

    @property
    def outputs_of_structures(self) -> dict[str, list[int]]:
        """The outputs whose probabilities add up to that of each structure."""
        structures, values = self.labels.structures, self.labels.values
        if self.activation == "sigmoid":
            return {name: [output] for output, name in enumerate(structures)}
        return {name: sorted({values.index(value) for value in own}) for name, own in structures.items()}

    @property
    def schedule_steps(self) -> int:
        """The steps that the learning-rate schedule is laid out over. A budget stretches it as the clock demands."""
        return self.pace[0][1] if self.pace else self.max_steps

    def at_pace(self, pace: Pace) -> "Plan":
        return replace(self, pace=pace, max_steps=pace[-1][1]) if pace else self

    def for_files(self, orientation: str) -> "Plan":
        """The plan for scans that are stored in `orientation`, which matters only to a model from nnU-Net."""
        if self.nnunet is None:
            return self
        axes = self.nnunet.axes_for(orientation)
        moved_to = dict(zip(ras_axes(self.nnunet.axes), ras_axes(axes), strict=True))

        def turned(values: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(values[axis] for axis in sorted(moved_to, key=moved_to.__getitem__))

        is_mirrored = turned([name in self.mirror_axes for name in ANATOMICAL_AXES])
        return replace(
            self,
            nnunet=replace(self.nnunet, axes=axes),
            spacing=turned(self.spacing),
            patch_size=turned(self.patch_size),
            strides=tuple(map(turned, self.strides)),
            kernels=tuple(map(turned, self.kernels)),
            mirror_axes=tuple(compress(ANATOMICAL_AXES, is_mirrored)),
            slice_axis=None if self.slice_axis is None else moved_to[self.slice_axis],
        )

    def to_json(self) -> dict[str, Any]:
        stored = {entry.name: _nested(list, getattr(self, entry.name)) for entry in fields(self)}
        stored["labels"] = self.labels.to_json()
        stored["normalization"] = [channel.to_json() for channel in self.normalization]
        stored["postprocessing"] = [asdict(rule) | {"anatomy": True} for rule in self.postprocessing]
        stored["profile"] = self.profile.to_json() if self.profile else None
        stored["nnunet"] = asdict(self.nnunet) if self.nnunet else None
        return {"format": FORMAT, **stored}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Plan":
        names = [entry.name for entry in fields(cls) if entry.name in stored or _is_required(entry)]
        values = _implied_by_format_1(stored) | {name: _nested(tuple, stored[name]) for name in names}
        values["labels"] = LabelSet.from_json(stored["labels"])
        values["normalization"] = tuple(Normalization(**channel) for channel in stored["normalization"])
        values["postprocessing"] = _rules_for_anatomy(stored.get("postprocessing", ()))
        values["profile"] = Profile.from_json(stored["profile"]) if stored.get("profile") else None
        values["nnunet"] = NnUNetPipeline(**stored["nnunet"]) if stored.get("nnunet") else None
        return cls(**values)

    def variables(self) -> dict[str, Any]:
        """What `${plan.NAME}` stands for in a component."""
        stored = _as_literal(replace(self, profile=None).to_json())
        deep_heads = min(len(self.strides) - 2, 3)
        return stored | {
            "max_steps": self.schedule_steps,
            "in_channels": self.in_channels,
            "out_channels": self.out_channels,
            "softmax": self.activation == "softmax",
            "sigmoid": self.activation == "sigmoid",
            "downsampling": stored["strides"][1:],
            "deep_heads": deep_heads,
            "extra_heads": deep_heads if self.deep_supervision else 0,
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
            plan.require_usable()
        except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UserError(f"{path} is damaged: {cause}. Restore the file that training wrote.") from None
        return plan

    def require_usable(self) -> None:
        """A plan may have been edited by hand, and a wrong value here would give a wrong mask, not an error."""
        usable = {
            "labels": all(isinstance(value, int) for value in self.labels.values + self.labels.painted),
            "activation": self.activation in ACTIVATIONS,
            "spacing": len(self.spacing) == 3 and all(0 < size < math.inf for size in self.spacing),
            "normalization": len(self.normalization) == self.in_channels
            and all(each.scheme in SCHEMES and each.low <= each.high and each.std > 0 for each in self.normalization),
            "percentiles": all(
                not each.percentiles
                or (len(each.percentiles) == 2 and 0 <= each.percentiles[0] < each.percentiles[1] <= 100)
                for each in self.normalization
            ),
            "patch_size": len(self.patch_size) == 3
            and all(isinstance(edge, int) and edge > 0 for edge in self.patch_size),
            "mirror_axes": set(self.mirror_axes) <= set(ANATOMICAL_AXES),
            "position_axes": set(self.position_axes) <= set(ANATOMICAL_AXES),
            "slice_axis": self.slice_axis in (None, 0, 1, 2),
            "crop": isinstance(self.crop, bool),
            "nnunet": self.nnunet is None or self.nnunet.is_usable,
            "window_voxels": self.window_voxels is None or self.window_voxels > 0,
            "profile": self.profile is None or self.profile.fits(self.in_channels, len(self.labels.structures)),
            "postprocessing": all(rule.smallest_ml >= 0 and rule.most_parts > 0 for rule in self.postprocessing),
        }
        for name, is_usable in usable.items():
            if not is_usable:
                raise ValueError(f"'{name}' has a value that no plan can have")


def _rules_for_anatomy(stored: Sequence[dict[str, Any]]) -> tuple[PartRule, ...]:
    """A rule without the mark was made for any label, and the plan cannot tell whether that is a lesion."""
    marked = [rule for rule in map(dict, stored) if rule.pop("anatomy", False)]
    return tuple(PartRule(**rule) for rule in marked)


def _as_literal(value: Any) -> Any:
    """`value` with its text escaped, so that a config does not take a label's name for an interpolation."""
    if isinstance(value, dict):
        return {key: _as_literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _is_required(entry: Field) -> bool:
    return entry.default is MISSING and entry.default_factory is MISSING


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
