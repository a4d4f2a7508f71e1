"""The readers on public scans that other software wrote."""

import json

import nibabel as nib
import numpy as np
import pytest
from nifti_files import write_volume

from medtrain.config.schema import DataConfig
from medtrain.datasets.check import check_dataset
from medtrain.errors import UserError
from medtrain.imaging.volumes import ReadOptions, read_image

REFUSED = {
    "nibabel/analyze.hdr": "analyze.img is missing",
    "nibabel/nifti1.hdr": "nifti1.img is missing",
    "nibabel/nifti2.hdr": "nifti2.img is missing",
    "nibabel/row_major.dconn.nii": "CIFTI",
    "nifti-rs/complex/complex32.nii": "complex",
    "nifti-rs/minimal_extended_hdr.nii": "2D image",
    "nifti-rs/rgb/3D.nii": "RGB",
    "nifti-test-data/ATestReferenceImageForReadingAndWriting.nii.gz": "5D array",
}


def test_every_public_file_is_read_right_or_refused_for_the_right_reason(real_data, tmp_path):
    folder = real_data / "nifti-public"
    files = json.loads((folder / "expected.json").read_text())["files"]
    assert set(REFUSED) < set(files)
    for name, expected in files.items():
        if name in REFUSED:
            with pytest.raises(UserError, match=REFUSED[name]):
                read_image([folder / name], ReadOptions())
            continue
        volume = read_image([folder / name], ReadOptions())
        if ".img" in name:
            expected = files[name.replace(".img", ".hdr")]
        repaired = expected["nan_count"] * expected["min"]
        assert volume.voxels.sum(dtype=float) == pytest.approx(expected["nansum"] + repaired, rel=1e-6), name
        canonical = nib.as_closest_canonical(nib.load(folder / name))
        voxels = np.nan_to_num(canonical.get_fdata(), nan=expected["min"]).reshape(*canonical.shape[:3], -1)
        assert np.array_equal(volume.voxels, np.moveaxis(voxels, 3, 0).astype(np.float32)), name
        assert np.allclose(volume.grid.affine, canonical.affine), name

        write_volume(tmp_path / "mask.nii.gz", np.zeros(volume.grid.shape, np.uint8), volume.grid)
        written = nib.load(tmp_path / "mask.nii.gz")
        assert list(written.shape[:3]) == expected["shape"][:3], name
        assert np.allclose(written.affine, expected["affine"]), name


def test_the_48_public_orientations_are_one_image(real_data):
    volumes = [read_image([path], ReadOptions()) for path in (real_data / "nifti-public/niftispace").glob("*.nii.gz")]
    assert len(volumes) == 48
    assert len({(volume.voxels.tobytes(), volume.grid.shape, volume.grid.spacing) for volume in volumes}) == 1


def test_hippocampus_with_its_split_and_subjects(real_data, tmp_path):
    config = DataConfig(
        split=str(real_data / "hippocampus_split.json"), subjects=str(real_data / "hippocampus_subjects.csv")
    )
    dataset = check_dataset(real_data / "Task04_Hippocampus", config, tmp_path, threads=2)
    assert dataset.labels.structures == {"Anterior": (1,), "Posterior": (2,)}
    assert [(len(split.train), len(split.val)) for split in dataset.splits] == [(168, 40)]
    assert (dataset.channel_names, dataset.findings) == (("MRI",), ())


def test_oblique_thick_slices_and_a_ct_with_41_labels(real_data, tmp_path):
    (tmp_path / "cases.csv").write_text(
        "case,image,label\n"
        f"cord,{real_data}/spinal-cord/t2s_uncropped.nii.gz,{real_data}/spinal-cord/t2s_uncropped_gmseg_manual.nii.gz\n"
        f"ct,{real_data}/ct-41-labels/example_ct_sm.nii.gz,{real_data}/ct-41-labels/example_seg.nii.gz\n"
    )
    dataset = check_dataset(tmp_path / "cases.csv", DataConfig(), tmp_path / "cache", threads=2)
    assert dataset.stats["cord"].spacing == (0.5, 0.5, 7.5)
    assert len(dataset.stats["ct"].label_centres) == 41
