from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from plans import case_stats, label_set, small_plan

from medtrain.imaging.labels import LabelSet
from medtrain.patches.cache_entry import CachedCase
from medtrain.patches.placement import NUMBERS_OF_A_PLACE, Placement
from medtrain.runtime.ensemble import mask_of
from medtrain.runtime.segmenter import Segmenter
from medtrain.runtime.streams import Stream
from medtrain.runtime.windows import EvenWindows
from medtrain.training.costs import inference_cost, mean_cost
from medtrain.training.unlabelled.offsets import offsets_from, surplus_voxels
from medtrain.training.unlabelled.pseudo_labels import PackedMask, PseudoLabeller, on_own_grid

SURE = {"label 1": 0.9, "label 2": 0.8}


def two_organs(stray=False):
    mask = np.zeros((60, 20, 20), np.uint8)
    mask[:10, :10, :10], mask[10:20, :10, :10] = 1, 2
    mask[50:, 15:, 10:] = stray
    return mask


def rated(mask, labels=None, cases=2, **stats):
    labels = labels or label_set(1, 2)
    labeller = PseudoLabeller(labels, [case_stats(**stats)] * cases, [()] * cases, removes_parts=True)
    trust, packed = labeller.rated(mask, dict(zip(labels.structures, SURE.values(), strict=True)), (1.0, 1.0, 1.0))
    return trust, PackedMask.restored(packed.stored()).unpacked(labels)


def test_a_stray_part_costs_trust_and_becomes_background_that_gets_patches():
    trust, pseudo_label = rated(two_organs(stray=True))
    assert (rated(two_organs())[0], trust) == (0.85, (0.9 * 0.8 + 0.8) / 2)
    assert np.array_equal(pseudo_label.label, two_organs())
    assert len(pseudo_label.foreground[0]) == 500 and pseudo_label.foreground[0][:, 0].min() == 50


@pytest.mark.parametrize(
    "reason",
    [
        {"cases": 1},
        {"labels": LabelSet({"tumour": (1,), "liver": (2,)}, (1, 2))},
        {"label_parts": {1: (900, 500, 300), 2: (800,)}},
    ],
)
def test_a_second_part_stays_unless_the_labelled_cases_suggest_an_organ(reason):
    assert np.array_equal(rated(two_organs(stray=True), **reason)[1].label, two_organs(stray=True))


def test_a_mask_is_not_trusted_without_a_structure_that_every_labelled_case_has():
    first_only = two_organs() % 2
    assert rated(first_only.copy())[0] == rated(first_only * 0)[0] == 0
    assert rated(first_only, label_voxels={1: 900}, label_parts={1: (900,)})[0] == 0.9


@pytest.mark.parametrize(("undrawn", "trust"), [((), 0.9), (("label 2",), 0)])
def test_a_case_in_which_a_structure_was_not_drawn_does_not_show_that_it_can_be_absent(undrawn, trust):
    cases = [case_stats(), case_stats(label_voxels={1: 900}, label_parts={1: (900,)})]
    labeller = PseudoLabeller(label_set(1, 2), cases, [(), undrawn], removes_parts=False)
    assert labeller.rated(two_organs() % 2, SURE, (1.0, 1.0, 1.0)).trust == trust


@pytest.mark.parametrize("strips", [1, 3])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_an_output_is_lowered_until_its_structure_has_its_size(activation, strips):
    label = np.zeros((40, 12, 12), np.uint8)
    label[5:15, 2:8, 2:8], label[25:30, 2:8, 2:8] = 1, 2
    logits = torch.full((3, *label.shape), -9.0)
    logits[0] = 0
    # The first has a rim too many, and a stray part; the second is too small.
    logits[1, 4:16, 1:9, 1:9], logits[1, 36:], logits[2, 26:30, 2:8, 2:8] = 1.9, 4.0, 3.0
    logits[1, 5:15, 2:8, 2:8] = 6.0
    spec, logits = small_plan(activation=activation).spec, logits[activation == "sigmoid" :]
    stream = Stream.over(label.shape, lambda columns: iter(logits[:, :, columns].split(7, dim=1)))
    assert offsets_from([surplus_voxels(stream, strips, label, spec)]).flatten().tolist()[-2:] == [2.0, 0.0]


def test_the_teachers_mask_is_taken_from_the_lowered_outputs():
    spec = small_plan(labels=label_set(1, 2)).spec
    network = torch.nn.Conv3d(1, 3, 1)
    # The first label leads the background by the voxel's value.
    network.load_state_dict(
        {"weight": torch.tensor([0.0, 1, 0]).view(3, 1, 1, 1, 1), "bias": torch.tensor([0.0, 0, -9])}
    )
    image = np.full((1, 8, 8, 8), -9, np.float32)
    image[0, :4], image[0, 4:6] = 6, 1
    labeller = PseudoLabeller(spec.labels, [case_stats()], [()], removes_parts=False)
    masks = [
        labeller(Segmenter(network, spec, "cpu"), image, torch.tensor([0.0, offset, 0]).view(3, 1, 1, 1)).mask
        for offset in (0, 2)
    ]
    assert [mask.unpacked(spec.labels).label.sum() for mask in masks] == [6 * 64, 4 * 64]


@pytest.mark.parametrize("mirrors", [False, True])
@pytest.mark.parametrize("most_voxels", [None, 10**5])
def test_the_teachers_cost_follows_the_voxels_that_its_network_sees(most_voxels, mirrors):
    spec = small_plan(labels=label_set(1, 2)).spec
    spec = replace(spec, windows=EvenWindows(most_voxels=most_voxels), always_mirrors=mirrors)
    spec, network, seen = replace(spec, mirror_axes=("left-right",)), torch.nn.Conv3d(1, 3, 1), []
    network.register_forward_pre_hook(lambda _, given: seen.append(given[0].numel()))
    shape = tuple(edge + 3 for edge in spec.patch_size)
    member, strips = on_own_grid(Segmenter(network, spec, "cpu", 0.25), np.zeros((1, *shape), np.float32))
    mask_of([member], strips)
    assert inference_cost(shape, spec, 0.25) == pytest.approx(0.4 * sum(seen))


def test_beside_a_gpu_the_hosts_work_is_most_of_a_scans_cost():
    spec, shapes = small_plan(window_voxels=10**7).spec, [(216, 256, 16)]
    on_cpu, on_gpu = (mean_cost(shapes, spec, 0.25, gpu_waits) for gpu_waits in (False, True))
    assert on_cpu == inference_cost(shapes[0], spec, 0.25) < on_gpu / 2


@pytest.mark.parametrize(("pseudo_labelled", "patches"), [([2, 4, 5], 60), ([4], 40), ([], 0)])
def test_pseudo_labels_get_their_share_and_no_more_patches_each_than_a_labelled_case(pseudo_labelled, patches):
    label = np.ones((8, 8, 8), np.uint8)
    cases = [CachedCase(label[None], label, {1: np.argwhere(label)}, None)] * 6
    placement = Placement(cases, replace(small_plan(), unlabelled_share=0.5), 0, 4, pseudo_labelled)
    turns, uniforms = np.arange(120), np.random.default_rng(0).random((120, NUMBERS_OF_A_PLACE))
    drawn = placement(turns, uniforms)[0]
    expected = {0: (120 - patches) // 2, 1: (120 - patches) // 2}
    assert Counter(drawn.tolist()) == expected | {case: patches // len(pseudo_labelled) for case in pseudo_labelled}
    assert np.array_equal(placement(turns[1::3], uniforms[1::3])[0], drawn[1::3])
