"""Deciding whether a command starts a run, resumes it, extends it or must be refused."""

from dataclasses import replace
from typing import Any

from medtrain import console
from medtrain.config.compose import load_config
from medtrain.config.schema import Config
from medtrain.datasets.dataset import Dataset
from medtrain.errors import UserError
from medtrain.handlers.checkpoints import newest_checkpoint
from medtrain.nn.schedules import Schedule
from medtrain.planning.plan import Plan
from medtrain.runs.folder import RunDir
from medtrain.training.agreement import data_fingerprint, deciding_settings, differences, versions
from medtrain.training.experiment import with_plan
from medtrain.training.factory import Parts


def identity(config: Config, dataset: Dataset, plan: Plan) -> dict[str, Any]:
    """What a checkpoint says of the run that it belongs to. `config` is as the user gave it."""
    # The run folder may move, so it is left unresolved.
    portable = with_plan(config.in_folder(None), plan)
    return {
        "settings": deciding_settings(portable),
        "data": data_fingerprint(dataset, dataset.splits[config.data.fold]),
        "plan": plan.to_json(),
        "versions": versions(),
    }


def _plan_of_same_budget(run: RunDir, config: Config, dataset: Dataset) -> Plan | None:
    """A budget is resolved once, even if the run is killed before its first checkpoint."""
    if not (config.trainer.budget and run.plan.exists() and run.config.exists()):
        return None
    plan, before = Plan.load(run.plan), load_config(run.config)
    if (plan.budget, plan.labels, before.data.root) != (config.trainer.budget, dataset.labels, config.data.root):
        return None
    before.trainer.budget = plan.budget
    return plan if deciding_settings(before) == identity(config, dataset, plan)["settings"] else None


def find_resume_point(run: RunDir, config: Config, dataset: Dataset) -> tuple[Plan | None, dict[str, Any] | None]:
    """The plan and checkpoint to go on from, with no checkpoint for a run that starts at step 0."""
    stored = newest_checkpoint(run)
    if stored is None:
        if run.model.exists():
            raise UserError(f"{run.path} holds a trained model but no checkpoint to resume. Choose another run.dir.")
        return _plan_of_same_budget(run, config, dataset), None
    # The stored plan stands, though another machine or release might plan otherwise.
    plan = Plan.from_json(stored["plan"])
    planned_steps = plan.max_steps
    plan = replace(
        plan,
        max_steps=max(planned_steps, config.trainer.max_steps or 0),
        validate_every=plan.validate_every if config.validation.every_steps is None else config.validation.every_steps,
    )
    now = identity(config, dataset, plan)
    before = dict(stored["settings"])
    if plan.max_steps > planned_steps:
        before["trainer.max_steps"] = plan.max_steps
    # These have done their work once a run has begun, so they may be left out, though not changed.
    before |= {key: None for key in ("trainer.budget", "trainer.init_from") if now["settings"][key] is None}
    changes = differences(before, _comparable(now["settings"], before), "in the run", "now")
    changes += differences(stored["data"], now["data"], "in the run", "now")
    if changes:
        raise UserError(
            "\n".join(
                [
                    f"{run.path} holds a run at step {stored['step']}, and these changes would alter its result:",
                    *changes,
                    "Undo them to resume. To train anew, choose another run.dir; trainer.init_from keeps the weights.",
                ]
            )
        )
    if lines := differences(stored["versions"], now["versions"], "in the run", "now"):
        console.warn("\n".join(["Library versions have changed, so the last bits of the result may differ:", *lines]))
    if plan.max_steps > planned_steps:
        stored["extended_from"] = planned_steps
        stored["progress"] |= {"stopped_early": False, "stale_validations": 0}
    return plan, stored


def _comparable(settings: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Without the settings that were added after the run was stored, as long as they are at their defaults."""
    defaults = deciding_settings(Config(scheduler={"_target_": ""}))
    return {
        key: value for key, value in settings.items() if key in stored or key not in defaults or value != defaults[key]
    }


def restore(parts: Parts, stored: dict[str, Any], plan: Plan) -> None:
    state = parts.state
    state.restore(stored)
    parts.trainer.state.iteration, parts.trainer.state.epoch = stored["step"], stored["step"] // plan.steps_per_epoch
    if "extended_from" not in stored:
        return
    scheduler = state.step.scheduler
    if getattr(scheduler, "total_steps", plan.max_steps) < plan.max_steps:
        raise UserError(
            f"{type(scheduler).__name__} ends at step {scheduler.total_steps}, so this run cannot be extended. "
            "Start a new run with trainer.init_from."
        )
    fate = "is laid out anew over all of them" if isinstance(scheduler, Schedule) else "goes on from its stored state"
    console.say(
        f"Extending the run from {stored['extended_from']} to {plan.max_steps} steps. The schedule {fate}, so the "
        f"next learning rate is {state.step.optimizer.param_groups[0]['lr']:.3g}; the steps so far stay as they were."
    )
