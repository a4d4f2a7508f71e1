"""What handlers find in `engine.state.output`."""

import sys
from collections import UserDict
from collections.abc import Iterator
from typing import Any


class EngineOutput(UserDict):
    """The dict of a whole batch's results. `output[i]` is sample `i`, as a dict of views that cost no copy.

    MONAI's `from_engine` gives what its handlers expect only for a list of samples, and it asks first whether it has a
    dict. No real dict can serve it, and no list can serve the handlers that were written for a dict. So this passes for
    a list of samples in that one function, and for a dict everywhere else.
    """

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list if _is_called_by_from_engine() else dict

    def __iter__(self) -> Iterator[Any]:
        if _is_called_by_from_engine():
            return (self[row] for row in range(self._samples()))
        return iter(self.data)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, int) or key in self.data:
            return self.data[key]
        if not -self._samples() <= key < self._samples():
            raise IndexError(f"The output has no sample {key}.")
        return {name: _row_of(value, key) for name, value in self.data.items()}

    def _samples(self) -> int:
        """A rank with no sample of its own still has the loss to show."""
        return max([1, *(len(value) for value in self.data.values() if getattr(value, "ndim", 0))])

    def get(self, key: Any, default: Any = None) -> Any:
        return self.data.get(key, default)

    def copy(self) -> "EngineOutput":
        return EngineOutput(self.data)

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return EngineOutput, (self.data,)


def _is_called_by_from_engine() -> bool:
    return sys._getframe(2).f_globals.get("__name__") == "monai.handlers.utils"


def _row_of(value: Any, row: int) -> Any:
    if not getattr(value, "ndim", 0):
        return value
    return value[row] if -len(value) <= row < len(value) else None
