"""Small plans for tests that need one and no dataset."""

from dataclasses import replace

import numpy as np

from medtrain.datasets.dataset import CaseStats
from medtrain.imaging.labels import LabelSet
from medtrain.planning.plan import Normalization, Plan


def label_set(*values, ignore=None):
    return LabelSet({f"label {value}": (value,) for value in values}, values, ignore)


def small_plan(**changes):
    plan = Plan(
        labels=label_set(205, 850),
        channel_names=("MRI",),
        activation="softmax",
        spacing=(1.0, 1.0, 1.0),
        normalization=(Normalization("zscore"),),
        patch_size=(8, 8, 8),
        batch_size=2,
        features=(4, 4, 4),
        strides=((1, 1, 1), (2, 2, 2), (2, 2, 2)),
        kernels=((3, 3, 3),) * 3,
        foreground_share=0.33,
        mirror_axes=(),
        augmentation=0.0,
        max_steps=10,
        steps_per_epoch=5,
        validate_every=0,
    )
    return replace(plan, **changes)


def case_stats(shape=(35, 50, 36), **changes):
    """A scan with no blank border, and two labels of one part each."""
    stats = CaseStats(
        digest="",
        shape=shape,
        spacing=(1.0, 1.0, 1.0),
        label_voxels={1: 900, 2: 800},
        intensity_range=((0.0, 700.0),),
        foreground_sample=(tuple(np.linspace(20, 220, 201)),),
        label_centres={1: (0.5, 0.5, 0.5), 2: (0.5, 0.5, 0.5)},
        label_thickness={1: (7.0, 7.0, 7.0), 2: (7.0, 7.0, 7.0)},
        label_parts={1: (900,), 2: (800,)},
        content=tuple((0, edge) for edge in shape),
        labelled_outside_content=0,
        intensity_percentiles=((7.0, 100.0, 200.0, 300.0, 690.0),),
    )
    return replace(stats, **changes)
