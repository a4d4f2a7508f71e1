"""Writing files whole or not at all, and reading text as people save it."""

import codecs
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from medtrain.errors import UserError

PARTIAL_SUFFIX = ".partial"
_EMPTY_FILES = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` only once it is complete and on disk."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    # Some network file systems cannot sync a folder; the rename is atomic there all the same.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def writing_out(out: Path) -> Iterator[None]:
    """Turn a failure to write a command's `--out` into a message."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror}. Give --out a path that can be written.") from None


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as stream:
        stream.write(text.encode("utf-8", errors="backslashreplace"))


def write_json(path: Path, content: Any) -> None:
    """Write strict JSON: a value that is undefined must be `None`, not NaN."""
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, UTF-16 or Windows-1252, with any BOM dropped and plain line ends."""
    # Imported here, so that an exported bundle needs the library only to read a manifest.
    from bs4 import UnicodeDammit

    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    if raw in _EMPTY_FILES:
        return ""  # The library takes an empty result for a failure.
    # It goes by the BOM and then by this order. Statistical detectors misread short files.
    decoded = UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252"])
    if decoded.unicode_markup is None or decoded.contains_replacement_characters:
        raise UserError(f"{path} is not a text file. Save it as UTF-8.")
    return decoded.unicode_markup.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}. Fix it there."
        ) from None


def require_format(found: object, newest: int, path: Path) -> None:
    """Refuse a stored file whose `format` number this release does not know."""
    if not isinstance(found, int) or found < 1:
        raise UserError(f"{path} has no format number, so medtrain did not write it. Check the path.")
    if found > newest:
        raise UserError(f"{path} has format {found}, and this medtrain reads up to {newest}. Upgrade medtrain.")
