"""A real one-node SLURM on the loopback address."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from jobs import TESTS, Jobs, assert_same_bits, component, free_port, history, summary, wait_until

pytestmark = pytest.mark.cluster

SMOKE = ["+config=smoke", "launch.device=cpu", "launch.threads=1"]
MEDTRAIN = [sys.executable, "-m", "medtrain", "train", *SMOKE]
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
SlurmUser=root
AuthType=auth/munge
# A requeued job waits until its old credential has expired, which takes two minutes by default.
AuthInfo=socket={folder}/munge.socket,cred_expire=15
CredType=cred/munge
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 State=UNKNOWN
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.strip()


@pytest.fixture(scope="module", autouse=True)
def slurm():
    # Not under pytest's folder, whose path is too long for a socket.
    with tempfile.TemporaryDirectory() as name, Jobs(name) as daemons, pytest.MonkeyPatch.context() as patch:
        folder, host = Path(name), socket.gethostname().partition(".")[0]
        folder.chmod(0o755)
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o400)
        ports = {"controller_port": free_port(), "node_port": free_port()}
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, host=host, **ports))
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munge = daemons.start("munged", "-Ff", f"--socket={folder}/munge.socket", *files, launcher="exec")
        munge.wait_for((folder / "munge.socket").exists)
        started = [daemons.start(daemon, "-D", launcher="exec") for daemon in ("slurmctld", "slurmd")]
        wait_until(lambda: ask("sinfo", "-ho", "%T") == "idle", lambda: "".join(job.output for job in started), 60)
        yield
        ask("scancel", "--user=root")
        # A step that outlives its daemons waits for them for ever.
        wait_until(lambda: not ask("squeue", "-h"), lambda: ask("squeue"))


@pytest.fixture(scope="module")
def reference(module_jobs):
    return module_jobs.train("reference", "launch.threads=1", ranks=2).wait().run


def only_run(jobs):
    (run,) = (jobs.folder / "runs").iterdir()
    assert run.name.startswith("slurm-")
    return run


@pytest.mark.parametrize("way", ["srun", "srun torchrun", "spawn in sbatch"])
def test_each_way_to_launch_gives_the_same_weights(jobs, reference, way):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = {
        "srun": ["srun", "-n2", *MEDTRAIN],
        "srun torchrun": ["srun", "-n1", *torchrun, "--nproc-per-node=2", *MEDTRAIN[1:]],
        "spawn in sbatch": ["sbatch", "--wait", "-n2", f"--wrap={' '.join(MEDTRAIN)} launch.nproc=2"],
    }[way]
    jobs.start(*command, launcher="exec").wait()
    assert summary(only_run(jobs))["world_size"] == 2
    assert_same_bits(only_run(jobs), reference)


@pytest.mark.parametrize(("action", "rank", "cause"), [("SIGKILL", 0, "rank 0"), ("exception", 0, "planted fault")])
def test_a_fault_in_the_task_that_hosts_the_store_ends_the_others(jobs, action, rank, cause):
    fault = component("handlers.fault", "Fault", action=action, marker=jobs.folder / "struck", on_rank=rank)
    job = jobs.start("srun", "-n2", *MEDTRAIN, *fault, launcher="exec").wait(None)
    assert job.code != 0
    assert job.output.count("medtrain: ") == 1
    assert cause in job.output.partition("medtrain: ")[2]
    assert summary(only_run(jobs))["status"] == "failed"


def test_the_example_survives_its_time_limit_and_a_requeue(jobs):
    settings = ["trainer.max_steps=150", *component("handlers.pace", "Pace", seconds=0.1, slower_if="${run.dir}/hold")]
    straight = jobs.train("straight", "trainer.max_steps=150", "launch.threads=1", ranks=2).wait().run
    script = TESTS.parent / "tutorials" / "train.sbatch"
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    submitted = jobs.start("sbatch", "--parsable", script, *SMOKE, *settings, launcher="exec", environment=path)
    number = submitted.wait().output.strip()
    log = jobs.folder / f"slurm-{number}.out"

    def await_line(text):
        wait_until(
            lambda: log.exists() and text in log.read_text(),
            lambda: f"no {text!r} in:\n{log.read_text()}\n{ask('scontrol', 'show', 'job', number)}",
        )

    # A preemption: SLURM sends SIGTERM and requeues the job itself.
    await_line("Step 1/")
    ask("scontrol", "requeue", number)
    await_line("Resuming from step")
    # The time limit: SLURM looks at it only every half minute, so the run is held until the warning comes.
    (hold := only_run(jobs) / "hold").touch()
    ask("scontrol", "update", f"job={number}", "TimeLimit=2")
    await_line("Stopped by SIGUSR1 and saved")
    hold.unlink()
    wait_until(lambda: ask("squeue", "-hj", number, "-o", "%T") == "PENDING", log.read_text)
    ask("scontrol", "update", f"job={number}", "TimeLimit=60")
    await_line("Scores of the final weights")

    assert log.read_text().count("Resuming from step") == 2
    assert_same_bits(only_run(jobs), straight)
    assert [row["step"] for row in history(only_run(jobs))] == list(range(1, 151))
