"""A scan's way to the network's grid and back, as its plan says."""
