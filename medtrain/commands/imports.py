"""Importing torch and MONAI for a command, without the garbage collector's cost."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def loading_libraries() -> Iterator[None]:
    """What is imported here lasts as long as the process, so it is never searched for garbage.

    Those searches would take a quarter of the import's time, and seconds more at the exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
