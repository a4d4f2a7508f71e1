import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.inferers import sliding_window_inference
from plans import grid_of, label_set, preprocessed, small_plan
from torch.nn import functional

from medtrain.errors import RunFailed, UserError
from medtrain.imaging.labels import LabelSet
from medtrain.runtime import streams
from medtrain.runtime.ensemble import mask_of
from medtrain.runtime.postprocess import PartRule, largest_component, most_lenient, remove_stray_parts
from medtrain.runtime.preprocess import GridMapping, preprocess
from medtrain.runtime.segmenter import Segmenter, strips_for
from medtrain.runtime.steps.normalize import Normalization
from medtrain.runtime.steps.resample import Resample
from medtrain.runtime.steps.step import Frame

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
shapes = st.tuples(*[st.integers(1, 21)] * 3)
REGIONS = LabelSet({"whole": (1, 2, 4), "core": (2, 4), "enhancing": (4,)}, (1, 2, 4))


def resizing(scan_shape, shape):
    return GridMapping((Frame(scan_shape, (1, 1, 1)), Frame(shape, (1, 1, 1))), (Resample((1, 1, 1)),))


def segment_together(segmenters, images, mappings, probabilities):
    members = list(map(Segmenter.member, segmenters, images, mappings))
    return mask_of(members, strips_for(segmenters, mappings), probabilities)


def noise(shape):
    return np.random.default_rng(0).standard_normal((1, *shape), dtype=np.float32)


def convolution(classes, kernel=3, seed=0):
    torch.manual_seed(seed)
    return torch.nn.Conv3d(1, classes, kernel, padding=kernel // 2).eval().requires_grad_(False)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def probabilities(network, plan, image, shape=None, **options):
    kept = np.empty((plan.spec.out_channels, *(shape or image.shape[1:])), np.float32)
    segment_together(
        [Segmenter(network, plan.spec, "cpu", **options)], [image], [resizing(kept.shape[1:], image.shape[1:])], kept
    )
    return kept


@seeded
@given(st.integers(1, 200), st.integers(1, 40), st.floats(0, 0.9))
def test_windows_are_the_fewest_that_overlap_enough_and_their_weights_add_up_to_one(size, patch, overlap):
    spec = small_plan(patch_size=(patch,) * 3).spec
    found = spec.windows.spans((size, 1, 1), spec, overlap, torch.device("cpu"))[0]
    total = torch.zeros(size)
    for span in found:
        total[span.in_volume] += span.weight
    torch.testing.assert_close(total, torch.ones(size))
    longest_step = max(int(patch * (1 - overlap)), 1)
    assert all(0 < step <= longest_step for step in np.diff([span.in_volume.start for span in found]))
    assert len(found) == 1 or patch + (len(found) - 2) * longest_step < size


@pytest.mark.parametrize("shape", [(16, 20, 12), (5, 16, 3), (8, 8, 8)])
def test_agrees_with_monai_where_the_windows_coincide(shape):
    network, image = convolution(3), noise(shape)
    # MONAI's own map is the same Gaussian with a floor of 1e-3.
    line = torch.signal.windows.gaussian(8, std=1.0)
    weights = torch.einsum("i,j,k->ijk", line, line, line)
    logits = sliding_window_inference(torch.from_numpy(image)[None], 8, 2, network, 0.5, roi_weight_map=weights)
    np.testing.assert_allclose(probabilities(network, small_plan(), image), logits[0].softmax(0), atol=1e-5)


@seeded
@given(shapes, shapes, st.sampled_from([2, 17]), st.sampled_from([1, 2**24]), st.integers(1, 6), st.integers(1, 3))
def test_streamed_equals_whole(grid, shape, classes, piece_bytes, strips, window_batch):
    plan = small_plan(labels=label_set(*range(300, 299 + classes)))
    network, image = convolution(classes), noise(grid)
    whole = torch.from_numpy(probabilities(network, plan, image))
    expected = functional.interpolate(whole[None], shape, mode="trilinear", align_corners=False)[0]

    segmenter = Segmenter(network, plan.spec, "cpu", window_batch=window_batch)
    segmenter.slab_bytes = whole[:, :8].nbytes // strips
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "PIECE_BYTES", piece_bytes)
        streamed = np.empty(expected.shape, np.float32)
        mask = segment_together([segmenter], [image], [resizing(shape, grid)], streamed)
    np.testing.assert_allclose(streamed, expected, atol=1e-5)
    np.testing.assert_array_equal(mask, np.array(plan.spec.labels.values)[streamed.argmax(0)])


