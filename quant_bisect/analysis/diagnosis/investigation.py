"""The steps of a diagnosis, cheapest first. Each works on the model as the earlier ones left it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from quant_bisect.analysis.diagnosis import mismatch
from quant_bisect.analysis.diagnosis.bisection import Bisection, Part
from quant_bisect.analysis.diagnosis.conviction import Charge, accused, standing_out
from quant_bisect.analysis.diagnosis.degenerate import degenerate_faults
from quant_bisect.analysis.diagnosis.evidence import explain
from quant_bisect.analysis.diagnosis.findings import Cause, Evidence, Fault, curing
from quant_bisect.analysis.diagnosis.screening import screen
from quant_bisect.analysis.diagnosis.suspects import Suspect, activation_suspects, weight_suspects
from quant_bisect.graph.groups import find_groups
from quant_bisect.graph.model import Quantizer
from quant_bisect.graph.pair import Pair
from quant_bisect.graph.recipe import UNCHANGED, Recipe
from quant_bisect.metrics.objective import Objective
from quant_bisect.metrics.paired import standard_error
from quant_bisect.progress import Progress
from quant_bisect.runtime.evaluator import Evaluator
from quant_bisect.runtime.reference import Case
from quant_bisect.runtime.sessions import Runtime

NEGLIGIBLE_LOSS = 0.01
"""Below this, nothing is searched for."""
HEALTHY_LOSS = 0.02
FEWEST_TRIALS, MOST_TRIALS = 24, 200
TRIAL_WORK = 2e9
"""Small models get more trials: as many as move this many values."""
TOGETHER = 4
"""If the innocent do this many times more harm together than apart, they are searched again."""
RUINED_CHANNELS = 0.15
_SAME_GRAPH = 1e-5
_CONSEQUENCES = (Cause.CLIPPING, Cause.DATA_MISMATCH, Cause.ACCUMULATED_ROUNDING)

Measure = Callable[[Sequence[Sequence[Quantizer]]], Sequence[float]]
"""The damage of each set of quantizers."""


@dataclass(frozen=True)
class Trial:
    """One set that a bisection tried."""

    search: str
    quantizers: int
    damage: float


@dataclass(frozen=True)
class Report:
    faults: Sequence[Fault]
    """Worst first."""
    suspects: Sequence[Suspect] = ()
    trials: Sequence[Trial] = ()
    runs: int = 0
    """How many recipes were measured in all."""
    notices: Sequence[str] = ()


class Investigation:
    """Call `run` once. Trials use the literal graph, so that fusions cannot change between them.

    A task metric moves in steps, and a few samples seldom show one. So the objective's distance
    leads, and the metric is searched for whatever loss in it that leaves.
    """

    def __init__(
        self,
        runtime: Runtime,
        pair: Pair,
        objective: Objective,
        *,
        memory: int,
        seed: int,
        progress: Progress,
    ) -> None:
        self._runtime, self._pair, self._seed, self._progress = runtime, pair, seed, progress
        self._objective, self._memory = objective, memory
        self._evaluator = Evaluator(runtime, pair, objective.smooth, memory, literal=True)
        self._faults = list(degenerate_faults(pair))
        self._cases: Sequence[Case] = ()
        self._budget = FEWEST_TRIALS
        self._all_off = UNCHANGED.switching_off(pair.twin.quantizers.values())
        self._all_off_loss: float | None = None
        self._suspects: Sequence[Suspect] = ()
        self._trials: list[Trial] = []
        self._runs = 0

    def run(self, cases: Sequence[Case], batch: int) -> Report:
        """All the cases are screened, and the worst `batch` are tried."""
        runtime, pair = self._runtime, self._pair
        self._progress.stage("Checking the graph")
        sound = curing(self._faults)
        shipped = Evaluator(runtime, pair, self._evaluator.objective, 0).losses([sound], cases)[0]
        worst = np.argsort(-shipped, kind="stable")[:batch]
        self._cases = [cases[place] for place in worst]
        self._weigh_degenerate()

        self._progress.stage("Screening the quantizers", len(cases))
        groups = [group for group in find_groups(pair.twin) if sound.encoding(group.members[0])]
        feeds = [case.feed for case in cases]
        seen = screen(runtime, pair, sound, groups, feeds, self._seed, self._progress)
        self._suspects = activation_suspects(pair, groups, seen)
        work = len(self._cases) * (seen.volume + pair.twin.storage.path.stat().st_size)
        self._budget = int(np.clip(TRIAL_WORK / work, FEWEST_TRIALS, MOST_TRIALS))

        if mismatch.visible_differences(pair):
            self._compare_graphs(_SAME_GRAPH)
        if shipped.mean() >= NEGLIGIBLE_LOSS:
            loss, healthy = float(shipped[worst].mean()), bool(shipped.mean() < HEALTHY_LOSS)
            found = self._search(loss)
            self._faults += self._notable(found, cases, loss, healthy=healthy)
        notices = []
        if fault := mismatch.saturation(
            self._evaluator, curing(self._faults), seen.saturation, self._cases
        ):
            others = [other for other in self._faults if other.cause is not fault.cause]
            widespread = max(s.share for s in seen.saturation.values()) >= mismatch.WIDESPREAD
            if widespread or len(others) < len(self._faults):
                self._faults = [*others, fault]
            else:
                notices.append(f"{fault.evidence.text} If you deploy on one, use 7-bit weights.")
        self._faults = self._faults or self._ruined_channels()
        if self._objective.by_task:
            self._search_by_task(cases)
        faults = sorted(self._faults, key=lambda fault: (not fault.by_task, -(fault.damage or 0)))
        return Report(faults, self._suspects, self._trials, self._runs, notices)

    def _search_by_task(self, cases: Sequence[Case]) -> None:
        """If the metric still loses more than its noise, with all that was found switched off."""
        runtime, pair, known = self._runtime, self._pair, list(self._faults)
        if any(fault.cause is Cause.GRAPH_MISMATCH for fault in known):
            return
        self._progress.stage(f"Measuring {self._objective.name}")
        lost = Evaluator(runtime, pair, self._objective, 0).losses([curing(known)], cases)[0]
        if lost.mean() < max(NEGLIGIBLE_LOSS, 2 * standard_error(lost)):
            return
        self._evaluator = Evaluator(runtime, pair, self._objective, self._memory, literal=True)
        self._cases, self._all_off_loss = cases, None
        found = self._search(float(lost.mean()))
        causes = {fault.cause for fault in known}
        new = [
            f for f in self._faults[len(known) :] + found if f.quantizers or f.cause not in causes
        ]
        self._faults = known + [replace(fault, by_task=True) for fault in new]

    def _search(self, shipped: float) -> list[Fault]:
        """The faults of quantizers. A mismatch that turns up on the way is recorded at once."""
        pair, recipe = self._pair, curing(self._faults)
        unrounded = recipe.switching_off(pair.twin.activations)
        literal, by_weights = self._losses([recipe, unrounded])
        if (gap := shipped - literal) > max(mismatch.LEAST_RUNTIME_DAMAGE, literal):
            self._faults.append(
                mismatch.fusion_mismatch(self._runtime, pair, recipe, self._cases[0], gap)
            )
        activations = [s for s in self._suspects if recipe.encoding(s.witness)]
        suspects, parts = list(activations), []
        if by_weights >= NEGLIGIBLE_LOSS:
            self._compare_graphs(max(NEGLIGIBLE_LOSS, by_weights / 4))
            weights = list(
                weight_suspects(
                    pair, filter(recipe.encoding, pair.twin.quantizers.values()), self._seed
                )
            )
            suspects += weights
            parts += self._bisect("the weights", weights, self._only_on(self._all_off))
        parts += self._bisect(
            "the activations", activations, self._only_on(_without(unrounded, accused(parts)))
        )

        charges, floor = accused(parts), self._all_off_loss or 0.0
        left = self._evaluator.losses([_without(recipe, charges)], self._cases)[0]
        leftover = float(left.mean())
        explained = sum(part.damage for part in parts) - sum(charge.damage for charge in charges)
        explained += by_weights * (by_weights < NEGLIGIBLE_LOSS)
        if np.median(left) - floor > max(HEALTHY_LOSS, TOGETHER * explained):
            rest = [s for s in suspects if all(s not in charge.suspects for charge in charges)]
            measure = self._all_but(_without(recipe, charges), leftover)
            charges += accused(self._bisect("what harms only together", rest, measure))
            leftover = self._losses([_without(recipe, charges)])[0]

        kept = standing_out(charges, max(leftover - floor, 0))
        if _without(UNCHANGED, kept).by_name != _without(UNCHANGED, charges).by_name:
            leftover = self._losses([_without(recipe, kept)])[0]
        found = [explain(pair, charge) for charge in kept]
        if leftover - floor >= HEALTHY_LOSS:
            found.append(self._accumulated(leftover - floor))
        return found

    def _notable(
        self, found: Sequence[Fault], cases: Sequence[Case], shipped: float, *, healthy: bool
    ) -> list[Fault]:
        """Not what follows from a changed graph, nor plain rounding that tipped one close decision.
        In a healthy model, only a clear culprit."""
        if any(fault.cause is Cause.GRAPH_MISMATCH for fault in self._faults):
            found = [fault for fault in found if fault.cause not in _CONSEQUENCES]
        named = [fault for fault in found if fault.cause is not Cause.ACCUMULATED_ROUNDING]
        if healthy:
            return [f for f in named if (f.damage or 0) >= max(shipped / 2, NEGLIGIBLE_LOSS)]
        if len(named) < len(found) and len(self._cases) > 2:
            recipe = curing([*self._faults, *named])
            if np.median(self._evaluator.losses([recipe], cases)) < NEGLIGIBLE_LOSS / 2:
                return named
        return list(found)

    def _compare_graphs(self, tolerance: float) -> None:
        if self._all_off_loss is None:
            self._all_off_loss = loss = self._losses([self._all_off])[0]
            if loss >= tolerance:
                case = self._cases[0]
                self._faults.append(
                    mismatch.graph_mismatch(self._runtime, self._pair, self._all_off, case, loss)
                )

    def _bisect(self, title: str, suspects: Sequence[Suspect], measure: Measure) -> list[Part]:
        bisection, spent = Bisection(suspects, thorough=self._budget > 2 * FEWEST_TRIALS), 0
        self._progress.stage(f"Bisecting {title}", self._budget)
        while spent < self._budget and (sets := bisection.ask()):
            quantizers = [[q for s in chosen for q in s.quantizers] for chosen in sets]
            bisection.tell(damages := measure(quantizers))
            self._trials += map(partial(Trial, title), map(len, quantizers), damages)
            spent += len(sets)
            self._progress.advance(len(sets))
        return bisection.parts

    def _only_on(self, none_on: Recipe) -> Measure:
        """A set's damage is how far switching it on moves the outputs."""
        self._evaluator.rebase(none_on)

        def rebased(case: Case) -> Case:
            found, scored = self._evaluator.outputs(none_on, case), len(case.reference.outputs)
            return Case(
                case.feed, replace(case.reference, outputs=found[:scored], discrete=found[scored:])
            )

        def switched_on(quantizers: Sequence[Quantizer]) -> Recipe:
            names = {quantizer.name for quantizer in quantizers}
            return Recipe(tuple(edit for edit in none_on.edits if edit.name not in names))

        cases = list(self._runtime.map(rebased, self._cases))
        return lambda sets: self._losses([switched_on(chosen) for chosen in sets], cases)

    def _all_but(self, all_on: Recipe, loss: float) -> Measure:
        """A set's damage is how much of `loss` goes when it is switched off."""
        self._evaluator.rebase(all_on)
        return lambda sets: [
            loss - left for left in self._losses([all_on.switching_off(s) for s in sets])
        ]

    def _ruined_channels(self) -> list[Fault]:
        """Small output channels can be wiped out by a last layer's weight at next to no loss."""
        pair, flow = self._pair, self._pair.twin_flow
        depths = {flow.depth.get(pair.twin.source(probe.twin)) for probe in pair.finals}
        last = (name for layer, name in flow.weights.items() if flow.depth[layer.output] in depths)
        weights = [pair.twin.behind[name] for name in last if name in pair.twin.behind]
        ruined = [
            suspect
            for suspect in weight_suspects(pair, weights, self._seed)
            if suspect.symptom is Cause.WEIGHT_GRANULARITY and suspect.error > RUINED_CHANNELS
        ]
        damages = self._only_on(self._all_off)([s.quantizers for s in ruined]) if ruined else []
        return [
            explain(pair, Charge(Cause.WEIGHT_GRANULARITY, (suspect,), damage))
            for suspect, damage in zip(ruined, damages, strict=True)
        ]

    def _weigh_degenerate(self) -> None:
        """They are faults whatever they do on this data. What they do decides their order."""
        alone = [curing(self._faults, but=fault) for fault in self._faults]
        if alone:
            *losses, cured = self._losses([*alone, curing(self._faults)])
            weighed = zip(self._faults, losses, strict=True)
            self._faults = [replace(fault, damage=max(loss - cured, 0)) for fault, loss in weighed]

    def _accumulated(self, leftover: float) -> Fault:
        quantizers = self._pair.twin.quantizers.values()
        bits = min(
            (
                (most - least).bit_length()
                for least, most in (q.encoding.limits for q in quantizers)
            ),
            default=0,
        )
        text = (
            f"No culprit stands out in this part of the error. It adds up over "
            f"{len(quantizers)} quantizers, of {bits} bits and more."
        )
        return Fault(Cause.ACCUMULATED_ROUNDING, Evidence(text, {"bits": bits}), damage=leftover)

    def _losses(self, recipes: Sequence[Recipe], cases: Sequence[Case] = ()) -> list[float]:
        self._runs += len(recipes)
        return list(self._evaluator.losses(recipes, cases or self._cases).mean(axis=1).tolist())


def _without(recipe: Recipe, charges: Sequence[Charge]) -> Recipe:
    return recipe.switching_off(q for charge in charges for q in charge.quantizers)
