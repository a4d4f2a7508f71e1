"""The options that `predict` and `Predictor` share, checked before anything is loaded."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from medtrain.errors import UserError

PathLike = str | os.PathLike[str]


def as_paths(given: PathLike | Iterable[PathLike]) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else [Path(path) for path in given]


def as_codes(accept: str | Iterable[str] | None) -> list[str]:
    """Codes of findings, each by itself or with commas between them."""
    words = [accept] if isinstance(accept, str) else accept or ()
    return [code for word in words for code in word.split(",") if code.strip()]


def check_model_options(
    weights: str, overlap: float | None, window_batch: int | None, affine: str | None, max_voxels: int
) -> None:
    require_one_of("weights", weights, ("final", "best"))
    require_within("overlap", overlap, 0, 0.9)
    require_within("window-batch", window_batch, 1)
    require_one_of("affine", affine, ("qform", "sform"))
    require_within("max-voxels", max_voxels, 1)


def require_within(option: str, value: float | None, least: float, most: float | None = None) -> None:
    if value is not None and not (value >= least and (most is None or value <= most)):
        wanted = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise UserError(f"--{option} is {value}. Give a number {wanted}.")


def require_one_of(option: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise UserError(f"--{option} is '{value}'. Give one of: {', '.join(choices)}.")
