"""`medtrain export`: write a trained run in a form that works without medtrain."""

import argparse
from pathlib import Path

from medtrain.commands.imports import loading_libraries


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, or a cross-validation folder")
    parser.add_argument(
        "--format",
        choices=("bundle", "onnx"),
        required=True,
        help="bundle: from scans to masks with MONAI alone; onnx: the network, and its preprocessing as JSON",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--fold", type=int, metavar="N", help="one fold of a cross-validation (default: the ensemble)")
    parser.add_argument("--weights", choices=("final", "best"), default="final", help="(default: %(default)s)")
    parser.add_argument(
        "--accept", action="append", default=[], metavar="CODE", help="go on despite this finding; may be repeated"
    )
    parser.add_argument("--trust-code", action="store_true", help="let the run's config import and call anything")


def run(arguments: argparse.Namespace) -> int:
    with loading_libraries():
        from medtrain.export.exporting import export

    export(**vars(arguments))
    return 0
