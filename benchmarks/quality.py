"""Trains each real dataset with a time budget and no other setting, and tabulates and plots the validation Dice.

python benchmarks/quality.py --data FOLDER --out FOLDER [--sets ...] [--budgets 30s 5m] [--seeds 3] [KEY=VALUE ...]

Runs that are finished under --out are not trained again, so the table can be filled in a part at a time.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from matplotlib.figure import Figure

SETS = {
    "acdc": ("acdc", "acdc/splits_final.json"),
    "head-neck-ct": ("head-neck-ct", "head-neck-ct/splits_final.json"),
    "cortex": ("cortex", "cortex/splits_final.json"),
    "hippocampus": ("Task04_Hippocampus", "hippocampus_split.json"),
}


def train(options, name, budget, seed):
    """The run's summary, with the time of the whole command."""
    run = options.out / f"{name}-{budget}-{seed}"
    timing = run / "command-seconds.txt"
    if not timing.exists():
        root, split = (options.data / part for part in SETS[name])
        settings = [f"data.root={root}", f"data.split={split}", f"trainer.budget={budget}", f"seed={seed}"]
        command = [sys.executable, "-m", "medtrain", "train", f"run.dir={run}", *settings, *options.overrides]
        started = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        timing.write_text(str(time.perf_counter() - started))
    return json.loads((run / "summary.json").read_text()) | {"command_seconds": float(timing.read_text())}


def row(name, budget, runs):
    def mean(value_of):
        return statistics.fmean(map(value_of, runs))

    cells = [
        name,
        budget,
        f"{mean(lambda run: run['dice']['mean']):.3f}",
        ", ".join(f"{run['dice']['mean']:.4f}" for run in runs),
        f"{mean(lambda run: run['hd95_mm']['mean']):.1f}",
        f"{mean(lambda run: run['step']):.0f}",
        ", ".join(f"{run['train_seconds']:.1f}" for run in runs),
        f"{mean(lambda run: run['seconds']['validation']):.0f}",
        # The first run also fills the cache, which the median leaves out.
        f"{statistics.median(run['command_seconds'] for run in runs):.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def plot(results, path):
    figure = Figure(figsize=(2.6 * len(results), 2.9), layout="constrained")
    for axes, (name, runs) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        axes.semilogx([run["train_seconds"] for run in runs], [run["dice"]["mean"] for run in runs], "o")
        axes.set(title=name, xlabel="Training time (s)")
        axes.margins(0.2)
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Mean validation Dice")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="further settings, to try an idea")
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds the datasets")
    parser.add_argument("--out", type=Path, required=True, help="gets the runs and dice-against-time.png")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--budgets", nargs="+", default=["30s", "5m"])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    print("| Set | Budget | Dice | Per seed | HD95 (mm) | Steps | Training (s) | Validation (s) | Command (s) |")
    print("|---" * 9 + "|")
    results = {name: [] for name in options.sets}
    for name in options.sets:
        for budget in options.budgets:
            runs = [train(options, name, budget, seed) for seed in range(options.seeds)]
            print(row(name, budget, runs), flush=True)
            results[name] += runs
    plot(results, options.out / "dice-against-time.png")


if __name__ == "__main__":
    main()
