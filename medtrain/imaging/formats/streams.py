"""The bytes of a volume, in and out, with a message for each way in which that fails."""

import gzip
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase, BufferedReader
from pathlib import Path
from typing import IO

import numpy as np

from medtrain import heartbeat
from medtrain.errors import UserError

_CHUNK_BYTES = 1 << 22
_ROW_PADDING = 16


@contextmanager
def opened(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as stream:
            start = stream.peek(32)
            if not start:
                raise UserError(f"{path} is empty. Copy or download it again.")
            if start.startswith(b"version https://git-lfs"):
                raise UserError(f"{path} is a Git LFS pointer, not the volume. Run `git lfs pull`.")
            yield stream
    except EOFError:
        raise UserError(f"{path} is truncated: it ends early. Copy or download it again.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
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


def read_array(path: Path, start: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """The array at byte `start` of a file that may be compressed. Its first axis is the fastest."""
    size = math.prod(shape) * dtype.itemsize
    # Grown as bytes arrive, so a short file with a large header costs no memory.
    content = bytearray()
    with unpacked(path) as stream:
        stream.seek(start)
        while len(content) < size:
            chunk = stream.read(min(_CHUNK_BYTES, size - len(content)))
            if not chunk:
                raise EOFError
            content += chunk
        stream.read(_CHUNK_BYTES)  # gzip verifies its checksum only on reaching the end.
    return np.frombuffer(content, dtype).reshape(shape, order="F")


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
