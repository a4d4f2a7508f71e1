import gzip
import struct
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
from nifti_files import AFFINE, ORIENTATIONS, SHAPE, mask, patch_header, rotated, save, save_turned, scan, write_volume

from medtrain.errors import UserError
from medtrain.imaging.filenames import case_name, list_volumes
from medtrain.imaging.volumes import ReadOptions, read_image, read_label

OPTIONS = ReadOptions()


def save_with_forms(path, qform, sform):
    image = nib.Nifti1Image(scan(), None)
    image.set_qform(qform, code=0 if qform is None else 1)
    image.set_sform(sform, code=0 if sform is None else 4)
    nib.save(image, path)
    return path


def assert_clean(path, affine=AFFINE):
    volume = read_image([path], OPTIONS)
    assert volume.voxels.dtype == np.float32 and volume.voxels.flags.c_contiguous and volume.voxels.flags.writeable
    np.testing.assert_array_equal(volume.voxels, scan()[None])
    np.testing.assert_allclose(volume.grid.affine, affine, atol=1e-4)
    assert (volume.grid.shape, volume.grid.spacing, volume.notes) == (SHAPE, (0.7, 1.5, 3.0), ())
    return volume


def assert_round_trip(path):
    """The scan, written back as a result, must be the source again to another reader."""
    volume, out = read_image([path], OPTIONS), path.with_name("out.nii.gz")
    write_volume(out, volume.voxels[0].astype(np.uint8), volume.grid)
    source, written = nib.load(path), nib.load(out)
    np.testing.assert_array_equal(written.dataobj, source.dataobj)
    np.testing.assert_array_equal(written.get_qform(), source.get_qform())
    np.testing.assert_array_equal(written.get_sform(), source.get_sform())
    for field in ("qform_code", "sform_code", "xyzt_units"):
        assert written.header[field] == source.header[field]


@pytest.mark.parametrize("affine", [AFFINE, rotated(12, -20, 8)], ids=["straight", "oblique"])
def test_all_48_orientations_read_alike_and_write_back_as_stored(tmp_path, affine):
    for orientation in ORIENTATIONS:
        path = save_turned(tmp_path / "scan.nii", scan(), affine, orientation)
        assert_clean(path, affine)
        assert_round_trip(path)


@pytest.mark.parametrize("affine", [AFFINE, rotated(0, 0, 45)], ids=["straight", "between two axes"])
def test_a_label_or_channel_in_another_orientation_lines_up_with_its_image(tmp_path, affine):
    first = save(tmp_path / "scan.nii", scan(), affine)
    image = read_image([first], OPTIONS)
    for orientation in ORIENTATIONS:
        other = save_turned(tmp_path / "other.nii", scan(), affine, orientation)
        np.testing.assert_array_equal(read_label(other, OPTIONS, on=image.grid).voxels, image.voxels[0])
        np.testing.assert_array_equal(read_image([first, other], OPTIONS).voxels[1], image.voxels[0])


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8"])
def test_every_real_type_in_either_byte_order(tmp_path, dtype, byte_order):
    header = nib.Nifti1Header(endianness=byte_order)
    nib.save(nib.Nifti1Image(scan(), AFFINE, header, dtype=dtype), tmp_path / "a.nii")
    assert nib.load(tmp_path / "a.nii").get_data_dtype() == np.dtype(byte_order + dtype)
    assert_clean(tmp_path / "a.nii")
    label = read_label(tmp_path / "a.nii", OPTIONS).voxels
    assert label.dtype == np.uint8 and np.array_equal(label, scan())


@pytest.mark.parametrize(
    ("kind", "name"),
    [(nib.Nifti2Image, "a.nii.gz"), (nib.Nifti1Pair, "a.hdr"), (nib.Nifti1Pair, "a.img.gz"), (nib.Nifti2Pair, "a.img")],
)
def test_nifti2_and_pairs(tmp_path, kind, name):
    nib.save(kind(scan(), AFFINE), tmp_path / name)
    assert_clean(tmp_path / name)
    assert_round_trip(tmp_path / name)


