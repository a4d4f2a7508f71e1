"""MONAI's and ignite's handlers, all in one job of two ranks, which is stopped within an epoch and resumed."""

import json
import re

import pytest
from jobs import component, history, summary
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from medtrain.runs.weights import read_checkpoint

STEPS = list(range(1, 9))
NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}
CONFIG = """
defaults: [smoke]
trainer: {steps_per_epoch: 3}
validation: {every_steps: 2}
optimizer: {lr: 0.008}
logging: {tracker: mlflow}
handlers:
  watch: {_target_: own_parts.Watch, folder: "${run.dir}"}
  rate:
    _target_: monai.handlers.LrScheduleHandler
    lr_scheduler: {_target_: torch.optim.lr_scheduler.StepLR, optimizer: "@optimizer", step_size: 2, gamma: 0.5}
  decay:
    _target_: ignite.handlers.PiecewiseLinear
    optimizer: "@optimizer"
    param_name: weight_decay
    milestones_values: [[0, 0.0], [10, 0.1]]
  eps:
    _target_: ignite.handlers.PiecewiseLinear
    optimizer: "@optimizer"
    param_name: eps
    milestones_values: [[0, 0.001], [9, 0.01]]
    attach: {event: EPOCH_STARTED}
  dropout:
    _target_: monai.handlers.ParamSchedulerHandler
    parameter_setter: {_target_: own_parts.set_dropout, _partial_: true, _args_: ["@network"]}
    value_calculator: exponential
    vc_kwargs: {initial_value: 1, gamma: 0.5}
  gain: {_target_: ignite.handlers.ExpStateScheduler, initial_value: 1, gamma: 2, param_name: gain, create_new: true}
  stats:
    _target_: monai.handlers.StatsHandler
    tag_name: idiom
    output_transform: {_target_: monai.handlers.from_engine, keys: [loss], first: true}
  validation_stats: {_target_: monai.handlers.StatsHandler, stage: validation}
  engine_stats: {_target_: monai.handlers.StatsHandler, name: null}
  file: {_target_: monai.handlers.LogfileHandler, output_dir: "${run.dir}"}
  collector: {_target_: monai.handlers.GarbageCollector, log_level: 30}
  board: {_target_: monai.handlers.TensorBoardStatsHandler, log_dir: "${run.dir}/monai"}
  pictures: {_target_: monai.handlers.TensorBoardImageHandler, log_dir: "${run.dir}/pictures", stage: validation}
  ignite_board: {_target_: ignite.handlers.TensorboardLogger, log_dir: "${run.dir}/ignite"}
  norms:
    _target_: ignite.handlers.TensorboardLogger
    log_dir: ${run.dir}/norms
    attach:
      log_handler: {_target_: ignite.handlers.tensorboard_logger.OptimizerParamsHandler, optimizer: "@optimizer"}
      event_name: ITERATION_COMPLETED(every=4)
  neptune: {_target_: ignite.handlers.NeptuneLogger}
  polyaxon: {_target_: ignite.handlers.PolyaxonLogger}
  research:
    _target_: ignite.handlers.FBResearchLogger
    logger: {_target_: ignite.utils.setup_logger, name: research}
  plateau:
    _target_: ignite.handlers.ReduceLROnPlateauScheduler
    stage: validation
    optimizer: "@optimizer"
    metric_name: mean_dice
    patience: 9
    threshold: 1000.0
    threshold_mode: abs
  monai_plateau:
    _target_: monai.handlers.LrScheduleHandler
    stage: validation
    lr_scheduler: {_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, optimizer: "@optimizer", mode: max}
  bar: {_target_: ignite.handlers.ProgressBar, desc: own bar}
  flow: {_target_: monai.handlers.MLFlowHandler, tracking_uri: "sqlite:///mlflow.db", experiment_name: stock}
  values: {_target_: monai.handlers.MetricLogger, evaluator: "@evaluator"}
  table: {_target_: monai.handlers.MetricsSaver, save_dir: "${run.dir}/table", stage: validation}
  saver:
    _target_: monai.handlers.CheckpointSaver
    save_dir: ${run.dir}/saver
    save_dict: {net: "@network"}
    epoch_level: false
    save_interval: 2
    n_saved: 1
  first_best:
    _target_: ignite.handlers.Checkpoint
    stage: validation
    to_save: {net: "@network"}
    save_handler: ${run.dir}/first_best
    score_function: {_target_: own_parts.no_gain, _partial_: true}
    global_step_transform: {_target_: ignite.handlers.global_step_from_engine, engine: "@trainer"}
  epochs: {_target_: ignite.handlers.ModelCheckpoint, dirname: "${run.dir}/epochs", n_saved: 2}
  stop:
    _target_: monai.handlers.EarlyStopHandler
    stage: validation
    patience: 3
    score_function: {_target_: own_parts.no_gain, _partial_: true}
  ignite_stop:
    _target_: ignite.handlers.EarlyStopping
    stage: validation
    patience: 9
    score_function: {_target_: own_parts.no_gain, _partial_: true}
"""


