"""Timing a plan's step as it will run: cut, replayed and shared among the ranks, on a network that is thrown away."""

import warnings
from dataclasses import replace
from functools import partial

import numpy as np

from medtrain.config.schema import Config
from medtrain.distributed.world import World
from medtrain.handlers.progress import Stopwatch
from medtrain.nn.footprint import release_gpu_memory
from medtrain.patches.augment import Augment
from medtrain.patches.cache_entry import CachedCase
from medtrain.patches.cutter import Draws
from medtrain.patches.sampling import PatchSampler
from medtrain.planning.plan import Plan
from medtrain.preprocessing.grid_mapping import GridMapping
from medtrain.training.components.losses import LossInput, completed_loss
from medtrain.training.experiment import with_plan
from medtrain.training.factory import build_gradients, build_state, build_tensor_step
from medtrain.training.step import cuda
from medtrain.training.step.replay import EAGER_STEPS, Replay

_TIMED_SECONDS, _FEWEST_ROUNDS = 0.5, 2
_STEPS_OF_A_GPU_ROUND = 4


def seconds_per_step(config: Config, plan: Plan, world: World) -> float | None:
    """That of the slowest rank. All ranks call this together.

    `None` if a component fails. The trial before the first step then says what is wrong with it.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # The libraries will repeat theirs in the first step.
            return max(world.gather(_timed(with_plan(config, plan), plan, world)))
    except Exception:
        return None
    finally:
        release_gpu_memory(world.device)


def _timed(config: Config, plan: Plan, world: World) -> float:
    # Compiling every recipe would take longer than it could repay, and the clock finds the faster step later.
    config = replace(config, loss=completed_loss(config.loss, plan, LossInput()))
    config.trainer.compile = False
    state, stopwatch = build_state(config, plan, world), Stopwatch()
    gradients = build_gradients(config, plan, state, world, stopwatch)
    augment = Augment(plan.augmentation)
    sampler = PatchSampler([""], [_noise(plan)], plan, augment, config.seed, gradients.slots, config.trainer.exact)
    cutter = sampler.cutter(sampler.all_voxels(world.device))
    draws = Draws(*(part[0].to(world.device) for part in sampler.draws(range(1, 2), is_resident=True)))
    replay = Replay(build_tensor_step(config, plan, state, gradients, cutter), stopwatch, is_only_timed=True)

    def take(steps: int) -> None:
        for _ in range(steps):
            replay(1, draws)

    on_gpu = cuda.has_graphs(world.device)
    take(EAGER_STEPS + 1 if on_gpu else 1)
    steps, rounds = _STEPS_OF_A_GPU_ROUND if on_gpu else 1, list[float]()
    while world.vote(len(rounds) < _FEWEST_ROUNDS or sum(rounds) < _TIMED_SECONDS)[0]:
        rounds.append(cuda.seconds_of(partial(take, steps), world.device))
    return min(rounds) / steps  # Other work on the machine can only slow a step down.


def _noise(plan: Plan) -> CachedCase:
    """Real cases would need each recipe's spacing in the cache."""
    random = np.random.default_rng(0)
    image = random.standard_normal((plan.in_channels, *plan.patch_size), dtype=np.float32)
    classes = len(plan.labels.values)
    label = random.integers(classes, size=plan.patch_size).astype(np.min_scalar_type(classes))
    shape = plan.patch_size
    return CachedCase(image, label, {}, GridMapping(shape, plan.spacing, (0, 0, 0), shape, shape))
