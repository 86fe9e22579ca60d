"""The stages of `fix`, from a float model or from the user's quantized file, to a recipe."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import TypeVar

from quant_bisect.analysis.diagnosis.saturation import kernels_at_risk
from quant_bisect.calib.fitting import Fitted, Moves, Step, fit_design
from quant_bisect.calib.minimal import FewestEdits, in_order
from quant_bisect.calib.observer import Observer, reached
from quant_bisect.calib.planner import Planner
from quant_bisect.calib.remedies import FloatIslands, Remedies, Scaled, Widening
from quant_bisect.calib.whole import Whole
from quant_bisect.commands.bench import Bench
from quant_bisect.commands.criterion import Criterion
from quant_bisect.commands.effort import Effort
from quant_bisect.commands.plan import Gain, Plan, Spared, Wish
from quant_bisect.data import Feed
from quant_bisect.data.split import Split, fingerprint, size_of
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.layers import Layer, layers_of
from quant_bisect.graph.model import Node
from quant_bisect.graph.pair import Pair
from quant_bisect.graph.recipe import UNCHANGED
from quant_bisect.graph.work import Work, product_work
from quant_bisect.progress import Progress
from quant_bisect.runtime.evaluator import Evaluator
from quant_bisect.runtime.kernels import saturates
from quant_bisect.runtime.sessions import Runtime
from quant_bisect.targets import Target, npu, placement, tensorrt_rules

T = TypeVar("T")

TOKENS_IF_UNKNOWN = 256
TOO_COARSE = 5e-4
"""If 16 bits cost a model's decode more than this, it is left float."""


