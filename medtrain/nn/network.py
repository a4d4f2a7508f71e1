"""Building the network, and trying it on one patch before any time is spent."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from monai.networks.nets import DynUNet, SegResNet, UNet
from torch import nn

from medtrain import console
from medtrain.config.components import instantiate
from medtrain.config.schema import Component
from medtrain.errors import UserError
from medtrain.nn.cpu_kernels import use_cpu_kernels
from medtrain.nn.gpu_kernels import use_gpu_kernels
from medtrain.nn.layout import make_channels_last
from medtrain.nn.unet import PlannedUNet
from medtrain.planning.plan import Plan
from medtrain.runs.weights import read_weights

_LISTED_TENSORS = 20


def build_network(
    component: Component, plan: Plan, device: torch.device, channels_last: bool | None = None
) -> nn.Module:
    offered = {"spatial_dims": 3, "in_channels": plan.network_channels, "out_channels": plan.out_channels}
    network = instantiate("model", component, offered=offered)
    if not isinstance(network, nn.Module):
        raise UserError(f"model._target_ gave a {type(network).__name__}, but must give a torch.nn.Module.")
    # A network that calls `view` breaks in this layout, so only known ones get it unasked.
    if type(network) in (PlannedUNet, UNet, DynUNet, SegResNet) if channels_last is None else channels_last:
        make_channels_last(network)
        (use_gpu_kernels if device.type == "cuda" else use_cpu_kernels)(network)
    return network.to(device)


def check_fit(network: nn.Module, component: Component, plan: Plan, device: torch.device) -> None:
    """Refuse a network that cannot take the planned patches, or gives the wrong number of channels."""
    if component.get("in_channels", plan.in_channels) != plan.in_channels:
        raise UserError(
            f"model.in_channels is {component['in_channels']}, but the scans have {plan.in_channels}. "
            "Leave it out, and it is filled in."
        )
    try:
        shape = _output_shape(network, plan, plan.patch_size, device)
    except (RuntimeError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError) or not (fitting := _nearest_patch(network, plan, device)):
            raise
        raise _patch_error(plan, fitting) from error
    if shape[2:] != plan.patch_size and (fitting := _nearest_patch(network, plan, device)):
        raise _patch_error(plan, fitting)
    if shape != (wanted := (1, plan.out_channels, *plan.patch_size)):
        raise UserError(
            f"For one patch the network returns shape {shape}, but must return {wanted}: {plan.out_channels} "
            f"channels of logits for {plan.activation}. Fix its output channels, or data.activation."
        )


def _output_shape(network: nn.Module, plan: Plan, patch: Sequence[int], device: torch.device) -> tuple[int, ...]:
    network.eval()
    with torch.no_grad():
        output = network(torch.zeros(1, plan.network_channels, *patch, device=device))
    return tuple(getattr(output[0] if isinstance(output, list | tuple) else output, "shape", ()))


def _nearest_patch(network: nn.Module, plan: Plan, device: torch.device) -> list[int] | None:
    """Found by trial, since only the network knows how often it halves its input."""
    tried = [list(plan.patch_size)]
    for multiple in (2, 4, 8, 16, 32, 64):
        patch = [math.ceil(edge / multiple) * multiple for edge in plan.patch_size]
        if patch not in tried:
            tried.append(patch)
            try:
                if list(_output_shape(network, plan, patch, device)[2:]) == patch:
                    return patch
            except (RuntimeError, ValueError):
                continue
    return None


def _patch_error(plan: Plan, fitting: list[int]) -> UserError:
    return UserError(
        f"The network cannot take a patch size of {list(plan.patch_size)}. The nearest larger one that it takes is "
        f"data.patch_size=[{','.join(map(str, fitting))}]."
    )


def start_from(network: nn.Module, source: Path) -> None:
    """Load each tensor of `source` that fits, and report all others."""
    theirs, ours = read_weights(source), network.state_dict()
    fitting = {name: tensor for name, tensor in theirs.items() if name in ours and ours[name].shape == tensor.shape}
    if not fitting:
        raise UserError(f"No tensor in {source} fits this network. Use the same model, or unset trainer.init_from.")
    network.load_state_dict(fitting, strict=False)
    console.say(f"Started from {len(fitting)} of the network's {len(ours)} tensors in {source}.")
    left_out = [
        f"{name}: shape {tuple(theirs[name].shape)} there, {tuple(ours[name].shape)} here"
        if name in ours and name in theirs
        else f"{name}: only {'here' if name in ours else 'there'}"
        for name in {**ours, **theirs}
        if name not in fitting
    ]
    for line in left_out[:_LISTED_TENSORS]:
        console.warn(f"not loaded: {line}")
    for line in left_out[_LISTED_TENSORS:]:
        console.log.info("not loaded: %s", line)
    if len(left_out) > _LISTED_TENSORS:
        console.warn(f"{len(left_out) - _LISTED_TENSORS} more were not loaded; logs/rank-0.log lists them.")
