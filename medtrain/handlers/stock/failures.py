"""A stock handler that fails has been given wrong arguments, and is reported by its key, with no traceback."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ignite.engine import Engine

from medtrain.config.components import blamed_on

_STOCK_PACKAGES = ("monai.", "ignite.")
_OF_ARGUMENTS = (LookupError, TypeError, ValueError, AttributeError, ImportError)
"""A full disk or a lost rank is no mistake in the config."""


@contextmanager
def naming_stock_failures(handlers: Mapping[str, Any], evaluator: Engine) -> Iterator[None]:
    """`handlers` are by their keys in the config. One of the user's own keeps its traceback."""
    try:
        yield
    except _OF_ARGUMENTS as error:
        called = _objects_called_by_engine(error)
        for key, handler in handlers.items():
            if type(handler).__module__.startswith(_STOCK_PACKAGES) and any(each is handler for each in called):
                metrics = ", ".join(dict.fromkeys(["mean_dice", *evaluator.state.metrics]))
                fix = (
                    "Fix its arguments, and the same command carries on. A training step's output has loss, image, "
                    f"label and pred; a validation's has case, label and pred; and its metrics are {metrics}."
                )
                with blamed_on(f"`{key}` ({type(handler).__name__}) fails", fix):
                    raise
        raise


def _objects_called_by_engine(error: Exception) -> list[Any]:
    """Only below the innermost engine, since some handlers catch every error of the run and raise it again."""
    called: list[Any] = []
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == Engine.__module__:
            called.clear()
        # ignite hands a logger to the object that writes to it.
        called += [frame.f_locals[name] for name in ("self", "logger") if name in frame.f_locals]
    return called
