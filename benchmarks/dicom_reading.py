"""Time the reading of one CT series from its folder to a float32 array, by medtrain and by SimpleITK.

    python benchmarks/dicom_reading.py [FOLDER]

With no folder, it generates a series of 500 slices of 512×512. Each reading is the first in a new process, after its
imports, with one thread and the files in the page cache. Times are of the CPU, so other work disturbs them little.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import numpy as np


def with_medtrain(folder: Path) -> float:
    from medtrain.imaging.volumes import ReadOptions, read_image

    import_module("medtrain.imaging.formats.dicom.series")
    start = time.process_time()
    read_image([folder], ReadOptions())
    return time.process_time() - start


def with_simpleitk(folder: Path) -> float:
    import SimpleITK

    SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    start = time.process_time()
    files = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder))
    SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(files, SimpleITK.sitkFloat32))
    return time.process_time() - start


def compare(folder: Path, repeats: int) -> None:
    seconds: dict[str, list[float]] = {"medtrain": [], "SimpleITK": []}
    for _ in range(repeats):
        for name, reader in (("medtrain", with_medtrain), ("SimpleITK", with_simpleitk)):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds[name].append(pool.apply(reader, (folder,)))
    for name, times in seconds.items():
        print(f"{name:<10} median {statistics.median(times):.2f} s, from {min(times):.2f} to {max(times):.2f}")
    print(f"ratio      {statistics.median(seconds['medtrain']) / statistics.median(seconds['SimpleITK']):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", help="a folder with one series")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.folder is None:
            sys.path.append(str(Path(__file__).resolve().parents[1] / "data_gen"))
            voxels = np.random.default_rng(0).integers(-1000, 1000, (500, 512, 512), np.int16).T
            import_module("make_dicom_export").write_series(Path(scratch, "CT"), voxels, "P1")
        compare(arguments.folder or Path(scratch, "CT"), arguments.repeats)
