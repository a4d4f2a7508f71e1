"""Finding the parts of an nnU-Net results folder, and reading its checkpoints without running anything in them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from medtrain.errors import UserError
from medtrain.files import read_json
from medtrain.imaging.volumes import ReadOptions, read_grid
from medtrain.runs.weights import read_tensors, unwrapped_name
from medtrain.text import some

_FOLD = re.compile(r"fold_(\d+|all)")
_KEEP_LARGEST = "remove_all_but_largest_component_from_segmentation"
_MOST_FOLDS = 1000
_MASK_ENDINGS = (".nii", ".nii.gz", ".nrrd", ".mha")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    weights: dict[str, torch.Tensor]
    trainer: str
    configuration: str
    mirror_axes: tuple[int, ...]
    """Among the network's two or three."""


@dataclass(frozen=True)
class ResultsFolder:
    """The folder of one configuration, named TRAINER__PLANS__CONFIGURATION."""

    path: Path
    checkpoints: dict[str, Path]
    """Of the folds to import, by number or as `all`."""
    wanted_folds: list[int]
    """Those that the user has named, or else those that the folder shows the cross-validation to have had."""

    @property
    def plans(self) -> Path:
        return self.path / "plans.json"

    @property
    def dataset(self) -> Path:
        return self.path / "dataset.json"

    def orientations(self) -> Counter[str]:
        """nnU-Net does not record how its training files lay, but its validation masks are copies of their grids."""
        found: Counter[str] = Counter()
        for mask in self.path.glob("fold_*/validation/[!.]*"):
            if mask.name.endswith(_MASK_ENDINGS):
                with suppress(UserError):
                    found[read_grid(mask, ReadOptions()).orientation] += 1
        return found

    def postprocessing(self) -> Path | None:
        """The record of what `nnUNetv2_find_best_configuration` chose: for these folds, or else for the most."""
        own = f"crossval_results_folds_{'_'.join(self.checkpoints)}"
        found = [path.parent for path in sorted(self.path.glob("crossval_results_folds_*/postprocessing.*"))]
        best = max(found, key=lambda folder: (folder.name == own, len(folder.name)), default=None)
        return best and best / "postprocessing.json"


def kept_value_sets(record: Path) -> tuple[tuple[int, ...], ...]:
    """The sets of label values that keep only their largest part. The pickle beside the record is never opened."""
    try:
        chosen = read_json(record)
        steps = list(zip(chosen["postprocessing_fns"], chosen["postprocessing_kwargs"], strict=True))
        if unknown := [name for name, given in steps if name != _KEEP_LARGEST or given.get("background_label")]:
            raise ValueError(f"it has the custom step {unknown[0]}")
        return tuple(tuple(sorted(set(_values_in(given["labels_or_regions"])))) for _, given in steps)
    except (UserError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"The post-processing in {record.parent} cannot be imported ({error}). Restore the postprocessing.json "
            "that nnU-Net wrote, or move that folder away to import the model without it."
        ) from None


def _values_in(labels: Any) -> list[int]:
    """A label value, a region's values, or a list of either."""
    return [value for each in labels for value in _values_in(each)] if isinstance(labels, list) else [int(labels)]


def open_results(folder: Path, folds: Sequence[str], checkpoint_name: str) -> ResultsFolder:
    """`folder` may also be one fold's, or a dataset's that holds a single configuration."""
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}. Give the one that holds nnU-Net's plans.json and fold_0.")
    folder = folder.absolute()
    if (one_fold := _FOLD.fullmatch(folder.name)) and not (folder / "plans.json").is_file():
        folder, folds = folder.parent, folds or [one_fold[1]]
    folder = _configuration_folder(folder)
    present = {found[1]: entry for entry in sorted(folder.glob("fold_*/")) if (found := _FOLD.fullmatch(entry.name))}
    if not present:
        raise UserError(f"{folder} has no fold_0 or fold_all. Copy the folds beside its plans.json.")
    wanted = [int(name) for name in folds if name.isdecimal()] or _folds_of_study(folder, present)
    # As in nnU-Net, the model of all cases is no member of the folds' ensemble.
    folds = folds or [name for name in present if name != "all"] or ["all"]
    if absent := [name for name in folds if name not in present]:
        raise UserError(f"{folder} has no fold_{absent[0]}. Give --folds some of {some(present)}.")
    if "all" in folds and len(set(folds)) > 1:
        raise UserError("fold_all is a model by itself. Give --folds either numbers or 'all'.")
    return ResultsFolder(folder, {name: _checkpoint_in(present[name], checkpoint_name) for name in folds}, wanted)


def _folds_of_study(folder: Path, present: Iterable[str]) -> list[int]:
    scored = [word for each in folder.glob("crossval_results_folds_*/") for word in each.name.split("_")]
    numbers = [int(name) for name in (*present, *scored) if name.isdecimal()]
    return list(range(min(max(numbers, default=-1) + 1, _MOST_FOLDS)))


def _configuration_folder(folder: Path) -> Path:
    if (folder / "plans.json").is_file():
        return folder
    inside = sorted(plans.parent for depth in ("*", "*/*") for plans in folder.glob(f"{depth}/plans.json"))
    inside = [each for each in inside if any(each.glob("fold_*/"))]
    if len(inside) == 1:
        return inside[0]
    if inside:
        raise UserError(f"{folder} holds several models. Give one of: {some(inside)}.")
    if any(any(folder.glob(f"{depth}plans.pkl")) for depth in ("", "*/", "*/*/")):
        raise UserError(f"{folder} is from nnU-Net v1, which keeps its plans in pickles. Only v2 can be imported.")
    raise UserError(f"{folder} has no plans.json. Give the folder named like nnUNetTrainer__nnUNetPlans__3d_fullres.")


def _checkpoint_in(fold: Path, name: str) -> Path:
    if (fold / name).is_file():
        return fold / name
    others = sorted(path.name for path in fold.glob("[!.]*.pth"))
    fix = f"Give --checkpoint one of {some(others)}, or leave" if others else "Leave"
    raise UserError(f"{fold} has no {name}, so its training may not have finished. {fix} it out with --folds.")


def read_checkpoint(path: Path) -> Checkpoint:
    with torch.serialization.safe_globals(_numpy_numbers()):
        stored = read_tensors(path)
    try:
        return Checkpoint(
            path,
            {unwrapped_name(name): tensor.detach() for name, tensor in stored["network_weights"].items()},
            str(stored["trainer_name"]),
            str(stored["init_args"]["configuration"]),
            tuple(map(int, stored.get("inference_allowed_mirroring_axes") or ())),
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is no checkpoint of nnU-Net v2: {cause}. Give the file that it wrote.") from None


def _numpy_numbers() -> list[Any]:
    """What nnU-Net's log of losses and scores is pickled with. No type that could hold an object is among them."""
    makers = [np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]]
    # NumPy 2 renamed the module.
    named = [(maker, f"numpy.{core}.multiarray.{maker.__name__}") for maker in makers for core in ("core", "_core")]  # type: ignore[union-attr]
    kinds = "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]
    return [*named, np.ndarray, np.dtype, *{type(np.dtype(kind)) for kind in kinds}]
