"""The engine factory: from a settled experiment to MONAI's trainer and evaluator, on one rank of a job."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from medtrain import console
from medtrain.config.components import instantiate
from medtrain.config.schema import Component
from medtrain.distributed.whole_batch import synchronise_batch_norms
from medtrain.distributed.world import World
from medtrain.errors import UserError
from medtrain.handlers.metrics import build_metrics, split_stage
from medtrain.nn.layout import is_channels_last
from medtrain.nn.losses import Criterion, needs_whole_batch
from medtrain.nn.network import build_network, check_fit
from medtrain.nn.precision import autocast_dtype
from medtrain.nn.targets import Targets
from medtrain.patches.sampling import PatchSampler
from medtrain.patches.seeds import Purpose, generator, seed_globals
from medtrain.training.experiment import Experiment
from medtrain.training.gradients import (
    AveragedGradients,
    ExactGradients,
    Learner,
    MicroBatch,
    refuse_inexact,
    split_batch,
)
from medtrain.training.loader import Feed, loader_workers
from medtrain.training.state import RunState
from medtrain.training.step import TrainingStep
from medtrain.training.stopwatch import Stopwatch
from medtrain.training.validation import Validation
from medtrain.training.workflows import Trainer


@dataclass(frozen=True)
class Parts:
    trainer: Trainer
    validation: Validation
    state: RunState


def build_parts(experiment: Experiment, world: World) -> Parts:
    config, plan = experiment.config, experiment.plan
    step = build_step(experiment, world)
    learner = step.gradients.learner
    validation = Validation(experiment, learner.network, build_metrics(config.metrics, "validation"), world)
    feed = Feed(
        build_batches(experiment, step.gradients.micro_batches),
        plan.max_steps,
        loader_workers(config, world),
        step.gradients,
    )
    trainer = Trainer(
        device=world.device,
        max_epochs=math.ceil(plan.max_steps / plan.steps_per_epoch),
        epoch_length=plan.steps_per_epoch,
        train_data_loader=feed,
        network=learner.network,
        optimizer=step.optimizer,
        loss_function=learner.criterion.loss,
        iteration_update=step,
        decollate=False,
    )
    trainer.scheduler, trainer.evaluator, feed.state = step.scheduler, validation.evaluator, trainer.state
    return Parts(trainer, validation, RunState(step, _attach_handlers(config.handlers, trainer, world)))


def build_step(experiment: Experiment, world: World) -> TrainingStep:
    config, plan, settings = experiment.config, experiment.plan, experiment.config.trainer
    seed_globals(generator(config.seed, Purpose.WEIGHTS), world.device)
    learner = _build_learner(experiment, world)
    micro_batches = split_batch(plan.batch_size, settings.accumulation, world.rank, world.size)
    smallest = len(micro_batches[-1].all_slots)
    if smallest < world.size:
        console.warn(
            f"{smallest} patches at a time leave some of the {world.size} ranks idle. The result is the "
            f"same; trainer.batch_size={world.size * settings.accumulation} would use them all."
        )
    scaler = torch.amp.GradScaler(world.device.type, enabled=learner.autocast_dtype == torch.float16)
    kind = ExactGradients if settings.exact else AveragedGradients
    optimizer = _build_optimizer(config.optimizer, learner)
    return TrainingStep(
        kind(learner, micro_batches, config.seed, world, scaler, Stopwatch()),
        optimizer,
        instantiate("scheduler", config.scheduler, optimizer, offered={"total_steps": plan.max_steps}),
        Targets(plan, world.device),
        build_metrics(config.metrics, "training"),
        settings,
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
    may_fuse = component["_target_"] in ("torch.optim.Adam", "torch.optim.AdamW") and not (
        component.get("foreach") or component.get("differentiable")
    )
    offered = {"fused": True} if may_fuse else {}
    return instantiate("optimizer", component, list(learner.parameters()), offered=offered)


def build_batches(experiment: Experiment, micro_batches: list[MicroBatch]) -> PatchSampler:
    config = experiment.config
    slots = [slot for micro_batch in micro_batches for slot in micro_batch.slots_to_run]
    transform = instantiate("transforms", config.transforms)
    return PatchSampler(experiment.cache, experiment.split.train, experiment.plan, transform, config.seed, slots)


def _attach_handlers(components: Mapping[str, Component], trainer: Trainer, world: World) -> dict[str, Any]:
    references = {name: getattr(trainer, name) for name in ("network", "optimizer", "scheduler", "evaluator")}
    handlers = {}
    for name, entry in components.items():
        key = f"handlers.{name}"
        stage, component = split_stage(key, entry, "training")
        rank_zero = component.pop("rank_zero", False)
        if not isinstance(rank_zero, bool):
            raise UserError(f"{key}.rank_zero must be true or false, but is {rank_zero!r}.")
        if rank_zero and not world.is_main:
            continue
        handlers[name] = instantiate(key, component, references=references | {"trainer": trainer})
        if not hasattr(handlers[name], "attach"):
            raise UserError(f"{key} ({component['_target_']}) has no attach(engine) method. Give it one.")
        handlers[name].attach(trainer if stage == "training" else trainer.evaluator)
    return handlers
