"""ESC (arXiv 2603.08173): fit each scale to its layer, then all of them to the final output."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from quant_bisect.calib.evolution import Evolution
from quant_bisect.calib.journal import Journal
from quant_bisect.calib.layerwise import Error, Fit, LayerError, fit_encoding
from quant_bisect.calib.readings import Reading, read_groups
from quant_bisect.graph.encoding import Encoding
from quant_bisect.graph.groups import Group
from quant_bisect.graph.model import Graph
from quant_bisect.graph.recipe import UNCHANGED, Recipe
from quant_bisect.metrics import Array
from quant_bisect.metrics.objective import Losses
from quant_bisect.metrics.paired import standard_error
from quant_bisect.progress import Progress
from quant_bisect.runtime.evaluator import Evaluator
from quant_bisect.runtime.reference import Case

SHORTLIST = 22
"""Groups with the largest local error, whose damage is then measured by switching them off."""
DIMENSIONS = 14
SIGMA = 0.4
"""The first step size, in the logarithm of the scale."""
HARMLESS_LOSS = 0.005
"""A model this good is changed only for a clear and consistent gain."""
LEAST_GAIN, CLEAR_GAIN = 0.02, 0.2
"""Shares of the validation loss. A gain between them is kept if it is consistent over samples."""
_TIED = 1e-9


class Step(Enum):
    BEFORE = "before"
    CONVERTED = "converted"
    MSE = "mse"
    CMA_ES = "cma-es"


@dataclass(frozen=True, eq=False)
class Proposal:
    step: Step
    recipe: Recipe
    losses: Losses
    """On each of the samples that choose."""
    kept: bool = True

    @property
    def loss(self) -> float:
        return float(self.losses.total.mean())

    @property
    def distance(self) -> float:
        """The same as the loss, unless the objective is a task metric."""
        return float(self.losses.distances.mean())


class Esc:
    """The stages of one recalibration. After any of them, `best` is the recipe to save.

    Ctrl-C ends a stage early: what it has found is proposed, and `interrupted` is set.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        fit: Sequence[Case],
        choose: Sequence[Case],
        *,
        batch: int,
        seed: int,
        journal: Journal,
        progress: Progress,
    ) -> None:
        self._evaluator, self._fit, self._choose = evaluator, fit, choose
        self._batch, self._seed = min(batch, len(fit)), seed
        self._journal, self._progress = journal, progress
        self._fits: dict[Group, Fit] = {}
        self.interrupted = False
        self.generations: list[tuple[float, ...]] = []
        self.searched: Sequence[Group] = ()
        self.proposals = [
            Proposal(Step.BEFORE, UNCHANGED, self._losses("before", [UNCHANGED], choose).row(0))
        ]

    @property
    def best(self) -> Proposal:
        return [proposal for proposal in self.proposals if proposal.kept][-1]

    def remaining_without(self, key: str, groups: Sequence[Group]) -> float:
        """The share of the original distance that is left when these quantizers are off."""
        recipe = UNCHANGED.switching_off(q for group in groups for q in group.members)
        left = self._losses(key, [recipe], self._choose).distances
        return float(left.mean()) / self.proposals[0].distance

    def run(
        self,
        conversion: Recipe,
        converted: Sequence[Group],
        chosen: Sequence[Group],
        evaluations: int,
    ) -> None:
        """A target's `conversion` is adopted whatever it costs, with its groups fitted again."""
        if conversion.edits:
            options = [conversion, *self._refitted(conversion, converted)]
            self._propose(Step.CONVERTED, options, required=True)
        if not self.interrupted:
            self._propose(Step.MSE, self._refitted(self.best.recipe, chosen))
        if evaluations and not self.interrupted:
            self._evolve(chosen, evaluations)

    def _evolve(self, groups: Sequence[Group], evaluations: int) -> None:
        """Scale the most damaging grids about their zero points. Each generation is scored on the
        next few samples, so that the search cannot learn any of them."""
        twin, base, evolution = self._evaluator.pair.twin, self.best.recipe, None
        self._evaluator.rebase(base)
        with self._interruptible():
            self.searched = self._most_damaging(groups)
            evolution = Evolution(len(self.searched), SIGMA, self._seed)
            generations = max(1, evaluations // evolution.population)
            self._progress.stage("Searching with CMA-ES", generations * evolution.population)
            for generation in range(generations):
                recipes = [_scaled(twin, base, self.searched, x) for x in evolution.ask()]
                losses = self._losses(f"generation {generation}", recipes, self._cases(generation))
                self.generations.append(tuple(losses.total.mean(axis=1).tolist()))
                evolution.tell(self.generations[-1])
                self._progress.advance(len(recipes))
        if evolution and self.generations:
            self._propose(Step.CMA_ES, [_scaled(twin, base, self.searched, evolution.mean)])

    def _refitted(self, base: Recipe, groups: Sequence[Group]) -> list[Recipe]:
        """One recipe for each way of summing the layers' errors."""
        with self._interruptible():
            self._fit_groups(base, [group for group in groups if group not in self._fits])
        fits = [(group, self._fits[group]) for group in groups if group in self._fits]
        return [
            base.then(edit for group, fit in fits for edit in group.set_to(fit.encodings[way]))
            for way in range(len(Error._fields))
        ]

    def _fit_groups(self, base: Recipe, groups: Sequence[Group]) -> None:
        runtime, pair, known = self._evaluator.runtime, self._evaluator.pair, self._journal.entries

        def fit(job: tuple[Group, list[Reading]]) -> tuple[str, object]:
            group, readings = job
            error = LayerError(runtime, pair.twin, readings)
            found = fit_encoding(error, _encoding(base, group), readings, group.clip)
            self._progress.advance()
            return f"fit {group.name}", _pack(found)

        fresh = [group for group in groups if f"fit {group.name}" not in known]
        try:
            if fresh:
                self._progress.stage("Fitting scales to their layers", len(fresh))
                feeds = [case.feed for case in self._fit]
                for ready in read_groups(runtime, pair, base, fresh, feeds, self._seed):
                    self._journal.record(dict(runtime.map(fit, ready)))
        finally:
            for group in groups:
                if packed := known.get(f"fit {group.name}"):
                    self._fits[group] = _unpack(packed, _encoding(base, group))

    def _most_damaging(self, groups: Sequence[Group]) -> list[Group]:
        """Local error only shortlists: it ranks the effect on the output too loosely to decide."""
        base = self.best.recipe

        def local_error(group: Group) -> float:
            fit = self._fits.get(group)
            return fit.error_of(_encoding(base, group)).by_token if fit else 0.0

        shortlist = sorted(groups, key=local_error, reverse=True)[:SHORTLIST]
        if len(shortlist) <= DIMENSIONS:
            return shortlist
        self._progress.stage("Finding the most damaging quantizers")
        recipes = [base.switching_off(group.members) for group in shortlist]
        order = np.argsort(
            self._losses("damage", recipes, self._cases(0)).total.mean(axis=1), kind="stable"
        )
        return [shortlist[place] for place in order[:DIMENSIONS]]

    def _propose(self, step: Step, recipes: Sequence[Recipe], *, required: bool = False) -> None:
        self._progress.stage("Validating")
        key = "" if self.interrupted else step.value
        losses = self._losses(key, recipes, self._choose)
        best = int(losses.total.mean(axis=1).argmin())
        kept = required or _is_gain(self.best.losses, losses.row(best))
        self.proposals.append(Proposal(step, recipes[best], losses.row(best), kept))

    def _losses(self, key: str, recipes: Sequence[Recipe], cases: Sequence[Case]) -> Losses:
        """Measured once under each key. An empty key is not journalled."""
        if key in self._journal.entries:
            return Losses(*np.array(self._journal.entries[key]))
        losses = self._evaluator.measure(recipes, cases)
        self._journal.record({key: np.array(losses).tolist()} if key else {})
        return losses

    def _cases(self, turn: int) -> list[Case]:
        return [self._fit[(turn * self._batch + i) % len(self._fit)] for i in range(self._batch)]

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.interrupted = True


def _is_gain(before: Losses, after: Losses) -> bool:
    """The task metric decides, unless it is tied or gains less than its noise."""
    gains = before.drops - after.drops
    if gains.mean() < -_TIED or gains.mean() > standard_error(gains) + _TIED:
        return bool(gains.mean() > 0)
    return _is_nearer(before.distances, after.distances)


def _is_nearer(before: Array, after: Array) -> bool:
    """Any change of scale reshuffles the rounding, so a small gain on a few samples may be luck."""
    gains = before - after
    noise = 2 * standard_error(gains)
    needed = np.clip(noise, LEAST_GAIN * before.mean(), CLEAR_GAIN * before.mean())
    if before.mean() < HARMLESS_LOSS:
        needed = max(noise, CLEAR_GAIN * before.mean()) if len(gains) > 3 else np.inf
    return bool(gains.mean() > needed)


def _encoding(recipe: Recipe, group: Group) -> Encoding:
    encoding = recipe.encoding(group.members[0])
    assert encoding is not None
    return encoding


def _is_one_row(graph: Graph, group: Group) -> bool:
    """Then a few samples cannot show what a narrower range would clip, so it is only widened."""
    known = graph.types.get(group.members[0].tensor)
    sizes = [dim.dim_value for dim in known.tensor_type.shape.dim] if known else []
    return bool(sizes) and sum(size != 1 for size in sizes[1:]) <= 1 and sizes[0] <= 1


def _scaled(graph: Graph, base: Recipe, groups: Sequence[Group], logarithms: Array) -> Recipe:
    """A grid that stands in for a Clip is never widened past it."""
    edits = []
    for group, logarithm in zip(groups, logarithms, strict=True):
        old = _encoding(base, group)
        factor = float(np.exp(np.clip(logarithm, 0 if _is_one_row(graph, group) else -5, 5)))
        new = old.with_scale(old.scale.astype(float) * factor)
        edits += group.set_to(
            new if new.enforces(group.clip) or not old.enforces(group.clip) else old
        )
    return base.then(edits)


def _pack(fit: Fit) -> object:
    grids = [[encoding.scale.item(), encoding.zero_point.item()] for encoding in fit.encodings]
    return [grids, [*fit.errors, fit.old_error]]


def _unpack(packed: Sequence[Sequence[Sequence[float]]], like: Encoding) -> Fit:
    grids, (*errors, old_error) = packed
    encodings = [
        replace(
            like,
            scale=np.full_like(like.scale, scale),
            zero_point=np.full_like(like.zero_point, zero),
        )
        for scale, zero in grids
    ]
    return Fit(encodings, [Error(*error) for error in errors], Error(*old_error))
