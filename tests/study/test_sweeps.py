import csv
import os
import signal

import pytest
import yaml
from jobs import assert_same_bits, component, summary

SMALL = ["launch.device=cpu", "launch.threads=1", "trainer.max_steps=4", "data.synthetic.cases=5"]


def sweep(jobs, *overrides, config="smoke"):
    return jobs.start("train", "--multirun", f"+config={config}", *SMALL, *overrides)


def table(folder):
    return list(csv.DictReader((folder / "jobs.csv").read_text().splitlines()))


def stored(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.fixture(scope="module")
def plain_run(module_jobs):
    return module_jobs.train("plain", *SMALL, "seed=1").wait().run


def test_an_interrupted_grid_resumes_and_its_jobs_equal_plain_runs(jobs, plain_run):
    folder = jobs.folder / "a,b=ü"
    grid = [f"run.dir={folder}", "seed=range(1,3)", "optimizer=adamw,sgd"]
    job = sweep(jobs, *grid, *component("handlers.pace", "Pace", seconds=0.2))
    steps = folder / "0" / "logs" / "metrics.jsonl"
    job.wait_for(lambda: steps.exists() and steps.stat().st_size)
    os.kill(job.pid, signal.SIGTERM)
    job.wait(128 + signal.SIGTERM).assert_all_gone()
    assert [row["status"] for row in table(folder)] == ["interrupted"]

    output = sweep(jobs, *grid).wait().output
    assert "Resuming from step" in output
    assert_same_bits(folder / "0", plain_run)
    settings = [(stored(folder / str(n))["seed"], stored(folder / str(n))["optimizer"]["_target_"]) for n in range(4)]
    assert settings == [(seed, f"torch.optim.{name}") for seed in (1, 2) for name in ("AdamW", "SGD")]
    for row in table(folder):
        assert float(row["dice"]) == summary(folder / row["folder"])["dice"]["mean"]
        assert row["overrides"] in output.partition("Settings")[2]


def test_a_job_may_spawn_ranks_and_a_failed_one_spares_the_rest(jobs):
    naming = ["hydra.sweep.dir=out", "hydra.sweep.subdir=ranks-${launch.nproc}", "hydra.job.chdir=true"]
    fault = component("handlers.fault", "Fault", action="exception", marker=jobs.folder / "struck", on_rank=0)
    job = sweep(jobs, "launch.nproc=1,2", *naming, *fault).wait(1)
    assert "Job 0 (launch.nproc=1)" in job.output and "planted fault" in job.output
    assert [row["status"] for row in table(jobs.folder / "out")] == ["failed", "completed"]
    assert summary(jobs.folder / "out" / "ranks-2")["world_size"] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["+trainer.epoch=1,2"], "no setting 'trainer.epoch'"),
        (["model=unet,segresnt"], "Did you mean 'segresnet'?"),
        (["seed=0,-1", "hydra.sweeper.max_batch_size=1"], "must be at least 0"),
        (["+hydra.sweeper.params.trainer.max_step='1,2'"], "Did you mean 'trainer.max_steps'?"),
        (["seed=0,1", "hydra.sweep.dri=x"], "hydra.sweep.dri"),
        (["seed=0,1", "hydra/launcher=nowhere"], "nowhere"),
        (["seed=0,1", "hydra.sweep.dir=other"], "Keep one of them"),
    ],
)
def test_mistakes_are_refused_before_any_job(jobs, arguments, message):
    output = sweep(jobs, "run.dir=out", *arguments).wait(2).output
    assert message in output and "Traceback" not in output
    assert not (jobs.folder / "out").exists()


def test_hydras_settings_ask_for_multirun(jobs):
    assert "--multirun" in jobs.start("train", "hydra/sweeper=optuna").wait(2).output


def test_optuna_maximises_dice_over_the_space_in_a_file(jobs):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    space = {"optimizer.lr": "tag(log, interval(0.001, 0.1))", "seed": "choice(7, 8)"}
    sweeper = {"n_trials": 3, "n_jobs": 1, "sampler": {"seed": 0}, "params": space}
    content = {"defaults": ["smoke", {"override hydra/sweeper": "optuna"}], "hydra": {"sweeper": sweeper}}
    (jobs.folder / "search.yaml").write_text(yaml.safe_dump(content))
    sweep(jobs, "run.dir=out", "seed=3", config="search.yaml").wait()
    runs = [jobs.folder / "out" / str(number) for number in range(3)]
    dice = {stored(run)["optimizer"]["lr"]: summary(run)["dice"]["mean"] for run in runs}
    found = yaml.safe_load((jobs.folder / "out" / "optimization_results.yaml").read_text())
    assert found["best_value"] == max(dice.values()) > min(dice.values())
    assert found["best_params"] == {"optimizer.lr": max(dice, key=dice.get)}
    assert {stored(run)["seed"] for run in runs} == {3}


def test_submitit_gives_the_same_bits(jobs, plain_run):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    sweep(jobs, "run.dir=out", "seed=choice(1)", "hydra/launcher=submitit_local").wait()
    assert "Step 4/4" in next((jobs.folder / "out" / ".submitit").rglob("*_log.out")).read_text()
    assert_same_bits(jobs.folder / "out" / "0", plain_run)
    assert [row["status"] for row in table(jobs.folder / "out")] == ["completed"]
