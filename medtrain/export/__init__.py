"""Trained runs in forms that work without medtrain. Start at `exporting.py`."""
