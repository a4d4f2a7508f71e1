#!/usr/bin/env python3
"""Write a synthetic dataset of noisy overlapping spheres, in the Decathlon layout."""

from generator_cli import generate

from medtrain.config.schema import SyntheticConfig

if __name__ == "__main__":
    generate(SyntheticConfig(kind="spheres", cases=20, size=128, channels=1, classes=1), __doc__)
