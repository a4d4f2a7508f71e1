"""What happens when a component would run, and give a bad model."""

from medtrain.findings import Code, stop, warn
from medtrain.findings.record import is_resuming
from medtrain.planning.plan import Plan


def refuse(plan: Plan, message: str) -> None:
    """A run that has begun has passed the checks of its day, and must still resume, so it gets a warning."""
    if plan.strict_components and not is_resuming():
        stop(Code.BAD_COMPONENT, message)
    else:
        doubt(message)


def doubt(message: str) -> None:
    warn(Code.COMPONENT_DOUBT, message)
