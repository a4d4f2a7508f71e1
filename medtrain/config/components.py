"""Building an object from a `_target_` and its arguments, with a plain message for each mistake."""

import inspect
import sys
from collections.abc import Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any

from medtrain.config.schema import Component
from medtrain.errors import UserError, suggest

_HYDRA_KEYS = {"_target_", "_args_", "_partial_", "_recursive_", "_convert_"}
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def instantiate(
    key: str,
    component: Component,
    *first: Any,
    offered: Mapping[str, Any] | None = None,
    references: Mapping[str, Any] | None = None,
) -> Any:
    """Call the component's `_target_`, with Hydra's meaning of `_args_`, `_partial_` and `_recursive_`.

    `first` are leading positional arguments. Each of `offered` is passed if the target names it and the config does
    not. A value such as `@network` stands for that entry of `references`.

    `hydra.utils.instantiate` is not used, because it would change what these configs do:

    - It drops `_args_` when the caller passes leading arguments, as medtrain does for optimisers and schedulers.
    - With `_partial_: true` on one of those, it returns a partial in place of the optimiser or scheduler.
    - It resolves interpolations again, so a resolved value that holds a literal `${` fails.
    - It wraps every error of a constructor in `InstantiationException`, so a `UserError` loses its exit code.
    - It builds nested components by itself, which leaves no place to check their arguments. `bias: flase` would be
      taken as true.
    """
    target = locate(key, component["_target_"])

    def built(name: str, value: Any) -> Any:
        if isinstance(value, dict) and "_target_" in value and component.get("_recursive_", True):
            return instantiate(name, value, references=references)
        if isinstance(value, dict):
            return {inner: built(f"{name}.{inner}", item) for inner, item in value.items()}
        if isinstance(value, list):
            return [built(f"{name}.{index}", item) for index, item in enumerate(value)]
        if references and isinstance(value, str) and value.startswith("@"):
            return references.get(value[1:], value)
        return value

    positional = [*first, *built(f"{key}._args_", component.get("_args_", []))]
    keywords = {name: built(f"{key}.{name}", value) for name, value in component.items() if name not in _HYDRA_KEYS}
    parameters = _parameters(target)
    _check_keywords(key, component["_target_"], keywords, parameters)
    unfilled = list(parameters.values())[len(positional) :]
    open_names = [parameter.name for parameter in unfilled if parameter.kind in _BY_NAME]
    keywords = {name: value for name, value in (offered or {}).items() if name in open_names} | keywords
    # Where the caller supplies the leading arguments, `_partial_` only says that it will.
    if component.get("_partial_") and not first:
        return partial(target, *positional, **keywords)
    try:
        return target(*positional, **keywords)
    except (TypeError, ValueError, AssertionError) as error:
        raise UserError(
            f"Cannot build {component['_target_']}: {error}\nFix its arguments under `{key}`; `--cfg job` shows them."
        ) from error


def locate(key: str, name: str) -> Any:
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        module, _, attribute = name.rpartition(".")
        known = [entry for entry in dir(sys.modules[module]) if entry[0] != "_"] if module in sys.modules else []
        hint = suggest(attribute, known) or "Give module.Name; the module must be installed or in the current folder."
        raise UserError(f"Cannot find {key}._target_={name}: {error}. {hint}") from None


def _parameters(target: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(target).parameters
    except (TypeError, ValueError):
        return {"keywords": inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD)}


def _check_keywords(
    key: str, target: str, keywords: Mapping[str, Any], parameters: Mapping[str, inspect.Parameter]
) -> None:
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for name, value in keywords.items():
        if name not in parameters and not takes_any:
            raise UserError(f"{target} takes no argument '{name}' ({key}.{name}). {suggest(name, parameters)}")
        # Any text is true to Python, so a mistyped `false` would pass unseen.
        if name in parameters and isinstance(value, str) and _wants_no_text(parameters[name]):
            kind = "true or false" if isinstance(parameters[name].default, bool) else "a number"
            raise UserError(f"{key}.{name} must be {kind}, but is {value!r}.")


def _wants_no_text(parameter: inspect.Parameter) -> bool:
    annotation = str(parameter.annotation)
    is_numeric = any(kind in annotation for kind in ("bool", "int", "float")) and "str" not in annotation
    return isinstance(parameter.default, bool | int | float) and is_numeric
