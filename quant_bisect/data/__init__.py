"""Where samples come from, and how they are fitted to a model's inputs."""

from collections.abc import Mapping

from quant_bisect.metrics import Array

Feed = Mapping[str, Array]
"""One sample: an array for each input of the float model."""

LABELS = ""
"""The key of a sample's label, in the feeds of a command that asked for labels. No input has it."""
