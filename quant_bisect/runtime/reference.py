"""The float model's answers, and how a saved file compares with them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quant_bisect.data import Feed
from quant_bisect.errors import InputError
from quant_bisect.graph.pair import Pair
from quant_bisect.graph.segments import cut
from quant_bisect.metrics import Array
from quant_bisect.metrics.objective import Objective, Reference
from quant_bisect.metrics.similarity import Similarity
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
        keys = attended_keys(live[self._scores]) if self._scores else None
        return Case(
            self.pair.for_twin(feed),
            Reference(outputs, keys, [live[n] for n in self.pair.discrete_outputs]),
        )


def check_reference(pair: Pair, name: str, value: Array) -> Array:
    """Minus infinity may rule out some classes. Any other value must be finite."""
    if not (value < np.inf).all() or (value.size and not np.isfinite(value).any()):
        raise InputError(
            f"{pair.reference.graph.path} itself gives NaN or infinity in {name} on this data, "
            "so there is nothing to compare with. Check the preprocessing of the samples."
        )
    return value


def measure_files(
    runtime: Runtime,
    pair: Pair,
    objective: Objective,
    paths: Sequence[Path],
    cases: Iterable[Case],
    progress: Progress,
) -> tuple[list[Accuracy], int]:
    """Each file as it will be deployed, whole and unprobed; and the number of samples."""
    sessions = [_open_somehow(runtime, path) for path in paths]
    places = [pair.twin.outputs.index(probe.twin) for probe in pair.finals]

    def judge(numbered: tuple[int, Case]) -> list[Accuracy]:
        index, case = numbered
        found = []
        for session in sessions:
            try:
                results = session(case.feed)
                outputs = [results[place] for place in places]
            except RunError:
                outputs = case.failed()
            similarities = objective.similarities(case.reference, outputs, index)
            found.append(Accuracy(similarities, objective.loss(case.reference, outputs)))
        progress.advance()
        return found

    totals = [Accuracy([Similarity()] * len(places), 0.0)] * len(paths)
    count = 0
    for found in runtime.map(judge, enumerate(cases)):
        count += 1
        totals = [
            Accuracy([a + b for a, b in zip(t.outputs, f.outputs, strict=True)], t.loss + f.loss)
            for t, f in zip(totals, found, strict=True)
        ]
    return [Accuracy(total.outputs, total.loss / count) for total in totals], count


def _open_somehow(runtime: Runtime, path: Path) -> Session:
    try:
        return runtime.open_file(path)
    except InputError:
        return runtime.open_file(path, literal=True)
