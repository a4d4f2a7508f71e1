"""Users' metrics. Each is taken case by case, with no collective of its own, so the ranks cannot change its value."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from ignite.metrics import Metric as IgniteMetric
from monai.handlers import IgniteMetricHandler

from medtrain.config.components import instantiate
from medtrain.config.schema import Component
from medtrain.distributed.wrapping import ignite_on_one_rank
from medtrain.errors import UserError, suggest
from medtrain.imaging.postprocess import largest_part

STAGES = ("training", "validation")
CaseMetric = Callable[[torch.Tensor, torch.Tensor], float]


class VoxelAccuracy:
    """The share of voxels that are right in every channel, optionally after keeping each channel's largest part."""

    def __init__(self, largest_component: bool = False) -> None:
        self.largest_component = largest_component

    def __call__(self, prediction: torch.Tensor, target: torch.Tensor) -> float:
        predicted, wanted = (tensor[0].bool().cpu().numpy() for tensor in (prediction, target))
        if self.largest_component:
            # One-hot channels start with the background, which takes over whatever the others lose.
            one_hot = len(predicted) > 1 and bool((predicted.sum(0) == 1).all())
            predicted = np.stack([largest_part(channel) for channel in predicted])
            if one_hot:
                predicted[0] = ~predicted[1:].any(0)
        wrong = (predicted != wanted).any(0)
        return 1 - np.count_nonzero(wrong) / wrong.size


def split_stage(key: str, component: Component, default: str) -> tuple[str, Component]:
    """A named component's `stage`, and the rest of it."""
    stage = component.get("stage", default)
    if stage not in STAGES:
        raise UserError(f"{key}.stage cannot be '{stage}'. {suggest(str(stage), STAGES)}")
    return stage, {name: value for name, value in component.items() if name != "stage"}


def build_metrics(components: Mapping[str, Component], stage: str) -> dict[str, CaseMetric]:
    metrics = {}
    for name, entry in components.items():
        wanted_stage, component = split_stage(f"metrics.{name}", entry, "validation")
        if name in ("loss", "lr", "step", "stage", "dice", "mean_dice", "patches_per_second"):
            raise UserError(f"medtrain records '{name}' itself. Give metrics.{name} another name.")
        if wanted_stage == stage:
            metrics[name] = _per_case(name, instantiate(f"metrics.{name}", component))
    return metrics


def _per_case(name: str, metric: Any) -> CaseMetric:
    if isinstance(metric, IgniteMetricHandler):
        metric = metric.metric_fn
    if not callable(metric) and not isinstance(metric, IgniteMetric):
        raise UserError(f"metrics.{name} must be a MONAI or ignite metric, or a function of (prediction, target).")

    def score(prediction: torch.Tensor, target: torch.Tensor) -> float:
        if hasattr(metric, "reset"):
            metric.reset()
        if isinstance(metric, IgniteMetric):
            # It would sum over all ranks, which are at other cases.
            with ignite_on_one_rank():
                metric.update((prediction, target))
                value = metric.compute()
        else:
            value = metric(prediction, target)
        return float(torch.as_tensor(value, dtype=torch.float64).nanmean())

    return score


def mean_of_defined(values: Iterable[float]) -> float | None:
    """NaN means undefined for that case, and is left out. An infinity leaves the mean undefined."""
    defined = [value for value in values if not math.isnan(value)]
    return math.fsum(defined) / len(defined) if defined and all(map(math.isfinite, defined)) else None
