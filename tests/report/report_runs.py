"""Small trained runs on a marked dataset whose names try to be markup."""

import json

import nibabel as nib
import numpy as np

import medtrain
from medtrain import cli

CASES = [f"<img src=case{number} onerror=document.title=1>&amp;'\"{{{{7}}}}" for number in range(6)]
LABELS = [r"<script>document.title=1</script>$\nosuchcommand$", "$x_1$ 肝\x01<img src=label>"]
SHAPE, SPACING = (32, 20, 12), (1.0, 2.0, 3.0)


def marked_volumes(seed):
    """In RAS order: a bright cube of 6 mm with label 1 at the patient's right, posterior and superior."""
    label = np.zeros(SHAPE, np.uint8)
    label[24:30, 2:5, 9:11] = 1
    label[4 : 8 + seed, 12:14, 2] = 2
    return (np.random.default_rng(seed).normal(0, 5, SHAPE) + 100 * (label > 0)).astype(np.float32), label


def make_dataset(root):
    """The files are stored with their axes in another order and direction than RAS."""
    turn = nib.orientations.ornt_transform(*map(nib.orientations.axcodes2ornt, ("RAS", "PIL")))
    for seed, case in enumerate(CASES):
        for folder, voxels in zip(("imagesTr", "labelsTr"), marked_volumes(seed), strict=True):
            (root / folder).mkdir(parents=True, exist_ok=True)
            volume = nib.Nifti1Image(voxels, np.diag([*SPACING, 1])).as_reoriented(turn)
            nib.save(volume, root / folder / f"{case}.nii.gz")
    (root / "dataset.json").write_text(json.dumps({"labels": {"background": 0, LABELS[0]: 1, LABELS[1]: 2}}))
    return root


def train(folder, dataset, *overrides):
    settings = [f"run.dir={folder}", f"data.root={dataset}", "data.folds=2", "data.patch_size=[32,20,12]"]
    medtrain.train(medtrain.load_config("smoke", [*settings, "launch.threads=1", "transforms=none", *overrides]))
    return folder


def report(out, *arguments):
    assert cli.run(["report", *map(str, arguments), "--out", str(out)]) == 0
    return out.read_text(encoding="utf-8")
