"""One training step: `tensors.py` is all that the device does, and `iteration.py` all that the host does around it."""
