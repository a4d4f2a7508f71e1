"""Where `evaluate` learns what the label values mean."""

import os
from pathlib import Path

from medtrain.datasets.declarations import Declaration, parse_labels
from medtrain.datasets.layouts.manifest import MANIFEST_SUFFIXES
from medtrain.datasets.locate import missing_path
from medtrain.datasets.records import by_field, pick
from medtrain.errors import UserError
from medtrain.files import read_json
from medtrain.imaging.filenames import list_folder, list_volumes, name_key
from medtrain.imaging.labels import LabelSet
from medtrain.planning.plan import Plan


def find_labels(names: Path | None, labels: Path) -> tuple[LabelSet, Path] | tuple[None, None]:
    """The labels that `names` declares, else those of a `dataset.json` beside the labels folder, and their file."""
    if names is None:
        folder = Path(os.path.abspath(labels if labels.is_dir() else labels.parent))  # noqa: PTH100 (keeps links)
        source = _first_entry(folder.parent, "dataset.json") if os.access(folder.parent, os.R_OK) else None
        # LABELS may be the whole dataset.
        if labels.suffix.lower() in MANIFEST_SUFFIXES and labels.is_file():
            source = labels if labels.suffix.lower() == ".json" else None
        elif labels.is_dir() and not list_volumes(labels):
            source = _first_entry(labels, "dataset.json") or source
    elif os.path.lexists(names):
        source = _first_entry(names, "plan.json", "dataset.json") if names.is_dir() else names
    else:
        raise missing_path(names, "--names")
    if source is not None and (declared := _read_labels(source)) is not None:
        return declared, source
    if names is not None:
        raise UserError(f"--names {names} declares no labels. Give a dataset.json, a plan.json or a run folder.")
    return None, None


def run_config(names: Path | None) -> Path | None:
    """The `config.yaml` of the run that `names` belongs to, which says how that run's data was laid out."""
    if names is None:
        return None
    folder = names if names.is_dir() else names.parent
    is_run = (names.is_dir() or names.name == "plan.json") and (folder / "plan.json").is_file()
    return folder / "config.yaml" if is_run and (folder / "config.yaml").is_file() else None


def _first_entry(folder: Path, *names: str) -> Path | None:
    entries = {name_key(entry.name): entry for entry in list_folder(folder)}
    return next((entries[name] for name in names if name in entries), None)


def _read_labels(path: Path) -> LabelSet | None:
    content = read_json(path)
    fields = by_field(content) if isinstance(content, dict) else {}
    labels = pick(fields, "labels")
    if "format" in fields and isinstance(labels, dict) and "structures" in labels:
        return Plan.load(path).labels
    return parse_labels(Declaration(str(path), labels, pick(fields, "regions_class_order"))) if labels else None
