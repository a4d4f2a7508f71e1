"""Scans and labels in RAS axis order, and results written back so that they overlay their source."""

import gzip
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np

from medtrain import heartbeat
from medtrain.errors import UserError
from medtrain.files import atomic_write
from medtrain.imaging.filenames import case_name, list_volumes
from medtrain.imaging.grid import Grid, grid_on, own_grid
from medtrain.imaging.nifti_file import NiftiFile, ReadOptions

__all__ = [
    "Grid",
    "ReadOptions",
    "Volume",
    "case_name",
    "list_volumes",
    "read_grid",
    "read_image",
    "read_label",
    "write_volume",
]

_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units"),
)
_MOST_MISSING_IN_IMAGE = 0.5
_MOST_MISSING_IN_LABEL = 0.01
_LABEL_ROUNDING = 0.05


@dataclass(frozen=True, eq=False)
class Volume:
    voxels: np.ndarray
    grid: Grid
    notes: tuple[str, ...] = ()
    """What was repaired or assumed, each a sentence that names the file."""


def read_image(paths: Sequence[Path], options: ReadOptions) -> Volume:
    """A scan as float32, C×X×Y×Z, from one file per channel or from files with channels along a fourth axis."""
    missing = [str(path) for path in paths if not os.path.lexists(path)]
    if missing and len(paths) > 1:
        raise UserError(f"Missing channel: there is no {' and no '.join(missing)}. Each case needs all {len(paths)}.")
    files = [NiftiFile(path, options) for path in paths]
    grid = _grid(files[0], None)
    grids = [grid, *(_grid(file, grid) for file in files[1:])]
    stored = [file.read_stored() for file in files]
    voxels = np.empty((sum(file.channels for file in files), *grid.shape), np.float32)
    channels = iter(voxels)
    for file, file_grid in zip(files, grids, strict=True):
        for source in np.moveaxis(file_grid.to_ras(stored.pop(0)), 3, 0):
            channel = next(channels)
            with np.errstate(over="ignore", invalid="ignore"):
                for plane, target in _planes(source, channel):
                    target[...] = _scaled(plane, file)
            _repair_missing(channel, file)
    return Volume(voxels, grid, tuple(note for file in files for note in file.notes))


def read_grid(path: Path, options: ReadOptions) -> Grid:
    """From the header alone."""
    return _grid(NiftiFile(path, options), None)


def read_label(path: Path, options: ReadOptions, on: Grid | None = None) -> Volume:
    """A mask as X×Y×Z integers in the user's values. With `on`, it must cover the voxels of that grid."""
    file = NiftiFile(path, options)
    if file.channels > 1:
        raise UserError(f"{path} has {file.channels} channels, and a label has one. Merge them into one volume.")
    grid = _grid(file, on)
    source = grid.to_ras(file.read_stored())[..., 0]
    voxels = np.empty(grid.shape, _label_dtype(source, file))
    is_whole = source.dtype.kind != "f" and not file.is_scaled
    for plane, target in _planes(source, voxels):
        target[...] = plane if is_whole else _rounded(plane, file)
    return Volume(voxels, grid, tuple(file.notes))


def write_volume(path: Path, voxels: np.ndarray, grid: Grid) -> None:
    """Write a mask (X×Y×Z) or probabilities (C×X×Y×Z) in RAS order as a .nii.gz laid out like the grid's source."""
    if voxels.shape[-3:] != grid.shape or voxels.ndim > 4:
        raise ValueError(f"An array of shape {voxels.shape} does not fit a grid of shape {grid.shape}.")
    header = _header_for(voxels, grid)
    try:
        # No name and no time in the gzip header, so equal voxels give equal bytes.
        with atomic_write(path) as stream, gzip.GzipFile("", "wb", 1, stream, mtime=0) as packed:
            packed.write(header.binaryblock.ljust(header.single_vox_offset, b"\0"))
            for channel in voxels if voxels.ndim == 4 else [voxels]:
                source = grid.to_stored(channel).T
                stored = np.empty(source.shape, header.get_data_dtype())
                for plane, target in _planes(source, stored):
                    target[...] = plane
                for plane in stored:
                    packed.write(plane.tobytes())
                    heartbeat.beat()
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Check the folder and its free space.") from None


