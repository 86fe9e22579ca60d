"""Make a model's float part FP16. A strongly typed engine takes its precisions from the graph."""

import tempfile
import warnings
from collections.abc import Collection
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from quant_bisect.errors import InputError, listing
from quant_bisect.graph import ops, storage
from quant_bisect.graph.flow import Flow
from quant_bisect.graph.lowering import write
from quant_bisect.graph.model import Graph, Node, Quantizer, Role
from quant_bisect.graph.preparing import with_opset
from quant_bisect.graph.protos import reads, refill
from quant_bisect.graph.reading import interpret, read
from quant_bisect.graph.recipe import UNCHANGED

LARGEST = float(np.finfo(np.float16).max)
_FINEST_STEP = 2.0**-17
"""FP16 holds a smaller scale to fewer than 8 bits."""
_FIRST_OPSET = 19
"""In which Q and DQ take FP16."""


def to_half(model: Path, output: Path, keep: Collection[str] = ()) -> None:
    """Write `model` in FP16, but for its inputs, its outputs, and the nodes named in `keep`.

    Tensors between kept nodes stay FP32, and so do shape arithmetic and the quantizers that FP16
    cannot hold. Other constants are clamped to its range. The weights are read into memory.
    """
    # Imported late, so that `runtime` has switched onnxruntime's telemetry off.
    from onnxruntime.transformers import float16

    graph = read(model, branches=False, lifted=False)
    if unknown := set(keep) - {node.name for node in graph.nodes}:
        raise InputError(f"{model} has no node {listing(sorted(unknown))} to keep in FP32.")
    if graph.storage.size > storage.SINGLE_FILE_BYTES:
        raise InputError(f"{model} is over 2 GB, too large to convert. Export it in FP16.")
    kept = {node.name for node in _kept(graph, set(keep))}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        draft = Path(folder, "draft.onnx")
        storage.save(_prepared(graph, kept), graph.storage, draft)
        half = onnx.load(draft)
        own = {node.name for node in half.graph.node}
        half = float16.convert_float_to_float16(
            half, keep_io_types=True, disable_shape_infer=True, node_block_list=kept
        )
        _skip_round_trips(half.graph, own)
        del half.graph.value_info[:]
        onnx.save(half, draft)
        write(read(draft), UNCHANGED, output)  # The converter leaves the nodes out of order.


def _kept(graph: Graph, names: set[str]) -> set[Node]:
    """A kept node's quantizers stay with it, since a Q and its DQs need one type."""
    signal = Flow(graph).operands
    nodes = {node for node in graph.nodes if node.name in names}
    nodes.update(n for n in graph.operators if n not in signal and n.op not in ops.SHAPE_READERS)
    quantizers = {q for q in graph.quantizers.values() if not _fits(q) or nodes & {*q.nodes}}
    quantizers.update(graph.behind[n] for node in nodes for n in node.inputs if n in graph.behind)
    nodes.update(node for quantizer in quantizers for node in quantizer.nodes)
    pending = list(nodes)
    while pending:
        names = set(pending.pop().inputs) - graph.variables
        makers = {graph.producer[name] for name in names if name in graph.producer} - nodes
        nodes |= makers
        pending += makers
    return nodes


def _fits(quantizer: Quantizer) -> bool:
    encoding = quantizer.encoding
    size = max(map(abs, encoding.bounds))
    return quantizer.role is not Role.BIAS and encoding.step >= _FINEST_STEP and size <= LARGEST


def _prepared(graph: Graph, kept: Collection[str]) -> ModelProto:
    """With what the converter relies on: names, types, and no constant in both precisions."""
    model = deepcopy(graph.proto)
    body, copies = model.graph, {}
    body.ClearField("node")
    for node in graph.nodes:
        proto = body.node.add()
        proto.CopyFrom(node.proto)
        proto.name = node.name
        for place, name in enumerate(node.inputs if node.name in kept else ()):
            if name in graph.initializers and any(r.name not in kept for r in graph.readers[name]):
                proto.input[place] = copies[name] = f"{name}_kept_fp32"
    for name, copy in copies.items():
        body.initializer.append(graph.initializers[name])
        body.initializer[-1].name = copy
    fed = [value for value in body.input if value.name not in graph.initializers]
    refill(body, input=fed, value_info=())
    model.ir_version = max(model.ir_version, 9)
    model = onnx.inliner.inline_local_functions(model) if model.functions else model
    if graph.quantizers and graph.opset < _FIRST_OPSET:
        model = with_opset(interpret(model, graph.storage), _FIRST_OPSET).proto
    return onnx.shape_inference.infer_shapes(model)


def _skip_round_trips(body: GraphProto, own: Collection[str]) -> None:
    """The converter casts to FP16 and back between two FP32 nodes, which is what overflows."""

    def casts(to: int) -> list[NodeProto]:
        added = (node for node in body.node if node.name not in own)
        return [node for node in added if node.op_type == "Cast" and node.attribute[0].i == to]

    wide = {cast.output[0]: cast.input[0] for cast in casts(TensorProto.FLOAT16)}
    for cast in casts(TensorProto.FLOAT):
        if cast.input[0] in wide:
            cast.op_type, cast.input[0] = "Identity", wide[cast.input[0]]
            del cast.attribute[:]
    used = {name for node in body.node for name in reads(node)} | {v.name for v in body.output}
    nodes = [node for node in body.node if node.output[0] in used or node.output[0] not in wide]
    refill(body, node=nodes)
