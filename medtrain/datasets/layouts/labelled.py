"""The labelled cases that predictions are scored against."""

from pathlib import Path

from medtrain.config.schema import DataConfig
from medtrain.datasets.dataset import Case
from medtrain.datasets.layouts.folders import by_name, entry_named, folder_pair, with_chosen_series
from medtrain.datasets.layouts.known import known_layout
from medtrain.datasets.layouts.manifest import MANIFEST_SUFFIXES, read_manifest
from medtrain.datasets.layouts.patterns import Patterns, pattern_cases, split_pattern
from medtrain.datasets.layouts.training import read_layout
from medtrain.errors import UserError
from medtrain.findings import Findings
from medtrain.imaging.filenames import holds_dicom, is_dicom, list_volumes


def find_labelled(path: Path, config: DataConfig, findings: Findings) -> list[Case] | None:
    """The cases of a pattern, a manifest or a dataset; None if `path` is just a mask or a folder of masks."""
    if found := split_pattern(path):
        cases = _by_patterns(*found, config, findings)
        if not cases:
            raise UserError(f"No mask fits {path}. Check the pattern.")
    elif path.is_file() and path.suffix.lower() in MANIFEST_SUFFIXES:
        cases = _listed(path, config, findings)
    elif not path.is_dir():
        return None
    elif not (cases := _by_patterns(path, config.masks, config, findings)):
        if not _is_dataset(path):
            return None
        plain = DataConfig(series=config.series)
        cases = [case for case in read_layout(path, plain, findings).cases.values() if case.mask_files]
    return list(by_name(cases, findings).values())


def _by_patterns(root: Path, masks: str | None, config: DataConfig, findings: Findings) -> list[Case]:
    """A run's patterns need not fit the folder that is given, and then they leave no finding."""
    if masks is None:
        return []
    own = Findings()
    cases = pattern_cases(root, Patterns(config.images or {}, masks), own)
    labelled = [case for case in cases if case.mask_files]
    if labelled:
        findings.extend(own)
    return with_chosen_series(labelled, list(config.images or ()), config, findings)


def _listed(path: Path, config: DataConfig, findings: Findings) -> list[Case]:
    """As in `predict`, the test cases if there are any; but only those with labels count."""
    manifest, _ = read_manifest(path, findings)
    labelled = {side: [case for case in cases if case.mask_files] for side, cases in manifest.sides.items()}
    cases = labelled["test"] or list(dict.fromkeys(labelled["train"] + labelled["val"]))
    if not cases:
        findings.raise_refusals(path)
        raise UserError(f"{path} lists no labels. Add a column named label, or give the folder that holds them.")
    return with_chosen_series(cases, manifest.channel_names, config, findings)


def _is_dataset(folder: Path) -> bool:
    if not all(map(is_dicom, list_volumes(folder))):
        return False
    if holds_dicom(folder) and not folder_pair(folder):
        from medtrain.datasets.layouts.dicom_export import DicomExport

        export = DicomExport(folder, Findings())
        if export.structures:
            return bool(export.scans)
    return bool(folder_pair(folder) or entry_named(folder, "dataset.json") or known_layout(folder))
