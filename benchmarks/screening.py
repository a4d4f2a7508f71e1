"""How often `check` and `predict` name a planted fault, and how often they warn of a clean case.

    python benchmarks/screening.py RUN [RUN ...] --masks FOLDER

Each run's dataset must be where its config.yaml says. Its validation cases are predicted once, into --masks. In place
of a run you may give a dataset with a splits_final.json; its labels then stand in for the predicted masks.
"""

import argparse
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

import medtrain
from medtrain.datasets.dataset import Case
from medtrain.datasets.statistics import FaultyCase, check_case
from medtrain.imaging.volumes import ReadOptions, read_image, read_label
from medtrain.inference.screening import Screen
from medtrain.planning.planner import hardware_of, make_plan
from medtrain.screening.measures import structures_of_mask
from medtrain.screening.outliers import with_odd_cases_named
from medtrain.training.experiment import open_dataset

READING = ReadOptions()
SCANS_PER_FAULT, CASES_PER_FAULT = 3, 2


def spaced(factor):
    return lambda scan, label, spacing: (scan, label, spacing * factor)


def shown_as(edit):
    return lambda scan, label, spacing: (edit(scan, label).astype(np.float32), label, spacing)


def drawn_as(edit):
    return lambda scan, label, spacing: (scan, edit(scan, label), spacing)


