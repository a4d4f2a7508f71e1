"""Where this process stands in its job, as told by whatever started it."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import psutil

from medtrain.errors import UserError

LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


@dataclass(frozen=True)
class Placement:
    launcher: str = "one process"
    rank: int = 0
    size: int = 1
    local_rank: int = 0


def placement_from(environment: Mapping[str, str]) -> Placement | None:
    """The place that torchrun or srun gave this process. Under `srun torchrun`, torchrun has the last word."""
    # A container may set RANK=0 and WORLD_SIZE=1 for a single task. That is no launcher, and the task may spawn.
    is_launched = environment.get("WORLD_SIZE", "1") != "1" or "TORCHELASTIC_RUN_ID" in environment
    if is_launched and "RANK" in environment and "WORLD_SIZE" in environment:
        rank = int(environment["RANK"])
        return Placement("torchrun", rank, int(environment["WORLD_SIZE"]), int(environment.get("LOCAL_RANK", rank)))
    # A batch script sees SLURM_NTASKS and SLURM_PROCID too, but only a task of srun sees the size of its step.
    tasks = int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks > 1 and not _has_inherited_its_step(environment):
        return Placement("srun", int(environment["SLURM_PROCID"]), tasks, int(environment["SLURM_LOCALID"]))
    return None


def _has_inherited_its_step(environment: Mapping[str, str]) -> bool:
    """Whether this was typed in the shell of `srun --pty`, or is in a batch script that was submitted from there.

    Both run once, but see all the variables of that shell's step. Those of an `srun` that is typed there look the
    same, so only the input that SLURM gave the task tells them apart: a terminal, a file, or a pipe from `srun`.
    """
    if "SLURM_PTY_PORT" not in environment or environment["SLURM_PROCID"] != "0":
        return False
    task = environment.get("SLURM_TASK_PID")
    try:
        source = str(Path(f"/proc/{task}/fd/0").readlink())
    except OSError:  # A container hides the task.
        return os.isatty(0)
    if source.startswith("/dev/pts/"):
        return task != str(os.getpid())  # `srun --pty medtrain` starts no shell, and runs every task.
    return not source.startswith("pipe:")


def meeting_point(placement: Placement, environment: Mapping[str, str]) -> tuple[str, int]:
    """The host and port of the job's store."""
    host, port = environment.get("MASTER_ADDR"), environment.get("MASTER_PORT")
    if placement.launcher == "srun":
        one_node = environment.get("SLURM_STEP_NUM_NODES") == "1"
        host = host or ("127.0.0.1" if one_node else _first_host(environment["SLURM_STEP_NODELIST"]))
        # Below the kernel's ephemeral ports, and different for jobs and steps that share a node.
        step_number = int(environment["SLURM_JOB_ID"]) * 101 + int(environment.get("SLURM_STEP_ID", 0))
        port = port or str(10000 + step_number % 19997)
    if not host or not port:
        raise UserError("RANK and WORLD_SIZE are set, but not MASTER_ADDR and MASTER_PORT. Set all four, or none.")
    return host, int(port)


def _first_host(nodelist: str) -> str:
    """`gpu[03-06,09],cpu1` gives `gpu03`."""
    return re.sub(r"\[([^-,\]]+)[^\]]*\]", r"\1", nodelist).split(",")[0]


def restartable_job_name() -> str | None:
    """A name that stays the same when SLURM requeues this job or torchrun restarts its workers."""
    if "SLURM_JOB_ID" in os.environ:
        return f"slurm-{os.environ['SLURM_JOB_ID']}"
    if "TORCHELASTIC_RUN_ID" in os.environ:
        agent = psutil.Process(os.getppid())
        return f"{datetime.fromtimestamp(agent.create_time()):%Y%m%d-%H%M%S}-{agent.pid}"
    return None


def usable_cores() -> int:
    """The cores that this process may run on, within any container quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(1, int(quota) // int(period)))
    return cores


def cores_per_rank(placement: Placement, ranks_on_host: int) -> int:
    if placement.launcher == "srun" and "SLURM_CPUS_PER_TASK" in os.environ:
        return min(usable_cores(), int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(1, usable_cores() // ranks_on_host)


@contextmanager
def environment_with(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Change environment variables for a while; `None` hides one."""
    before = {name: os.environ.get(name) for name in changes}
    apply_environment(changes)
    try:
        yield
    finally:
        apply_environment(before)


def apply_environment(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
