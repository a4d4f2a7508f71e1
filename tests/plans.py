"""Small plans for tests that need one and no dataset."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from medtrain import load_config
from medtrain.datasets.dataset import CaseStats, Dataset, Split
from medtrain.imaging.labels import LabelSet
from medtrain.planning.plan import Normalization, Plan
from medtrain.planning.planner import Hardware, make_plan

CPU, GPU = Hardware("cpu", 16 * 2**30), Hardware("cuda", 24 * 2**30)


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
        foreground_parts=(900, 800, 700),
        content=tuple((0, edge) for edge in shape),
        labelled_outside_content=0,
        intensity_percentiles=((7.0, 100.0, 200.0, 300.0, 690.0),),
    )
    return replace(stats, **changes)


def dataset_of(cases, labels=None, channel="channel 0", unseen=()):
    stats = {f"patient_{number}": case for number, case in enumerate([*cases, *unseen])}
    names = tuple(stats)
    split = Split(names[: len(cases)], names[len(cases) :])
    return Dataset(Path("/private"), {}, stats, (channel,), labels or label_set(1, 2), (split,), ())


def plan_for(cases=None, hardware=CPU, labels=None, channel="channel 0", unseen=(), **sections):
    dataset = dataset_of(cases or [case_stats()], labels, channel, unseen)
    return make_plan(
        dataset,
        dataset.splits[0],
        replace(load_config(overrides=["data.root=."]), **sections),
        hardware,
    )
