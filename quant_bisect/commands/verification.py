"""Reload a saved file as it will be deployed, and measure it on held-out samples."""

import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from quant_bisect.analysis.gate.scoring import Scoring, shipped_outputs
from quant_bisect.analysis.gate.tally import Task
from quant_bisect.commands.bench import Bench
from quant_bisect.commands.setup import Setup
from quant_bisect.data import Feed
from quant_bisect.graph.pair import Pair
from quant_bisect.metrics.embedding import Pool
from quant_bisect.runtime.reference import Answers, open_somehow

_FEWEST_TIMINGS, _MOST_TIMINGS, _ENOUGH_SECONDS = 3, 30, 0.5


@dataclass(frozen=True)
class Latency:
    """The median of one sample, with all the threads."""

    milliseconds: float
    float_milliseconds: float

    @property
    def speedup(self) -> float:
        return self.float_milliseconds / self.milliseconds


@dataclass(frozen=True)
class Verified:
    after: Scoring
    before: Scoring | None
    latency: Latency | None


def verify(
    path: Path,
    bench: Bench,
    earlier: Pair | None,
    feeds: Iterable[Feed],
    setup: Setup,
    *,
    simulated: bool,
) -> Verified:
    """The file was made from the bench's twin. `earlier` has the user's own quantized file.

    One run goes at a time, so that the same runs give the accuracy and the latency. A file for
    another device is `simulated` as it is written, without this CPU's fusions.
    """
    pair, objective = bench.pair, bench.objective
    with replace(setup, jobs=1, scheduler=None).runtime() as runtime:
        answers, session = Answers(runtime, pair), runtime.open_file(path, literal=simulated)
        after = Scoring(pair, Task.AUTO, Pool.MEAN, objective)
        before = Scoring(earlier, Task.AUTO, Pool.MEAN, objective) if earlier else None
        old = open_somehow(runtime, earlier.twin.path) if earlier else None
        timings: list[tuple[float, float]] = []

        def run(feed: Feed, sample: int | None) -> None:
            start = time.perf_counter()
            reference = answers.case(feed).reference
            middle = time.perf_counter()
            outputs = shipped_outputs(pair, session, feed)
            timings.append((time.perf_counter() - middle, middle - start))
            if sample is not None:
                after.add(sample, reference, outputs)
                if earlier and before and old:
                    before.add(sample, reference, shipped_outputs(earlier, old, feed))
                bench.progress.advance()

        for sample, feed in enumerate(feeds):
            run(feed, sample)
        while not simulated and _too_few(timings[1:]):
            run(feed, None)
    for scoring in filter(None, (after, before)):
        scoring.finish(bench.seed)
    medians = (1000 * statistics.median(times) for times in zip(*timings[1:], strict=True))
    return Verified(after, before, None if simulated else Latency(*medians))


def _too_few(timings: list[tuple[float, float]]) -> bool:
    brief = sum(map(sum, timings)) < _ENOUGH_SECONDS
    return len(timings) < (_MOST_TIMINGS if brief else _FEWEST_TIMINGS)
