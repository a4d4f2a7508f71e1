"""The bundle's own reader finds, reads and refuses what medtrain's does."""

import nibabel as nib
import numpy as np
import pytest
from exported_runs import save_noise
from nifti_files import AFFINE, save, scan

from medtrain.datasets.layouts import find_inputs
from medtrain.errors import UserError
from medtrain.export.scripts.cases import find_cases
from medtrain.export.scripts.volumes import read_scan, write_mask
from medtrain.imaging.filenames import list_volumes
from medtrain.imaging.nifti import ReadOptions, read_image, write_volume


def assert_read_alike(path, affine=None):
    ours, theirs = read_scan([path], affine), read_image([path], ReadOptions(affine))
    np.testing.assert_array_equal(ours.voxels, theirs.voxels, err_msg=path.name)
    assert ours.spacing == theirs.grid.spacing, path.name
    return ours, theirs


def test_the_public_test_files_are_read_and_written_alike(real_data, tmp_path):
    folders = [path for path in (real_data / "nifti-public").rglob("") if path.is_dir()]
    read = 0
    for path in (path for folder in folders for path in list_volumes(folder)):
        try:
            read_image([path], ReadOptions())
        except UserError:
            with pytest.raises(
                (ValueError, OSError, nib.spatialimages.HeaderDataError, nib.filebasedimages.ImageFileError)
            ):
                read_scan([path], None)
            continue
        ours, theirs = assert_read_alike(path)
        mask = (ours.voxels[0] > ours.voxels[0].mean()).astype(np.uint8)
        write_mask(tmp_path / "ours.nii.gz", mask, ours)
        write_volume(tmp_path / "theirs.nii.gz", mask, theirs.grid)
        found, expected = nib.load(tmp_path / "ours.nii.gz"), nib.load(tmp_path / "theirs.nii.gz")
        assert found.header.binaryblock == expected.header.binaryblock, path.name
        np.testing.assert_array_equal(found.dataobj, expected.dataobj, err_msg=path.name)
        read += 1
    assert read > 48


def test_metres_and_missing_voxels_are_read_alike(tmp_path):
    voxels = scan().astype(np.float32)
    voxels[0, :2, 0] = np.nan, np.inf
    image = nib.Nifti1Image(voxels, np.diag([1e-3, 1e-3, 1e-3, 1]) @ AFFINE)
    image.header.set_xyzt_units("meter")
    nib.save(image, tmp_path / "a.nii")
    assert assert_read_alike(tmp_path / "a.nii")[0].spacing == (0.7, 1.5, 3)


def test_transforms_that_disagree_need_a_choice(tmp_path):
    image = nib.Nifti1Image(scan(), AFFINE)
    image.set_qform(np.diag([-1, 1, 1, 1]), code=1, update_affine=False)
    image.header.set_sform(AFFINE, code=1)
    nib.save(nib.Nifti1Image(scan(), None, image.header), tmp_path / "a.nii")
    with pytest.raises(ValueError, match="--affine qform"):
        read_scan([tmp_path / "a.nii"], None)
    assert assert_read_alike(tmp_path / "a.nii", "qform")[0].spacing == (1, 1, 1)
    assert assert_read_alike(tmp_path / "a.nii", "sform")[0].spacing == (0.7, 1.5, 3)


def test_channels_on_different_grids_are_refused(tmp_path):
    shifted = AFFINE + np.eye(4, k=3)
    with pytest.raises(ValueError, match="different grids"):
        read_scan([save(tmp_path / "a.nii", scan()), save(tmp_path / "b.nii", scan(), shifted)], None)


@pytest.mark.parametrize(
    ("names", "channels"),
    [(["a_0000", "b.v2"], 1), (["a_0000", "a_0001"], 2), (["case_0000", "case_0001", "case_0007"], 1)],
)
def test_files_are_grouped_into_the_same_cases(tmp_path, names, channels):
    for name in names:
        save_noise(tmp_path / f"{name}.nii.gz", (3, 3, 3))
    assert find_cases(tmp_path, channels) == {
        case.name: list(case.images) for case in find_inputs([tmp_path], channels)
    }


def test_two_scans_of_one_name_are_refused(tmp_path):
    for name in ("a.nii", "a_0000.nii.gz"):
        save_noise(tmp_path / name, (3, 3, 3))
    with pytest.raises(SystemExit, match="would be written as a"):
        find_cases(tmp_path, 1)
