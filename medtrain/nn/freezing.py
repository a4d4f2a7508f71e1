"""Keeping parts of a network as they are. A weight needs only `requires_grad`; a running statistic needs eval mode."""

from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from medtrain.errors import UserError
from medtrain.text import some


def matching(key: str, patterns: Sequence[str], names: Collection[str]) -> set[str]:
    """The names that a shell pattern matches, or that lie in a module that it matches."""
    found: set[str] = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not matches:
            blocks = dict.fromkeys(".".join(name.split(".")[:2]) for name in names)
            raise UserError(f"{key} has '{pattern}', which matches no tensor. Their names begin {some(blocks, 24)}.")
        found |= matches
    return found


def freeze(network: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """Freeze what `patterns` match, and return the layers that must stay in eval mode.

    Those include the layers that the network has frozen by itself, so call this before anything changes its mode.
    """
    layers = list(_frozen_as_built(network))
    weights = dict(network.named_parameters(remove_duplicate=False))
    buffers = dict(network.named_buffers(remove_duplicate=False))
    for name in sorted(matching("trainer.freeze", patterns, weights | buffers)):
        if name in weights:
            weights[name].requires_grad_(False)
        elif not _has_children(owner := network.get_submodule(name.rpartition(".")[0])):
            layers.append(owner)
    return list(dict.fromkeys(layers))


def _frozen_as_built(block: nn.Module) -> Iterator[nn.Module]:
    for part in block.children():
        weights = list(part.parameters())
        learns = any(weight.requires_grad for weight in weights)
        # A block that is in eval mode and learns is only as some loader of weights left it.
        if block.training and not part.training and not (learns and _has_children(part)):
            yield from part.modules()
        elif not learns and any(weight.ndim > 1 for weight in weights):
            yield from (layer for layer in part.modules() if getattr(layer, "track_running_stats", False))
        else:
            yield from _frozen_as_built(part)


def _has_children(module: nn.Module) -> bool:
    return next(module.children(), None) is not None
