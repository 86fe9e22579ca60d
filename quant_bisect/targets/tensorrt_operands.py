"""Which quantizer TensorRT finds for each operand of a layer, as it moves DQs towards layers."""

from dataclasses import dataclass

from quant_bisect.graph import ops
from quant_bisect.graph.model import Graph, Node, Quantizer

MULTIPLIERS = frozenset({"Conv", "MatMul", "Gemm", "Einsum"})
"""The operators that have INT8 kernels."""
_PASSED = (ops.MOVES - ops.RESIZES - {"Pad"}) | ops.COPIES


@dataclass(frozen=True)
class Operand:
    quantizer: Quantizer
    summed: bool
    """Whether its scales vary along an axis that the layer sums over."""


def operands(graph: Graph, layer: Node) -> list[Operand | None]:
    """The layer's first two. None stands for one that arrives as float."""
    return [_operand(graph, layer, place) for place in range(len(layer.inputs[:2]))]


def _operand(graph: Graph, layer: Node, place: int) -> Operand | None:
    name = layer.inputs[place]
    padding = graph.producer.get(name)
    if padding and padding.op == "Pad" and layer.op == "Conv" and place == 0:
        name = padding.inputs[0]
    if (found := _grid(graph, name)) is None:
        return None
    quantizer, axis = found
    if axis is None or layer.op == "Einsum":
        return Operand(quantizer, False)
    if layer.op in ops.CONVOLUTIONS:
        return Operand(quantizer, place == 0 or axis != -(_rank(graph, quantizer) or 0))
    transposed = bool(layer.attribute(("transA", "transB")[place]))
    return Operand(quantizer, axis == (-2 if transposed != bool(place) else -1))


def _grid(graph: Graph, name: str) -> tuple[Quantizer, int | None] | None:
    """The quantizer, and the axis of its scales, counted from the end, if there is a known one."""
    if quantizer := graph.behind.get(name):
        encoding, rank = quantizer.encoding, _rank(graph, quantizer)
        if encoding.per_tensor or encoding.block_size:
            return quantizer, None
        return quantizer, encoding.axis if encoding.axis < 0 else rank and encoding.axis - rank
    node = graph.producer.get(name)
    grids = [_grid(graph, source) for source in _sources(graph, node)] if node else []
    first = grids[0] if grids else None
    if not (node and first) or any(not g or g[0].encoding != first[0].encoding for g in grids):
        return None
    quantizer, axis = first
    if axis is not None and node.op == "Transpose":
        order = node.attribute("perm") or range(_rank(graph, quantizer) or 0)[::-1]
        return quantizer, order.index(axis % len(order)) - len(order) if order else None
    return quantizer, None if node.op in ops.RESHAPES | {"Gather"} else axis


def _sources(graph: Graph, node: Node) -> tuple[str, ...]:
    """The inputs whose grid the output keeps. A constant factor only changes the scale."""
    if node.op == "Concat":
        return node.inputs
    if node.op in _PASSED:
        return node.inputs[:1]
    for place in {"Mul": (1, 0), "Div": (1,)}.get(node.op, ()):
        factor = graph.constant(node.inputs[place])
        if factor is not None and factor.size == 1:
            return (node.inputs[1 - place],)
    return ()


def _rank(graph: Graph, quantizer: Quantizer) -> int | None:
    if (values := graph.constant(quantizer.tensor)) is not None:
        return values.ndim
    return graph.rank(quantizer.tensor) or None
