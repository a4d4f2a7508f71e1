"""Simulate the labelling loop, with the order of label_next.csv against a random choice.

    python benchmarks/label_next.py OUT --first 3 --add 3 --rounds 3 --draws 0 1 2 data.root=DATASET [KEY=VALUE ...]

The masks of the training cases are withheld, but for a few that are drawn at random. Each round trains anew, and then
gets the masks of further cases: the first of its label_next.csv, or random ones. Both ways share the first round, and
all runs are scored on the dataset's own validation cases. The dataset must have label maps.

The same command resumes the runs in OUT, so draws can be made side by side and then tabulated together.
"""

import argparse
import random
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from unittest import mock

from few_labels import train

import medtrain
from medtrain.config.schema import Config
from medtrain.datasets.dataset import Dataset
from medtrain.runs.folder import RunDir
from medtrain.serving.rounds import offered_cases
from medtrain.training.experiment import open_dataset
from medtrain.training.unlabelled import label_next

WAYS = ("label_next", "random")


def simulate(config: Config, dataset: Dataset, way: str, draw: int, options: argparse.Namespace) -> list[float]:
    """The Dice after each round."""
    pool = list(dataset.splits[config.data.split_index].train)
    random.Random(draw).shuffle(pool)
    labelled, curve = pool[: options.first], []
    for number in range(1, options.rounds + 1):
        run = RunDir(options.out / f"draw-{draw}-{'first' if number == 1 else way}-{number}")
        is_read = number < options.rounds and (number == 1 or way == "label_next")
        with mock.patch.object(label_next, "_FEWEST_SCANS", options.rated if is_read else 0):
            curve.append(train(replace(config, seed=draw), dataset, labelled, run))
        print(f"Draw {draw}, {way}, {len(labelled)} labelled: {curve[-1]:.3f}", flush=True)
        order = offered_cases(run) if way == "label_next" else pool
        labelled = labelled + [name for name in order if name not in labelled][: options.add]
    return curve


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=lambda text: Path(text).absolute())
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for every run")
    parser.add_argument("--first", type=int, default=3, help="cases that have a mask in the first round")
    parser.add_argument("--add", type=int, default=3, help="masks that each further round gets")
    parser.add_argument("--rated", type=int, default=60, help="scans that even a short run rates, as a long one would")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--draws", type=int, nargs="+", default=[0, 1, 2], help="seeds of the first cases and the runs")
    arguments = parser.parse_intermixed_args()

    settings = medtrain.load_config(overrides=["validation.every_steps=0", *arguments.settings])
    whole = open_dataset(settings.data, threads=2)
    arguments.out.mkdir(parents=True, exist_ok=True)
    curves = {way: [simulate(settings, whole, way, draw, arguments) for draw in arguments.draws] for way in WAYS}

    print("\n| Labelled cases | label_next.csv | Random | Difference | Range over draws |\n" + "|---" * 5 + "|")
    for index in range(arguments.rounds):
        ours, theirs = ([curve[index] for curve in curves[way]] for way in WAYS)
        gains = [one - other for one, other in zip(ours, theirs, strict=True)]
        cells = [f"{fmean(ours):.3f}", f"{fmean(theirs):.3f}", f"{fmean(gains):+.3f}"]
        cells.append(f"{min(gains):+.3f} to {max(gains):+.3f}")
        print(f"| {arguments.first + index * arguments.add} | {' | '.join(cells)} |")
