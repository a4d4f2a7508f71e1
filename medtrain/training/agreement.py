"""Telling whether two ranks, or a run and the command that resumes it, mean the same thing."""

import platform
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import medtrain
from medtrain.config.schema import Config
from medtrain.config.settings import SETTINGS
from medtrain.datasets.dataset import Dataset, Split
from medtrain.distributed.world import World
from medtrain.errors import UserError

_LISTED = 12
_LIBRARIES = ("torch", "monai", "pytorch-ignite", "numpy", "scipy", "nibabel")
# Hosts may differ in where they keep things, and in how many cores they have.
_PER_HOST = (
    "data.root",
    "data.split",
    "data.subjects",
    "data.cache_dir",
    "data.workers",
    "launch.threads",
    "launch.nproc",
)


def versions() -> dict[str, str]:
    found = {name: version(name) for name in _LIBRARIES}
    return {"medtrain": medtrain.__version__, "python": platform.python_version(), **found}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def shared_settings(config: Config) -> dict[str, Any]:
    """What all ranks of one job must agree on."""
    return {key: value for key, value in flatten(asdict(config)).items() if key not in _PER_HOST}


def deciding_settings(config: Config) -> dict[str, Any]:
    """What a run must keep when it resumes."""
    free = [f"{key}." for key, entry in SETTINGS.items() if entry.metadata["free"]]
    if config.data.root:
        free.append("data.synthetic.")
    if config.validation.patience is None and "Plateau" not in config.scheduler["_target_"]:
        free.append("validation.every_steps.")
    return {key: value for key, value in flatten(asdict(config)).items() if not f"{key}.".startswith(tuple(free))}


def data_fingerprint(dataset: Dataset, split: Split) -> dict[str, Any]:
    """By content, so that a dataset may move but not change."""
    sides = {"training": split.train, "validation": split.val}
    cases = {f"{side} case {name}": dataset.stats[name].digest[:16] for side, names in sides.items() for name in names}
    return {"labels": repr(dataset.labels.to_json()), **cases}


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any], our_name: str, their_name: str) -> list[str]:
    def shown(side: Mapping[str, Any], key: str) -> str:
        return "unset" if side.get(key) is None else repr(side[key])

    changed = [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]
    lines = [f"  {key}: {shown(ours, key)} {our_name}, {shown(theirs, key)} {their_name}" for key in changed]
    return lines[:_LISTED] + ([f"  and {len(lines) - _LISTED} more"] if len(lines) > _LISTED else [])


def require_same(what: str, mine: Mapping[str, Any], world: World) -> None:
    first, *others = world.gather(mine)
    for rank, theirs in enumerate(others, start=1):
        if lines := differences(first, theirs, "on rank 0", f"on rank {rank}"):
            raise UserError(
                "\n".join([f"The ranks differ in their {what}:", *lines, f"Give all ranks the same {what}."])
            )
