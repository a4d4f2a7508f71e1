"""`evaluate` on references that are described as for training."""

import csv

import numpy as np
import pytest
from nifti_files import mask, save

from medtrain import cli


@pytest.fixture
def evaluate(tmp_path, capsys):
    def run(labels, *arguments, code=0):
        out = tmp_path / "scores"
        assert (
            cli.run(["evaluate", str(tmp_path / "masks"), str(tmp_path / labels), *arguments, "--out", str(out)])
            == code
        )
        if code:
            return capsys.readouterr().err
        with (out / "cases.csv").open(encoding="utf-8-sig") as stream:
            return {(row["case"], row["label"]): row["dice"] or row["outcome"] for row in csv.DictReader(stream)}

    for case in "ab":
        save(tmp_path / f"masks/{case}.nii.gz", mask())
    return run


def test_a_pattern_a_manifest_a_known_layout_and_a_suffix_score_alike(tmp_path, evaluate):
    for case, values in (("a", (1, 2)), ("b", (1, 1))):
        for name in (f"kits/{case}/imaging.nii.gz", f"kits/{case}/segmentation.nii.gz", f"flat/{case}_seg.nii.gz"):
            save(tmp_path / name, mask(values))
    rows = [f"{case}/imaging.nii.gz,{case}/segmentation.nii.gz" for case in "ab"]
    (tmp_path / "kits/cases.csv").write_text("\n".join(["image,label", *rows]))
    scores = evaluate("kits")
    assert [float(dice) for dice in scores.values()] == pytest.approx([1, 1, 2 / 3, 0])
    assert evaluate("kits/cases.csv") == evaluate("kits/{case}/seg*.nii.gz") == scores
    assert evaluate("kits", "data.masks={case}/segmentation.nii.gz") == scores
    assert list(evaluate("flat").values()) == list(scores.values())
    assert evaluate("kits", "data.undrawn=unknown") == scores | {("b", "label_2"): "unknown"}
    assert "not a setting that describes data" in evaluate("kits", "data.fold=1", code=2)


def test_masks_per_structure_with_one_that_is_not_drawn(tmp_path, evaluate):
    for name, value in (("a/liver", 2), ("a/Milz", 1), ("b/liver", 2)):
        save(tmp_path / f"d/{name}.nii", (mask() == value).astype(np.uint8))
    settings = ["d/{case}/{label}.nii", "data.labels={spleen:1,liver:2}", "data.aliases.spleen=milz"]
    assert "spleen is not drawn in 1 case: b" in evaluate(*settings, code=2)
    assert list(evaluate(*settings, "data.undrawn=unknown").values()) == ["1.0", "1.0", "unknown", "1.0"]
    assert list(evaluate(*settings, "data.undrawn=background").values()) == ["1.0", "1.0", "0.0", "1.0"]
