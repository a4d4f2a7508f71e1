"""How well `expected_dice` ranks and foretells the true Dice, on scans as they are and degraded.

    python benchmarks/expected_dice.py DATASET RUN [RUN ...] [--cases N]

DATASET is in nnU-Net's layout, and the validation cases of its first split are the test. Each RUN is a run or a
cross-validation that has neither trained nor validated on them, such as the cv folder that wrong_labels.py leaves.
Each scan is segmented twice: as it is, and with one degradation of a random strength.
"""

import argparse
import json
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage, stats

import medtrain


def noisy(scan, strength, random):
    return scan + random.normal(0, strength * scan[scan > scan.min()].std(), scan.shape)


def blurred(scan, strength, random):
    """Within the slices, by up to 3% of their width."""
    return ndimage.gaussian_filter(scan, (*[strength * 0.03 * scan.shape[0]] * 2, 0))


def ghosted(scan, strength, random):
    """A shifted copy shows through, as when the patient moves."""
    axis = random.integers(2)
    return (1 - strength / 2) * scan + strength / 2 * np.roll(scan, scan.shape[axis] // 10, axis)


def shaded(scan, strength, random):
    """A smooth field multiplies the intensities."""
    x, y = (np.linspace(0, 2 * np.pi, edge) + random.uniform(0, 2 * np.pi) for edge in scan.shape[:2])
    return scan * np.exp(strength * np.add.outer(np.sin(x), np.sin(y)))[..., None]


DEGRADATIONS = (noisy, blurred, ghosted, shaded)


def test_scans(dataset, count):
    """Yields the name of the degradation or `None`, the voxels, their affine and the label."""
    names = sorted(json.loads((dataset / "splits_final.json").read_text())[0]["val"])
    for number, name in enumerate(names[:count]):
        image = nib.load(dataset / "imagesTr" / f"{name}_0000.nii.gz")
        scan, label = image.get_fdata(), np.asarray(nib.load(dataset / "labelsTr" / f"{name}.nii.gz").dataobj)
        yield None, scan, image.affine, label
        random, degrade = np.random.default_rng(number), DEGRADATIONS[number % len(DEGRADATIONS)]
        # The blank border is no part of the picture.
        degraded = np.where(scan > scan.min(), degrade(scan, random.uniform(0.2, 1), random).clip(scan.min()), scan)
        yield degrade.__name__, degraded, image.affine, label


def true_dice(mask, label, labels):
    """The mean over the structures that either has."""
    pairs = [(np.isin(mask, values), np.isin(label, values)) for values in labels.values()]
    return np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs if a.any() or b.any()])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="join several with commas for an ensemble")
    parser.add_argument("--cases", type=int, help="only the first so many")
    options = parser.parse_args()
    print("| Run | Scans | Count | Mean Dice | Mean expected | Mean absolute error | Rank correlation |")
    print("|---|---|---|---|---|---|---|")
    for run in options.runs:
        predictor, rows = medtrain.Predictor(run.split(",")), []
        for degradation, scan, affine, label in test_scans(options.dataset, options.cases):
            found = predictor.segment(scan, affine)
            dice = true_dice(np.asarray(found.mask.dataobj), label, predictor.labels)
            rows.append(
                (
                    degradation is not None,
                    dice,
                    np.nan if found.expected_dice is None else found.expected_dice,
                    -found.doubt,
                )
            )
        is_degraded, dice, expected, order = map(np.array, zip(*rows, strict=True))
        for title, chosen in {"All": slice(None), "Clean": ~is_degraded, "Degraded": is_degraded}.items():
            figures = dice[chosen].mean(), expected[chosen].mean(), np.abs(dice - expected)[chosen].mean()
            rank = stats.spearmanr(dice[chosen], order[chosen]).statistic
            cells = [run, title, str(len(dice[chosen])), *(f"{each:.3f}" for each in figures), f"{rank:.2f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