def test_a_voxelwise_network_gives_what_it_gives_on_the_whole_volume():
    network, image = convolution(3, kernel=1), noise((19, 5, 23))
    expected = network(torch.from_numpy(image)).softmax(0)
    np.testing.assert_allclose(probabilities(network, small_plan(), image, overlap=0.3), expected, atol=1e-5)


def test_regions_are_painted_in_order():
    network = Calling(lambda batch: torch.cat([batch - 0.5, batch - 1.5, batch - 2.5], dim=1))
    image = np.arange(4, dtype=np.float32).reshape(1, 4, 1, 1)
    mask = Segmenter(network, small_plan(labels=REGIONS, activation="sigmoid").spec, "cpu").segment(
        image, resizing((4, 1, 1), (4, 1, 1))
    )
    assert mask.ravel().tolist() == [0, 1, 2, 4]


@pytest.mark.parametrize("mirror", [False, True])
def test_the_network_may_write_into_its_input(mirror):
    plain, plan, image = convolution(3), small_plan(mirror_axes=("left-right",)), noise((8, 8, 8))
    image.flags.writeable = False

    def vandal(batch):
        assert type(batch) is torch.Tensor
        logits = plain(batch)
        batch.fill_(99)
        return [logits, None]

    found = probabilities(Calling(vandal), plan, image, mirror=mirror)
    np.testing.assert_array_equal(image, noise((8, 8, 8)))
    np.testing.assert_array_equal(found, probabilities(plain, plan, image, mirror=mirror))


def test_mirroring_makes_the_result_symmetric_along_the_planned_axes_only():
    network, image = convolution(3), noise((8, 8, 8))
    plan = small_plan(mirror_axes=("left-right", "inferior-superior"))
    straight = probabilities(network, plan, image, mirror=True)
    flipped = [np.flip(probabilities(network, plan, np.flip(image, axis), mirror=True), axis) for axis in (1, 2, 3)]
    assert [np.allclose(each, straight, atol=1e-5) for each in flipped] == [True, False, True]
    unasked = small_plan(mirror_axes=plan.mirror_axes, always_mirrors=True)
    np.testing.assert_array_equal(probabilities(network, unasked, image), straight)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last_3d])
def test_input_follows_the_layout_of_the_weights(memory_format):
    network, seen = torch.nn.Conv3d(2, 3, 3, padding=1).to(memory_format=memory_format), []
    network.register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0].is_contiguous(memory_format=memory_format))
    )
    probabilities(network, small_plan(), np.ones((2, 8, 8, 8), np.float32))
    assert seen == [True]


def test_batches_may_be_computed_elsewhere_and_in_any_order():
    network, image = convolution(3), noise((20, 13, 9))

    def backwards(function, items):
        yield from reversed([function(item) for item in reversed(items)])

    found = probabilities(network, small_plan(), image, map_batches=backwards)
    np.testing.assert_array_equal(found, probabilities(network, small_plan(), image))


def test_an_ensemble_averages_probabilities():
    networks, image, shape = [convolution(3, seed=seed) for seed in range(3)], noise((13, 9, 10)), (20, 7, 10)
    found = np.empty((3, *shape), np.float32)
    segment_together(
        [Segmenter(each, small_plan().spec, "cpu") for each in networks],
        [image] * 3,
        [resizing(shape, image.shape[1:])] * 3,
        found,
    )
    expected = np.mean([probabilities(each, small_plan(), image, shape) for each in networks], axis=0)
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_one_non_finite_output_fails_the_run(value, activation):
    plan, image = small_plan(activation=activation), noise((20, 8, 8))
    image[0, 17, 2, 3] = value
    with pytest.raises(RunFailed, match="NaN or infinite"):
        probabilities(convolution(plan.spec.out_channels, kernel=1), plan, image)


def test_a_network_with_the_wrong_channels_is_named():
    with pytest.raises(UserError, match=r"returned shape \(1, 1, 8, 8, 8\)"):
        probabilities(convolution(1), small_plan(), noise((8, 8, 8)))


def line(*values):
    return np.array(values, dtype=np.uint16).reshape(-1, 1, 1)


