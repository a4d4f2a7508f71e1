"""Command-line `key=value` arguments, in Hydra's grammar but safe for real paths."""

from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from medtrain.config.catalog import PRESETS, options
from medtrain.config.schema import COMPONENT_GROUPS, NAMED_COMPONENTS
from medtrain.config.settings import SETTINGS
from medtrain.errors import UserError


@dataclass(frozen=True)
class Override:
    key: str
    value: Any
    removes: bool = False


def key_of(argument: str) -> str:
    return argument.partition("=")[0].strip().lstrip("+~")


def is_for_hydra(key: str) -> bool:
    return key == "hydra" or key.startswith(("hydra.", "hydra/"))


def parse_override(argument: str) -> Override:
    prefixed, has_value, text = argument.partition("=")
    key = key_of(argument)
    if is_for_hydra(key):
        raise UserError(
            f"{key} is one of Hydra's settings for a sweep, so it needs `medtrain train --multirun`. "
            "A single run's folder is run.dir."
        )
    if prefixed.startswith("~"):
        return Override(key, None, removes=True)
    if not has_value and key != PRESETS:
        is_config = argument in options(PRESETS) or argument.endswith((".yaml", ".yml"))
        example = f"+config={argument}" if is_config else f"data.root={argument}"
        raise UserError(f"'{argument}' is not a setting. Write key=value, as in {example}, and quote any spaces.")
    if key == PRESETS and has_value and not unquoted(text):
        raise UserError(f"{argument} names no preset or file. Is a shell variable unset?")
    names_a_file = key in (PRESETS, *COMPONENT_GROUPS) and not text.startswith("{")
    # The braces of a pattern are not Hydra's.
    is_pattern = key.startswith(("data.masks", "data.images.", "data.series."))
    is_pattern |= key == "data.images" and ":" not in text
    if names_a_file or is_pattern or (key in SETTINGS and SETTINGS[key].metadata["kind"] == "path"):
        return Override(key, None if text == "null" else unquoted(text))
    return Override(key, _parse_value(key, text))


def unquoted(text: str) -> str:
    """Hydra's users quote awkward paths; that is not needed here, but it must still work."""
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _parse_value(key: str, text: str) -> Any:
    takes_any_text = key.split(".")[0] in COMPONENT_GROUPS + NAMED_COMPONENTS and not text.startswith(("[", "{"))
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
    except (RecursionError, ValueError):
        raise UserError(f"The value of {key} is nested too deeply, or has thousands of digits. Check it.") from None
    except HydraException:
        if takes_any_text:
            return text
        raise UserError(f"Cannot read the value in {key}={text}. Write lists as [1,2,3] and quote text.") from None
    if not parsed.is_sweep_override():
        return parsed.value()
    if takes_any_text and "/" in text:
        return text
    raise UserError(f"{key}={text} gives several values. Write a list as {key}=[{text}], or sweep with --multirun.")
