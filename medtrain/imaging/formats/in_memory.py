"""Scans that are in memory already. They are read as the NIfTI file would be that nibabel makes of them."""

import zlib
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.spatialimages import SpatialImage

from medtrain.errors import UserError
from medtrain.imaging.formats.base import ReadOptions, VolumeFormat, spans_space
from medtrain.imaging.formats.nifti import Nifti


class NibabelImage(Nifti):
    """The image is left as it is. One that was not loaded from a file is called `name` in messages."""

    def __init__(self, image: SpatialImage, name: str, options: ReadOptions) -> None:
        VolumeFormat.__init__(self, Path(image.get_filename() or name), options)
        self._voxels = image.dataobj
        self._take_header(self._header_of(image))
        # nibabel moves a file's scaling from the header to the proxy.
        if isinstance(self._voxels, ArrayProxy):
            self.slope, self.intercept = float(self._voxels.slope), float(self._voxels.inter)
        else:
            self.slope, self.intercept = 1.0, 0.0

    def read_stored(self) -> np.ndarray:
        try:
            stored = self._voxels.get_unscaled() if isinstance(self._voxels, ArrayProxy) else np.asarray(self._voxels)
        except (OSError, EOFError, zlib.error) as error:
            raise self.fault(f"cannot be read: {error}. Copy or download it again.") from None
        if stored.dtype.kind not in "biuf":
            raise self.fault(f"holds values of type {stored.dtype}. Give real numbers.")
        return stored.reshape(*self.geometry.shape, self.channels)

    def _header_of(self, image: SpatialImage) -> nib.Nifti1Header:
        """A copy, with the image's own shape and affine."""
        if isinstance(image, nib.Nifti1Pair):
            return type(image)(image.dataobj, image.affine, image.header).header
        if isinstance(image, nib.AnalyzeImage):
            raise self.fault("is Analyze 7.5, which does not tell left from right. Convert it to NIfTI.")
        return nib.Nifti1Image(image.dataobj, self.checked_transform(image.affine), dtype=np.float32).header


def open_array(voxels: Any, affine: Any, name: str, options: ReadOptions) -> NibabelImage:
    matrix = np.asarray(affine, dtype=float)
    if matrix.shape != (4, 4) or not spans_space(matrix) or not np.allclose(matrix[3], [0, 0, 0, 1]):
        raise UserError("The affine must be a 4×4 matrix from a voxel's indices to RAS coordinates in millimetres.")
    array = np.asarray(voxels)
    if not array.ndim:
        raise UserError(f"{name} is a {type(voxels).__name__}. Give a nibabel image, or an array with its affine.")
    image = nib.Nifti1Image(array, matrix, dtype=np.float32)
    image.header.set_xyzt_units("mm")
    return NibabelImage(image, name, options)
