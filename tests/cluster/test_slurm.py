"""medtrain on a real SLURM of two nodes."""

import csv
import shlex
import sys

import pytest
from jobs import TESTS, assert_same_bits, component, history, summary, wait_until
from slurm_cluster import slurm_cluster

pytestmark = pytest.mark.cluster

SMOKE = ["+config=smoke", "launch.device=cpu", "launch.threads=1"]
MEDTRAIN = [sys.executable, "-m", "medtrain", "train", *SMOKE]
EXAMPLE = TESTS.parent / "tutorials" / "train.sbatch"
HELD = component("handlers.pace", "Pace", seconds=0, slower_if="hold")
"""Slows a run for as long as the file `hold` exists."""

NOTE_PLACEMENT = """
import os, sys
from medtrain.distributed.placement import Placement, placement_from
place = placement_from(os.environ) or Placement()
with open("placements", "a") as notes:
    print(sys.argv[1], f"{place.rank}/{place.size}", file=notes)
"""
# In place of `python -m medtrain train`. The array's last element runs out of time once, while the other is running.
ARRAY_ELEMENT = """#!/bin/bash
echo "$SLURM_ARRAY_TASK_ID has $SLURM_JOB_ID and $SLURM_CPUS_PER_TASK CPUs" >> starts
if [ "$SLURM_JOB_ID" != "$SLURM_ARRAY_JOB_ID" ]; then
    until [ -e done ]; do sleep 0.2; done
elif [ -z "$SLURM_RESTART_COUNT" ]; then
    until grep -q ^0 starts; do sleep 0.2; done
    exit 138
fi
touch done
"""


@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster() as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def empty_queue(slurm):
    yield
    slurm.ask("scancel", "--user=root")
    slurm.wait_for_empty_queue()


@pytest.fixture(scope="module")
def reference(module_jobs):
    return module_jobs.train("reference", "launch.threads=1", ranks=2).wait().run


@pytest.fixture(scope="module")
def long_reference(module_jobs):
    return module_jobs.train("long", "trainer.max_steps=80", "launch.threads=1", ranks=2).wait().run


def only_run(jobs):
    (run,) = (jobs.folder / "runs").iterdir()
    assert run.name.startswith("slurm-")
    return run


def text_of(folder, pattern):
    return "".join(path.read_text() for path in sorted(folder.glob(pattern)))


def await_line(folder, pattern, line):
    wait_until(lambda: line in text_of(folder, pattern), lambda: f"no {line!r} in:\n{text_of(folder, pattern)}")


@pytest.mark.parametrize("way", ["srun on one node", "srun torchrun", "spawn in sbatch"])
def test_each_way_to_launch_gives_the_same_weights(slurm, jobs, reference, way):
    meeting = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node1"]
    command = {
        "srun on one node": ["srun", "-N1", "-n2", *MEDTRAIN],
        "srun torchrun": ["srun", "-N2", sys.executable, "-m", "torch.distributed.run", *meeting, *MEDTRAIN[1:]],
        "spawn in sbatch": ["sbatch", "--wait", "-n2", f"--wrap={shlex.join(MEDTRAIN)} launch.nproc=2"],
    }[way]
    slurm.start(jobs, *command).wait()
    assert summary(only_run(jobs))["world_size"] == 2
    assert_same_bits(only_run(jobs), reference)


def test_only_an_srun_makes_ranks_of_what_is_started_from_an_interactive_step(slurm, jobs):
    (jobs.folder / "note.py").write_text(NOTE_PLACEMENT)
    (jobs.folder / "typed.sh").write_text(
        "python note.py typed\n"
        "python note.py redirected < /dev/null\n"
        "srun --overlap python note.py srun\n"
        "sbatch --wait -N2 -n2 --wrap='srun python note.py batch-srun; exec python note.py batch'\n"
    )
    # `script` supplies the terminal. As with a shell, only the task that has it does anything.
    for command in ["sh -c 'if [ -t 0 ]; then . ./typed.sh; fi'", "python note.py pty"]:
        slurm.start(jobs, "script", "-qec", f"srun -N2 -n2 --pty {command}", "/dev/null").wait()
    alone = [f"{name} 0/1" for name in ("typed", "redirected", "batch")]
    ranks = [f"{name} {rank}/2" for name in ("srun", "batch-srun", "pty") for rank in (0, 1)]
    assert sorted(text_of(jobs.folder, "placements").splitlines()) == sorted(alone + ranks)


