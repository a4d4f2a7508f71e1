"""MONAI's trainer and evaluator, changed so that no rank can leave a loop by itself."""

import logging
from collections.abc import Callable
from typing import Any

from ignite.engine import Engine
from monai.engines import SupervisedEvaluator, SupervisedTrainer

from medtrain.errors import UserError

# The watchdog reports a job's first error; ignite would have every rank report its own.
for _name in ("Trainer", "Evaluator"):
    logging.getLogger(f"{Engine.__module__}.{_name}").addFilter(
        lambda record: "is terminating due to exception" not in record.getMessage()
    )


class _StopsByVote:
    """Turns `terminate()` into a request, which all ranks honour together after the step."""

    stop_requested = False
    _ending = False

    @property
    def should_terminate(self) -> bool:
        return self._ending

    @should_terminate.setter
    def should_terminate(self, wanted: bool | str) -> None:
        # ignite clears this flag as each run starts.
        self.stop_requested |= bool(wanted)
        self._ending &= bool(wanted)

    def end(self) -> None:
        """Leave the loop now. Only for a decision that all ranks share."""
        self._ending = True

    def terminate_epoch(self, *_: Any, **__: Any) -> None:
        raise UserError("terminate_epoch() would put this rank out of step with the data. Call terminate().")

    def interrupt(self) -> None:
        raise UserError("interrupt() would pause this rank alone. Call terminate(), or send a signal.")


class Trainer(_StopsByVote, SupervisedTrainer):  # type: ignore[misc]
    """`network` is the bare network. `state.iteration` is the optimiser step."""

    conduct: Callable[[Callable[[], None]], None]
    scheduler: Any
    evaluator: "Evaluator"

    def run(self) -> None:  # type: ignore[override]
        """Train to the end, and write the results."""
        self.conduct(super().run)


class Evaluator(_StopsByVote, SupervisedEvaluator):  # type: ignore[misc]
    """One iteration is one case. At `EPOCH_COMPLETED`, `state.metrics` holds the scores of all ranks' cases."""
