import csv

import pytest

from medtrain.errors import UserError
from medtrain.files import write_text
from medtrain.scoring.metrics import Outcome, Score
from medtrain.scoring.table import cases_text, read_cases

RELEASED_HEADER = "case,label,dice,hd95_mm,surface_dice,volume_error_ml,reference_ml,predicted_ml,outcome"
FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1", "'quoted"]
NUMBERS_AND_DATES = ["007", "12345678901234567890", "1e5", "50%", "2024-01-02", "1-2", "SEPT2", "3-Mar", "9 am", "TRUE"]
ORDINARY = ["hippocampus_003", "sub-01", "001_T1", "3dscan", "T1", "marrow", "Müller", 'a,"b"\nc']


@pytest.mark.parametrize("name", FORMULAS + NUMBERS_AND_DATES + ORDINARY)
def test_names_stay_text_and_scores_come_back_exactly(tmp_path, name):
    scores = [
        Score(name, name, Outcome.FOUND, 1 / 3, 0.0, 0.1 + 0.2, -1e-9, 2.0, 2.0 - 1e-9, {}, 0.2, 1 / 7, name),
        Score("other", "organ", Outcome.ABSENT, None, None, None, None, 0.0, 0.0),
    ]
    write_text(tmp_path / "cases.csv", cases_text(scores))
    with (tmp_path / "cases.csv").open(encoding="utf-8", newline="") as stream:
        header, first, _ = csv.reader(stream)
    assert header[:9] == RELEASED_HEADER.split(",")
    assert first[:2] == [name if name in ORDINARY else f"'{name}"] * 2
    assert read_cases(tmp_path / "cases.csv") == scores


def test_a_table_of_the_first_release_gives_precision_and_recall(tmp_path):
    (tmp_path / "cases.csv").write_text(f"{RELEASED_HEADER}\na,x,0.5,1,1,-4,6,2,found\na,y,0,9,0,-1,1,0,missed\n")
    scores = read_cases(tmp_path / "cases.csv")
    assert [(score.precision, score.recall) for score in scores] == [(1, 1 / 3), (None, 0)]


@pytest.mark.parametrize("content", [None, b"", b"case,label\na,b\n", b"\xff\xfe"])
def test_a_missing_or_foreign_file_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "cases.csv").write_bytes(content)
    with pytest.raises(UserError, match=r"cases\.csv"):
        read_cases(tmp_path / "cases.csv")
