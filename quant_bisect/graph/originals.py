"""What a quantized graph has lost and its float model still knows: clamps and unrounded weights."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from quant_bisect.graph import ops
from quant_bisect.graph.encoding import Bounds, Encoding
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.matching import Matching
from quant_bisect.graph.model import Graph, Node, Original, Quantizer
from quant_bisect.metrics import Array

_REFOLD_ROUNDS = 4


def missing_clamps(reference: Flow, twin: Flow, matching: Matching) -> dict[Node, Bounds]:
    """The float model's Relu and Clip nodes that the twin does not spell out."""
    return {
        node: bounds
        for node, operands in reference.operands.items()
        if node.op in ops.CLAMPS
        and node.output not in matching.tensors
        and operands[0] in matching.tensors
        and not any(r.op in ops.CLAMPS for r in twin.readers[matching.tensors[operands[0]]])
        and (bounds := clamp_bounds(reference.graph, node))
    }


def informed(
    reference: Flow, twin: Flow, matching: Matching, clamps: Mapping[Node, Bounds]
) -> Graph:
    """The twin, knowing what its quantizers absorbed and what its weights were."""
    graph = twin.graph
    clip_on = {matching.tensors[reference.operands[node][0]]: clip for node, clip in clamps.items()}
    matched = set(matching.tensors.values())
    absorbed = {
        n: c for n, c in graph.absorbed.items() if graph.quantizers[n].tensor not in matched
    }
    for quantizer in graph.activations:
        clip = clip_on.get(quantizer.tensor)
        if clip and quantizer.encoding.enforces(clip):
            absorbed[quantizer.name] = clip
    originals = {
        quantizer.name: Original(
            reference.graph.source(name),
            partial(_original, reference.graph, name, graph, quantizer),
        )
        for name, quantizer in _constants(reference, graph, matching)
    }
    return replace(graph, absorbed=absorbed, originals=originals)


def clamp_bounds(graph: Graph, clamp: Node) -> Bounds | None:
    if clamp.op == "Relu":
        return Bounds(0.0)
    ends = []
    for place, (name, default) in enumerate(zip(("min", "max"), Bounds(), strict=True), 1):
        given = graph.constant(clamp.input(place))
        if given is None and clamp.input(place):
            return None
        ends.append(float(clamp.attribute(name, default) if given is None else given.item()))
    return Bounds(*ends)


def _constants(reference: Flow, twin: Graph, matching: Matching) -> Iterator[tuple[str, Quantizer]]:
    """Constants of the float model, each with the twin's quantizer that sits in the same place."""
    pairs = list(matching.layers.items())
    for ours, theirs in matching.tensors.items():
        if ours in reference.graph.producer and theirs in twin.producer:
            pairs.append((reference.graph.producer[ours], twin.producer[theirs]))
    for our_node, their_node in pairs:
        ours_fixed = [n for n in our_node.inputs if n not in reference.graph.variables]
        theirs_fixed = [twin.unturned(n) for n in their_node.inputs if n not in twin.variables]
        order = 1 if our_node.op in ops.LAYERS else -1  # Only one of two layers may have a bias.
        for name, rounded in zip(ours_fixed[::order], theirs_fixed[::order], strict=False):
            if our_node.op == their_node.op and rounded in twin.behind:
                yield name, twin.behind[rounded]
        if our_node.op != their_node.op and ours_fixed and theirs_fixed:
            place = -1 if their_node.op == "Add" else 0
            if quantizer := twin.behind.get(theirs_fixed[0]):
                yield ours_fixed[place], quantizer


def _original(reference: Graph, name: str, twin: Graph, quantizer: Quantizer) -> Array | None:
    """The float values, if rounding them gives the stored codes back. The twin may hold them
    transposed, or with a BatchNorm or a smoothing folded in."""
    values, codes = reference.constant(name), twin.constant(quantizer.nodes[0].inputs[0])
    if values is None or codes is None or values.size != codes.size:
        return None
    encoding = quantizer.encoding
    layouts = [x for x in (values, values.T) if x.shape == codes.shape] or [values]
    options = [x.reshape(codes.shape).astype(encoding.scale.dtype, copy=False) for x in layouts]
    refolded = (_refolded(x, encoding.dequantize(codes)) for x in options if x.ndim > 1)
    return next((x for x in chain(options, refolded) if _rounds_to(encoding, x, codes)), None)


def _rounds_to(encoding: Encoding, values: Array, codes: Array) -> bool:
    """To within a step, which learned rounding may take. A code with no valid scale, or that
    overflowed int32, says nothing."""
    scale = encoding.spread(codes.shape)[0]
    with np.errstate(all="ignore"):
        stored, expected = codes.astype(np.float32), encoding.quantize(values).astype(np.float32)
    near = np.abs(expected - stored) <= 1 + 1e-5 * np.abs(stored)
    return bool(
        near.all() or (near | ~(np.isfinite(scale) & (scale != 0)) | (np.abs(expected) > 2e9)).all()
    )


def _refolded(values: Array, rounded: Array) -> Array:
    """The values with the gains along their first two axes that best explain the rounded ones."""
    fitted, target = (x.reshape(*x.shape[:2], -1) for x in (values, rounded))
    with np.errstate(all="ignore"):
        for kept in "ab" * _REFOLD_ROUNDS:
            dot, energy = (np.einsum(f"abk,abk->{kept}", fitted, x) for x in (target, fitted))
            gain = np.where((dot != 0) & (energy > 0), dot / energy, 1)
            fitted = fitted * (gain[:, None, None] if kept == "a" else gain[:, None])
    return fitted.reshape(values.shape)
