"""Train 3D medical segmentation networks, with one answer on any number of processes."""

__version__ = "0.1.0"
