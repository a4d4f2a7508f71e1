"""Making the plan for the device at hand."""

import psutil
import torch

from medtrain.config.schema import Config
from medtrain.datasets.dataset import Dataset
from medtrain.distributed.world import World
from medtrain.planning.plan import Plan
from medtrain.planning.planner import Hardware, make_plan
from medtrain.training.budget import plan_to_budget


def hardware_of(device: torch.device) -> Hardware:
    on_gpu = device.type == "cuda"
    memory = torch.cuda.get_device_properties(device).total_memory if on_gpu else psutil.virtual_memory().total
    return Hardware(device.type, memory)


def plan_together(config: Config, dataset: Dataset, world: World) -> Plan:
    if config.trainer.budget:
        return plan_to_budget(config, dataset, hardware_of(world.device), world)
    split = dataset.splits[config.data.fold]
    return world.on_main(lambda: make_plan(dataset, split, config, hardware_of(world.device)))
