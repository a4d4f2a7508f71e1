"""Refusing ranks that would share a GPU, before NCCL fails on them with a message that names neither cause nor fix."""

import os
import socket

import torch
import torch.distributed as dist

from medtrain.distributed.placement import Placement
from medtrain.errors import UserError
from medtrain.text import some


def gpu_name(device: torch.device) -> str | None:
    """By its UUID, since every task that a scheduler has confined calls its own GPU device 0."""
    if device.type != "cuda":
        return None
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    return f"GPU-{torch.cuda.get_device_properties(device).uuid} on {host}"


def require_own_gpu(store: dist.Store, placement: Placement, device: torch.device) -> None:
    """All ranks call this together."""
    if (name := gpu_name(device)) is None:
        return
    ranks = range(placement.size)
    store.set(f"gpu/{placement.rank}", name)
    names = [each.decode() for each in store.multi_get([f"gpu/{rank}" for rank in ranks])]
    if shared := next((each for each in names if names.count(each) > 1), None):
        # The store may end with the first rank that leaves, so that rank waits until all have read it.
        store.set(f"gpu/read/{placement.rank}", "yes")
        if placement.rank == 0:
            store.wait([f"gpu/read/{rank}" for rank in ranks])
        sharing = [str(rank) for rank in ranks if names[rank] == shared]
        raise UserError(
            f"Ranks {some(sharing)} would share one GPU ({shared}), and each needs its own. Start one rank per GPU, "
            "show the job more GPUs in CUDA_VISIBLE_DEVICES or the scheduler's request, or set launch.device=cpu."
        )
