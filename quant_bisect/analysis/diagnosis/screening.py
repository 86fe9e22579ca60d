"""One pass with activations unrounded, reduced to a sample of every quantized tensor."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from quant_bisect.analysis.diagnosis.saturation import Kernel, Saturation, kernels_at_risk
from quant_bisect.data import Feed
from quant_bisect.graph import ops
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.groups import Group, witness
from quant_bisect.graph.pair import Pair
from quant_bisect.graph.recipe import Recipe
from quant_bisect.graph.segments import cut
from quant_bisect.metrics import Array
from quant_bisect.metrics.slices import small_slices
from quant_bisect.metrics.spread import Spread
from quant_bisect.metrics.tokens import FILL_IN_SCORES
from quant_bisect.progress import Progress
from quant_bisect.runtime.chain import Chain
from quant_bisect.runtime.sessions import Runtime

VALUES = 2**16
"""Kept of each tensor, over all the samples."""
KERNEL_ROWS = 64
_FILL_ANYWHERE = -1e8


@dataclass(frozen=True)
class Screen:
    spreads: Mapping[str, Spread]
    """For the tensor of each group's `witness`, and for each probe. Mask fills are set to zero."""
    fills: Mapping[str, float]
    """The mask fill in each tensor that had one."""
    sliced: frozenset[str]
    """The tensors that join or rescale values so that some slice is far smaller than the rest."""
    saturation: Mapping[Kernel, Saturation]
    """What a CPU without VNNI does to each layer, on the sample where that is most."""
    volume: int
    """How many values the tensors of one sample held."""


@dataclass
class _Seen:
    """What one sample showed."""

    spreads: dict[str, Spread] = field(default_factory=dict)
    mixtures: dict[str, Array] = field(default_factory=dict)
    errors: dict[Kernel, Saturation] = field(default_factory=dict)
    volume: int = 0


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

    mixing = {name for name in exposed if _may_mix(flow, name)}

    def observe(numbered: tuple[int, Feed]) -> _Seen:
        rng = np.random.default_rng([seed, numbered[0]])
        seen = _Seen()
        for names, layers, live in zip(tensors, kernels, chain.watch(numbered[1]), strict=True):
            for name in names:
                if (value := live[exposed[name]]).size:
                    seen.spreads[name] = Spread.draw(
                        value, flow.layout(name).axis, VALUES // len(feeds), rng
                    )
                    seen.volume += value.size
                    if name in mixing and numbered[0] * value.size < VALUES:
                        seen.mixtures[name] = value
            for kernel in layers:
                if (value := live[kernel.layer.inputs[0]]).size:
                    seen.errors[kernel] = kernel.measure(value, KERNEL_ROWS // len(feeds) + 1)
        progress.advance()
        return seen

    parts: defaultdict[str, list[Spread]] = defaultdict(list)
    saturation: dict[Kernel, Saturation] = {}
    mixtures: defaultdict[str, list[Array]] = defaultdict(list)
    volume = 0
    for seen in runtime.map(observe, enumerate(feeds)):
        volume += seen.volume // len(feeds)
        for name, value in seen.mixtures.items():
            mixtures[name].append(value)
        for name, spread in seen.spreads.items():
            parts[name].append(spread)
        for kernel, error in seen.errors.items():
            saturation[kernel] = max(error, saturation.get(kernel, error))

    spreads, fills = {}, {}
    for name, spread in ((name, Spread.joined(drawn)) for name, drawn in parts.items()):
        filled = spread.values < (FILL_IN_SCORES if is_masked(flow, name) else _FILL_ANYWHERE)
        if filled.any():
            fills[name] = float(spread.values.min())
        spreads[name] = replace(
            spread, values=np.where(filled | ~np.isfinite(spread.values), 0, spread.values)
        )
    sliced = frozenset(name for name, values in mixtures.items() if small_slices(values))
    return Screen(spreads, fills, sliced, saturation, volume)


def is_masked(flow: Flow, name: str) -> bool:
    """Whether it goes into a Softmax after an Add or a Where, or is what they put in."""
    if name not in flow.scores and not any(r.op in ops.SOFTMAXES for r in flow.readers[name]):
        return False
    makers = map(flow.producer, flow.strand(name, ops.RESHAPES | ops.COPIES | {"Mul", "Div"}))
    return not flow.depth.get(name) or any(node and node.op in ("Add", "Where") for node in makers)


def _may_mix(flow: Flow, name: str) -> bool:
    """Whether it comes from a Concat, or from a Mul that only an output's reshaping follows."""
    sources = [
        flow.producer(n) for n in flow.strand(name, ops.MOVES | ops.COPIES | ops.ELEMENTWISE)
    ]
    outputs = (
        flow.strand(flow.graph.source(n), ops.MOVES | ops.COPIES) for n in flow.graph.outputs
    )
    final = any(name in strand for strand in outputs)
    return any(node and (node.op == "Concat" or (final and node.op == "Mul")) for node in sources)
