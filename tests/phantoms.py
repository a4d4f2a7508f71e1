"""A small body with two round organs, as CT or as two MR sequences, and datasets of it with faults planted."""

import numpy as np
from nifti_files import save

TISSUES = {"CT": (-1000, 0, 100, 220, 12), "T1": (0, 300, 500, 750, 25), "T2": (0, 600, 350, 150, 25)}
"""Air, the body, each organ, and the noise."""


def phantom(seed, channels=("CT",)):
    random = np.random.default_rng(seed)
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 20)] * 3, indexing="ij"), -1)
    centre = np.array([0.45, 0, 0]) + random.normal(0, 0.04, 3)
    label = np.zeros(grid.shape[:3], np.int16)
    label[np.linalg.norm(grid - centre, axis=-1) < 0.42] = 1
    label[np.linalg.norm(grid + centre, axis=-1) < 0.36] = 2
    image = []
    for air, *tissues, noise in map(TISSUES.get, channels):
        body = np.choose(label, tissues) + random.normal(0, noise, label.shape)
        image.append(np.where(np.linalg.norm(grid, axis=-1) < 1.1, body, air))
    return np.array(image, np.float32), label


def write_phantoms(root, channels=("CT",), edit=None, edited=(2,), cases=8):
    """`edit(image, label)` gives another image and label, and perhaps a voxel size, for the `edited` cases."""
    for number in range(cases):
        image, label = phantom(number, channels)
        size = []
        if edit and number in edited:
            image, label, *size = edit(image, label)
        affine = np.diag([*(size or [1.0]) * 3, 1])
        save(root / f"images/case{number}.nii", np.moveaxis(image, 0, -1).astype(np.float32), affine)
        save(root / f"labels/case{number}.nii", label.astype(np.int16), affine)
    return root
