"""The steps of a diagnosis, cheapest first. Each works on the model as the earlier ones left it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quant_bisect.analysis.diagnosis import mismatch
from quant_bisect.analysis.diagnosis.bisection import Bisection
from quant_bisect.analysis.diagnosis.conviction import Charge, accused, standing_out
from quant_bisect.analysis.diagnosis.degenerate import degenerate_faults
from quant_bisect.analysis.diagnosis.evidence import explain
from quant_bisect.analysis.diagnosis.findings import Cause, Evidence, Fault
from quant_bisect.analysis.diagnosis.screening import screen
from quant_bisect.analysis.diagnosis.suspects import Suspect, activation_suspects, weight_suspects
from quant_bisect.graph.groups import find_groups
from quant_bisect.graph.pair import Pair
from quant_bisect.graph.recipe import UNCHANGED, Recipe
from quant_bisect.metrics.objective import Objective, Reference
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
_CONSEQUENCES = (Cause.CLIPPING, Cause.DATA_MISMATCH, Cause.ACCUMULATED_ROUNDING)


class Investigation:
    """Call `run` once. Trials use the literal graph, so that fusions cannot change between them."""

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
        self._evaluator = Evaluator(runtime, pair, objective, memory, literal=True)
        self._faults = list(degenerate_faults(pair))
        self._cases: Sequence[Case] = ()
        self._budget = FEWEST_TRIALS
        self.suspects: Sequence[Suspect] = ()
        self.trials = 0

    def run(self, cases: Sequence[Case], batch: int) -> list[Fault]:
        """The faults, worst first. All the cases are screened, and the worst `batch` are tried."""
        runtime, pair = self._runtime, self._pair
        self._progress.stage("Checking the graph")
        shipped = Evaluator(runtime, pair, self._evaluator.objective, 0).losses(
            [self._cured()], cases
        )[0]
        worst = np.argsort(-shipped, kind="stable")[:batch]
        self._cases = [cases[place] for place in worst]
        self._weigh_degenerate()

        self._progress.stage("Screening the quantizers", len(cases))
        groups = [
            group for group in find_groups(pair.twin) if self._cured().encoding(group.members[0])
        ]
        feeds = [case.feed for case in cases]
        seen = screen(runtime, pair, self._cured(), groups, feeds, self._seed, self._progress)
        self.suspects = activation_suspects(pair, groups, seen)
        work = len(self._cases) * (seen.volume + pair.twin.storage.path.stat().st_size)
        self._budget = int(np.clip(TRIAL_WORK / work, FEWEST_TRIALS, MOST_TRIALS))

        if shipped.mean() >= NEGLIGIBLE_LOSS:
            self._search(float(shipped[worst].mean()), healthy=shipped.mean() < HEALTHY_LOSS)
        if fault := mismatch.saturation(
            self._evaluator, self._cured(), seen.saturation, self._cases
        ):
            self._faults = [f for f in self._faults if f.cause is not fault.cause] + [fault]
        return sorted(self._faults, key=lambda fault: -(fault.damage or 0))

    def _search(self, shipped: float, *, healthy: bool) -> None:
        pair, known = self._pair, len(self._faults)
        unrounded = self._cured().switching_off(pair.twin.activations)
        literal, by_weights = self._losses([self._cured(), unrounded])
        if shipped - literal > max(mismatch.LEAST_RUNTIME_DAMAGE, literal):
            fault = mismatch.fusion_mismatch(
                self._runtime, pair, self._cured(), self._cases[0], shipped - literal
            )
            self._faults.append(fault)
        charges, floor = [], 0.0
        if by_weights >= NEGLIGIBLE_LOSS:
            all_off = unrounded.switching_off(pair.twin.quantizers.values())
            if (floor := self._losses([all_off])[0]) >= max(NEGLIGIBLE_LOSS, by_weights / 4):
                self._faults.append(
                    mismatch.graph_mismatch(self._runtime, pair, all_off, self._cases[0], floor)
                )
            weights = [
                s for s in weight_suspects(pair, self._seed) if self._cured().encoding(s.witness)
            ]
            charges += self._bisect("weights", weights, all_off)
        charges += self._bisect("activations", self.suspects, _without(unrounded, charges))

        self._progress.stage("Switching the guilty off")
        leftover = self._losses([_without(self._cured(), charges)])[0] if charges else literal
        kept = standing_out(sorted(charges, key=lambda c: -c.damage), max(leftover - floor, 0))
        if _without(UNCHANGED, kept).by_name != _without(UNCHANGED, charges).by_name:
            leftover = self._losses([_without(self._cured(), kept)])[0]
        found = [explain(pair, charge) for charge in kept]
        if leftover - floor >= HEALTHY_LOSS:
            found.append(self._accumulated(leftover - floor))
        if any(fault.cause is Cause.GRAPH_MISMATCH for fault in self._faults[known:]):
            found = [fault for fault in found if fault.cause not in _CONSEQUENCES]
        if healthy:
            clear = (f for f in found if f.cause is not Cause.ACCUMULATED_ROUNDING)
            found = [
                fault for fault in clear if (fault.damage or 0) >= max(shipped / 2, NEGLIGIBLE_LOSS)
            ]
        self._faults += found

    def _bisect(self, title: str, suspects: Sequence[Suspect], none_on: Recipe) -> list[Charge]:
        """A set's damage is how far it moves the outputs from those of `none_on`."""
        evaluator = self._evaluator
        evaluator.rebase(none_on)

        def rebased(case: Case) -> Case:
            return Case(case.feed, Reference(evaluator.outputs(none_on, case), case.reference.keys))

        cases = list(self._runtime.map(rebased, self._cases)) if suspects else []
        bisection, spent = Bisection(suspects, thorough=self._budget > 2 * FEWEST_TRIALS), 0
        self._progress.stage(f"Bisecting the {title}", self._budget)
        while spent < self._budget and (sets := bisection.ask()):
            names = ({q.name for suspect in chosen for q in suspect.quantizers} for chosen in sets)
            recipes = [Recipe(tuple(e for e in none_on.edits if e.name not in on)) for on in names]
            bisection.tell(evaluator.losses(recipes, cases).mean(axis=1).tolist())
            spent += len(sets)
            self._progress.advance(len(sets))
        self.trials += spent
        return accused(bisection.parts)

    def _weigh_degenerate(self) -> None:
        """They are faults whatever they do on this data. What they do decides their order."""
        alone = [self._cured(but=fault) for fault in self._faults]
        if alone:
            *losses, cured = self._losses([*alone, self._cured()])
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

    def _cured(self, but: Fault | None = None) -> Recipe:
        """With the quantizers of the faults so far off."""
        return UNCHANGED.switching_off(
            q for f in self._faults if f is not but for q in f.quantizers
        )

    def _losses(self, recipes: Sequence[Recipe]) -> list[float]:
        self.trials += len(recipes)
        return list(self._evaluator.losses(recipes, self._cases).mean(axis=1).tolist())


def _without(recipe: Recipe, charges: Sequence[Charge]) -> Recipe:
    return recipe.switching_off(q for charge in charges for q in charge.quantizers)
