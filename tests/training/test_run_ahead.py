"""A host that reads the steps late, as it does on a GPU, trains and records what one that waits does."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from ignite.engine import Events
from jobs import assert_same_bits, component, history, summary

import medtrain
from medtrain.handlers.events import RunEvents
from medtrain.handlers.progress import Stopwatch
from medtrain.runs.weights import read_checkpoint
from medtrain.training import loader, timing
from medtrain.training.components import learner
from medtrain.training.step import iteration
from medtrain.training.step.waiting import WaitingOnGpu

POISON = [*component("transforms", "Poison", case="organs_003"), *component("model", "BatchNormNet")]
SHORT = ["trainer.max_steps=6", "trainer.steps_per_epoch=100"]


def smoke(folder, *overrides):
    return medtrain.load_config("smoke", [f"run.dir={folder}", "launch.device=cpu", "launch.threads=1", *overrides])


def records(run):
    return [{name: value for name, value in row.items() if name != "patches_per_second"} for row in history(run)]


def steps_when_read(config, attach=lambda engine: None):
    """For each step, the one that the host had reached when it read the loss."""
    reached = []
    with medtrain.build_engines(config) as engines:
        engines.trainer.add_event_handler(
            RunEvents.STEPS_READ, lambda engine: reached.extend([engine.state.iteration] * len(engine.state.steps_read))
        )
        attach(engines.trainer)
        engines.run()
    return reached


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_skipped_steps_leave_the_same_weights_and_records(train, tmp_path, optimizer):
    settings = [*SHORT, f"optimizer={optimizer}", "trainer.max_skipped_steps=3", "trainer.clip_grad_norm=0.1"]
    settings += [*component("transforms", "Poison", case="organs_003"), "model.norm=batch", "checkpoint.every_steps=3"]
    assert steps_when_read(smoke(tmp_path / "ahead", *settings, "trainer.run_ahead=true")) == [3, 3, 3, 6, 6, 6]
    waiting = train(*settings)
    assert 0 < [row["loss"] for row in history(waiting)].count(None) < 6
    assert_same_bits(tmp_path / "ahead", waiting)
    assert records(tmp_path / "ahead") == records(waiting)
    ours, theirs = (read_checkpoint(run / "checkpoints" / "step-00000003.pt") for run in (tmp_path / "ahead", waiting))
    assert (ours["history"]["metrics"] > 0, ours["skipped_in_a_row"]) == (True, theirs["skipped_in_a_row"])
    torch.testing.assert_close(ours["optimizer"]["state"], theirs["optimizer"]["state"], rtol=0, atol=0)


def test_the_host_reads_a_few_steps_at_once_and_leaves_as_many_queued(train, tmp_path, monkeypatch):
    monkeypatch.setattr(iteration, "_MOST_STEPS_AHEAD", 3)
    settings = ["trainer.steps_per_epoch=2", "trainer.max_steps=11"]
    reached = steps_when_read(smoke(tmp_path / "ahead", *settings, "trainer.run_ahead=true"))
    assert reached == [6] * 3 + [9] * 3 + [11] * 5
    assert records(tmp_path / "ahead") == records(train(*settings))


def test_cases_that_are_scored_in_threads_get_the_same_scores(train, tmp_path):
    settings = ["trainer.max_steps=2", "data.folds=2"]
    with medtrain.build_engines(smoke(tmp_path / "threads", *settings)) as engines:
        engines.evaluator.host_threads = 2
        engines.run()
    assert (engines.run_dir / "cases.csv").read_text() == (train(*settings) / "cases.csv").read_text()


def test_a_step_that_fails_the_run_reaches_no_checkpoint(train, tmp_path):
    messages = []
    for name in ("true", "false"):
        with pytest.raises(medtrain.RunFailed, match="not finite") as failure:
            train(*SHORT, *POISON, "checkpoint.every_steps=1", f"trainer.run_ahead={name}", name=name)
        saved = sorted(path.name for path in (tmp_path / name / "checkpoints").iterdir())
        messages.append((str(failure.value), summary(tmp_path / name)["step"], saved))
    assert messages[0] == messages[1]


def test_a_loss_that_is_not_finite_on_one_rank_is_skipped_on_all(jobs):
    """Its gradient is finite, so only the ranks' exchange can tell the other one."""
    settings = [*SHORT, *component("objective", "InfiniteOnOneRank"), "trainer.max_skipped_steps=1"]
    ahead, waiting = (jobs.train(flag, *settings, f"trainer.run_ahead={flag}", ranks=2) for flag in ("true", "false"))
    assert_same_bits(ahead.wait().run, waiting.wait().run)
    assert records(ahead.run) == records(waiting.run)
    assert [row["step"] for row in history(ahead.run) if row["loss"] is None] == [3]


def test_a_handler_of_each_step_gets_that_steps_loss(tmp_path):
    losses = []

    def attach(engine):
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: losses.append(engine.state.output["loss"]))

    assert steps_when_read(smoke(tmp_path, "trainer.max_steps=2", "trainer.run_ahead=true"), attach) == [1, 2]
    assert losses == [row["loss"] for row in history(tmp_path)]


def test_a_gpus_wait_counts_as_communication_once_it_is_over(monkeypatch):
    device = SimpleNamespace(queued=0.0, reached=0.0)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.milliseconds = device.queued

        def query(self):
            return self.milliseconds <= device.reached

        def elapsed_time(self, later):
            assert later.query()
            return later.milliseconds - self.milliseconds

    monkeypatch.setattr(torch.cuda, "Event", Event)
    stopwatch = Stopwatch()
    stopwatch.seconds["compute"] = 1.0
    waiting = WaitingOnGpu(stopwatch)
    for expected in (0.0, 0.25):
        waiting.start()
        with waiting.measuring():
            device.queued += 125
        device.queued += 125
        waiting.stop()
        device.reached = device.queued
        assert (stopwatch.seconds["compute"], stopwatch.seconds["communication"]) == (1 - expected, expected)


def test_networks_that_were_only_tried_are_gone_before_workers_fork(tmp_path, monkeypatch):
    tried, alive_at_fork = [], []
    fresh_network, step_loader = learner.fresh_network, loader.step_loader

    def noting(*arguments):
        network, frozen = fresh_network(*arguments)
        tried.extend(map(weakref.ref, network.modules()))
        return network, frozen

    def forking(sampler, steps, workers, world):
        in_use = set(engines.trainer.network.modules())
        alive_at_fork.append(sum(layer() is not None and layer() not in in_use for layer in tried))
        return step_loader(sampler, steps, 0, world)

    monkeypatch.setattr(learner, "fresh_network", noting)
    monkeypatch.setattr(timing, "_TIMED_SECONDS", 0)
    monkeypatch.setattr(loader, "step_loader", forking)
    gc.disable()
    try:
        with medtrain.build_engines(smoke(tmp_path, "trainer.budget=1s", "data.workers=1")) as engines:
            next(iter(engines.trainer.data_loader))
    finally:
        gc.enable()
    assert tried
    assert alive_at_fork == [0]
