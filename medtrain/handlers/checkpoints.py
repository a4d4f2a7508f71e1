"""Writing checkpoints beside the training loop, and finding the newest sound one."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from medtrain import console
from medtrain.errors import RunFailed, UserError
from medtrain.runs.folder import RunDir, writing
from medtrain.runs.weights import Damaged, read_checkpoint, write_checkpoint


class CheckpointWriter:
    """Writes one file at a time, in order, in the background. A failure is raised by the next call."""

    def __init__(self, run: RunDir, keep: int, before_write: Callable[[], None]) -> None:
        self._run, self._keep, self._before_write = run, keep, before_write
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="medtrain-checkpoint")
        self._pending: Future | None = None

    def write(self, path: Path, content: dict[str, Any]) -> None:
        require_finite(content["network"], content["step"])
        self.wait()
        self._pending = self._thread.submit(self._write, path, content)

    def _write(self, path: Path, content: dict[str, Any]) -> None:
        self._before_write()
        write_checkpoint(path, content)
        with writing(path):
            for old in self._run.saved_checkpoints()[: -self._keep]:
                old.unlink()

    def raise_any_failure(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        self._thread.shutdown()


def require_finite(weights: dict[str, Any], step: int) -> None:
    for name, tensor in weights.items():
        # An infinite buffer can be meant, as in an attention mask; training shows it if a weight is.
        if isinstance(tensor, torch.Tensor) and tensor.isnan().any():
            raise RunFailed(f"'{name}' is NaN after step {step}, so it is not saved. Lower optimizer.lr.")


def newest_checkpoint(run: RunDir) -> dict[str, Any] | None:
    """The newest checkpoint that is sound. Damaged ones that are newer are set aside."""
    damaged: list[Path] = []
    for path in reversed(run.saved_checkpoints()):
        try:
            stored = read_checkpoint(path)
        except Damaged as error:
            console.warn(f"{error} Falling back to the checkpoint before it.")
            damaged.append(path)
            continue
        for passed_over in damaged:
            with writing(passed_over):
                passed_over.replace(passed_over.with_suffix(".damaged"))
        return stored
    if damaged:
        raise UserError(
            f"Every checkpoint in {run.checkpoints} is damaged. Restore one from a backup, "
            "or remove them to start again from step 0."
        )
    return None
