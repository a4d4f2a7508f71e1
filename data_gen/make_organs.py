#!/usr/bin/env python3
"""Write a synthetic dataset of organ-like shapes in a noisy body, in the Decathlon layout."""

from generator_cli import generate

from medtrain.config.schema import SyntheticConfig

if __name__ == "__main__":
    generate(SyntheticConfig(kind="organs"), __doc__)
