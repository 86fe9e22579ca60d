"""Score recipes on samples, running only what an edit can change."""

from collections import OrderedDict
from collections.abc import Sequence
from threading import Lock

from quant_bisect.graph.pair import Pair
from quant_bisect.graph.recipe import UNCHANGED, Recipe
from quant_bisect.graph.segments import cut
from quant_bisect.metrics import Array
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
        self._boundaries = _Boundaries(memory)
        self.runs = 0
        """How many times a recipe was measured on a case."""

    def rebase(self, recipe: Recipe) -> None:
        """Make trials near this recipe cheap."""
        base = self._base.edited(recipe)
        self._boundaries.forget_after(base.shared_with(self._base))
        self._base = base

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
        """
        self.runs += len(recipes) * len(cases)
        whole = len(recipes) - len(recipes) % self.runtime.lanes
        shared = {row: self._base.edited(recipes[row]) for row in range(whole, len(recipes))}
        jobs = [(row, range(len(cases))) for row in range(whole)]
        jobs += [(row, range(column, column + 1)) for row in shared for column in range(len(cases))]

        def judge(job: tuple[int, range]) -> list[Judgement]:
            row, columns = job
            chain = shared.get(row) or self._base.edited(recipes[row])
            chosen = (cases[column] for column in columns)
            return [self.objective.judge(case.reference, self._run(chain, case)) for case in chosen]

        found: list[list[Judgement]] = [[] for _ in recipes]
        for (row, _), judged in zip(jobs, self.runtime.map(judge, jobs), strict=True):
            found[row] += judged
        return self.objective.losses([case.reference for case in cases], found)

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


class _Boundaries:
    """The base's live tensors before a step, for a case. The least recently used go first."""

    def __init__(self, limit: int) -> None:
        self._limit, self._size, self._lock = limit, 0, Lock()
        self._kept: OrderedDict[tuple[Case, int], Live] = OrderedDict()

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
