"""Augmentation on the training device, against the same augmentation in NumPy."""

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

import medtrain
from medtrain.patches.augment import INTENSITY_CHANGES, changed
from medtrain.patches.on_device import PendingPatch, finish_patch
from medtrain.patches.patch import PatchSource

CPU = torch.device("cpu")
SMOOTH = gaussian_filter(np.random.default_rng(0).standard_normal((2, 30, 26, 20), dtype=np.float32), (0, 2, 2, 2)) * 20
LABEL = np.digitize(SMOOTH[0], [0, 1]).astype(np.uint16)


@pytest.mark.parametrize(
    ("corner", "size", "degrees"),
    [
        ((8, 6, 4), (12, 14, 10), (20, -25, 10)),
        ((-3, 10, 0), (36, 16, 20), (-30, 5, 25)),
        ((4, 2, 0), (20, 24, 1), (0, 0, 28)),
        ((29, 2, 1), (1, 24, 16), (-17, 0, 0)),
    ],
)
def test_a_warp_from_the_box_is_the_warp_from_the_volume(corner, size, degrees):
    source = PatchSource(SMOOTH, LABEL, np.array(corner), size, (1, 1.3, 2))
    matrix = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * np.where(np.equal(size, 1), 1, 1.2)
    box_image, box_label, warp = source.box_for(matrix)
    image, label = finish_patch(PendingPatch(box_image, box_label, size, warp, [], [[], []], 0), CPU)
    expected_image, expected_label = source.cut_warped(matrix)
    torch.testing.assert_close(image, expected_image, atol=1e-3, rtol=0)
    assert label.dtype == torch.float32
    assert (label == expected_label).float().mean() > 0.999
    assert box_label.numel() <= LABEL.size


def with_change(channel, name, amount, seed=0):
    image = torch.from_numpy(channel)[None]
    return finish_patch(PendingPatch(image, image, channel.shape, None, [], [[(name, amount)]], seed), CPU)[0][
        0
    ].numpy()


@pytest.mark.parametrize("name", [name for name in INTENSITY_CHANGES if name != "noise"])
def test_each_change_of_intensity_is_that_of_the_loader(name):
    for channel in (SMOOTH[0], SMOOTH[0, :, :, :1]):
        expected = changed(channel, name, 0.75, None)
        assert np.abs(with_change(channel, name, 0.75) - expected).mean() < 0.02 * np.abs(expected - channel).mean()
    assert with_change(np.ones((4, 4, 4), np.float32), name, 0.75) == pytest.approx(0.75 if name == "gain" else 1)


def test_noise_follows_its_seed_alone():
    blank = np.zeros((20, 20, 20), np.float32)
    first, again, other = (with_change(blank, "noise", 0.2, seed) for seed in (1, 1, 2))
    assert first.std() == pytest.approx(0.2, rel=0.05)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_image_and_label_move_together_and_only_allowed_axes_are_mirrored():
    source = PatchSource(LABEL[None].astype(np.float32), LABEL, np.array([6, 5, 3]), (16, 16, 14), (1, 1, 1))
    augment = medtrain.Augment(mirror_axes=["inferior-superior"])
    patches = [augment.draw(source, np.random.default_rng(seed)) for seed in range(30)]
    assert {tuple(patch.flips) for patch in patches} == {(), (3,)}
    assert {patch.warp is None for patch in patches} == {True, False}
    for image, label in (finish_patch(patch, CPU) for patch in patches):
        assert set(label.unique().tolist()) == {0, 1, 2}
        assert np.corrcoef(image.flatten(), label.flatten())[0, 1] > 0.8


def test_the_host_never_reads_a_value_from_the_device():
    """A meta tensor has no values, so anything that would wait for a GPU fails on it."""
    source = PatchSource(SMOOTH[:1], LABEL, np.array([8, 6, 4]), (12, 14, 10), (1, 1, 1))
    image, label, warp = source.box_for(np.eye(3))
    changes = [[(name, 0.8) for name in INTENSITY_CHANGES if name != "noise"]]
    patch = PendingPatch(image, label, source.size, warp, [1], changes, 0, [torch.zeros(12, 1, 1)])
    assert finish_patch(patch, torch.device("meta"))[0].shape == (2, 12, 14, 10)


@pytest.mark.parametrize(("spacing", "stretched"), [((1, 1, 1), 3), ((1, 1, 5), 2)])
def test_axes_are_stretched_apart_but_not_across_thick_slices(spacing, stretched):
    source = PatchSource(SMOOTH, LABEL, np.array([8, 6, 4]), (12, 14, 10), spacing)
    augment = medtrain.Augment(degrees=0, zoom=1)
    warps = [augment.draw(source, np.random.default_rng(seed)).warp for seed in range(60)]
    scales = np.array([warp.diagonal().tolist() for warp in warps if warp is not None])
    assert 1 / 1.2 <= scales.min() < 0.9 < 1.1 < scales.max() <= 1.2
    assert np.all(scales[:, 0] != scales[:, 1])
    assert np.any(scales != 1, axis=0).sum() == stretched
