"""Put the float tail behind the quantized head at every cut, and hold the outputs to the gate."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quant_bisect.analysis.gate.limits import Check, Limits
from quant_bisect.analysis.gate.tally import Tallies, Task
from quant_bisect.data import Feed
from quant_bisect.graph.halves import HEAD, TAIL, Cut, write_halves
from quant_bisect.graph.pair import Pair
from quant_bisect.graph.recipe import UNCHANGED
from quant_bisect.graph.segments import cut as segment
from quant_bisect.metrics import Array
from quant_bisect.metrics.embedding import Pool
from quant_bisect.metrics.similarity import Similarity
from quant_bisect.metrics.task import Reference
from quant_bisect.progress import Progress
from quant_bisect.runtime.chain import Chain, Live
from quant_bisect.runtime.reference import Answers
from quant_bisect.runtime.sessions import RunError, Runtime

Outputs = Mapping[str, Array]


@dataclass(frozen=True)
class Outcome:
    worst: Similarity
    """Of the output with the lowest cosine."""
    failures: tuple[Check, ...]


class CutTrials:
    """Both models as chains, so that a tail can start from any of the head's boundaries."""

    def __init__(
        self, runtime: Runtime, pair: Pair, cuts: Sequence[Cut], feeds: Sequence[Feed]
    ) -> None:
        self._runtime, self._pair, self._feeds = runtime, pair, feeds
        self._answers = Answers(runtime, pair)
        at = {cut.probe: cut for cut in cuts}
        ends = [probe for probe in pair.probes if not probe.block.final] + pair.probes[-1:]
        self._cuts = [at.get(probe) for probe in ends]
        carried = [cut.carried if cut else {} for cut in self._cuts]
        graph = pair.reference.graph
        ours = [*map(list, carried[:-1]), list(graph.outputs)]
        segments = segment(graph, [probe.tensor for probe in ends], ours)
        self._float = Chain.of(runtime, graph, segments, pair.reference_recipe, literal=True)
        theirs = [[tensor.name for tensor in tensors.values()] for tensors in carried]
        segments = segment(pair.twin, [probe.twin for probe in ends], theirs)
        self._twin = Chain.of(runtime, pair.twin, segments, UNCHANGED)

    def every_cut(self, limits: Limits, progress: Progress) -> dict[Cut, Outcome]:
        """For each sample, the head runs once, and the tail once for each cut."""

        def run(feed: Feed) -> tuple[Reference, dict[Cut, Outputs]]:
            return self._answers.case(feed).reference, dict(self._tails(feed, progress))

        judges = {cut: _Judge(self._pair) for cut in self._cuts if cut}
        for reference, found in self._runtime.map(run, self._feeds):
            for cut, judge in judges.items():
                judge.add(reference, found[cut])
        return {cut: judge.outcome(limits) for cut, judge in judges.items()}

    def save(
        self, cut: Cut, folder: Path, limits: Limits, progress: Progress
    ) -> tuple[Outcome, list[str]]:
        """Write the two files, and judge them as they will run. Also names what passes between."""
        stages = zip(self._cuts, self._float.watch(self._feeds[0]), strict=True)
        examples = next(live for here, live in stages if here is cut)
        wires = write_halves(self._pair, cut, examples, folder)
        head, tail = (self._runtime.open_file(folder / name) for name in (HEAD, TAIL))
        names = self._pair.reference.graph.outputs

        def run(feed: Feed) -> tuple[Reference, Outputs]:
            case = self._answers.case(feed)
            outputs = tail(dict(zip(wires, head(case.feed), strict=True)))
            progress.advance()
            return case.reference, dict(zip(names, outputs, strict=True))

        judge = _Judge(self._pair)
        for found in self._runtime.map(run, self._feeds):
            judge.add(*found)
        return judge.outcome(limits), wires

    def _tails(self, feed: Feed, progress: Progress) -> Iterator[tuple[Cut, Outputs]]:
        flow = self._pair.reference
        both = zip(
            self._float.watch(feed), self._twin.watch(self._pair.for_twin(feed)), strict=True
        )
        for step, (cut, (ours, theirs)) in enumerate(zip(self._cuts, both, strict=True), 1):
            if cut is None:
                continue
            handed = {
                name: tensor.comparable(theirs[tensor.name], flow.layout(name).axis)
                for name, tensor in cut.carried.items()
            }
            live = {name: np.asarray(value, ours[name].dtype) for name, value in handed.items()}
            yield cut, self._finish({**ours, **live}, step)
            progress.advance()

    def _finish(self, live: Live, step: int) -> Outputs:
        """A head can be so wrong that the tail does not run."""
        names = self._pair.reference.graph.outputs
        try:
            live = self._float.run(live, step)
        except RunError:
            return dict.fromkeys(names, np.full((), np.nan))
        return {name: live[name] for name in names}


class _Judge:
    """The gate's checks on one cut's outputs, and their similarity with ruined samples counted."""

    def __init__(self, pair: Pair) -> None:
        self._pair, self._tallies = pair, Tallies(pair, Task.AUTO, Pool.MEAN)
        self._seen = [Similarity()] * len(pair.finals)

    def add(self, reference: Reference, outputs: Outputs) -> None:
        pair, sample = self._pair, len(self._tallies.judged)
        names = [*(probe.tensor for probe in pair.finals), *pair.discrete_outputs]
        ordered = [outputs[name] for name in names]
        self._tallies.add(sample, reference, ordered)
        found = pair.objective.similarities(reference, ordered, sample)
        self._seen = [a + b for a, b in zip(self._seen, found, strict=True)]

    def outcome(self, limits: Limits) -> Outcome:
        self._tallies.flush()
        failures = tuple(check for check in self._tallies.checks(limits) if not check.passed)
        return Outcome(min(self._seen, key=lambda seen: seen.cosine), failures)
