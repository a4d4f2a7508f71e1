import math
import pickle

import numpy as np
import pytest
import torch
from monai.metrics import compute_dice, compute_hausdorff_distance, compute_surface_dice
from scipy import ndimage

from medtrain.imaging.labels import LabelSet
from medtrain.scoring import metrics, surfaces
from medtrain.scoring.metrics import Outcome, score_case

ONE = LabelSet({"organ": (1,)}, (1,))
MILLIMETRE = (1.0, 1.0, 1.0)


def cube(start, stop, value=1):
    volume = np.zeros((12, 12, 12), np.uint8)
    volume[start:stop, start:stop, start:stop] = value
    return volume


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("seed", range(4))
def test_scores_agree_with_monai_on_anisotropic_volumes(seed, monkeypatch):
    monkeypatch.setattr(metrics, "CHUNK_VOXELS", 1000)
    monkeypatch.setattr(surfaces, "CHUNK_VOXELS", 1000)
    random = np.random.default_rng(seed)
    spacing = random.uniform(0.4, 4.0, 3).tolist()
    field, error = (ndimage.gaussian_filter(random.standard_normal((26, 21, 15)), 2) for _ in range(2))
    values = np.array([205, 0, 850, 3], np.int16)
    reference, prediction = (values[np.digitize(f / f.std(), [-1, 0.3, 1.2])] for f in (field, field + 0.7 * error))
    labels = LabelSet({"a": (205,), "b": (850,), "region": (850, 3)}, (205, 850, 3))

    scores = score_case("case", np.asfortranarray(prediction), reference, spacing, labels, tolerance=2.0)

    for score, members in zip(scores, labels.structures.values(), strict=True):
        masks = [torch.from_numpy(np.isin(volume, members))[None, None] for volume in (prediction, reference)]
        hd95 = compute_hausdorff_distance(*masks, include_background=True, percentile=95, spacing=spacing)
        surface_dice = compute_surface_dice(*masks, [2.0], include_background=True, spacing=spacing)
        expected = [compute_dice(*masks).item(), hd95.item(), surface_dice.item()]
        assert [score.dice, score.hd95_mm, score.surface_dice] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("stray_share", [0.0001, 0.001, 0.003, 0.02])
def test_distances_to_stray_voxels_are_exact_on_any_number_of_threads(stray_share):
    random, spacing = np.random.default_rng(0), (0.7, 0.9, 2.5)
    reference = np.zeros((64, 60, 40), np.uint8)
    reference[5:20, 8:25, 3:12], reference[40:50, 30:55, 20:40] = 1, 2
    prediction = np.roll(reference, 1, axis=0)
    is_stray = random.random(reference.shape) < stray_share
    prediction[is_stray] = random.integers(1, 3, is_stray.sum())
    labels = LabelSet({"a": (1,), "b": (2,)}, (1, 2))

    scores = score_case("case", prediction, reference, spacing, labels, tolerance=2.0)

    assert scores == score_case("case", prediction, reference, spacing, labels, tolerance=2.0, threads=3)
    for value, score in enumerate(scores, start=1):
        ours, theirs = (mask ^ ndimage.binary_erosion(mask) for mask in (prediction == value, reference == value))
        distances = [ndimage.distance_transform_edt(~b, spacing)[a] for a, b in ((ours, theirs), (theirs, ours))]
        assert score.hd95_mm == pytest.approx(max(np.percentile(each, 95) for each in distances), rel=1e-12)
        assert score.surface_dice == np.mean(np.concatenate(distances) <= 2)


@pytest.mark.parametrize(("axis", "distance"), [(0, 1.0), (1, 2.0), (2, 10.0)])
def test_distances_follow_the_spacing_of_each_axis(axis, distance):
    reference = cube(3, 4)
    [score] = score_case("case", np.roll(reference, 2, axis), reference, (0.5, 1.0, 5.0), ONE, tolerance=2.0)
    assert (score.outcome, score.dice) == (Outcome.FOUND, 0)
    assert (score.hd95_mm, score.surface_dice) == (distance, float(distance <= 2))


def test_volumes_are_in_millilitres_and_the_error_is_signed():
    [score] = score_case("case", cube(2, 4), cube(2, 6), (1.0, 2.0, 5.0), ONE)
    assert (score.dice, score.precision, score.recall) == (2 * 8 / (8 + 64), 1, 1 / 8)
    assert (score.predicted_ml, score.reference_ml, score.volume_error_ml) == pytest.approx((0.08, 0.64, -0.56))
    assert pickle.loads(pickle.dumps(score)) == score


def test_a_spacing_rounded_in_the_header_stays_within_tolerance():
    spacing = [np.nextafter(np.float32(1), np.float32(2))] * 3
    [score] = score_case("case", np.roll(cube(2, 6), 1, 0), cube(2, 6), spacing, ONE)
    assert score.surface_dice == 1


@pytest.mark.parametrize(
    ("prediction", "reference", "outcome"),
    [(cube(0, 0), cube(2, 6), Outcome.MISSED), (cube(2, 6), cube(0, 0), Outcome.FALSE_POSITIVE)],
)
def test_a_structure_on_one_side_only_gets_the_worst_finite_scores(prediction, reference, outcome):
    [score] = score_case("case", prediction, reference, (1.0, 2.0, 2.0), ONE)
    assert (score.outcome, score.dice, score.surface_dice, score.hd95_mm) == (outcome, 0, 0, 36)


def test_the_farthest_wrong_answer_still_beats_a_miss():
    [far], [missed] = (score_case("case", guess, cube(0, 1), MILLIMETRE, ONE) for guess in (cube(11, 12), cube(0, 0)))
    assert far.hd95_mm == pytest.approx(11 * math.sqrt(3))
    assert far.hd95_mm < missed.hd95_mm


def test_a_structure_absent_from_both_has_no_measures():
    [score] = score_case("case", cube(2, 6, value=9), cube(0, 0), MILLIMETRE, ONE)
    assert score == metrics.Score("case", "organ", Outcome.ABSENT, None, None, None, None, 0, 0)


def test_ignored_voxels_do_not_count():
    reference, prediction = cube(1, 4) + cube(6, 12, value=255), cube(1, 4) + cube(7, 11)
    [score] = score_case("case", prediction, reference, MILLIMETRE, LabelSet({"organ": (1,)}, (1,), ignore=255))
    assert (score.dice, score.hd95_mm, score.surface_dice, score.volume_error_ml) == (1, 0, 1, 0)


def test_the_fast_path_counts_hundreds_of_labels_and_skips_surfaces():
    values = tuple(range(-5, 0)) + tuple(range(100_000, 100_295))
    labels = LabelSet({str(value): (value,) for value in values}, values)
    reference = np.repeat(np.array(values, np.int32), 4).reshape(300, 2, 2)
    scores = score_case("case", np.roll(reference, 1), reference, MILLIMETRE, labels, surfaces=False)
    assert [(score.dice, score.hd95_mm, score.surface_dice) for score in scores] == [(0.75, None, None)] * 300


def test_volumes_of_different_shapes_are_never_broadcast():
    with pytest.raises(ValueError, match="shape"):
        score_case("case", cube(0, 4)[:1], cube(0, 4), MILLIMETRE, ONE)
