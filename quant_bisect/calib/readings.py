"""Small samples of what each quantizer's consumers see, on which a grid can be tried cheaply.

A layer treats its tokens alike, so a few rows stand for the whole tensor. Rows with extreme
values are drawn far more often, and weighted so that they count no more than they should.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import NodeProto, helper

from quant_bisect.data import Feed
from quant_bisect.graph import ops
from quant_bisect.graph.encoding import Bounds
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.groups import Group
from quant_bisect.graph.model import Node
from quant_bisect.graph.pair import Pair
from quant_bisect.graph.recipe import Recipe
from quant_bisect.graph.segments import cut
from quant_bisect.metrics import Array
from quant_bisect.metrics.sampling import extremeness, finite_extremes, stratified
from quant_bisect.runtime.chain import Chain, Live, Step, has_run
from quant_bisect.runtime.sessions import Runtime

ROWS = 256
"""Rows sampled for each consumer, over all the samples."""
FEWEST_PICKS, FILTERS = 4, 32
_IDENTITY = helper.make_node("Identity", ["x"], ["y"])


@dataclass(frozen=True)
class Rows:
    """A consumer's operands, and how many tokens each row of its output stands for."""

    operands: Sequence[Array]
    weight: Array


@dataclass(frozen=True)
class Reading:
    """One consumer of a group, ready to be run on sampled rows."""

    layer: NodeProto
    places: Sequence[int]
    """Which of its operands the group quantizes."""
    axis: int
    """The channel axis of its output."""
    batches: Sequence[Rows]
    extremes: Mapping[int, Bounds]
    """Of the whole tensor, in each sample that reaches the consumer."""


@dataclass(frozen=True)
class _Site:
    """A consumer and the tensor that it reads. With no `node`, the values themselves are judged."""

    node: Node | None
    tensor: str
    axis: int