def test_each_label_keeps_its_largest_part():
    mask = line(205, 0, 205, 205, 850, 850, 850, 0, 850)
    assert largest_component(mask, label_set(205, 850, 900)).ravel().tolist() == [0, 0, 205, 205, 850, 850, 850, 0, 0]
    assert mask[0] == 205


def test_a_stray_part_of_an_inner_region_falls_back_to_the_region_around_it():
    assert largest_component(line(4, 0, 1, 2, 4, 2, 1, 2, 1), REGIONS).ravel().tolist() == [0, 0, 1, 2, 4, 2, 1, 1, 1]


@seeded
@given(st.tuples(*[st.integers(1, 300)] * 3), st.integers(1, 10**6), st.floats(0, 0.9), st.booleans())
def test_large_windows_suit_the_network_and_stay_within_their_limit(shape, limit, overlap, is_2d):
    flat = {"patch_size": (8, 8, 1), "strides": ((2, 2, 1),) * 2, "slice_axis": 2} if is_2d else {}
    plan = small_plan(window_voxels=limit, **flat)
    window = np.array(plan.spec.windows.size(shape, plan.spec, overlap))
    assert not (window % np.prod(plan.spec.network.strides, axis=0)).any()
    assert (window >= plan.spec.patch_size).all()
    assert window.prod() <= max(limit, np.prod(plan.spec.patch_size))


@pytest.mark.parametrize(("limit", "is_tuned"), [(10**6, False), (None, True)])
def test_cudnn_tunes_only_for_windows_of_one_shape(monkeypatch, limit, is_tuned):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    spec, seen = small_plan(window_voxels=limit).spec, set()
    network = torch.nn.Conv3d(1, spec.out_channels, 1)
    network.register_forward_pre_hook(lambda *_: seen.add(torch.backends.cudnn.benchmark))
    image = np.zeros((1, 9, 9, 9), np.float32)
    Segmenter(network, spec, "cpu").segment(image, GridMapping((Frame(image.shape[1:], spec.spacing),)))
    assert seen == {is_tuned} and torch.backends.cudnn.benchmark


@pytest.mark.parametrize(("limit", "calls"), [(10**6, [1]), (3000, range(2, 20)), (None, [144])])
def test_position_channels_do_not_depend_on_the_windows(limit, calls):
    plan = small_plan(position_axes=("left-right", "inferior-superior"), window_voxels=limit)
    seen = []
    network = Calling(lambda batch: seen.append(batch.shape) or batch)
    found = probabilities(network, plan, np.zeros((1, 27, 26, 19), np.float32), window_batch=1)
    np.testing.assert_allclose(np.log(found[1] / found[0])[:, 3, 4], np.linspace(-26 / 27, 26 / 27, 27), atol=1e-5)
    np.testing.assert_allclose(np.log(found[2] / found[0])[5, 6], np.linspace(-18 / 19, 18 / 19, 19), atol=1e-5)
    assert len(seen) in calls


def test_members_of_an_ensemble_may_have_different_windows():
    network, image = convolution(3), noise((21, 9, 10))
    plans = [small_plan(), small_plan(patch_size=(12, 8, 8)), small_plan(window_voxels=10**6)]
    found = np.empty((3, 21, 9, 10), np.float32)
    members = [Segmenter(network, plan.spec, "cpu") for plan in plans]
    segment_together(members, [image] * 3, [resizing((21, 9, 10), (21, 9, 10))] * 3, found)
    np.testing.assert_allclose(found, np.mean([probabilities(network, plan, image) for plan in plans], 0), atol=1e-6)


