"""Telling the user what will run, and where."""

import torch

from medtrain import console
from medtrain.config.compose import plan_references
from medtrain.config.schema import Config
from medtrain.distributed.world import World
from medtrain.planning.planner import describe_plan
from medtrain.training.experiment import Experiment
from medtrain.training.gradients import Gradients


def announce(as_given: Config, experiment: Experiment, gradients: Gradients) -> None:
    config, split, learner = experiment.config, experiment.split, gradients.learner
    takers = {"network": ("features", as_given.model), "augmentation": ("augmentation", as_given.transforms)}
    overruled = [topic for topic, (name, component) in takers.items() if name not in plan_references(component)]
    describe_plan(experiment.plan, overruled)
    precision = str(learner.autocast_dtype or torch.float32).removeprefix("torch.")
    console.say("Run", style="bold")
    for topic, text in {
        "data": f"{len(split.train)} training and {len(split.val)} validation cases in {experiment.dataset.root}",
        "model": f"{config.model['_target_']}, {sum(weight.numel() for weight in learner.trainable()):,} parameters",
        "compute": f"{describe_ranks(gradients.world)}, {precision}{', exact' if config.trainer.exact else ''}",
        "folder": config.run.dir,
    }.items():
        console.say(f"  {topic:<13} {text}")


def describe_ranks(world: World) -> str:
    ranks = f"{world.size} ranks by {world.launcher} ({world.backend})" if world.size > 1 else "1 process"
    hosts = f" of {len(set(world.hosts))} hosts" if len(set(world.hosts)) > 1 else ""
    if world.device.type == "cuda":
        return f"{ranks} on the {torch.cuda.get_device_name(world.device)} GPUs{hosts}"
    threads = torch.get_num_threads()
    return f"{ranks} on the CPU{hosts}, {threads} thread{'s' if threads > 1 else ''}{' each' if world.size > 1 else ''}"
