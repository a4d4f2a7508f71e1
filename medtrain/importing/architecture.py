"""nnU-Net's description of a network, and its weights, as those of `medtrain.NnUNet`.

nnU-Net imports whatever classes its plans name. Here they are looked up in fixed tables.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch

from medtrain.config.schema import Component
from medtrain.errors import UserError
from medtrain.importing.results_folder import Checkpoint
from medtrain.text import some

_PACKAGE = "dynamic_network_architectures.architectures"
_IS_RESIDUAL = {
    f"{_PACKAGE}.unet.PlainConvUNet": False,
    f"{_PACKAGE}.unet.ResidualEncoderUNet": True,
    f"{_PACKAGE}.residual_unet.ResidualEncoderUNet": True,
}
_NORMS = {"InstanceNorm2d": "instance", "InstanceNorm3d": "instance", "BatchNorm2d": "batch", "BatchNorm3d": "batch"}
_SLOPES = {"LeakyReLU": 0.01, "ReLU": 0.0}
_KNOWN_ARGUMENTS = {
    *("n_stages", "features_per_stage", "kernel_sizes", "strides", "conv_op", "conv_bias", "deep_supervision"),
    *("n_conv_per_stage", "n_blocks_per_stage", "n_conv_per_stage_decoder"),
    *("norm_op", "norm_op_kwargs", "dropout_op", "dropout_op_kwargs", "nonlin", "nonlin_kwargs"),
}
_NEW_NAMES = {
    r"encoder\.stem\.convs\.": "stem.",
    r"encoder\.stages\.(\d+)\.(?:0\.convs|blocks)\.": r"encoder.\1.",
    r"decoder\.stages\.(\d+)\.convs\.": r"decoder.\1.",
    r"decoder\.transpconvs\.": "upsampling.",
}
_MOST_LEVELS, _MOST_BLOCKS, _WIDEST, _LONGEST_EDGE = 16, 64, 2**14, 32
"""Far beyond any plan of nnU-Net's. Even a network without weights takes time and memory to build."""
_REPEATED = re.compile(r"^decoder\.encoder\.|\.all_modules\.")
_HEAD = re.compile(r"decoder\.seg_layers\.(\d+)\.(\w+)")


class Unsupported(Exception):
    """Its text completes the sentence "The model cannot be imported, because it ..."."""


def model_of(configuration: Mapping[str, Any], checkpoint: Checkpoint, axes: str) -> Component:
    name, arguments = _architecture(configuration)
    if name not in _IS_RESIDUAL:
        raise Unsupported(f"has the custom network {name}, and only PlainConvUNet and ResidualEncoderUNet are known")
    if unknown := [key for key, value in arguments.items() if key not in _KNOWN_ARGUMENTS and value]:
        raise Unsupported(f"has a custom network, with {unknown[0]}={arguments[unknown[0]]!r}")
    residual, levels, dimensions = _IS_RESIDUAL[name], int(arguments["n_stages"]), len(configuration["patch_size"])
    _require_within("the number of stages", [levels], _MOST_LEVELS)
    if dimensions not in (2, 3):
        raise ValueError(f"the patch has {dimensions} axes")

    def per_level(key: str, most: int, count: int = levels) -> list[int]:
        return _require_within(key, _repeated(arguments[key], count), most)

    def edges(key: str) -> list[list[int]]:
        return [
            _require_within(key, _repeated(each, dimensions), _LONGEST_EDGE)
            for each in _repeated(arguments[key], levels)
        ]

    # nnUNetTrainerBN swaps the norm after the plans have been read.
    norm = "batch" if checkpoint.trainer == "nnUNetTrainerBN" else _look_up(arguments, "norm_op", _NORMS)
    slope = _look_up(arguments, "nonlin", _SLOPES)
    return {
        "_target_": "medtrain.NnUNet",
        "axes": axes,
        "widths": per_level("features_per_stage", _WIDEST),
        "pooling": edges("strides"),
        "kernels": edges("kernel_sizes"),
        "encoder_depths": per_level("n_blocks_per_stage" if residual else "n_conv_per_stage", _MOST_BLOCKS),
        "decoder_depths": per_level("n_conv_per_stage_decoder", _MOST_BLOCKS, levels - 1),
        "residual": residual,
        "norm": norm,
        "eps": float((arguments.get("norm_op_kwargs") or {}).get("eps", 1e-5)),
        "bias": bool(arguments.get("conv_bias")),
        "negative_slope": float((arguments.get("nonlin_kwargs") or {}).get("negative_slope", slope)),
    }


