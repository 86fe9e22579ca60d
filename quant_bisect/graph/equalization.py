"""See through cross-layer equalization.

Some quantizers scale a layer's output channels and undo that in the next layer. The model is the
same, but the tensors in between are not, and would look damaged.
"""

import numpy as np

from quant_bisect.graph import ops
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.matching import Matching
from quant_bisect.graph.model import Node
from quant_bisect.metrics import Array

_KEEPS_GAINS = ops.POOLS | ops.RESHAPES | ops.COPIES | {"Relu", "LeakyRelu", "PRelu", "Pad"}
_DEAD = 1e-12
_MISFIT = 0.2
"""The relative error above which one weight is not a rescaled and rounded copy of another."""


def channel_gains(reference: Flow, twin: Flow, matching: Matching) -> dict[str, Array]:
    """For tensors of the float model, the factor on each channel that the twin carries.

    A factor counts only if later layers undo it. Otherwise it is a fault, and must show.
    """
    spans = {
        layer: _span(reference, layer) for layer in reference.weights if layer in matching.layers
    }
    incoming: dict[Node, Array] = {}
    gains: dict[Node, Array | None] = {}
    for layer, (_, readers) in spans.items():
        if readers or layer in incoming:
            ours, theirs = _matrix(reference, layer), _matrix(twin, matching.layers[layer])
            gains[layer] = gain = _output_gain(ours, theirs, incoming.get(layer))
            if gain is not None and not _is_one(gain):
                incoming.update(dict.fromkeys(readers, gain))

    undone: set[Node] = set()
    found = {}
    for layer, gain in reversed(gains.items()):
        tensors, readers = spans[layer]
        if gain is None:
            continue
        if _is_one(gain):
            undone.add(layer)
        elif readers and undone.issuperset(readers):
            undone.add(layer)
            found.update(dict.fromkeys(tensors, np.nan_to_num(gain, nan=1)))
    return found


def _span(flow: Flow, layer: Node) -> tuple[list[str], list[Node]]:
    """The tensors that a gain on the layer would pass through, and the layers that it would reach.
    There are no such layers if it would reach anything else."""
    tensors, layers = [layer.output], []
    for name in tensors:
        if name in flow.graph.outputs:
            return tensors, []
        for reader in flow.readers[name]:
            bias = reader.op == "Add" and name == layer.output and len(flow.operands[reader]) == 1
            if reader in flow.weights:
                layers.append(reader)
            elif bias or reader.op in _KEEPS_GAINS:
                tensors.append(reader.output)
            else:
                return tensors, []
    return tensors, layers


def _matrix(flow: Flow, layer: Node) -> Array | None:
    """The weight as [outputs, inputs of a group, kernel]."""
    weight = flow.graph.constant(flow.weights[layer])
    if weight is None or weight.ndim < 2 or layer.op not in ("Conv", "Gemm", "MatMul"):
        return None
    if layer.op != "Conv" and not layer.attribute("transB"):
        weight = weight.T
    return weight.reshape(*weight.shape[:2], -1).astype(np.float32, copy=False)


def _output_gain(ours: Array | None, theirs: Array | None, incoming: Array | None) -> Array | None:
    """The least-squares g in theirs = g * ours / incoming, if that fits. NaN for a dead channel."""
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return None
    with np.errstate(all="ignore"):
        if incoming is not None:
            groups, spare = divmod(incoming.size, ours.shape[1])
            if spare or len(ours) % groups:
                return None
            ours = ours / incoming.reshape(groups, -1, 1).repeat(len(ours) // groups, axis=0)
            ours, theirs = (np.where(np.isnan(ours), 0, weight) for weight in (ours, theirs))
        pairs = ((ours, theirs), (ours, ours), (theirs, theirs))
        dot, signal, energy = (np.einsum("oik,oik->o", a, b) for a, b in pairs)
        gain = np.where((dot > 0) & (signal > _DEAD * signal.max()), dot / signal, np.nan)
        explained = np.nansum(dot * gain) / energy.sum()
    return gain if explained > 1 - _MISFIT**2 else None


def _is_one(gain: Array) -> bool:
    return bool(np.nanquantile(np.abs(np.log(gain)), 0.75) < 0.05)
