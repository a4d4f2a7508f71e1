"""`medtrain check`"""

import argparse

from medtrain import console
from medtrain.commands.options import add_config_arguments, config_to_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "medtrain check data.root=Task04_Hippocampus")


def run(arguments: argparse.Namespace) -> int:
    if config := config_to_run(arguments):
        import torch

        from medtrain.datasets.describe import describe_dataset
        from medtrain.distributed.launch import device_type
        from medtrain.distributed.placement import usable_cores
        from medtrain.planning.describe import describe_plan
        from medtrain.planning.planner import hardware_of, make_plan
        from medtrain.training.experiment import open_dataset

        dataset = open_dataset(config.data, usable_cores())
        describe_dataset(dataset)
        hardware = hardware_of(torch.device(device_type(config.launch)))
        describe_plan(make_plan(dataset, dataset.splits[config.data.fold], config, hardware))
        if config.trainer.budget:
            console.say("Training will fit the network, the patches and the steps to trainer.budget.")
        for warning in dataset.warnings:
            console.warn(warning)
        console.say(f"No fault found in {len(dataset.cases)} cases.", style="green")
    return 0
