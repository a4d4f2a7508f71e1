"""`medtrain crossval`"""

import argparse

from medtrain.commands.imports import loading_libraries
from medtrain.commands.options import add_config_arguments, config_to_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "medtrain crossval data.root=Task04_Hippocampus run.dir=runs/cv trainer.budget=10m")
    parser.description = (
        f"{parser.description}\n\nrun.dir gets fold-0/, fold-1/, ... and the pooled cases.csv; the same command again "
        "resumes.\nlaunch.nproc is the number of folds at once, and trainer.budget is per fold."
    )


def run(arguments: argparse.Namespace) -> int:
    if config := config_to_run(arguments):
        with loading_libraries():
            from medtrain.study.crossval import cross_validate
            from medtrain.training.experiment import using_cache

        with using_cache(config.data):
            cross_validate(config)
    return 0
