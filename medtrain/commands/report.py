"""`medtrain report`: one HTML page on a run, a cross-validation or several runs."""

import argparse
import os
from pathlib import Path

from medtrain import console
from medtrain.commands.imports import loading_libraries
from medtrain.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        type=Path,
        nargs="+",
        metavar="RUN",
        help="a folder that train, crossval or evaluate wrote; the others are compared with the first",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.html", help="the page, which opens offline")
    scans = parser.add_mutually_exclusive_group()
    scans.add_argument("--data-root", type=Path, metavar="PATH", help="where the dataset is now, if it has moved")
    scans.add_argument("--no-images", action="store_true", help="show no scans; case names and paths remain")
    parser.add_argument("--trust-code", action="store_true", help="let the runs' configs import and call anything")
    parser.epilog = "example:\n  medtrain report runs/baseline runs/wider --out report.html"


def run(arguments: argparse.Namespace) -> int:
    out, data_root = arguments.out, arguments.data_root
    # A slip such as `--out runs/a/model.pt` must not cost a file.
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out is {out}. Give a file name that ends in .html.")
    if data_root is not None and not os.path.lexists(data_root):
        raise UserError(f"There is no --data-root {data_root}. Give the dataset's folder or manifest.")

    with loading_libraries():
        from medtrain.report.page import write_report

    write_report(
        arguments.runs, out, images=not arguments.no_images, data_root=data_root, trust_code=arguments.trust_code
    )
    console.say(f"Report: {out}")
    return 0
