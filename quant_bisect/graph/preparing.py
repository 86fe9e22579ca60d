"""Changes to a whole graph that come before any recipe: a newer opset, folded norms, shapes."""

from collections.abc import Mapping
from copy import deepcopy

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, version_converter

from quant_bisect.data.inputs import Shape
from quant_bisect.errors import InputError
from quant_bisect.graph.closing import closed
from quant_bisect.graph.draft import Draft
from quant_bisect.graph.functions import inlined
from quant_bisect.graph.model import Graph, Node, Placed
from quant_bisect.graph.protos import copy_notes, inner_graphs, refill
from quant_bisect.graph.reading import interpret
from quant_bisect.graph.shapes import tensor_shapes


def with_opset(graph: Graph, least: int) -> Graph:
    if graph.opset >= least:
        return graph
    model = inlined(graph.proto)
    try:
        converted = version_converter.convert_version(model, least)
    except Exception as error:  # It raises whatever its shape inference does, too.
        raise InputError(
            f"{graph.path} has opset {graph.opset}, these quantizers need {least}, and onnx cannot "
            f"convert it. Export it with opset {least} or later."
        ) from error
    needed = helper.find_min_ir_version_for(converted.opset_import, True)
    body, stored = model.graph, {tensor.name for tensor in converted.graph.initializer}
    _carry_notes(body, converted.graph)
    refill(body, node=converted.graph.node, initializer=converted.graph.initializer)
    if model.ir_version < 4:  # From 4 on, a weight that is also an input is not a constant.
        refill(body, input=[value for value in body.input if value.name not in stored])
    for entry in model.opset_import:
        entry.version = least if entry.domain in ("", "ai.onnx") else entry.version
    model.ir_version = max(model.ir_version, needed)
    return interpret(model, graph.storage)


def _carry_notes(old: GraphProto, new: GraphProto) -> None:
    """onnx's converter drops some doc strings and metadata."""

    def parts(body: GraphProto) -> dict[str, NodeProto | TensorProto]:
        graphs = [body, *inner_graphs(body.node)]
        made = {node.output[0]: node for graph in graphs for node in graph.node}
        return {**made, **{t.name: t for graph in graphs for t in graph.initializer}}

    before = parts(old)
    for name, part in parts(new).items():
        if name in before:
            copy_notes(before[name], part)


def with_norms_folded(graph: Graph) -> Graph:
    """With each BatchNorm, or Mul or Add by channel, in the Conv before it. It would otherwise run
    in float between two quantizers."""
    draft = Draft(graph)
    folded = {norm: conv for norm in graph.nodes if (conv := _with_norm(draft, norm))}
    if not folded:
        return graph
    gone = {name for norm in folded for name in norm.inputs if name in graph.variables}
    nodes = (node for node in graph.nodes if node.output not in gone)
    model = closed(graph, [Placed(folded.get(n, n.proto), n.branch) for n in nodes], draft.tensors)
    return with_norms_folded(interpret(model, graph.storage))


def _with_norm(draft: Draft, norm: Node) -> NodeProto | None:
    """The Conv before the node, doing the work of both."""
    graph = draft.graph
    makers = (graph.producer.get(name) for name in norm.inputs[:2])
    conv = next((node for node in makers if node and node.op == "Conv"), None)
    if (
        not conv
        or conv.output not in graph.variables
        or conv.branch is not norm.branch
        or len(graph.readers[conv.output]) > 1
        or conv.output in graph.outputs
    ):
        return None
    names = [*filter(None, conv.inputs[1:]), *(n for n in norm.inputs if n != conv.output)]
    values = [value for value in map(graph.constant, names) if value is not None]
    if len(values) < len(names) or len(norm.outputs) > 1:
        return None
    weight, bias = values[0], values[1] if conv.input(2) else 0
    channels = (len(weight), *[1] * (weight.ndim - 2))
    if norm.op == "BatchNormalization":
        gain, shift, mean, variance = values[-4:]
        gain = gain / np.sqrt(variance + norm.attribute("epsilon", 1e-5))
        shift = shift - mean * gain
    elif norm.op in ("Mul", "Add") and values[-1].shape in (channels, (1, *channels)):
        operand, ones = values[-1].ravel(), np.ones(len(weight))
        gain, shift = (operand, 0 * ones) if norm.op == "Mul" else (ones, operand)
    else:
        return None
    new = weight * gain.reshape(*channels, 1), bias * gain + shift
    stored = (draft.store(f"{norm.output}_folded", x.astype(weight.dtype)) for x in new)
    proto = helper.make_node("Conv", [conv.inputs[0], *stored], [norm.output], conv.proto.name)
    proto.attribute.extend(conv.proto.attribute)
    return proto


def with_shapes(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """With these sizes for its inputs, and for its outputs the sizes that follow."""
    if not shapes:
        return graph
    model, known = deepcopy(graph.proto), tensor_shapes(graph, shapes)
    for value in (*model.graph.input, *model.graph.output):
        if value.name in known:
            _resize(value, known[value.name])
    model.graph.ClearField("value_info")
    return interpret(model, graph.storage)


def _resize(value: ValueInfoProto, shape: Shape) -> None:
    value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape))
