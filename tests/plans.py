"""Small plans for tests that need one and no dataset."""

from dataclasses import replace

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
