"""`medtrain evaluate`: score a folder of masks against a folder of labels."""

import argparse
import math
from dataclasses import replace
from pathlib import Path

from medtrain import console
from medtrain.config.schema import DataConfig
from medtrain.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("predictions", type=Path, metavar="PREDICTIONS", help="a folder of masks, or one mask")
    parser.add_argument(
        "labels",
        type=Path,
        metavar="LABELS",
        help="a folder of labels with the same names, one label, a pattern, a manifest or a dataset",
    )
    parser.add_argument(
        "settings", nargs="*", metavar="data.KEY=VALUE", help="how the labels are laid out and named, as in `train`"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets cases.csv and summary.json")
    parser.add_argument(
        "--names",
        type=Path,
        metavar="PATH",
        help="a dataset.json, plan.json or run folder with the label names, regions and ignore label "
        "(default: the dataset.json beside LABELS, else the values found)",
    )
    subset = parser.add_mutually_exclusive_group()
    subset.add_argument("--split", type=Path, metavar="FILE", help="score only the validation cases of one fold")
    subset.add_argument("--only-predicted", action="store_true", help="score only the cases that have a prediction")
    parser.add_argument("--fold", type=int, metavar="N", help="the fold of --split (default: 0)")
    parser.add_argument(
        "--tolerance", type=float, default=1.0, metavar="MM", help="tolerance of surface Dice (default: 1)"
    )
    parser.add_argument(
        "--affine", choices=("qform", "sform"), help="the transform to trust in files whose two disagree"
    )
    parser.add_argument(
        "--max-voxels",
        type=int,
        default=DataConfig.max_voxels,
        metavar="N",
        help="refuse larger files (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.fold is not None and arguments.split is None:
        raise UserError("--fold picks a fold of a split file. Name that file with --split.")
    if not 0 < arguments.tolerance < math.inf:
        raise UserError(f"--tolerance is {arguments.tolerance:g}. Give a distance above 0, in mm.")

    from medtrain.config.data_settings import data_description
    from medtrain.scoring.evaluate import evaluate
    from medtrain.scoring.label_names import run_config
    from medtrain.scoring.pairing import Selection
    from medtrain.scoring.summary import print_summary

    config = data_description(run_config(arguments.names), arguments.settings)
    summary = evaluate(
        arguments.predictions,
        arguments.labels,
        arguments.out,
        names=arguments.names,
        selection=Selection(arguments.split, arguments.fold or 0, arguments.only_predicted),
        tolerance=arguments.tolerance,
        config=replace(config, affine=arguments.affine or config.affine, max_voxels=arguments.max_voxels),
    )
    left_out = len(summary["evaluation"]["left_out"])
    console.say(f"Scored {summary['cases']} of {summary['cases'] + left_out} labelled cases.")
    print_summary(summary)
    console.say(f"Scores per case: {arguments.out / 'cases.csv'}\nSummary: {arguments.out / 'summary.json'}")
    return 0
