"""Masks per structure: their names, their overlaps, and those that were not drawn."""

import numpy as np
import pytest
from dicom_files import save_rtstruct, save_series, square
from nifti_files import SHAPE, checked, make_folders, mask, save, save_scan, scan

from medtrain.datasets.references import read_reference
from medtrain.errors import UserError
from medtrain.imaging.labels import LabelSet
from medtrain.imaging.structure_names import structure_key
from medtrain.imaging.volumes import ReadOptions, read_grid

PATTERNS = {"images": {"CT": "{case}/ct.nii"}, "masks": "{case}/{label}.nii"}


def slab(start, stop):
    voxels = np.zeros(SHAPE, np.uint8)
    voxels[start:stop] = 255
    return voxels


def make(root, **structures):
    for case in "abc":
        save_scan(root / case / "ct.nii")
        for name, voxels in structures.items():
            save(root / case / f"{name}.nii", voxels)
    return root


def reference(dataset, name="a"):
    case = dataset.cases[name]
    return read_reference(case, ReadOptions(), read_grid(case.images[0], ReadOptions())).voxels


def test_files_columns_and_channels_give_one_label_volume(tmp_path):
    root = make(tmp_path / "d", liver=(mask() == 1) * 1.0, spleen=(mask() == 2).astype(np.uint8))
    (root / "cases.csv").write_text(
        "image,label_liver,spleen_mask\n" + "".join(f"{c}/ct.nii,{c}/liver.nii,{c}/spleen.nii\n" for c in "abc")
    )
    for dataset in (checked(root, **PATTERNS), checked(root / "cases.csv")):
        assert dataset.labels == LabelSet({"liver": (1,), "spleen": (2,)}, (1, 2))
        np.testing.assert_array_equal(reference(dataset), mask())
    chosen = checked(root, **PATTERNS, labels={"Spleen": 7})
    np.testing.assert_array_equal(reference(chosen), mask((0, 7)))
    assert chosen.stats["a"].digest != dataset.stats["a"].digest

    hot = make_folders(tmp_path / "hot")
    for name, values in (("a", (0, 1, 2)), ("b", (1, 2))):
        save(hot / f"labelsTr/{name}.nii.gz", np.stack([mask() == value for value in values], axis=-1).astype(np.uint8))
    save(hot / "labelsTr/c.nii.gz", mask((4, 9)))
    dataset = checked(hot, labels={"x": 4, "y": 9})
    np.testing.assert_array_equal([reference(dataset, name) for name in "abc"], [mask((4, 9))] * 3)
    with pytest.raises(UserError, match="has 2 channels besides any for the background, and there are 3 labels"):
        checked(hot, labels={"x": 4, "y": 9, "z": 10})

    save(root / "b/liver.nii", mask())
    with pytest.raises(UserError, match=r"b/liver\.nii has the values 1, 2"):
        checked(root, **PATTERNS)


def test_overlaps_become_regions_that_a_prediction_can_show_or_follow_an_order(tmp_path):
    masks = {"liver": slab(0, 3), "a_tumour": slab(1, 2), "vein": slab(2, 4)}
    root = make(tmp_path / "d", **masks)
    dataset = checked(root, **PATTERNS)
    labels, voxels = dataset.labels, reference(dataset)
    assert voxels[:, 0, 0].tolist() == [2, 1, 4, 3, 0]
    assert sum("overlap" in str(finding) for finding in dataset.findings) == 1
    assert dataset.stats["a"].label_voxels == dict.fromkeys(range(5), 42)
    for name, values in labels.structures.items():
        np.testing.assert_array_equal(np.isin(voxels, values), masks[name] > 0)
    perfect = np.stack([masks[name] / 255 for name in labels.structures])
    np.testing.assert_array_equal(LabelSet.from_json(labels.to_json()).decode(perfect, "sigmoid"), voxels)

    ordered = checked(root, **PATTERNS, mask_order=["vein", "liver", "a_tumour"])
    assert reference(ordered)[:, 0, 0].tolist() == [2, 1, 2, 3, 0] and not ordered.labels.has_regions
    with pytest.raises(UserError, match=r"mask_order names 'livre'.*'liver'"):
        checked(root, **PATTERNS, mask_order=["livre"])


def test_a_structure_that_is_not_drawn_needs_a_word_from_the_user(tmp_path):
    root = make(tmp_path / "d", liver=slab(0, 1), spleen=slab(2, 3))
    (root / "b/spleen.nii").unlink()
    save(root / "c/spleen.nii", slab(0, 0))
    with pytest.raises(UserError, match=r"(?s)spleen is not drawn in 1 case: b\..*data\.undrawn=unknown"):
        checked(root, **PATTERNS)
    assert [case.unknown for case in checked(root, **PATTERNS, undrawn="unknown").cases.values()] == [
        (),
        ("spleen",),
        (),
    ]
    assert not any(case.unknown for case in checked(root, **PATTERNS, undrawn="background").cases.values())

    maps = make_folders(tmp_path / "maps")
    save(maps / "labelsTr/b.nii.gz", mask((1,)))
    assert [case.unknown for case in checked(maps, undrawn="unknown").cases.values()] == [(), ("label_2",), ()]
    assert not any(case.unknown for case in checked(maps).cases.values())


def test_spellings_and_aliases(tmp_path):
    assert len({structure_key(name) for name in ("Parotid_L", "lt parotid", "LeftParotid", "PAROTID (L)")}) == 1
    assert (
        len(
            {structure_key(name) for name in ("Parotid_L", "Parotid_R", "Parotid", "PTV5", "PTV+5", "PTV 5.4", "PTV54")}
        )
        == 7
    )
    boxes = [[square((0, 0), (2, 2), level)] for level in range(3)]
    for case, names in {"a": ("Parotid_L", "GTV1", "GTV2"), "b": ("lt parotid", "Tumor", "Couch")}.items():
        series = save_series(tmp_path / "d" / case, scan(ord(case)))
        save_rtstruct(tmp_path / "d" / case / "RS.dcm", series, dict(zip(names, boxes, strict=True)) | {"Lens": []})
    labels = {"LeftParotid": 1, "gtv": 2}
    with pytest.raises(UserError, match=r"(?s)gtv is not drawn in 2 cases.*GTV1.*Tumor.*data\.aliases"):
        checked(tmp_path / "d", labels=labels)
    dataset = checked(tmp_path / "d", labels=labels, aliases={"GTV": ["gtv?", "tumor"]})
    assert [reference(dataset, case)[0, 0, :4].tolist() for case in "ab"] == [[1, 2, 2, 0], [1, 2, 0, 0]]
    assert any("GTV1, GTV2, which together are read as gtv" in warning for warning in map(str, dataset.findings))
