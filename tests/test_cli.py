import gc
import os

from medtrain import cli


def test_a_command_does_not_change_how_later_programs_find_their_modules(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONSAFEPATH", raising=False)
    assert cli.run(["evaluate", str(tmp_path / "masks"), str(tmp_path / "labels"), "--out", str(tmp_path / "out")]) == 2
    assert "PYTHONSAFEPATH" not in os.environ


def test_garbage_is_collected_again_once_a_command_has_its_libraries(tmp_path):
    gc.unfreeze()
    assert cli.run(["evaluate", str(tmp_path / "masks"), str(tmp_path / "labels"), "--out", str(tmp_path / "out")]) == 2
    assert gc.get_freeze_count() > 0
    assert gc.isenabled()
