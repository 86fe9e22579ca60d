"""Find each tensor of a float model in its quantized twin.

Names alone are not sound: a quantizer that absorbs a Relu gives the Relu's name to the Conv before
it, and exporters renumber tensors. So layers are matched first, by depth, size and weight values.
Other tensors are matched by how they derive from those layers, and names settle the ties.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from quant_bisect.graph import ops
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.model import Node
from quant_bisect.metrics import Array

T = TypeVar("T")
_TRANSPARENT = ops.COPIES | ops.CLAMPS
_ORDERLESS = ops.SUMS | {"Mul"}


@dataclass(frozen=True)
class Matching:
    """From the float model to the twin."""

    tensors: Mapping[str, str]
    layers: Mapping[Node, Node]
    likeness: Mapping[Node, float]
    """How alike matched layers' weights are: near 1 for a twin, and near 0 for strangers."""


def match(reference: Flow, twin: Flow, inputs: Mapping[str, str]) -> Matching:
    scored = _match_layers(reference, twin)
    layers = {ours: theirs for ours, theirs, _ in scored}
    tensors = dict(inputs)
    for ours, theirs in layers.items():
        if not ops.is_integer(theirs.op):
            tensors.update(_match_tails(_tail(reference, ours), _tail(twin, theirs)))
    anchors = {**inputs, **{ours.output: theirs.output for ours, theirs in layers.items()}}
    ours_by = _descriptions(reference, tensors, anchors)
    theirs_by = _descriptions(
        twin, {n: n for n in tensors.values()}, {n: n for n in anchors.values()}
    )
    for left, right in zip(ours_by, theirs_by, strict=True):
        taken = set(tensors.values())
        candidates = _bucket((name for name in right if name not in taken), right.__getitem__)
        for key, names in _bucket((n for n in left if n not in tensors), left.__getitem__).items():
            tensors.update(_settle(names, candidates.get(key, [])))
    return Matching(
        tensors, layers, {ours: alike for ours, _, alike in scored if alike is not None}
    )


def _bucket(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Hashable, list[T]]:
    buckets = defaultdict(list)
    for item in items:
        buckets[key(item)].append(item)
    return buckets


def _settle(ours: list[str], theirs: list[str]) -> Iterator[tuple[str, str]]:
    """Pair tensors that look the same: by name, and then a last one on each side."""
    shared = set(ours) & set(theirs)
    yield from ((name, name) for name in shared)
    left, right = ([name for name in names if name not in shared] for names in (ours, theirs))
    if len(left) == len(right) == 1:
        yield left[0], right[0]


def _match_layers(reference: Flow, twin: Flow) -> list[tuple[Node, Node, float | None]]:
    """Layers of the same size, at the same depth or else of the same name, most alike first."""
    flows = {node: flow for flow in (reference, twin) for node in flow.weights}
    sketches = {node: _sketch(flow, node) for node, flow in flows.items()}
    matched: list[tuple[Node, Node, float | None]] = []
    taken: set[Node] = set()
    places: list[Callable[[Node], Hashable]] = [
        lambda node: (sketches[node][0], flows[node].depth[node.output], _side(node)),
        lambda node: (sketches[node][0], node.output),
    ]
    for place in places:
        candidates = _bucket((node for node in twin.weights if node not in taken), place)
        options = [
            (ours, theirs, _likeness(sketches[ours][1], sketches[theirs][1]))
            for ours in reference.weights
            for theirs in candidates.get(place(ours), ())
        ]
        options.sort(key=lambda o: -(o[2] or 0) - 0.01 * (o[0].output == o[1].output))
        for option in options:
            if taken.isdisjoint(option[:2]):
                taken.update(option[:2])
                matched.append(option)
    return matched


def _side(node: Node) -> tuple[bool, ...]:
    return tuple(branch.when for branch in node.branch.path) if node.branch else ()


