"""Variants of two small models that the real nnU-Net trained, and scans to try them on.

`data_gen/make_nnunet_folders.py` has stored what nnU-Net predicts with each variant on each scan.
"""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

STORED = Path(__file__).parent / "stored" / "nnunet"
SAMPLED = np.s_[:, 1::4, 1::4, 1::4]
"""The voxels whose probabilities are stored."""


class Folder:
    """A copy of a stored results folder, to edit and then `save`."""

    def __init__(self, path, configuration="3d_fullres"):
        self.path = Path(shutil.copytree(STORED / configuration, path))
        self.plans, self.dataset = (json.loads((path / name).read_text()) for name in ("plans.json", "dataset.json"))
        self.configuration = self.plans["configurations"][configuration]
        self.checkpoint = torch.load(path / "fold_0" / "checkpoint_final.pth", weights_only=False)
        self.weights = self.checkpoint["network_weights"]

    def save(self, fold=0):
        (self.path / "plans.json").write_text(json.dumps(self.plans))
        (self.path / "dataset.json").write_text(json.dumps(self.dataset))
        (self.path / f"fold_{fold}").mkdir(exist_ok=True)
        torch.save(self.checkpoint, self.path / f"fold_{fold}" / "checkpoint_final.pth")
        return self.path


def as_trained(folder):
    pass


def transposed(folder):
    folder.plans |= {"transpose_forward": [1, 2, 0], "transpose_backward": [2, 0, 1]}
    dimensions = len(folder.configuration["patch_size"])
    folder.configuration |= {"spacing": [1.2, 1.5, 1.7][-dimensions:], "patch_size": [12, 16, 28][-dimensions:]}
    folder.checkpoint["inference_allowed_mirroring_axes"] = (0,)


def reoriented(folder):
    transposed(folder)
    folder.plans["image_reader_writer"] = "NibabelIOWithReorient"


def thick_and_masked(folder):
    folder.configuration |= {"spacing": [3.9, 1.2, 1.2], "patch_size": [8, 20, 20], "use_mask_for_norm": [True, True]}


def other_scalings(folder):
    folder.configuration["normalization_schemes"] = ["CTNormalization", "RescaleTo01Normalization"]
    measured = {"percentile_00_5": 40.0, "percentile_99_5": 300.0, "mean": 180.0, "std": 90.0}
    folder.plans["foreground_intensity_properties_per_channel"]["0"] = measured
    folder.configuration["resampling_fn_data_kwargs"]["order"] = 1


def regions(folder):
    labels = {"background": 0, "organs": [1, 2, 3], "kidney or spleen": [2, 3], "spleen": 3, "ignore": 4}
    folder.dataset |= {"labels": labels, "regions_class_order": [1, 2, 3]}
    for name, tensor in folder.weights.items():
        if "seg_layers" in name:
            folder.weights[name] = tensor[1:] - tensor[0]


def old_plans(folder):
    arguments = folder.configuration.pop("architecture")["arch_kwargs"]
    folder.dataset["modality"] = folder.dataset.pop("channel_names")
    folder.configuration |= {
        "UNet_class_name": "PlainConvUNet",
        "UNet_base_num_features": arguments["features_per_stage"][0],
        "unet_max_num_features": 320,
        "n_conv_per_stage_encoder": arguments["n_conv_per_stage"],
        "n_conv_per_stage_decoder": arguments["n_conv_per_stage_decoder"],
        "num_pool_per_axis": [2, 2, 2],
        "pool_op_kernel_sizes": arguments["strides"],
        "conv_kernel_sizes": arguments["kernel_sizes"],
    }
    folder.plans["configurations"]["mine"] = {"inherits_from": "3d_fullres", "patch_size": [16, 16, 20]}
    folder.checkpoint["init_args"]["configuration"] = "mine"


def two_folds(folder):
    """A surer and different second fold, so that the mean of logits is far from that of probabilities."""
    folder.save(fold=1)
    for name, tensor in folder.weights.items():
        if "seg_layers" in name:
            folder.weights[name] = 2 * tensor[[0, 2, 1, 3]]


VARIANTS = {
    f"{configuration}-{edit.__name__}": (configuration, edit)
    for configuration, edits in {
        "3d_fullres": (
            as_trained,
            transposed,
            reoriented,
            thick_and_masked,
            other_scalings,
            regions,
            old_plans,
            two_folds,
        ),
        "2d": (as_trained, transposed),
    }.items()
    for edit in edits
}
MIRRORED = ("3d_fullres-transposed", "2d-as_trained", "2d-transposed")


def write_variant(name, path):
    configuration, edit = VARIANTS[name]
    folder = Folder(path, configuration)
    edit(folder)
    return folder.save()


def write_scans(folder):
    """One scan as it is; turned, with thick slices, a blank border and holes; and at twice the planned voxel size."""
    plain = np.load(STORED / "scan.npy")
    holed = np.pad(plain[:, ::2], [(3, 0), (1, 2), (0, 5), (0, 0)])
    holed[3:9, :, :6] = holed[12:15, 4:7, 12:15] = holed[18:22, 5:8, 8:12, 0] = 0
    scans = {
        "plain": (plain, np.diag([1.4, 1.6, 1.5, 1])),
        "turned": (holed, np.array([[0, 0, -1.3, 0], [1.7, 0, 0, 0], [0, -7.8, 0, 0], [0, 0, 0, 1]])),
        "coarse": (plain[3:20, 4:19, 5:18], np.diag([-2.4, -2.4, 2.4, 1])),
    }
    folder.mkdir(parents=True)
    for name, (voxels, affine) in scans.items():
        for channel in range(2):
            nib.save(nib.Nifti1Image(voxels[..., channel], affine), folder / f"{name}_{channel:04d}.nii.gz")
    return list(scans)
