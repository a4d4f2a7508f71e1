"""From a run folder to an export folder, which appears whole or not at all."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from medtrain import console
from medtrain.errors import UserError
from medtrain.export.bundle import bundle_files
from medtrain.export.onnx_model import onnx_files
from medtrain.files import atomic_write, clear_abandoned, folder_locked, partial_path, writing_out
from medtrain.inference.trained import missing_folds, open_runs
from medtrain.planning.plan import Plan
from medtrain.runs.folder import RunDir
from medtrain.text import counted, some

_FILES_OF = {"bundle": bundle_files, "onnx": onnx_files}


def export(
    run: Path, out: Path, format: str, *, fold: int | None = None, weights: str = "final", trust_code: bool = False
) -> None:
    """The options are those of `medtrain export`."""
    with writing_out(out):
        _require_vacant(out)
    runs = open_runs(run if fold is None else _fold_folder(run, fold), weights, trust_code)
    _require_one_grid(run, [each.plan for each in runs])
    if fold is None and (warning := missing_folds(run)):
        console.warn(warning)
    files = _FILES_OF[format](runs)
    with writing_out(out):
        _write_folder(out.resolve(), files)
    console.say(f"Exported {counted(len(runs), 'network')} to {out}.")


def _require_one_grid(folder: Path, plans: Sequence[Plan]) -> None:
    """An export describes one input and one output."""
    for name in ("output_names", "activation", "spacing", "crop", "slice_axis"):
        if any(getattr(plan, name) != getattr(plans[0], name) for plan in plans):
            raise UserError(
                f"The folds in {folder} differ in their plans' {name}, so they cannot be exported as one model. "
                "Export one of them with --fold."
            )


def _fold_folder(run: Path, fold: int) -> Path:
    folds = RunDir(run).folds()
    if fold not in folds:
        names = [each.path.name for each in folds.values()]
        fix = f"It has {some(names)}." if names else "--fold is for the folder of a cross-validation."
        raise UserError(f"{run} has no fold-{fold}. {fix}")
    return folds[fold].path


def _require_vacant(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder. Choose another --out, or remove it.")
    if out.resolve() == Path.cwd():
        raise UserError("The export takes the place of --out, so that cannot be the current folder. Name a new one.")


def _write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    clear_abandoned(folder.parent)
    partial = partial_path(folder)
    partial.mkdir(parents=True)
    try:
        with folder_locked(partial):
            for name, content in files.items():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(partial / name) as stream:
                    stream.write(content)
            # A rename replaces an empty folder, and fails on one that has been filled meanwhile.
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
