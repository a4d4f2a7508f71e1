"""`medtrain train`"""

import argparse

from medtrain.commands.options import add_config_arguments, config_to_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "medtrain train data.root=Task04_Hippocampus run.dir=runs/first launch.nproc=2")


def run(arguments: argparse.Namespace) -> int:
    if config := config_to_run(arguments):
        from medtrain.engine.training import launch_training

        launch_training(config, fresh_process=True)
    return 0
