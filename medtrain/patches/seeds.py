"""Randomness as a function of a key, so that there is no generator state to share or to save."""

import random
from enum import IntEnum

import numpy as np
import torch


class Purpose(IntEnum):
    """Stored runs depend on these numbers."""

    WEIGHTS = 0
    CASE_ORDER = 1
    PATCH = 2
    FORWARD = 3
    VALIDATION = 4


def generator(seed: int, purpose: Purpose, *key: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *key)))


def seed_globals(source: np.random.Generator, device: torch.device | None = None) -> None:
    """Seed the generators that other people's transforms and layers draw from."""
    seed = int(source.integers(2**32))
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)
