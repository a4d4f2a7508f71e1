"""Text opens as people save it, however short it is."""

import codecs

import pytest

from medtrain.errors import UserError
from medtrain.files import read_text

WESTERN = ["", "a", "é", "ß,1", "€", "Größe;Œdème\n“naïve” – 5 µm\n", '<?xml encoding="koi8-r"?>é']
SAVED_AS = [
    (b"", "utf-8"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (b"", "cp1252"),
]


@pytest.mark.parametrize(("bom", "encoding"), SAVED_AS)
def test_text_comes_back_as_it_was_saved(tmp_path, caplog, bom, encoding):
    texts = WESTERN if encoding == "cp1252" else [*WESTERN, "肝", "一", "печень 🙂", "\ufffd"]
    for text in texts:
        for line_end in ("\n", "\r\n", "\r"):
            (tmp_path / "file").write_bytes(bom + text.replace("\n", line_end).encode(encoding))
            assert read_text(tmp_path / "file") == text
    assert not caplog.records


def test_bytes_that_are_no_text_are_refused(tmp_path):
    (tmp_path / "file").write_bytes(b"\x1f\x8b\x08\x00\x81\x8d\xff")
    with pytest.raises(UserError, match="is not a text file"):
        read_text(tmp_path / "file")
