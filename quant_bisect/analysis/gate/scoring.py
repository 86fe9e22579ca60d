"""Run both files on every sample, and reduce the outputs to checks."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

import numpy as np

from quant_bisect.analysis.gate.limits import Check, Limits, OutputLimits
from quant_bisect.analysis.gate.tally import Tallies, Task
from quant_bisect.data import Feed
from quant_bisect.data.split import fingerprint
from quant_bisect.data.state import Step
from quant_bisect.errors import InputError
from quant_bisect.graph.pair import Pair
from quant_bisect.graph.provenance import fitted_on
from quant_bisect.metrics import Array
from quant_bisect.metrics.classes import IncidentalTopOne, TopOne
from quant_bisect.metrics.custom import Custom
from quant_bisect.metrics.embedding import Pool
from quant_bisect.metrics.objective import Distance, Objective
from quant_bisect.metrics.task import MarkBook, Reference, TaskMetric, TaskScore
from quant_bisect.progress import Progress
from quant_bisect.runtime.reference import Accuracy, Answers, Case
from quant_bisect.runtime.sessions import RunError, Runtime, Session

TRACED = 4
"""How many samples are kept for a trace."""
_Job = tuple[int, Feed, list[Array] | None]


class Scoring(Tallies):
    """One pass. The twin runs as shipped: the whole file, unprobed, at default settings."""

    def __init__(self, pair: Pair, task: Task, pooling: Pool, objective: Objective) -> None:
        super().__init__(pair, task, pooling)
        self._pair, self.objective = pair, objective
        self._book = MarkBook(objective.metric)
        self.task: TaskScore | None = None
        self.distances: list[float] = []
        self.read: list[str] = []
        """The fingerprint of every sample, whether or not it was left out."""
        self.labelled = False
        self._lowest: dict[str, Feed] = {}
        self._worst: list[tuple[float, int, Feed]] = []
        self._asked: dict[str, Feed] = {}

    def run(
        self,
        runtime: Runtime,
        session: Session,
        feeds: Iterable[Feed],
        keep: Collection[str],
        progress: Progress,
    ) -> None:
        """Samples that the twin was fitted on are left out. Those in `keep` can be traced.

        A stateful twin runs on every sample in turn, on its own state.
        """
        pair, seen = self._pair, fitted_on(self._pair.twin.proto)
        answers, shipped = Answers(runtime, pair), partial(shipped_outputs, pair, session)

        drifting = _Drifting(pair, session)

        def both(job: _Job) -> tuple[int, Feed, Case, list[Array]]:
            sample, feed, outputs = job
            twin = map(shipped, [feed]) if outputs is None else iter([outputs])
            return sample, feed, *next(runtime.abreast(map(answers.case, [feed]), twin))

        def unseen() -> Iterator[_Job]:
            for sample, feed in enumerate(feeds):
                mark = fingerprint(pair.for_twin(feed))
                self.read.append(feed.history if isinstance(feed, Step) else mark)
                outputs = drifting.outputs(feed) if isinstance(feed, Step) else None
                if mark in seen:
                    progress.advance()
                else:
                    yield sample, feed, outputs

        for sample, feed, case, outputs in runtime.spread(both, unseen()):
            self.add(sample, case.reference, outputs)
            self._keep(sample, feed, keep)
            progress.advance()
        if not self.judged:
            raise InputError(
                f"{pair.twin.path} was fitted on all {len(self.read)} of these samples, so none is "
                "left to judge it on. Give other samples with --data."
            )

    def add(self, sample: int, reference: Reference, outputs: Sequence[Array]) -> None:
        super().add(sample, reference, outputs)
        self.labelled |= reference.label is not None
        self.distances.append(self.objective.loss(reference, outputs))
        self._book.add(self.objective.marks(reference, outputs))

    def finish(self, seed: int) -> None:
        self.flush()
        if all(tally.empty for tally in self.tallies):
            raise InputError(
                "The outputs are empty on every sample, so nothing was compared. Give other data."
            )
        self.task = next(iter(self._book.scores(seed)), None)
        if self.objective.by_task and not self.task:
            raise self.objective.undefined(f"these {len(self.judged)} samples")

    def checks(self, limits: Limits) -> Iterator[Check]:
        yield from super().checks(limits)
        if self.task and self.objective.metric:
            yield _drop(self.objective.metric, self.task, limits.default.max_drop)

    def accuracy(self) -> Accuracy:
        return Accuracy([tally.whole for tally in self.tallies], fmean(self.distances), self.task)

    def losses(self) -> dict[str, float]:
        """By fingerprint, each sample's mean loss over the outputs."""
        means = self.distances
        if self.objective.distance is Distance.COSINE:
            means = np.mean([tally.losses() for tally in self.tallies], axis=0).tolist()
        return {
            self.read[sample]: float(loss) for sample, loss in zip(self.judged, means, strict=True)
        }

    def traceable(self, *, worst: bool) -> Mapping[str, Feed]:
        """The worst samples; or those asked for, or else a choice that other runs will repeat."""
        if worst:
            return {self.read[sample]: feed for _, sample, feed in self._worst}
        return self._asked or self._lowest

    def _keep(self, sample: int, feed: Feed, asked: Collection[str]) -> None:
        if (mark := self.read[sample]) in asked:
            self._asked[mark] = feed
        self._lowest = dict(sorted({**self._lowest, mark: feed}.items())[:TRACED])
        latest = self.distances[-1], sample, feed
        self._worst = sorted([*self._worst, latest], reverse=True)[:TRACED]


class _Drifting:
    """A twin that is fed its own outputs. After a run that fails, it gets the float state."""

    def __init__(self, pair: Pair, session: Session) -> None:
        self._pair, self._session = pair, session
        self._made: dict[str, Array] = {}

    def outputs(self, step: Step) -> list[Array]:
        made, self._made = self._made, {}
        own = {name: made[output] for name, output in step.carried.items() if made}
        return shipped_outputs(self._pair, self._run, {**step, **own})

    def _run(self, feed: Feed) -> list[Array]:
        results = self._session(feed)
        named = dict(zip(self._pair.twin.outputs, results, strict=True))
        self._made = {ours: named[theirs] for ours, theirs in self._pair.every_output.items()}
        return results


def shipped_outputs(pair: Pair, session: Session, feed: Feed) -> list[Array]:
    """A whole twin's scored outputs, then its discrete ones. They are NaN if it cannot run."""
    names = [*(probe.twin for probe in pair.finals), *pair.discrete_outputs.values()]
    try:
        results = dict(zip(pair.twin.outputs, session(pair.for_twin(feed)), strict=True))
    except RunError:
        return [np.full((), np.nan)] * len(names)
    return [results[name] for name in names]


def _drop(metric: TaskMetric, score: TaskScore, limit: float) -> Check:
    """The default limit is not held against the one wrong class in a small set."""
    way = "drop" if metric.higher_is_better else "rise"
    name = f"{way} in {'the metric' if isinstance(metric, Custom) else metric.name}"
    detail = f"{score.float_model:.1f} to {score.value:.1f}"
    check = Check.up_to(name, "model", round(score.drop, 9), limit, detail)
    chance = limit >= OutputLimits.max_drop and score.drop <= 100.001 / max(score.samples, 10)
    counts_classes = isinstance(metric, TopOne | IncidentalTopOne)
    return replace(check, passed=True) if chance and counts_classes else check
