"""Where samples come from, and how they are fitted to a model's inputs."""

from collections.abc import Mapping

from quant_bisect.metrics import Array

Feed = Mapping[str, Array]
"""One sample: an array for each input of the float model."""

LABELS = ""
"""The key of a sample's label, in the feeds of a command that asked for labels. No input has it."""


class Piece(dict[str, Array]):
    """A feed that knows its place among the files, or the lines of text, of the data."""

    def __init__(self, feed: Feed, origin: int, *, starts: bool) -> None:
        super().__init__(feed)
        self.origin = origin
        self.starts = starts
        """Whether it begins a recording, and so takes no state from the sample before."""
