"""One case's reference and prediction, on one grid and in the same label values, whatever their formats."""

import re
from dataclasses import replace

import numpy as np

from medtrain.config.schema import DataConfig
from medtrain.datasets.declarations import discovered_labels
from medtrain.datasets.references import legend_for, read_reference
from medtrain.findings import Code, Finding, Findings, Refused
from medtrain.imaging.filenames import is_dicom
from medtrain.imaging.formats.base import ReadOptions, StructureFormat
from medtrain.imaging.formats.registry import open_structures
from medtrain.imaging.grid import Grid
from medtrain.imaging.labels import LabelSet
from medtrain.imaging.masks import Legend, Painting, drawn_segments, open_masks, paint
from medtrain.imaging.structure_names import labels_named
from medtrain.imaging.volumes import Volume, read_label
from medtrain.scoring.common_grid import common_grid, has_scan
from medtrain.scoring.label_names import Naming, number_differently
from medtrain.scoring.pairing import Pair
from medtrain.text import some

_GIVE_NAMES = "Give --names the run that made the predictions."
_NUMBERED = re.compile(r"label_(-?\d+)")


def read_pair(
    pair: Pair,
    labels: LabelSet | None,
    naming: Naming,
    of_model: LabelSet | None,
    config: DataConfig,
    findings: Findings,
) -> tuple[list[Volume], LabelSet | None]:
    """The reference and then the prediction, less any that cannot be read, and `labels` with their overlaps."""
    options, volumes, case = ReadOptions.of(config), list[Volume](), pair.case
    with findings.collecting():
        grid, options = common_grid(pair, options)
        if case.legend is None:
            volumes.append(read_reference(case, options, grid))
        else:
            painting = _paint_whole(open_masks(case.mask_files, options) or [], case.legend, grid, pair)
            volumes.append(painting.volume)
            labels = painting.labels
    with findings.collecting():
        on = volumes[0].grid if volumes else None
        structures = open_structures(pair.prediction, options)
        if structures is None or (labels is None and not is_dicom(pair.prediction)):
            prediction = read_label(pair.prediction, options, on)
            if labels and not _means_the_same(labels, naming, of_model):
                prediction, labels = _renumbered(prediction, of_model, legend_for(labels, config))
            volumes.append(prediction)
        elif on is not None:
            legend = legend_for(labels, config) if labels else _legend_of_numbers(structures)
            if structures.segments and not drawn_segments([structures], legend):
                raise structures.fault(
                    f"has {some(segment.name for segment in structures.segments)}, and the labels are "
                    f"{some(legend.labels.structures)}. Set data.aliases. {_GIVE_NAMES}"
                )
            painting = _paint_whole([structures], replace(legend, order=()), on, pair)
            volumes.append(painting.volume)
            labels = labels and painting.labels
    findings.extend((note for volume in volumes for note in volume.notes), case.name)
    return volumes, labels


def _paint_whole(files: list[StructureFormat], legend: Legend, on: Grid | None, pair: Pair) -> Painting:
    """Contours have no grid that could be taken in, and only a scan's edge may cut them."""
    painting = paint(files, legend, on)
    for file in files:
        if file.cut and not has_scan(pair):
            raise file.fault(
                f"has a part of {some(file.cut)} outside {painting.volume.grid.source}, which would not be scored. "
                "Give the labels with their scans, in a manifest or as a DICOM export."
            )
    return painting


def _means_the_same(labels: LabelSet, naming: Naming, of_model: LabelSet | None) -> bool:
    """Whether the numbers in a predicted label map are known to be those of `labels`."""
    if _has_only_numbers(labels):
        return True
    if of_model is None or _has_only_numbers(of_model):
        return naming.labels is not None or len(labels.structures) == len((of_model or labels).structures) == 1
    return labels == of_model or (naming.is_given and not number_differently(labels, of_model))


def _has_only_numbers(labels: LabelSet) -> bool:
    return all(map(_NUMBERED.fullmatch, labels.structures))


def _renumbered(prediction: Volume, of_model: LabelSet | None, legend: Legend) -> tuple[Volume, LabelSet]:
    """The prediction in the legend's values, by the names that the model gives its own."""
    wanted = list(legend.labels.structures)
    if of_model is None or _has_only_numbers(of_model):
        raise _unmatched(
            f"The references have {some(wanted)}, and nothing says which number in a prediction is which of them.",
            f"Say so, as in data.labels={{{wanted[0]}:1,...}}. Or else: {_GIVE_NAMES}",
        )
    label_of = {name: labels_named(name, wanted, legend.aliases) for name in of_model.structures}
    spare = [name for name, found in label_of.items() if not found]
    lacking = [name for name in wanted if not any(name in found for found in label_of.values())]
    if spare and lacking:
        raise _unmatched(
            f"The model has {some(spare)}, and the references have {some(lacking)}.",
            f"Match them, as in data.aliases.{lacking[0]}={spare[0]}, or choose with --names or data.labels.",
        )
    combinations = {
        value: frozenset(label for name, own in of_model.structures.items() if value in own for label in label_of[name])
        for value in of_model.values
    }
    labels = legend.labels.with_combinations(filter(None, combinations.values()))
    value_of, voxels = labels.value_of_combination(), np.zeros(prediction.voxels.shape, labels.mask_dtype)
    for value in np.unique(prediction.voxels).tolist():
        if value not in combinations:
            raise _unmatched(f"{prediction.grid.source} has the value {value}, which its model lacks.", _GIVE_NAMES)
        if combinations[value]:
            voxels[prediction.voxels == value] = value_of[combinations[value]]
    return replace(prediction, voxels=voxels), labels


def _unmatched(message: str, remedy: str) -> Refused:
    finding = Finding(Code.LABELS_UNMATCHED, message, remedy)
    return Refused(finding.text, [finding])


def _legend_of_numbers(structures: StructureFormat) -> Legend:
    """The references have only numbers, which a run with no label names has put into its results' names."""
    found = [_NUMBERED.fullmatch(segment.name) for segment in structures.segments]
    if not all(found):
        raise _unmatched(f"{structures.path} names its structures, and the labels have only numbers.", _GIVE_NAMES)
    return Legend(discovered_labels((int(match[1]) for match in found if match), None))
