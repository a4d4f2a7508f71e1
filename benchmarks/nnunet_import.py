"""Predicts the same scans with an nnU-Net model and with its import, and compares masks, time and memory. Linux only.

nnunet-env/bin/python benchmarks/nnunet_import.py FOLDER SCANS --out FOLDER [--mirror] [--rounds 3]

It runs in the environment that nnunet_peer.py describes. FOLDER is DatasetNNN_Name/TRAINER__PLANS__CONFIGURATION,
and SCANS holds .nii.gz files that are named as nnU-Net needs them. nnU-Net runs twice: with its default worker
processes, and with none, which is its leanest way.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
import psutil

SAMPLE_SECONDS = 0.25
LEAST_AGREEMENT = 0.995
NNUNET = "from nnunetv2.inference.predict_from_raw_data import predict_entry_point; predict_entry_point()"
"""What the command nnUNetv2_predict runs."""
WITH_OWN_CORES = "import multiprocessing, os; multiprocessing.cpu_count = lambda: len(os.sched_getaffinity(0))"
"""nnU-Net starts a thread for each of the machine's cores, which would slow it down under taskset."""


class Cost(NamedTuple):
    cpu_seconds: float
    seconds: float
    megabytes: float
    """The peak of all its processes together. A page that several of them share counts once."""


def measure(command, log):
    started, peak = time.perf_counter(), 0
    with log.open("w") as stream, subprocess.Popen(command, stdout=stream, stderr=stream) as process:
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.NoSuchProcess):
                main = psutil.Process(process.pid)
                peak = max(peak, sum(map(resident_bytes, [main, *main.children(recursive=True)])))
            time.sleep(SAMPLE_SECONDS)
    _, status, usage = ended
    if status:
        sys.exit(log.read_text())
    peak = max(peak, usage.ru_maxrss * 1024)  # A sample can miss a short peak.
    return Cost(usage.ru_utime + usage.ru_stime, time.perf_counter() - started, peak / 1e6)


def resident_bytes(process):
    """Mapped libraries are counted for the first process alone."""
    memory = process.memory_info()
    return memory.rss if process.ppid() == os.getpid() else memory.rss - memory.shared


def agreement(theirs, ours):
    """Per scan: the voxels that either labels, and how many of those have the same label in both."""
    counts = []
    for path in sorted(theirs.glob("*.nii.gz")):
        one, other = (np.asarray(nib.load(folder / path.name).dataobj) for folder in (theirs, ours))
        labelled = (one != 0) | (other != 0)
        counts.append((labelled.sum(), (one == other)[labelled].sum()))
    return np.array(counts).T


def commands(options):
    """Each lacks the folder for its masks, which goes last."""
    folds = sorted(fold.name.removeprefix("fold_") for fold in options.folder.glob("fold_[0-9]*")) or ["all"]
    trainer, plans, configuration = options.folder.name.split("__")
    theirs = [sys.executable, "-c", f"{WITH_OWN_CORES}; {NNUNET}", "-d", options.folder.parent.name]
    theirs += ["-tr", trainer, "-p", plans, "-c", configuration, "-f", *folds]
    theirs += ["-i", options.scans, "-device", "cpu", "--disable_progress_bar"]
    ours = [sys.executable, "-m", "medtrain", "predict", options.out / "model", options.scans, "--device", "cpu"]
    ours += ["--accept", "model_orientation", "--keep-parts"]  # As nnUNetv2_predict has it.
    if options.mirror:
        ours.append("--mirror")
    else:
        theirs.append("--disable_tta")
    return {
        "medtrain": [*ours, "--out"],
        "nnU-Net": [*theirs, "-o"],
        "nnU-Net, no workers": [*theirs, "-npp", "0", "-nps", "0", "-o"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda name: Path(name).resolve())
    parser.add_argument("scans", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the model, the masks and the logs")
    parser.add_argument("--mirror", action="store_true", help="both average over mirror images")
    parser.add_argument("--rounds", type=int, default=3, help="of each in turn; the table has the medians")
    parser.add_argument("--skip-workers", action="store_true", help="leave out nnU-Net's default way")
    options = parser.parse_args()
    os.environ |= {"nnUNet_results": str(options.folder.parent.parent)}

    subprocess.run(
        [sys.executable, "-m", "medtrain", "import", options.folder, "--out", options.out / "model"], check=True
    )
    ways = commands(options)
    if options.skip_workers:
        del ways["nnU-Net"]
    costs = {name: [] for name in ways}
    for _ in range(options.rounds):
        for name, command in ways.items():
            shutil.rmtree(options.out / name, ignore_errors=True)
            costs[name].append(measure([*command, options.out / name], options.out / f"{name}.log"))

    print("| Program | CPU time (s) | Time (s) | Peak memory (MB) |\n|---|---|---|---|")
    for name, rounds in costs.items():
        median = Cost(*map(statistics.median, zip(*rounds, strict=True)))
        print(f"| {name} | {median.cpu_seconds:.1f} | {median.seconds:.1f} | {median.megabytes:.0f} |")
    labelled, same = agreement(options.out / "nnU-Net, no workers", options.out / "medtrain")
    share = same.sum() / labelled.sum()
    print(f"Of {labelled.sum():,} foreground voxels in {len(same)} scans, {share:.3%} agree.")
    print(f"The worst scan has {min(same[labelled > 0] / labelled[labelled > 0]):.3%}.")
    return 0 if share >= LEAST_AGREEMENT else 1


if __name__ == "__main__":
    sys.exit(main())
