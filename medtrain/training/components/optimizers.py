"""The optimiser with its parameter groups, and the learning-rate schedule."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from ignite.handlers import ParamScheduler
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from medtrain.config.components import instantiate, is_kind_of, parameters_of, parts_of
from medtrain.config.schema import Component, Config
from medtrain.errors import UserError, suggest
from medtrain.nn.freezing import matching
from medtrain.nn.schedules import Schedule, Unscheduled

_EXAMPLE = "optimizer.groups={encoder: {match: ['encoder.*'], lr_scale: 0.1}}"


def build_optimizer(component: Component, learner: nn.Module) -> Optimizer:
    # torch's own optimisers have a one-kernel form, which is much faster for a network of many small tensors.
    is_adam = component["_target_"] in ("torch.optim.Adam", "torch.optim.AdamW")
    rules_out_fusing = component.get("foreach") or component.get("differentiable")
    offered = {"fused": True} if is_adam and not rules_out_fusing else {}
    component = dict(component)
    groups = None if "groups" in parameters_of("optimizer", component) else component.pop("groups", None)
    if not groups:
        return instantiate("optimizer", component, list(learner.parameters()), offered=offered)
    optimizer = instantiate("optimizer", component, _parameter_groups(groups, learner), offered=offered)
    for group in optimizer.param_groups:
        if "name" in group:
            _check_options(f"optimizer.groups.{group['name']}", groups[group["name"]], optimizer.defaults)
        if "lr_scale" in group:
            group["lr"] *= group.pop("lr_scale")
    return optimizer


def _parameter_groups(groups: Any, learner: nn.Module) -> list[dict[str, Any]]:
    """First the parameters that no group matches. A parameter belongs to the first group that does."""
    if not isinstance(groups, dict) or not all(isinstance(each, dict) and "match" in each for each in groups.values()):
        raise UserError(f"Each entry of optimizer.groups needs a name and `match`, as in {_EXAMPLE}.")
    weights = {
        name.removeprefix("network.").removeprefix("criterion."): weight for name, weight in learner.named_parameters()
    }
    left, built = dict(weights), []
    for name, entry in groups.items():
        key, options = f"optimizer.groups.{name}", dict(entry)
        patterns = options.pop("match")
        found = matching(
            f"{key}.match", list(map(str, patterns if isinstance(patterns, list) else [patterns])), weights
        )
        members = [left.pop(weight) for weight in list(left) if weight in found]
        if not members:
            raise UserError(f"{key} is empty, since earlier groups take all that it matches. Move it before them.")
        built.append({"params": members, "name": name, **options})
    return [{"params": list(left.values())}, *built] if left else built


def _check_options(key: str, entry: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """torch takes any key and value in a group, and uses only those that it knows."""
    known = {"match": None, "lr_scale": 1.0, **defaults}
    for name, value in entry.items():
        if name not in known:
            raise UserError(f"The optimiser has no option '{name}' ({key}.{name}). {suggest(name, known)}")
        if isinstance(known[name], int | float) and not (isinstance(value, int | float) and value >= 0):
            raise UserError(f"{key}.{name} must be a number of 0 or more, but is {value!r}.")


def handlers_that_set_the_rate(config: Config) -> list[str]:
    return [
        f"handlers.{name}"
        for name, entry in config.handlers.items()
        if any(
            is_kind_of(key, part, LRScheduler, ParamScheduler) and part.get("param_name", "lr") == "lr"
            for key, part in parts_of(f"handlers.{name}", entry)
        )
    ]


def leaves_rate_to_handlers(config: Config) -> bool:
    """medtrain's schedules set the rate outright, and would undo a handler's. torch's multiply it, and combine."""
    return bool(handlers_that_set_the_rate(config)) and is_kind_of("scheduler", config.scheduler, Schedule)


def build_scheduler(config: Config, optimizer: Optimizer, total_steps: int) -> Any:
    if leaves_rate_to_handlers(config):
        return Unscheduled(optimizer, total_steps)
    component = deepcopy(config.scheduler)
    # Such as the parts of a SequentialLR.
    for key, part in list(parts_of("scheduler", component))[1:]:
        if is_kind_of(key, part, LRScheduler) and not part.keys() & {"_partial_", "_args_"}:
            part.setdefault("optimizer", "@optimizer")
            if "total_steps" in parameters_of(key, part):
                part.setdefault("total_steps", total_steps)
    if component.get("optimizer") == "@optimizer":
        del component["optimizer"]
    offered, references = {"total_steps": total_steps}, {"optimizer": optimizer}
    if "optimizer" in list(parameters_of("scheduler", component))[1:]:  # ChainedScheduler takes it second.
        return instantiate("scheduler", component | {"optimizer": "@optimizer"}, offered=offered, references=references)
    return instantiate("scheduler", component, optimizer, offered=offered, references=references)