def a_third(scan, label, spacing):
    edge = label.shape[1]
    return scan[:, :, edge // 3 : 2 * edge // 3], label[:, edge // 3 : 2 * edge // 3], spacing


def swapped(scan, label):
    """The first value, and the one that lies most nearly opposite it in the list."""
    values = np.unique(label)[1:]
    one, other = values[0], values[len(values) // 2]
    return np.where(label == one, other, np.where(label == other, one, label))


BOTH = {
    "Spacing in metres": spaced(0.001),
    "Spacing ×10": spaced(10),
    "Spacing ×2": spaced(2),
    "Spacing ×0.5": spaced(0.5),
    "A third of the field of view": a_third,
    "All zeros": shown_as(lambda scan, label: np.zeros_like(scan)),
    "Noise": shown_as(lambda scan, label: np.random.default_rng(0).normal(scan.mean(), scan.std(), scan.shape)),
    "The mask as the scan": shown_as(lambda scan, label: label[None]),
    "Contrast inverted": shown_as(lambda scan, label: scan.max() + scan.min() - scan),
}
IN_CT = {
    "CT shifted by 1024": shown_as(lambda scan, label: scan + 1024),
    "CT windowed to 0..1": shown_as(lambda scan, label: (scan.clip(-160, 240) + 160) / 400),
}
IN_LABELS = {
    "The scan as the mask": drawn_as(lambda scan, label: np.rint(scan[0] / scan.max() * 255)),
    "One structure drawn as 255": drawn_as(lambda scan, label: np.where(label == label.max(), 255, label)),
    "One structure left out": drawn_as(lambda scan, label: np.where(label == label.max(), 0, label)),
    "Two structures swapped": drawn_as(swapped),
}


def read(case):
    scan = read_image(case.images, READING)
    return scan.voxels, read_label(case.label, READING, on=scan.grid).voxels, np.array(scan.grid.spacing)


class Trial:
    def __init__(self, folder, masks):
        is_run = (folder / "plan.json").exists()
        data = [f"data.root={folder}", f"data.split={folder / 'splits_final.json'}"]
        config = medtrain.load_config(folder / "config.yaml") if is_run else medtrain.load_config(overrides=data)
        self.dataset = open_dataset(config.data, threads=1)
        self.name = self.dataset.root.name
        split = self.dataset.splits[config.data.fold]
        self.cases = [self.dataset.cases[name] for name in split.val]
        # Planned anew, so that a run from before profiles can be measured too.
        plan = make_plan(self.dataset, split, config, hardware_of(torch.device("cpu")))
        self.labels, self.screen = plan.labels, Screen([plan])
        self.faults = BOTH | (IN_CT if plan.normalization[0].scheme == "ct" else {})
        self.masks = {case.name: case.label for case in self.cases}
        if is_run:
            scans = [path for case in self.cases for path in case.images]
            self.masks = medtrain.predict(folder, scans, masks / self.name, skip_existing=True, device="cpu")

    def false_alarms_in_predict(self):
        alarms = 0
        for case in self.cases:
            scan = read_image(case.images, READING)
            mask = read_label(self.masks[case.name], READING, on=scan.grid).voxels
            warnings = [*scan.notes, *self.screen.scan_warnings(scan.voxels, scan.grid.spacing)]
            warnings += self.screen.mask_warnings(structures_of_mask(mask, scan.grid.spacing, self.labels))
            if warnings:
                alarms += 1
                print(f"  predict, {case.name}: {' '.join(warnings)}")
        return alarms, len(self.cases)

    def false_alarms_in_check(self):
        warnings = with_odd_cases_named(replace(self.dataset, warnings=())).warnings
        for warning in warnings:
            print(f"  check: {warning}")
        return sum(names(name, warnings) for name in self.dataset.cases), len(self.dataset.cases)

    def predict_warns(self, scan, _label, spacing):
        """Of the scan alone. The mask of a faulty scan may draw a warning too, which is not counted."""
        return bool(self.screen.scan_warnings(np.ascontiguousarray(scan), spacing.tolist()))

    def check_names(self, name, scan, label, spacing):
        with tempfile.TemporaryDirectory() as folder:
            case = Case(name, (Path(folder, "scan.nii"),), Path(folder, "label.nii"))
            affine = np.diag([*spacing, 1])
            nib.save(nib.Nifti1Image(np.moveaxis(scan, 0, -1), affine), case.images[0])
            nib.save(nib.Nifti1Image(label.astype(np.int16), affine), case.label)
            result = check_case(case, READING, self.labels.ignore)
        if isinstance(result, FaultyCase):
            return True
        # As in a dataset that declares no labels, where an unknown value is no fault.
        new = tuple(sorted(result.stats.label_voxels.keys() - set(self.labels.values)))
        structures = self.labels.structures | {f"label {value}": (value,) for value in new}
        labels = replace(self.labels, structures=structures, painted=self.labels.painted + new)
        planted = replace(self.dataset, stats=self.dataset.stats | {name: result.stats}, labels=labels, warnings=())
        return names(name, [*result.notes, *with_odd_cases_named(planted).warnings])


def names(case, warnings):
    return any(case in (word.strip(".,:") for word in warning.split()) for warning in warnings)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    parser.add_argument("--masks", type=Path, required=True, metavar="FOLDER")
    options = parser.parse_args()
    trials = [Trial(folder, options.masks) for folder in options.runs]
    caught, planted = defaultdict(Counter), defaultdict(Counter)
    clean_rows = []

    def count(fault, command, is_caught):
        caught[fault][command] += is_caught
        planted[fault][command] += 1

    for trial in trials:
        print(trial.name, flush=True)
        cells = [
            "{} of {}".format(*alarms) for alarms in (trial.false_alarms_in_check(), trial.false_alarms_in_predict())
        ]
        clean_rows.append([trial.name, *cells])
        for number, case in enumerate(trial.cases[:: len(trial.cases) // SCANS_PER_FAULT or 1][:SCANS_PER_FAULT]):
            volumes = read(case)
            for fault, plant in trial.faults.items():
                count(fault, "predict", trial.predict_warns(*plant(*volumes)))
            for fault, plant in (trial.faults | IN_LABELS).items() if number < CASES_PER_FAULT else ():
                count(fault, "check", trial.check_names(case.name, *plant(*volumes)))
        for other in trials:
            if other is not trial:
                count("A scan of another dataset", "predict", trial.predict_warns(*read(other.cases[0])))

    print("\n| Clean cases with a warning | `check` | `predict` |\n|---|---|---|")
    for row in clean_rows:
        print(f"| {' | '.join(row)} |")
    print("\n| Planted fault, and how often it was named | `check` | `predict` |\n|---|---|---|")
    for fault, tries in planted.items():
        cells = [f"{caught[fault][each]} of {tries[each]}" if tries[each] else "" for each in ("check", "predict")]
        print(f"| {fault} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
