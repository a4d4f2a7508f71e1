"""The grid that a reference and its prediction are compared on. It cuts neither of them."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec

from medtrain.errors import UserError
from medtrain.imaging.formats.base import ReadOptions
from medtrain.imaging.formats.provenance import read_provenance
from medtrain.imaging.formats.registry import open_structures, open_volume
from medtrain.imaging.grid import Geometry, Grid, OtherGrid, corners, grid_on, own_grid
from medtrain.imaging.placement import voxel_mapping
from medtrain.imaging.volumes import read_grid
from medtrain.scoring.pairing import Pair


def has_scan(pair: Pair) -> bool:
    return bool(pair.case.images) and pair.case.images[0].exists()


def common_grid(pair: Pair, options: ReadOptions) -> tuple[Grid | None, ReadOptions]:
    """The grid, or None for the reference's own, and the options that read both files onto it."""
    case = pair.case
    # Structures may be cropped, or be contours with no grid at all.
    needs_grid = case.legend is not None or options.resample
    if needs_grid and has_scan(pair):
        return read_grid(case.images[0], options), options
    predicted = None
    with suppress(UserError):  # It holds structures, or its fault is found when it is read.
        predicted = read_grid(pair.prediction, options)
    if predicted and not needs_grid:
        # A label often lacks its scan's unit, which the prediction has kept.
        return predicted if predicted.has_unusual_unit else None, options

    paths = [*(mask.path for mask in case.mask_files), pair.prediction]
    places = [place for path in paths if (place := _place(path, options))]
    grid = predicted or (own_grid(places[0][0]) if places else None)
    if grid is None:
        return None, options
    others = [(geometry, is_volume) for geometry, is_volume in places if not _has_voxels_of(grid, geometry)]
    if not options.resample and any(is_volume or not _lines_up(grid, geometry) for geometry, is_volume in others):
        return grid, options
    # medtrain's masks are on their scan's grid. Another tool's may be coarser, which would blur the reference.
    if others and case.legend is None and not read_provenance(pair.prediction):
        grid = min(grid, own_grid(places[0][0]), key=lambda each: math.prod(each.spacing))
    grown = _grown(grid, [geometry for geometry, _ in places], options) if others else grid
    return grown, options if grown is grid else replace(options, resample=True)


def _place(path: Path, options: ReadOptions) -> tuple[Geometry, bool] | None:
    """Where a file's voxels lie, and whether it is a plain volume."""
    with suppress(UserError):
        if (structures := open_structures(path, options)) is None:
            return open_volume(path, options).geometry, True
        if geometry := structures.own_geometry():
            return geometry, False
    return None


def _has_voxels_of(grid: Grid, geometry: Geometry) -> bool:
    with suppress(OtherGrid):
        return bool(grid_on(grid, geometry))
    return False


def _lines_up(grid: Grid, geometry: Geometry) -> bool:
    return voxel_mapping(geometry.shape, geometry.affine, grid) is not None


def _grown(grid: Grid, geometries: list[Geometry], options: ReadOptions) -> Grid:
    """With further voxels around it, as far as the others reach. One that lies wholly outside fails when it is read."""
    start, stop = np.zeros(3, int), np.array(grid.shape)
    for geometry in geometries:
        outline = np.linalg.solve(grid.affine, geometry.affine @ corners(geometry.shape))[:3] + 0.5
        low, high = np.rint(outline.min(axis=1)).astype(int), np.rint(outline.max(axis=1)).astype(int)
        if (low < grid.shape).all() and (high > 0).all():
            start, stop = np.minimum(start, low), np.maximum(stop, high)
    x, y, z = (stop - start).tolist()
    if (x, y, z) == grid.shape:
        return grid
    if x * y * z > options.max_voxels:
        raise UserError(
            f"{grid.source} and its counterpart span {x * y * z:,} voxels. Check that they belong together."
        )
    transform = grid.affine @ from_matvec(np.eye(3), start)
    return own_grid(replace(grid.stored, shape=(x, y, z), transform=transform, unit=1.0))
