"""The settings that describe data, for the commands that take no whole config."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from medtrain.config.compose import load_config
from medtrain.config.overrides import key_of
from medtrain.config.schema import DataConfig
from medtrain.errors import UserError, suggest

DESCRIBING = (
    *("images", "masks", "series", "labels", "ignore_label", "aliases", "mask_order", "undrawn", "resample", "affine"),
)


def data_description(remembered: DataConfig | Path | None, arguments: Sequence[str]) -> DataConfig:
    """What a run's settings or `config.yaml` say of its data, with `data.KEY=VALUE` arguments in their place."""
    if isinstance(remembered, Path):
        remembered = load_config(remembered).data
    config = DataConfig(**{name: getattr(remembered or DataConfig(), name) for name in DESCRIBING})
    keys = [f"data.{name}" for name in DESCRIBING]
    given = [".".join(key_of(argument).lower().split(".")[:2]) for argument in arguments]
    for argument, key in zip(arguments, given, strict=True):
        if key not in keys:
            raise UserError(f"'{argument}' is not a setting that describes data. {suggest(key, keys)}")
    if not arguments:
        return config
    typed = load_config(overrides=arguments).data
    return replace(config, **{name: getattr(typed, name) for name in DESCRIBING if f"data.{name}" in given})
