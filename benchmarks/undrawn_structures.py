"""Measure what it costs when organs are missing from some training labels.

    python benchmarks/undrawn_structures.py DATASET OUT --steps 600 [KEY=VALUE ...]

DATASET is an nnU-Net folder with a `splits_final.json`. Each organ is erased from a random 40% of the training cases
of its first fold, and three runs are scored on the untouched validation cases:

    full        the labels as they are
    unknown     the erased labels, with data.undrawn=unknown
    background  the erased labels, taken at their word

The same command resumes the runs in OUT.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np

RUNS = ("full", "unknown", "background")


def erase_organs(dataset: Path, out: Path, share: float, seed: int) -> None:
    """A copy of the dataset in `out`, with links to its scans. `dataset.json` comes last, and marks it as complete."""
    description = json.loads((dataset / "dataset.json").read_text())
    training = json.loads((dataset / "splits_final.json").read_text())[0]["train"]
    random = np.random.default_rng(seed)
    erased: dict[str, list[int]] = {}
    for value in sorted(set(description["labels"].values()) - {0}):
        for name in random.choice(training, round(share * len(training)), replace=False):
            erased.setdefault(str(name), []).append(value)

    (out / "labelsTr").mkdir(parents=True, exist_ok=True)
    if not (out / "imagesTr").exists():
        (out / "imagesTr").symlink_to((dataset / "imagesTr").resolve())
    for path in sorted((dataset / "labelsTr").glob("[!.]*.nii.gz")):
        label = nib.load(path)
        voxels = np.array(label.dataobj)
        voxels[np.isin(voxels, erased.get(path.name.removesuffix(".nii.gz"), []))] = 0
        nib.save(nib.Nifti1Image(voxels, label.affine, label.header), out / "labelsTr" / path.name)
    (out / "dataset.json").write_text(json.dumps(description))


def train(name: str, dataset: Path, erased: Path, run: Path, settings: list[str]) -> dict[str, float | None]:
    command = [sys.executable, "-m", "medtrain", "train", f"data.root={dataset if name == 'full' else erased}"]
    command += [f"data.split={dataset / 'splits_final.json'}", f"run.dir={run}", "validation.every_steps=0"]
    command += ["data.undrawn=unknown"] if name == "unknown" else []
    subprocess.run([*command, *settings], check=True)
    return json.loads((run / "summary.json").read_text())["dice"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for all three runs")
    parser.add_argument("--steps", type=int, required=True, help="optimiser steps of each run")
    parser.add_argument("--share", type=float, default=0.4, help="of the training cases that lose each organ")
    parser.add_argument("--seed", type=int, default=0, help="decides which cases lose which organs")
    parser.add_argument("--only", choices=RUNS, help="do just this run")
    arguments = parser.parse_intermixed_args()

    erased = arguments.out / f"erased-{arguments.share}-{arguments.seed}"
    if not (erased / "dataset.json").exists():
        erase_organs(arguments.dataset, erased, arguments.share, arguments.seed)
    settings = [f"trainer.max_steps={arguments.steps}", *arguments.settings]
    runs = [arguments.only] if arguments.only else RUNS
    dice = {name: train(name, arguments.dataset, erased, arguments.out / name, settings) for name in runs}

    labels = list(dice[runs[0]])
    print("\n| Labels | " + " | ".join(labels) + " |\n" + "|---" * (len(labels) + 1) + "|")
    for name, scores in dice.items():
        cells = ["-" if scores[label] is None else f"{scores[label]:.3f}" for label in labels]
        print(f"| {name} | " + " | ".join(cells) + " |")
