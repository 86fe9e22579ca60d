"""Input shapes as trtexec spells them, and the shape of every tensor that follows from them."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, TypeProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from quant_bisect.data.inputs import Input, Shape
from quant_bisect.errors import InputError, listing
from quant_bisect.graph import ops
from quant_bisect.graph.model import Graph, Node
from quant_bisect.metrics import Array

_SMALL = 64
"""A tensor of more values than this holds no shape."""


def parse_shapes(text: str, inputs: Sequence[Input], option: str = "--shapes") -> dict[str, Shape]:
    """`ids:1x128,mask:1x128`. `*` stands for each dynamic input that is not named."""
    specs = {spec.name: spec for spec in inputs}
    shapes: dict[str, Shape] = {}
    for item in text.strip(", ").split(","):
        name, _, sizes = item.rpartition(":")
        name, sizes = name.strip().strip("'\""), sizes.replace(" ", "").lower()
        if not name or not re.fullmatch(r"[1-9][0-9]{0,8}(x[1-9][0-9]{0,8})*", sizes):
            example = ",".join(
                f"{s.name}:{spelled([n or 1 for n in s.shape or [1]])}" for s in inputs
            )
            raise InputError(f"{option}: {item!r} is not a name and a shape. Write: {example}")
        if name in shapes or name not in (*specs, "*"):
            cause = "is given twice" if name in shapes else "is not an input"
            raise InputError(f"{option}: {name} {cause}. The inputs are {listing(inputs)}.")
        shapes[name] = tuple(map(int, sizes.split("x")))
    if rest := shapes.pop("*", None):
        shapes = {spec.name: rest for spec in inputs if spec.dynamic} | shapes
    for name, shape in shapes.items():
        if not specs[name].accepts(shape):
            raise InputError(
                f"{option}: {spelled(shape)} does not fit {specs[name]}. Give a size for every "
                "axis, and change only those marked ?."
            )
    return shapes


def spelled(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def tensor_shapes(graph: Graph, inputs: Mapping[str, Shape]) -> dict[str, Shape]:
    """Every shape that is fixed once these inputs' are. Only the shape arithmetic is run."""
    types = {
        name: helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        for name, tensor in graph.initializers.items()
    }
    for spec in graph.inputs:
        dtype = helper.np_dtype_to_tensor_dtype(spec.dtype)
        types[spec.name] = helper.make_tensor_type_proto(dtype, inputs.get(spec.name, spec.shape))
    values = {
        name: graph.storage.array(tensor)
        for name, tensor in graph.initializers.items()
        if math.prod(tensor.dims) <= _SMALL
    }
    for node in graph.nodes:
        types |= _output_types(graph, node, types, values)
        values |= _output_values(graph, node, types, values)
    return {name: shape for name, kind in types.items() if (shape := _fixed(kind)) is not None}


def _fixed(kind: TypeProto | None) -> Shape | None:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    return tuple(d.dim_value for d in dims) if all(d.HasField("dim_value") for d in dims) else None


def _output_types(
    graph: Graph, node: Node, types: Mapping[str, TypeProto], values: Mapping[str, Array]
) -> dict[str, TypeProto]:
    if node.op in (ops.QUANTIZE, ops.DEQUANTIZE):
        shape = _fixed(types.get(node.inputs[0]))
        if node.proto.domain and shape is not None:
            return {node.output: helper.make_tensor_type_proto(TensorProto.FLOAT, shape)}
    data = {name: numpy_helper.from_array(values[name]) for name in node.reads if name in values}
    try:
        return onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op, graph.opset, node.proto.domain),
            node.proto,
            {name: types[name] for name in node.reads},
            data,
            opset_imports=list(graph.proto.opset_import),
        )
    except (
        KeyError,
        onnx.defs.SchemaError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ):
        return {name: graph.types[name] for name in node.outputs if name in graph.types}


def _output_values(
    graph: Graph, node: Node, types: Mapping[str, TypeProto], values: Mapping[str, Array]
) -> dict[str, Array]:
    result, measured = (_fixed(types.get(name)) for name in (node.output, node.input(0)))
    if result is None or math.prod(result) > _SMALL or node in graph.quantizer_of:
        return {}
    if node.op in ops.SHAPE_READERS and measured is not None:
        feed = {node.inputs[0]: np.broadcast_to(np.zeros(()), measured)}
    elif all(name in values for name in node.reads):
        feed = {name: values[name] for name in node.reads}
    else:
        return {}
    try:
        results = ReferenceEvaluator(node.proto, opsets={"": graph.opset}).run(None, feed)
    except Exception:  # Its operators raise all kinds. The shapes that follow stay unknown.
        return {}
    return dict(zip(node.outputs, map(np.asarray, results), strict=False))
