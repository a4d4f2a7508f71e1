"""Patches and their augmentation."""

from collections import Counter

import nibabel as nib
import numpy as np
import pytest
import torch

import medtrain
from medtrain.patches.patch import PatchSource
from medtrain.training.step.gradients import split_batch


@pytest.mark.parametrize(("batch", "parts", "ranks"), [(8, 1, 3), (9, 2, 2), (2, 1, 4), (7, 3, 2)])
def test_every_slot_has_one_owner(batch, parts, ranks):
    by_rank = [split_batch(batch, parts, rank, ranks) for rank in range(ranks)]
    assert [slot for part in zip(*by_rank, strict=True) for share in part for slot in share.slots] == list(range(batch))
    assert all(share.slots_to_run for shares in by_rank for share in shares)


def test_cases_take_turns_and_patches_are_balanced(tmp_path):
    settings = ["data.synthetic={kind:spheres,size:48,classes:1}", "data.foreground_share=0.5", "transforms=none"]
    with medtrain.build_engines(medtrain.load_config("smoke", [f"run.dir={tmp_path}", *settings])) as engines:
        batches = list(engines.trainer.data_loader)
    names = [name for batch in batches for name in batch["case"]]
    assert set(Counter(names).values()) == {6}
    assert names[:8] != names[8:16]
    assert all(label.any() for batch in batches for label in batch["label"][1::2])
    assert all(type(batch["image"]) is torch.Tensor for batch in batches)


def marked_source(spacing):
    label = np.zeros((41, 41, 41), dtype=np.uint8)
    label[22:29, 16:25, 17:22] = 3
    return PatchSource(1 + label[None].astype(np.float32), label, np.array([10, 10, 10]), (21, 21, 21), spacing)


def test_augmentation_moves_image_and_label_together_and_mirrors_only_where_allowed():
    source, augment = marked_source((1, 1, 1)), medtrain.Augment(mirror_axes=["inferior-superior"])
    image, label = source.cut()
    results = []
    for seed in range(40):
        np.random.seed(seed)
        sample = augment({"image": image, "label": label, "source": source})
        assert sample["image"].dtype == torch.float32
        assert set(sample["label"].unique().tolist()) == {0, 3}
        assert np.corrcoef(sample["image"].flatten(), sample["label"].flatten())[0, 1] > 0.8
        assert sample["label"][0].nonzero()[:, 0].float().mean() > 10
        results.append(sample)
    assert any(torch.equal(sample["label"], label.flip(3)) for sample in results)
    assert len({sample["image"].sum().item() for sample in results}) > 20


def test_augmentation_keeps_what_an_earlier_transform_did():
    source, augment = marked_source((1, 1, 1)), medtrain.Augment(strength=0.2)
    image, label = source.cut()
    for seed in range(10):
        np.random.seed(seed)
        sample = augment({"image": image + 100, "label": label / 3, "source": source})
        assert sample["image"].median() > 50
        assert sample["label"].unique().tolist() == [0, 1]


def test_the_share_of_patches_on_a_label_holds_when_most_cases_are_empty(tmp_path):
    for number in range(10):
        label = np.zeros((30, 30, 30), np.uint8)
        label[4:8, 20:24, 10:14] = number < 3
        for folder, voxels in (("images", np.random.default_rng(number).random(label.shape)), ("labels", label)):
            (tmp_path / "data" / folder).mkdir(parents=True, exist_ok=True)
            nib.save(nib.Nifti1Image(voxels, np.eye(4)), tmp_path / "data" / folder / f"{number}.nii")
    settings = [f"data.root={tmp_path / 'data'}", "data.foreground_share=0.5", "transforms=none", "model=auto"]
    with medtrain.build_engines(medtrain.load_config("smoke", [f"run.dir={tmp_path / 'run'}", *settings])) as engines:
        batches = list(engines.trainer.data_loader)
    assert all(label.any() for batch in batches for label in batch["label"][1::2])
    assert len({name for batch in batches for name in batch["case"]}) > 3


def test_a_2d_network_sees_a_structures_thin_ends_and_the_slices_past_them_as_often_as_its_middle(tmp_path):
    label = np.zeros((24, 24, 9), np.uint8)
    label[4:20, 4:20, 4] = label[10:12, 10:12, 3:6] = 1
    # Each slice has its own brightness, by which a patch shows where it was cut.
    image = np.random.default_rng(0).random(label.shape) * 0.01 + np.arange(1, 10)
    for folder, voxels in (("images", image), ("labels", label)):
        (tmp_path / "data" / folder).mkdir(parents=True)
        for number in range(5):
            scan = nib.Nifti1Image(voxels + (folder == "images") * number * 1e-3, np.diag([1, 1, 8, 1]))
            nib.save(scan, tmp_path / "data" / folder / f"{number}.nii")
    settings = [f"data.root={tmp_path / 'data'}", "data.foreground_share=1", "transforms=none", "model=auto"]
    settings += ["data.patch_size=[24,24,1]", "trainer.batch_size=25", "trainer.max_steps=20"]
    with medtrain.build_engines(medtrain.load_config("smoke", [f"run.dir={tmp_path / 'run'}", *settings])) as engines:
        patches = [image for batch in engines.trainer.data_loader for image in batch["image"]]
    seen = Counter(round(patch[0].mean().item(), 1) for patch in patches)
    assert len(seen) == 5
    assert min(seen.values()) > 0.14 * len(patches)
