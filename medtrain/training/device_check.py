"""The start-up check of a GPU: each default that is there for speed against torch's plain path, which it gives way to.

All ranks take the same path, so one faulty device decides for all.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer

from medtrain import console
from medtrain.config.schema import Component, Config
from medtrain.distributed.world import World
from medtrain.nn.layer_check import agrees, sound_layer_settings
from medtrain.nn.layout import make_channels_last
from medtrain.nn.precision import naming_inexact_operations
from medtrain.patches.augment import INTENSITY_CHANGES
from medtrain.patches.on_device import PendingPatch, finish_patch
from medtrain.planning.plan import Plan
from medtrain.training.components.optimizers import build_optimizer
from medtrain.training.run_ahead import HostCopy, skipping_if

_FUSED_UNASKED = ("medtrain.Muon", "torch.optim.Adam", "torch.optim.AdamW")


@naming_inexact_operations()
def with_sound_defaults(config: Config, plan: Plan, world: World) -> Config:
    """`config` with the plain path in place of each default that fails on some rank. What the user has set stays."""
    settings = sound_layer_settings(config, plan, world.device, True, partial(_on_any_rank, world))
    return _with_sound_optimizer(replace(config, trainer=settings), world)


def _with_sound_optimizer(config: Config, world: World) -> Config:
    if config.optimizer["_target_"] not in _FUSED_UNASKED:
        return config
    component = {"_target_": config.optimizer["_target_"]}
    if "fused" not in config.optimizer and (fault := _on_any_rank(world, _update_fault(component, world.device))):
        console.warn(f"{fault}. medtrain falls back on optimizer.fused=false, which is slower.")
        return replace(config, optimizer=config.optimizer | {"fused": False})
    may_run_ahead = config.trainer.run_ahead is None and config.optimizer.get("fused", True)
    if may_run_ahead and (fault := _on_any_rank(world, _skip_fault(component, world.device))):
        console.warn(f"{fault}. medtrain falls back on trainer.run_ahead=false, which is slower.")
        return replace(config, trainer=replace(config.trainer, run_ahead=False))
    return config


def augments_soundly(world: World) -> bool:
    """Whether every rank's device augments a patch as the CPU does. If not, the loader must, and a warning says so."""
    if fault := _on_any_rank(world, _augmentation_fault(world.device)):
        console.warn(f"{fault}. medtrain falls back on augmenting in the loader, which needs more data.workers.")
    return not fault


def _augmentation_fault(device: torch.device) -> str | None:
    image = torch.randn(1, 16, 16, 16, generator=torch.Generator().manual_seed(0))
    # Each device has its own random numbers, so the noise is drawn and then counts for nothing.
    changes = [[(name, 0.0 if name == "noise" else 0.8) for name in INTENSITY_CHANGES]]
    warp = torch.tensor([[0.9, -0.3, 0.0, 7.23], [0.3, 0.9, 0.0, 7.87], [0.0, 0.0, 1.0, 0.13]])
    for depth in (16, 1):
        box = image[..., :depth].contiguous()
        patch = PendingPatch(box, (box > 0).to(torch.uint8), (12, 12, depth), warp, [1], changes, 0)
        expected = finish_patch(patch, torch.device("cpu"))
        try:
            if not all(map(agrees, finish_patch(patch, device), expected)):
                return "Augmentation gives another patch than on the CPU"
        except RuntimeError as error:
            return f"Augmentation fails ({str(error).strip().splitlines()[0]})"
    return None


def _on_any_rank(world: World, own_fault: str | None) -> str | None:
    faults = enumerate(world.gather(own_fault))
    return next((f"{fault} on the device of rank {rank}" for rank, fault in faults if fault), None)


def _update_fault(component: Component, device: torch.device) -> str | None:
    def movement(component: Component, device: torch.device) -> list[torch.Tensor]:
        weights, optimizer = _toy(component, device)
        for seed in range(2):
            _set_gradients(weights, seed)
            optimizer.step()
        return [weight.detach().cpu() for weight in weights]

    expected = movement(component | {"fused": False}, torch.device("cpu"))
    try:
        is_sound = all(map(agrees, movement(component, device), expected))
    except RuntimeError as error:
        return f"The optimiser fails ({str(error).strip().splitlines()[0]})"
    return None if is_sound else "The optimiser takes another step than its plain form does"


def _skip_fault(component: Component, device: torch.device) -> str | None:
    weights, optimizer = _toy(component, device)
    moved = []
    for is_bad in (True, False):
        _set_gradients(weights, seed=0, scale=torch.nan if is_bad else 1.0)
        with skipping_if(torch.tensor(is_bad, device=device), optimizer):
            optimizer.step()
        moved.append(HostCopy(torch.stack([weight.detach().norm() for weight in weights]), device))
    after_bad, after_good = (copy.read() for copy in moved)
    is_sound = (after_bad == 0).all() and (after_good > 0).all()
    return None if is_sound else "The optimiser cannot skip a step that is not finite"


def _toy(component: Component, device: torch.device) -> tuple[list[nn.Parameter], Optimizer]:
    """A kernel and a bias that start at zero, so that they hold nothing but the optimiser's steps."""
    layer = nn.ParameterList([torch.zeros(16, 8, 3, 3, 3, device=device), torch.zeros(16, device=device)])
    make_channels_last(layer)
    return list(layer), build_optimizer(component, layer)


def _set_gradients(weights: list[nn.Parameter], seed: int, scale: float = 1.0) -> None:
    generator = torch.Generator().manual_seed(seed)
    for weight in weights:
        weight.grad = torch.empty_like(weight).copy_(scale * torch.randn(weight.shape, generator=generator))