def _sketch(flow: Flow, layer: Node) -> tuple[int, Array | None]:
    """A weight's size, and the signs of a corner of it with the output channels first.

    Signs survive rounding and any per-channel scale that was folded into the weight.
    """
    graph, name = flow.graph, flow.weights[layer]
    quantizer = graph.behind.get(name)
    stored = quantizer if quantizer and quantizer.stored else None
    values = graph.constant(graph.source(name))
    if values is None or not values.ndim:
        return 0, None
    if layer.attribute("K"):  # Its weight is packed.
        return layer.attribute("K") * layer.attribute("N"), None
    if layer.op == "GatherBlockQuantized" and values.dtype == np.uint8:
        return values.size * 8 // layer.attribute("bits", 4), None
    if ops.is_integer(layer.op) or (stored is None and values.dtype.kind in "iu"):
        return values.size, None
    scale, zero = stored.encoding.spread(values.shape) if stored else np.array([1.0, 0.0])
    parts = [values, *(np.broadcast_to(x, values.shape) for x in (zero, scale))]
    if layer.op in ops.PRODUCTS and not layer.attribute("transB"):
        parts = [part.T for part in parts]
    codes, zeros, scales = (part[:16].reshape(len(part[:16]), -1)[:, :128] for part in parts)
    return values.size, np.sign(codes.astype(np.float32) - zeros) * np.where(scales < 0, -1, 1)


def _likeness(ours: Array | None, theirs: Array | None) -> float | None:
    """The share of signs that agree beyond chance. A folded BatchNorm may flip a whole row."""
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return None
    products = ours * theirs
    count = np.count_nonzero(products)
    return float(np.abs(products.sum(axis=1)).sum() / count) if count else None


def _tail(flow: Flow, layer: Node) -> list[Node]:
    """A layer with the bias Add and BatchNorm that another graph may have folded into it."""
    tail = [layer]
    while len(readers := flow.readers[tail[-1].output]) == 1:
        if readers[0].op not in ("Add", "BatchNormalization") or len(flow.operands[readers[0]]) > 1:
            break
        tail.append(readers[0])
    return tail


def _match_tails(ours: list[Node], theirs: list[Node]) -> Iterator[tuple[str, str]]:
    if [node.op for node in ours] == [node.op for node in theirs]:
        yield from ((a.output, b.output) for a, b in zip(ours, theirs, strict=True))
    else:
        yield ours[-1].output, theirs[-1].output


def _descriptions(
    flow: Flow, known: Mapping[str, str], anchors: Mapping[str, str]
) -> list[dict[str, Hashable]]:
    """Three ways to describe each tensor in the twin's terms, from the strictest to the loosest:
    its exact derivation; its operator and the layers it follows; its operator and its name."""
    recipe: dict[str, int] = {name: hash(same) for name, same in known.items()}
    region = {spec.name: frozenset([anchors[spec.name]]) for spec in flow.graph.inputs}
    exact: dict[str, Hashable] = {}
    regional: dict[str, Hashable] = {}
    named: dict[str, Hashable] = {}
    for node, operands in flow.operands.items():
        if node in flow.weights:
            after = frozenset([anchors.get(node.output, "")])
        else:
            deepest = (name for name in operands if flow.depth[name] == flow.depth[node.output])
            after = frozenset(anchor for name in deepest for anchor in region[name])
        sources = [recipe[name] for name in operands]
        sources = sorted(sources) if node.op in _ORDERLESS else sources
        for place, name in enumerate(node.outputs):
            region[name] = after
            derived = hash((node.op, place, _side(node), *sources, _selection(flow, node)))
            recipe.setdefault(name, sources[0] if node.op in _TRANSPARENT else derived)
            if name and node not in flow.weights:
                exact[name] = derived
                if "" not in after:
                    regional[name] = (after, _side(node), node.op, place, len(operands))
                named[name] = (name, node.op, len(operands))
    return [exact, regional, named]


def _selection(flow: Flow, node: Node) -> Hashable:
    """What tells apart siblings that pick from, or reorder, the same tensor."""
    if node.op in ("Slice", "Gather"):
        values = map(flow.graph.constant, node.inputs[1:3])
        return tuple(None if value is None else value.tobytes() for value in values)
    return tuple(node.attribute("perm", ())) if node.op == "Transpose" else None
