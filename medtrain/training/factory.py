"""The whole run on one rank. Start reading here.

`build_trainer` makes MONAI's trainer and evaluator, and `attach_handlers` adds all that happens between the steps.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from medtrain import console
from medtrain.config.components import instantiate
from medtrain.config.schema import Component
from medtrain.config.settings import seconds
from medtrain.distributed.whole_batch import synchronise_batch_norms
from medtrain.distributed.world import World
from medtrain.errors import UserError
from medtrain.handlers.best import KeepBest
from medtrain.handlers.checkpoint import Checkpoint, CheckpointWriter
from medtrain.handlers.clock import FollowClock
from medtrain.handlers.early_stop import EarlyStop
from medtrain.handlers.log import Log
from medtrain.handlers.metrics import build_metrics, split_stage
from medtrain.handlers.plateau import ReduceOnPlateau
from medtrain.handlers.progress import Progress, Stopwatch
from medtrain.handlers.results import Results
from medtrain.handlers.validate import Validate
from medtrain.handlers.vote import Vote
from medtrain.nn.layout import is_channels_last
from medtrain.nn.losses import Criterion, needs_whole_batch
from medtrain.nn.network import build_network, check_fit
from medtrain.nn.precision import autocast_dtype
from medtrain.nn.targets import Targets
from medtrain.patches.sampling import PatchSampler
from medtrain.patches.seeds import Purpose, generator, seed_globals
from medtrain.runs.folder import RunDir
from medtrain.training.experiment import Experiment
from medtrain.training.gradients import (
    AveragedGradients,
    ExactGradients,
    Learner,
    MicroBatch,
    Seeder,
    refuse_inexact,
    split_batch,
)
from medtrain.training.resume import Resume
from medtrain.training.state import TrainState
from medtrain.training.step import TrainingStep
from medtrain.training.trainer import StepLoader, Trainer, loader_workers
from medtrain.training.validation import Evaluator


def build_trainer(experiment: Experiment, world: World, stopwatch: Stopwatch) -> Trainer:
    """The trainer with its state, loader, step and evaluator. It has no handlers yet, so it writes nothing."""
    config, plan = experiment.config, experiment.plan
    state = build_state(experiment, world)
    micro_batches = _micro_batches(plan.batch_size, config.trainer.accumulation, world)
    seeder = Seeder(config.seed, plan.batch_size, world.device)

    kind = ExactGradients if config.trainer.exact else AveragedGradients
    gradients = kind(state.learner, micro_batches, seeder, world, state.scaler, stopwatch)
    targets = Targets(plan, world.device)
    metrics = build_metrics(config.metrics, "training")
    step = TrainingStep(
        state, gradients, targets, experiment.unknown_outputs, metrics, config.trainer, seeder, world, stopwatch
    )

    evaluator = Evaluator(experiment, state.network, build_metrics(config.metrics, "validation"), world)
    sampler = build_sampler(experiment, micro_batches)
    loader = StepLoader(sampler, loader_workers(config, world), state.progress, seeder, world, stopwatch)
    return Trainer(state, loader, step, evaluator, plan.steps_per_epoch, seeder, world, stopwatch)


def attach_handlers(
    trainer: Trainer,
    experiment: Experiment,
    run: RunDir,
    identity: dict[str, Any],
    resumed: dict[str, Any] | None,
    world: World,
    stopwatch: Stopwatch,
) -> Results:
    """Attach the user's handlers and then medtrain's. `resumed` is the checkpoint to go on from, if there is one."""
    config, plan = experiment.config, experiment.plan
    state, evaluator = trainer.train_state, trainer.evaluator
    progress = state.progress
    state.handlers |= _attach_user_handlers(config.handlers, trainer, world)

    vote = Vote([trainer, evaluator], seconds(config.checkpoint.every), progress, world, stopwatch)
    log = Log(run, config.logging, plan.batch_size, progress, trainer.resources, world, stopwatch)
    writer = CheckpointWriter(run, config.checkpoint.keep, before_write=log.sync)
    checkpoint = Checkpoint(
        run=run,
        every_steps=config.checkpoint.every_steps,
        identity=identity,
        state=state,
        progress=progress,
        vote=vote,
        log=log,
        writer=writer,
        resources=trainer.resources,
        world=world,
        stopwatch=stopwatch,
    )
    validate = Validate(evaluator.score, plan.validate_every, progress, stopwatch)
    best = KeepBest(state.network, run.best, writer, world)
    plateau = ReduceOnPlateau(state.scheduler)
    early_stop = EarlyStop(config.validation.patience, config.validation.min_delta, progress)
    results = Results(
        run=run,
        plan=plan,
        identity=identity,
        surface_tolerance=config.validation.surface_tolerance,
        is_extension=resumed is not None and "extended_from" in resumed,
        network=state.network,
        progress=progress,
        validate=validate,
        best=best,
        world=world,
        stopwatch=stopwatch,
    )
    state.builtin_handlers += [validate, best, early_stop]
    # A state that cannot be stored should fail now, not at the first checkpoint.
    state.handler_states()
    state.shared_state()

    if resumed:
        Resume(resumed, state, log, world, stopwatch).attach(trainer)
    # Handlers of the same event run in this order.
    if plan.budget and plan.pace:
        clock = FollowClock(
            seconds(plan.budget), lambda: experiment.save(run, progress.pace), progress, world, stopwatch
        )
        clock.attach(trainer)
    for handler in (vote, log, checkpoint, validate, best, plateau, early_stop, results):
        handler.attach(trainer)
    return results


def build_state(experiment: Experiment, world: World) -> TrainState:
    config, plan = experiment.config, experiment.plan
    seed_globals(generator(config.seed, Purpose.WEIGHTS), world.device)
    learner = _build_learner(experiment, world)
    optimizer = _build_optimizer(config.optimizer, learner)
    return TrainState(
        network=learner.network,
        learner=learner,
        optimizer=optimizer,
        scheduler=instantiate("scheduler", config.scheduler, optimizer, offered={"total_steps": plan.schedule_steps}),
        scaler=torch.amp.GradScaler(world.device.type, enabled=learner.autocast_dtype == torch.float16),
        progress=Progress(last_step=plan.max_steps, pace=plan.pace),
    )


def _build_learner(experiment: Experiment, world: World) -> Learner:
    config, plan, settings = experiment.config, experiment.plan, experiment.config.trainer
    network = build_network(config.model, plan, world.device, settings.channels_last)
    check_fit(network, config.model, plan, world.device)
    loss = instantiate("loss", config.loss)
    whole_batch = needs_whole_batch(loss) if settings.whole_batch_loss is None else settings.whole_batch_loss
    learner = Learner(
        network,
        Criterion(loss, plan.activation, plan.labels.ignore is not None, whole_batch),
        instantiate("objective", config.objective),
        autocast_dtype(settings.precision, world.device),
        is_channels_last(network),
    ).to(world.device)
    if not learner.trainable():
        raise UserError("The network has no parameter to train. Check model._target_ and its requires_grad.")
    if settings.exact:
        refuse_inexact(learner, settings.compile)
    if world.size > 1:
        synchronise_batch_norms(learner)
    world.copy_from_main_([*learner.parameters(), *learner.buffers()])
    if settings.compile:
        # In place, so that the state dict keeps its names.
        learner.compile()
    return learner


def _build_optimizer(component: Component, learner: nn.Module) -> Optimizer:
    # torch's own optimisers have a one-kernel form, which is much faster for a network of many small tensors.
    is_adam = component["_target_"] in ("torch.optim.Adam", "torch.optim.AdamW")
    rules_out_fusing = component.get("foreach") or component.get("differentiable")
    offered = {"fused": True} if is_adam and not rules_out_fusing else {}
    return instantiate("optimizer", component, list(learner.parameters()), offered=offered)


def _micro_batches(batch_size: int, accumulation: int, world: World) -> list[MicroBatch]:
    micro_batches = split_batch(batch_size, accumulation, world.rank, world.size)
    smallest = len(micro_batches[-1].all_slots)
    if smallest < world.size:
        console.warn(
            f"{smallest} patches at a time leave some of the {world.size} ranks idle. The result is the "
            f"same; trainer.batch_size={world.size * accumulation} would use them all."
        )
    return micro_batches


def build_sampler(experiment: Experiment, micro_batches: list[MicroBatch]) -> PatchSampler:
    config = experiment.config
    slots = [slot for micro_batch in micro_batches for slot in micro_batch.slots_to_run]
    transform = instantiate("transforms", config.transforms)
    return PatchSampler(experiment.cache, experiment.split.train, experiment.plan, transform, config.seed, slots)


def _attach_user_handlers(components: Mapping[str, Component], trainer: Trainer, world: World) -> dict[str, Any]:
    references = {
        "trainer": trainer,
        "evaluator": trainer.evaluator,
        "network": trainer.network,
        "optimizer": trainer.optimizer,
        "scheduler": trainer.scheduler,
    }
    handlers = {}
    for name, entry in components.items():
        key = f"handlers.{name}"
        stage, component = split_stage(key, entry, "training")
        rank_zero = component.pop("rank_zero", False)
        if not isinstance(rank_zero, bool):
            raise UserError(f"{key}.rank_zero must be true or false, but is {rank_zero!r}.")
        if rank_zero and not world.is_main:
            continue
        handlers[name] = instantiate(key, component, references=references)
        if not hasattr(handlers[name], "attach"):
            raise UserError(f"{key} ({component['_target_']}) has no attach(engine) method. Give it one.")
        handlers[name].attach(trainer if stage == "training" else trainer.evaluator)
    return handlers
