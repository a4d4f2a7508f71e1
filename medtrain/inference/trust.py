"""Whether a network's description can be built without running code that its author chose."""

import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch

_NETWORK_PACKAGES = ("monai.networks.", "torch.nn.", "medtrain.")
_LOADING_ARGUMENT = re.compile("pretrain|download|url|path|weights|ckpt|checkpoint")
"""Some of MONAI's networks fetch and unpickle a file while they are built."""


def reasons_to_distrust(node: Any, key: str) -> Iterator[str]:
    """Each part of the config under `key` that does more than construct a known network class."""
    if isinstance(node, str) and "${" in node:
        yield f"{key} has the interpolation {node!r}"
    elif isinstance(node, list | tuple):
        for position, item in enumerate(node):
            yield from reasons_to_distrust(item, f"{key}.{position}")
    elif isinstance(node, dict):
        if "_target_" in node:
            yield from _reasons_in_call(node, key)
        for name, item in node.items():
            yield from reasons_to_distrust(item, f"{key}.{name}")


def _reasons_in_call(node: dict[Any, Any], key: str) -> Iterator[str]:
    network = _network_class(node["_target_"])
    if network is None:
        yield f"{key}._target_ is {node['_target_']!r}, which is no network class of MONAI, torch or medtrain"
        return
    parameters = inspect.signature(network).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    positional = node.get("_args_")
    given = dict(zip(parameters, positional if isinstance(positional, list) else [], strict=False))
    for name, value in (defaults | given | node).items():
        if _LOADING_ARGUMENT.search(str(name)) and value and isinstance(value, bool | str):
            yield f"{key}.{name} is {value!r}, which makes the network load another file"


def _network_class(target: Any) -> type | None:
    # The name is judged before anything is imported, because importing a module runs it.
    if not isinstance(target, str) or not target.startswith(_NETWORK_PACKAGES):
        return None
    if not all(part.isidentifier() and not part.startswith("_") for part in target.split(".")):
        return None
    module, _, name = target.rpartition(".")
    try:
        found = getattr(import_module(module), name)
    except (ImportError, AttributeError):
        return None
    # An allowed module also holds whatever it has imported, so the class must itself come from one.
    is_network = isinstance(found, type) and issubclass(found, torch.nn.Module)
    return found if is_network and found.__module__.startswith(_NETWORK_PACKAGES) else None