@pytest.mark.parametrize(("action", "cause"), [("SIGKILL", "rank 0"), ("exception", "planted fault")])
def test_a_fault_on_the_node_that_hosts_the_store_ends_the_other(slurm, jobs, action, cause):
    fault = component("handlers.fault", "Fault", action=action, marker=jobs.folder / "struck", on_rank=0)
    job = slurm.start(jobs, "srun", "-N2", *MEDTRAIN, *fault).wait(None)
    assert job.code != 0
    assert job.output.count("medtrain: ") == 1
    assert cause in job.output.partition("medtrain: ")[2]
    assert summary(only_run(jobs))["status"] == "failed"


def test_the_example_survives_its_time_limit_and_a_requeue_on_two_nodes(slurm, jobs, long_reference):
    (hold := jobs.folder / "hold").touch()
    cache = {"MEDTRAIN_CACHE": str(jobs.folder / "cache")}
    sbatch = ["sbatch", "--parsable", "--nodes=2", "--ntasks-per-node=1", EXAMPLE]
    submitted = slurm.start(jobs, *sbatch, *SMOKE, "trainer.max_steps=80", *HELD, environment=cache)
    number = submitted.wait().output.strip()
    log = f"slurm-{number}.out"

    # A preemption: SLURM sends SIGTERM and requeues the job itself.
    await_line(jobs.folder, log, "Step 1/")
    slurm.ask("scontrol", "requeue", number)
    await_line(jobs.folder, log, "Resuming from step")
    # The time limit, at which SLURM looks only every half minute.
    minutes_used = int(slurm.ask("squeue", "-hj", number, "-o", "%M").partition(":")[0])
    slurm.ask("scontrol", "update", f"job={number}", f"TimeLimit={minutes_used + 2}")
    await_line(jobs.folder, log, "Stopped by SIGUSR1 and saved")
    hold.unlink()
    wait_until(lambda: slurm.ask("squeue", "-hj", number, "-o", "%T") == "PENDING", pause=0.5)
    slurm.ask("scontrol", "update", f"job={number}", "TimeLimit=60")
    await_line(jobs.folder, log, "Scores of the final weights")

    assert text_of(jobs.folder, log).count("Resuming from step") == 2
    assert "2 ranks by srun (gloo) on the CPU of 2 hosts" in text_of(jobs.folder, log)
    assert_same_bits(only_run(jobs), long_reference)
    assert [row["step"] for row in history(only_run(jobs))] == list(range(1, 81))
    assert not list((jobs.folder / "cache").rglob("*.partial"))


def test_the_example_requeues_one_element_of_an_array(slurm, jobs):
    (jobs.folder / "python").write_text(ARRAY_ELEMENT)
    (jobs.folder / "python").chmod(0o755)
    path = {"PATH": f"{jobs.folder}:{slurm.environment['PATH']}"}
    slurm.start(jobs, "sbatch", "--array=0-1", "--ntasks-per-node=1", EXAMPLE, environment=path).wait()
    slurm.wait_for_empty_queue()
    first, second, second_again = sorted(text_of(jobs.folder, "starts").splitlines())
    assert first.startswith("0 has") and first.endswith("and 4 CPUs")
    assert second.startswith("1 has") and second_again == second


def test_submitit_requeues_a_job_of_two_nodes_and_tabulates_it(slurm, jobs, long_reference):
    (hold := jobs.folder / "hold").touch()
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.nodes=2", "hydra.launcher.max_num_timeout=1"]
    sweep = slurm.start(jobs, *MEDTRAIN, "--multirun", "run.dir=sweep", "trainer.max_steps=80", *HELD, *launcher)
    logs = jobs.folder / "sweep" / ".submitit"
    sweep.wait_for(lambda: "Step 1/" in text_of(logs, "*/*_log.out"))
    slurm.ask("scancel", "--signal=USR2", slurm.ask("squeue", "-ho", "%A"))
    sweep.wait_for(lambda: "Requeued job" in text_of(logs, "*/*_log.out"))
    hold.unlink()
    sweep.wait()

    assert "Resuming from step" in text_of(logs, "*/*_log.out")
    assert_same_bits(jobs.folder / "sweep" / "0", long_reference)
    (row,) = csv.DictReader(text_of(jobs.folder, "sweep/jobs.csv").splitlines())
    assert (row["status"], float(row["dice"])) == ("completed", summary(long_reference)["dice"]["mean"])


def test_a_sweep_that_slurm_refuses_is_a_message(slurm, jobs):
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.partition=missing"]
    sweep = slurm.start(jobs, *MEDTRAIN, "--multirun", "seed=0,1", *launcher).wait(1)
    assert "nvalid partition" in sweep.output.partition("medtrain: ")[2]
    assert "Traceback" not in sweep.output
