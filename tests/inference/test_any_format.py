"""From patterns and DICOM through `train`, `predict` and `evaluate`."""

import csv
import json
import shutil

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from dicom_files import save_series
from nifti_files import AFFINE, ORIENTATIONS, save, turned

import medtrain
from medtrain import cli
from medtrain.errors import UserError

ON_A_CPU = {"device": "cpu", "threads": 1}
PATTERNS = ["data.images.CT={case}/ct.nii", "data.masks={case}/masks/{label}.nii"]


def phantom(seed):
    """A liver with a tumour inside it."""
    liver, tumour = np.zeros((2, 16, 17, 18), np.uint8)
    liver[2:12, 3 + seed : 13, 2:11], tumour[4:9, 7:11, 4:9] = 1, 1
    noise = np.random.default_rng(seed).integers(0, 20, liver.shape)
    return (100.0 * (liver + tumour) + noise).astype(np.int16), {"liver": liver, "tumour": tumour}


def dice(folder):
    return json.loads((folder / "summary.json").read_text())["dice"]


def test_every_format_in_gives_one_mask_and_every_format_out_one_score(tmp_path, train):
    root = tmp_path / "d"
    for seed in range(4):
        image, masks = phantom(seed)
        save(root / f"p{seed}/ct.nii", image)
        for name, voxels in masks.items():
            save(root / f"p{seed}/masks/{name}.nii", voxels)
    run = train(f"data.root={root}", *PATTERNS, "trainer.max_steps=60", "optimizer.lr=0.02")

    # The run remembers its patterns, for a whole root as for one case's folder.
    expected = np.asarray(nib.load(medtrain.predict(run, root / "p0", tmp_path / "masks", **ON_A_CPU)["p0"]).dataobj)
    assert set(np.unique(expected)) == {0, 1, 2}
    scores = ["--names", str(run), "--only-predicted", "--accept=all_leaked", "--out", str(tmp_path / "scores")]
    assert cli.run(["evaluate", str(tmp_path / "masks"), str(root), *scores]) == 0
    from_nifti = dice(tmp_path / "scores")

    series = tmp_path / "series"
    save_series(series, *turned(phantom(0)[0], AFFINE, ORIENTATIONS[29]))
    others = [tmp_path / "a.nrrd", tmp_path / "b.mha"]
    for path in others:
        sitk.WriteImage(sitk.ReadImage(root / "p0/ct.nii"), path)
    nib.save(nib.MGHImage(phantom(0)[0], AFFINE), tmp_path / "c.mgz")
    written = medtrain.predict(run, [*others, tmp_path / "c.mgz", series], tmp_path / "each", **ON_A_CPU)
    assert len(written) == 4
    for path in written.values():
        np.testing.assert_array_equal(nib.as_closest_canonical(nib.load(path)).dataobj, expected)

    manifest = tmp_path / "cases.csv"
    manifest.write_text("case,image,label_liver,label_tumour\nx,series,d/p0/masks/liver.nii,d/p0/masks/tumour.nii\n")
    for kind, name in (("nrrd", "x.nrrd"), ("seg", "x.dcm"), ("rtstruct", "x.dcm")):
        out = tmp_path / kind
        assert medtrain.predict(run, manifest, out, format=kind, **ON_A_CPU) == {"x": out / name}
        assert cli.run(["evaluate", str(out), str(manifest), *scores]) == 0
        assert dice(tmp_path / "scores") == from_nifti
        # A result that is kept is read back for its row in review.csv. Only the network knew its expected Dice.
        [row] = csv.DictReader((out / "review.csv").read_text(encoding="utf-8-sig").splitlines())
        (out / "review.csv").unlink()
        medtrain.predict(run, manifest, out, format=kind, skip_existing=True, **ON_A_CPU)
        [read_back] = csv.DictReader((out / "review.csv").read_text(encoding="utf-8-sig").splitlines())
        assert read_back == row | dict.fromkeys(["expected_dice", "doubt", "removed_ml"], "")

    medtrain.predict(run, manifest, tmp_path / "seg", format="rtstruct", skip_existing=True, **ON_A_CPU)
    assert pydicom.dcmread(tmp_path / "seg/x.dcm").Modality == "RTSTRUCT"
    (tmp_path / "inbox").mkdir()
    shutil.make_archive(tmp_path / "inbox/study", "zip", series)
    coded = {"format": "rtstruct", "settings": ["data.codes.tumour.rt_type=CTV"]}
    [result] = medtrain.predict(run, tmp_path / "inbox", tmp_path / "coded", **coded, **ON_A_CPU).values()
    types = [each.RTROIInterpretedType for each in pydicom.dcmread(result).RTROIObservationsSequence]
    assert (result.name, types) == ("study.dcm", ["ORGAN", "CTV"])
    with pytest.raises(UserError, match="is not DICOM"):
        medtrain.predict(run, others[0], tmp_path / "refused", format="seg", **ON_A_CPU)
    renamed = medtrain.predict(
        run,
        root,
        tmp_path / "other",
        settings=["data.images.CT={case}/masks/liver.nii"],
        accept="mask_as_scan",
        **ON_A_CPU,
    )
    assert list(renamed) == ["p0", "p1", "p2", "p3"]
