"""The run folder and the tensor files in it."""
