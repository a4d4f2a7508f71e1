"""Windows and macOS, as far as Linux can stand in for them."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from medtrain import platforms
from medtrain.config.schema import LaunchConfig
from medtrain.distributed.launch import existing_ranks

AS_ON_WINDOWS = """
import signal, sys
import rich.progress  # Libraries must see the real system.
sys.platform = "win32"
sys.modules.update(fcntl=None, resource=None)
del signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGKILL
"""


@pytest.mark.parametrize(
    ("program", "arguments", "code", "text"),
    [
        ("from medtrain.cli import main; main()", ["--help"], 0, "presets (+config=NAME)"),
        ("from medtrain.cli import main; main()", ["train"], 2, "medtrain: Windows is not supported"),
        ("from medtrain import train", [], 1, "UserError: Windows is not supported"),
    ],
)
def test_windows_gets_help_or_a_plain_message(program, arguments, code, text):
    command = [sys.executable, "-c", AS_ON_WINDOWS + program, *arguments]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=120)
    assert (result.returncode, text in result.stdout + result.stderr) == (code, True), result.stderr


@pytest.mark.parametrize(
    ("system", "has_driver", "device", "warning"),
    [
        ("darwin", False, "auto", "does not use a Mac's GPU"),
        ("linux", True, "auto", "installed without CUDA"),
        ("darwin", False, "cpu", ""),
        ("linux", False, "auto", ""),
    ],
)
def test_a_gpu_that_stays_unused_is_named(tmp_path, monkeypatch, capsys, system, has_driver, device, warning):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(platforms, "_NVIDIA_DRIVER", tmp_path if has_driver else tmp_path / "missing")
    monkeypatch.setattr(sys, "platform", system)
    with existing_ranks(LaunchConfig(device=device)):
        output = capsys.readouterr().out
    assert warning in output and bool(warning) == bool(output)
