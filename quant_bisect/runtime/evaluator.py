"""Score recipes on samples, running only what an edit can change."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from threading import Lock
from typing import Any

from quant_bisect.graph.pair import Pair
from quant_bisect.graph.recipe import UNCHANGED, Recipe, Rescale, SetCodes
from quant_bisect.graph.segments import cut
from quant_bisect.metrics import Array
from quant_bisect.metrics.custom import Custom
from quant_bisect.metrics.objective import Judgement, Losses, Objective
from quant_bisect.runtime.chain import Chain, Live
from quant_bisect.runtime.reference import Case, judged_outputs
from quant_bisect.runtime.sessions import RunError, Runtime

DEFAULT_MEMORY = 2**30


class Evaluator:
    """Trials are variations on a base recipe.

    A trial rebuilds only the blocks whose edits differ from the base's, and starts at the first
    of them, from the base's activations. Those are cached, up to `memory` bytes.
    """

    def __init__(
        self,
        runtime: Runtime,
        pair: Pair,
        objective: Objective,
        memory: int = DEFAULT_MEMORY,
        *,
        literal: bool = False,
    ) -> None:
        self.runtime, self.pair, self.objective = runtime, pair, objective
        self._outputs = judged_outputs(pair, objective)
        ends = [probe.twin for probe in pair.probes if not probe.block.final] + self._outputs[:1]
        segments = cut(pair.twin, ends, [()] * (len(ends) - 1) + [self._outputs])
        self._base = Chain.of(runtime, pair.twin, segments, UNCHANGED, literal=literal)
        self._recipe, self._rebasing = UNCHANGED, Lock()
        self._boundaries = _Boundaries(memory)
        self.runs = 0
        """How many times a recipe was measured on a case."""

    def rebase(self, recipe: Recipe) -> None:
        """Make trials near this recipe cheap."""
        base = self._base.edited(recipe)
        self._boundaries.forget_after(base.shared_with(self._base))
        self._base, self._recipe = base, recipe

    def outputs(self, recipe: Recipe, case: Case) -> list[Array]:
        return self._run(self._base.edited(recipe), case)

    def losses(self, recipes: Sequence[Recipe], cases: Sequence[Case]) -> Array:
        """A row for each recipe and a column for each case. A row's mean is the objective.

        Of a metric over the whole set, a column is the case's share, which depends on the others.
        """
        return self.measure(recipes, cases).total

    def measure(self, recipes: Sequence[Recipe], cases: Sequence[Case]) -> Losses:
        """The losses with their parts.

        Recipes run side by side, each built in its own lane. Any left over share the lanes.
        Workers hand the outputs back if the user's own function is to judge them.
        """
        self.runs += len(recipes) * len(cases)
        base, remote = self._recipe, self.runtime.remote
        jobs = [*_divide(len(recipes), len(cases), self.runtime.width(), remote)]
        divided = {row for row, columns in jobs if len(columns) < len(cases) and not remote}
        shared = {row: self._base.edited(recipes[row]) for row in divided}
        later = remote and self.objective.by_task and isinstance(self.objective.metric, Custom)

        def attempt(job: tuple[int, Recipe, range]) -> list[Any]:
            row, recipe, columns = job
            chain = shared.get(row) or self._following(base).edited(recipe)
            runs = ((cases[n].reference, self._run(chain, cases[n])) for n in columns)
            return [run[1] if later else self.objective.judge(*run) for run in runs]

        large = (e for recipe in recipes for e in recipe.edits if isinstance(e, Rescale | SetCodes))
        results = self.runtime.spread(attempt, ((r, recipes[r], c) for r, c in jobs), large)
        found: list[list[Judgement]] = [[] for _ in recipes]
        for (row, columns), runs in zip(jobs, results, strict=True):
            references = (cases[column].reference for column in columns)
            found[row] += map(self.objective.judge, references, runs) if later else runs
        return self.objective.losses([case.reference for case in cases], found)

    def _following(self, base: Recipe) -> Chain:
        """A worker's copy of the evaluator learns of a new base from its next trial."""
        with self._rebasing:
            if base is not self._recipe:
                self.rebase(base)
            return self._base

    def _run(self, chain: Chain, case: Case) -> list[Array]:
        start = chain.shared_with(self._base)
        known, live = self._boundaries.nearest(case, start)
        try:
            if known < start:
                live = self._base.run(live, known, start)
                self._boundaries.keep(case, start, live)
            live = chain.run(live, start)
        except RunError:
            return case.failed()
        return [live[name] for name in self._outputs]


def _divide(recipes: int, cases: int, width: int, remote: bool) -> Iterator[tuple[int, range]]:
    """Each worker builds a recipe for itself, so a cluster gets no more parts than fill it."""
    left = recipes % width
    for row in range(recipes):
        most = 1 if row < recipes - left else math.ceil(width / left) if remote else cases
        parts = max(min(most, cases), 1)
        ends = (cases * part // parts for part in range(parts + 1))
        yield from ((row, range(*span)) for span in pairwise(ends))


class _Boundaries:
    """The base's live tensors before a step, for a case. The least recently used go first."""

    def __init__(self, limit: int) -> None:
        self._limit, self._size, self._lock = limit, 0, Lock()
        self._kept: OrderedDict[tuple[Case, int], Live] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return _Boundaries, (self._limit,)

    def nearest(self, case: Case, step: int) -> tuple[int, Live]:
        with self._lock:
            for known in range(step, 0, -1):
                if (case, known) in self._kept:
                    self._kept.move_to_end((case, known))
                    return known, self._kept[case, known]
        return 0, case.feed

    def keep(self, case: Case, step: int, live: Live) -> None:
        with self._lock:
            if (case, step) not in self._kept:
                self._kept[case, step] = live
                self._size += _bytes(live)
            while self._size > self._limit:
                self._size -= _bytes(self._kept.popitem(last=False)[1])

    def forget_after(self, step: int) -> None:
        for key in [key for key in self._kept if key[1] > step]:
            self._size -= _bytes(self._kept.pop(key))


def _bytes(live: Live) -> int:
    return sum(getattr(value, "nbytes", 0) for value in live.values())
