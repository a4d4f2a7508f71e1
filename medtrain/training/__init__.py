"""A training run. Start at `factory.py`."""
