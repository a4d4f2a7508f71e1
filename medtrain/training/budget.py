"""Fitting a plan to a training time, by timing real steps on the ranks at hand."""

import math
import statistics
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from itertools import pairwise

import torch

from medtrain import console
from medtrain.config.compose import plan_references
from medtrain.config.schema import Config
from medtrain.config.settings import seconds
from medtrain.datasets.dataset import Dataset
from medtrain.distributed.world import World
from medtrain.handlers.progress import Stopwatch
from medtrain.imaging.resampling import resampled_shape
from medtrain.nn.precision import cpu_has_bfloat16
from medtrain.planning.plan import Plan
from medtrain.planning.planner import CPU_RECIPE, GPU_RECIPE, Hardware, Recipe, make_plan
from medtrain.training.experiment import set_up
from medtrain.training.factory import build_trainer

_MIDDLE_WIDTH = (16, 32, 64, 128, 256)
LADDERS: dict[str, list[tuple[int, Recipe]]] = {
    "cpu": [
        (0, replace(CPU_RECIPE, patch_voxels=32**3)),
        (1_000, replace(CPU_RECIPE, features=_MIDDLE_WIDTH, patch_voxels=32**3)),
        (1_800, replace(CPU_RECIPE, features=_MIDDLE_WIDTH)),
        (10_000, replace(CPU_RECIPE, features=GPU_RECIPE.features)),
    ],
    "cuda": [
        (0, replace(GPU_RECIPE, features=_MIDDLE_WIDTH, patch_voxels=64**3)),
        (1_500, replace(GPU_RECIPE, features=_MIDDLE_WIDTH, patch_voxels=96**3)),
        (5_000, GPU_RECIPE),
    ],
}
"""Ever larger recipes, each with the fewest steps at which it is taken."""

_LEAST_SLOWDOWN = 1.3
"""A larger recipe is not even timed unless it would get its steps at this much more time per step."""
_WARM_UP_STEPS = 2
_TIMED_SHARE, _SHORTEST_TIMING, _LONGEST_TIMING = 0.05, 2.5, 30.0
_VALIDATION_SHARE = 0.03
_FORWARD_SHARE_OF_STEP = 1 / 3


def plan_to_budget(config: Config, dataset: Dataset, hardware: Hardware, world: World) -> Plan:
    """The largest recipe that still gets enough steps, with as many steps as fit. All ranks call this together."""
    budget, split = seconds(str(config.trainer.budget)), dataset.splits[config.data.fold]
    console.say(f"Timing a few steps, to plan for {config.trainer.budget} of training.")

    def plan_for(recipe: Recipe, steps: int) -> Plan:
        fixed = deepcopy(config)
        fixed.trainer.max_steps = steps
        if "features" not in plan_references(config.model):
            recipe = replace(recipe, features=LADDERS[hardware.device][0][1].features)
        if config.trainer.batch_size is None:
            planned, at_once = (
                make_plan(dataset, split, fixed, hardware, recipe),
                world.size * config.trainer.accumulation,
            )
            fixed.data.patch_size = list(planned.patch_size)
            fixed.trainer.batch_size = math.ceil(planned.batch_size / at_once) * at_once
        is_faster = hardware.device == "cpu" and config.trainer.precision == "auto" and cpu_has_bfloat16()
        plan = make_plan(dataset, split, fixed, hardware, recipe)
        return replace(plan, budget=config.trainer.budget, precision="bf16" if is_faster else "auto")

    def timed(recipe: Recipe, likely_steps: int) -> int:
        # The number of steps sets the strength of the augmentation, which is part of a step's cost.
        plan = world.on_main(lambda: plan_for(recipe, likely_steps))
        return max(round(budget / _seconds_per_step(config, dataset, plan, budget, world)), 1)

    recipe, steps = _climb(LADDERS[hardware.device], timed, first_guess=math.ceil(budget * 20))
    plan = world.on_main(lambda: plan_for(recipe, steps))
    return plan if config.validation.every_steps is not None else _with_affordable_validation(plan, config, dataset)


def _climb(
    ladder: list[tuple[int, Recipe]], timed: Callable[[Recipe, int], int], first_guess: int
) -> tuple[Recipe, int]:
    recipe, steps = ladder[0][1], timed(ladder[0][1], first_guess)
    for fewest, larger in ladder[1:]:
        if steps < fewest * _LEAST_SLOWDOWN or (its_steps := timed(larger, steps)) < fewest:
            break
        recipe, steps = larger, its_steps
    return recipe, steps


def _seconds_per_step(config: Config, dataset: Dataset, plan: Plan, budget: float, world: World) -> float:
    """Run the real trainer's data and step for a moment, on a network that is then thrown away."""
    duration = min(max(budget * _TIMED_SHARE, _SHORTEST_TIMING), _LONGEST_TIMING)
    experiment = set_up(config, dataset, replace(plan, max_steps=10**6), world)
    with console.silenced():
        trainer = build_trainer(experiment, world, Stopwatch())
    ends = []
    for batch in trainer.data_loader:
        trainer.state.iteration += 1
        trainer.training_step(trainer, batch)
        if world.device.type == "cuda":
            torch.cuda.synchronize()
        ends.append(time.perf_counter())
        timed = ends[_WARM_UP_STEPS - 1 :]
        if world.vote(len(timed) > 2 and timed[-1] - timed[0] > duration)[0]:
            break
    return world.on_main(lambda: statistics.fmean(later - earlier for earlier, later in pairwise(timed)))


def _with_affordable_validation(plan: Plan, config: Config, dataset: Dataset) -> Plan:
    """Validate no more often than a few percent of the training time pays for."""
    windows = 0
    for name in dataset.splits[config.data.fold].val:
        stats = dataset.stats[name]
        edges = zip(resampled_shape(stats.shape, stats.spacing, plan.spacing), plan.patch_size, strict=True)
        step = 1 - config.validation.overlap
        windows += math.prod(1 + math.ceil(max(edge - patch, 0) / (patch * step)) for edge, patch in edges)
    cost_in_steps = windows / plan.batch_size * _FORWARD_SHARE_OF_STEP
    every = max(plan.validate_every, math.ceil(cost_in_steps / _VALIDATION_SHARE))
    return replace(plan, validate_every=every if 2 * every <= plan.max_steps else 0)
