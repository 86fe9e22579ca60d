"""One pass with activations unrounded, reduced to a sample of every quantized tensor."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quant_bisect.analysis.diagnosis.saturation import Kernel, kernels_at_risk
from quant_bisect.data import Feed
from quant_bisect.graph import ops
from quant_bisect.graph.groups import Group
from quant_bisect.graph.model import Graph, Quantizer
from quant_bisect.graph.pair import Pair
from quant_bisect.graph.recipe import Recipe
from quant_bisect.graph.segments import cut
from quant_bisect.metrics.spread import Spread
from quant_bisect.progress import Progress
from quant_bisect.runtime.chain import Chain
from quant_bisect.runtime.sessions import Runtime

VALUES = 2**16
"""Kept of each tensor, over all the samples."""
KERNEL_ROWS = 64
_FILL_IN_SCORES, _FILL_ANYWHERE = -1e3, -1e8


@dataclass(frozen=True)
class Screen:
    spreads: Mapping[str, Spread]
    """For the tensor of each group's `witness`, and for each probe. Mask fills are set to zero."""
    fills: Mapping[str, float]
    """The mask fill in each tensor that had one."""
    saturation: Mapping[Kernel, float]
    """Each layer's relative error on a CPU without VNNI."""
    volume: int
    """How many values the tensors of one sample held."""


def witness(graph: Graph, group: Group) -> Quantizer:
    """The member that sees all the group's values."""
    producers = ((member, graph.producer.get(member.tensor)) for member in group.members)
    return next((m for m, node in producers if node and node.op == "Concat"), group.members[0])


def screen(
    runtime: Runtime,
    pair: Pair,
    recipe: Recipe,
    groups: Sequence[Group],
    feeds: Sequence[Feed],
    seed: int,
    progress: Progress,
) -> Screen:
    twin, flow = pair.twin, pair.twin_flow
    exposed = {probe.twin: probe.twin for probe in pair.probes if not probe.block.final}
    exposed |= {q.tensor: q.outputs[0] for q in (witness(twin, group) for group in groups)}
    stage_of = {probe.block: index for index, probe in enumerate(pair.probes)}
    tensors: list[list[str]] = [[] for _ in pair.probes]
    kernels: list[list[Kernel]] = [[] for _ in pair.probes]
    for name in exposed:
        if name in pair.block_of:
            tensors[stage_of[pair.block_of[name]]].append(name)
    for kernel in kernels_at_risk(pair):
        if kernel.layer.output in pair.block_of:
            kernels[stage_of[pair.block_of[kernel.layer.output]]].append(kernel)
    wanted = [
        [*(exposed[name] for name in names), *(kernel.layer.inputs[0] for kernel in layers)]
        for names, layers in zip(tensors, kernels, strict=True)
    ]
    segments = cut(twin, [probe.twin for probe in pair.probes], wanted)
    chain = Chain.of(runtime, twin, segments, recipe.switching_off(twin.activations), literal=True)

    def observe(numbered: tuple[int, Feed]) -> tuple[dict[str, Spread], dict[Kernel, float], int]:
        rng = np.random.default_rng([seed, numbered[0]])
        spreads, errors, volume = {}, {}, 0
        for names, layers, live in zip(tensors, kernels, chain.watch(numbered[1]), strict=True):
            for name in names:
                if (value := live[exposed[name]]).size:
                    spreads[name] = Spread.draw(
                        value, flow.layout(name).axis, VALUES // len(feeds), rng
                    )
                    volume += value.size
            for kernel in layers:
                errors[kernel] = kernel.error(
                    live[kernel.layer.inputs[0]], KERNEL_ROWS // len(feeds) + 1
                )
        progress.advance()
        return spreads, errors, volume

    parts: defaultdict[str, list[Spread]] = defaultdict(list)
    saturation: defaultdict[Kernel, float] = defaultdict(float)
    volume = 0
    for found, errors, size in runtime.map(observe, enumerate(feeds)):
        volume += size // len(feeds)
        for name, spread in found.items():
            parts[name].append(spread)
        for kernel, error in errors.items():
            saturation[kernel] += error / len(feeds)

    spreads, fills = {}, {}
    for name, spread in ((name, Spread.joined(drawn)) for name, drawn in parts.items()):
        scores = name in flow.scores or any(r.op in ops.SOFTMAXES for r in flow.readers[name])
        filled = spread.values < (_FILL_IN_SCORES if scores else _FILL_ANYWHERE)
        if filled.any():
            fills[name] = float(spread.values.min())
        spreads[name] = replace(
            spread, values=np.where(filled | ~np.isfinite(spread.values), 0, spread.values)
        )
    return Screen(spreads, fills, dict(saturation), volume)
