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
from quant_bisect.metrics.objective import Reference
from quant_bisect.metrics.similarity import Similarity
from quant_bisect.metrics.tokens import attended_keys
from quant_bisect.progress import Progress
from quant_bisect.runtime.chain import Chain
from quant_bisect.runtime.sessions import Runtime


@dataclass(frozen=True, eq=False)
class Case:
    """A sample as the twin takes it, with the float model's answer."""

    feed: Feed
    reference: Reference


@dataclass(frozen=True)
class Accuracy:
    """How a model's scored outputs agree with the float model's."""

    outputs: Sequence[Similarity]
    loss: float

    @property
    def worst(self) -> Similarity:
        return min(self.outputs, key=lambda similarity: similarity.cosine)


def make_cases(runtime: Runtime, pair: Pair, feeds: Iterable[Feed]) -> Iterator[Case]:
    """One pass of the float model for each sample. Its weights are freed when the stream ends."""
    if not pair.finals:
        raise InputError(
            f"{pair.reference.graph.path} has no floating-point output to score. "
            "Export it with its logits or features as an output."
        )
    graph, scores = pair.reference.graph, pair.reference.masked_scores
    names = [probe.tensor for probe in pair.finals]
    segments = cut(graph, names[:1], [[*names, *filter(None, [scores])]])
    chain = Chain.of(runtime, graph, segments, pair.reference_recipe, literal=True)

    def answer(feed: Feed) -> Case:
        live = chain.run(feed)
        outputs = [check_reference(pair, name, live[name]) for name in names]
        keys = attended_keys(live[scores]) if scores else None
        return Case(pair.for_twin(feed), Reference(outputs, keys))

    return runtime.map(answer, feeds)


def check_reference(pair: Pair, name: str, value: Array) -> Array:
    if np.isnan(value).any():
        raise InputError(
            f"{pair.reference.graph.path} itself gives NaN in {name} on this data, so there is "
            "nothing to compare with. Check the preprocessing of the samples."
        )
    return value


def measure_files(
    runtime: Runtime, pair: Pair, paths: Sequence[Path], cases: Iterable[Case], progress: Progress
) -> tuple[list[Accuracy], int]:
    """Each file as it will be deployed, whole and unprobed; and the number of samples."""
    sessions = [runtime.open_file(path) for path in paths]
    places = [pair.twin.outputs.index(probe.twin) for probe in pair.finals]

    def judge(numbered: tuple[int, Case]) -> list[Accuracy]:
        index, case = numbered
        found = []
        for session in sessions:
            results = session(case.feed)
            outputs = [results[place] for place in places]
            similarities = pair.objective.similarities(case.reference, outputs, index)
            found.append(Accuracy(similarities, pair.objective.loss(case.reference, outputs)))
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
