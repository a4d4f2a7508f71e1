"""The systems that medtrain runs on. This module can be imported on any."""

import sys
from pathlib import Path

from medtrain.errors import UserError

_NVIDIA_DRIVER = Path("/dev/nvidiactl")


def require_supported_system() -> None:
    """Stopping, locking and supervising ranks rest on POSIX signals and `flock`."""
    if sys.platform == "win32":
        raise UserError(
            "Windows is not supported. Install medtrain under WSL 2, which runs Linux and can use NVIDIA GPUs."
        )


def why_gpu_is_unused(torch_has_cuda: bool) -> str | None:
    """For a job that found no CUDA device, on a machine whose owner may expect it to use a GPU."""
    if sys.platform == "darwin":
        return "medtrain does not use a Mac's GPU"
    if _NVIDIA_DRIVER.exists() and not torch_has_cuda:
        return "This machine has an NVIDIA driver, but torch was installed without CUDA"
    return None
