import shutil

import numpy as np
import pydicom
import pytest
from dicom_files import PATIENT, edit, item, save_dicom, save_series
from nifti_files import AFFINE, ORIENTATIONS, rotated, scan, turned
from pydicom import uid

from medtrain.errors import UserError
from medtrain.imaging.volumes import ReadOptions, read_grid, read_image

OPTIONS = ReadOptions()
ACROSS = [0, 1, 0, 0, 0, -1]


def assert_reads(path, affine=AFFINE, voxels=None):
    volume = read_image([path], OPTIONS)
    np.testing.assert_array_equal(volume.voxels[0], scan() if voxels is None else voxels)
    np.testing.assert_allclose(volume.grid.affine, affine, atol=1e-4)
    return volume


def test_every_orientation_is_sorted_by_position_and_rescaled(tmp_path):
    affine = rotated(12, -20, 8)
    for index, orientation in enumerate(ORIENTATIONS):
        save_series(tmp_path / str(index), *turned(scan(), affine, orientation))
        assert assert_reads(tmp_path / str(index), affine).notes == ()


def test_a_tilted_gantry_keeps_its_shear(tmp_path):
    tilted = AFFINE.copy()
    tilted[2, 1] = 0.5
    save_series(tmp_path, scan(), tilted)
    assert_reads(tmp_path, tilted)


def test_a_slope_for_each_slice_compression_copies_and_no_preamble(tmp_path):
    files = save_series(tmp_path, scan())
    edit(files[2], RescaleSlope=0.5, RescaleIntercept=0)
    for file, syntax in ((files[0], uid.RLELossless), (files[1], uid.JPEGLSLossless)):
        dataset = pydicom.dcmread(file)
        dataset.compress(syntax)
        dataset.save_as(file)
    save_dicom(files[3], pydicom.dcmread(files[3]), uid.DeflatedExplicitVRLittleEndian)
    bare = item(**{element.keyword: element.value for element in pydicom.dcmread(files[4])})
    bare.save_as(files[4], implicit_vr=True)
    bare = item(**{element.keyword: element.value for element in pydicom.dcmread(files[6])})
    del bare.SpecificCharacterSet
    bare.save_as(files[6], implicit_vr=True)
    files[2].write_bytes(files[2].read_bytes()[132:])
    spectrum = item(SOPClassUID=uid.MRSpectroscopyStorage, SOPInstanceUID="1.2", SeriesInstanceUID="1.3")
    spectrum.Rows = spectrum.Columns = 1
    save_dicom(tmp_path / "spectrum.dcm", spectrum)
    shutil.copy(files[5], tmp_path / "copy.dcm")
    (tmp_path / "notes.txt").write_text("exported on Monday")
    expected = scan().astype(float)
    expected[..., 2] = (expected[..., 2] + 1024) / 2
    assert assert_reads(tmp_path, voxels=expected).notes == ()


def test_enhanced_multi_frame(tmp_path):
    slices = [pydicom.dcmread(file) for file in save_series(tmp_path / "classic", scan())[::-1]]
    first = slices[0]
    dataset = item(SOPClassUID=uid.EnhancedCTImageStorage, SeriesInstanceUID=first.SeriesInstanceUID, Modality="CT")
    dataset.set_pixel_data(np.stack([each.pixel_array for each in slices]), "MONOCHROME2", 16)
    dataset.SharedFunctionalGroupsSequence = [
        item(
            PlaneOrientationSequence=[item(ImageOrientationPatient=first.ImageOrientationPatient)],
            PixelMeasuresSequence=[item(PixelSpacing=first.PixelSpacing)],
            PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=-1024)],
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        item(PlanePositionSequence=[item(ImagePositionPatient=each.ImagePositionPatient)]) for each in slices
    ]
    assert_reads(save_dicom(tmp_path / "enhanced.dcm", dataset))


def test_scouts_are_left_out_with_a_word_and_other_series_are_named(tmp_path):
    files = save_series(tmp_path, scan())
    series = pydicom.dcmread(files[0]).SeriesInstanceUID
    save_series(tmp_path, scan()[..., :2], prefix="scout", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    save_series(tmp_path, scan()[..., :1], prefix="overview", SeriesInstanceUID=series, ImageOrientationPatient=ACROSS)
    [note] = assert_reads(tmp_path).notes
    assert "scout0" in note.text and "overview0" in note.text

    others = save_series(tmp_path, scan(1), prefix="PT", Modality="PT")
    with pytest.raises(UserError, match=r"holds 2 series: CT of 8 slices .* PT of 7 slices.*data\.series"):
        read_image([tmp_path], OPTIONS)
    assert_reads(files[3])
    assert_reads(others[0], voxels=scan(1))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda files: files[3].unlink(), "uneven gaps between its slices, from 3 to 6 mm"),
        (lambda files: edit(files[3], ImagePositionPatient=[10, -20, 14.5]), "uneven gaps .* from 2.5 to 3.5 mm"),
        (lambda files: edit(files[3], ImagePositionPatient=[12, -20, 14]), "shifted sideways"),
        (lambda files: edit(files[3], ImagePositionPatient=[10, -20, 11]), "several images at one position"),
        (lambda files: [edit(file, ImageOrientationPatient=ACROSS) for file in files[:3]], "mixes 2 orientations"),
        (lambda files: edit(files[0], ImageOrientationPatient=[-1, 0, 0, 0, -0.99, 0.14]), "mixes 2 orientations"),
        (lambda files: edit(files[0], PixelSpacing=[1, 1]), "different size or pixel spacing"),
        (lambda files: [file.unlink() for file in files[1:]], "single slice"),
        (lambda files: edit(files[0], ImageType=["ORIGINAL", "MOSAIC"]), "mosaic"),
        (lambda files: [edit(file, Rows=30000, Columns=30000) for file in files], "more than the limit"),
    ],
)
def test_what_is_no_even_stack_is_refused_from_its_headers(tmp_path, spoil, cause):
    spoil(save_series(tmp_path, scan()))
    with pytest.raises(UserError, match=cause) as refusal:
        read_grid(tmp_path, OPTIONS)
    assert not any(value in str(refusal.value) for value in list(PATIENT.values())[:3])


@pytest.mark.parametrize("name", ["IM{:05}", "EE3A{:04X}", "CT.1.2.840.{}", "slice{}.dcm"])
def test_a_last_slice_that_a_failed_copy_left_blank_is_never_left_out(tmp_path, name):
    files = [file.rename(tmp_path / name.format(n)) for n, file in enumerate(save_series(tmp_path, scan()), start=7)]
    (tmp_path / "LOCKFILE").touch()
    assert_reads(tmp_path)
    for length in (0, 100, files[-1].stat().st_size):
        files[-1].write_bytes(bytes(length))
        for path in (tmp_path, files[0]):
            with pytest.raises(UserError, match=f"{files[-1].name} is (empty|damaged)"):
                read_image([path], OPTIONS)


def test_a_last_slice_that_is_cut_off_anywhere_is_never_left_out(tmp_path):
    last = save_series(tmp_path, scan())[-1]
    content = last.read_bytes()
    for length in range(132, len(content), 7):
        last.write_bytes(content[:length])
        with pytest.raises(UserError, match=f"{last.name} is damaged or truncated"):
            read_image([tmp_path], OPTIONS)