@pytest.mark.parametrize("slab_bytes", [2**30, 2000])
def test_members_may_differ_in_spacing_crop_and_activation(slab_bytes):
    scan = np.pad(5 + noise((9, 7, 8)), [(0, 0), (2, 3), (9, 1), (1, 2)])
    backwards = LabelSet({"label 850": (850,), "label 205": (205,)}, (850, 205))
    plans = [
        small_plan(crop=True, spacing=(1.4, 0.8, 1.0)),
        small_plan(patch_size=(8, 8, 1), slice_axis=2, activation="sigmoid"),
        small_plan(crop=True, spacing=(2.0, 2.0, 2.0), activation="sigmoid", labels=backwards),
    ]
    members = [
        Segmenter(convolution(plan.spec.out_channels, seed=seed), plan.spec, "cpu") for seed, plan in enumerate(plans)
    ]

    def of(*chosen):
        chosen[0].slab_bytes = slab_bytes
        images, mappings = zip(
            *(preprocess(scan, grid_of(scan.shape[1:]), each.spec.steps) for each in chosen), strict=True
        )
        kept = np.full((min(each.spec.out_channels for each in chosen), *scan.shape[1:]), np.nan, np.float32)
        segment_together(chosen, images, mappings, kept)
        return kept

    softmax, sigmoid, reordered = map(of, members)
    np.testing.assert_allclose(of(*members), (softmax[1:] + sigmoid + reordered[::-1]) / 3, atol=1e-5)
    uncropped = Segmenter(convolution(3, seed=5), small_plan().spec, "cpu")
    np.testing.assert_allclose(of(members[0], uncropped), (softmax + of(uncropped)) / 2, atol=1e-5)


@pytest.mark.parametrize(("air", "border"), [(0, 0), (-1000, 0), (-1000, -1000), (3, 0)])
def test_a_blank_border_changes_nothing_and_is_background(air, border):
    plan = small_plan(crop=True, spacing=(1.3, 2.4, 1.0), normalization=(Normalization("zscore"),))
    scan = np.pad(50 + 10 * noise((11, 12, 9)), [(0, 0), (1, 0), (0, 2), (1, 1)], constant_values=air)
    margins = [(3, 5), (0, 7), (2, 0)]
    results = []
    for voxels in (scan, np.pad(scan, [(0, 0), *margins], constant_values=border)):
        image, mapping = preprocessed(voxels, (1, 1, 1), plan)
        kept = np.full((3, *voxels.shape[1:]), np.nan, np.float32)
        results.append(
            (segment_together([Segmenter(convolution(3), plan.spec, "cpu")], [image], [mapping], kept), kept)
        )
    (tight, _), (padded, padded_probabilities) = results
    assert tight.any()
    np.testing.assert_array_equal(padded, np.pad(tight, margins))
    np.testing.assert_allclose(padded_probabilities.sum(0), 1, atol=1e-5)
    np.testing.assert_array_equal(np.array(plan.spec.labels.values)[padded_probabilities.argmax(0)], padded)


@pytest.mark.parametrize(
    ("rule", "kept"),
    [
        (PartRule(205, 1, 0), [5, 2, 0, 0]),
        (PartRule(205, 2, 0), [5, 2, 4, 0]),
        (PartRule(205, 2, 0.012), [5, 0, 4, 0]),
        (PartRule(205, 1, 1), [5, 0, 0, 0]),
    ],
)
def test_stray_parts_go_by_rule_and_a_piece_near_the_main_part_stays(rule, kept):
    places = [slice(0, 5), slice(7, 9), slice(20, 24), slice(40, 41)]
    mask = line(*[0] * 50, 850)
    for place in places:
        mask[place] = 205
    remove_stray_parts(mask, label_set(205, 850), [rule], (4, 1, 1))
    assert [np.count_nonzero(mask[place]) for place in places] == kept
    assert mask[-1] == 850


def test_a_false_part_that_is_larger_than_the_true_one_goes_if_it_lies_away_from_the_other_labels():
    mask = line(850, 850, 850, 205, *[0] * 20, 205, 205)
    remove_stray_parts(mask, label_set(205, 850), [PartRule(None, 1, 0), PartRule(205, 1, 0)], (1, 1, 1))
    assert np.flatnonzero(mask).tolist() == [0, 1, 2, 3]


def test_a_part_that_is_removed_from_inside_another_label_leaves_no_hole():
    mask = line(850, 205, 205, *[850] * 20, 205, 850, 0)
    remove_stray_parts(mask, label_set(205, 850), [PartRule(205, 1, 0)], (1, 1, 1))
    assert mask.ravel().tolist() == [850, 205, 205, *[850] * 22, 0]


def test_an_ensemble_removes_only_what_all_its_members_would():
    first = [PartRule(1, 1, 0.5), PartRule(2, 1, 0.1), PartRule(3, 1, 0.1)]
    second = [PartRule(1, 2, 0.2), PartRule(2, 1, 0.3)]
    assert most_lenient([first, second]) == [PartRule(1, 2, 0.2), PartRule(2, 1, 0.1)]
