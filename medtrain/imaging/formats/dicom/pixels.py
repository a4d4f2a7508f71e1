"""The pixels of one DICOM file, whatever its compression."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.pixels import get_decoder, iter_pixels
from pydicom.tag import Tag

from medtrain.errors import UserError
from medtrain.imaging.formats.dicom.headers import parsing, read_dataset

_KEYWORDS = (
    *("SamplesPerPixel", "PhotometricInterpretation", "NumberOfFrames", "Rows", "Columns"),
    *("BitsAllocated", "BitsStored", "PixelRepresentation", "ModalityLUTSequence"),
    *("ExtendedOffsetTable", "ExtendedOffsetTableLengths", "FloatPixelData", "DoubleFloatPixelData", "PixelData"),
)
_TAGS = [Tag(keyword) for keyword in _KEYWORDS]


class Pixels:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._dataset = read_dataset(path, specific_tags=_TAGS)
        if self._dataset.get("ModalityLUTSequence"):
            raise UserError(f"{path} gives its intensities by a look-up table. Export it with a slope and intercept.")
        self._syntax = self._dataset.file_meta.TransferSyntaxUID
        try:
            is_decodable = get_decoder(self._syntax).is_available
        except NotImplementedError:
            raise UserError(f"{path} is compressed as {self._syntax.name}. Export it uncompressed.") from None
        if not is_decodable:
            raise UserError(
                f"{path} is compressed as {self._syntax.name}. To read it, run: pip install 'medtrain[dicom-jpeg]'"
            )

    def frames(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        """Each as rows × columns, before slope and intercept."""
        with parsing(self._path):
            if self._dataset.BitsAllocated != 1:
                yield from iter_pixels(self._dataset, indices=indices, raw=True) if indices else ()
            elif self._syntax.is_compressed:
                raise UserError(
                    f"{self._path} has single bits compressed as {self._syntax.name}. Export it uncompressed."
                )
            else:
                yield from (_bits(self._dataset, index) for index in indices)


def _bits(dataset: Dataset, index: int) -> np.ndarray:
    """Frames of single bits follow each other with no padding, so one may start in the middle of a byte."""
    count = dataset.Rows * dataset.Columns
    start, skipped = divmod(index * count, 8)
    packed = np.frombuffer(dataset.PixelData, np.uint8)[start : start + count // 8 + 2]
    return np.unpackbits(packed, bitorder="little")[skipped : skipped + count].reshape(dataset.Rows, dataset.Columns)
