"""ESC (arXiv 2603.08173): fit each scale to its layer, then all of them to the final output."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial

import numpy as np

from quant_bisect.calib.blending import blended
from quant_bisect.calib.journal import Journal
from quant_bisect.calib.layerwise import Error, Fit, LayerError, fit_encoding
from quant_bisect.calib.readings import Reading, read_groups
from quant_bisect.calib.remedies import by_family
from quant_bisect.calib.search import DIMENSIONS, LEAST_GAIN, Search, Strategy, first_heat, is_gain
from quant_bisect.graph.encoding import Encoding
from quant_bisect.graph.groups import Group
from quant_bisect.graph.model import Graph
from quant_bisect.graph.recipe import UNCHANGED, Recipe
from quant_bisect.metrics import Array
from quant_bisect.metrics.objective import Losses
from quant_bisect.progress import Progress
from quant_bisect.runtime.evaluator import Evaluator
from quant_bisect.runtime.reference import Case

SHORTLIST = 22
"""Groups with the largest local error, whose damage is then measured by switching them off."""
GAIN_IN_FEATURES = 0.1
"""A smaller one can come of clipping rare large values, which costs a task more than it shows."""


class Step(Enum):
    BEFORE = "before"
    CONVERTED = "converted"
    CALIBRATED = "calibrated"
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
        rivals: Sequence[Recipe] = (),
    ) -> None:
        """A target's `conversion` is adopted whatever it costs, with its groups fitted again. The
        search starts from the grids of the `rivals` where those do better than the fitted ones."""
        if conversion.edits:
            options = [conversion, *self._refitted(conversion, converted)]
            self._propose(Step.CONVERTED, options, required=True)
        if not self.interrupted:
            starts = self._refitted(self.best.recipe, chosen)
            self._propose(Step.MSE, [self._blend([*starts, *rivals], chosen)] if rivals else starts)
        if evaluations and not self.interrupted:
            self._evolve(chosen, evaluations)

    def adopt(self, recipe: Recipe) -> None:
        """The ranges of another calibrator, whatever they cost."""
        self._propose(Step.CALIBRATED, [recipe], required=True)

    def _blend(self, recipes: Sequence[Recipe], groups: Sequence[Group]) -> Recipe:
        self._progress.stage("Choosing a calibrator for each kind of tensor")
        flow = self._evaluator.pair.twin_flow
        families = by_family(flow, groups, lambda group: (q.tensor for q in group.members))
        objective = self._evaluator.objective
        decides = objective.by_task or all(layout.logits for layout in objective.layouts)
        least = LEAST_GAIN if decides else GAIN_IN_FEATURES
        return blended(recipes, families, self._losses, self._fit[: self._batch], least)

    def _evolve(self, groups: Sequence[Group], evaluations: int) -> None:
        """Scale the most damaging grids about their zero points."""
        twin, base, search = self._evaluator.pair.twin, self.best.recipe, None
        self._evaluator.rebase(base)
        with self._interruptible():
            self.searched = self._most_damaging(groups)
            search = Search(
                Strategy(),
                len(self.searched),
                partial(_scaled, twin, base, self.searched),
                self._losses,
                self._fit,
                batch=self._batch,
                seed=self._seed,
            )
            self.generations = search.generations
            generations = max(1, evaluations // search.population)
            self._progress.stage("Searching with CMA-ES", generations * search.population)
            for _ in range(generations):
                search.step()
                self._progress.advance(search.population)
        if search and self.generations:
            self._propose(Step.CMA_ES, [search.mean])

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
            self._losses("damage", recipes, self._fit[: first_heat(self._batch)]).total.mean(
                axis=1
            ),
            kind="stable",
        )
        return [shortlist[place] for place in order[:DIMENSIONS]]

    def _propose(self, step: Step, recipes: Sequence[Recipe], *, required: bool = False) -> None:
        self._progress.stage("Validating")
        key = "" if self.interrupted else step.value
        losses = self._losses(key, recipes, self._choose)
        best = int(losses.total.mean(axis=1).argmin())
        kept = required or is_gain(self.best.losses, losses.row(best))
        self.proposals.append(Proposal(step, recipes[best], losses.row(best), kept))

    def _losses(self, key: str, recipes: Sequence[Recipe], cases: Sequence[Case]) -> Losses:
        """Measured once under each key. An empty key is not journalled."""
        if key in self._journal.entries:
            return Losses(*np.array(self._journal.entries[key]))
        losses = self._evaluator.measure(recipes, cases)
        self._journal.record({key: np.array(losses).tolist()} if key else {})
        return losses

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.interrupted = True


def _encoding(recipe: Recipe, group: Group) -> Encoding:
    encoding = recipe.encoding(group.members[0])
    assert encoding is not None
    return encoding


def _is_one_row(graph: Graph, group: Group) -> bool:
    """Then a few samples cannot show what a narrower range would clip, so it is only widened."""
    known = graph.types.get(group.members[0].tensor)
    sizes = [dim.dim_value for dim in known.tensor_type.shape.dim] if known else []
    return bool(sizes) and sum(size != 1 for size in sizes[1:]) <= 1 and sizes[0] <= 1


def _scaled(graph: Graph, base: Recipe, groups: Sequence[Group], factors: Array) -> Recipe:
    edits = []
    for group, factor in zip(groups, factors.tolist(), strict=True):
        least = 1.0 if _is_one_row(graph, group) else 0.0
        edits += group.set_to(_encoding(base, group).stretched(max(factor, least), group.clip))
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