@pytest.mark.parametrize(("saved", "name"), [("a.nii", "b.nii.gz"), ("a.nii.gz", "b.nii"), ("a.nii.gz", "é.1.Nii.GZ")])
def test_content_decides_and_not_the_extension(tmp_path, saved, name):
    assert_clean(save(tmp_path / saved, scan()).rename(tmp_path / name))


@pytest.mark.parametrize("forms", [(AFFINE, None), (None, AFFINE), (AFFINE, AFFINE + np.diag([1e-5, 0, 0, 0]) / 100)])
def test_qform_or_sform_alone_or_agreeing(tmp_path, forms):
    assert_clean(save_with_forms(tmp_path / "a.nii", *forms))
    assert_round_trip(tmp_path / "a.nii")


@pytest.mark.parametrize("shear", [0.03, 0.5])
def test_a_sheared_sform_does_not_disagree_with_its_qform(tmp_path, shear):
    sheared = AFFINE.copy()
    sheared[1, 2] = shear
    volume = read_image([save_with_forms(tmp_path / "a.nii", sheared, sheared)], OPTIONS)
    np.testing.assert_allclose(volume.grid.affine, sheared, atol=1e-6)


@pytest.mark.parametrize("change", [np.diag([-1, 1, 1, 1]), nib.affines.from_matvec(np.eye(3), [0, 9, 0])])
def test_forms_that_disagree_need_a_choice(tmp_path, change):
    path = save_with_forms(tmp_path / "a.nii", AFFINE, change @ AFFINE)
    with pytest.raises(UserError, match=r"a\.nii has a qform and an sform that disagree.*data\.affine=qform"):
        read_image([path], OPTIONS)
    np.testing.assert_allclose(read_image([path], ReadOptions("qform")).grid.affine, AFFINE, atol=1e-5)
    by_sform = read_image([path], ReadOptions("sform")).grid.affine
    np.testing.assert_allclose(by_sform, nib.as_closest_canonical(nib.load(path)).affine)


def test_a_damaged_or_absent_transform_is_noted(tmp_path):
    damaged = patch_header(save_with_forms(tmp_path / "a.nii", AFFINE, AFFINE), srow_x=0)
    assert "the qform, is used" in read_image([damaged], OPTIONS).notes[0].text
    bare = read_image([save_with_forms(tmp_path / "b.nii", None, None)], OPTIONS)
    assert "neither qform nor sform" in bare.notes[0].text
    np.testing.assert_array_equal(bare.voxels[0], scan()[::-1])


@pytest.mark.parametrize(("unit", "per_mm"), [("meter", 1e-3), ("micron", 1e3)])
def test_other_units_become_millimetres_and_are_written_back(tmp_path, unit, per_mm):
    image = nib.Nifti1Image(scan(), np.diag([per_mm] * 3 + [1]) @ AFFINE)
    image.header.set_xyzt_units(unit, "sec")
    nib.save(image, tmp_path / "a.nii")
    grid = assert_clean(tmp_path / "a.nii").grid
    assert_round_trip(tmp_path / "a.nii")
    for affine in (image.affine, AFFINE):
        assert read_label(save(tmp_path / "no_unit.nii", mask(), affine), OPTIONS, on=grid).grid.spacing == grid.spacing


@pytest.mark.parametrize("ones", [(1,), (1, 1)])
def test_trailing_singleton_axes(tmp_path, ones):
    assert_clean(save(tmp_path / "a.nii", scan().reshape(*SHAPE, *ones)))
    assert_round_trip(tmp_path / "a.nii")


