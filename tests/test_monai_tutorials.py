"""The configs in `tutorials/monai` learn, with their own components, at a size for the suite."""

import nibabel as nib
import numpy as np
import pytest
from jobs import TESTS, history, summary

import medtrain

SMALL = ["data.patch_size=[16,16,16]", "trainer.batch_size=2", "trainer.max_steps=60", "optimizer.lr=0.02"]
SMALL_UNET = ["model.channels=[4,8,16]", "model.strides=[2,2]"]


def make_balls(root, radii, tissues, mm):
    """Balls within balls. `tissues` has each channel's intensity for each label value."""
    random = np.random.default_rng(0)
    for folder in ("images", "labels"):
        (root / folder).mkdir(parents=True)
    for case in range(6):
        distance = np.linalg.norm(np.indices((18, 18, 18)).T - random.uniform(7, 11, 3), axis=-1)
        label = sum(distance < radius for radius in radii).astype(np.uint8)
        image = np.array(tissues).T[label] + random.normal(0, 10, (*label.shape, len(tissues)))
        for folder, voxels in (("images", image.squeeze().astype(np.float32)), ("labels", label)):
            nib.save(nib.Nifti1Image(voxels, np.diag([*mm, 1])), root / folder / f"case{case}.nii.gz")
    return [f"data.root={root}"]


@pytest.mark.parametrize("name", ["spleen", "brats", "engines"])
def test_it_learns(tmp_path, name):
    if name == "spleen":
        settings = [*make_balls(tmp_path / "data", [6], [[-20, 110]], (1.5, 1.5, 2)), *SMALL_UNET]
    elif name == "brats":
        tissues = [[300, 500, 500, 500], [300, 300, 150, 150], [300, 300, 300, 600], [300, 400, 500, 400]]
        settings = [*make_balls(tmp_path / "data", [7, 5, 3.5], tissues, (1, 1, 1)), "model.init_filters=8"]
        settings += ["model.blocks_down=[1,1]", "model.blocks_up=[1]"]
    else:
        settings = ["data.synthetic.cases=6", "data.synthetic.size=24", "trainer.steps_per_epoch=20", *SMALL_UNET]
        settings += ["handlers.stop_by_loss.patience=60"]
    settings += [*SMALL, f"run.dir={tmp_path / 'run'}", "launch.device=cpu", "launch.threads=1"]
    run = medtrain.train(medtrain.load_config(TESTS.parent / "tutorials" / "monai" / f"{name}.yaml", settings))[
        "run_dir"
    ]
    assert summary(run)["dice"]["mean"] > 0.8
    assert history(run)[-1]["loss"] < history(run)[0]["loss"] / 2
