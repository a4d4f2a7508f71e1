"""Train 3D medical segmentation networks, with one answer on any number of processes.

The names exported here are the whole public API, and the ones to use as a `_target_`. Every sub-module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from medtrain.config.compose import load_config
    from medtrain.config.schema import Config
    from medtrain.data.augment import Augment
    from medtrain.engine.losses import DiceCrossEntropy
    from medtrain.engine.metrics import VoxelAccuracy
    from medtrain.engine.muon import Muon
    from medtrain.engine.objectives import Consistency, Supervised
    from medtrain.engine.predict import predict
    from medtrain.engine.schedules import CosineDecay, PolynomialDecay, StepDecay
    from medtrain.engine.training import Engines, build_engines, train
    from medtrain.errors import Interrupted, MedtrainError, RunFailed, UserError

__version__ = "0.1.0"

# Imported on first use, because torch takes seconds to load.
_EXPORTS = {
    "config.compose": ["load_config"],
    "config.schema": ["Config"],
    "engine.training": ["train", "build_engines", "Engines"],
    "engine.predict": ["predict"],
    "engine.losses": ["DiceCrossEntropy"],
    "engine.objectives": ["Supervised", "Consistency"],
    "engine.schedules": ["PolynomialDecay", "CosineDecay", "StepDecay"],
    "engine.muon": ["Muon"],
    "engine.metrics": ["VoxelAccuracy"],
    "data.augment": ["Augment"],
    "errors": ["MedtrainError", "UserError", "RunFailed", "Interrupted"],
}
_HOME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'medtrain' has no attribute '{name}'")
    return getattr(import_module(f"medtrain.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
