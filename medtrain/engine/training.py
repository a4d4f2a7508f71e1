"""A run from start to end: claim the folder, settle the experiment, build the engines, resume, train."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from medtrain import console
from medtrain.config.compose import to_yaml
from medtrain.config.schema import Config
from medtrain.data.dataset import Dataset
from medtrain.data.plan import Plan
from medtrain.data.planner import describe_plan, make_plan
from medtrain.data.splits import write_splits
from medtrain.distributed.launch import existing_ranks, launch
from medtrain.distributed.placement import restartable_job_name
from medtrain.distributed.signals import signal_name
from medtrain.distributed.world import World
from medtrain.engine.agreement import deciding_settings, require_same, shared_settings, versions
from medtrain.engine.conductor import Conductor
from medtrain.engine.experiment import Experiment, hardware_of, open_dataset_together, set_up, settled
from medtrain.engine.factory import Parts, build_parts
from medtrain.engine.network import start_from
from medtrain.engine.numerics import numerics
from medtrain.engine.results import Results
from medtrain.engine.resume import find_resume_point, identity
from medtrain.engine.schedules import Schedule
from medtrain.engine.weights import checksum
from medtrain.engine.workflows import Evaluator, Trainer
from medtrain.errors import Interrupted, UserError
from medtrain.files import write_text
from medtrain.rundir import RunDir, new_run_name, writing


@dataclass(frozen=True)
class Engines:
    """One rank's MONAI engines. Attach handlers to them, then call `run`."""

    trainer: Trainer
    evaluator: Evaluator
    run_dir: Path
    _results: Results

    def run(self) -> dict[str, Any]:
        """Train, and return the summary with `run_dir` added. After a signal, its `status` is `interrupted`."""
        self.trainer.run()
        return self._results.summary | {"run_dir": str(self.run_dir)}


def train(config: Config) -> dict[str, Any]:
    """Start or resume a run, and return its summary with `run_dir` added.

    Under torchrun or srun, or inside a process group of your own, every rank calls this. Otherwise it spawns
    `launch.nproc` ranks itself. It raises `UserError`, `RunFailed` or `Interrupted`.
    """
    return launch_training(config)


def launch_training(config: Config, fresh_process: bool = False) -> dict[str, Any]:
    summary = launch(partial(_train_rank, config), config.launch, fresh_process)
    if summary["status"] == "interrupted":
        raise Interrupted(
            f"Stopped by {signal_name(summary['signal'])} and saved at step {summary['step']}. "
            f"To resume, run the same command with run.dir={summary['run_dir']}",
            summary["signal"],
        )
    return summary


def _train_rank(config: Config, world: World) -> dict[str, Any]:
    with open_run(config, world) as engines:
        return engines.run()


@contextmanager
def build_engines(config: Config) -> Iterator[Engines]:
    """Build this rank's engines, for use inside the `with` block. It joins existing ranks, and spawns none."""
    with existing_ranks(config.launch) as world:
        if world.size == 1 and (config.launch.nproc or 1) > 1:
            raise UserError("build_engines cannot spawn. Start the script with torchrun, or call train(config).")
        with open_run(config, world) as engines:
            yield engines


@contextmanager
def open_run(config: Config, world: World) -> Iterator[Engines]:
    require_same("versions", versions(), world)
    require_same("config", shared_settings(config), world)
    dataset = open_dataset_together(config.data, world)
    run = RunDir(Path(world.on_main(lambda: config.run.dir or _default_folder(config))).absolute())
    config = replace(config, run=replace(config.run, dir=str(run.path)))
    with ExitStack() as stack:
        stack.enter_context(numerics(config.trainer.exact, world.device))
        world.on_main(lambda: stack.enter_context(run.claimed()))
        plan, resumed = world.on_main(lambda: find_resume_point(run, config, dataset)) or (
            _new_plan(config, dataset, world),
            None,
        )
        experiment = set_up(config, dataset, plan, world)
        parts = build_parts(experiment, world)
        parts.state.handler_states()  # A state that cannot be stored should fail now, not at the first checkpoint.
        if resumed:
            _restore(parts, resumed, plan)
        world.on_main(
            lambda: _write_description(run, config, experiment, is_new=not resumed or "extended_from" in resumed)
        )
        stack.enter_context(run.logging_to_file(world.rank))
        _announce(experiment, parts, run, world)
        if resumed:
            console.say(f"Resuming from step {resumed['step']}.")
        elif config.trainer.init_from:
            network = parts.trainer.network
            world.on_main(lambda: start_from(network, Path(str(config.trainer.init_from))))
            world.copy_from_main_([*network.parameters(), *network.buffers()])
        conductor = Conductor(
            experiment, parts.trainer, parts.validation, parts.state, run, identity(config, dataset, plan), resumed
        )
        parts.trainer.conduct = conductor.conduct
        with world.watchdog.reporting():
            yield Engines(parts.trainer, parts.validation.evaluator, run.path, conductor.results)


