"""Several runs from one command: cross-validation and sweeps."""
