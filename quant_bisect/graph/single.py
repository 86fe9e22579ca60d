"""Make an FP16 model compute in float32, which is what quantizers are fitted in."""

from pathlib import Path

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from quant_bisect.graph import storage
from quant_bisect.graph.draft import Draft
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.model import Graph
from quant_bisect.graph.protos import copied, copy_notes, inner_graphs, refill, renamed

HALF, SINGLE = TensorProto.FLOAT16, TensorProto.FLOAT


def has_half_weights(graph: Graph) -> bool:
    weights = (graph.constant(graph.source(name)) for name in Flow(graph).weights.values())
    return any(values is not None and values.dtype == np.float16 for values in weights)


def to_single(graph: Graph, path: Path) -> None:
    """The model's inputs and outputs keep their types."""
    model, draft = copied(graph.proto), Draft(graph)
    fed = [value for value in model.graph.input if value.name not in graph.initializers]
    inputs, outputs = (
        {
            v.name: draft.fresh(f"{v.name}_single")
            for v in ends
            if v.type.tensor_type.elem_type == HALF
        }
        for ends in (fed, model.graph.output)
    )
    body = renamed(model.graph, outputs | inputs)
    calls = [node for function in model.functions for node in function.node]
    for function in model.functions:
        function.ClearField("value_info")
    graphs = [body, *inner_graphs([*body.node, *calls])]
    for inner in graphs:
        for kind in (v.type.tensor_type for v in (*inner.input, *inner.output, *inner.value_info)):
            if kind.elem_type == HALF:
                kind.elem_type = SINGLE
    for node in (*calls, *(node for inner in graphs for node in inner.node)):
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype") and attribute.i == HALF:
                attribute.i = SINGLE
    nodes = [_cast(name, inner, SINGLE) for name, inner in inputs.items()] + list(body.node)
    nodes += [_cast(inner, name, HALF) for name, inner in outputs.items() if name not in inputs]
    refill(model.graph, node=nodes, initializer=body.initializer, input=fed)
    refill(model.graph, value_info=body.value_info)
    model.ir_version = max(model.ir_version, 4)
    for tensor in storage.tensors(model):
        if tensor.data_type == HALF:
            wide = numpy_helper.from_array(graph.storage.array(tensor).astype("f4"), tensor.name)
            copy_notes(tensor, wide)
            tensor.CopyFrom(wide)
    storage.save(model, graph.storage, path)


def _cast(source: str, result: str, to: int) -> NodeProto:
    return helper.make_node("Cast", [source], [result], to=to)
