"""The plan on the console: each choice, with its reason."""

from collections.abc import Sequence

from medtrain import console
from medtrain.planning.mirroring import mirror_chances
from medtrain.planning.plan import Plan
from medtrain.text import by, counted


def describe_plan(plan: Plan, overruled: Sequence[str] = ()) -> None:
    """Print the plan, without the topics that the config decides by itself."""
    scalings = zip(plan.channel_names, plan.normalization, strict=True)
    channels = ", ".join(f"{name} ({each.scheme})" for name, each in scalings)
    validation = f"every {plan.validate_every} steps" if 0 < plan.validate_every < plan.max_steps else "at the end"
    steps = f"about {plan.max_steps} steps in {plan.budget}" if plan.budget else f"{plan.max_steps} steps"
    mirrored = ", ".join(mirror_chances(plan.augmentation, plan.mirror_axes))
    choices = {
        "input": channels + (", without a blank border" if plan.crop else ""),
        "spacing": f"{by(plan.spacing)} mm",
        "dimension": "3D" if plan.slice_axis is None else "2D",
        "patches": f"{plan.batch_size} of {by(plan.patch_size)} a step, {plan.foreground_share:.0%} on a label",
        "batch": f"trainer.batch_size={plan.batch_size}" if "batch" in plan.reasons else "",
        "memory": "for one step" if "memory" in plan.reasons else "",
        "position": _position(plan),
        "network": f"features {'-'.join(map(str, plan.features))}, {plan.out_channels} {plan.activation} outputs",
        "augmentation": f"strength {plan.augmentation:g}, mirroring {mirrored or 'no axis'}",
        "schedule": f"{steps}, validation {validation}",
        "stray parts": _postprocessing(plan),
    }
    console.say("Plan", style="bold")
    for topic, choice in choices.items():
        if choice and topic not in overruled:
            reason = plan.reasons.get(topic)
            console.say(f"  {topic:<13} {choice}" + (f": {reason}" if reason else ""))


def _position(plan: Plan) -> str:
    if not plan.position_axes:
        return ""
    return f"an input along {', '.join(plan.position_axes)}: labels keep their places, and a patch shows only a part"


def _postprocessing(plan: Plan) -> str:
    if not plan.postprocessing:
        return "kept"
    own = [rule for rule in plan.postprocessing if rule.value is not None]
    removed = [f"extra and tiny ones of {counted(len(own), 'organ')}"] if own else []
    if len(own) < len(plan.postprocessing):
        removed.append("those away from the one body that the labels form")
    return f"removed: {'; '.join(removed)}"
