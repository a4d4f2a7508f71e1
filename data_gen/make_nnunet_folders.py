#!/usr/bin/env python3
"""Have the real nnU-Net train two tiny models on generated organs, and store its predictions for the tests of `import`.

Run it in the environment that benchmarks/nnunet_peer.py describes. It rewrites tests/stored/nnunet, and trains only
the models that are missing there.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from medtrain.config.schema import SyntheticConfig
from medtrain.datasets.synthetic import write_dataset

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))
from nnunet_folders import MIRRORED, SAMPLED, STORED, VARIANTS, write_scans, write_variant  # noqa: E402

OPTIONS = {"3d_fullres": ["--seconds=35"], "2d": ["--seconds=15", "--residual", "--batch-size=8"]}
SHARED_OPTIONS = ["--width=4", "--adam=0.01", "--threads=1", "--cpu-time", "--only-train"]
TRAINING_CASES = 12


def write_organs(folder):
    """In nnU-Net's layout. The last case is the scan that the tests use."""
    write_dataset(folder, SyntheticConfig(kind="organs", cases=TRAINING_CASES + 1, size=24))
    names = []
    for path in sorted((folder / "imagesTr").iterdir()):
        image = nib.load(path)
        names.append(path.name.removesuffix(".nii.gz"))
        for channel, volume in enumerate(nib.four_to_three(image)):
            nib.save(volume, path.with_name(f"{names[-1]}_{channel:04d}.nii.gz"))
    np.save(STORED / "scan.npy", np.asarray(image.dataobj))
    own = json.loads((folder / "dataset.json").read_text())
    labels = {name: int(value) for value, name in own["labels"].items()}
    description = {"channel_names": own["modality"], "labels": labels, "file_ending": ".nii.gz"}
    (folder / "dataset.json").write_text(json.dumps(description))
    (folder / "splits_final.json").write_text(json.dumps([{"train": names[:-1], "val": names[-1:]}]))


def train(configuration, dataset, out):
    options = [f"--configuration={configuration}", *SHARED_OPTIONS, *OPTIONS[configuration]]
    subprocess.run(
        [sys.executable, ROOT / "benchmarks" / "nnunet_peer.py", dataset, "--out", out, *options], check=True
    )
    trained = Path(json.loads((out / "results.jsonl").read_text().splitlines()[-1])["model"])
    (STORED / configuration / "fold_0").mkdir(parents=True)
    for name in ("plans.json", "dataset.json"):
        shutil.copy(trained / name, STORED / configuration)
    checkpoint = torch.load(trained / "fold_0" / "checkpoint_final.pth", weights_only=False)
    torch.save(checkpoint | {"optimizer_state": {}}, STORED / configuration / "fold_0" / "checkpoint_final.pth")


def record(work):
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    names, recorded = write_scans(work / "scans"), {}
    for variant in VARIANTS:
        predictor = nnUNetPredictor(use_mirroring=variant in MIRRORED, device=torch.device("cpu"), allow_tqdm=False)
        predictor.initialize_from_trained_model_folder(str(write_variant(variant, work / variant)), None)
        out = work / variant / "masks"
        out.mkdir()
        predictor.predict_from_files_sequential(str(work / "scans"), str(out), save_probabilities=True)
        for name in names:
            mask = nib.load(out / f"{name}.nii.gz")
            recorded[f"{variant} {name} mask"] = np.asarray(mask.dataobj)
            probabilities = np.load(out / f"{name}.npz")["probabilities"].T
            if "WithReorient" in predictor.plans_manager.plans["image_reader_writer"]:
                back = nib.orientations.ornt_transform(nib.io_orientation(np.eye(4)), nib.io_orientation(mask.affine))
                probabilities = nib.apply_orientation(probabilities, back)
            recorded[f"{variant} {name} probabilities"] = np.moveaxis(probabilities, -1, 0)[SAMPLED].astype(np.float16)
    np.savez_compressed(STORED / "predictions.npz", **recorded)


if __name__ == "__main__":
    STORED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        write_organs(work / "organs")
        for configuration in OPTIONS:
            if not (STORED / configuration).exists():
                train(configuration, work / "organs", work / "trained")
        record(work)
