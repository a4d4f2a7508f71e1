"""The rules that fill in whatever the user left unset. They see the training cases only, and never the ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from medtrain import console
from medtrain.config.schema import Config
from medtrain.datasets.dataset import CaseStats, Dataset, Split
from medtrain.errors import UserError
from medtrain.imaging.labels import LabelSet
from medtrain.imaging.resampling import resampled_shape
from medtrain.planning.mirroring import checked_mirror_axes, mirror_chances, safe_mirror_axes, words
from medtrain.planning.plan import Normalization, Plan
from medtrain.planning.topology import fit_patch, kernels_for, strides_for
from medtrain.text import by

T = TypeVar("T")

THICK_SLICE_RATIO = 3
CT_WORDS = {"ct", "cta", "ctv", "ncct", "cect", "ldct"}
OTHER_MODALITY_WORDS = {"mr", "mri", "t", "flair", "adc", "dwi", "swi", "phase", "pet", "suv"}
"""`t` is the word in T1 and T2."""
AIR_HOUNSFIELD, DENSE_TISSUE_HOUNSFIELD, LOWEST_PADDING_HOUNSFIELD = -900, 100, -8192
RARE_FOREGROUND = 1e-3
SMALLEST_BATCH = 2
WIDE_NETWORK = 32
RATE_TIMES_WIDTH = 0.064
FEWEST_STEPS_BETWEEN_VALIDATIONS = 100


@dataclass(frozen=True)
class Hardware:
    device: str
    """`cpu` or `cuda`."""
    memory_bytes: int
    """One device's total memory. Free memory would make the plan depend on the moment."""


@dataclass(frozen=True)
class Recipe:
    """The scale of a run on one kind of device."""

    features: tuple[int, ...]
    """Per level; a small patch uses only the first few."""
    patch_voxels: int
    patch_covers_volume: bool
    largest_batch: int
    steps: int
    steps_per_epoch: int | None
    """`None` is one patch per training case."""
    validations: int
    fully_augmented_from_steps: float


CPU_RECIPE = Recipe(
    features=(8, 16, 32, 64, 128),
    patch_voxels=64**3,
    patch_covers_volume=False,
    largest_batch=2,
    steps=1000,
    steps_per_epoch=None,
    validations=4,
    fully_augmented_from_steps=math.inf,
)
GPU_RECIPE = Recipe(
    features=(32, 64, 128, 256, 320, 320),
    patch_voxels=128**3,
    patch_covers_volume=True,
    largest_batch=8,
    steps=50_000,
    steps_per_epoch=250,
    validations=20,
    fully_augmented_from_steps=10_000,
)


