"""The cases of a dataset or of a prediction's inputs, found where they lie. No voxel is read here."""

from medtrain.datasets.layouts.inputs import find_inputs
from medtrain.datasets.layouts.training import read_layout

__all__ = ["find_inputs", "read_layout"]
