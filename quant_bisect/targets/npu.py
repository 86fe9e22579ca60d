"""Full-integer graphs, as Qualcomm's QNN takes them: every operator between a DQ and a Q."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from quant_bisect.graph import ops
from quant_bisect.graph.encoding import Encoding
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.layers import Layer
from quant_bisect.graph.model import Graph, Node
from quant_bisect.targets.placement import Form, Kernel, Placement, clamped, shared_sites

NPU = Form(per_channel=frozenset({"Conv", "Gemm"}), integer_bias=frozenset({"Conv", "Gemm"}))
WIDE = Form(TensorProto.UINT16)
FIXED_WIDE_GRIDS = {
    op: Encoding(TensorProto.UINT16, np.array(scale, np.float32), np.array(zero_point))
    for op, scale, zero_point in (("Sigmoid", 2.0**-16, 0), ("Tanh", 2.0**-15, 2**15))
}
NORMS = ops.TOKEN_NORMS | {"InstanceNormalization", "BatchNormalization"}
"""Their gain is 8 bits at any width, and their bias int32."""

_SUPPORTED = frozenset(
    """Abs Add And ArgMax ArgMin Asin Atan AveragePool BatchNormalization Cast Ceil Clip Concat Conv
    ConvTranspose Cos CumSum DepthToSpace Div Dropout Einsum Elu Equal Exp Expand Flatten Floor
    Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual
    GridSample HardSigmoid HardSwish Identity InstanceNormalization LRN LSTM LayerNormalization
    LeakyRelu Less LessOrEqual Log LogSoftmax LpNormalization MatMul Max MaxPool Min Mul Neg Not Or
    PRelu Pad Pow Reciprocal ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize
    Round ScatterElements ScatterND Sigmoid Sign Sin Slice Softmax SpaceToDepth Split Sqrt Squeeze
    Sub Sum Tanh Tile TopK Transpose Unsqueeze Upsample Where""".split()  # noqa: SIM905
)
_SAME_GRID = ops.MOVES | ops.COPIES
_ONE_VALUE = _SAME_GRID | {"Clip"}


def on_every_tensor(flow: Flow, layers: Sequence[Layer], form: Form) -> Placement:
    """A kernel for each operator that reads or writes floats, with the Relu or Clip after it."""
    graph, layer_of = flow.graph, {layer.node: layer for layer in layers}
    first: dict[str, str] = {}
    found: dict[tuple[Node, ...], list[str]] = {}
    absorbed: set[Node] = set()
    for node in (node for node in flow.operands if node not in absorbed):
        read = [node.inputs[place] for place in value_places(graph, node)]
        read = [name for name in read if graph.constant(name) is None and not graph.is_half(name)]
        floats = (name for name in node.outputs if name and graph.is_float(name))
        made = [clamped(flow, name) for name in floats if not graph.is_half(name)]
        clamps = [graph.producer[name] for name in made if name not in node.outputs]
        absorbed.update(clamps)
        first.update((name, first.get(name, name)) for name in read)
        moves = node.op in _SAME_GRID and read and not clamps and not _pads_with_value(graph, node)
        first.update((name, first[read[0]] if moves else name) for name in made)
        if read or made:
            found[node, *clamps] = [*read, *made]
    axes = {layer.data: layer.axis for layer in layers if _holds_all(flow, layer.data, first)}
    sites = shared_sites(flow, first, axes)
    return Placement(
        form,
        [
            Kernel(nodes, tuple(sites[name] for name in names), layer_of.get(nodes[0]))
            for nodes, names in found.items()
        ],
    )


def decode_tail(flow: Flow, placement: Placement) -> list[Kernel]:
    """The kernels that come after every layer."""
    results = {layer.result for layer in placement.inputs}
    needed = results | {layer.output for layer in flow.weights}
    for node in reversed(flow.operands):
        if not needed.isdisjoint(node.outputs):
            needed.update(flow.operands[node])
    return [kernel for kernel in placement.kernels if needed.isdisjoint(kernel.nodes[0].outputs)]


def value_places(graph: Graph, node: Node) -> list[int]:
    """The operands that hold floats to compute with, as opposed to shapes, limits or factors."""
    names = node.inputs[:1] if node.op in _ONE_VALUE else node.inputs
    values = ((place, name, graph.constant(name)) for place, name in enumerate(names) if name)
    return [
        place
        for place, name, value in values
        if (graph.is_float(name) if value is None else value.dtype.kind == "f")
    ]


def unsupported(flow: Flow) -> list[Node]:
    """Shape arithmetic is not among them: with fixed shapes, onnxruntime folds it away."""
    return [node for node in flow.operands if node.op not in _SUPPORTED]


def _pads_with_value(graph: Graph, node: Node) -> bool:
    value = graph.constant(node.input(2))
    return node.op == "Pad" and bool(node.input(2)) and (value is None or bool(value.any()))


def _holds_all(flow: Flow, name: str, first: dict[str, str]) -> bool:
    """Whether it has every value of its site, so that its statistics can stand for them all."""
    sharing = (other for other, head in first.items() if head == first[name] and other != head)
    return all(flow.graph.producer[other].op in ops.RESHAPES | ops.COPIES for other in sharing)