@pytest.fixture(scope="module")
def job(module_jobs):
    folder = module_jobs.folder
    (folder / "all.yaml").write_text(CONFIG)
    (folder / "neptune.py").write_text("from own_parts import PrintingClient as init_run")
    (folder / "polyaxon").mkdir()
    (folder / "polyaxon/tracking.py").write_text("from own_parts import PrintingClient as Run")
    stop = component("handlers.signal", "Fault", action="SIGTERM", marker=folder / "stopped", step=5)
    arguments = ["train", "+config=all.yaml", f"run.dir={folder / 'run'}", "launch.device=cpu", "launch.nproc=2", *stop]
    first = module_jobs.start(*arguments, environment=NO_TELEMETRY).wait(143)
    second = module_jobs.start(*arguments, environment=NO_TELEMETRY).wait()
    second.run, second.both = folder / "run", first.output + second.output
    second.step_of_signal = int(re.search(r"Resuming from step (\d+)", second.output)[1])
    second.states = read_checkpoint(sorted(second.run.glob("checkpoints/step-*"))[-1])["handlers"]
    return second


def scalars(folder, tag):
    return {event.step: event.value for event in EventAccumulator(str(folder)).Reload().Scalars(tag)}


def losses(job):
    return {row["step"]: row["loss"] for row in history(job.run)}


def test_schedulers_act_on_both_ranks_as_if_there_had_been_no_stop(job):
    assert job.step_of_signal < 8
    for rank in (0, 1):
        seen = [json.loads(line) for line in (job.run / f"seen-{rank}.jsonl").read_text().splitlines()]
        assert [row["lr"] for row in seen] == [0.008] * 6 + [0.004] * 2
        assert [row["weight_decay"] for row in seen] == pytest.approx([0.01 * step for step in range(8)])
        assert [row["eps"] for row in seen] == pytest.approx([0.001] * 3 + [0.002] * 3 + [0.003] * 2)
        assert [row["dropout"] for row in seen[1:]] == [0.5**step for step in STEPS[:-1]]
        assert [row["gain"] for row in seen[1:]] == [2**step for step in STEPS[:-1]]
    assert "handlers.rate sets the learning rate" in job.output


def test_early_stopping_remembers_its_count(job):
    assert (summary(job.run)["step"], summary(job.run)["stopped_early"]) == (8, True)
    assert [states["ignite_stop"]["counter"] for states in job.states] == [3, 3]


def test_plateau_schedulers_remember_every_validation(job):
    best = max(row["dice/mean"] for row in history(job.run, "validation")[:3])
    for states in job.states:
        assert states["plateau"]["scheduler"]["num_bad_epochs"] == states["plateau"]["scheduler"]["last_epoch"] - 1 >= 2
        assert states["monai_plateau"]["last_epoch"] >= 3 and states["monai_plateau"]["best"] >= best - 1e-3


def test_loggers_write_each_step_once(job):
    assert re.findall(r"idiom: ([\d.]+)", job.both) == [f"{loss:.4f}" for loss in losses(job).values()]
    assert f"mean_dice: {summary(job.run)['dice']['mean']:.4f}" in job.output
    for service in ("neptune", "polyaxon"):
        sent = re.findall(rf"{service} training/loss (\d+) ([\d.]+)", job.both)
        assert [(int(step), float(loss)) for step, loss in sent] == list(losses(job).items())
    assert len(re.findall(r"research INFO: Epoch \[\d/\d\]\s+\[\d/3\]", job.both)) == len(STEPS)
    assert "own bar" in job.output
    assert (job.run / "log.txt").read_text().count("Garbage Count") >= 2
    assert scalars(job.run / "monai", "loss") == pytest.approx(losses(job))
    assert scalars(job.run / "ignite", "training/loss") == pytest.approx(losses(job))
    assert list(scalars(job.run / "ignite", "validation/mean_dice")) == [2, 4, 6, 8]
    assert scalars(job.run / "norms", "lr/group_0") == pytest.approx({4: 0.008, 8: 0.004})
    assert len(EventAccumulator(str(job.run / "pictures")).Reload().Tags()["images"]) == 3
    assert dict(job.states[0]["values"]["LOSS"]) == losses(job)
    assert (job.run / "table" / "metrics.csv").read_text() == f"mean_dice,{summary(job.run)['dice']['mean']}\n"


def test_savers_remember_their_files_and_their_best_score(job):
    def files(folder):
        return sorted(path.name for path in (job.run / folder).iterdir())

    assert files("saver") == ["net_iteration=8.pt"]
    assert files("first_best") == ["net_1_0.0000.pt"]
    assert files("epochs") == ["network_3.pt", "network_6.pt"]


def test_mlflow_has_one_run_with_the_config_and_every_score(job, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    client = pytest.importorskip("mlflow").MlflowClient(f"sqlite:///{job.folder / 'mlflow.db'}")
    for experiment, key in (("stock", "loss"), ("medtrain", "training/loss")):
        (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
        points = client.get_metric_history(run.info.run_id, key)
        assert sorted((point.step, point.value) for point in points) == list(losses(job).items())
        assert run.info.status == "FINISHED"
    assert run.data.params["optimizer.lr"] == "0.008"
    assert run.data.metrics["validation/dice/mean"] == summary(job.run)["dice"]["mean"]


def test_wandb_continues_its_offline_run(jobs):
    pytest.importorskip("wandb")
    home = {name: str(jobs.folder) for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR")}
    for steps in (1, 2):
        settings = ["logging.tracker=wandb", f"trainer.max_steps={steps}"]
        job = jobs.train("run", *settings, ranks=2, environment=NO_TELEMETRY | home).wait()
    first, second = sorted(job.run.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name
    for file, row in zip((first, second), history(job.run), strict=True):
        assert all(text.encode() in file.read_bytes() for text in (repr(row["loss"]), "validation/dice/mean", "seed"))
