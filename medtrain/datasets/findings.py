"""TRANSITIONAL: import from `medtrain.findings`."""

from medtrain.findings import Findings

__all__ = ["Findings"]
