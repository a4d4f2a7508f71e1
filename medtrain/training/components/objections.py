"""What happens when a component would run, and give a bad model."""

from medtrain import console
from medtrain.errors import UserError
from medtrain.planning.plan import Plan


def refuse(plan: Plan, message: str) -> None:
    """A run from before these checks must still resume, so it gets a warning."""
    if plan.strict_components:
        raise UserError(message)
    console.warn(message)
