"""Joining the ranks that torchrun or srun started, or adopting a process group that the caller made."""

import os
import secrets
import socket
import threading
import time
import warnings
from datetime import timedelta

import ignite.distributed as idist
import torch
import torch.distributed as dist

from medtrain import console
from medtrain.distributed.gpus import require_own_gpu
from medtrain.distributed.placement import Placement, environment_with, meeting_point
from medtrain.distributed.signals import signals_end_process
from medtrain.distributed.world import NEVER
from medtrain.errors import RunFailed

LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.02
_REMIND_AFTER_SECONDS = 30
_adoptions = 0


def loopback_environment() -> dict[str, str]:
    """Without this, gloo and NCCL listen on whatever address the host's name has."""
    interface = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}


def host_store(listener: socket.socket) -> dist.Store:
    """A store on a socket that is already bound; by itself, a `TCPStore` listens on every interface."""
    host, port = listener.getsockname()
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def join(placement: Placement, device: torch.device, timeout: float) -> dist.Store:
    """Make the default process group, and return a connection to the store for the watchdog alone."""
    host, port = meeting_point(placement, os.environ)
    waiting = f"rank {placement.rank} of {placement.size} is still waiting for the others at {host}:{port}."
    reminder = threading.Timer(_REMIND_AFTER_SECONDS, console.say, [waiting])
    reminder.start()
    try:
        with signals_end_process():
            return _join_at(host, port, placement, device, timeout)
    finally:
        reminder.cancel()


def _join_at(host: str, port: int, placement: Placement, device: torch.device, timeout: float) -> dist.Store:
    hosts_store = placement.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        if hosts_store and host == LOOPBACK:
            store = host_store(socket.create_server((host, port)))
        else:
            store = dist.TCPStore(
                host, port, is_master=hosts_store, wait_for_workers=False, timeout=timedelta(seconds=timeout)
            )
    except (OSError, dist.DistError) as error:
        raise RunFailed(
            f"rank {placement.rank} cannot meet the others at {host}:{port}: {str(error).splitlines()[0]}. "
            "Set MASTER_ADDR and MASTER_PORT to a free port that all hosts reach."
        ) from None
    attempt = dist.PrefixStore(_agree_on_attempt(store, placement, timeout), store)
    require_own_gpu(attempt, placement, device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=attempt, rank=placement.rank, world_size=placement.size, timeout=timedelta(seconds=timeout)
    )
    _connect_gpus(device)
    wait_without_limit()
    _tell_ignite(placement)
    return dist.PrefixStore("medtrain", attempt.clone())  # type: ignore[attr-defined]


def _connect_gpus(device: torch.device) -> None:
    """NCCL connects in a group's first collective. A stray one that blocked there would show in no flight record."""
    if device.type == "cuda" and "nccl" in dist.get_backend_config():
        dist.barrier(device_ids=[device.index])


def wait_without_limit() -> None:
    """Meeting has a deadline; after it, users' collectives must outwait a slow rank as medtrain's own do."""
    dist.distributed_c10d._set_pg_timeout(NEVER)


def _agree_on_attempt(store: dist.Store, placement: Placement, timeout: float) -> str:
    """A fresh key prefix. torchrun keeps its store over restarts, with the dead workers' addresses still in it."""
    token = secrets.token_hex(8)
    deadline = time.monotonic() + timeout
    if placement.rank > 0:
        store.set(f"medtrain/hello/{placement.rank}", token)
        while not store.check([f"medtrain/reply/{token}"]):
            _wait_for([0], deadline, timeout)
        attempt = store.get(f"medtrain/reply/{token}").decode()
        store.set(f"{attempt}/arrived/{placement.rank}", "yes")
        return attempt
    missing = list(range(1, placement.size))
    while missing := [rank for rank in missing if not store.check([f"{token}/arrived/{rank}"])]:
        for rank in missing:
            if store.check([f"medtrain/hello/{rank}"]):
                store.set(f"medtrain/reply/{store.get(f'medtrain/hello/{rank}').decode()}", token)
        _wait_for(missing, deadline, timeout)
    return token


def _wait_for(ranks: list[int], deadline: float, timeout: float) -> None:
    if time.monotonic() > deadline:
        raise RunFailed(
            f"rank {', '.join(map(str, ranks))} did not arrive within {timeout:g} s. "
            "Check that every rank started, or raise launch.stall_timeout."
        )
    time.sleep(_POLL_SECONDS)


def adopted_placement() -> Placement:
    """This process's place in the caller's process group. All ranks call this together."""
    rank, size = dist.get_rank(), dist.get_world_size()
    group = dist.new_group(backend="gloo")
    hosts = [""] * size
    dist.all_gather_object(hosts, socket.gethostname(), group=group)
    dist.destroy_process_group(group)
    return Placement("the caller's process group", rank, size, hosts[:rank].count(hosts[rank]))


def adopt(placement: Placement, device: torch.device) -> dist.Store:
    """Use the caller's process group, and return a connection to its store for the watchdog alone."""
    global _adoptions
    _adoptions += 1
    default = dist.distributed_c10d._get_default_store()
    store = dist.PrefixStore(f"medtrain/{_adoptions}", default.clone())  # type: ignore[attr-defined]
    require_own_gpu(store, placement, device)
    _connect_gpus(device)
    _tell_ignite(placement)
    return store


def _tell_ignite(placement: Placement) -> None:
    """Left alone, ignite finds the group later, with a collective that a rank-0-only handler would enter alone."""
    # A task that sees only its own GPU rightly uses device 0.
    warnings.filterwarnings("ignore", message="Current device index is less than current local rank")
    # ignite would take the local rank from SLURM even where torchrun or the caller knows better.
    with environment_with({"SLURM_JOB_ID": None}):
        idist.set_local_rank(placement.local_rank)
        idist.sync()


def leave() -> None:
    dist.destroy_process_group()
    idist.sync()
