"""Run both files on every sample, and reduce the outputs to checks."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quant_bisect.analysis.gate.limits import Check, Limits, OutputLimits
from quant_bisect.analysis.gate.tally import Tally, Task, agreement
from quant_bisect.data import LABELS, Feed
from quant_bisect.data.split import fingerprint
from quant_bisect.errors import InputError
from quant_bisect.graph.pair import Pair
from quant_bisect.graph.provenance import fitted_on
from quant_bisect.metrics import Array
from quant_bisect.metrics.embedding import Pool
from quant_bisect.metrics.tokens import as_tokens
from quant_bisect.progress import Progress
from quant_bisect.runtime.reference import Answers, Case
from quant_bisect.runtime.sessions import RunError, Runtime

Metric = Callable[[Mapping[str, Array], Any], float]
"""One sample's outputs and label to a score from 0 to 1, higher being better."""

TRACED = 4
"""How many samples are kept for a trace."""


@dataclass(frozen=True)
class _Run:
    sample: int
    fingerprint: str
    feed: Feed
    case: Case
    outputs: Mapping[str, Array]
    """The twin's, by the float model's names."""


class Scoring:
    """One pass. The twin runs as shipped: the whole file, unprobed, at default settings."""

    def __init__(self, pair: Pair, task: Task, pooling: Pool, metric: Metric | None) -> None:
        self._pair, self._metric = pair, metric
        self.tallies = [Tally(p.tensor, p.layout, task, pooling) for p in pair.finals]
        self._discrete = {name: [0, 0] for name in pair.discrete_outputs}
        self._scores: list[tuple[float, float]] = []
        self.read: list[str] = []
        """The fingerprint of every sample, whether or not it was left out."""
        self.judged: list[int] = []
        self.labelled = False
        self._lowest: dict[str, Feed] = {}
        self._worst: list[tuple[float, int, Feed]] = []
        self._asked: dict[str, Feed] = {}

    def run(
        self, runtime: Runtime, feeds: Iterable[Feed], keep: Collection[str], progress: Progress
    ) -> None:
        """Samples that the twin was fitted on are left out. Those in `keep` can be traced."""
        pair, seen = self._pair, fitted_on(self._pair.twin.proto)
        answers, session = Answers(runtime, pair), runtime.open_file(pair.twin.path)
        names = {**pair.outputs, **pair.discrete_outputs}

        def shipped(feed: Feed) -> Iterator[dict[str, Array]]:
            try:
                results = dict(zip(pair.twin.outputs, session(pair.for_twin(feed)), strict=True))
            except RunError:
                results = dict.fromkeys(pair.twin.outputs, np.full((), np.nan))
            yield {ours: results[theirs] for ours, theirs in names.items()}

        def both(job: tuple[int, str, Feed]) -> _Run:
            case, outputs = next(runtime.abreast(map(answers.case, job[2:]), shipped(job[2])))
            return _Run(*job, case, outputs)

        def unseen() -> Iterator[tuple[int, str, Feed]]:
            for sample, feed in enumerate(feeds):
                self.read.append(fingerprint(pair.for_twin(feed)))
                if self.read[-1] in seen:
                    progress.advance()
                else:
                    yield sample, self.read[-1], feed

        for run in runtime.map(both, unseen()):
            self._add(run)
            self._keep(run, keep)
            progress.advance()
        if not self.judged:
            raise InputError(
                f"{pair.twin.path} was fitted on all {len(self.read)} of these samples, so none is "
                "left to judge it on. Give other samples with --data."
            )
        for tally in self.tallies:
            tally.flush()
        if all(tally.empty for tally in self.tallies):
            raise InputError(
                "The outputs are empty on every sample, so nothing was compared. Give other data."
            )

    def checks(self, limits: Limits) -> Iterator[Check]:
        for tally in self.tallies:
            yield from tally.checks(limits.of(tally.name), self.judged)
        for name, (changed, total) in self._discrete.items():
            if total:
                yield agreement("equal values", name, changed, total, limits.of(name).min_top1)
        if self._scores:
            before, after = 100 * np.mean(self._scores, axis=0)
            name = "drop in the metric" if self._metric else "drop in accuracy"
            limit, detail = limits.default.max_drop, f"{before:.1f} to {after:.1f}"
            check = Check.up_to(name, "model", float(before - after), limit, detail)
            one_sample = limit >= OutputLimits.max_drop and check.value <= 100.001 / max(
                len(self._scores), 10
            )
            yield replace(check, passed=True) if one_sample and not self._metric else check

    @property
    def scored_task(self) -> bool:
        return bool(self._scores)

    def losses(self) -> dict[str, float]:
        """By fingerprint, each sample's mean loss over the outputs."""
        means = np.mean([tally.losses() for tally in self.tallies], axis=0)
        return {
            self.read[sample]: float(loss) for sample, loss in zip(self.judged, means, strict=True)
        }

    def traceable(self, *, worst: bool) -> Mapping[str, Feed]:
        """The worst samples; or those asked for, or else a choice that other runs will repeat."""
        if worst:
            return {self.read[sample]: feed for _, sample, feed in self._worst}
        return self._asked or self._lowest

    def _add(self, run: _Run) -> None:
        reference = run.case.reference
        self.judged.append(run.sample)
        for tally, expected in zip(self.tallies, reference.outputs, strict=True):
            tally.add(run.sample, expected, run.outputs[tally.name], reference.keys)
        for (name, counts), expected in zip(
            self._discrete.items(), reference.discrete, strict=True
        ):
            actual = run.outputs[name]
            same = int((actual == expected).sum()) if actual.shape == expected.shape else 0
            counts[:] = counts[0] + expected.size - same, counts[1] + expected.size
        label = run.feed.get(LABELS)
        self.labelled |= label is not None
        exact = dict(zip(run.outputs, [*reference.outputs, *reference.discrete], strict=True))
        scores = [self._score(outputs, label) for outputs in (exact, run.outputs)]
        if scores[0] is not None:
            self._scores.append((scores[0], scores[1] or 0.0))

    def _score(self, outputs: Mapping[str, Array], label: Array | None) -> float | None:
        """The user's metric, or else accuracy, if there is a class label for each row of logits."""
        if self._metric:
            return self._metric(
                outputs, label.item() if label is not None and label.size == 1 else label
            )
        for tally in self.tallies:
            if tally.layout.logits and label is not None and label.dtype.kind in "iu":
                chosen = as_tokens(outputs[tally.name], tally.layout.axis).argmax(axis=-1).ravel()
                if chosen.size == label.size and (known := label.ravel() >= 0).any():
                    return float(np.mean((chosen == label.ravel())[known]))
        return None

    def _keep(self, run: _Run, asked: Collection[str]) -> None:
        if run.fingerprint in asked:
            self._asked[run.fingerprint] = run.feed
        self._lowest = dict(sorted({**self._lowest, run.fingerprint: run.feed}.items())[:TRACED])
        outputs = [run.outputs[tally.name] for tally in self.tallies]
        loss = self._pair.objective.loss(run.case.reference, outputs)
        self._worst = sorted([*self._worst, (loss, run.sample, run.feed)], reverse=True)[:TRACED]
