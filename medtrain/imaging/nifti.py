"""The names of `volumes`, for the modules that import them from here."""

from medtrain.imaging.filenames import case_name, list_volumes
from medtrain.imaging.volumes import Grid, ReadOptions, Volume, read_grid, read_image, read_label, write_volume

__all__ = [
    "Grid",
    "ReadOptions",
    "Volume",
    "case_name",
    "list_volumes",
    "read_grid",
    "read_image",
    "read_label",
    "write_volume",
]
