"""How much each weighted layer computes."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from quant_bisect.data.inputs import Shape
from quant_bisect.graph import ops
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.model import Node
from quant_bisect.graph.shapes import tensor_shapes


@dataclass(frozen=True)
class Work:
    weights: int
    macs: int | None
    """Multiply-accumulates in one run, if the layer's shapes are known."""


def layer_work(flow: Flow, inputs: Mapping[str, Shape] | None = None) -> dict[Node, Work]:
    """For each layer but the embeddings, in order. Dynamic `inputs` need their shapes."""
    return _layer_work(flow, tensor_shapes(flow.graph, inputs or {}))


def _layer_work(flow: Flow, shapes: Mapping[str, Shape]) -> dict[Node, Work]:
    return {
        layer: Work(math.prod(shapes[name]), _macs(layer, name, shapes))
        for layer, name in flow.weights.items()
        if layer.op != "Gather" and name in shapes
    }


def product_work(flow: Flow, inputs: Mapping[str, Shape]) -> dict[Node, Work]:
    """For each layer, and each product of two activations whose shapes are known."""
    shapes = tensor_shapes(flow.graph, inputs)
    work = _layer_work(flow, shapes)
    products = (node for node in flow.operands if node.op == "MatMul" and node not in work)
    return work | {
        node: Work(0, macs)
        for node in products
        if node.inputs[1] in shapes and (macs := _macs(node, node.inputs[1], shapes))
    }


def share(work: Mapping[Node, Work], nodes: Iterable[Node]) -> float:
    """These nodes' part of the multiply-accumulates or, if some are unknown, of the weights."""
    known = all(cost.macs is not None for cost in work.values())
    sizes = {layer: (cost.macs or 0) if known else cost.weights for layer, cost in work.items()}
    return sum(sizes.get(node, 0) for node in set(nodes)) / max(sum(sizes.values()), 1)


def weight_share(work: Mapping[Node, Work], nodes: Iterable[Node]) -> float:
    own = sum(work[node].weights for node in set(nodes) if node in work)
    return own / max(sum(cost.weights for cost in work.values()), 1)


def _macs(layer: Node, weight: str, shapes: Mapping[str, Shape]) -> int | None:
    """The values on one side of the layer, times the weights that each of them meets."""
    data, result, kernel = shapes.get(layer.inputs[0]), shapes.get(layer.output), shapes[weight]
    if data is None or result is None:
        return None
    if layer.op in ops.CONVOLUTIONS:
        return math.prod(data if layer.op == "ConvTranspose" else result) * math.prod(kernel[1:])
    if layer.op in ops.PRODUCTS - {"Einsum"}:
        return math.prod(result) * data[0 if layer.attribute("transA") else -1]
    if layer.op in ("LSTM", "GRU", "RNN") and (recurrent := shapes.get(layer.input(2))):
        return math.prod(data[:-1]) * (math.prod(kernel) + math.prod(recurrent))
    return None
