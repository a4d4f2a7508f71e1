"""The bytes of a volume, in and out, with a message for each way in which that fails."""

import gzip
import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BufferedIOBase, BufferedReader, RawIOBase
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from medtrain import heartbeat
from medtrain.errors import UserError
from medtrain.imaging.archives import archive_of, open_member

_CHUNK_BYTES = 1 << 22
_ROW_PADDING = 16
MOST_SKIPPED = 1 << 26
"""Bytes before the voxels of a compressed file, all of which have to be inflated."""


@contextmanager
def opened(path: Path) -> Iterator[BufferedReader]:
    try:
        archive = archive_of(path)
        with cast(BufferedReader, open_member(archive, path)) if archive else path.open("rb") as stream:
            start = stream.peek(32)
            if not start:
                raise UserError(f"{path} is empty. Copy or download it again.")
            if start.startswith(b"version https://git-lfs"):
                raise UserError(f"{path} is a Git LFS pointer, not the volume. Run `git lfs pull`.")
            yield stream
    except EOFError:
        raise UserError(f"{path} is truncated: it ends early. Copy or download it again.") from None
    except (gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from None
    except FileNotFoundError:
        cause = "is a link to a file that does not exist" if path.is_symlink() else "does not exist"
        raise UserError(f"{path} {cause}. Check the path.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions.") from None


@contextmanager
def unpacked(path: Path) -> Iterator[BufferedIOBase]:
    """As `opened`, and through gzip if the content is compressed, whatever the file's name says."""
    with opened(path) as stream:
        if stream.peek(2)[:2] == b"\x1f\x8b":
            with gzip.GzipFile(fileobj=stream) as content:
                yield content
        else:
            yield stream


def inflating(stream: IO[bytes], window: int = zlib.MAX_WBITS | 32) -> IO[bytes]:
    """What the next bytes inflate to, no further than is read. By default they are in zlib's or gzip's wrapper."""
    return BufferedReader(_Inflating(stream, window))


class _Inflating(RawIOBase):
    def __init__(self, stream: IO[bytes], window: int) -> None:
        self._stream, self._inflater = stream, zlib.decompressobj(window)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = b""
        while not content and not self._inflater.eof:
            packed = self._inflater.unconsumed_tail or self._stream.read(1 << 16)
            content = self._inflater.decompress(packed, len(buffer))
            if not (packed or content or self._inflater.eof):
                raise EOFError
        buffer[: len(content)] = content
        return len(content)


def read_bytes(stream: IO[bytes] | BufferedIOBase, most: int) -> bytearray:
    """Grown as bytes arrive, so a short file with a large header costs no memory."""
    content = bytearray()
    while len(content) < most and (chunk := stream.read(min(_CHUNK_BYTES, most - len(content)))):
        content += chunk
        heartbeat.beat()
    return content


def read_voxels(
    path: Path, stream: IO[bytes] | BufferedIOBase, shape: Sequence[int], dtype: np.dtype, most_after: int | None
) -> np.ndarray:
    """The next bytes as an array whose first axis is the fastest. At most `most_after` may follow, if it is given."""
    size = math.prod(shape) * dtype.itemsize
    content = read_bytes(stream, size)
    if len(content) < size:
        raise EOFError
    # A checksum is verified only at the end of its stream.
    if most_after is not None and len(stream.read(most_after + 1)) > most_after:
        raise overlong(path)
    return np.frombuffer(content, dtype).reshape(shape, order="F")


def read_array(path: Path, start: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """The array at byte `start` of a file that may be compressed, and may have a footer."""
    with unpacked(path) as stream:
        is_packed = isinstance(stream, gzip.GzipFile)
        if is_packed and start > MOST_SKIPPED:
            raise UserError(f"{path} has a damaged header: its voxels would start at byte {start:,}. Export it again.")
        stream.seek(start)
        return read_voxels(path, stream, shape, dtype, _CHUNK_BYTES if is_packed else None)


def overlong(path: Path) -> UserError:
    return UserError(f"{path} is damaged: it holds more than its header describes. Copy or export it again.")


def packing(stream: IO[bytes]) -> gzip.GzipFile:
    # No name and no time in the gzip header, so equal voxels give equal bytes.
    return gzip.GzipFile("", "wb", 1, stream, mtime=0)


def write_array(stream: BufferedIOBase, voxels: np.ndarray, dtype: np.dtype) -> None:
    """Write an array with its first axis the fastest."""
    source = voxels.T
    stored = np.empty(source.shape, dtype)
    for plane, target in matching_planes(source, stored):
        target[...] = plane
    for plane in stored:
        stream.write(plane.tobytes())
        heartbeat.beat()


def matching_planes(source: np.ndarray, target: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Planes that hold the fastest axis of both arrays, so a transposing copy stays in the CPU's cache.

    `target` is in C order, and so is each plane of `source`.
    """
    axis = 0 if abs(source.strides[0]) > abs(source.strides[1]) else 1
    for plane, part in zip(np.moveaxis(source, axis, 0), np.moveaxis(target, axis, 0), strict=True):
        if plane.ndim == 2 and abs(plane.strides[0]) < abs(plane.strides[1]):
            # Rows that lie a power of two apart, as in a 512×512 scan, would evict each other from the cache.
            padded = np.empty((plane.shape[1], plane.shape[0] + _ROW_PADDING), plane.dtype)[:, :-_ROW_PADDING].T
            padded[...] = plane
            plane = np.ascontiguousarray(padded)
        yield plane, part
