"""`medtrain train`"""

import argparse

from medtrain.commands.imports import loading_libraries
from medtrain.commands.options import add_config_arguments, config_to_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "medtrain train data.root=Task04_Hippocampus run.dir=runs/first launch.nproc=2")
    parser.add_argument(
        "--multirun", "-m", action="store_true", help="sweep with Hydra, as in: -m seed=0,1,2 model=unet,segresnet"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.multirun:
        with loading_libraries():
            from medtrain.study.sweep import first_job_as_yaml, sweep

        if arguments.cfg:
            print(first_job_as_yaml(arguments.overrides), end="")
        else:
            sweep(arguments.overrides)
    elif config := config_to_run(arguments):
        with loading_libraries():
            from medtrain.training.run import launch_training

        launch_training(config, fresh_process=True)
    return 0
