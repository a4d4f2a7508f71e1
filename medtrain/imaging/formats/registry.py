"""Which format reads a path. A new format is added here, and its extensions in `filenames`."""

from pathlib import Path

from medtrain.imaging.formats.base import ReadOptions, VolumeFormat
from medtrain.imaging.formats.nifti import Nifti


def open_volume(path: Path, options: ReadOptions) -> VolumeFormat:
    return Nifti(path, options)
