"""No score comes from a training case, a machine's label, a part of the reference, or a guess at the numbers."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
from dicom_files import save_dicom, save_rtstruct, save_series, square
from jobs import summary
from nifti_files import AFFINE, checked, make_folders, mask, save, scan
from phantoms import write_phantoms

import medtrain
from medtrain.errors import UserError
from medtrain.imaging.formats.provenance import ModelRecord, Origin, write_result
from medtrain.imaging.labels import LabelSet
from medtrain.imaging.volumes import ReadOptions, read_label
from medtrain.scoring.table import read_cases

STORED = Path(__file__).parents[1] / "stored/format-2"
SPLEEN_FIRST = LabelSet({"spleen": (1,), "liver": (2,)}, (1, 2))


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_result(path, labels=SPLEEN_FIRST):
    """Make a mask what `predict` would have written."""
    volume, origin = read_label(path, ReadOptions()), Origin("a" * 12, "b" * 16)
    with path.open("wb") as stream:
        write_result(stream, volume.voxels, volume.grid, labels, "nifti", origin)
    ModelRecord((), labels).save(path.parent, origin.model)


def test_what_trained_a_model_or_its_source_is_not_scored_under_any_name(train, tmp_path):
    data, settings = write_phantoms(tmp_path / "data", cases=5), ["trainer.max_steps=1", "data.folds=2"]
    old = train(f"data.root={data}", *settings, name="old")
    [held_out] = [fold["val"] for fold in json.loads((old / "split.json").read_text())[:1]]
    more = write_phantoms(tmp_path / "more", cases=8)
    for path in list(more.glob("*/*")):
        path.rename(path.with_name(f"new{path.name}"))
    names = sorted(path.name.partition(".")[0] for path in more.glob("labels/*"))
    Path("split.json").write_text(json.dumps({"train": names[-1:], "val": names[:-1]}))
    new = train(f"data.root={more}", f"trainer.init_from={old}", "data.split=split.json", *settings, name="new")
    unseen = sorted([f"new{name}" for name in held_out] + names[5:7])
    assert sorted({score.case for score in read_cases(new / "cases.csv")}) == unseen
    assert summary(new)["cases_leaked"] == sorted(set(names[:5]) - set(unseen))
    assert not any(name[3:] in (new / "trained_on.json").read_text() for name in names)

    shutil.rmtree(old)
    medtrain.predict(new, more / "images", "masks", device="cpu", threads=1)
    for masks, options in (("masks", {}), (more / "labels", {"names": new})):
        scored = medtrain.evaluate(masks, more / "labels", **options)
        assert (scored["cases"], scored["cases_leaked"]) == (len(unseen), sorted(set(names) - set(unseen)))
    scored = medtrain.evaluate("masks", more / "labels", accept=["leaked_case"])
    assert (scored["cases"], scored["cases_also_trained_on"]) == (8, 8 - len(unseen))
    shutil.rmtree(new)
    assert medtrain.evaluate("masks", more / "labels")["cases"] == len(unseen)
    next(Path("masks").glob(".model-*")).unlink()
    medtrain.evaluate("masks", more / "labels", "scores")
    assert "leak_doubt" in Path("scores/findings.json").read_text()


def test_a_stored_run_is_scored_on_what_it_held_out(tmp_path):
    labels = STORED / "data/labelsTr"
    scored = medtrain.evaluate(STORED / "masks", labels, names=STORED / "run")
    assert scored["dice"] == pytest.approx(summary(STORED / "run")["dice"], abs=0.01)
    assert len(scored["cases_leaked"]) == 6
    with pytest.raises(UserError, match="all_leaked"):
        medtrain.evaluate(STORED / "masks/organs_000.nii.gz", labels / "organs_000.nii.gz", names=STORED / "run")

    # The folds of a cross-validation are an ensemble.
    shutil.copytree(STORED / "run", "cv/fold-0")
    assert medtrain.evaluate(STORED / "masks", labels, names="cv")["dice"] == scored["dice"]


def test_a_finished_run_is_scored_again_once_a_leak_is_known(train, tmp_path):
    settings = [f"data.root={write_phantoms(tmp_path / 'data', cases=6)}", "trainer.max_steps=1", "data.folds=2"]
    run = train(*settings)
    fold = json.loads((run / "split.json").read_text())[0]
    (run / "trained_on.json").unlink()
    (run / "cases.csv").write_text(noted := (run / "cases.csv").read_text().replace("\n", ",note\n"))
    Path("subjects.csv").write_text(f"case,subject\n{fold['train'][0]},ann\n{fold['val'][0]},Ann\n")
    train(*settings, "data.subjects=subjects.csv")
    assert (summary(run)["cases"], summary(run)["cases_leaked"]) == (2, fold["val"][:1])
    assert (run / "cases-edited.csv").read_text() == noted


@pytest.mark.parametrize("cut", ["prediction", "reference"])
@pytest.mark.parametrize("labels", ["labels", "d/{case}/{label}.nii"])
def test_neither_side_is_cut_to_the_others_box(cut, labels):
    whole = np.zeros((8, 8, 12), np.uint8)
    whole[2:6, 2:6, 2:10] = 1
    part = nib.Nifti1Image(whole, AFFINE).slicer[::-1, :, 6:]
    for path in map(Path, ("masks/a.nii", "labels/a.nii", "d/a/liver.nii")):
        save(path, whole)
        if (path.parent.name == "masks") == (cut == "prediction"):
            nib.save(part, path)
    assert medtrain.evaluate("masks", labels, settings=["data.resample=true"])["dice"]["mean"] == pytest.approx(2 / 3)


def test_contours_beyond_the_prediction_are_refused_without_their_scan():
    series = save_series(Path("scan"), scan())
    save_rtstruct(Path("labels/a.dcm"), series, {"GTV": [square((1, 1), (3, 3), level) for level in (0, 1, 2)]})
    save(Path("masks/a.nii"), mask((1,))[..., :2])
    with pytest.raises(UserError, match="GTV outside"):
        medtrain.evaluate("masks", "labels")


def test_numbers_are_matched_by_the_models_names_and_never_guessed():
    save(Path("masks/a.nii.gz"), mask((1, 2)))
    save(Path("data/labels/a.nii.gz"), mask((2, 1)))
    Path("data/dataset.json").write_text(json.dumps({"labels": {"liver": 1, "spleen": 2}}))
    for name, [value] in SPLEEN_FIRST.structures.items():
        save(Path(f"d/a/{name}.nii"), (mask() == value).astype(np.uint8))
    with pytest.raises(UserError, match="nothing says which number"):
        medtrain.evaluate("masks", "d/{case}/{label}.nii")

    as_result(Path("masks/a.nii.gz"))
    for labels in ("d/{case}/{label}.nii", "data/labels"):
        assert medtrain.evaluate("masks", labels)["dice"] == {"mean": 1, "liver": 1, "spleen": 1}
    Path("d/a/spleen.nii").rename("d/a/Milz.nii")
    with pytest.raises(UserError, match=r"data\.aliases\.Milz=spleen"):
        medtrain.evaluate("masks", "d/{case}/{label}.nii")
    assert (
        medtrain.evaluate("masks", "d/{case}/{label}.nii", settings=["data.aliases.Milz=spleen"])["dice"]["mean"] == 1
    )


def test_a_result_is_no_label_until_it_is_edited_or_accepted(tmp_path):
    root = make_folders(tmp_path / "data")
    as_result(label := root / "labelsTr/b.nii.gz")
    for use in (lambda: checked(root), lambda: medtrain.evaluate(label.parent, label.parent)):
        with pytest.raises(UserError, match=r"(?s)b\.nii\.gz is an automatic result.*machine_label"):
            use()
    assert len(checked(root, accept=["machine_label"]).cases) == 3
    image = nib.load(label)
    nib.save(nib.Nifti1Image(np.roll(image.dataobj, 1), None, image.header), label)
    assert len(checked(root).cases) == 3


def test_automatic_contours_count_once_approved_and_give_way_to_a_persons(tmp_path):
    contours, path = {"GTV": [square((1, 1), (3, 3), 1)]}, tmp_path / "export/a/auto.dcm"
    series = save_series(path.parent, scan())
    save_rtstruct(path, series, contours)
    automatic = pydicom.dcmread(path)
    automatic.StructureSetROISequence[0].ROIGenerationAlgorithm = "AUTOMATIC"
    automatic.ApprovalStatus = "APPROVED"
    save_dicom(path, automatic)
    assert [case.label for case in checked(tmp_path / "export").cases.values()] == [path]
    automatic.ApprovalStatus = "UNAPPROVED"
    save_dicom(path, automatic)
    with pytest.raises(UserError, match="GTV as automatic and unapproved"):
        checked(tmp_path / "export")
    save_rtstruct(drawn := path.with_name("drawn.dcm"), series, contours)
    assert [case.label for case in checked(tmp_path / "export").cases.values()] == [drawn]
