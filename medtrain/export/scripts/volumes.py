"""NIfTI scans in RAS axis order, and masks written back so that they overlay their source."""

import gzip
import math
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel import orientations

_RAS = np.array([[0, 1], [1, 1], [2, 1]])
_MILLIMETRES_IN_UNIT = {1: 1000.0, 2: 1.0, 3: 0.001}
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units"),
)


@dataclass(frozen=True, eq=False)
class Scan:
    voxels: np.ndarray
    """float32, C×X×Y×Z in RAS order."""
    spacing: tuple[float, ...]
    turn: np.ndarray
    """From the first file's axis order to RAS, as nibabel writes an orientation."""
    header: nib.Nifti1Header


def read_scan(paths: Sequence[Path], trusted_affine: str | None) -> Scan:
    """A scan from one file per channel, or from files with channels along a fourth axis."""
    images = [_load(path) for path in paths]
    first_unit = _unit(images[0].header) or 1.0
    affines = [
        np.diag([_unit(image.header) or first_unit] * 3 + [1.0]) @ _transform(image.header, trusted_affine)
        for image in images
    ]
    turn = orientations.io_orientation(affines[0])
    ras_affine = affines[0] @ orientations.inv_ornt_aff(turn, images[0].shape[:3])
    channels: list[np.ndarray] = []
    for image, affine in zip(images, affines, strict=True):
        # Turned towards the first file and not the world: near 45 degrees, rounding would decide the nearest axis.
        own_turn = orientations.io_orientation(np.linalg.solve(ras_affine, affine))
        voxels = orientations.apply_orientation(_voxels(image), own_turn)
        own_affine = affine @ orientations.inv_ornt_aff(own_turn, image.shape[:3])
        if channels and not (voxels.shape[:3] == channels[0].shape and _coincide(ras_affine, own_affine, voxels.shape)):
            raise ValueError("Its channels are on different grids. Resample them onto one.")
        channels += [_without_missing(channel) for channel in np.moveaxis(voxels, 3, 0)]
    spacing = tuple(_without_rounding_noise(float(size)) for size in np.linalg.norm(ras_affine[:3, :3], axis=0))
    return Scan(np.stack(channels), spacing, turn, images[0].header)


def write_mask(path: Path, mask: np.ndarray, scan: Scan) -> None:
    """Write the source's geometry and nothing else of its header, whose text can name the patient."""
    stored = orientations.apply_orientation(mask, orientations.ornt_transform(_RAS, scan.turn))
    if math.prod(scan.header.get_data_shape()[3:]) == 1:
        stored = stored.reshape(scan.header.get_data_shape())
    image_class = nib.Nifti2Image if isinstance(scan.header, nib.Nifti2Header) else nib.Nifti1Image
    image = image_class(stored, None, dtype=stored.dtype)
    image.header["pixdim"][:4] = scan.header["pixdim"][:4]
    for field in _GEOMETRY_FIELDS:
        image.header[field] = scan.header[field]
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        partial.write_bytes(gzip.compress(image.to_bytes(), 1, mtime=0))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _load(path: Path) -> nib.Nifti1Pair:
    image = nib.load(path)
    if not isinstance(image, nib.Nifti1Pair):
        raise ValueError(f"{path.name} is not a NIfTI volume. Convert it to one.")
    if image.ndim < 3 or sum(size > 1 for size in image.shape[3:]) > 1 or image.get_data_dtype().kind not in "iuf":
        raise ValueError(f"{path.name} is not a 3D volume of real numbers with at most one axis of channels.")
    return image


def _voxels(image: nib.Nifti1Pair) -> np.ndarray:
    # Scaled in float64 and only then rounded, as in training.
    return image.get_fdata(caching="unchanged").astype(np.float32).reshape(*image.shape[:3], -1)


def _without_missing(channel: np.ndarray) -> np.ndarray:
    finite = np.isfinite(channel)
    if finite.mean() < 0.5:
        raise ValueError("Most of its voxels are NaN or infinite. Replace them with the background value.")
    # The lowest value is the background of a scan: air in CT, no signal in MR.
    return np.where(finite, channel, channel.min(where=finite, initial=np.inf))


def _unit(header: nib.Nifti1Header) -> float | None:
    return _MILLIMETRES_IN_UNIT.get(int(header["xyzt_units"]) & 7)


def _transform(header: nib.Nifti1Header, trusted: str | None) -> np.ndarray:
    declared = [name for name in ("sform", "qform") if header[f"{name}_code"] > 0]
    usable = {}
    for name in declared or ["base_affine"]:
        with suppress(ValueError):  # A quaternion longer than 1 is no rotation.
            matrix = getattr(header, f"get_{name}")()
            least_volume = 1e-3 * np.linalg.norm(matrix[:3, :3], axis=0).prod()
            if np.isfinite(matrix).all() and abs(np.linalg.det(matrix[:3, :3])) > least_volume:
                usable[name] = matrix
    if not usable:
        raise ValueError("Its affine is damaged and gives the voxels no size or place.")
    if len(usable) == 1 or _agree(usable["qform"], usable["sform"]):
        return next(iter(usable.values()))
    if trusted not in usable:
        raise ValueError("Its qform and sform disagree. Choose with --affine qform or --affine sform.")
    return usable[trusted]


def _agree(qform: np.ndarray, sform: np.ndarray) -> bool:
    spacing = np.linalg.norm(sform[:3, :3], axis=0)
    directions = sform[:3, :3] / spacing
    # A qform cannot express shear, so it may differ by as much as the sform has.
    shear = np.abs(directions.T @ directions - np.eye(3)).max()
    same_axes = np.abs(qform[:3, :3] / spacing - directions).max() < 0.01 + 1.5 * shear
    return bool(same_axes and np.linalg.norm(qform[:3, 3] - sform[:3, 3]) < spacing.min() / 2)


def _coincide(reference: np.ndarray, affine: np.ndarray, shape: Sequence[int]) -> bool:
    corners = np.array(list(np.ndindex(2, 2, 2))) * shape[:3] - 0.5
    drift_in_voxels = np.abs(nib.affines.apply_affine(np.linalg.solve(reference, affine), corners) - corners).max()
    return bool(drift_in_voxels < min(0.1 + max(shape[:3]) / 1000, 0.5))


def _without_rounding_noise(size: float) -> float:
    short = float(f"{size:.5g}")
    return short if abs(short - size) < 1e-6 * size else float(f"{size:.7g}")
