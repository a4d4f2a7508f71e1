"""Making the plan on the ranks at hand, which for a time budget means timing ever larger recipes."""

import math
import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from operator import attrgetter

import torch
from torch.utils._pytree import tree_leaves

from medtrain import console, heartbeat
from medtrain.config.compose import plan_references
from medtrain.config.schema import Config
from medtrain.config.settings import seconds
from medtrain.datasets.dataset import Dataset
from medtrain.distributed.world import World
from medtrain.imaging.resampling import resampled_shape
from medtrain.inference.windows import shared_voxels, window_size
from medtrain.nn.footprint import release_gpu_memory
from medtrain.nn.layout import is_channels_last
from medtrain.nn.network import check_fit
from medtrain.nn.precision import autocast_dtype, cpu_has_bfloat16, naming_inexact_operations
from medtrain.planning.plan import Plan
from medtrain.planning.planner import Hardware, hardware_of, uses_planned_unet
from medtrain.planning.recipes import Recipe, ladder, recipe_without_budget
from medtrain.training.components.learner import fresh_network
from medtrain.training.experiment import with_plan
from medtrain.training.sizing import fitted_plan, require_room_for_batch

_LEAST_SLOWDOWN = 1.3
"""A larger recipe is not even timed unless it would get its steps at this much more time per step."""
_TIMED_SECONDS, _FEWEST_TIMED_PASSES = 0.5, 3
_STEP_OVER_NETWORK = 1.4
"""A whole step against the network's passes. It need only be rough, since the run then follows the clock."""
_FEWEST_STEPS = 4
"""The clock needs a few steps to tell the speed."""
_VALIDATION_SHARE = 0.03
_INFERENCE_OVER_TRAINING = 0.4
"""The network's time per voxel of a window, against a step's time per voxel."""
_DECODING_OVER_TRAINING = 0.005
"""The same for resizing and scoring, per output and voxel of the scan. With many labels this is most of the time."""


def plan_together(config: Config, dataset: Dataset, world: World) -> Plan:
    """All ranks call this together."""
    hardware = min(world.gather(hardware_of(world.device, world.size)), key=attrgetter("memory_bytes"))
    if config.trainer.budget:
        return _plan_to_budget(config, dataset, hardware, world)
    return fitted_plan(dataset, config, hardware, world=world)


def _plan_to_budget(config: Config, dataset: Dataset, hardware: Hardware, world: World) -> Plan:
    """The largest recipe that still gets enough steps, with an estimate of how many fit."""
    budget = seconds(str(config.trainer.budget))
    recipes = ladder(hardware.device, uses_planned_unet(config))
    is_faster = hardware.device == "cpu" and config.trainer.precision == "auto" and world.on_main(cpu_has_bfloat16)
    console.say(f"Timing a few steps, to plan for {config.trainer.budget} of training.")

    def plan_for(recipe: Recipe, steps: int) -> Plan:
        fixed = deepcopy(config)
        fixed.trainer.max_steps, fixed.trainer.pace = steps, [0, steps]
        if "features" not in plan_references(config.model):
            # No network of the recipe's width is built, so that width must not choose the optimiser and its rate.
            recipe = replace(recipe, features=recipe_without_budget(hardware.device, False, None).features)
        plan = fitted_plan(dataset, fixed, hardware, recipe, world)
        return replace(plan, budget=config.trainer.budget, precision="bf16" if is_faster else "auto")

    def steps_within_budget(recipe: Recipe) -> int:
        plan = plan_for(recipe, recipe.steps)
        require_room_for_batch(config, dataset, plan, world)
        slowest = max(world.gather(_seconds_per_step(with_plan(config, plan), plan, world)))
        release_gpu_memory(world.device)
        return max(round(budget / slowest), _FEWEST_STEPS)

    recipe, steps = _climb(recipes, steps_within_budget)
    plan = plan_for(recipe, steps)
    return plan if config.validation.every_steps is not None else _with_affordable_validation(plan, config, dataset)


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


@naming_inexact_operations()
def _seconds_per_step(config: Config, plan: Plan, world: World) -> float:
    """Time the network on noise. Real patches would need each recipe's spacing in the cache."""
    device, parts = world.device, config.trainer.accumulation
    network, _ = fresh_network(config, plan, world)
    check_fit(network, config.model, plan, device)
    network.train()
    samples = math.ceil(plan.batch_size / parts / world.size)
    layout = torch.channels_last_3d if is_channels_last(network) else torch.contiguous_format
    image = torch.randn(samples, plan.network_channels, *plan.patch_size, device=device)
    dtype = autocast_dtype(config.trainer.precision, device)
    times: list[float] = []
    while len(times) < _FEWEST_TIMED_PASSES or sum(times[1:]) < _TIMED_SECONDS:
        started = time.perf_counter()
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            output = network(image.clone(memory_format=layout))
        heads = [head for head in tree_leaves(output) if isinstance(head, torch.Tensor) and head.requires_grad]
        torch.autograd.backward(heads, [torch.ones_like(head) for head in heads])
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
        heartbeat.beat()
    # The first pass chooses kernels, and other work on the machine can only slow a pass down.
    return min(times[1:]) * parts * _STEP_OVER_NETWORK


def _with_affordable_validation(plan: Plan, config: Config, dataset: Dataset) -> Plan:
    """Validate no more often than a few percent of the training time pays for."""
    cost_in_voxels, shared = 0.0, shared_voxels(plan, config.validation.overlap).tolist()
    for name in dataset.splits[config.data.split_index].val:
        stats = dataset.stats[name]
        scan = stats.content_shape if plan.crop else stats.shape
        shape = resampled_shape(scan, stats.spacing, plan.spacing, kept_axis=plan.slice_axis)
        window = window_size(shape, plan, config.validation.overlap)
        counts = [
            1 + math.ceil(max(edge - size, 0) / (size - common))
            for edge, size, common in zip(shape, window, shared, strict=True)
        ]
        cost_in_voxels += math.prod(counts) * math.prod(window) * _INFERENCE_OVER_TRAINING
        cost_in_voxels += math.prod(scan) * plan.out_channels * _DECODING_OVER_TRAINING
    cost_in_steps = cost_in_voxels / (plan.batch_size * math.prod(plan.patch_size))
    every = max(plan.validate_every, math.ceil(cost_in_steps / _VALIDATION_SHARE))
    return replace(plan, validate_every=every if 2 * every <= plan.max_steps else 0)
