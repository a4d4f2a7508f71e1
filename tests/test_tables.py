"""What people add to a table survives, however their spreadsheet saves it."""

import csv
import io

import pytest

from medtrain.files import write_together
from medtrain.tables import CaseTable

COLUMNS = ["case", "dice"]
NEW = [{"case": "'007", "dice": "0.9"}, {"case": "é", "dice": "0.8"}]


def rewritten(path):
    return list(csv.DictReader(io.StringIO(CaseTable.open(path, COLUMNS).rewritten(COLUMNS, NEW))))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("first_line", ["", "sep={}\r\n"])
def test_added_cells_stay_with_their_case(tmp_path, encoding, delimiter, first_line):
    lines = [["verdict", " case ", "dice"], ['Größe; "gut",\n0,5', "é ", "0,1"], [], ["gone", "old", "0.2"]]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([*lines, ["=1+1", "007", "0.3", "untitled"]])
    (tmp_path / "t.csv").write_bytes((first_line.format(delimiter) + text.getvalue()).encode(encoding))
    assert [list(row.values()) for row in rewritten(tmp_path / "t.csv")] == [
        ["'007", "0.9", "=1+1", "untitled"],
        ["é", "0.8", 'Größe; "gut",\n0,5', ""],
        ["old", "", "gone", ""],
    ]


def test_a_title_a_second_row_and_a_repeated_column_are_kept(tmp_path):
    (tmp_path / "t.csv").write_text("Read in May\ncase,dice,by,by\né,0.1,A,B\né,0.1,C,\n,,2 done,\n")
    rows = rewritten(tmp_path / "t.csv")
    assert [(row["case"], row["by"], row["by 4"]) for row in rows] == [
        ("'007", "", ""),
        ("é", "A", "B"),
        ("é", "C", ""),
        ("", "2 done", ""),
        ("", "", "Read in May"),
    ]


@pytest.mark.parametrize("content", [b"case,verdict\na,good\n", b"PK\x03\x04\x81\x00\x8d"])
def test_another_table_of_that_name_is_left_alone(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content)
    assert CaseTable.open(tmp_path / "t.csv", COLUMNS).path == tmp_path / "t-2.csv"


def test_files_that_belong_together_are_replaced_together_or_not_at_all(tmp_path):
    first, second, stale = (tmp_path / name for name in "abc")
    write_together({first: "old", second: "old", stale: "old"})
    with pytest.raises(OSError):
        write_together({first: "new", tmp_path / "missing/b": "new"}, [stale])
    assert {path.read_text() for path in tmp_path.iterdir()} == {"old"} and stale.exists()
    write_together({first: "new", second: "new"}, [stale])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new", "new"]
