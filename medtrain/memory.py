"""How much memory a process may use, and how to tell that it has run out."""

import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_TORCH_WORDS = ("can't allocate memory", "out of memory", "std::bad_alloc", "_STATUS_ALLOC_FAILED")
_ADVICE = "For less memory: "


def usable_bytes() -> int:
    """The machine's memory, within any limit on this process or its container."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            limits.append(limit)
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # The file is missing, or says "max".
            limits.append(int(Path(path).read_text()))
    return min(limits)


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain `RuntimeError` that only its words give away."""
    if isinstance(error, RuntimeError):
        return any(words in str(error) for words in _TORCH_WORDS)
    return isinstance(error, MemoryError)


@contextmanager
def advising_on_memory(advice: str) -> Iterator[None]:
    """An allocation that fails in this block stays the error that it is, and gets `advice` as a note."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            error.add_note(_ADVICE + advice)
        raise


def out_of_memory_message(error: BaseException) -> str:
    detail = str(error).strip().partition("\n")[0] or type(error).__name__
    general = "In training, lower data.patch_size or trainer.batch_size, or raise trainer.accumulation or data.spacing."
    notes = [note.removeprefix(_ADVICE) for note in getattr(error, "__notes__", ()) if note.startswith(_ADVICE)]
    return f"There is not enough memory. {notes[0] if notes else general} The allocation failed with: {detail}"


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
