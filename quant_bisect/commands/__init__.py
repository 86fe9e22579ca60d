"""The Python API: one function for each command, returning a typed result."""

from pathlib import Path

WORKDIR = Path(".qbisect")
"""Holds self-made twins, unfinished searches and the last trace's arguments."""
