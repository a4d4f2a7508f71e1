"""Turning an nnU-Net v2 results folder into a medtrain model."""