@dataclass(frozen=True)
class Repair:
    bench: Bench
    feeds: Sequence[Feed]
    """For the statistics."""
    wish: Wish
    effort: Effort
    work: Mapping[Node, Work]

    @classmethod
    def set_up(
        cls,
        runtime: Runtime,
        pair: Pair,
        criterion: Criterion,
        parts: Split,
        wish: Wish,
        progress: Progress,
    ) -> Repair:
        """A quick repair needs the float model's answers for only one batch of trials."""
        if not wish.minimal:
            layers_of(pair.twin_flow)
        thorough = wish.goal.given or wish.minimal or wish.deadline
        both = parts.fit if parts.choose is parts.fit else [*parts.choose, *parts.fit]
        start = time.monotonic()
        bench = Bench.set_up(
            runtime,
            pair,
            *((parts.fit, parts.choose) if thorough else (both, both)),
            least=1,
            batches=4 if thorough else 1,
            progress=progress,
            criterion=criterion,
            seed=wish.seed,
        )
        pace = (time.monotonic() - start) / len({*bench.fit, *bench.choose})
        spare = [] if parts.choose is parts.fit else parts.choose[len(bench.choose) :]
        feeds = [pair.for_twin(feed) for feed in (*parts.fit, *spare)]
        usual = sorted(feeds, key=size_of)[len(feeds) // 2]
        shapes = {name: value.shape for name, value in usual.items()}
        work = product_work(Flow(pair.twin, pair.twin.possible_branches), shapes)
        macs = sum(cost.macs or TOKENS_IF_UNKNOWN * cost.weights for cost in work.values())
        effort = Effort.of(macs, pace, wish.deadline)
        return cls(bench, feeds[: effort.samples], wish, effort, work)

    @cached_property
    def fingerprints(self) -> list[str]:
        return sorted({*self.bench.fingerprints, *map(fingerprint, self.feeds)})

    @cached_property
    def _flow(self) -> Flow:
        return reached(self.bench.runtime, self.bench.pair.twin, self.feeds)

    def plan(self, reserve: int) -> Plan:
        """A search leaves time for `reserve` passes."""
        return self._minimal() if self.wish.minimal else self._from_float(reserve)

    def _minimal(self) -> Plan:
        """Quantizers are tried as written, so that fusions cannot change between trials."""
        pair, tensorrt = self.bench.pair, self.wish.target is Target.TENSORRT
        required = tensorrt_rules.conversion(pair.twin) if tensorrt else UNCHANGED
        remedies = FewestEdits(self._observer(), required)
        damage = self._planner(literal=True).damage(remedies, self._trials(remedies))
        ranked = remedies.ranked(damage, thrifty=False)
        chosen = self._planner(literal=tensorrt).fewest(remedies, ranked, self.wish.goal)
        harm = {q: loss for change, loss in damage.items() for q in change.quantizers}
        edited = {q: change.remedy for change in in_order(chosen) for q in change.quantizers}
        spared = [
            Spared(pair.float_name(q), self._block(q.tensor, *q.outputs), edited[q], harm[q])
            for q in sorted(edited, key=lambda q: -harm[q])
        ]
        recipe = remedies.sparing(chosen)
        rounded = {name for name, q in pair.twin.behind.items() if recipe.encoding(q)}
        integer = [node for node in pair.twin_flow.operands if rounded.issuperset(node.inputs[:2])]
        risky = not {kernel.layer for kernel in kernels_at_risk(pair)}.isdisjoint(integer)
        return Plan(recipe, (), spared, integer, needs_vnni=risky and not tensorrt)

    def _from_float(self, reserve: int) -> Plan:
        flow, target = self._flow, self.wish.target
        layers, moves = layers_of(flow), Moves()
        if target is Target.NPU:
            moves = Moves(new_operators=False, integer_constants=True)
            where = npu.on_every_tensor(flow, layers, npu.NPU)
        elif target is Target.TENSORRT:
            where = placement.for_tensorrt(flow, layers)
        else:
            portable = self.wish.portable or saturates(self.bench.runtime)
            form = placement.PORTABLE if portable else placement.Form()
            where = placement.for_onnxruntime(flow, layers, form)
        fitted = fit_design(self._observer(), where, moves)
        planner = self._planner(literal=target is not Target.ORT)
        if target is not Target.NPU:
            islands = FloatIslands(fitted, self.work, by_work=target is Target.TENSORRT)
            plan, spared = self._spare(planner, islands, "float", reserve)
            kernels = islands.kernels(spared)
        else:
            whole = Whole(flow, fitted)
            tail = self._float_tail(planner, whole)
            kernels = [kernel for kernel in where.kernels if kernel not in tail]
            plan, spared = self._spare(planner, Widening(whole, kernels), "16-bit", reserve)
            nodes = [node for kernel in tail for node in kernel.nodes]
            wide, strange = whole.quantizers(kernels, spared), npu.unsupported(flow)
            plan = replace(plan, wide=wide, float_tail=nodes, unsupported=strange)
        gains = _local_gains(fitted, [kernel.layer for kernel in kernels if kernel.layer])
        integer = [node for kernel in kernels for node in kernel.nodes]
        risky = where.form == placement.Form()
        placed = {node for kernel in where.kernels for node in kernel.nodes}
        skipped = [node for node, work in self.work.items() if work.weights and node not in placed]
        return replace(
            plan, gains=[*gains, *plan.gains], integer=integer, skipped=skipped, needs_vnni=risky
        )

    def _spare(
        self, planner: Planner, remedies: Scaled, remedy: str, reserve: int
    ) -> tuple[Plan, Sequence[placement.Site]]:
        damage, goal = planner.damage(remedies, self._trials(remedies)), self.wish.goal
        spared: Sequence[placement.Site] = remedies.ranked(damage, thrifty=not goal.given)
        if goal.given:
            spared = planner.fewest(remedies, spared, goal)
        relieved = remedies.relieved(spared)
        total, removed = sum(damage.values()), sum(damage[site] for site in relieved)
        gains = [Gain("all quantized", total, False), Gain(remedy, total - removed, False)]
        listed = [Spared(s.name, self._block(*s.tensors), remedy, damage[s]) for s in relieved]
        listed.sort(key=lambda item: -item.damage)
        plan = Plan(remedies.sparing(spared), gains[: 1 + bool(spared)], listed)
        until = self.effort.search_until(reserve + 2 * len(planner.choose))
        if tuning := planner.tuned(remedies, spared, damage, until):
            error = plan.gains[-1].error * tuning.after / (tuning.before or 1)
            gains = [*plan.gains, Gain("cma-es", error, False, tuning.kept)]
            plan = replace(plan, recipe=tuning.recipe, gains=gains, evaluations=tuning.evaluations)
        return plan, spared

    def _float_tail(self, planner: Planner, whole: Whole) -> list[placement.Kernel]:
        tail = npu.decode_tail(whole.flow, whole.design.placement)
        wide = {site for kernel in tail for site in kernel.sites}
        return (
            tail if tail and planner.distances([whole.recipe(tail, wide)])[0] > TOO_COARSE else []
        )

    def _trials(self, remedies: Remedies[T]) -> int:
        return self.effort.trials(self.bench.batch, len(remedies.families()))

    def _observer(self) -> Observer:
        bench = self.bench
        return Observer(bench.runtime, self._flow, self.feeds, bench.seed, bench.progress)

    def _planner(self, *, literal: bool) -> Planner:
        bench = self.bench
        evaluator = Evaluator(
            bench.runtime, bench.pair, bench.objective, self.wish.memory, literal=literal
        )
        return Planner(evaluator, bench.fit, bench.choose, bench.batch, bench.seed, bench.progress)

    def _block(self, *names: str) -> str:
        pair = self.bench.pair
        blocks = (pair.block_of.get(pair.twin.source(name)) for name in names)
        return next((block.label for block in blocks if block), "")


def _local_gains(fitted: Fitted, layers: Sequence[Layer]) -> Iterator[Gain]:
    errors = defaultdict(list)
    for layer in layers:
        for step in Step:
            errors[step].append(fitted.steps[layer][step])
    return (Gain(step.value, fmean(found), True) for step, found in errors.items())
