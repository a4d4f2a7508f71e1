import json
from pathlib import Path

import pytest

from medtrain.config.schema import DataConfig
from medtrain.datasets.dataset import Case, Split
from medtrain.datasets.findings import Findings
from medtrain.datasets.splits import choose_splits, leaks, write_splits
from medtrain.datasets.subjects import with_subjects
from medtrain.errors import UserError


def cases_of(names, subject=lambda name: None, fold=lambda name: None):
    return {name: Case(name, (Path(f"{name}.nii"),), None, subject(name), fold(name)) for name in names}


def split_up(cases, **settings):
    findings = Findings()
    with findings.collecting():
        return choose_splits(cases, None, DataConfig(**settings), findings), findings
    return (), findings


def split_file(folder, content):
    (folder / "split.json").write_text(json.dumps(content))
    return str(folder / "split.json")


def test_each_case_validates_once_and_each_subject_stays_on_one_side():
    names = [f"{subject}_{visit}" for subject in "abcdefghijk" for visit in range(1 + (subject < "e"))]
    splits, _ = split_up(cases_of(names, subject=lambda name: name[0].upper() if name[-1] == "1" else name[0]))
    assert sorted(name for split in splits for name in split.val) == names
    assert [len(split.val) for split in splits] == [3] * 5
    for split in splits:
        assert sorted(split.train + split.val) == names
        assert {name[0] for name in split.train}.isdisjoint(name[0] for name in split.val)


@pytest.mark.parametrize("names", ["abcdef", "fdbeca"])
def test_the_split_is_the_same_in_any_order_and_any_release(names):
    assert [split.val for split in split_up(cases_of(names), folds=3)[0]] == [("b", "d"), ("e", "f"), ("a", "c")]


def test_few_subjects_give_fewer_folds_and_a_fold_beyond_them_is_a_fault():
    splits, findings = split_up(cases_of("abc"), fold=4)
    assert len(splits) == 3 and "too few subjects" in findings.warnings[0]
    assert "The nearest is data.fold=2" in findings.faults[0]


def test_a_single_case_or_subject_is_split_with_a_warning():
    cases = cases_of("a")
    splits, _ = split_up(cases)
    assert splits == (Split(("a",), ("a",)),) and "NO TEST" in leaks(splits, cases, [])[0]
    cases = cases_of("ab", subject=lambda name: "only")
    splits, _ = split_up(cases)
    assert len(splits) == 2 and "1 subject on both sides of the split (only)" in leaks(splits, cases, [])[0]


@pytest.mark.parametrize("pattern", ["patient{:03}_frame{:02}", "MS-{}-visit{}", "{} {}"])
def test_names_that_look_like_repeated_scans_draw_a_warning_until_subjects_are_given(pattern):
    subject_of = {pattern.format(patient, scan): str(patient) for patient in range(1, 12) for scan in (1, 2)}
    (warning,) = split_up(cases_of(subject_of))[1].warnings
    assert f"several scans of 11 subjects, such as {pattern.format(1, 1)}" in warning
    assert split_up(cases_of(subject_of, subject=subject_of.get))[1].warnings == []


@pytest.mark.parametrize("pattern", ["site{}_{:03}", "BraTS2{}_Training_{}", "case_{}{:02}", "scan{}{:02}_T1"])
def test_names_of_sites_years_and_single_scans_draw_none(pattern):
    names = [pattern.format(site, number) for site in range(3) for number in range(8)]
    assert split_up(cases_of(names))[1].warnings == []


def test_a_split_file_that_lies_unused_in_the_dataset_is_named(tmp_path):
    cases, path = cases_of("abcde"), tmp_path / "splits_final.json"
    write_splits(path, [Split(tuple("abcd"), ("e",))])
    (warning,) = split_up(cases, root=str(tmp_path))[1].warnings
    assert warning.startswith(f"{path} is not used") and "data.split" in warning
    assert split_up(cases, root=str(tmp_path), split=str(path))[1].warnings == []


def test_manifest_folds_from_one_and_cases_that_always_train():
    splits, findings = split_up(cases_of("abc", fold={"a": 1, "b": 2, "c": -1}.get))
    assert splits == (Split(("b", "c"), ("a",)), Split(("a", "c"), ("b",)))
    assert "data.fold=1 is its fold 2" in findings.warnings[0]
    assert "no cases to train on" in split_up(cases_of("ab", fold=lambda name: 0))[1].faults[0]


def test_written_splits_read_back(tmp_path):
    cases = cases_of("abcdeé")
    splits, _ = split_up(cases, folds=3)
    write_splits(tmp_path / "splits.json", splits)
    assert split_up(cases, split=str(tmp_path / "splits.json")) == (splits, Findings())


def test_a_split_file_may_spell_cases_as_files_or_numbers(tmp_path):
    content = {"Training": [" A ", "imagesTr\\b_0000.nii.gz", "a"], "validation": [7]}
    splits, findings = split_up(cases_of(["a", "b", "007", "d"]), split=split_file(tmp_path, content))
    assert splits == (Split(("a", "b"), ("007",)),)
    assert findings.faults == [] and "leaves out d" in findings.warnings[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            [{"train": ["liver_1"], "val": ["livr_2"]}],
            "'livr_2', which is no case of this dataset. Did you mean 'liver_2'",
        ),
        ([{"train": ["liver_1"], "val": []}], "has no 'val' cases"),
        ([["liver_1"]], "has no 'train' cases"),
        ([], "no folds"),
    ],
)
def test_faults_in_a_split_file(tmp_path, content, cause):
    [fault] = split_up(cases_of(["liver_1", "liver_2"]), split=split_file(tmp_path, content))[1].faults
    assert cause in fault


def test_each_kind_of_leak_is_named():
    cases = cases_of("abcde", subject={"b": "s", "c": "s"}.get)
    splits = [Split(("a", "b", "c"), ("d", "e")), Split(("a", "b", "d"), ("a", "c", "e"))]
    warnings = leaks(splits, cases, [["d", "e"]])
    for warning, kind, what in zip(warnings, ("case", "subject", "duplicate scan"), ("a", "s", "d = e"), strict=True):
        assert f"Fold 1 leaks: it has 1 {kind} on both sides of the split ({what})" in warning


def test_the_subjects_table(tmp_path):
    path, findings = tmp_path / "subjects.csv", Findings()
    path.write_text("\ufeffSubject; Case\r\ns1;a\r\n;\r\ns1; B.nii.gz\r\ns2;elsewhere\r\ns3;a\r\n")
    assert [case.subject for case in with_subjects(cases_of("abc"), path, findings).values()] == ["s1", "s1", None]
    assert "line 6 gives case a the subject 's3'" in findings.faults[0]
    assert "no subject for 1 case (c)" in findings.warnings[0]
    with pytest.raises(UserError, match="gives no case of this dataset a subject"):
        with_subjects(cases_of("xy"), path, findings)
