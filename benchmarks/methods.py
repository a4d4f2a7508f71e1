"""Sparse labels against full ones, and fine-tuning against training from scratch, on the Decathlon's Hippocampus.

    python benchmarks/methods.py Task04_Hippocampus hippocampus_split.json

Every run is scored on the same fully labelled cases, from the validation side of the split.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import nibabel as nib
import numpy as np

import medtrain
from medtrain import console

IGNORED = 9
PARTS = "data.labels={anterior: 1, posterior: 2}"


def every_fifth_slice(label: np.ndarray) -> np.ndarray:
    sparse = np.full_like(label, IGNORED)
    sparse[:, 2::5] = label[:, 2::5]
    return sparse


def make_dataset(
    source: Path, root: Path, train: list[str], val: list[str], edit: Callable, edited: list[str]
) -> list[str]:
    """Write the cases, with `edit` applied to the labels of those in `edited`, and return the settings for them."""
    for folder in ("images", "labels"):
        (root / folder).mkdir(parents=True)
    for case in train + val:
        name = f"{case}.nii.gz"
        (root / "images" / name).symlink_to((source / "imagesTr" / name).absolute())
        mask = nib.load(source / "labelsTr" / name)
        label = np.asarray(mask.dataobj).round().astype(np.uint8)
        nib.save(nib.Nifti1Image(edit(label) if case in edited else label, mask.affine), root / "labels" / name)
    split = root.with_suffix(".json")
    split.write_text(json.dumps([{"train": train, "val": val}]))
    return [f"data.root={root}", f"data.split={split}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("split", type=Path)
    parser.add_argument("--steps", type=int, default=200, help="of the runs on 40 cases")
    parser.add_argument("--tuning-steps", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    split = json.loads(arguments.split.read_text())[0]
    many, ten, val = split["train"][:40], split["train"][-10:], split["val"][:10]

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)

        def data(name: str, train: list[str], edit: Callable = np.copy, also_val: bool = False) -> list[str]:
            return make_dataset(arguments.dataset, scratch / name, train, val, edit, train + val if also_val else train)

        def train(title: str, steps: int, *settings: str) -> Path:
            run = scratch / "runs" / title.replace(" ", "-")
            fixed = [f"run.dir={run}", f"data.cache_dir={scratch / 'cache'}", f"seed={arguments.seed}"]
            fixed += [f"trainer.max_steps={steps}", "validation.every_steps=0", "launch.threads=1"]
            with console.silenced():
                summary = medtrain.train(medtrain.load_config(None, [*fixed, *settings]))
            print(f"{title:<32} {steps:>5} steps   Dice {summary['dice']['mean']:.3f}", flush=True)
            return run

        steps, few = arguments.steps, arguments.tuning_steps
        train("full labels", steps, *data("full", many), PARTS)
        train(
            "every fifth slice", steps, *data("sparse", many, every_fifth_slice), PARTS, f"data.ignore_label={IGNORED}"
        )

        # The source knows other cases and another label, so the new run's outputs start fresh.
        whole = data("whole", many, lambda label: np.minimum(label, 1), also_val=True)
        source = train("source with one label", steps, *whole, "data.labels={hippocampus: 1}")
        new = [*data("ten", ten), PARTS]
        train("ten cases fine-tuned", few, *new, f"trainer.init_from={source}")
        train("ten cases from scratch", few, *new)


if __name__ == "__main__":
    main()