def _architecture(configuration: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    if "architecture" in configuration:
        return configuration["architecture"]["network_class_name"], configuration["architecture"]["arch_kwargs"]
    # The older plans, which leave the layers unsaid.
    name, depths = configuration["UNet_class_name"], configuration["n_conv_per_stage_encoder"]
    _require_within("the number of stages", [len(depths)], _MOST_LEVELS)
    first, most = configuration["UNet_base_num_features"], configuration["unet_max_num_features"]
    return next((known for known in _IS_RESIDUAL if known.endswith(f".{name}")), name), {
        "n_stages": len(depths),
        "features_per_stage": [min(first * 2**level, most) for level in range(len(depths))],
        "kernel_sizes": configuration["conv_kernel_sizes"],
        "strides": configuration["pool_op_kernel_sizes"],
        "n_conv_per_stage": depths,
        "n_blocks_per_stage": depths,
        "n_conv_per_stage_decoder": configuration["n_conv_per_stage_decoder"],
        "conv_bias": True,
        "norm_op": "torch.nn.InstanceNorm3d",
        "nonlin": "torch.nn.LeakyReLU",
    }


def _repeated(value: Any, count: int) -> list[Any]:
    values = [value] * count if isinstance(value, int) else list(value)
    if len(values) != count:
        raise ValueError(f"a list in the architecture has {len(values)} entries in place of {count}")
    return values


def _require_within(name: str, values: list[Any], most: int) -> list[int]:
    if wrong := [value for value in values if not 1 <= value <= most]:
        raise Unsupported(f"asks for a network that cannot be built: {name} is {wrong[0]}, and must be 1 to {most}")
    return [int(value) for value in values]


def _look_up(arguments: Mapping[str, Any], key: str, table: Mapping[str, Any]) -> Any:
    name = str(arguments.get(key))
    if not (name.startswith("torch.nn.") and name.rpartition(".")[2] in table):
        raise Unsupported(f"has a custom network, with {key}={name}")
    return table[name.rpartition(".")[2]]


def weights_for(network: torch.nn.Module, checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """The checkpoint's tensors under the network's names. Each must find its place, and each place its tensor."""
    theirs = {name: tensor for name, tensor in checkpoint.weights.items() if not _REPEATED.search(name)}
    heads = list(filter(None, map(_HEAD.fullmatch, theirs)))
    finest = max((int(head[1]) for head in heads), default=None)
    weights = {f"head.{head[2]}": theirs[head[0]] for head in heads if int(head[1]) == finest}
    weights |= {_new_name(name): tensor for name, tensor in theirs.items() if not _HEAD.fullmatch(name)}
    # A 2D kernel is a 3D one of a single slice.
    weights = {name: tensor.unsqueeze(2) if tensor.ndim == 4 else tensor for name, tensor in weights.items()}

    wanted = {name: tensor.shape for name, tensor in network.state_dict().items()}
    found = {name: tensor.shape for name, tensor in weights.items()}
    if misfits := [name for name in found | wanted if found.get(name) != wanted.get(name)]:
        raise UserError(
            f"{checkpoint.path} does not fit the network of plans.json and dataset.json, in {some(misfits, 3)}. "
            f"Either those files are another model's, or the trainer {checkpoint.trainer} builds a custom network, "
            "which cannot be imported."
        )
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise UserError(f"{checkpoint.path} has NaN or infinite weights. Try another --checkpoint.")
    return {name: weights[name].contiguous() for name in wanted}


def _new_name(name: str) -> str:
    for old, new in _NEW_NAMES.items():
        name = re.sub(f"^{old}", new, name)
    return name
