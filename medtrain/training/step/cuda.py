"""All that only a GPU can do for `replay.py`, so that the rest is tested on a CPU."""

import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import platformdirs
import torch

T = TypeVar("T")

_WARM_UP_CALLS = 2
_MOST_MEMORY = 0.5
"""Of the device. A graph keeps a step's memory for good, and validation needs room beside it."""


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def captured(function: Callable[[], T]) -> tuple[Callable[[], None], T]:
    """A way to replay the kernels of `function`, and the tensors that each replay writes its result to.

    `function` is called a few times first, on the stream of the capture, so that every library has set itself up.
    """
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_CALLS):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    # The loader's thread pins memory meanwhile, and NCCL's asks after its events.
    # torch leaves its stream current if a capture fails, and the outer block undoes that.
    with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        result = function()
    return graph.replay, result


@dataclass
class Seen:
    waits: list[str] = field(default_factory=list)
    """The lines at which the host waited for the device."""
    has_room: bool = True


@contextmanager
def watching() -> Iterator[Seen]:
    seen, mode = Seen(), torch.cuda.get_sync_debug_mode()
    torch.cuda.reset_peak_memory_stats()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield seen
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    messages = [each for each in caught or () if "called a synchronizing" in str(each.message)]
    seen.waits = [f"{each.filename}, line {each.lineno}" for each in messages]
    total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    seen.has_room = torch.cuda.max_memory_allocated() <= _MOST_MEMORY * total


def seconds_of(function: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    started = now()
    function()
    return now() - started


def keep_compiled_code() -> None:
    """torch's own place for it is under /tmp, which a cluster clears after each job.

    It is not medtrain's cache of cases, which a group may share, since whoever can write to it can run code.
    """
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(platformdirs.user_cache_path("medtrain-compiled"))