@pytest.mark.parametrize("channel_axes", [(2,), (1, 2)])
def test_one_file_can_hold_the_channels(tmp_path, channel_axes):
    stacked = np.stack([scan(0), scan(1)], axis=-1)
    volume = read_image([save(tmp_path / "a.nii", stacked.reshape(*SHAPE, *channel_axes))], OPTIONS)
    np.testing.assert_array_equal(volume.voxels, [scan(0), scan(1)])
    write_volume(tmp_path / "mask.nii.gz", mask() > 0, volume.grid)
    np.testing.assert_array_equal(nib.load(tmp_path / "mask.nii.gz").dataobj, mask() > 0)


def test_probabilities_get_a_fourth_axis_and_the_same_bytes_every_time(tmp_path):
    path = save_turned(tmp_path / "a.nii", scan(), AFFINE, ORIENTATIONS[29])
    image = read_image([patch_header(path, descrip=b"Jane Doe")], OPTIONS)
    for name in ("one.nii.gz", "two.nii.gz"):
        write_volume(tmp_path / name, np.concatenate([image.voxels, -image.voxels]).astype(np.float16), image.grid)
    np.testing.assert_array_equal(nib.load(tmp_path / "one.nii.gz").dataobj[..., 1], -nib.load(path).get_fdata())
    content = (tmp_path / "one.nii.gz").read_bytes()
    assert content == (tmp_path / "two.nii.gz").read_bytes() and struct.unpack("<I", content[4:8]) == (0,)
    assert b"Jane" not in gzip.decompress(content)


def test_slope_and_intercept(tmp_path):
    assert_clean(patch_header(save(tmp_path / "a.nii", scan() * 2 - 20), scl_slope=0.5, scl_inter=10))
    assert_clean(patch_header(save(tmp_path / "a.nii", scan()), scl_slope=0, scl_inter=10))
    label = patch_header(save(tmp_path / "b.nii", mask((42, 84))), scl_slope=6 / 255, scl_inter=0)
    assert nib.load(label).get_fdata().max() == pytest.approx(1.976, abs=1e-3)
    np.testing.assert_array_equal(read_label(label, OPTIONS).voxels, mask((1, 2)))


def test_labels_keep_large_and_negative_values(tmp_path):
    label = mask((205, 850, -1))
    np.testing.assert_array_equal(read_label(save(tmp_path / "a.nii", label.astype("f4")), OPTIONS).voxels, label)


def test_a_few_missing_voxels_are_repaired_and_reported(tmp_path):
    voxels = scan().astype(np.float32) - 1000
    voxels[0, 0, :2] = np.nan, np.inf
    image = read_image([save(tmp_path / "a.nii", voxels)], OPTIONS)
    np.testing.assert_array_equal(image.voxels[0], np.where(np.isfinite(voxels), voxels, np.nanmin(voxels)))
    assert "a.nii has 2 NaN" in image.notes[0].text
    label = read_label(save(tmp_path / "b.nii", np.where(np.isnan(voxels), np.nan, mask())), OPTIONS)
    assert np.array_equal(label.voxels, mask()) and "b.nii has 1 NaN" in label.notes[0].text


def test_an_affine_that_differs_by_rounding_is_the_same_grid(tmp_path):
    affine = rotated(12, -20, 8)
    grid = read_image([save(tmp_path / "a.nii", scan(), affine)], OPTIONS).grid
    label = read_label(save(tmp_path / "b.nii", mask(), affine.round(3)), OPTIONS, on=grid)
    np.testing.assert_array_equal(label.voxels, mask())


@pytest.mark.parametrize(
    ("voxels", "affine", "cause"),
    [
        (mask(), nib.affines.from_matvec(np.eye(3), [50, 0, 0]) @ AFFINE, "another grid.*50 mm away"),
        (mask(), nib.affines.from_matvec(np.eye(3), [0.35, 0, 0]) @ AFFINE, "another grid.*0.35 mm away"),
        (mask(), AFFINE @ np.diag([1, 1, 2, 1]), "another grid.*0.7×1.5×6 mm"),
        (mask()[1:], AFFINE, "another grid.*4×6×7 voxels"),
        (mask() / 2, AFFINE, "fractional label value 0.5"),
        (mask() * 1e20, AFFINE, "too large for a label"),
        (np.where(mask(), 1, np.nan), AFFINE, "too many to repair"),
        (np.stack([mask()] * 2, axis=-1), AFFINE, "2 channels"),
    ],
)
def test_bad_labels_are_refused(tmp_path, voxels, affine, cause):
    grid = read_image([save(tmp_path / "a.nii", scan())], OPTIONS).grid
    with pytest.raises(UserError, match=rf"label\.nii.*{cause}"):
        read_label(save(tmp_path / "label.nii", voxels, affine), OPTIONS, on=grid)


