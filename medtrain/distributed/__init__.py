"""Launching, collectives and supervision: the only package that touches a process group."""
