"""The command line that the scripts in this folder share."""

import argparse
import shlex
from dataclasses import fields
from pathlib import Path

from medtrain.config.schema import SyntheticConfig
from medtrain.datasets.synthetic import write_dataset


def generate(defaults: SyntheticConfig, description: str) -> None:
    """Write the dataset that the command line asks for, with an option for each numeric setting."""
    settings = [setting for setting in fields(defaults) if setting.name != "kind"]
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("out", type=Path, help="A new or empty folder.")
    for setting in settings:
        default = getattr(defaults, setting.name)
        parser.add_argument(f"--{setting.name}", type=int, default=default, help=setting.metadata["doc"])
    values = vars(parser.parse_args())
    out = values.pop("out")

    for setting in settings:
        if values[setting.name] < setting.metadata["least"]:
            parser.error(f"--{setting.name} must be at least {setting.metadata['least']}.")
    try:
        if out.exists() and any(out.iterdir()):
            parser.error(f"{out} is not empty. Name a new or empty folder.")
        write_dataset(out, SyntheticConfig(kind=defaults.kind, **values))
    except OSError as error:
        parser.error(f"Cannot write to {out}: {error.strerror}. Name another folder.")
    print(f"Wrote {values['cases']} cases. Train on them with: medtrain train data.root={shlex.quote(str(out))}")