@pytest.mark.parametrize(
    ("voxels", "fields", "cause"),
    [
        (scan().astype(np.complex64), {}, "complex"),
        (np.zeros(SHAPE, [(colour, "u1") for colour in "RGB"]), {}, "RGB"),
        (scan()[0], {}, "2D image"),
        (np.zeros((*SHAPE, 2, 2)), {}, "5D array"),
        (np.full(SHAPE, np.nan), {}, "too many to repair"),
        (scan(), {"datatype": 77}, "data type 77"),
        (scan(), {"dim": [3, 5, -6, 7, 1, 1, 1, 1]}, "damaged header"),
        (scan(), {"vox_offset": np.nan}, "damaged header"),
        (scan(), {"srow_y": np.nan}, "damaged affine"),
        (scan(), {"magic": b""}, "Analyze"),
        (scan(), {"dim": [3, 30000, 30000, 30000, 1, 1, 1, 1]}, "limit of 2,147,483,648.*data.max_voxels"),
        (scan(), {"dim": [3, 1000, 1000, 1000, 1, 1, 1, 1]}, "truncated"),
    ],
)
def test_what_is_no_scan_is_refused_without_allocating_its_size(tmp_path, voxels, fields, cause):
    path = patch_header(save(tmp_path / "a.nii", voxels), **fields)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=rf"a\.nii .*{cause}"):
            read_image([path], OPTIONS)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("a.nii", lambda content: content[:-1], "truncated"),
        ("a.nii", lambda content: content[:100], "truncated"),
        ("a.nii.gz", lambda content: content[:-4], "truncated"),
        ("a.nii.gz", lambda content: content[:-8] + bytes(4) + content[-4:], "damaged"),
        ("a.nii", lambda content: b"", "empty"),
        ("a.nii", lambda content: b"<html>Not found</html>", "not a NIfTI"),
        ("a.nii", lambda content: b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
    ],
)
def test_damaged_files_are_refused(tmp_path, name, damage, cause):
    path = save(tmp_path / name, scan())
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=f"{name} is .*{cause}"):
        read_image([path], OPTIONS)


def test_any_damage_to_a_header_gives_a_volume_or_a_message(tmp_path):
    content = save_with_forms(tmp_path / "a.nii", AFFINE, AFFINE).read_bytes()
    random, refused = np.random.default_rng(0), 0
    for _ in range(500):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[random.integers(0, 348, 6)] = random.choice([0, 127, 128, 255], 6)
        (tmp_path / "a.nii").write_bytes(damaged)
        try:
            assert np.isfinite(read_image([tmp_path / "a.nii"], ReadOptions("sform")).voxels).all()
        except UserError:
            refused += 1
    assert 0 < refused < 500


def test_listing_skips_clutter_and_gives_a_pair_once(tmp_path):
    kept = ["A.1.NII.GZ", "b.hdr", "lonely.img", "é.nii"]
    for name in [*kept, "b.img", "._b.hdr", ".DS_Store", "Thumbs.db", "c.nii.gz.part", "c.json"]:
        (tmp_path / name).touch()
    (tmp_path / "folder.nii").mkdir()
    assert [path.name for path in list_volumes(tmp_path)] == kept
    assert [case_name(path) for path in list_volumes(tmp_path)] == ["A.1", "b", "lonely", "é"]
