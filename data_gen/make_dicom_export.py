#!/usr/bin/env python3
"""Write synthetic patients as a hospital exports them: a folder each, with a CT series and an RT Structure Set."""

import argparse
from pathlib import Path

import numpy as np
from pydicom import Dataset, FileMetaDataset, dcmread, uid

from medtrain.imaging.labels import LabelSet
from medtrain.imaging.volumes import ReadOptions, read_grid, write_mask

SPACING = (2.0, 2.0, 3.0)
INTERCEPT = -1024


def write_series(folder: Path, hounsfield: np.ndarray, patient: str) -> None:
    """An axial CT of columns × rows × slices."""
    folder.mkdir(parents=True)
    image = Dataset()
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    image.SOPClassUID, image.Modality = uid.CTImageStorage, "CT"
    image.ImageType = ["ORIGINAL", "PRIMARY", "AXIAL"]
    image.PatientID, image.PatientName = patient, f"Phantom^{patient}"
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"):
        setattr(image, keyword, uid.generate_uid())
    image.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    image.PixelSpacing, image.SliceThickness = list(SPACING[:2]), SPACING[2]
    image.RescaleSlope, image.RescaleIntercept = 1, INTERCEPT
    for level, plane in enumerate(hounsfield.T):
        image.InstanceNumber, image.ImagePositionPatient = level + 1, [0, 0, level * SPACING[2]]
        image.set_pixel_data((plane - INTERCEPT).astype(np.int16), "MONOCHROME2", 16)
        image.save_as(folder / f"IM{level:04d}.dcm", enforce_file_format=True)


def phantom(size: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A body with a tumour (1) and a cord (2), in Hounsfield units, and its labels."""
    position = np.moveaxis(np.indices((size,) * 3), 0, -1) / (size - 1) * 2 - 1
    label = np.zeros((size,) * 3, np.uint8)
    label[np.linalg.norm(position - random.uniform(-0.35, 0.05, 3), axis=-1) < random.uniform(0.3, 0.4)] = 1
    label[np.linalg.norm(position[..., :2] - [random.uniform(-0.1, 0.1), 0.65], axis=-1) < 0.18] = 2
    tissue = np.choose(label, [20, 110, -70]) + random.normal(0, 15, label.shape)
    return np.where(np.linalg.norm(position[..., :2], axis=-1) < 0.95, tissue, -1000), label


def write_patient(folder: Path, number: int, size: int, seed: int) -> None:
    """Every second patient has the tumour under another name, and every third has no contour of the cord."""
    hounsfield, label = phantom(size, np.random.default_rng([seed, number]))
    write_series(folder / "CT", hounsfield, f"P{seed}-{number}")
    structures = {"Tumor" if number % 2 == 0 else "GTV": (1,)}
    if number % 3:
        structures["SpinalCord"] = (2,)
    labels = LabelSet(structures, tuple(values[0] for values in structures.values()))
    grid = read_grid(folder / "CT", ReadOptions())
    write_mask(folder / "RS.dcm", grid.to_ras(label), grid, labels, "rtstruct")
    # medtrain writes a machine's unapproved result, which it would refuse to learn from.
    contours = dcmread(folder / "RS.dcm")
    contours.ApprovalStatus = "APPROVED"
    contours.save_as(folder / "RS.dcm")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("out", type=Path, help="A new folder.")
    parser.add_argument("--cases", type=int, default=10, help="Patients to generate.")
    parser.add_argument("--size", type=int, default=32, help="The edge of a volume, in voxels.")
    parser.add_argument("--seed", type=int, default=0, help="Decides the volumes.")
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists. Name a new folder.")
    for number in range(1, arguments.cases + 1):
        write_patient(arguments.out / f"patient_{number:02d}", number, arguments.size, arguments.seed)
    print(f"Wrote {arguments.cases} patients to {arguments.out}.")
