"""Peak memory of real `medtrain` commands on generated volumes. Linux only; needs about 2 GB of disk.

python benchmarks/memory.py cases      # ten times the cases should add under 20% to training's private memory
python benchmarks/memory.py predict    # a 512×512×400 scan with 100 labels should be predicted within 8 GB
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import psutil

SAMPLE_SECONDS = 0.02
FEW_CASES, MANY_CASES, CASE_SHAPE, MOST_GROWTH = 20, 200, (96, 96, 96), 0.2
SCAN_SHAPE, SCAN_SPACING, LABELS, MOST_BYTES = (512, 512, 400), (0.8, 0.8, 1.0), 100, 8e9
SHORT_RUN = ("data.patch_size=[32,32,32]", "trainer.max_steps=200", "validation.every_steps=0", "validation.overlap=0")
ONE_CONVOLUTION = ("model._target_=torch.nn.Conv3d", "model.kernel_size=1", "model.in_channels=1")


@dataclass
class Peak:
    private: int
    """Anonymous resident bytes of the process and its children, sampled. Mapped cache files do not count."""
    resident: int
    """The kernel's own high-water mark for the largest process, mapped files included."""


def measure(folder: Path, *arguments: object) -> Peak:
    command = [sys.executable, "-m", "medtrain", *map(str, arguments)]
    environment = os.environ | {"MEDTRAIN_CACHE": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, env=environment, stdout=sys.stderr) as process:
        private = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            private = max(private, private_bytes(process.pid))
            time.sleep(SAMPLE_SECONDS)
    _, status, usage = ended
    if status:
        sys.exit(f"This failed: {' '.join(command)}")
    return Peak(private, usage.ru_maxrss * 1024)


def private_bytes(pid: int) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total


def save(path: Path, voxels: np.ndarray, spacing: tuple[float, ...] = (1, 1, 1)) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, np.diag([*spacing, 1])), path)


def write_dataset(root: Path, cases: int, labels: int) -> Path:
    """Noisy scans with a block in the middle that is cut into `labels` parts."""
    label = np.zeros(CASE_SHAPE, np.uint8)
    block = label[32:64, 32:64, 32:64]
    block[...] = (1 + np.arange(block.size) * labels // block.size).reshape(block.shape)
    for number in range(cases):
        noise = np.random.default_rng(number).integers(0, 50, CASE_SHAPE, dtype=np.int16)
        save(root / "images" / f"case{number}.nii", noise + 100 * label.astype(np.int16))
        save(root / "labels" / f"case{number}.nii.gz", label)
    return root


def cases(folder: Path) -> bool:
    peaks = []
    for count in (FEW_CASES, MANY_CASES):
        here = folder / f"{count}-cases"
        settings = [f"data.root={write_dataset(here / 'data', count, labels=2)}", f"run.dir={here / 'run'}"]
        peaks.append(measure(here, "train", *settings, *SHORT_RUN, "launch.threads=1").private)
        print(f"train, {count} cases: {peaks[-1] / 1e6:.0f} MB private")
    growth = peaks[1] / peaks[0] - 1
    print(f"growth: {growth:+.1%} (limit {MOST_GROWTH:+.0%})")
    return growth < MOST_GROWTH


def predict(folder: Path) -> bool:
    settings = [f"data.root={write_dataset(folder / 'data', 2, LABELS)}", f"run.dir={folder / 'run'}", "data.folds=2"]
    network = [*ONE_CONVOLUTION, f"model.out_channels={LABELS + 1}", "data.patch_size=[128,128,128]"]
    measure(folder, "train", *settings, *network, "trainer.max_steps=1", "trainer.batch_size=1", "launch.threads=1")
    scan = folder / "scan.nii"
    save(scan, np.random.default_rng(0).integers(0, 10_000, SCAN_SHAPE, dtype=np.int16), SCAN_SPACING)
    peak = measure(folder, "predict", folder / "run", scan, "--out", folder / "masks", "--threads", 1)
    print(f"predict: {peak.resident / 1e9:.2f} GB resident (limit {MOST_BYTES / 1e9:.0f} GB)")
    return peak.resident < MOST_BYTES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figure", choices=("cases", "predict"))
    figure = {"cases": cases, "predict": predict}[parser.parse_args().figure]
    with tempfile.TemporaryDirectory(prefix="medtrain-memory-") as folder:
        return 0 if figure(Path(folder)) else 1


if __name__ == "__main__":
    sys.exit(main())
