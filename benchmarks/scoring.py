"""Time `medtrain evaluate` on one CT with many labels and a prediction that is strewn with stray voxels.

    python benchmarks/scoring.py LABEL_MAP [--keep FOLDER] [EVALUATE'S OPTIONS]

The label map is enlarged to 512×512×300 voxels over the same field of view. The prediction is that map moved by two
voxels along one axis and one along another, with a random label in 1% of the scan's voxels.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np

SHAPE = (512, 512, 300)


def write_case(source: Path, folder: Path, stray_share: float) -> None:
    image = nib.load(source)
    nearest = [np.arange(edge) * size // edge for edge, size in zip(SHAPE, image.shape, strict=True)]
    reference = np.asarray(image.dataobj, np.uint8)[np.ix_(*nearest)]
    prediction = np.roll(reference, (2, 1), axis=(0, 1))
    random = np.random.default_rng(0)
    stray = random.integers(prediction.size, size=round(stray_share * prediction.size))
    prediction.flat[stray] = random.choice(np.unique(image.dataobj)[1:], len(stray))
    affine = nib.affines.rescale_affine(
        image.affine, image.shape, image.header.get_zooms() * np.divide(image.shape, SHAPE)
    )
    folder.mkdir(parents=True, exist_ok=True)
    for name, voxels in (("reference", reference), ("prediction", prediction)):
        nib.save(nib.Nifti1Image(voxels, affine), folder / f"{name}.nii.gz")


def time_evaluate(folder: Path, options: list[str]) -> None:
    files = [folder / "prediction.nii.gz", folder / "reference.nii.gz"]
    command = [sys.executable, "-m", "medtrain", "evaluate", *files, "--out", folder / "scores", *options]
    start = time.monotonic()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    wall, used = time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{used.ru_utime + used.ru_stime:.1f} s of CPU, {wall:.1f} s on the clock, {used.ru_maxrss / 1e6:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("label_map", type=Path)
    parser.add_argument("--stray", type=float, default=0.01, help="the share of stray voxels")
    parser.add_argument("--keep", type=Path, help="a folder for the case, which is used again if it is there")
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        if not (folder / "prediction.nii.gz").exists():
            write_case(arguments.label_map, folder, arguments.stray)
        time_evaluate(folder, options)
