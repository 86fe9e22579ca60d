"""What can be done for the quantizers that do the most harm, and what that costs on a target."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

from quant_bisect.calib.fitting import Fitted
from quant_bisect.calib.whole import Whole
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.model import Node
from quant_bisect.graph.recipe import UNCHANGED, AddQuantizer, Recipe
from quant_bisect.graph.residuals import find_residuals
from quant_bisect.graph.work import Work, share, weight_share
from quant_bisect.metrics import Array
from quant_bisect.targets.placement import Kernel, Site

T = TypeVar("T")

INTEGER_WEIGHTS, FEWEST_INTEGER_WEIGHTS = 0.9, 0.5
"""The share that runs in integers by default, and however high the goal."""
MOST_WIDE = 0.25
FLOAT_COST = 4
"""Of a multiply-accumulate, against one in 8 bits."""
BROKEN_CHAIN_COST = 8
"""More, for a float layer among integer ones: the tensors around it change layout and type."""
WORTHWHILE = 5
"""A remedy must remove this many times the share of the error that it adds to the time."""
ATTENTION_SHARE = 0.25
"""The most that quantized attention may add to the layers' error."""
UNHEALTHY = 0.012
"""While this much damage is left, any remedy that fits is worthwhile."""


class Cost(NamedTuple):
    time: float
    usual: bool
    """Whether the model is within the default limits."""
    possible: bool = True
    """Whether it still deserves to be called quantized."""


class Remedies(ABC, Generic[T]):
    """Items are quantizers, alone or in groups. To spare one is to apply the remedy to it."""

    SLOWEST: ClassVar[float] = 1.07
    """A healthy model is slowed by more than this only to halve its error."""

    @property
    @abstractmethod
    def local_errors(self) -> Mapping[T, float]:
        """For every item, in graph order."""

    @abstractmethod
    def only(self, items: Collection[T]) -> Recipe:
        """The model in which just these do harm."""

    @abstractmethod
    def sparing(self, items: Collection[T]) -> Recipe:
        """The model to save."""

    @abstractmethod
    def cost(self, spared: Collection[T]) -> Cost: ...

    @abstractmethod
    def families(self) -> list[list[T]]:
        """The items, in sets that tend to fail alike."""

    def relieved(self, spared: Collection[T]) -> Collection[T]:
        """The items that no longer do harm."""
        return spared

    def ruled_out(self, damage: Mapping[T, float]) -> list[T]:
        """What is spared by default, whatever time that takes."""
        return []

    def ranked(self, damage: Mapping[T, float], *, thrifty: bool) -> list[T]:
        """The most accuracy for the time first. If `thrifty`, only what is within the default
        limits and worth its time."""

        def gain(items: Collection[T]) -> float:
            return sum(damage[item] for item in self.relieved(items))

        chosen = self.ruled_out(damage) if thrifty else []
        total, start = sum(damage.values()), self.cost([]).time
        time = healthy_time = self.cost(chosen).time
        left = total - gain(chosen)
        worth = {x: gain([x]) / max(self.cost([x]).time - start, 1e-6 * start) for x in damage}
        for item in sorted(damage, key=lambda item: -worth[item]):
            cost, after = self.cost([*chosen, item]), total - gain([*chosen, item])
            removed, needed = 1 - after / left if left > 0 else 0, left > UNHEALTHY
            cheap = cost.time <= self.SLOWEST * healthy_time or removed > 0.5
            pays = needed or (cheap and removed > WORTHWHILE * (cost.time / time - 1))
            if removed > 0 and (cost.usual and pays if thrifty else cost.possible):
                chosen.append(item)
                time, left = cost.time, after
                healthy_time = time if needed else healthy_time
        return chosen


class Scaled(Remedies[Site]):
    """Remedies for a design, whose scales can still be tuned."""

    @abstractmethod
    def rescaled(self, sites: Sequence[Site], factors: Array) -> Self: ...


