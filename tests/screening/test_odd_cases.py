"""`check` names the case that is unlike the rest."""

import re

import numpy as np
import pytest
from nifti_files import checked
from phantoms import write_phantoms

from medtrain import cli
from medtrain.screening.outliers import training_profile, with_odd_cases_named

CT, MR = ("CT",), ("T1", "T2")


def warnings_on(root):
    return with_odd_cases_named(checked(root)).warnings


@pytest.mark.parametrize("channels", [CT, MR])
@pytest.mark.parametrize("cases", [3, 12])
def test_clean_cases_draw_no_warning(tmp_path, channels, cases):
    root = write_phantoms(tmp_path / "data", channels, cases=cases)
    assert with_odd_cases_named(checked(root, folds=2)).warnings == ()


FAULTS = {
    "metres": (CT, lambda image, label: (image, label, 0.001), "spacing in metres"),
    "doubled spacing": (CT, lambda image, label: (image, label, 2.0), "spacing in its header is probably wrong"),
    "cropped": (CT, lambda image, label: (image[..., 7:13], label[..., 7:13]), "field of view"),
    "shifted": (CT, lambda image, label: (image + 1024, label), "not in Hounsfield units"),
    "scaled": (CT, lambda image, label: (image / 1000, label), "not in Hounsfield units"),
    "MR units": (MR, lambda image, label: (image / 1000, label), "other units"),
    "scan as mask": (CT, lambda image, label: (label[None], image[0]), "probably a scan and not a mask"),
    "other value": (CT, lambda image, label: (image, np.where(label == 2, 255, label)), "value 255 .* 2 in its place"),
    "swapped values": (CT, lambda image, label: (image, np.choose(label, [0, 2, 1])), "seems to swap"),
    "inverted mask": (CT, lambda image, label: (image, np.choose(label, [1, 0, 2])), "Sizes in the mask"),
    "forgotten organ": (CT, lambda image, label: (image, np.choose(label, [0, 1, 0])), "The mask has no"),
    "swapped channels": (MR, lambda image, label: (image[::-1], label), "probably swapped"),
    "copied channel": (MR, lambda image, label: (image[[0, 0]], label), "is a copy of"),
    "mask as channel": (MR, lambda image, label: (np.stack([image[0], label > 0]), label), "holds a mask"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_odd_case_alone_is_named_with_the_cause(tmp_path, fault):
    channels, edit, cause = FAULTS[fault]
    warnings = " ".join(warnings_on(write_phantoms(tmp_path / "data", channels, edit)))
    assert re.search(cause, warnings)
    assert set(re.findall(r"case\d", warnings)) == {"case2"}


@pytest.mark.parametrize(("fault", "edited"), [("shifted", 3), ("other value", 4), ("mask as channel", 8)])
def test_some_mistakes_are_named_however_many_cases_have_them(tmp_path, fault, edited):
    channels, edit, cause = FAULTS[fault]
    warnings = " ".join(warnings_on(write_phantoms(tmp_path / "data", channels, edit, range(edited))))
    assert re.search(cause, warnings)
    assert set(re.findall(r"case\d", warnings)) == {f"case{number}" for number in range(edited)}


def test_a_second_site_with_coarser_scans_is_no_mistake(tmp_path):
    def coarser(image, label):
        return image[:, ::2, ::2, ::2], label[::2, ::2, ::2], 2.0

    assert warnings_on(write_phantoms(tmp_path / "data", CT, coarser, range(3))) == ()


def test_an_odd_case_stays_out_of_the_profile(tmp_path):
    dataset = checked(write_phantoms(tmp_path / "data", *FAULTS["metres"][:2]))
    profile = training_profile(list(dataset.stats.values()), dataset.channel_names, dataset.labels)
    assert profile.spacing[0] == (1, 1, 7)


def test_check_names_the_odd_cases_before_it_refuses_one_that_is_too_large(tmp_path, capsys):
    root = write_phantoms(tmp_path / "data", CT, lambda image, label: (image, label, 90.0))
    assert cli.run(["check", "+config=smoke", f"data.root={root}"]) == 2
    printed = capsys.readouterr()
    assert "Warning: Case case2 is unlike the rest" in printed.out
    assert re.search(r"Case case2 .* 1800×1800×1800 .* data.max_voxels", printed.err)
