"""How a run ended: `model.pt`, `cases.csv`, `summary.json`, and the same on the console."""

from typing import Any

from medtrain import console
from medtrain.distributed.board import Verdict
from medtrain.handlers.checkpoints import require_finite
from medtrain.runs.folder import RunDir, writing
from medtrain.runs.weights import checksum, snapshot, write_tensors
from medtrain.scoring.summary import print_summary, summarize
from medtrain.scoring.table import write_cases
from medtrain.training.experiment import Experiment
from medtrain.training.state import RunState
from medtrain.training.validation import Report


class Results:
    def __init__(self, experiment: Experiment, state: RunState, run: RunDir, identity: dict[str, Any]) -> None:
        self._experiment, self._state, self._run, self._identity = experiment, state, run, identity
        self._world, self._stopwatch = state.step.gradients.world, state.step.gradients.stopwatch
        self.summary: dict[str, Any] = {}

    def are_written(self) -> bool:
        return self._run.is_completed_at(self._state.progress.step)

    def recall(self) -> None:
        self.summary = self._world.on_main(lambda: self._run.read_summary() or {})
        console.say(
            f"This run is already finished, at step {self.summary['step']}. Raise trainer.max_steps to extend it."
        )
        self._show()

    def withdraw(self, is_extended: bool) -> None:
        """A run that is going has no summary or final weights, so one that is killed is never taken for finished."""
        run = self._run
        with writing(run.summary):
            run.summary.unlink(missing_ok=True)
            if is_extended and run.model.exists():
                run.model.replace(run.path / f"model-step-{self._state.progress.step}.pt")

    def record(self, report: Report | None, signal: int) -> None:
        """Write the results of a run that was completed or, with no final `report`, stopped by `signal`."""
        self.summary = self._world.on_main(lambda: self._write(report, signal))
        self._world.watchdog.on_failure.remove(self.record_failure)
        if report:
            self._show()

    def _write(self, report: Report | None, signal: int) -> dict[str, Any]:
        step = self._state.progress.step
        if report:
            weights = snapshot(self._state.step.gradients.learner.network.state_dict())
            require_finite(weights, step)
            write_tensors(self._run.model, weights)
            with writing(self._run.cases):
                write_cases(self._run.cases, report.scores)
            summary = self._describe("completed") | summarize(report.scores)
            tolerance = self._experiment.config.validation.surface_tolerance
            summary |= {"surface_tolerance_mm": tolerance, "metrics": report.metrics}
        else:
            summary = self._describe("interrupted") | {"signal": signal}
        with writing(self._run.summary):
            self._run.write_summary(summary)
        return self._run.read_summary() or {}

    def record_failure(self, verdict: Verdict) -> None:
        """Called on every rank that still can, since rank 0 may be the one that is gone."""
        status = "interrupted" if verdict.exit_code > 128 else "failed"
        self._run.write_summary(self._describe(status) | {"error": verdict.message})

    def _describe(self, status: str) -> dict[str, Any]:
        progress, plan, elapsed = self._state.progress, self._experiment.plan, self._stopwatch.training_seconds()
        return {
            "status": status,
            "step": progress.step,
            "stopped_early": progress.stopped_early,
            "world_size": self._world.size,
            "device": self._world.device.type,
            "train_seconds": round(elapsed, 3),
            "patches_per_second": round(progress.step * plan.batch_size / elapsed, 3) if elapsed else 0.0,
            "seconds": {activity: round(spent, 3) for activity, spent in self._stopwatch.seconds.items()},
            "dice": dict.fromkeys(["mean", *plan.labels.structures]),
            "best": {"step": progress.best_step, "dice": progress.best_dice},
            "data_fingerprint": checksum(self._identity["data"]),
            "versions": self._identity["versions"],
        }

    def _show(self) -> None:
        summary, run = self.summary, self._run
        console.say(f"\nScores of the final weights (validation cases: {summary['cases']})", style="bold")
        print_summary(summary)
        for name, value in summary["metrics"].items():
            console.say(f"{name}: {'undefined' if value is None else f'{value:.4f}'}")
        total = sum(summary["seconds"].values()) or 1
        shares = ", ".join(f"{activity} {spent / total:.0%}" for activity, spent in summary["seconds"].items())
        console.say(
            f"\n{summary['step']} steps in {console.clock(summary['train_seconds'])}, "
            f"{summary['patches_per_second']:.1f} patches/s. Time: {shares}."
        )
        for title, path in {
            "Weights": run.model,
            "Scores": run.cases,
            "Summary": run.summary,
            "Curves": run.tensorboard,
        }.items():
            if path.exists():
                console.say(f"  {title:<8} {path}")
