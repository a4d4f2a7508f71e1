"""Reading the steps' numbers, many steps at once and late if the host runs ahead, and judging a step that was bad."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from medtrain.errors import RunFailed
from medtrain.findings import Code, warn
from medtrain.handlers.events import RunEvents
from medtrain.handlers.progress import Progress
from medtrain.training.step.gradients import Gradients
from medtrain.training.step.tensors import Numbers


class HostCopy:
    """A step's numbers on their way to the host. Reading them waits for that step, and for none queued since."""

    def __init__(self, numbers: Numbers) -> None:
        def sent(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to("cpu", non_blocking=True, copy=True)

        terms = [{name: sent(term) for name, term in each.items()} for each in numbers.terms]
        self._numbers = Numbers(list(map(sent, numbers.losses)), terms, sent(numbers.flags))
        self._arrival = torch.cuda.current_stream().record_event() if numbers.flags.is_cuda else None

    def read(self) -> Numbers:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._numbers


class Unread(NamedTuple):
    step: int
    cases: Sequence[str]
    rates: dict[str, float]
    measured: list[list[float]]
    """For each sample, the value of each training metric."""
    copy: HostCopy


class _Shard(NamedTuple):
    """One rank's part of a step, in plain numbers."""

    passes: list[tuple[int, int, dict[str, float]]]
    """For each, its first slot, its number of slots, and its loss with any named terms."""
    measured: list[list[float]]
    suspects: list[tuple[int, str]]
    """After a bad step: each case, with the strength of the evidence against it."""


@dataclass(eq=False)
class Readout:
    """It leaves each step's loss, metrics and learning rate, over all ranks, in `engine.state.steps_read`."""

    gradients: Gradients
    metric_names: Sequence[str]
    max_skipped_steps: int
    progress: Progress
    unread: deque[Unread] = field(default_factory=deque)

    def __post_init__(self) -> None:
        self.world, self.stopwatch = self.gradients.world, self.gradients.stopwatch

    def read(self, engine: Any, leaving: int = 0) -> None:
        """Read all steps but the newest `leaving`. All ranks call this together."""
        steps = [self.unread.popleft() for _ in range(len(self.unread) - leaving)]
        if not steps:
            return
        with self.stopwatch.measuring("compute"):
            numbers = [each.copy.read() for each in steps]
        mine = list(map(self._shard, steps, numbers))
        with self.stopwatch.measuring("communication"):
            by_step = zip(*self.world.gather(mine), strict=True)
        engine.state.steps_read = {}
        try:
            for step, its_numbers, shards in zip(steps, numbers, by_step, strict=True):
                values = self._values(shards)
                was_skipped, scale = its_numbers.flags.tolist()[:2]
                if was_skipped:
                    self._skip_or_fail(step.step, values["loss"], scale, shards)
                else:
                    self.progress.skipped_in_a_row = 0
                engine.state.step_values = engine.state.steps_read[step.step] = values | step.rates
        finally:
            # Also those before a step that fails the run. No handler of this event runs a collective.
            if engine.state.steps_read:
                with self.stopwatch.measuring("handlers"):
                    engine.fire_event(RunEvents.STEPS_READ)
        engine.state.metrics.update({name: values[name] for name in self.metric_names})
        if not leaving:
            engine.state.output["loss"] = values["loss"]

    def loss_now(self, losses: Sequence[torch.Tensor]) -> float:
        """For a handler that looks between the backward pass and the update."""
        shards = self.world.gather(_Shard(self._passes(losses, [{}] * len(losses)), [], []))
        return self._values(shards)["loss"]

    def _passes(
        self, losses: Sequence[torch.Tensor], terms: Sequence[dict[str, torch.Tensor]]
    ) -> list[tuple[int, int, dict[str, float]]]:
        passes = []
        for rows, loss, its_terms in zip(self.gradients.rows, losses, terms, strict=True):
            values = {"loss": loss.item()} | {f"loss/{name}": term.item() for name, term in its_terms.items()}
            passes.append((self.gradients.slots[rows.start], rows.stop - rows.start, values))
        return passes

    def _shard(self, step: Unread, numbers: Numbers) -> _Shard:
        passes, suspects = self._passes(numbers.losses, numbers.terms), []
        was_skipped, _, *is_finite = numbers.flags.tolist()
        for rows, (_, _, values) in zip(self.gradients.rows, passes, strict=True) if was_skipped else ():
            for name, has_finite_image in zip(step.cases[rows], is_finite[rows], strict=True):
                # A case's own input is the most direct evidence, and then its pass's loss.
                evidence = int(not math.isfinite(values["loss"])) if has_finite_image else 2
                suspects.append((evidence, f"{name} (rank {self.world.rank})"))
        return _Shard(passes, step.measured, suspects)

    def _values(self, shards: Sequence[_Shard]) -> dict[str, float]:
        sums: dict[str, float] = {}
        # In the order of the slots, so that exact mode adds the same way on any number of ranks.
        for _, count, values in sorted(each for shard in shards for each in shard.passes):
            for name, value in values.items():
                sums[name] = sums.get(name, 0.0) + value * count
        means = {name: total / self.gradients.batch_size for name, total in sums.items()}
        for index, name in enumerate(self.metric_names):
            defined = [row[index] for shard in shards for row in shard.measured if math.isfinite(row[index])]
            means[name] = math.fsum(defined) / len(defined) if defined else math.nan
        return means

    def _skip_or_fail(self, step: int, loss: float, scale: float, shards: Sequence[_Shard]) -> None:
        if math.isfinite(loss) and scale > 1:
            return  # fp16 overflowed; the scaler now tries a smaller scale.
        suspects = [suspect for shard in shards for suspect in shard.suspects]
        strongest = max(evidence for evidence, _ in suspects)
        cases = ", ".join(dict.fromkeys(case for evidence, case in suspects if evidence == strongest))
        what = "gradient" if math.isfinite(loss) else "loss"
        finding = f"The {what} is not finite (NaN or infinite) at step {step}, on {cases}."
        self.progress.skipped_in_a_row += 1
        if self.progress.skipped_in_a_row > self.max_skipped_steps:
            self.progress.step = step - 1  # A host that runs ahead has counted it as done.
            raise RunFailed(
                f"{finding} The step was not applied. Look at those cases, lower optimizer.lr, "
                "or set trainer.max_skipped_steps to pass over such steps."
            )
        warn(Code.STEP_SKIPPED, f"{finding} The step is skipped.")