def read_groups(
    runtime: Runtime,
    pair: Pair,
    recipe: Recipe,
    groups: Sequence[Group],
    feeds: Sequence[Feed],
    seed: int,
) -> Iterator[list[tuple[Group, list[Reading]]]]:
    """Block by block, the groups whose consumers have all been sampled, with activations unrounded.

    Only one boundary for each sample is held, and the pass stops after the last group.
    """
    twin, flow = pair.twin, pair.twin_flow
    stage_of = {n: i for i, nodes in enumerate(pair.twin_operators.values()) for n in nodes}
    last = len(pair.probes) - 1
    stages: list[list[tuple[Group, _Site]]] = [[] for _ in pair.probes]
    for group in groups:
        for stage, site in _sites(flow, group, stage_of, last):
            stages[stage].append((group, site))
    ends_at = {group: index for index, stage in enumerate(stages) for group, _ in stage}
    wanted = [
        list(
            {
                n: None
                for _, site in stage
                for n in _names(site)
                if n in twin.variables or twin.constant(n) is None
            }
        )
        for stage in stages
    ]
    segments = cut(twin, [probe.twin for probe in pair.probes], wanted)
    unrounded = recipe.switching_off(twin.activations)
    steps = list(Chain.of(runtime, twin, segments, unrounded, literal=True).steps)

    rows = max(8, ROWS // len(feeds))
    lives: list[Live] = list(feeds)
    readings: defaultdict[Group, list[Reading]] = defaultdict(list)
    for index in range(max(ends_at.values(), default=-1) + 1):
        sites = [site for _, site in stages[index]]
        fixed = {n: twin.constant(n) for s in sites for n in _names(s) if n not in wanted[index]}
        advance = partial(_advance, steps.pop(0), sites, fixed, rows, seed)
        results = list(runtime.map(advance, enumerate(lives)))
        lives = [live for live, _ in results]
        for place, (group, site) in enumerate(stages[index]):
            if reached := {n: found for n, (_, x) in enumerate(results) if (found := x[place])}:
                readings[group].append(_reading(site, reached))
        yield [(g, readings.pop(g)) for g in list(readings) if ends_at[g] == index]


def _sites(
    flow: Flow, group: Group, stage_of: Mapping[Node, int], last: int
) -> Iterator[tuple[int, _Site]]:
    graph = flow.graph
    for node, name in group.readers:
        if node in stage_of:
            modelled = _is_modelled(flow, node)
            axis = flow.layout(node.output if modelled else name).axis
            yield stage_of[node], _Site(node if modelled else None, name, axis)
    for name in (name for member in group.members for name in member.outputs):
        if name in graph.outputs:
            yield last, _Site(None, name, flow.layout(name).axis)


def _is_modelled(flow: Flow, node: Node) -> bool:
    """Whether the operator gives the same result on some rows as on all of them."""
    if node.op in ops.SOFTMAXES | ops.TOKEN_NORMS:
        rank = flow.graph.rank(node.output)
        default = 1 if node.op in ops.SOFTMAXES and flow.graph.opset < 13 else -1
        return node.attribute("axis", default) in (-1, rank - 1) and len(node.outputs) == 1
    if node.op == "Gemm":
        return not node.attribute("transA") and node.inputs[0] in flow.graph.variables
    return node.op in ("Conv", "MatMul") or node.op in ops.ELEMENTWISE


def _names(site: _Site) -> list[str]:
    return [name for name in site.node.inputs if name] if site.node else [site.tensor]


def _advance(
    step: Step,
    sites: Sequence[_Site],
    fixed: Live,
    rows: int,
    seed: int,
    numbered: tuple[int, Live],
) -> tuple[Live, list[tuple[Rows, Bounds] | None]]:
    """Each site draws from its own generator, so its rows do not depend on what else is fitted.
    One that is empty on this sample gives none."""
    sample, live = numbered[0], step.run(numbered[1])
    values = {**fixed, **live}
    rngs = (
        np.random.default_rng([seed, sample, site.node.index if site.node else 0]) for site in sites
    )
    return step.survivors(live), [
        _sample(s, values, rows, rng) if _is_reached(s, values) else None
        for s, rng in zip(sites, rngs, strict=True)
    ]


def _is_reached(site: _Site, values: Live) -> bool:
    return bool(values[site.tensor].size) and (site.node is None or has_run(site.node, values))


def _sample(site: _Site, values: Live, count: int, rng: np.random.Generator) -> tuple[Rows, Bounds]:
    operands = [values[name] for name in _names(site)]
    own, extremes = values[site.tensor], Bounds(*finite_extremes(values[site.tensor]))
    op = site.node.op if site.node else "Identity"
    aligned = range(len(operands) if op in ops.ELEMENTWISE else 1)
    lead = max((operands[place] for place in aligned), key=lambda x: (x.size, x is own))
    if lead.ndim < 2 or not lead.size:
        return Rows(operands, np.ones(1)), extremes

    axis, width = -1 if lead.ndim > 2 and site.axis == lead.ndim - 2 else -2, 1
    if site.node and op == "Conv":
        axis, width = 2 - lead.ndim, _band_width(site.node, operands[1])
    length = lead.shape[axis]
    tokens_in_row = lead.size // length // lead.shape[site.axis if site.axis < lead.ndim else -1]
    count = max(FEWEST_PICKS, count // max(1, width * math.isqrt(tokens_in_row)))
    picks, weight = stratified(extremeness(lead, axis), width, count, rng)
    for place in aligned:
        if operands[place].ndim >= -axis and operands[place].shape[axis] == length:
            operands[place] = operands[place].take(picks, axis)
    return Rows(operands, weight.reshape(-1, *[1] * (-axis - 1))), extremes


def _band_width(conv: Node, kernel: Array) -> int:
    """A convolution needs neighbouring rows: as many as its kernel sees, in whole strides."""
    reach = (kernel.shape[2] - 1) * conv.attribute("dilations", [1])[0] + 1
    stride = conv.attribute("strides", [1])[0]
    return int(math.ceil(reach / stride) * stride)


def _reading(site: _Site, sampled: Mapping[int, tuple[Rows, Bounds]]) -> Reading:
    extremes = {sample: bounds for sample, (_, bounds) in sampled.items()}
    places = [place for place, name in enumerate(_names(site)) if name == site.tensor]
    layer = site.node.proto if site.node else _IDENTITY
    batches = _stacked([rows for rows, _ in sampled.values()])
    if site.node and site.node.op == "Conv" and site.node.attribute("group", 1) == 1:
        batches = [_with_few_filters(rows) for rows in batches]
    return Reading(layer, places, site.axis, batches, extremes)


def _with_few_filters(rows: Rows) -> Rows:
    """A few rows of an image are still many positions, so some filters stand for all."""
    image, *filters = rows.operands
    stride = len(filters[0]) // FILTERS if image.ndim > 3 else 1
    return Rows([image, *(np.ascontiguousarray(x[:: stride or 1]) for x in filters)], rows.weight)


def _stacked(batches: Sequence[Rows]) -> Sequence[Rows]:
    """All the samples as one batch, if each operand is shared or has their batch axis."""
    first = batches[0]
    columns = list(zip(*(rows.operands for rows in batches), strict=True))
    shared = [all(x is column[0] for x in column) for column in columns]
    varying = [column for column, same in zip(columns, shared, strict=True) if not same]
    if not varying or len({(x.ndim, x.shape[:1]) for column in varying for x in column}) > 1:
        return batches
    lead = varying[0][0]
    if lead.ndim < 2 or any(x.shape != column[0].shape for column in varying for x in column):
        return batches
    if (lead.ndim == 2 and len(varying) > 1) or (shared[0] and columns[0][0].ndim >= lead.ndim):
        return batches
    shape = np.broadcast_shapes((len(lead), *[1] * (lead.ndim - 1)), first.weight.shape)
    weight = np.concatenate([np.broadcast_to(rows.weight, shape) for rows in batches])
    operands = [
        c[0] if same else np.concatenate(c) for c, same in zip(columns, shared, strict=True)
    ]
    return [Rows(operands, weight)]
