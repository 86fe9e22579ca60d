"""The float model's answers, and how a saved file compares with them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

import numpy as np

from quant_bisect.data import LABELS, Feed
from quant_bisect.errors import InputError
from quant_bisect.graph.pair import Pair
from quant_bisect.graph.segments import cut
from quant_bisect.metrics import Array
from quant_bisect.metrics.objective import Objective
from quant_bisect.metrics.similarity import Similarity
from quant_bisect.metrics.task import Mark, MarkBook, Reference, TaskScore
from quant_bisect.metrics.tokens import attended_keys
from quant_bisect.progress import Progress
from quant_bisect.runtime.chain import Chain
from quant_bisect.runtime.sessions import RunError, Runtime, Session


@dataclass(frozen=True, eq=False)
class Case:
    """A sample as the twin takes it, with the float model's answer."""

    feed: Feed
    reference: Reference

    def failed(self) -> list[Array]:
        """What a twin that cannot run is scored as. Some integer kernels refuse a wild scale."""
        return [np.full_like(output, np.nan) for output in self.reference.outputs]


@dataclass(frozen=True)
class Accuracy:
    """How a model's scored outputs agree with the float model's."""

    outputs: Sequence[Similarity]
    loss: float
    """The objective's distance."""
    task: TaskScore | None = None
    """None without labels that a metric can use."""

    @property
    def worst(self) -> Similarity:
        return min(self.outputs, key=lambda similarity: similarity.cosine)


class Answers:
    """The float model, loaded for as long as this object lives."""

    def __init__(self, runtime: Runtime, pair: Pair) -> None:
        if not pair.finals:
            raise InputError(
                f"{pair.reference.graph.path} has no floating-point output to score. "
                "Export it with its logits or features as an output."
            )
        self._runtime, self.pair = runtime, pair
        self._names, self._scores = (
            [probe.tensor for probe in pair.finals],
            pair.reference.masked_scores,
        )
        graph, wanted = (
            pair.reference.graph,
            [*self._names, *pair.discrete_outputs, *filter(None, [self._scores])],
        )
        segments = cut(graph, self._names[:1], [wanted])
        self._chain = Chain.of(runtime, graph, segments, pair.reference_recipe, literal=True)

    def cases(self, feeds: Iterable[Feed]) -> Iterator[Case]:
        return self._runtime.map(self.case, feeds)

    def case(self, feed: Feed) -> Case:
        live = self._chain.run(feed)
        outputs = [check_reference(self.pair, name, live[name]) for name in self._names]
        keys = (
            attended_keys(live[self._scores]) if self._scores and live[self._scores].size else None
        )
        discrete = [live[name] for name in self.pair.discrete_outputs]
        return Case(self.pair.for_twin(feed), Reference(outputs, keys, discrete, feed.get(LABELS)))


def check_reference(pair: Pair, name: str, value: Array) -> Array:
    """Minus infinity may rule out some classes. Any other value must be finite."""
    if not (value < np.inf).all() or (value.size and not np.isfinite(value).any()):
        raise InputError(
            f"{pair.reference.graph.path} itself gives NaN or infinity in {name} on this data, "
            "so there is nothing to compare with. Check the preprocessing of the samples."
        )
    return value


def judged_outputs(pair: Pair, objective: Objective) -> list[str]:
    """By the twin's names: the scored outputs and, for a task metric, then the discrete ones."""
    discrete = pair.discrete_outputs.values() if objective.by_task else ()
    return [*(probe.twin for probe in pair.finals), *discrete]


def measure_files(
    runtime: Runtime,
    pair: Pair,
    objective: Objective,
    sessions: Sequence[Session],
    cases: Iterable[Case],
    progress: Progress,
    *,
    before: int | None = None,
    seed: int = 0,
) -> tuple[list[Accuracy], int]:
    """Each file as it will be deployed, whole and unprobed; and the number of samples.

    Gains in the task metric are against the file at `before`.
    """
    places = [pair.twin.outputs.index(name) for name in judged_outputs(pair, objective)]

    def run(session: Session, case: Case) -> list[Array]:
        try:
            results = session(case.feed)
        except RunError:
            return case.failed()
        return [results[place] for place in places]

    def judge(numbered: tuple[int, Case]) -> tuple[list[Accuracy], list[Mark]]:
        index, case = numbered
        reference, runs = case.reference, [run(session, case) for session in sessions]
        found = [
            Accuracy(objective.similarities(reference, x, index), objective.loss(reference, x))
            for x in runs
        ]
        progress.advance()
        return found, objective.marks(reference, *runs)

    totals = [Accuracy([Similarity()] * len(pair.finals), 0.0)] * len(sessions)
    count, book = 0, MarkBook(objective.metric)
    for found, marks in runtime.map(judge, enumerate(cases)):
        count += 1
        book.add(marks)
        totals = [
            Accuracy([a + b for a, b in zip(t.outputs, f.outputs, strict=True)], t.loss + f.loss)
            for t, f in zip(totals, found, strict=True)
        ]
    tasks = zip_longest(totals, book.scores(seed, before))
    return [replace(total, loss=total.loss / count, task=task) for total, task in tasks], count


def open_somehow(runtime: Runtime, path: Path) -> Session:
    try:
        return runtime.open_file(path)
    except InputError:
        return runtime.open_file(path, literal=True)
