"""One case's reference and prediction, on one grid and in the same label values, whatever their formats."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from medtrain.config.schema import DataConfig
from medtrain.datasets.declarations import discovered_labels
from medtrain.datasets.findings import Findings
from medtrain.datasets.references import legend_for, paint_reference, read_reference
from medtrain.errors import UserError
from medtrain.imaging.filenames import is_dicom
from medtrain.imaging.formats.base import ReadOptions, StructureFormat
from medtrain.imaging.formats.registry import open_structures
from medtrain.imaging.grid import Grid
from medtrain.imaging.labels import LabelSet
from medtrain.imaging.masks import Legend, drawn_segments, paint
from medtrain.imaging.volumes import Volume, read_grid, read_label
from medtrain.scoring.pairing import Pair
from medtrain.text import some

_GIVE_NAMES = "Give --names the run that made the predictions."


def read_pair(
    pair: Pair, labels: LabelSet | None, is_declared: bool, config: DataConfig, findings: Findings
) -> tuple[list[Volume], LabelSet | None]:
    """The reference and then the prediction, less any that cannot be read, and `labels` with their overlaps."""
    options, volumes, own_labels = ReadOptions.of(config), list[Volume](), labels
    with findings.collecting():
        grid = _common_grid(pair, options)
        if pair.case.legend is None:
            volumes.append(read_reference(pair.case, options, grid))
        else:
            painting = paint_reference(pair.case, options, grid)
            volumes.append(painting.volume)
            own_labels = painting.labels
    with findings.collecting():
        on = volumes[0].grid if volumes else None
        structures = open_structures(pair.prediction, options)
        if structures is None or (labels is None and not is_dicom(pair.prediction)):
            if not is_declared and own_labels and len(own_labels.structures) > 1:
                _explain_numbering(pair.prediction, own_labels, findings)
            volumes.append(read_label(pair.prediction, options, on))
        elif on is not None:
            legend = legend_for(own_labels, config) if own_labels else _legend_of_numbers(structures)
            if structures.segments and not drawn_segments([structures], legend):
                raise structures.fault(
                    f"has {some(segment.name for segment in structures.segments)}, and the labels are "
                    f"{some(legend.labels.structures)}. Set data.aliases. {_GIVE_NAMES}"
                )
            painting = paint([structures], replace(legend, order=()), on)
            volumes.append(painting.volume)
            own_labels = own_labels and painting.labels
    findings.warnings += [note for volume in volumes for note in volume.notes]
    return volumes, own_labels


def _common_grid(pair: Pair, options: ReadOptions) -> Grid | None:
    """The grid to read the reference on, or None for its own."""
    case = pair.case
    # Structures may be cropped, or be contours with no grid at all.
    needs_grid = case.legend is not None or options.resample
    if needs_grid and case.images and case.images[0].exists():
        return read_grid(case.images[0], options)
    with suppress(UserError):
        predicted = read_grid(pair.prediction, options)
        # A label often lacks its scan's unit, which the prediction has kept.
        if needs_grid or predicted.has_unusual_unit:
            return predicted
    return None


def _explain_numbering(prediction: Path, labels: LabelSet, findings: Findings) -> None:
    """The references name their structures, and a label map has only numbers."""
    if labels.overlaps:
        raise UserError(f"The references overlap, so the values in {prediction} cannot be told. {_GIVE_NAMES}")
    numbers = [f"{value} is {name}" for name, value in zip(labels.structures, labels.painted, strict=True)]
    findings.warnings.append(f"In the predictions, it is assumed that {some(numbers, 20)}. To be sure: {_GIVE_NAMES}")


def _legend_of_numbers(structures: StructureFormat) -> Legend:
    """The references have only numbers, which a run with no label names has put into its results' names."""
    found = [re.fullmatch(r"label_(-?\d+)", segment.name) for segment in structures.segments]
    if not all(found):
        raise structures.fault(f"names its structures, and the labels have only numbers. {_GIVE_NAMES}")
    return Legend(discovered_labels((int(match[1]) for match in found if match), None))