@dataclass(frozen=True)
class FloatIslands(Scaled):
    """A spared site has no quantizer, and the kernels that need it are float."""

    fitted: Fitted
    work: Mapping[Node, Work]
    by_work: bool = False
    """Whether the layers' multiply-accumulates have the same limit as their weights."""

    @property
    def local_errors(self) -> Mapping[Site, float]:
        return self.fitted.errors

    @cached_property
    def _chained(self) -> set[Node]:
        """The layers that hand integers to another layer, or take them from one."""
        kernels = self.fitted.design.placement.kernels
        users = Counter(site for kernel in kernels for site in kernel.sites if not site.operands)
        return {k.nodes[0] for k in kernels if any(users[site] > 1 for site in k.sites)}

    @cached_property
    def _attention(self) -> list[Kernel]:
        return [kernel for kernel in self.fitted.design.placement.kernels if len(kernel.nodes) > 1]

    def families(self) -> list[list[Site]]:
        own = [site for kernel in self._attention for site in kernel.sites]
        return list(filter(None, [[site for site in self.local_errors if site not in own], own]))

    def ruled_out(self, damage: Mapping[Site, float]) -> list[Site]:
        """Attention is quantized only as far as it adds little to the layers' error."""
        harm = {kernel: sum(damage[site] for site in kernel.sites) for kernel in self._attention}
        room = ATTENTION_SHARE * min(sum(damage.values()) - sum(harm.values()), UNHEALTHY)
        kernels = sorted(harm, key=harm.__getitem__)
        totals = accumulate(harm[kernel] for kernel in kernels)
        return [k.sites[0] for k, total in zip(kernels, totals, strict=True) if total > room]

    def kernels(self, spared: Collection[Site]) -> list[Kernel]:
        return self.fitted.design.placement.without(set(spared))

    def only(self, items: Collection[Site]) -> Recipe:
        return self.fitted.design.with_only(set(items))

    def sparing(self, items: Collection[Site]) -> Recipe:
        return self.fitted.design.running(self.kernels(items))

    def relieved(self, spared: Collection[Site]) -> Collection[Site]:
        needed = {site for kernel in self.kernels(spared) for site in kernel.sites}
        return [site for site in self.local_errors if site not in needed]

    def cost(self, spared: Collection[Site]) -> Cost:
        nodes = {node for kernel in self.kernels(spared) for node in kernel.nodes}
        layers = {node: work for node, work in self.work.items() if work.weights}
        weights = weight_share(layers, nodes)
        usual = min(weights, share(layers, nodes) if self.by_work else 1) >= INTEGER_WEIGHTS
        integer, broken = share(self.work, nodes), share(self.work, self._chained - nodes)
        time = integer + FLOAT_COST * (1 - integer) + BROKEN_CHAIN_COST * broken
        return Cost(time, usual, weights >= FEWEST_INTEGER_WEIGHTS)

    def rescaled(self, sites: Sequence[Site], factors: Array) -> Self:
        design = self.fitted.design.rescaled(sites, factors)
        return replace(self, fitted=replace(self.fitted, design=design))


@dataclass(frozen=True)
class Widening(Scaled):
    """A spared site has 16 bits, and so have the operators on both its sides."""

    SLOWEST: ClassVar[float] = math.inf
    whole: Whole
    kernels: Sequence[Kernel]

    @property
    def local_errors(self) -> Mapping[Site, float]:
        used = {site for kernel in self.kernels for site in kernel.sites}
        return {site: error for site, error in self.whole.fitted.errors.items() if site in used}

    def families(self) -> list[list[Site]]:
        return by_family(self.whole.flow, self.local_errors, lambda site: site.tensors)

    def only(self, items: Collection[Site]) -> Recipe:
        design = self.whole.design
        rounding = (AddQuantizer(n, design.encodings[site]) for site in items for n in site.tensors)
        return UNCHANGED.then(design.constants({}, design.gauges)).then(rounding)

    def sparing(self, items: Collection[Site]) -> Recipe:
        return self.whole.recipe(self.kernels, set(items))

    def cost(self, spared: Collection[Site]) -> Cost:
        wide, total = self.whole.quantizers(self.kernels, set(spared))
        return Cost(1 + wide / total, wide <= MOST_WIDE * total)

    def rescaled(self, sites: Sequence[Site], factors: Array) -> Self:
        design = self.whole.design.rescaled(sites, factors)
        return replace(self, whole=self.whole.with_design(design))


def by_family(
    flow: Flow, items: Iterable[T], tensors: Callable[[T], Iterable[str]]
) -> list[list[T]]:
    """By what makes their tensors, since one kind of tensor tends to fail in one way."""
    stream = {residual.tensor for residual in find_residuals(flow)}
    read_by_layers = {flow.graph.source(layer.inputs[0]) for layer in flow.weights}

    def family(names: Sequence[str]) -> Hashable:
        makers = [node.op for node in map(flow.producer, names) if node]
        if "Softmax" in makers:
            return "probabilities"
        kinds = (("stream", stream), ("scores", flow.scores), ("inputs", read_by_layers))
        others = "others" if any(name in flow.depth for name in names) else "constants"
        return next((kind for kind, held in kinds if any(n in held for n in names)), others)

    found = defaultdict(list)
    for item in items:
        found[family(list(tensors(item)))].append(item)
    return list(found.values())