def _default_folder(config: Config) -> str:
    job = restartable_job_name()
    # One job may train several configs, and each needs a folder of its own.
    key = [deciding_settings(config), config.data.root, config.data.split]
    return f"runs/{job}-{checksum(key)[:6]}" if job else f"runs/{new_run_name()}"


def _new_plan(config: Config, dataset: Dataset, world: World) -> Plan:
    return world.on_main(
        lambda: make_plan(dataset, dataset.splits[config.data.fold], config, hardware_of(world.device))
    )


def _restore(parts: Parts, resumed: dict[str, Any], plan: Plan) -> None:
    state = parts.state
    state.restore(resumed)
    state.restore_handlers(resumed["handlers"])
    state.warn_of_lost_handlers(resumed["handlers"])
    parts.trainer.state.iteration, parts.trainer.state.epoch = resumed["step"], resumed["step"] // plan.steps_per_epoch
    if "extended_from" not in resumed:
        return
    scheduler = state.step.scheduler
    if getattr(scheduler, "total_steps", plan.max_steps) < plan.max_steps:
        raise UserError(
            f"{type(scheduler).__name__} ends at step {scheduler.total_steps}, so this run cannot be extended. "
            "Start a new run with trainer.init_from."
        )
    fate = "is laid out anew over all of them" if isinstance(scheduler, Schedule) else "goes on from its stored state"
    console.say(
        f"Extending the run from {resumed['extended_from']} to {plan.max_steps} steps. The schedule {fate}, so the "
        f"next learning rate is {state.step.optimizer.param_groups[0]['lr']:.3g}; the steps so far stay as they were."
    )


def _write_description(run: RunDir, config: Config, experiment: Experiment, is_new: bool) -> None:
    with writing(run.path):
        if is_new or not (run.plan.exists() and run.config.exists()):
            experiment.plan.save(run.plan)
            # With no folder and no budget, so that the file repeats the run and does not resume or replan it.
            repeat = settled(replace(config, run=replace(config.run, dir=None)), experiment.plan)
            repeat.trainer.budget = None
            write_text(run.config, to_yaml(repeat))
            write_splits(run.split, experiment.dataset.splits)
        run.checkpoints.mkdir(exist_ok=True)
        run.logs.mkdir(exist_ok=True)


def _announce(experiment: Experiment, parts: Parts, run: RunDir, world: World) -> None:
    config, split, learner = experiment.config, experiment.split, parts.state.step.gradients.learner
    device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "CPU"
    ranks = f"{world.size} ranks by {world.launcher} ({world.backend})" if world.size > 1 else "1 process"
    precision = str(learner.autocast_dtype or torch.float32).removeprefix("torch.")
    describe_plan(experiment.plan)
    console.say("Run", style="bold")
    for topic, text in {
        "data": f"{len(split.train)} training and {len(split.val)} validation cases in {experiment.dataset.root}",
        "model": f"{config.model['_target_']}, {sum(weight.numel() for weight in learner.trainable()):,} parameters",
        "compute": f"{ranks} on {device}, {torch.get_num_threads()} thread(s) each, {precision}"
        + (", exact" if config.trainer.exact else ""),
        "folder": run.path,
    }.items():
        console.say(f"  {topic:<13} {text}")
