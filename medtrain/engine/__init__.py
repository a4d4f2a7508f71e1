"""The training and validation engines. Start reading at `factory`."""