def _grid(file: NiftiFile, on: Grid | None) -> Grid:
    if on is None:
        return own_grid(file.path, file.header, file.transform)
    return grid_on(on, file.path, file.header, file.transform)


def _planes(source: np.ndarray, target: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Matching planes that hold the fastest axis of both arrays, so a transposing copy stays in the CPU's cache."""
    axis = 0 if abs(source.strides[0]) > abs(source.strides[1]) else 1
    return zip(np.moveaxis(source, axis, 0), np.moveaxis(target, axis, 0), strict=True)


def _scaled(stored: np.ndarray, file: NiftiFile) -> np.ndarray:
    return stored.astype(np.float64) * file.slope + file.intercept if file.is_scaled else stored


def _repair_missing(channel: np.ndarray, file: NiftiFile) -> None:
    if np.isfinite(channel.min()) and np.isfinite(channel.max()):
        return
    finite = np.isfinite(channel)
    missing = _count_missing(finite, file, _MOST_MISSING_IN_IMAGE)
    # The lowest value is the background of a scan: air in CT, no signal in MR.
    lowest = channel.min(where=finite, initial=np.inf)
    channel[~finite] = lowest
    file.notes.append(f"{file.path} has {missing:,} NaN or infinite voxels; they are read as its lowest value.")


def _count_missing(finite: np.ndarray, file: NiftiFile, most: float) -> int:
    missing = finite.size - int(np.count_nonzero(finite))
    if missing > most * finite.size:
        raise UserError(
            f"{file.path} has NaN or infinite values in {missing / finite.size:.0%} of its voxels, too many to repair. "
            "Replace them with the background value."
        )
    return missing


def _label_dtype(source: np.ndarray, file: NiftiFile) -> np.dtype:
    ends = np.array([source.min(), source.max()])
    if not np.isfinite(ends).all():
        finite = np.isfinite(source)
        missing = _count_missing(finite, file, _MOST_MISSING_IN_LABEL)
        file.notes.append(f"{file.path} has {missing:,} NaN or infinite voxels; they are read as background.")
        ends = np.array([source.min(where=finite, initial=np.inf), source.max(where=finite, initial=-np.inf)])
    low, high = sorted(np.rint(_scaled(ends, file).astype(np.float64)))
    for dtype in (np.uint8, np.int16, np.uint16, np.int32, np.uint32):
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return np.dtype(dtype)
    raise UserError(f"{file.path} has values from {low:g} to {high:g}, too large for a label. Check that it is a mask.")


def _rounded(stored: np.ndarray, file: NiftiFile) -> np.ndarray:
    values = np.nan_to_num(_scaled(stored, file), nan=0, posinf=0, neginf=0)
    whole = np.rint(values)
    # Integers stored with a slope can miss a label value by half a step.
    step = abs(file.slope) if stored.dtype.kind != "f" else 0
    error = np.abs(values - whole)
    if error.max() > max(_LABEL_ROUNDING, min(step / 2 + 1e-4, 0.25)):
        raise UserError(
            f"{file.path} has the fractional label value {values.flat[error.argmax()]:.6g}. "
            "Labels are whole numbers: threshold a probability map, and resample masks with nearest neighbour."
        )
    return whole


def _header_for(voxels: np.ndarray, grid: Grid) -> nib.Nifti1Header:
    """The source's geometry and nothing else of its header, whose text and extensions can name the patient."""
    header = type(grid.header)(endianness="<")
    shape = [int(size) for size in grid.header["dim"][1 : grid.header["dim"][0] + 1]]
    if voxels.ndim == 4:
        shape = [*shape[:3], len(voxels)]
    elif math.prod(shape[3:]) > 1:
        shape = shape[:3]
    header["dim"][: len(shape) + 1] = [len(shape), *shape]
    header["pixdim"][:4] = grid.header["pixdim"][:4]
    for field in _GEOMETRY_FIELDS:
        header[field] = grid.header[field]
    stand_ins = {"bool": "uint8", "float16": "float32"}
    header.set_data_dtype(np.dtype(stand_ins.get(voxels.dtype.name, voxels.dtype.name)))
    header["vox_offset"] = header.single_vox_offset
    header["scl_slope"], header["scl_inter"] = 1, 0
    return header
