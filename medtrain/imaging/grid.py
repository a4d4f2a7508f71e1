"""Where a file's voxels lie in the world, and how its axes turn into RAS order and back."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel import orientations

from medtrain.errors import UserError
from medtrain.text import by

Box = tuple[slice, ...]

_MILLIMETRES = {1: 1000.0, 2: 1.0, 3: 0.001}
_RAS = np.array([[0, 1], [1, 1], [2, 1]])


@dataclass(frozen=True, eq=False)
class Grid:
    """A file's own geometry. Shape, spacing and affine are in millimetres, for the array in RAS axis order."""

    shape: tuple[int, int, int]
    spacing: tuple[float, float, float]
    affine: np.ndarray
    turn: np.ndarray
    """For each stored axis, the RAS axis that it becomes and its direction, as nibabel writes an orientation."""
    header: nib.Nifti1Header
    source: Path

    def to_ras(self, stored: np.ndarray) -> np.ndarray:
        """A view of an array in the file's axis order, with its first three axes in RAS order."""
        return orientations.apply_orientation(stored, self.turn)

    def to_stored(self, ras: np.ndarray) -> np.ndarray:
        return orientations.apply_orientation(ras, orientations.ornt_transform(_RAS, self.turn))

    @property
    def has_unusual_unit(self) -> bool:
        return _unit(self.header) not in (None, 1.0)

    def __str__(self) -> str:
        return f"{by(self.shape)} voxels of {by(self.spacing)} mm"


def enclosing(boxes: Iterable[Box | None]) -> Box:
    axes = zip(*filter(None, boxes), strict=True)
    return tuple(slice(min(span.start for span in spans), max(span.stop for span in spans)) for spans in axes)


def own_grid(source: Path, header: nib.Nifti1Header, transform: np.ndarray) -> Grid:
    """The grid of a file whose `transform` is in the units that its header names."""
    affine = _in_millimetres(transform, _unit(header) or 1.0)
    return _turned(source, header, affine, orientations.io_orientation(affine))


def grid_on(reference: Grid, source: Path, header: nib.Nifti1Header, transform: np.ndarray) -> Grid:
    """The grid of a file that must cover the same voxels as `reference`, in whatever axis order."""
    # Many tools copy a scan's transform to its mask and leave out the unit.
    units = [_unit(header)] if _unit(header) else [_unit(reference.header), 1.0]
    for unit in filter(None, units):
        affine = _in_millimetres(transform, unit)
        # Turned towards the reference and not the world: near 45 degrees, rounding would decide the nearest axis.
        turn = orientations.io_orientation(np.linalg.solve(reference.affine, affine))
        grid = _turned(source, header, affine, turn if np.isfinite(turn).all() else _RAS)
        if grid.shape == reference.shape and _coincide(reference, grid):
            return grid
    if grid.shape == reference.shape and np.allclose(grid.spacing, reference.spacing, rtol=1e-3):
        distance = np.linalg.norm(((grid.affine - reference.affine) @ _corners(grid.shape))[:3], axis=0).max()
        cause = f"its voxels lie up to {distance:.3g} mm away"
    else:
        cause = f"it has {grid}, against {reference}"
    raise UserError(
        f"{source} is on another grid than {reference.source}: {cause}. "
        "Check that the two belong together, then resample it onto that grid or fix its header."
    )


def _unit(header: nib.Nifti1Header) -> float | None:
    return _MILLIMETRES.get(int(header["xyzt_units"]) & 7)


def _in_millimetres(transform: np.ndarray, unit: float) -> np.ndarray:
    return np.diag([unit, unit, unit, 1.0]) @ transform


def _turned(source: Path, header: nib.Nifti1Header, affine: np.ndarray, turn: np.ndarray) -> Grid:
    stored_shape = [int(size) for size in header["dim"][1:4]]
    x, y, z = (stored_shape[axis] for axis in np.argsort(turn[:, 0]))
    affine = affine @ orientations.inv_ornt_aff(turn, stored_shape)
    dx, dy, dz = (_without_rounding_noise(float(size)) for size in np.linalg.norm(affine[:3, :3], axis=0))
    return Grid((x, y, z), (dx, dy, dz), affine, turn, header, source)


def _without_rounding_noise(size: float) -> float:
    """Headers hold float32, so 0.7 mm comes out a little different from metres, a quaternion or an oblique matrix."""
    short = float(f"{size:.5g}")
    return short if abs(short - size) < 1e-6 * size else float(f"{size:.7g}")


def _corners(shape: tuple[int, int, int]) -> np.ndarray:
    # The outer faces, not the outer centres, so that the thickness of a single slice counts too.
    return np.array([(*corner, 1) for corner in itertools.product(*((-0.5, size - 0.5) for size in shape))]).T


def _coincide(reference: Grid, grid: Grid) -> bool:
    corners = _corners(grid.shape)
    drift_in_voxels = np.abs(np.linalg.solve(reference.affine, grid.affine @ corners) - corners).max()
    # A rounded spacing drifts further on a larger grid; under half a voxel, each voxel still has the same partner.
    return bool(drift_in_voxels < min(0.1 + max(grid.shape) / 1000, 0.5))
