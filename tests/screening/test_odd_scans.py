"""`predict` says when a scan or its mask is unlike the training data."""

import itertools
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from nifti_files import checked
from phantoms import phantom, write_phantoms
from plans import CPU
from scipy import ndimage

from medtrain import UserError, load_config
from medtrain.imaging.postprocess import connected_parts
from medtrain.inference.screening import Screen
from medtrain.planning.plan import Plan
from medtrain.planning.planner import make_plan
from medtrain.screening.measures import structures_of_mask

CT, MR = ("CT",), ("T1", "T2")
NOISE = np.random.default_rng(0).normal(300, 100, (1, 20, 20, 20))


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    """As they come back from their files."""
    found = {}
    for channels in (CT, MR):
        root = write_phantoms(tmp_path_factory.mktemp("phantoms") / "data", channels)
        dataset = checked(root)
        config = load_config("smoke", [f"data.root={root}"])
        make_plan(dataset, dataset.splits[0], config, CPU).save(root / "plan.json")
        assert not re.search(r"case\d", (root / "plan.json").read_text())
        found[channels] = Plan.load(root / "plan.json")
    return found


def warnings_on(plans, image, size=1.0):
    return " ".join(Screen(plans).scan_warnings(image.astype(np.float32), (size,) * 3))


@pytest.mark.parametrize("has_profile", [True, False])
def test_what_does_no_harm_draws_no_warning(plans, has_profile):
    ct, mr = ([plan if has_profile else replace(plan, profile=None)] for plan in plans.values())
    border = [(0, 0), *[(9, 9)] * 3]
    for seed in range(20, 30):
        assert warnings_on(ct, phantom(seed)[0]) == warnings_on(mr, phantom(seed, MR)[0]) == ""
    image = phantom(99)[0]
    assert warnings_on(ct, np.pad(image, border, constant_values=-32768)) == ""
    assert warnings_on(ct, image.repeat(2, 1).repeat(2, 2).repeat(2, 3), 0.5) == ""
    assert warnings_on(mr, np.pad(phantom(99, MR)[0] * 1000, border)) == ""


@pytest.mark.parametrize(
    ("channels", "edit", "size", "cause", "needs_profile"),
    [
        (CT, lambda image: image, 0.001, "spacing", False),
        (CT, lambda image: image, 10.0, "spacing", False),
        (CT, lambda image: image, 2.0, "spacing in its header", True),
        (CT, lambda image: image[:, ::2, ::2, ::2], 2.0, "much coarser", True),
        (CT, lambda image: image[..., 7:13], 1.0, "field of view", True),
        (CT, lambda image: image + 1024, 1.0, "Hounsfield", False),
        (CT, lambda image: (image.clip(-160, 240) + 160) / 400, 1.0, "Hounsfield", False),
        (CT, lambda image: (image.clip(-160, 240) + 160) * 255 / 400, 1.0, "Hounsfield", True),
        (CT, np.zeros_like, 1.0, "It is blank", False),
        (CT, lambda image: phantom(99)[1][None], 1.0, "probably a mask", False),
        (MR, lambda image: NOISE[[0, 0]] * [[[[1]]], [[[2]]]], 1.0, "noise", False),
        (MR, lambda image: image * [[[[1]]], [[[0]]]], 1.0, "channel_1 is blank", False),
        (MR, lambda image: image[[1, 1]], 1.0, "channel_1 is a copy of channel channel_0", False),
        (MR, lambda image: image[::-1], 1.0, "probably swapped", True),
        (MR, lambda image: image[::-1] * [[[[40]]], [[[0.1]]]], 1.0, "probably swapped", True),
        (MR, lambda image: np.stack([image[0], phantom(99)[0][0]]), 1.0, "channel_1 .* another modality", True),
    ],
)
def test_an_odd_scan_gets_its_cause(plans, channels, edit, size, cause, needs_profile):
    image = edit(phantom(99, channels)[0])
    assert re.search(cause, warnings_on([plans[channels]], image, size))
    if not needs_profile:
        assert re.search(cause, warnings_on([replace(plans[channels], profile=None)], image, size))


def test_a_mask_is_compared_in_presence_size_and_parts(plans):
    def warnings(mask):
        return " ".join(Screen([plans[CT]]).mask_warnings(structures_of_mask(mask, (1, 1, 1), plans[CT].labels)))

    label = phantom(99)[1]
    assert warnings(label) == ""
    assert "The mask has no" in warnings(np.where(label == 2, 0, label))
    assert "Sizes in the mask" in warnings(np.where(label == 0, 1, label))
    sliced = label.copy()
    sliced[::3], sliced[:, ::3] = 0, 0
    assert "more parts" in warnings(sliced)


def test_an_ensemble_has_seen_what_any_member_has(plans, tmp_path):
    dataset = checked(write_phantoms(tmp_path / "data", CT, lambda image, label: (image, label, 2.0), range(8)))
    larger = make_plan(dataset, dataset.splits[0], load_config("smoke", [f"data.root={dataset.root}"]), CPU)
    for size in (1.0, 2.0):
        assert warnings_on([plans[CT], larger], phantom(99)[0], size) == ""
    assert "header" in warnings_on([plans[CT], larger], phantom(99)[0], 10.0)


@pytest.mark.parametrize("change", [{"channels": []}, {"extent": [[0, 1, 5]] * 3}, {"spacing": 3}])
def test_a_damaged_profile_is_refused(plans, tmp_path, change):
    stored = plans[CT].to_json()
    (tmp_path / "plan.json").write_text(json.dumps(stored | {"profile": stored["profile"] | change}))
    with pytest.raises(UserError, match="is damaged"):
        Plan.load(tmp_path / "plan.json")


def test_the_parts_of_any_thin_structure_can_be_counted():
    for bits in itertools.product([False, True], repeat=7):
        for shape in itertools.permutations((7, 1, 1)):
            mask = np.reshape(bits, shape)
            assert connected_parts(mask).max() == ndimage.label(mask, np.ones((3, 3, 3)))[1]
