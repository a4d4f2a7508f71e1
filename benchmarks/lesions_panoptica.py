"""Compare `medtrain evaluate --lesions` with panoptica, on real lesion masks and distorted copies of them.

    python benchmarks/lesions_panoptica.py MASK [MASK ...] --python PYTHON_WITH_MEDTRAIN

Run it in an environment with panoptica and nibabel. It exits with 1 if a count or a score differs.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import panoptica
from scipy import ndimage

THRESHOLDS = (0.0, 0.1, 0.5)
NOISE_LEVELS = (0.05, 0.1)
COLUMNS = (
    "lesions_found",
    "lesions_missed",
    "lesions_false_positive",
    "lesion_precision",
    "lesion_recall",
    "lesion_f1",
)


def write_cases(masks: list[Path], folder: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Smoothing and noise merge, split, lose and invent lesions."""
    random, cases = np.random.default_rng(0), {}
    for number, path in enumerate(masks):
        image = nib.load(path)
        reference = (np.asarray(image.dataobj) > 0).astype(np.uint8)
        reference = reference[ndimage.find_objects(reference)[0]]
        smooth = ndimage.gaussian_filter(reference.astype(np.float32), 0.8)
        for level in NOISE_LEVELS:
            noise = ndimage.gaussian_filter(random.standard_normal(reference.shape, np.float32), 1.5)
            prediction = (smooth + level * noise / noise.std() > 0.3).astype(np.uint8)
            name = f"mask{number}_noise{round(100 * level)}"
            cases[name] = prediction, reference
            for side, voxels in (("predictions", prediction), ("labels", reference)):
                (folder / side).mkdir(exist_ok=True)
                nib.save(nib.Nifti1Image(voxels, image.affine), folder / side / f"{name}.nii")
    return cases


def with_medtrain(python: str, folder: Path, threshold: float) -> dict[str, list[float]]:
    command = [python, "-m", "medtrain", "evaluate", folder / "predictions", folder / "labels", "--out", folder / "out"]
    subprocess.run([*command, "--lesions", f"--lesion-iou={threshold}"], check=True, stdout=subprocess.DEVNULL)
    with (folder / "out/lesions.csv").open() as stream:
        matches = [row for row in csv.DictReader(stream) if row["outcome"] == "found"]
    scores = {}
    with (folder / "out/cases.csv").open() as stream:
        for row in csv.DictReader(stream):
            dice = np.mean([float(match["dice"]) for match in matches if match["case"] == row["case"]])
            scores[row["case"]] = [*(float(row[column]) for column in COLUMNS), dice]
    return scores


def with_panoptica(prediction: np.ndarray, reference: np.ndarray, threshold: float) -> list[float]:
    evaluator = panoptica.Panoptica_Evaluator(
        expected_input=panoptica.InputType.SEMANTIC,
        instance_approximator=panoptica.ConnectedComponentsInstanceApproximator(),
        instance_matcher=panoptica.NaiveThresholdMatching(matching_threshold=threshold, strict_threshold=not threshold),
        instance_metrics=[panoptica.Metric.DSC],
        global_metrics=[],
    )
    result = evaluator.evaluate(prediction, reference, result_all=False)["ungrouped"]
    return [result.tp, result.fn, result.fp, result.prec, result.rec, result.rq, result.sq_dsc]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("masks", type=Path, nargs="+")
    parser.add_argument("--python", required=True)
    arguments = parser.parse_args()
    differences = []
    with tempfile.TemporaryDirectory() as scratch:
        cases = write_cases(arguments.masks, Path(scratch))
        for threshold in THRESHOLDS:
            for name, ours in with_medtrain(arguments.python, Path(scratch), threshold).items():
                differences.append(np.abs(np.subtract(ours, with_panoptica(*cases[name], threshold))).max())
                counts = "{:.0f} found, {:.0f} missed, {:.0f} false".format(*ours)
                print(f"IoU {threshold}, {name}: {counts}; largest difference {differences[-1]:.1g}", flush=True)
    sys.exit(not np.max(differences) < 1e-9)
