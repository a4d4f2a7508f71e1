"""Which files are volumes, and which case each one belongs to."""

import re
import unicodedata
from pathlib import Path

from medtrain.errors import UserError

_EXTENSION = re.compile(r"\.(nii|hdr|img)(\.gz)?$", re.IGNORECASE)
EXTENSIONS = ".nii, .nii.gz or .hdr/.img"


def volume_kind(path: Path) -> str | None:
    """One of "nii", "hdr" and "img", or None for any other file."""
    found = _EXTENSION.search(path.name)
    return found[1].lower() if found else None


def case_name(path: Path) -> str:
    """The file's name without its volume extension; other dots stay."""
    return _EXTENSION.sub("", path.name)


def name_key(name: str) -> str:
    """What two spellings of one name share: macOS decomposes accents, and Windows ignores letter case."""
    # In an ASCII locale, Python gives the accents in a file's name as escaped bytes.
    decoded = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return unicodedata.normalize("NFC", decoded.strip()).casefold()


def list_folder(folder: Path) -> list[Path]:
    """A folder's entries in sorted order, without what operating systems and editors leave behind."""
    try:
        entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check the path and its permissions.") from None
    return [entry for entry in entries if not entry.name.startswith((".", "~$", "__MACOSX"))]


def list_volumes(folder: Path) -> list[Path]:
    """The volumes directly in a folder, a .hdr/.img pair as its .hdr. Broken links stay, so that they get reported."""
    files = [entry for entry in list_folder(folder) if volume_kind(entry) and not entry.is_dir()]
    headers = {case_name(file) for file in files if volume_kind(file) == "hdr"}
    return [file for file in files if volume_kind(file) != "img" or case_name(file) not in headers]


def volume_files(path: Path) -> tuple[Path, ...]:
    """The files that make up a volume: itself, or the header and then the voxels of a pair."""
    kind = volume_kind(path)
    if kind not in ("hdr", "img"):
        return (path,)
    other = "img" if kind == "hdr" else "hdr"
    stem = case_name(path)
    for extension in (other, other.upper(), other.title()):
        for compression in ("", ".gz", ".GZ"):
            half = path.with_name(f"{stem}.{extension}{compression}")
            if half.exists():
                return (path, half) if kind == "hdr" else (half, path)
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path.")
    raise UserError(f"{path} is half of a .hdr/.img pair, and {stem}.{other} is missing. Put it in the same folder.")
