"""One streamed pass over a model, block by block, reduced to statistics."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from ml_dtypes import bfloat16

from quant_bisect.calib.cache import StatisticsCache
from quant_bisect.calib.smoothing import Smoothing
from quant_bisect.calib.statistics import Channels, Statistics
from quant_bisect.data import Feed
from quant_bisect.graph.blocks import find_blocks
from quant_bisect.graph.encoding import Bounds
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.groups import Group, witness
from quant_bisect.graph.layers import Layer
from quant_bisect.graph.model import Graph
from quant_bisect.graph.recipe import UNCHANGED, Recipe
from quant_bisect.graph.segments import cut, partition
from quant_bisect.metrics.tokens import FILL_IN_SCORES, MASK_FILL
from quant_bisect.progress import Progress
from quant_bisect.runtime.chain import Chain, Live, router
from quant_bisect.runtime.sessions import Runtime

TOKENS = 256
ROWS_PER_INPUT, FEWEST_ROWS, MOST_ROWS = 3, 1024, 2560
MOST_ROW_VALUES = 2**24
_MASKED_BY = 16
"""How far under the lowest real score a masked one is held."""


@dataclass(frozen=True)
class Watch:
    """What to observe."""

    axes: Mapping[str, int | None]
    """The tensors, each with its channel axis."""
    layers: Sequence[Layer] = ()
    """Those whose rows to sample."""
    recipe: Recipe = UNCHANGED
    smoothings: Mapping[str, Smoothing] = field(default_factory=dict)
    """For tensors that are smoothed only on the way to their quantizer."""


@dataclass(frozen=True)
class Observer:
    runtime: Runtime
    flow: Flow
    feeds: Sequence[Feed]
    seed: int
    progress: Progress
    counted: bool = False
    """Whether to make histograms too."""
    cache: StatisticsCache | None = None

    def observe(self, watch: Watch) -> Statistics:
        key = (watch, self.seed, self.counted)
        if self.cache and (known := self.cache.load(key)):
            return known
        self.progress.stage("Collecting statistics", len(self.feeds))
        names = [*watch.axes, *(layer.data for layer in watch.layers)]
        watcher, statistics = Watcher(self.runtime, self.flow, names, watch.recipe), Statistics()

        def reduce(numbered: tuple[int, Feed]) -> Statistics:
            rng, found = np.random.default_rng([self.seed, numbered[0]]), Statistics(samples=1)
            for live in watcher.watch(numbered[1]):
                self._reduce(watch, live, rng, found)
            self.progress.advance()
            return found

        arrays = (array for feed in self.feeds for array in feed.values())
        for found in self.runtime.spread(reduce, enumerate(self.feeds), arrays):
            statistics.add(found)
        if self.cache:
            self.cache.store(key, statistics)
        return statistics

    def observe_groups(self, groups: Sequence[Group]) -> dict[str, Channels]:
        """By each group's name, what it sees when no activation is rounded."""
        graph = self.flow.graph
        exposed = {group.name: witness(graph, group).outputs[0] for group in groups}
        watch = Watch(
            dict.fromkeys(exposed.values()), (), UNCHANGED.switching_off(graph.activations)
        )
        channels = self.observe(watch).channels
        return {name: channels[tensor] for name, tensor in exposed.items() if tensor in channels}

    def _reduce(self, watch: Watch, live: Live, rng: np.random.Generator, into: Statistics) -> None:
        tokens = math.ceil(TOKENS / len(self.feeds))
        for name, value in ((name, value) for name, value in live.items() if name in watch.axes):
            axis, smoothing = watch.axes[name], watch.smoothings.get(name)
            if smoothing and axis is not None:
                smoothed = smoothing.applied(np.moveaxis(value, axis, -1))
                value, axis = smoothed.astype(np.float32), -1
            fill = (
                FILL_IN_SCORES if self.flow.graph.source(name) in self.flow.scores else -MASK_FILL
            )
            into.channels[name] = Channels.of(
                value, axis, tokens, rng, fill=fill, counted=self.counted
            )
        for layer in watch.layers:
            if layer.data in live and layer.source not in into.rows:
                rows = layer.rows(live[layer.data], math.ceil(_rows(layer) / len(self.feeds)), rng)
                into.rows[layer.source] = [rows.astype(bfloat16)]


class Watcher:
    """Runs a model block by block, and shows each tensor once, so that none need be kept. An empty
    one is not shown."""

    def __init__(
        self, runtime: Runtime, flow: Flow, names: Iterable[str], recipe: Recipe = UNCHANGED
    ) -> None:
        graph, watched = flow.graph, dict.fromkeys(names)
        ends = [block.tensor for block in find_blocks(flow, graph.outputs)]
        parts = partition(graph, ([end] for end in ends))
        stage = {n: place for place, part in enumerate(parts) for x in part for n in x.outputs}
        self._wanted: list[list[str]] = [[] for _ in parts]
        for name in watched:
            self._wanted[stage.get(graph.source(name), 0)].append(name)
        segments = cut(graph, ends, self._wanted)
        self._chain = Chain.of(runtime, graph, segments, recipe, literal=True)

    def watch(self, feed: Feed) -> Iterator[Live]:
        for names, live in zip(self._wanted, self._chain.watch(feed), strict=True):
            yield {name: live[name] for name in names if live[name].size}


def reached(runtime: Runtime, graph: Graph, feeds: Iterable[Feed]) -> Flow:
    """Without the branches that none of these samples takes, of which nothing can be known."""
    return Flow(graph, {branch for taken in map(router(runtime, graph), feeds) for branch in taken})


def with_fill(bounds: Bounds, seen: Channels, flow: Flow, name: str) -> Bounds:
    """Room for a mask's fill, near enough to leave codes for the rest."""
    if not seen.filled:
        return bounds
    return bounds._replace(
        low=seen.extremes.low - _MASKED_BY if flow.depth.get(name) else FILL_IN_SCORES
    )


def _rows(layer: Layer) -> int:
    wanted = np.clip(ROWS_PER_INPUT * layer.matrices().shape[1], FEWEST_ROWS, MOST_ROWS)
    return max(1, min(int(wanted), MOST_ROW_VALUES // (layer.fan_in * layer.taps)))
