"""Making the plan on the ranks at hand, which for a time budget means timing ever larger recipes."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from operator import attrgetter

from medtrain import console
from medtrain.config.compose import plan_references
from medtrain.config.schema import Config
from medtrain.config.settings import seconds
from medtrain.datasets.dataset import Dataset
from medtrain.distributed.world import World
from medtrain.nn.precision import cpu_has_bfloat16
from medtrain.planning.orientation import leaves_choice
from medtrain.planning.plan import TrainPlan
from medtrain.planning.planner import Hardware, hardware_of, uses_planned_unet
from medtrain.planning.recipes import NARROW, Recipe, ladder
from medtrain.planning.screening.limits import network_shape
from medtrain.runtime.steps.orient import AlignSlices
from medtrain.training.costs import host_seconds, inference_cost
from medtrain.training.sizing import fitted_plan, require_room_for_batch
from medtrain.training.timing import seconds_per_step

_LEAST_SLOWDOWN = 1.3
"""A larger recipe is not even timed unless it would get its steps at this much more time per step."""
_FEWEST_STEPS = 4
"""The clock needs a few steps to tell the speed."""
_VALIDATION_SHARE = 0.03
_DECODING_OVER_TRAINING = 0.005
"""Resizing one output of one voxel, against a step's time per voxel. With many labels this is most of a CPU's time."""


def plan_together(config: Config, dataset: Dataset, world: World) -> TrainPlan:
    """All ranks call this together."""
    hardware = min(world.gather(hardware_of(world.device, world.size)), key=attrgetter("memory_bytes"))
    if config.trainer.budget:
        return _plan_to_budget(config, dataset, hardware, world)
    plan = fitted_plan(dataset, config, hardware, world=world)
    if config.trainer.max_steps is not None:
        return plan
    require_room_for_batch(config, dataset, plan, world)
    if (step_seconds := seconds_per_step(config, plan, world)) is None:
        return plan
    expected = f"expected to take {console.clock(step_seconds * plan.max_steps)} here; trainer.budget sets another time"
    return replace(plan, reasons=plan.reasons | {"schedule": expected})


def _plan_to_budget(config: Config, dataset: Dataset, hardware: Hardware, world: World) -> TrainPlan:
    """The largest recipe that still gets enough steps, with an estimate of how many fit."""
    budget = seconds(str(config.trainer.budget))
    recipes = ladder(uses_planned_unet(config))
    is_faster = hardware.device == "cpu" and config.trainer.precision == "auto" and world.on_main(cpu_has_bfloat16)
    console.say(f"Timing a few steps, to plan for {config.trainer.budget} of training.")

    def plan_for(recipe: Recipe, steps: int) -> TrainPlan:
        fixed = deepcopy(config)
        fixed.trainer.max_steps, fixed.trainer.pace = steps, [0, steps]
        if "features" not in plan_references(config.model):
            # No network of the recipe's width is built, so that width must not choose the optimiser and its rate.
            recipe = replace(recipe, features=NARROW.features)
        plan = fitted_plan(dataset, fixed, hardware, recipe, world)
        return replace(plan, budget=config.trainer.budget, precision="bf16" if is_faster else "auto")

    def steps_within_budget(recipe: Recipe) -> int:
        plan = plan_for(recipe, recipe.steps)
        require_room_for_batch(config, dataset, plan, world)
        if (step_seconds := seconds_per_step(config, plan, world)) is None:
            return recipe.steps if recipe is recipes[0] else 0
        return max(round(budget / step_seconds), _FEWEST_STEPS)

    recipe, steps = _climb(recipes, steps_within_budget)
    plan = plan_for(recipe, steps)
    if config.validation.every_steps is not None:
        return plan
    return _with_affordable_validation(plan, config, dataset, budget / steps)


def _climb(recipes: Sequence[Recipe], steps_within_budget: Callable[[Recipe], int]) -> tuple[Recipe, int]:
    recipe, steps = recipes[0], steps_within_budget(recipes[0])
    for larger in recipes[1:]:
        if steps < larger.fewest_steps * _LEAST_SLOWDOWN:
            break
        its_steps = steps_within_budget(larger)
        if its_steps < larger.fewest_steps:
            break
        recipe, steps = larger, its_steps
    return recipe, steps


def _with_affordable_validation(plan: TrainPlan, config: Config, dataset: Dataset, step_seconds: float) -> TrainPlan:
    """Validate no more often than a few percent of the training time pays for."""
    spec, overlap, cost_in_voxels, on_host = plan.spec, config.validation.overlap, 0.0, 0.0
    for name in dataset.splits[config.data.split_index].val:
        stats = dataset.stats[name]
        views = 9 if leaves_choice(stats, spec.step(AlignSlices)) else 1
        cost_in_voxels += views * inference_cost(network_shape(stats, spec), spec, overlap)
        decoded = math.prod(stats.content_shape if spec.crop else stats.shape)
        cost_in_voxels += views * decoded * spec.out_channels * _DECODING_OVER_TRAINING
        on_host += host_seconds(stats.shape)
    cost_in_steps = cost_in_voxels / (plan.batch_size * math.prod(plan.spec.patch_size)) + on_host / step_seconds
    every = max(plan.validate_every, math.ceil(cost_in_steps / _VALIDATION_SHARE))
    return replace(plan, validate_every=every if 2 * every <= plan.max_steps else 0)
