"""The samples of a command that fits something, divided by what they may be used for."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from quant_bisect.commands.criterion import Criterion
from quant_bisect.commands.feedback import with_state
from quant_bisect.commands.setup import Setup
from quant_bisect.commands.subject import Subject, find_samples
from quant_bisect.data import Feed
from quant_bisect.data.processor import Processor
from quant_bisect.data.sources import Data, Samples, shares_processor
from quant_bisect.data.split import Split, fingerprint, split
from quant_bisect.data.state import Feedback
from quant_bisect.errors import InputError
from quant_bisect.files import StrPath
from quant_bisect.graph.model import Graph
from quant_bisect.graph.pair import Pair


@dataclass(frozen=True)
class Given:
    """The options that name samples."""

    data: Data | None
    samples: int | None
    eval_data: Data | None
    eval_labels: StrPath | None


@dataclass(frozen=True)
class Material:
    source: Samples
    extra: Samples | None
    """Those of `--eval-data`, which only report."""

    @classmethod
    def open(
        cls,
        graph: Graph,
        setup: Setup,
        criterion: Criterion,
        given: Given,
        *,
        again: tuple[Path, str, *tuple[str, ...]],
    ) -> Material:
        """`again` is the quantized file and the command, for the message if there is no data."""
        source = find_samples(graph, given.data, given.samples, setup, criterion)
        if source is None:
            subject = Subject(
                graph.path, again[0], None, flags=setup.flags, judging=criterion.options
            )
            command = subject.command(*again[1:], "--data", "samples.npz")
            raise InputError(f"Scales can only be fitted to real samples. Run: {command}")
        if given.eval_data is None:
            return cls(source, None)
        feedback = Feedback.of(setup.state, graph.inputs, graph.outputs)
        shared = shares_processor(source.source or (), given.eval_data)
        processor = Processor.of(setup.processor) if shared else None
        extra = criterion.other_samples(
            given.eval_data, feedback.inputs, given.eval_labels, processor
        )
        return cls(source, with_state(extra, feedback, graph.path, setup))

    @property
    def extra_files(self) -> tuple[Path, ...]:
        return self.extra.files if self.extra else ()

    def split(self, seed: int) -> Split:
        return split(self.source, seed, report=self.extra is None)

    def report(
        self, pair: Pair, held: Collection[Feed], used: Collection[str]
    ) -> tuple[Iterable[Feed], int | None]:
        """The samples to report on, and their number: the `held` ones, or else those of
        `--eval-data` whose fingerprints were not `used`."""
        if self.extra is None:
            return held, len(held)
        return _unseen(self.extra, pair, used), self.extra.count


def _unseen(feeds: Iterable[Feed], pair: Pair, used: Collection[str]) -> Iterator[Feed]:
    found = False
    for feed in feeds:
        if fingerprint(pair.for_twin(feed)) not in used:
            found = True
            yield feed
    if not found:
        raise InputError("Every sample of --eval-data was fitted on. Give it other samples.")
