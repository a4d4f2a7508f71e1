"""NRRD, MetaImage and MGZ as SimpleITK and nibabel write them, 3D Slicer's segmentations, and resampling."""

import sys

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from nifti_files import AFFINE, ORIENTATIONS, SHAPE, mask, rotated, save, save_turned, scan

from medtrain.errors import UserError
from medtrain.imaging.filenames import case_name, list_volumes, skipped_images
from medtrain.imaging.formats.registry import volume_files
from medtrain.imaging.labels import LabelSet
from medtrain.imaging.masks import Legend, MaskFile, open_masks, paint
from medtrain.imaging.volumes import ReadOptions, read_grid, read_image, read_label, write_mask

OPTIONS = ReadOptions()
NAMES = ["a.nrrd", "b.nhdr", "c.mha", "d.mhd", "e.mgz"]
LABELS = LabelSet({"Leber ä": (1,), "spleen": (300,)}, (1, 300))


def converted(source, name, compressed=False):
    path = source.with_name(name)
    if name.endswith("mgz"):
        image = nib.load(source)
        nib.save(nib.MGHImage(np.asarray(image.dataobj), image.affine), path)
    else:
        sitk.WriteImage(sitk.ReadImage(source), path, compressed)
    return path


@pytest.mark.parametrize("name", NAMES)
def test_every_orientation_reads_like_nifti_and_its_result_overlays(tmp_path, name):
    affine = rotated(12, -20, 8)
    for index, orientation in enumerate(ORIENTATIONS):
        source = save_turned(tmp_path / "scan.nii", scan(), affine, orientation)
        volume = read_image([converted(source, name, compressed=index % 2 == 1)], OPTIONS)
        np.testing.assert_array_equal(volume.voxels[0], scan())
        np.testing.assert_allclose(volume.grid.affine, affine, atol=1e-4)
        assert (volume.grid.spacing, volume.notes) == ((0.7, 1.5, 3.0), ())

        write_mask(tmp_path / "out.nii.gz", scan(), volume.grid, LABELS, "nifti")
        write_mask(tmp_path / "out.nrrd", scan(), volume.grid, LABELS, "nrrd")
        expected = sitk.ReadImage(source)
        for written in map(sitk.ReadImage, (tmp_path / "out.nii.gz", tmp_path / "out.nrrd")):
            np.testing.assert_array_equal(sitk.GetArrayViewFromImage(written), sitk.GetArrayViewFromImage(expected))
            for part in (sitk.Image.GetOrigin, sitk.Image.GetDirection, sitk.Image.GetSpacing):
                np.testing.assert_allclose(part(written), part(expected), atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_channels_limit_and_truncation(tmp_path, name):
    stacked = save(tmp_path / "two.nii", np.stack([scan(0), scan(1)], axis=-1))
    np.testing.assert_array_equal(read_image([converted(stacked, name)], OPTIONS).voxels, [scan(0), scan(1)])
    for compressed in (False, True):
        path = converted(save(tmp_path / "scan.nii", scan()), name, compressed)
        with pytest.raises(UserError, match=r"claims 5×6×7.* limit of 200"):
            read_grid(path, ReadOptions(max_voxels=200))
        voxels = volume_files(path)[-1]
        voxels.write_bytes(voxels.read_bytes()[:-60])
        with pytest.raises(UserError, match="truncated"):
            read_image([path], OPTIONS)
        if voxels != path:
            voxels.unlink()
            with pytest.raises(UserError, match=f"has its voxels in '{voxels.name}'"):
                read_image([path], OPTIONS)


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
def test_components_of_a_voxel_are_channels(tmp_path, name):
    images = [sitk.ReadImage(save(tmp_path / f"{seed}.nii", scan(seed))) for seed in (0, 1)]
    sitk.WriteImage(sitk.Compose(images), tmp_path / name)
    np.testing.assert_array_equal(read_image([tmp_path / name], OPTIONS).voxels, [scan(0), scan(1)])


def test_the_space_and_unit_of_a_nrrd(tmp_path):
    path = tmp_path / "a.nrrd"
    header = {"space": "RAS", "space directions": AFFINE[:3, :3] / 10, "space origin": AFFINE[:3, 3] / 10}
    nrrd.write(str(path), scan(), header | {"space units": ["cm"] * 3})
    np.testing.assert_allclose(read_grid(path, OPTIONS).affine, AFFINE)
    nrrd.write(str(path), scan(), {"spacings": [1, 2, 3]})
    volume = read_image([path], OPTIONS)
    assert "taken as LPS" in volume.notes[0].text and volume.grid.spacing == (1, 2, 3)
    np.testing.assert_array_equal(volume.voxels[0], scan()[::-1, ::-1])


def test_a_missing_library_gives_its_install_command(tmp_path, monkeypatch):
    path = converted(save(tmp_path / "scan.nii", scan()), "a.mha")
    monkeypatch.setitem(sys.modules, "SimpleITK", None)
    with pytest.raises(UserError, match=r"pip install 'medtrain\[metaimage\]'"):
        read_image([path], OPTIONS)


def test_listing_prefers_nifti_and_names_what_it_cannot_read(tmp_path):
    for name in ["a.nii.gz", "a.nrrd", "b.seg.nrrd", "c.mhd", "c.raw", "d.mnc"]:
        (tmp_path / name).touch()
    assert [(file.name, case_name(file)) for file in list_volumes(tmp_path)] == [
        ("a.nii.gz", "a"),
        ("b.seg.nrrd", "b"),
        ("c.mhd", "c"),
    ]
    assert "cannot be read: d.mnc" in skipped_images(tmp_path)[0]


def painted(path, labels, grid, options=OPTIONS):
    return paint(open_masks([MaskFile(path)], options), Legend(labels), grid)


@pytest.mark.parametrize("labels", [LABELS, LabelSet({"whole": (1, 300), "core": (300,)}, (1, 300))])
def test_a_nrrd_result_carries_its_names_and_regions(tmp_path, labels):
    grid = read_grid(save_turned(tmp_path / "scan.nii", scan(), AFFINE, ORIENTATIONS[29]), OPTIONS)
    write_mask(tmp_path / "out.nrrd", mask((1, 300)).astype(np.uint16), grid, labels, "nrrd")
    image = sitk.ReadImage(tmp_path / "out.nrrd")
    assert [image.GetMetaData(f"Segment{n}_Name") for n in (0, 1)] == list(labels.structures)
    assert "AUTOMATIC" in image.GetMetaData("Segment0_Tags")
    np.testing.assert_array_equal(painted(tmp_path / "out.nrrd", labels, grid).volume.voxels, mask((1, 300)))


def test_cropped_slicer_segments_are_matched_by_name_in_both_versions_of_the_format(tmp_path):
    grid, path = read_grid(save(tmp_path / "scan.nii", scan()), OPTIONS), tmp_path / "a.seg.nrrd"
    labels, crop = LabelSet({"liver": (1,), "spleen": (2,)}, (1, 2)), np.s_[:2, 1:3, 2:5]
    modern = {"space": "RAS", "space directions": AFFINE[:3, :3], "space origin": (AFFINE @ [0, 1, 2, 1])[:3]}
    modern |= {"Segment0_Name": "Spleen", "Segment0_LabelValue": 1, "Segment1_Name": "Liver", "Segment1_LabelValue": 7}
    modern |= {"Segmentation_ReferenceImageExtentOffset": "0 1 2", "Segmentation_Extent": "0 1 1 2 2 4"}
    nrrd.write(str(path), mask((7, 1))[crop], modern)
    np.testing.assert_array_equal(painted(path, labels, grid).volume.voxels, mask())

    legacy = {"space dimension": 4, "space directions": np.diag([0.7, 1.5, 3, 1]), "space origin": [-10, 20, 5, 0]}
    legacy |= {"Segment0_Name": "spleen", "Segment1_Name": "liver", "Segmentation_Extent": "0 1 1 2 2 4"}
    nrrd.write(str(path), np.stack([mask()[crop] == 2, mask()[crop] == 1], axis=-1).astype(np.uint8), legacy)
    np.testing.assert_array_equal(painted(path, labels, grid).volume.voxels, mask())


def test_another_grid_is_resampled_only_when_asked(tmp_path):
    first, resampling = save(tmp_path / "ct.nii", scan()), ReadOptions(resample=True)
    coarse = nib.affines.from_matvec(np.diag([-2.0, 4, 5]), [-4, 16, 0])
    ramp = nib.affines.apply_affine(coarse, np.moveaxis(np.indices((6, 6, 7)), 0, -1)) @ [1, 2, 3]
    pet = save(tmp_path / "pet.nii", ramp, coarse)
    with pytest.raises(UserError, match=r"another grid.*data\.resample=true"):
        read_image([first, pet], OPTIONS)
    image = read_image([first, pet], resampling)
    world = nib.affines.apply_affine(AFFINE, np.moveaxis(np.indices(SHAPE), 0, -1))
    np.testing.assert_allclose(image.voxels[1], world @ [1, 2, 3], atol=1e-3)

    fine = AFFINE @ nib.affines.from_matvec(np.eye(3) / 3, [-1 / 3] * 3)
    label = save(tmp_path / "mask.nii", np.kron(mask()[:3], np.ones((3, 3, 3), np.int16)), fine)
    np.testing.assert_array_equal(read_label(label, resampling, on=image.grid).voxels, mask())
    far = save(tmp_path / "far.nii", mask(), nib.affines.from_matvec(np.eye(3), [500, 0, 0]))
    with pytest.raises(UserError, match="wholly outside"):
        read_label(far, resampling, on=image.grid)
