"""`medtrain doctor`"""

import argparse

from medtrain.commands.imports import loading_libraries
from medtrain.commands.options import add_config_arguments, config_to_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "medtrain doctor +config=mine.yaml launch.nproc=4")


def run(arguments: argparse.Namespace) -> int:
    if config := config_to_run(arguments):
        with loading_libraries():
            from medtrain.doctor.examination import examine
            from medtrain.training.experiment import using_cache

        with using_cache(config.data):
            return int(any(verdict.grade == "FAIL" for verdict in examine(config, fresh_process=True)))
    return 0
