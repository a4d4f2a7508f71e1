"""What handlers find in `engine.state.output`."""

from collections.abc import ItemsView, KeysView, ValuesView
from typing import Any


class EngineOutput(list):
    """A list with a dict for each sample, as MONAI's engines leave it. A name as the index gives the whole batch's.

    MONAI's `from_engine` tells the two forms apart by their type, so this must be a list and no dict. The samples are
    views, and cost no copy.
    """

    def __init__(self, **whole: Any) -> None:
        self._whole = whole
        # A rank with no sample of its own still has the loss to show.
        for row in range(max(len(whole["label"]), 1)):
            self.append({name: _row_of(value, row) for name, value in whole.items()})

    def __getitem__(self, index: Any) -> Any:
        return self._whole[index] if isinstance(index, str) else super().__getitem__(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        if not isinstance(index, str):
            super().__setitem__(index, value)
            return
        self._whole[index] = value
        for row, sample in enumerate(self):
            sample[index] = _row_of(value, row)

    def __contains__(self, name: object) -> bool:
        return name in self._whole

    def get(self, name: str, default: Any = None) -> Any:
        return self._whole.get(name, default)

    def keys(self) -> KeysView[str]:
        return self._whole.keys()

    def values(self) -> ValuesView[Any]:
        return self._whole.values()

    def items(self) -> ItemsView[str, Any]:
        return self._whole.items()


def _row_of(value: Any, row: int) -> Any:
    if not getattr(value, "ndim", 0):
        return value
    return value[row] if row < len(value) else None
