"""A CUDA graph's ways on a CPU: the operators are recorded once, and run again on the same tensors with no Python."""

import os
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from medtrain.training.step import cuda

_READS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


def is_a_read(operator, arguments):
    """Whether the host would have to wait for a GPU."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return any(tag in operator.tags for tag in _READS)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.reads = [], []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        if operator.namespace == "aten":
            self.calls.append((operator, arguments, options or {}, result))
            self.reads += [str(operator)] * is_a_read(operator, arguments)
        return result

    def replay(self):
        with torch.no_grad():
            for operator, arguments, options, result in self.calls:
                if not operator.is_view:
                    for old, new in zip(tree_leaves(result), tree_leaves(operator(*arguments, **options)), strict=True):
                        if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                            old.data.copy_(new)


def captured(function):
    with Recording() as recording:
        result = function()
    assert not recording.reads
    return recording.replay, result


@contextmanager
def watching():
    seen = cuda.Seen()
    with Recording() as recording:
        yield seen
    seen.waits = recording.reads


def install(patch=setattr):
    patch(cuda, "has_graphs", lambda device: True)
    patch(cuda, "captured", captured)
    patch(cuda, "watching", watching)


class OnEveryRank:
    """A handler that makes a job replay, and say what it has captured."""

    def attach(self, engine):
        def telling(function):
            replay, result = captured(function)
            os.write(1, f"captured {type(result).__name__}\n".encode())
            return replay, result

        install()
        cuda.captured = telling
        engine.training_step.replay.__post_init__()
