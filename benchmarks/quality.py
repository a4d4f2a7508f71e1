"""Trains each real dataset with a time budget and no other setting, and tabulates and plots the validation Dice.

python benchmarks/quality.py --data FOLDER --out FOLDER [--sets ...] [--budgets 30s 5m] [--seeds 3] [KEY=VALUE ...]

Runs that are finished under --out are not trained again, and the table and the plot show all of them. So both can be
filled in a part at a time.
"""

import argparse
import itertools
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
TIMING = "command-seconds.txt"
"""Written into a run's folder when the command has ended."""


def train(options, name, budget, seed):
    run = options.out / name / budget / f"seed-{seed}"
    if (run / TIMING).exists():
        return
    root, split = (options.data / part for part in SETS[name])
    settings = [f"data.root={root}", f"data.split={split}", f"trainer.budget={budget}", f"seed={seed}"]
    command = [sys.executable, "-m", "medtrain", "train", f"run.dir={run}", *settings, *options.overrides]
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    (run / TIMING).write_text(str(time.perf_counter() - started))


def finished_runs(folder):
    """The summaries of one set's runs by budget, shortest first, each with the time of its whole command."""
    runs = {}
    for timing in sorted(folder.glob(f"*/*/{TIMING}")):
        summary = json.loads(timing.with_name("summary.json").read_text())
        runs.setdefault(timing.parent.parent.name, []).append(summary | {"command_seconds": float(timing.read_text())})
    return dict(sorted(runs.items(), key=lambda item: item[1][0]["train_seconds"]))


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


def plot(results, peers, path):
    figure = Figure(figsize=(2.6 * len(results), 3.4), layout="constrained")
    for axes, (name, budgets) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        seconds = [statistics.fmean(run["train_seconds"] for run in runs) for runs in budgets.values()]
        dice = [statistics.fmean(run["dice"]["mean"] for run in runs) for runs in budgets.values()]
        axes.semilogx(seconds, dice, "o-", label="medtrain")
        if tries := [peer for peer in peers if Path(peer["dataset"]).name == name and "post-processed" in peer]:
            best = max(tries, key=lambda peer: peer["post-processed"]["dice"])
            axes.semilogx(best["train_seconds"], best["post-processed"]["dice"], "s", label="nnU-Net")
        axes.set_xticks(seconds, budgets)
        axes.minorticks_off()
        axes.set(title=name, xlabel="Training time")
        axes.margins(0.2)
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Mean validation Dice")
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(handles=list(lines.values()), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="further settings, to try an idea")
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds the datasets")
    parser.add_argument("--out", type=Path, required=True, help="gets the runs and dice-against-time.png")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--budgets", nargs="+", default=["30s", "5m"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer", type=Path, help="the results.jsonl of nnunet_peer.py, to plot nnU-Net's best")
    options = parser.parse_args()

    for name, budget, seed in itertools.product(options.sets, options.budgets, range(options.seeds)):
        train(options, name, budget, seed)

    results = {name: runs for name in SETS if (runs := finished_runs(options.out / name))}
    print("| Set | Budget | Dice | Per seed | HD95 (mm) | Steps | Training (s) | Validation (s) | Command (s) |")
    print("|---" * 9 + "|")
    for name, budgets in results.items():
        for budget, runs in budgets.items():
            print(row(name, budget, runs))
    peers = [json.loads(line) for line in options.peer.read_text().splitlines()] if options.peer else []
    plot(results, peers, options.out / "dice-against-time.png")


if __name__ == "__main__":
    main()
