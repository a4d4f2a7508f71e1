import csv
import json

import nibabel as nib
import numpy as np
import pytest
from phantoms import write_phantoms
from scipy import ndimage

import medtrain
from medtrain import cli
from medtrain.imaging.labels import LabelSet
from medtrain.scoring.lesions import Detection, LesionRule
from medtrain.scoring.metrics import score_case
from medtrain.scoring.table import read_cases, with_lesions

ONE = LabelSet({"lesion": (1,)}, (1,))


def line(text):
    """A volume that is one voxel thin, with a character per voxel."""
    return np.array([int(voxel) for voxel in text.replace(".", "0")], np.uint8).reshape(1, -1, 1)


def detections(prediction, reference, labels=ONE, unknown=(), **rule):
    """A voxel has 1 ml."""
    scores = score_case("a", prediction, reference, (10, 10, 10), labels, unknown=unknown, lesions=LesionRule(**rule))
    return [score.detection for score in scores]


@pytest.mark.parametrize(
    ("reference", "prediction", "rule", "counts"),
    [
        ("11..11....", "11......11", {}, (1, 1, 1)),
        ("111.111", "1111111", {}, (1, 1, 0)),  # Merged.
        ("1111111", "111.111", {}, (1, 0, 1)),  # Split.
        ("1111", "11..", {"iou": 0.5}, (1, 0, 0)),
        ("11111", "11...", {"iou": 0.5}, (0, 1, 1)),
        ("11111111111..", "..........111", {}, (0, 1, 1)),
        ("11111111111..", "..........111", {"iou": 0}, (1, 0, 0)),
        ("11..", "..11", {"iou": 0}, (0, 1, 1)),
        ("11.111.......", ".......11.111", {"min_ml": 3}, (0, 1, 1)),
        ("111.11.", "11..111", {"min_ml": 3}, (1, 0, 0)),  # Pairs on either side of the limit.
        ("11.111111", "1111.....", {"min_ml": 3}, (1, 0, 0)),  # The small lesion fits better.
        ("....", "....", {}, (0, 0, 0)),
        ("1.1.", "....", {}, (0, 2, 0)),
    ],
)
def test_the_matching_rule(reference, prediction, rule, counts):
    assert detections(line(prediction), line(reference), **rule) == [Detection(*counts)]


def test_regions_join_their_values_and_ignored_or_undrawn_parts_do_not_count():
    labels = LabelSet({"core": (1,), "rim": (2,), "whole": (1, 2)}, (1, 2, 2), ignore=9)
    prediction, reference = line("211.22.11"), line("212....99")
    assert detections(prediction, reference, labels) == [Detection(1, 0, 0), Detection(1, 1, 1), Detection(1, 0, 1)]
    assert detections(prediction, reference, labels, unknown=["rim"])[1] is None


def test_lesions_are_the_26_connected_parts():
    reference = (np.random.default_rng(0).random((20, 17, 9)) < 0.06).astype(np.uint8)
    parts, count = ndimage.label(reference, np.ones((3, 3, 3)))
    [detection] = detections(np.asfortranarray(reference), reference)
    assert detection == Detection(count, 0, 0)
    assert [lesion.reference_ml for lesion in detection.lesions] == sorted(np.bincount(parts.ravel())[1:])[::-1]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    affine = nib.affines.from_matvec(np.diag([10.0, -10.0, 10.0]), [5, 200, -30])
    for name, reference, prediction in [
        ("sub-1_ses-1", "1111..11....", "111.......1."),
        ("sub-1_ses-2", "11..........", "11.........."),
        ("sub-2_ses-1", "............", "............"),
    ]:
        for folder, text in (("labels", reference), ("masks", prediction)):
            (tmp_path / folder).mkdir(exist_ok=True)
            nib.save(nib.Nifti1Image(line(text), affine), tmp_path / folder / f"{name}.nii")
    return tmp_path


def test_evaluate_gives_lesion_scores_and_a_row_per_lesion(root, capsys):
    assert cli.run(["evaluate", "masks", "labels", "--lesions", "--out", "out", "--threads=3"]) == 0
    assert "matched one to one at an IoU of 0.1 or more" in capsys.readouterr().out
    summary = json.loads((root / "out/summary.json").read_text())
    assert summary == medtrain.evaluate("masks", root / "labels", lesions=True, threads=1)
    assert summary["lesion_f1"] == summary["lesion_recall"] == {"mean": 0.75, "label_1": 0.75}
    assert (summary["precision"]["mean"], summary["recall"]["mean"]) == (0.875, 0.75)
    assert summary["lesions"] == {"label_1": {"found": 2, "missed": 1, "false_positive": 1}}
    assert (summary["subjects"], summary["intervals"]["lesion_f1"]["mean"]) == (2, None)

    with (root / "out/lesions.csv").open() as stream:
        rows = [row[2:] for row in csv.reader(stream) if row[0] == "sub-1_ses-1"]
    assert [(number, outcome, *map(float, rest)) for number, outcome, *rest in rows] == [
        ("1", "found", 6 / 7, 0.75, 4, 3, 5, 185, -30),
        ("2", "missed", 0, 0, 2, 0, 5, 135, -30),
        ("3", "false_positive", 0, 0, 0, 1, 5, 100, -30),
    ]
    scores = with_lesions(read_cases(root / "out/cases.csv"), root / "out/lesions.csv")
    assert [len(score.detection.lesions) for score in scores] == [3, 1, 0]

    (root / "subjects.csv").write_text("case,subject\nsub-1_ses-1,a\nsub-1_ses-2,b\nsub-2_ses-1,c\n")
    plain = medtrain.evaluate("masks", "labels", "out", settings=["data.subjects=subjects.csv"])
    assert plain["subjects"] == 3 and "lesion_f1" not in plain
    assert not (root / "out/lesions.csv").exists()


def test_someone_elses_lesions_csv_is_kept(root):
    (root / "lesions.csv").write_text("patient,size\n")
    medtrain.evaluate("masks", "labels", root)
    with pytest.raises(medtrain.UserError, match="would be overwritten"):
        medtrain.evaluate("masks", "labels", root, lesions=True)
    assert (root / "lesions.csv").read_text() == "patient,size\n"


def test_a_run_scores_lesions_as_evaluate_does_and_restores_their_table(train, tmp_path):
    data = write_phantoms(tmp_path / "data", cases=5)
    settings = [f"data.root={data}", "trainer.max_steps=2", "validation.lesions=true", "validation.lesion_iou=0"]
    run = train(*settings)
    medtrain.predict(run, data / "images", tmp_path / "masks", device="cpu", threads=1)
    options = {"names": run, "split": run / "split.json", "lesions": True, "lesion_iou": 0}
    summary = medtrain.evaluate(tmp_path / "masks", data / "labels", tmp_path / "out", **options)
    stored = json.loads((run / "summary.json").read_text())
    assert (stored["lesions"], stored["lesion_rule"]) == (summary["lesions"], summary["lesion_rule"])
    table = (tmp_path / "out/lesions.csv").read_bytes()
    assert (run / "lesions.csv").read_bytes() == table and table.count(b"\n") > 1
    (run / "lesions.csv").write_bytes(table.splitlines(keepends=True)[0])
    assert (train(*settings) / "lesions.csv").read_bytes() == table
