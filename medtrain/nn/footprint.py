"""Counting the memory of torch code without running it: its tensors have shapes and types, but no values."""

import gc
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_MOST_AXES = 6
_FLOAT32_ON_A_GPU = {
    *(functional.group_norm, functional.layer_norm, functional.interpolate, functional.softmax, functional.log_softmax),
    *(torch.softmax, torch.log_softmax, torch.Tensor.softmax, torch.Tensor.log_softmax),
}


class Footprint(TorchDispatchMode):
    """The bytes of all tensors that were made inside this block and are still alive, and the most that they came to."""

    def __init__(self, already_there: Sequence[torch.Tensor] = ()) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._add(already_there)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        self._add(tree_leaves(result))
        return result

    def _add(self, tensors: Sequence[Any]) -> None:
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and (storage := tensor.untyped_storage()) not in self._counted:
                self._counted.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.live)

    def _release(self, size: int) -> None:
        self.live -= size


class _FewValues(TorchDispatchMode):
    """A number that is read out of a tensor, as many checks of an argument do, is 0. A list of axes is real."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.aten._local_scalar_dense.default:
            return False if args[0].dtype is torch.bool else 0.0 if args[0].is_floating_point() else 0
        result = operation(*args, **(kwargs or {}))
        # MONAI's losses write their axes as `torch.arange(2, 5).tolist()`.
        if operation.overloadpacket is torch.ops.aten.arange and len(result) <= _MOST_AXES:
            with unset_fake_temporarily():
                return operation(*args, **(kwargs or {}))
        return result


class _AutocastOfAGpu(TorchFunctionMode):
    """A GPU's autocast runs some large layers in float32 that the CPU's leaves in half precision."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _FLOAT32_ON_A_GPU and torch.is_autocast_enabled("cpu"):
            args = tree_map_only(torch.Tensor, torch.Tensor.float, args)
        return function(*args, **(kwargs or {}))


@contextmanager
def without_values(device_type: str) -> Iterator[None]:
    """Tensors that are made on the CPU in this block take no memory, and get the types that they would on a device."""
    autocast = _AutocastOfAGpu() if device_type == "cuda" else nullcontext()
    with FakeTensorMode(allow_non_fake_inputs=True), _FewValues(), autocast:
        yield


def release_gpu_memory(device: torch.device) -> None:
    """Of networks that were only tried. Their fast layers refer to themselves, so they wait for the collector."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
