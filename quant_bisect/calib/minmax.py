"""Max calibration of every tensor, as onnxruntime's `quantize_static` does at its defaults."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from onnx import TensorProto

from quant_bisect.calib.observer import Watcher
from quant_bisect.data import Feed
from quant_bisect.graph import ops
from quant_bisect.graph.encoding import Bounds, Encoding
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.model import Graph, Node
from quant_bisect.graph.recipe import AddQuantizer, Recipe
from quant_bisect.metrics import Array
from quant_bisect.progress import Progress
from quant_bisect.runtime.sessions import Runtime

_BIASED = frozenset(
    {
        "Conv",
        "ConvTranspose",
        "Gemm",
        "LayerNormalization",
        "InstanceNormalization",
        "BatchNormalization",
    }
)
_SAME_GRID = frozenset(
    {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "MaxPool", "Resize", "Split", "Gather"}
)
_QUANTIZED = (
    _BIASED
    | _SAME_GRID
    | {"MatMul", "Add", "Mul", "Softmax", "Sigmoid", "LeakyRelu", "Concat", "Where", "Pad"}
    | {"AveragePool", "GlobalAveragePool"}
)
_PROPAGATING = frozenset({"MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice"})
INT8 = Encoding.unit(TensorProto.INT8)


def max_calibration(
    runtime: Runtime,
    graph: Graph,
    feeds: Iterable[Feed],
    progress: Progress,
    *,
    symmetric: bool = False,
) -> Recipe:
    """int8 per tensor on both sides of each operator that has an integer form, and int32 biases.

    If `symmetric`, every zero point is 0 and biases and scalars stay float, as TensorRT needs.
    """
    nodes = [node for node in graph.operators if node.op in _QUANTIZED]
    spared = _moved_into_subgraphs(graph)
    operands = (name for node in nodes for name in _operands(node) if name not in spared)
    names = dict.fromkeys(name for name in operands if _is_float32(graph, name))
    ranges = observe_ranges(
        runtime, graph, [n for n in names if n in graph.variables], feeds, progress
    )
    encodings: dict[str, Encoding] = {}
    for node in graph.operators:
        for name in _operands(node) if node.op in _QUANTIZED else ():
            if name in encodings or name not in names:
                continue
            if (weight := graph.constant(name)) is not None:
                if symmetric and (weight.ndim < 2 or node.op == "Concat"):
                    continue
                low, high = _finite_range(weight)
                encodings[name] = INT8.covering(
                    low, high, symmetric=symmetric or node.op not in ("Add", "Mul")
                )
            elif name in node.outputs and node.op in _SAME_GRID and node.inputs[0] in encodings:
                encodings[name] = encodings[node.inputs[0]]
            elif name in ranges and not _feeds_only_a_clamp(graph, name):
                bounds = (
                    Bounds(0.0, 1.0)
                    if node.op == "Softmax" and name == node.output
                    else ranges[name]
                )
                encodings[name] = INT8.covering(*bounds, symmetric=symmetric)
    if not symmetric:
        encodings.update(_biases(graph, nodes, encodings))
    return Recipe(tuple(AddQuantizer(name, encoding) for name, encoding in encodings.items()))


def observe_ranges(
    runtime: Runtime, graph: Graph, names: Iterable[str], feeds: Iterable[Feed], progress: Progress
) -> dict[str, Bounds]:
    """Each tensor's least and greatest finite value, reduced block by block as samples stream."""
    watcher = Watcher(runtime, Flow(graph), names)

    def observe(feed: Feed) -> dict[str, Bounds]:
        found = {n: _finite_range(x) for live in watcher.watch(feed) for n, x in live.items()}
        progress.advance()
        return found

    ranges: dict[str, Bounds] = {}
    for found in runtime.map(observe, feeds):
        ranges.update((name, ranges.get(name, seen).union(seen)) for name, seen in found.items())
    return ranges


def _finite_range(values: Array) -> Bounds:
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    return (
        Bounds(low, high) if np.isfinite(low + high) else _finite_range(values[np.isfinite(values)])
    )


def _operands(node: Node) -> list[str]:
    """The inputs that hold values, as opposed to shapes, indices or a bias, and the outputs."""
    count = 2 if node.op in _BIASED else 1 if node.op in _SAME_GRID | {"Pad"} else len(node.inputs)
    return [*node.inputs[:count], *node.outputs]


def _moved_into_subgraphs(graph: Graph) -> set[str]:
    """onnxruntime copies a DQ past a Squeeze or the like, and aborts if a subgraph reads that."""
    captured = {name for node in graph.operators for name in node.reads if name not in node.inputs}
    moved: set[str] = set()
    for node in reversed(graph.operators):
        if node.op in _PROPAGATING and (node.output in captured or node.output in moved):
            moved.add(node.inputs[0])
    return moved


def _is_float32(graph: Graph, name: str) -> bool:
    if name in graph.initializers:
        return graph.initializers[name].data_type == TensorProto.FLOAT
    return name in graph.types and graph.types[name].tensor_type.elem_type == TensorProto.FLOAT


def _feeds_only_a_clamp(graph: Graph, name: str) -> bool:
    """Then the quantizer after the Relu or Clip serves both."""
    readers = graph.readers.get(name, [])
    return len(readers) == 1 and readers[0].op in ops.CLAMPS and name not in graph.outputs


def _biases(
    graph: Graph, nodes: Iterable[Node], encodings: Mapping[str, Encoding]
) -> Iterator[tuple[str, Encoding]]:
    for node in nodes:
        bias = graph.constant(node.input(2)) if node.op in _BIASED else None
        if bias is None or len(graph.readers[node.inputs[2]]) > 1:
            continue
        if all(name in encodings for name in node.inputs[:2]):
            scale = encodings[node.inputs[0]].scale * encodings[node.inputs[1]].scale
            encoding = Encoding.unit(TensorProto.INT32).with_scale(scale)
            if np.abs(bias).max(initial=0) < encoding.bounds.high:
                yield node.inputs[2], encoding
