"""Memory, the start-up check and a host that runs ahead, on one real GPU: `make test-gpu`."""

import gc
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from jobs import component, history, summary
from labelling import rows_of, write_project
from plans import GPU, case_stats, dataset_of, grid_of, label_set, plan_for, small_plan

import medtrain
from medtrain.handlers.events import RunEvents
from medtrain.nn.kernels import gpu as gpu_kernels
from medtrain.nn.precision import numerics
from medtrain.planning.planner import Hardware
from medtrain.runtime.preprocess import preprocess
from medtrain.training.components.learner import build_learner
from medtrain.training.components.optimizers import build_optimizer
from medtrain.training.device_check import can_augment_on_device, with_device_fallbacks
from medtrain.training.experiment import with_plan
from medtrain.training.sizing import fitted_plan, step_memory
from medtrain.training.step import replay

pytestmark = pytest.mark.gpu
GIB = 2**30
DEVICE = torch.device("cuda", 0)
WORLD = SimpleNamespace(device=DEVICE, size=1, gather=lambda value: [value])
LARGE = [case_stats((512, 512, 400))] * 40
ONE_GPU = ["launch.device=cuda", "launch.nproc=1"]
STREAMED = ["data.on_device=false", "data.workers=2"]


def config_with(*overrides):
    return medtrain.load_config(overrides=["data.root=.", *overrides])


@pytest.fixture
def shrink_card():
    def shrink(size):
        total = torch.cuda.get_device_properties(DEVICE).total_memory
        if size > total:
            pytest.skip("this GPU is smaller")
        gc.collect()
        torch.cuda.empty_cache()
        # The driver's own share is outside what torch's allocator counts.
        torch.cuda.set_per_process_memory_fraction((size - GIB / 2) / total, DEVICE)

    yield shrink
    torch.cuda.set_per_process_memory_fraction(1.0, DEVICE)


@pytest.mark.parametrize("model", ["auto", "dynunet"])
@pytest.mark.parametrize("classes", [2, 60, 120])
@pytest.mark.parametrize("card", [8, 24, 79])
def test_a_plan_trains_within_its_card_and_near_its_count(shrink_card, card, classes, model):
    shrink_card(card * GIB)
    config = config_with(f"model={model}")
    plan = fitted_plan(dataset_of(LARGE, label_set(*range(1, classes))), config, Hardware("cuda", card * GIB))
    config = with_plan(config, plan)
    image = torch.randn(plan.batch_size, plan.spec.network_channels, *plan.spec.patch_size, device=DEVICE)
    target = torch.randint_like(image[:, :1], classes)
    with numerics(False, DEVICE):
        learner = build_learner(config, plan, WORLD)
        optimizer = build_optimizer(config.optimizer, learner)
        for _ in range(3):
            torch.cuda.reset_peak_memory_stats()  # In the first step, cuDNN's tuning takes whatever is free.
            optimizer.zero_grad()
            learner(image, target).loss.backward()
            optimizer.step()
    counted = step_memory(config, plan, plan.batch_size, "cuda").total
    assert torch.cuda.max_memory_allocated() == pytest.approx(counted, rel=0.25)


@pytest.mark.parametrize(
    "settings", [[], ["optimizer=muon", "model.norm=batch"], ["model=dynunet"], ["model=segresnet"]], ids=" ".join
)
def test_this_gpu_passes_the_start_up_check(settings):
    config = config_with(*settings)
    plan = plan_for(LARGE, GPU, model=config.model)
    config = with_plan(config, plan)
    with numerics(False, DEVICE):
        assert with_device_fallbacks(config, plan, WORLD) == config


@pytest.mark.parametrize("exact", [False, True])
def test_augmentation_runs_on_this_gpu(tmp_path, exact):
    with numerics(exact, DEVICE):
        assert can_augment_on_device(WORLD)
    settings = [*ONE_GPU, f"run.dir={tmp_path}", "transforms=full", "trainer.max_steps=12", f"trainer.exact={exact}"]
    with medtrain.build_engines(medtrain.load_config("demo", settings)) as engines:
        first, again = ([batch["image"] for batch in engines.trainer.data_loader] for _ in range(2))
    assert all(image.is_cuda for image in first)
    assert all(map(torch.equal, first, again))