def make_plan(dataset: Dataset, split: Split, config: Config, hardware: Hardware, recipe: Recipe | None = None) -> Plan:
    data, trainer, labels = config.data, config.trainer, dataset.labels
    cases = [dataset.stats[name] for name in sorted(split.train)]
    if not cases:
        raise UserError("The split leaves no case to train on. Add cases, or choose another data.fold.")
    recipe = recipe or (CPU_RECIPE if hardware.device == "cpu" else GPU_RECIPE)
    activation = _activation(data.activation, labels)
    spacing = tuple(map(float, data.spacing or _target_spacing(cases)))
    shapes = np.array([resampled_shape(case.shape, case.spacing, spacing) for case in cases], dtype=float)
    dataset_voxels = shapes.prod(axis=1).sum()

    room = _voxels_that_fit(hardware, recipe, labels.channels(activation), trainer.precision)
    # A larger batch than the recipe's largest is taken to be meant for several devices.
    patches_at_once = min(trainer.batch_size or SMALLEST_BATCH, recipe.largest_batch)
    patch = tuple(
        data.patch_size
        or fit_patch(
            np.ceil(np.median(shapes, axis=0)).astype(int).tolist(),
            spacing,
            voxels=min(recipe.patch_voxels, room // patches_at_once),
            levels=len(recipe.features),
            cover=recipe.patch_covers_volume,
        )
    )
    strides = strides_for(patch, spacing, len(recipe.features))
    batch = trainer.batch_size or _batch_size(recipe, math.prod(patch), room, dataset_voxels)
    steps = trainer.max_steps or recipe.steps
    passes = steps * batch * np.minimum(shapes, patch).prod(axis=1).mean() / dataset_voxels

    return Plan(
        labels=labels,
        channel_names=dataset.channel_names,
        activation=activation,
        spacing=spacing,
        normalization=tuple(
            _normalization(data.normalization, name, channel, cases)
            for channel, name in enumerate(dataset.channel_names)
        ),
        patch_size=patch,
        batch_size=batch,
        features=recipe.features[: len(strides)],
        strides=strides,
        kernels=kernels_for(strides, spacing),
        foreground_share=_given(data.foreground_share, _foreground_share(labels, cases)),
        mirror_axes=(
            safe_mirror_axes(labels, cases)
            if data.mirror_axes is None
            else checked_mirror_axes(data.mirror_axes, labels)
        ),
        augmentation=_augmentation(recipe, steps, passes),
        max_steps=steps,
        steps_per_epoch=trainer.steps_per_epoch or recipe.steps_per_epoch or math.ceil(len(cases) / batch),
        validate_every=_given(
            config.validation.every_steps,
            max(math.ceil(steps / recipe.validations), FEWEST_STEPS_BETWEEN_VALIDATIONS),
        ),
        optimizer="torch.optim.AdamW" if recipe.features[0] >= WIDE_NETWORK else "medtrain.Muon",
        # Adam's best rate falls in step with the width of a network.
        learning_rate=round(RATE_TIMES_WIDTH / recipe.features[0], 5),
        deep_supervision=recipe.features[0] >= WIDE_NETWORK,
    )


def _given(setting: T | None, planned: T) -> T:
    return planned if setting is None else setting


def _rounded(value: float) -> float:
    """Without the noise of a float32 header, so that 0.8 reads as 0.8."""
    return float(f"{value:.6g}")


def _activation(wanted: str | None, labels: LabelSet) -> str:
    if wanted == "softmax" and labels.has_regions:
        raise UserError(
            "data.activation=softmax gives each voxel one class, but the labels are regions of several values. "
            "Set data.activation=sigmoid, or give each label one value in data.labels."
        )
    return wanted or ("sigmoid" if labels.has_regions else "softmax")


def _target_spacing(cases: Sequence[CaseStats]) -> list[float]:
    """The median, but nearly the finest along a thick-slice axis, where dropping slices loses most."""
    spacings = np.array([case.spacing for case in cases])
    target = np.median(spacings, axis=0)
    thickest, in_plane = target.argmax(), np.sort(target)[1]
    if target[thickest] > THICK_SLICE_RATIO * in_plane:
        target[thickest] = max(np.percentile(spacings[:, thickest], 10), in_plane)
    return [_rounded(size) for size in target]


def _normalization(scheme: str | None, name: str, channel: int, cases: Sequence[CaseStats]) -> Normalization:
    lowest, highest = np.median([case.intensity_range[channel] for case in cases], axis=0)
    scheme = scheme or ("ct" if _is_ct(name, lowest, highest) else "zscore")
    if scheme != "ct":
        return Normalization(scheme)
    sample = np.concatenate([[], *(case.foreground_sample[channel] for case in cases if case.foreground_sample)])
    low, high = np.percentile(sample, [0.5, 99.5]) if sample.size else (0, 0)
    if low == high:  # clipping to one value would erase the image
        low, high, sample = lowest, highest, np.array([lowest, highest])
    sample = sample.clip(low, high)
    return Normalization("ct", *map(_rounded, (low, high, sample.mean(), sample.std() or 1)))


def _is_ct(name: str, lowest: float, highest: float) -> bool:
    named = set(words(name))
    if bool(named & CT_WORDS) != bool(named & OTHER_MODALITY_WORDS):
        return bool(named & CT_WORDS)
    return bool(LOWEST_PADDING_HOUNSFIELD <= lowest <= AIR_HOUNSFIELD and highest >= DENSE_TISSUE_HOUNSFIELD)


def _voxels_that_fit(hardware: Hardware, recipe: Recipe, out_channels: int, precision: str) -> int:
    """An estimate of the patch voxels that one training step can hold on the device."""
    bytes_per_number = 4 if hardware.device == "cpu" or precision == "fp32" else 2
    # About 40 maps as wide as the first level live until the backward pass, and the loss keeps 8 in float32.
    bytes_per_voxel = 40 * recipe.features[0] * bytes_per_number + 8 * out_channels * 4
    return int(max(0.85 * hardware.memory_bytes - 2**30, hardware.memory_bytes / 4) / bytes_per_voxel)


def _batch_size(recipe: Recipe, patch_voxels: int, room: int, dataset_voxels: float) -> int:
    """The largest power of two that fits and shows no more than a twentieth of the data in one step."""
    batch = recipe.largest_batch
    while batch > SMALLEST_BATCH and batch * patch_voxels > min(room, dataset_voxels / 20):
        batch //= 2
    return batch


def _foreground_share(labels: LabelSet, cases: Sequence[CaseStats]) -> float:
    values = labels.values[1:]
    labelled = sum(case.label_voxels.get(value, 0) for case in cases for value in values)
    return 0.5 if labelled < RARE_FOREGROUND * sum(math.prod(case.shape) for case in cases) else 0.33


def _augmentation(recipe: Recipe, steps: int, passes: float) -> float:
    """Augmentation slows learning and pays only once the network could learn the cases by heart.

    So it rises from nothing at 10 passes over the data to its full range at 300, and stays low in short runs.
    """
    by_passes = math.log(passes / 10) / math.log(300 / 10) * min(steps / 1000, 1)
    return round(min(max(steps / recipe.fully_augmented_from_steps, by_passes), 1.0), 2)


def describe_plan(plan: Plan, overruled: Sequence[str] = ()) -> None:
    """Print the plan, without the topics that the config decides by itself."""

    channels = ", ".join(
        f"{name} ({each.scheme})" for name, each in zip(plan.channel_names, plan.normalization, strict=True)
    )
    validation = f"every {plan.validate_every} steps" if 0 < plan.validate_every < plan.max_steps else "at the end"
    mirrored = ", ".join(mirror_chances(plan.augmentation, plan.mirror_axes))
    console.say("Plan", style="bold")
    for topic, text in {
        "input": f"{channels} at {by(plan.spacing)} mm",
        "patches": f"{plan.batch_size} of {by(plan.patch_size)} a step, {plan.foreground_share:.0%} on a label",
        "network": f"features {'-'.join(map(str, plan.features))}, {plan.out_channels} {plan.activation} outputs",
        "augmentation": f"strength {plan.augmentation:g}, mirroring {mirrored or 'no axis'}",
        "schedule": f"{plan.max_steps} steps, validation {validation}",
    }.items():
        if topic not in overruled:
            console.say(f"  {topic:<13} {text}")
