"""A real SLURM of two nodes, each in a network namespace. The first is also the controller and the login node."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from jobs import Jobs, wait_until
from namespaces import two_hosts

CONFIGURATION = """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthType=auth/munge
# A requeued job waits until its old credential has expired, which takes two minutes by default.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CredType=cred/munge
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
LaunchParameters=use_interactive_step
ReturnToService=2
NodeName=node[1-2] CPUs=16 State=UNKNOWN
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


class Slurm:
    def __init__(self, login_node, configuration):
        self._login_node = login_node
        search_path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.environment = {"SLURM_CONF": str(configuration), "PATH": search_path}

    def start(self, jobs, *command, environment=None):
        environment = self.environment | (environment or {})
        return jobs.start(*self._login_node.command(*command), launcher="exec", environment=environment)

    def ask(self, *command):
        options = {"env": os.environ | self.environment, "capture_output": True, "text": True, "timeout": 60}
        return subprocess.run(self._login_node.command(*command), **options).stdout.strip()

    def wait_for_empty_queue(self):
        wait_until(lambda: not self.ask("squeue", "-h"), lambda: self.ask("squeue"), pause=0.5)


@contextmanager
def slurm_cluster():
    # Not under pytest's folder, whose path is too long for a socket.
    with tempfile.TemporaryDirectory() as name, two_hosts(Path(name)) as hosts, Jobs(name) as daemons:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o400)
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munge = daemons.start("munged", "-Ff", f"--socket={folder}/munge.socket", *files, launcher="exec")
        munge.wait_for((folder / "munge.socket").exists)
        slurm = Slurm(hosts[0], folder / "slurm.conf")
        started = [slurm.start(daemons, "slurmctld", "-D")]
        for host in hosts:
            (folder / host.name).mkdir()
            started.append(daemons.start(*host.command("slurmd", "-D"), launcher="exec", environment=slurm.environment))
        wait_until(
            lambda: slurm.ask("sinfo", "-ho", "%D %T") == "2 idle",
            lambda: "".join(job.output for job in started),
            pause=0.5,
        )
        try:
            yield slurm
        finally:
            # A step that outlives its daemons waits for them for ever.
            slurm.ask("scancel", "--user=root")
            slurm.wait_for_empty_queue()