def test_a_run_and_its_prediction_fall_back_from_a_faulty_layer(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu_kernels, "_instance_norm", lambda _, features: -features)
    settings = [*ONE_GPU, f"run.dir={tmp_path / 'run'}", "model.norm=instance"]
    assert medtrain.train(medtrain.load_config("demo", settings))["dice"]["mean"] > 0.8
    assert "trainer.channels_last=false" in capsys.readouterr().out
    medtrain.Predictor(tmp_path / "run", device="cuda")
    assert "trainer.channels_last=false" in capsys.readouterr().out


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_the_host_never_waits_for_the_step_that_it_has_just_queued(tmp_path, optimizer):
    settings = [*ONE_GPU, f"run.dir={tmp_path}", f"optimizer={optimizer}", "validation.every_steps=0"]
    with medtrain.build_engines(medtrain.load_config("demo", [*settings, "trainer.max_steps=64"])) as engines:

        @engines.trainer.on(RunEvents.STEP_ENDED)
        def forbid_waiting(trainer):
            torch.cuda.set_sync_debug_mode("error" if 3 <= trainer.state.iteration < 60 else "default")

        try:
            engines.run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert engines.trainer.training_step.runs_ahead
        assert engines.trainer.training_step.replay.is_replaying
        assert engines.evaluator._segmenter.slab_bytes == torch.cuda.get_device_properties(DEVICE).total_memory // 4
    assert [row["step"] for row in history(tmp_path)] == list(range(1, 65))


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_the_device_skips_the_steps_that_the_host_would(jobs, optimizer):
    settings = [*ONE_GPU, *component("transforms", "Poison", case="organs_003"), "trainer.max_skipped_steps=3"]
    settings += [f"optimizer={optimizer}", "model.norm=batch", "trainer.precision=fp32"]
    runs = [jobs.train(flag, *settings, f"trainer.run_ahead={flag}").wait().run for flag in ("true", "false")]
    ahead, waiting = ([row["loss"] for row in history(run)] for run in runs)
    assert None in waiting
    assert ahead == pytest.approx(waiting, rel=2e-2)


@pytest.mark.parametrize(
    "settings",
    [[], STREAMED, ["trainer.precision=fp16", "trainer.ema=0.9"], ["data.patch_size=[32,32,1]"], ["model=unet"]],
    ids=" ".join,
)
def test_a_replayed_run_learns_as_an_eager_one(jobs, settings):
    common = ["train", "+config=demo", *ONE_GPU, "transforms=full", "trainer.max_steps=100", *settings]
    outputs = [
        jobs.start(*common, f"run.dir={flag}", f"trainer.graph={flag}").wait().output for flag in ("true", "false")
    ]
    assert "slow_path" not in outputs[0]
    replayed, eager = ([row["loss"] for row in history(jobs.folder / flag)] for flag in ("true", "false"))
    assert replayed[:5] == pytest.approx(eager[:5], rel=2e-2)
    assert sum(replayed[-20:]) == pytest.approx(sum(eager[-20:]), rel=0.2)


def test_a_long_run_is_compiled_and_replayed(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(replay, "COMPILE_FROM_SECONDS", 0)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "compiled"))
    with medtrain.build_engines(medtrain.load_config("demo", [*ONE_GPU, f"run.dir={tmp_path / 'run'}"])) as engines:
        assert engines.run()["dice"]["mean"] > 0.9
        assert engines.trainer.training_step.replay.is_replaying
    output = capsys.readouterr().out
    assert ("Compiling the step" in output, "slow_path" in output) == (True, False)


def test_an_objective_that_makes_the_host_wait_runs_eagerly(jobs):
    output = jobs.train("run", *ONE_GPU, *component("objective", "Quirky", quirk="reads")).wait().output
    assert "The host waits for the GPU in" in " ".join(output.split())


def test_a_gpu_resizes_a_scan_as_the_cpu_does():
    scan, plan = np.random.default_rng(0).random((1, 40, 30, 9), np.float32), small_plan()
    on_cpu, on_gpu = (
        preprocess(scan, grid_of(scan.shape[1:], (0.4, 0.7, 3)), plan.spec.steps, gpu=gpu)[0] for gpu in (None, DEVICE)
    )
    np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-6)


def test_a_budget_is_timed_and_then_fed_by_forked_workers(jobs):
    job = jobs.start("train", "+config=demo", *ONE_GPU, "trainer.budget=20s", *STREAMED, "run.dir=run").wait()
    assert "Warning" not in job.output
    assert summary(jobs.folder / "run")["dice"]["mean"] > 0.8
    assert json.loads((jobs.folder / "run" / "plan.json").read_text())["training"]["budget"] == "20s"


def test_a_replayed_run_learns_from_unlabelled_scans_within_its_budget(tmp_path):
    root = write_project(tmp_path, cases=24, labelled=6)
    settings = [*ONE_GPU, f"data.root={root}", f"run.dir={tmp_path / 'run'}", "trainer.budget=20s"]
    with medtrain.build_engines(medtrain.load_config(overrides=settings)) as engines:
        result = engines.run()
        assert engines.trainer.training_step.replay.is_replaying
    assert result["unlabelled_scans"] > 0
    assert result["seconds"]["pseudo-labels"] < result["train_seconds"] / 2
    assert len(rows_of(tmp_path / "run" / "label_next.csv")) == 18


def test_exact_mode_names_the_operation_that_a_gpu_cannot_repeat(jobs):
    loss = component("loss", "monai.losses.DiceCELoss")
    assert "`nll_loss" in jobs.train("run", *ONE_GPU, "trainer.exact=true", *loss).wait(2).output


def test_a_step_that_runs_out_names_the_setting(shrink_card, tmp_path):
    shrink_card(GIB)
    config = medtrain.load_config("demo", [*ONE_GPU, f"run.dir={tmp_path}"])
    config = replace(config, trainer=replace(config.trainer, batch_size=512))
    with pytest.raises(torch.OutOfMemoryError, match=r"trainer\.accumulation=2"):
        medtrain.train(config)
