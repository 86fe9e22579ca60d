"""Decide which quantizers to spare, by trials, and then tune the scales of the others."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from quant_bisect.analysis.gate.scoring import Scoring
from quant_bisect.analysis.gate.tally import Task
from quant_bisect.calib.goal import MARGIN, Goal
from quant_bisect.calib.remedies import Remedies, Scaled
from quant_bisect.calib.search import DIMENSIONS, Search, Strategy, is_gain
from quant_bisect.calib.survey import survey
from quant_bisect.graph.recipe import Recipe
from quant_bisect.metrics.embedding import Pool
from quant_bisect.progress import Progress
from quant_bisect.runtime.evaluator import Evaluator
from quant_bisect.runtime.reference import Case
from quant_bisect.targets.placement import Site

T = TypeVar("T")

_FINE_TUNING = Strategy(sigma=0.25)


@dataclass(frozen=True)
class Tuning:
    recipe: Recipe
    evaluations: int
    before: float
    after: float
    """The loss on the samples that choose."""
    kept: bool


@dataclass(frozen=True)
class Planner:
    evaluator: Evaluator
    fit: Sequence[Case]
    choose: Sequence[Case]
    batch: int
    seed: int
    progress: Progress

    @property
    def _every_case(self) -> list[Case]:
        return [*dict.fromkeys([*self.choose, *self.fit])]

    def damage(self, remedies: Remedies[T], trials: int) -> dict[T, float]:
        """By the objective's distance, which adds up where a task metric does not."""
        self.evaluator.rebase(remedies.only(()))
        return survey(
            remedies.families(),
            remedies.local_errors,
            lambda sets: self.distances([remedies.only(items) for items in sets]),
            trials,
            self.progress,
        )

    def distances(self, recipes: Sequence[Recipe]) -> list[float]:
        """On a batch, of samples that were not fitted if there are enough."""
        cases = self._every_case[: self.batch]
        return list(self.evaluator.measure(recipes, cases).distances.mean(axis=1).tolist())

    def fewest(self, remedies: Remedies[T], ranked: Sequence[T], goal: Goal) -> Sequence[T]:
        """The shortest beginning of `ranked` that meets the goal, or else all of it."""
        self.progress.stage("Looking for the least that meets the goal")
        low, high, count = 0, len(ranked), 0
        while low < high:
            met = self._meets(remedies.sparing(ranked[:count]), goal)
            low, high = (low, count) if met else (count + 1, high)
            count = (low + high) // 2
        return ranked[:high]

    def tuned(
        self, remedies: Scaled, spared: Sequence[Site], damage: Mapping[Site, float], until: float
    ) -> Tuning | None:
        """CMA-ES on the most damaging scales that are left, `until` this time on the clock."""
        relieved = remedies.relieved(spared)
        sites = sorted((s for s in damage if s not in relieved), key=lambda s: -damage[s])
        sites = sites[:DIMENSIONS]
        if not sites or time.monotonic() >= until:
            return None
        self.progress.stage("Searching with CMA-ES")
        base = remedies.sparing(spared)
        self.evaluator.rebase(base)
        search = Search(
            _FINE_TUNING,
            len(sites),
            lambda factors: remedies.rescaled(sites, factors).sparing(spared),
            lambda _, recipes, cases: self.evaluator.measure(recipes, cases),
            self.fit,
            batch=max(2, self.batch),
            seed=self.seed,
        )
        start, pace = time.monotonic(), 0.0
        while time.monotonic() + 2 * pace < until:
            search.step()
            pace = (time.monotonic() - start) / len(search.generations)
        losses = self.evaluator.measure([base, mean := search.mean], self.choose)
        kept = is_gain(losses.row(0), losses.row(1))
        before, after = losses.distances.mean(axis=1).tolist()
        count = len(search.generations) * search.population
        return Tuning(mean if kept else base, count, before, after, kept)

    def _meets(self, recipe: Recipe, goal: Goal) -> bool:
        """A task metric moves in steps, so it is judged on every sample at hand."""
        evaluator = self.evaluator
        evaluator.rebase(recipe)
        few = goal.max_drop is not None or len(self.choose) < 2 * self.batch
        cases = self._every_case if few else self.choose
        scoring = Scoring(evaluator.pair, Task.AUTO, Pool.MEAN, evaluator.objective)
        outputs = evaluator.runtime.map(lambda case: evaluator.outputs(recipe, case), cases)
        for sample, (case, found) in enumerate(zip(cases, outputs, strict=True)):
            scoring.add(sample, case.reference, found)
        scoring.finish(self.seed)
        return not any(goal.misses(scoring, MARGIN))
